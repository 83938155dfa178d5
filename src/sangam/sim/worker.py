"""A worker in simulated time: the loop of `engine/loop.py`, with a cost model for a runner."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, Protocol

from sangam.core.messages import Command, Passed, Preempted
from sangam.core.step import KVTransfer
from sangam.sim.coasting import Coaster, Scheduled
from sangam.sim.cost import Heat
from sangam.sim.events import Event, Events
from sangam.sim.profiles import ModelProfile
from sangam.sim.sources import Estimate
from sangam.sim.stepping import Stepper


class SimulatedStep(NamedTuple):
    scheduled: Scheduled
    start: float
    end: float


class WorkerListener(Protocol):
    def fetch(self, worker: int, transfer: KVTransfer) -> None: ...

    def launched(self, worker: int, step: SimulatedStep) -> None:
        """Only for a step that has prefills or newcomers."""

    def finished(self, worker: int, step: SimulatedStep, reports: list[Passed]) -> None:
        """From a Coaster, only for a step that has reports."""

    def preempted(self, worker: int, report: Preempted) -> None: ...


class SimulatedWorker:
    def __init__(
        self,
        id: int,
        driver: Coaster | Stepper,
        profile: ModelProfile | Estimate,
        events: Events,
        listener: WorkerListener,
    ) -> None:
        self.id = id
        self._driver = driver
        self.busy_s = 0.0  # in the steps launched so far
        self._profile, self._events, self._listener = profile, events, listener
        self._heat = Heat()
        self._inbox: deque[tuple[float, Command]] = deque()  # each with the time at which it gets here
        # While the loop sleeps in a way that a command cuts short: from its time to the time of waking.
        self._wake_for: Callable[[float], float] | None = None
        self._alarm: Event | None = None
        self._loop = self._run()
        self._resume()

    def send(self, command: Command) -> None:
        due = self._events.now + self._profile.round_trip_s
        self._inbox.append((due, command))
        if self._wake_for is not None:
            time, self._wake_for = self._wake_for(due), None
            if self._alarm is None or time < self._alarm[0]:
                if self._alarm is not None:
                    self._events.cancel(self._alarm)
                self._alarm = self._events.at(time, self._resume)

    def _resume(self) -> None:
        self._wake_for = None
        time = next(self._loop)
        self._alarm = None if time == math.inf else self._events.at(time, self._resume)

    def _run(self) -> Iterator[float]:
        """Yields the times at which it goes on."""
        driver, events, inbox = self._driver, self._events, self._inbox
        schedules_ahead = self._profile.schedules_ahead
        in_flight: SimulatedStep | None = None
        while True:
            if in_flight is not None and in_flight.scheduled.branches:
                self._handle_commands()
            if in_flight is not None and not (schedules_ahead and driver.can_schedule_ahead()):
                if in_flight.end > events.now:
                    yield in_flight.end
                self._finish(in_flight)
                in_flight = None
            self._handle_commands()
            for transfer in driver.scheduler.allocate_fetches():
                self._listener.fetch(self.id, transfer)
            earlier, in_flight = in_flight, self._launch(in_flight)
            if earlier is not None:
                yield earlier.end
                self._finish(earlier)
            elif in_flight is None:
                yield inbox[0][0] if inbox else self._until_a_command()
            if in_flight is not None and type(driver) is Coaster and (steps := driver.quiet_steps()):
                in_flight = yield from self._coast(driver, in_flight, steps)

    def _until_a_command(self) -> float:
        self._wake_for = float
        return math.inf

    def _handle_commands(self) -> None:
        inbox = self._inbox
        while inbox and inbox[0][0] <= self._events.now:
            self._driver.handle(inbox.popleft()[1])

    def _launch(self, after: SimulatedStep | None) -> SimulatedStep | None:
        scheduled = self._driver.schedule()
        for report in self._driver.scheduler.take_preempted():
            self._listener.preempted(self.id, report)
        if scheduled is None:
            return None
        cost, work = self._profile.step, scheduled.work
        start = self._events.now if after is None else after.end
        end = start
        if work.prefills or work.decodes:
            end += cost.seconds(work, self._heat.at(start) if work.prefills else 0.0)
        if branches := scheduled.branches:
            end += cost.seconds(branches, 0.0)
        if after is None:
            end += cost.gap(work._replace(decodes=work.decodes + branches.decodes) if branches else work)
        if stall := self._profile.transfer_stall:
            moved = [*scheduled.newcomers, *(seq for seq in scheduled.prefills if seq.hand_off)]
            end += stall * self._profile.transfer_s(sum(seq.footprint.tokens for seq in moved))
        if work.prefills:
            self._heat.add(start, end)
        self.busy_s += end - start
        launched = SimulatedStep(scheduled, start, end)
        if scheduled.prefills or scheduled.newcomers:
            self._listener.launched(self.id, launched)
        return launched

    def _finish(self, step: SimulatedStep) -> None:
        if (reports := self._driver.finish()) or step.scheduled.step:
            self._listener.finished(self.id, step, reports)

    def _coast(
        self, coaster: Coaster, in_flight: SimulatedStep, most: int
    ) -> Generator[float, None, SimulatedStep]:
        """Sleep through up to `most` equal steps, or those scheduled before a command comes."""
        cost, schedules_ahead = self._profile.step, self._profile.schedules_ahead
        work = coaster.decodes()
        seconds = cost.seconds(work, 0.0) + (0 if schedules_ahead else cost.gap(work))
        # The loop next looks at its commands when the last step skipped starts, or without overlap, ends.
        origin = in_flight.end - (seconds if schedules_ahead else 0)
        steps = most

        def wake_for(due: float) -> float:
            nonlocal steps
            steps = min(most, max(math.ceil((due - origin) / seconds), int(schedules_ahead)))
            return max(origin + steps * seconds, self._events.now)

        if not self._inbox:
            self._wake_for = wake_for
            yield origin + most * seconds
        elif self._inbox[0][0] > self._events.now:
            yield wake_for(self._inbox[0][0])
        else:
            return in_flight
        if not steps:
            return in_flight
        coaster.coast(steps)
        self.busy_s += steps * seconds
        end = in_flight.end + steps * seconds
        return SimulatedStep(Scheduled(work, (), ()), end - seconds, end)
