"""The simulator's shortcuts change nothing: the real loop and Scheduler, given the same commands at the
same times, report the same things at the same times."""

import copy
import math
import random
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from sangam.bench.load import Request
from sangam.core.messages import Passed, Started
from sangam.core.request.passes import PassBuilder
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.settings import Settings
from sangam.core.step import StepResult
from sangam.engine.loop import WorkerLoop
from sangam.sim.cost import Heat, work_of
from sangam.sim.setup import Setup
from sangam.sim.simulation import Simulation


class Recorded(Simulation):
    def __init__(self, *arguments):
        self.commands, self.logs, self.scripts = defaultdict(deque), defaultdict(list), {}
        super().__init__(*arguments)

    def _send(self, worker, command):
        sent = copy.copy(command)
        if hasattr(sent, "state"):
            sent.state = sent.state.copy()
            self.scripts[sent.request] = self._active[sent.request].scripts
        self.commands[worker].append((self.events.now + self._profile.round_trip_s, sent))
        super()._send(worker, command)

    def fetch(self, worker, transfer):
        self.logs[worker].append(("fetch", transfer.request, self.events.now))
        super().fetch(worker, transfer)

    def launched(self, worker, step):
        handed_off = [seq for seq in step.scheduled.prefills if seq.hand_off]
        self.logs[worker] += [("started", seq.request, self.events.now) for seq in handed_off]
        super().launched(worker, step)

    def finished(self, worker, step, reports):
        self.logs[worker] += [(f"left: {each.left}", each.request, self.events.now) for each in reports]
        super().finished(worker, step, reports)


class Replay:
    """The device, the peers and the Router of a real worker loop."""

    def __init__(self, setup, role, commands, scripts):
        self.now = self.free_at = self.busy_s = 0.0
        self.log, self.commands, self.scripts = [], commands, scripts
        self.cost, self.heat, self.in_flight, self.marked = setup.profile.step, Heat(), 0, set()
        shortest_first = setup.settings.ordering == "fewest-blocks"
        self.scheduler = Scheduler(setup.capacity(role), PassBuilder(False, (1, 1)), shortest_first)
        self.loop = WorkerLoop(self.scheduler, self, self, self.report, setup.profile.schedules_ahead)
        self.loop.commands = self

    def run(self):
        while self.loop.step() or self.commands:
            if not self.in_flight and self.idle and self.commands:
                self.now = max(self.now, self.commands[0][0])

    def empty(self):
        self.idle = True
        return not self.commands or self.commands[0][0] > self.now

    def get(self):
        return self.commands.popleft()[1]

    def launch(self, step, after_kv):
        work, start = work_of(step), self.free_at if self.in_flight else self.now
        end = start + self.cost.seconds(work, self.heat.at(start))
        self.free_at = end = end if self.in_flight else end + self.cost.gap(work)
        if work.prefills:
            self.heat.add(start, end)
        self.in_flight += 1
        self.busy_s += end - start
        self.idle = False
        seqs = [self.scheduler.sequences[request] for request in step.requests]
        return SimpleNamespace(wait=lambda: self.wait(zip(seqs, step.passes.values(), strict=True), end))

    def wait(self, passes, end):
        self.now, self.in_flight, self.idle = end, self.in_flight - 1, False
        tokens, self.marked = [], set()
        for seq, pass_ in passes:
            state, chosen = seq.state, []
            if seq.awaited and seq.awaited[0] is pass_:
                script = self.scripts[seq.request][state.block]
                block_pass = pass_.number - state.block_first_pass
                chosen = state.masked_offsets()[: script[block_pass]]
                if block_pass in (0, len(script) - 1):
                    self.marked.add(seq.request)
            tokens += [0 if offset in chosen else -1 for offset in pass_.candidates]
        return StepResult(tokens)

    def report(self, reports):
        for each in reports:
            if isinstance(each, Started):
                self.log.append(("started", each.request, self.now))
            elif isinstance(each, Passed) and each.request in self.marked:
                self.log.append((f"left: {each.left}", each.request, self.now))

    def offer(self, hand_offs):
        return None

    def fetch(self, transfer):
        self.log.append(("fetch", transfer.request, self.now))

    def release(self, request, attempt):
        pass


@pytest.mark.parametrize("seed", range(24))
def test_the_real_loop_does_the_same(seed):
    rng = random.Random(seed)
    settings = Settings(
        layout=["1C", "3C", "1P1D", "2P2C"][seed % 4],
        token_budget=rng.choice([64, 256, 8192]),
        overflow_threshold=rng.choice([500, 8192, math.inf]),
        kv_cache_tokens=rng.choice([2048, 6000, None]),
        max_num_seqs=rng.choice([2, 128, 128]),
        ordering=rng.choice(["arrival", "fewest-blocks"]),
    )
    setup = Setup.choose(settings, tokens_per_pass=rng.choice(["2", "1-3", "1-40", "3.0", "12.0"]))
    # The simulator gives each decode its block's average of candidates, so they are made free here.
    step = replace(setup.profile.step, candidates_s=((0, 0.0), (1, 0.0)))
    profile = replace(setup.profile, step=step, schedules_ahead=seed % 3 > 0, streams_kv=rng.random() < 0.5)
    setup = Setup(setup.model, "test", profile, settings)
    span = rng.choice([0.5, 3, 10])
    arrivals = sorted(rng.uniform(0, span) for _ in range(25))
    requests = [Request(time, rng.randint(1, 1200), rng.randint(1, 128), 128) for time in arrivals]

    simulation = Recorded(setup, requests, seed)
    simulation.run()
    assert sum(map(len, simulation.logs.values())) > 50
    for worker, role in enumerate(setup.roles):
        replay = Replay(setup, role, simulation.commands[worker], simulation.scripts)
        replay.run()
        log = simulation.logs[worker]
        assert [entry[:2] for entry in log] == [entry[:2] for entry in replay.log]
        assert [entry[2] for entry in log] == pytest.approx([entry[2] for entry in replay.log], abs=1e-9)
        assert simulation.workers[worker].busy_s == pytest.approx(replay.busy_s)
