"""Request state and every scheduling rule. Standard library only: events in, decisions out."""
