"""A worker's real scheduler, runner and loop, driven in the test's own process."""

import json
import pickle
import queue
import tempfile
import threading
import weakref
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from oracle_requests import FOLDERS, ORACLE, request_fields

from sangam.core.messages import Keep, Preempted, Prefill, Release
from sangam.core.request.decoding import Decoding
from sangam.core.request.methods.choice import Methods
from sangam.core.request.passes import Pass, PassBuilder
from sangam.core.request.rules import Commit
from sangam.core.request.state import RequestState
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.settings import Settings
from sangam.core.step import NewSequence, Step
from sangam.engine.groups import keep_nccl_on_loopback
from sangam.engine.inputs import HeadInputs, TrunkInputs
from sangam.engine.loop import WorkerLoop
from sangam.engine.rendezvous import join_ranks
from sangam.engine.startup import load, open_device
from sangam.models.checkpoint import open_checkpoint

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Where the Triton kernels run: on the GPU, or else in the interpreter.
FUSED_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def oracle_cases(model, policies=None):
    cases = map(json.loads, (ORACLE / "cases.jsonl").read_text(encoding="utf-8").splitlines())
    return [
        case for case in cases if case["model"] == model and case["policy"] in (policies or case["policy"])
    ]


def request_of(case, **changes):
    fields = {"max_tokens": case["canvas"], "opening_refreshes": 1 if case["model"] == "tiny-dream" else 2}
    return case["prompt_ids"], Decoding(**request_fields(case) | fields | changes)


def trace(state):
    return state.canvas, state.commit_passes, state.passes


def expected_trace(case):
    return case["canvas_ids"], case["commit_pass"], case["passes"]


class NoTransfers:
    def release(self, request, attempt):
        pass


class Engine:
    """With `ranks`, the others are threads, joined by Gloo. One rank on a GPU is a group on NCCL."""

    def __init__(self, model, device="cpu", overlap=None, kernels=None, token_limit=None, ranks=0, **options):
        options = {"dtype": "float32", "kv_cache_tokens": 16384} | options
        settings = Settings(model=str(FOLDERS.get(model, model)), device=device, **options)
        checkpoint = open_checkpoint(settings)
        self.checkpoint, self.spec = checkpoint, checkpoint.spec
        self._followers = [queue.SimpleQueue() for _ in range(1, ranks)]

        def load_rank(rank):
            group = None
            if ranks:
                keep_nccl_on_loopback()
                group = join_ranks(meeting_place.name, rank, ranks, open_device(device), True, pytest.fail)
            return load(
                settings, checkpoint, token_limit or self.spec.vocab_size, kernels=kernels, group=group
            )

        def follow(rank, steps):
            runner = load_rank(rank).runner
            for step in iter(steps.get, None):
                runner.launch(step)

        with tempfile.NamedTemporaryFile() as meeting_place:
            for rank, steps in enumerate(self._followers, 1):
                threading.Thread(target=follow, args=(rank, steps), daemon=True).start()
                weakref.finalize(self, steps.put, None).atexit = False
            self.loaded = load_rank(0)
        self.stream = torch.cuda.current_stream() if device == "cuda" else None
        builder = PassBuilder(self.spec.shifted, settings.forced_commits)
        methods = Methods(
            self.loaded.grammars.position_of,
            settings.forced_commits,
            checkpoint.draft_adapter,
            settings.deterministic,
        )
        self.scheduler = Scheduler(self.loaded.capacity, builder, False, methods, self.loaded.guess_limits)
        self.states = {}
        self.not_finite = None  # a test that expects such failures puts a list here, for their requests
        self.preemptions = self.speculated = 0
        self.steps = []  # the rows of each step's prefills, by request
        self.scores = defaultdict(dict)  # by request and offset
        overlap = device == "cuda" if overlap is None else overlap
        self.loop = WorkerLoop(self.scheduler, self, NoTransfers(), self._record, overlap)
        self.loop.commands.put(Keep("all"))

    def launch(self, step, after_kv):
        passes = zip(step.requests, step.passes.values(), strict=True)
        self.steps.append({request: pass_.rows for request, pass_ in passes if pass_.prefill})
        for steps in self._followers:
            steps.put(pickle.loads(pickle.dumps(step)))
        return self.loaded.runner.launch(step, after_kv)

    def _record(self, reports):
        for report in reports:
            if isinstance(report, Preempted):  # as the Router does
                self.preemptions += 1
                (state := self.states[report.request]).rewind()
                self.loop.commands.put(Release(report.request, report.attempt))
                self.loop.commands.put(Prefill(report.request, report.attempt + 1, state.copy()))
                continue
            assert report.failure is None, report.failure
            if report.not_finite:
                assert self.not_finite is not None, "the logits were not finite"
                self.not_finite.append(report.request)
                self.loop.commands.put(Release(report.request, report.attempt))
                continue
            self.speculated += report.speculated
            self.states[report.request].commit(report.offsets, report.tokens, report.final)
            self.scores[report.request].update(zip(report.offsets, report.scores or (), strict=False))

    def submit(self, state):
        request = len(self.states)
        self.states[request] = state
        self.loop.commands.put(Prefill(request, 0, state.copy()))
        return request

    def run(self, requests):
        """Run (prompt, decoding) pairs all at once, and return their final states."""
        states = [RequestState.begin(*request) for request in requests]
        for state in states:
            self.submit(state)
        self.drain()
        return states

    def drain(self):
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)
        while self.loop.step() or not self.loop.commands.empty():
            pass
        assert self.scheduler.pages.free == self.loaded.capacity.pages

    def logits(self, ids, adapter=0):
        return all_logits(self.loaded.runner, ids, adapter)


def all_logits(runner, ids, adapter=0):
    """The raw output rows for a sequence, from the same packed forward that serves requests."""
    block = runner.model.spec.causal_block
    decoding = Decoding(len(ids), 1, block or len(ids), causal=block is not None, adapter=adapter)
    pages = list(range(-(-len(ids) // runner.slots.kv.page_size)))
    step = Step({0: Pass(0, True, range(len(ids)), len(ids), list(range(len(ids))), Commit())}, [])
    model, slots = runner.model, runner.slots
    slots.add([NewSequence(0, pages, decoding, [], list(ids), window_pages=pages)])
    trunk = TrunkInputs(len(ids), 1, model.kernels, slots, model.spec, adapter)
    head = HeadInputs(len(ids), 1, model.kernels, slots, replace(model.spec, shifted=False), adapter)
    trunk.fill(step)
    head.fill(step)
    model.trunk(slots.tokens, trunk.rows, slots.kv_groups)
    states = model.head(head.trunk_rows, head.attention, slots.kv, head.adapters)
    parts = []
    for start in range(0, len(states), 256):
        tiles = head.adapters and head.adapters._replace(first_row=start)
        parts.append(model.logits(states[start : start + 256], tiles).to("cpu", torch.float32, copy=True))
    return torch.cat(parts)
