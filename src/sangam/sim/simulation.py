"""A whole server in simulated time: arrivals, the real Router, workers and KV transfers."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from sangam.bench.load import Load, Request
from sangam.bench.outcome import Failure, Outcome, Usage, too_long_for
from sangam.bench.report import Report, summarize
from sangam.core.errors import RequestError
from sangam.core.messages import Command, Fetched, Passed, Preempted, Started, Stepped
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.routing.controller import make_router
from sangam.core.scheduling.capacity import Capacity, Footprint
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.scheduling.steps import describe_step
from sangam.core.step import KVTransfer
from sangam.core.timing import Timekeeper
from sangam.params import merged
from sangam.prepare.decoding import longest, resolve
from sangam.sim.coasting import Coaster, can_coast
from sangam.sim.commits import Commits, Script
from sangam.sim.events import Events
from sangam.sim.first_token import first_token_at
from sangam.sim.setup import Setup
from sangam.sim.stepping import Stepper
from sangam.sim.worker import SimulatedStep, SimulatedWorker

_commits = lru_cache(maxsize=4)(Commits)  # a sweep makes many simulations


def simulate(setup: Setup, load: Load, rate: float | None = None) -> Report:
    outcomes = Simulation(setup, load.requests(rate), load.settings.seed).run()
    about = setup.describe()
    return summarize(outcomes, load, model=setup.model, simulated=True, setup=about, notes=setup.notes)


@dataclass(slots=True)
class _Active:
    state: RequestState
    scripts: list[Script]  # none if a method counts its own commits
    first_token_at: float | None = None
    # Of its current turn:
    prefill_ends: float = 0.0
    decodes_since: float = 0.0


class Simulation:
    def __init__(self, setup: Setup, requests: Sequence[Request], seed: int = 0) -> None:
        """`requests` are in order of arrival."""
        self._profile, self._settings = profile, settings = setup.profile, setup.settings
        self._setup, self._requests, self._seed = setup, requests, seed
        self._defaults, self._usual = setup.params.given(), setup.usual_decoding()
        self._commits = _commits(profile.tokens_per_pass, seed, self._usual.block_length)
        self._active: dict[int, _Active] = {}
        self._ended: deque[tuple[int, Outcome]] = deque()
        self._timekeeper = Timekeeper()
        self.events = Events()
        self.router, self._controller = make_router(settings, self._send, seed)
        self.workers: list[SimulatedWorker] = []
        capacities = {role: setup.capacity(role) for role in dict.fromkeys(setup.roles)}
        self._limits = setup.limits(
            min(one.max_length for one in capacities.values()),
            min(one.guided_length for one in capacities.values()),
        )
        for id, role in enumerate(setup.roles):
            capacity = capacities[role]
            self.workers.append(SimulatedWorker(id, self._new_driver(capacity), profile, self.events, self))
            self.router.add_worker(id, role, "", capacity)

    def run(self) -> list[Outcome]:
        """In order of arrival."""
        return [outcome for _, outcome in sorted(self.endings(), key=lambda ending: ending[0])]

    def endings(self) -> Iterator[tuple[int, Outcome]]:
        """Each request's number and outcome, as it ends. Time passes only while this is being read."""
        self._expect(0)
        for _ in self._requests:
            self.events.run(until=self._ended.__len__)
            yield self._ended.popleft()

    def fetch(self, worker: int, transfer: KVTransfer) -> None:
        profile, now = self._profile, self.events.now
        if (active := self._active.get(transfer.request)) is None:
            return  # its prefill ended the reply, and a Release is on its way
        held = Footprint.of(active.state)
        seconds, prefill_ends = profile.transfer_s(held.tokens) * held.copies, active.prefill_ends
        end = max(now + seconds, prefill_ends) if profile.streams_kv else max(now, prefill_ends) + seconds
        fetched = Fetched(transfer.request, transfer.attempt, succeeded=True)
        self.events.at(end, partial(self.router.report, worker, fetched))

    def launched(self, worker: int, step: SimulatedStep) -> None:
        for seq in step.scheduled.newcomers:
            self._active[seq.request].decodes_since = step.start
        for seq in step.scheduled.prefills:
            self._active[seq.request].prefill_ends = step.end
            if seq.hand_off:
                self.router.report(worker, Started(seq.request, seq.attempt))

    def preempted(self, worker: int, report: Preempted) -> None:
        self.router.report(worker, report)

    def finished(self, worker: int, step: SimulatedStep, reports: list[Passed]) -> None:
        if step.scheduled.step is None:
            self._coasted(worker, step, reports)
            return
        now = self.events.now
        stepped = describe_step(step.scheduled.step, reports, step.end - step.start, now, 0, 0)
        self._timekeeper.stepped(stepped, now)
        for report in reports:
            if self.router.report(worker, report):
                active = self._active[report.request]
                if active.first_token_at is None and active.state.final:
                    active.first_token_at = now
                if active.state.finish_reason is not None:
                    self._complete(report.request, active.state.passes)
        self._controller.stepped(stepped, now)

    def _coasted(self, worker: int, step: SimulatedStep, reports: list[Passed]) -> None:
        """`finished` for a Coaster, which reports all of a block's decodes as one."""
        now = self.events.now
        prefills = [seq.request for seq in step.scheduled.prefills]
        work = step.scheduled.work
        stepped = Stepped(step.end - step.start, prefills, [], work.prefill_rows, work.decode_rows)
        if prefills:
            self._timekeeper.stepped(stepped, now)
        for report in reports:
            active = self._active[report.request]
            if report.request not in prefills:
                self._timekeeper.stepped(Stepped(now - active.decodes_since, [], [report.request]), now)
            self.router.report(worker, report)
            if active.first_token_at is None and (active.state.block or active.state.finish_reason):
                times = active.prefill_ends, max(active.prefill_ends, active.decodes_since), now
                active.first_token_at = first_token_at(active.scripts[0], report.request, *times)
            if active.state.finish_reason is not None:
                self._complete(report.request, sum(map(len, active.scripts)))
        self._controller.stepped(stepped, now)

    def _complete(self, number: int, passes: int) -> None:
        request, now = self._requests[number], self.events.now
        streamed_s = now - (self._active.pop(number).first_token_at or now)
        counts = request.prompt_tokens, request.max_tokens, passes
        self._end(number, Usage(*counts, self._timekeeper.end(number, now), streamed_s=streamed_s))

    def _new_driver(self, capacity: Capacity) -> Coaster | Stepper:
        shortest_first = self._settings.ordering == "fewest-blocks"
        guesses = self._setup.guess_limits(capacity)
        if guesses is None and can_coast(self._usual):
            return Coaster(capacity, shortest_first, self._script_of)
        builder = PassBuilder(self._limits.shifted, forced_commits=(1, 1))  # the scripts have the counts
        scheduler = Scheduler(capacity, builder, shortest_first, self._commits.methods(), guesses)
        return Stepper(scheduler, self._script_of)

    def _expect(self, number: int) -> None:
        if number < len(self._requests):
            self.events.at(self._requests[number].arrival_s, partial(self._arrive, number))

    def _arrive(self, number: int) -> None:
        self._expect(number + 1)
        if (state := self._prepare(number)) is None:
            self._end(number, too_long_for(longest(self._usual.cfg_scale, self._limits)))
        elif self.router.waiting >= self._settings.max_pending:
            self._end(number, Failure(f"429: {self.router.waiting} requests are waiting (--max-pending)"))
        else:
            blocks = state.blocks_left if state.decoding.method == "unmask" else 0
            self._active[number] = _Active(state, self._commits.of_request(number, blocks))
            self._timekeeper.begin(number, state, self.events.now)
            self.router.submit(number, state)

    def _prepare(self, number: int) -> RequestState | None:
        """What the server makes of the request that `bench` would send, or None if that is too long."""
        request = self._requests[number]
        if request.length > self._limits.max_length:
            return None
        fields = {
            "max_tokens": request.max_tokens,
            "gen_length": request.gen_length,
            "seed": (self._seed << 32 | number) % 2**64,
            "cache_salt": str(number),  # no two prompts begin alike
        }
        try:
            [decoding] = resolve(merged(fields, self._defaults), request.prompt_tokens, self._limits)
        except RequestError:
            return None
        return RequestState.begin([0] * request.prompt_tokens, decoding)

    def _end(self, number: int, result: Usage | Failure) -> None:
        outcome = Outcome(self._requests[number], self.events.now + self._profile.request_s, result)
        self._ended.append((number, outcome))

    def _send(self, worker: int, command: Command) -> None:
        self._timekeeper.sent(command, self.events.now)
        self.workers[worker].send(command)

    def _script_of(self, request: int, block: int) -> Script:
        return self._active[request].scripts[block]
