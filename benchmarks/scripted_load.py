"""Workers with no model, and streaming clients, that load a real front process from another process."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter

import aiohttp

from sangam.cluster.members import CODEC
from sangam.cluster.messages import PROTOCOL, Accepted, Heartbeat, Hello, Ready
from sangam.cluster.wire import read_frame
from sangam.core.messages import Command, Fetched, Started
from sangam.core.request.passes import PassBuilder
from sangam.core.scheduling.capacity import Capacity
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.step import StepResult

CAPACITY = Capacity(pages=860, page_size=128, slots=128, token_budget=4096, max_length=4096)
# About ShareGPT's medians: 800 tokens of prompt, and 9 blocks of a canvas of 1,024.
REQUEST = {
    "model": "demo",
    "prompt": "the quick brown fox jumps over the lazy dog " * 33,
    "max_tokens": 288,
    "gen_length": 1024,
    "ignore_eos": True,
    "stream": True,
}


class ScriptedLoad:
    def __init__(self, capacity: Capacity = CAPACITY) -> None:
        self.tokens_per_pass = 1
        self.step_seconds = 0.001  # without a pause, the front would read many steps at once
        self.most_passes = 0  # in one step
        self.accepted = asyncio.Event()
        self.counts: Counter[str] = Counter()
        self._capacity = capacity

    async def serve(self, pipe) -> None:
        """Takes the workers to start, and then one round of load after another."""
        workers = [asyncio.create_task(self.work(*launch)) for launch in pipe.recv()]
        while order := await asyncio.to_thread(pipe.recv):
            url, clients, requests, self.tokens_per_pass = order
            self.counts.clear()
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
                await asyncio.gather(*(self._client(session, url, requests) for _ in range(clients)))
            pipe.send(self.counts)
        await asyncio.gather(*workers)

    async def _client(self, session: aiohttp.ClientSession, url: str, requests: int) -> None:
        for _ in range(requests):
            async with session.post(f"{url}/v1/completions", json=REQUEST) as reply:
                body = await reply.read()
                assert b'"length"' in body, body[-300:]

    async def work(self, options, token: str) -> None:
        reader, writer = await asyncio.open_connection(options.host, options.port)
        writer.write(CODEC.encode([Hello(PROTOCOL, token, options.role, launch=options.launch)]))
        writer.write(CODEC.encode([Ready(self._capacity, "cpu", "float32", "", "127.0.0.1", [0], [0])]))
        scheduler, commanded = Scheduler(self._capacity, PassBuilder(shifted=False)), asyncio.Event()
        stepping = asyncio.create_task(self._run_steps(scheduler, commanded, writer))
        with contextlib.suppress(ConnectionError):
            while True:
                for message in await read_frame(reader, CODEC):
                    if isinstance(message, Command):
                        scheduler.handle(message)
                    elif isinstance(message, Accepted):
                        self.accepted.set()
                commanded.set()
        stepping.cancel()

    async def _run_steps(self, scheduler: Scheduler, commanded: asyncio.Event, writer) -> None:
        free, received, due = scheduler.pages.free, itertools.count(1), 0.0

        def report(reports: list) -> None:
            nonlocal free
            if scheduler.pages.free != free:
                free = scheduler.pages.free
                reports = [Heartbeat(0, False, free, next(received)), *reports]
            if reports:
                writer.write(CODEC.encode(reports))

        while await commanded.wait():
            report([Fetched(kv.request, kv.attempt, True) for kv in scheduler.allocate_fetches()])
            began = time.monotonic()
            if (step := scheduler.schedule()) is None:
                commanded.clear()
                continue
            report([Started(kv.request, kv.attempt) for kv in step.hand_offs])
            # Left to right, so that every pass gives the client something: the worst case.
            prompts = [scheduler.sequences[request].state.prompt for request in step.requests]
            tokens = [
                prompt[offset % len(prompt)] if index < self.tokens_per_pass else -1
                for prompt, pass_ in zip(prompts, step.passes.values(), strict=True)
                for index, offset in enumerate(pass_.candidates)
            ]
            self.counts.update(
                passes=len(step.passes), turns=sum(done.prefill for done in step.passes.values())
            )
            self.most_passes = max(self.most_passes, len(step.passes))
            reports, now = scheduler.finish(StepResult(tokens)), time.monotonic()
            report([scheduler.describe(step, reports, now - began, now), *reports])
            due = max(due, began - self.step_seconds / 2) + self.step_seconds  # a late step delays no other
            await asyncio.sleep(due - now)


def run(pipe) -> None:
    asyncio.run(ScriptedLoad().serve(pipe))
