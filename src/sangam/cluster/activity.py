"""What the workers have done, as the front process hears of it: for timings, metrics and the timeline."""

import time
from dataclasses import dataclass
from typing import get_args

from sangam.cluster.members import Member
from sangam.cluster.timeline import Timeline
from sangam.core.layout import Role
from sangam.core.messages import Stepped
from sangam.core.routing.router import Router
from sangam.core.timing import Timekeeper


@dataclass(slots=True)
class RoleTotals:
    """Totals over all the workers that have had one role."""

    steps: int = 0
    seconds: float = 0.0
    prefills: int = 0
    decodes: int = 0
    prefill_rows: int = 0
    decode_rows: int = 0
    tokens: int = 0
    guesses: int = 0
    speculated: int = 0
    deaths: int = 0


class Activity:
    """Totals of the workers' steps. They are plain numbers, which `/metrics` reads when it is asked."""

    def __init__(self) -> None:
        self.timekeeper = Timekeeper()
        self.timeline: Timeline | None = None
        self.router: Router | None = None  # once the model has been found
        self.work: dict[Role, RoleTotals] = {role: RoleTotals() for role in get_args(Role)}
        self.last_steps: dict[int, Stepped] = {}  # by living worker

    def stepped(self, member: Member, step: Stepped) -> None:
        now = time.monotonic()
        self.timekeeper.stepped(step, now)
        self.last_steps[member.id] = step
        work = self.work[member.role]
        work.steps += 1
        work.seconds += step.seconds
        work.prefills += len(step.prefills)
        work.decodes += len(step.decodes)
        work.prefill_rows += step.prefill_rows
        work.decode_rows += step.decode_rows
        work.tokens += step.tokens
        work.guesses += step.guesses
        work.speculated += step.speculated
        if self.timeline:
            self.timeline.stepped(member, step, now)

    def left(self, member: Member, died: bool) -> None:
        self.last_steps.pop(member.id, None)
        self.work[member.role].deaths += died
        if self.timeline:
            self.timeline.left(member, time.monotonic())
