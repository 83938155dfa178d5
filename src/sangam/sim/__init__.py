"""A discrete-event simulator around the Router and Scheduler of `core`, and the planner built on it."""
