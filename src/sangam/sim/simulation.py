"""A whole server in simulated time: arrivals, the real Router, workers and KV transfers."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from sangam.bench.load import Load, Request
from sangam.bench.outcome import Failure, Outcome, Usage, too_long_for
from sangam.bench.report import Report, summarize
from sangam.core.messages import Command, Fetched, Passed, Started, Stepped
from sangam.core.request.decoding import Decoding
from sangam.core.request.state import RequestState
from sangam.core.routing.controller import make_router
from sangam.core.scheduling.capacity import USUAL_BLOCK
from sangam.core.step import KVTransfer
from sangam.core.timing import Timekeeper
from sangam.sim.coasting import Coaster
from sangam.sim.commits import Commits, Script
from sangam.sim.events import Events
from sangam.sim.first_token import first_token_at
from sangam.sim.setup import Setup
from sangam.sim.worker import SimulatedStep, SimulatedWorker

_commits = lru_cache(maxsize=4)(Commits)  # a sweep makes many simulations


def simulate(setup: Setup, load: Load, rate: float | None = None) -> Report:
    outcomes = Simulation(setup, load.requests(rate), load.settings.seed).run()
    return summarize(outcomes, load, model=setup.model, simulated=True, setup=setup.describe())


@dataclass(slots=True)
class _Active:
    state: RequestState
    scripts: list[Script]
    first_token_at: float | None = None
    # Of its current turn:
    prefill_ends: float = 0.0
    decodes_since: float = 0.0


class Simulation:
    def __init__(self, setup: Setup, requests: Sequence[Request], seed: int = 0) -> None:
        """`requests` are in order of arrival."""
        self._profile, self._settings = profile, settings = setup.profile, setup.settings
        self._requests = requests
        self._commits = _commits(profile.tokens_per_pass, seed)
        self._active: dict[int, _Active] = {}
        self._ended: deque[tuple[int, Outcome]] = deque()
        self._timekeeper = Timekeeper()
        self.events = Events()
        self.router, self._controller = make_router(settings, self._send, seed)
        self.workers: list[SimulatedWorker] = []
        capacities = [setup.capacity(role) for role in setup.roles]
        self._max_length = min(capacity.max_length for capacity in capacities)
        for id, (role, capacity) in enumerate(zip(setup.roles, capacities, strict=True)):
            coaster = Coaster(capacity, settings.ordering == "fewest-blocks", self._script_of)
            self.workers.append(SimulatedWorker(id, coaster, profile, self.events, self))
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
        seconds, prefill_ends = profile.transfer_s(active.state.length), active.prefill_ends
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

    def finished(self, worker: int, step: SimulatedStep, reports: list[Passed]) -> None:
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
                request = self._requests[report.request]
                timings = self._timekeeper.end(report.request, now)
                passes = sum(map(len, self._active.pop(report.request).scripts))
                counts = request.prompt_tokens, request.max_tokens, passes
                streamed_s = now - (active.first_token_at or now)
                self._end(report.request, Usage(*counts, timings, streamed_s=streamed_s))
        self._controller.stepped(stepped, now)

    def _expect(self, number: int) -> None:
        if number < len(self._requests):
            self.events.at(self._requests[number].arrival_s, partial(self._arrive, number))

    def _arrive(self, number: int) -> None:
        self._expect(number + 1)
        request = self._requests[number]
        canvas = -(-request.gen_length // USUAL_BLOCK) * USUAL_BLOCK
        if request.prompt_tokens + canvas > self._max_length:
            self._end(number, too_long_for(self._max_length))
        elif self.router.waiting >= self._settings.max_pending:
            self._end(number, Failure(f"429: {self.router.waiting} requests are waiting (--max-pending)"))
        else:
            state = RequestState.begin([0] * request.prompt_tokens, Decoding(canvas, request.max_tokens))
            self._active[number] = _Active(state, self._commits.of_request(number, state.blocks_left))
            self._timekeeper.begin(number, state, self.events.now)
            self.router.submit(number, state)

    def _end(self, number: int, result: Usage | Failure) -> None:
        outcome = Outcome(self._requests[number], self.events.now + self._profile.request_s, result)
        self._ended.append((number, outcome))

    def _send(self, worker: int, command: Command) -> None:
        self._timekeeper.sent(command, self.events.now)
        self.workers[worker].send(command)

    def _script_of(self, request: int, block: int) -> Script:
        return self._active[request].scripts[block]
