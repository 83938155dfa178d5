"""Many short requests through a real hybrid server, while clients hang up and workers are killed.

It fails unless every reply is the oracle's, every page is free afterwards, and the front process's
memory stays flat.
"""

import argparse
import asyncio
import json
import random
import signal
import sys
import time
from collections import Counter

import aiohttp
import psutil

from tests.oracle_requests import ORACLE, request_fields
from tests.servers import Server, wait_until

SERVER = ("--layout", "1P2C", "--overflow-threshold", 200, "--dtype", "float32")
POOL = ("--page-size", 16, "--kv-cache-tokens", 1024)  # too small for all the clients, so that some queue
WORKERS = 3
CLIENTS = 48
CANCELLED_SHARE = 0.1
WARM_UP_SHARE = 0.1
MOST_PASSES = 8
MOST_GROWTH = 1024  # bytes for each finished request


def short_cases():
    cases = map(json.loads, (ORACLE / "cases.jsonl").read_text(encoding="utf-8").splitlines())
    cached = [
        case for case in cases if case["model"] == "tiny-llada" and case["policy"] in ("dual", "prefix")
    ]
    return [case for case in cached if case["passes"] <= MOST_PASSES]


class Soak:
    def __init__(self, server, requests, kills, seed):
        self.outcomes = Counter()
        self.killed = Counter()  # by role
        self.memory = []  # (requests finished, resident bytes), at each tenth of the run
        self._server, self._requests, self._kills = server, requests, kills
        self._front = psutil.Process(server.process.pid)
        self._random = random.Random(seed)
        self._cases = short_cases()

    async def run(self):
        numbers = iter(range(self._requests))
        connector = aiohttp.TCPConnector(limit=0)
        async with (
            aiohttp.ClientSession(self._server.url, connector=connector) as session,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(self._kill_workers(session))
            for _ in range(CLIENTS):
                tasks.create_task(self._client(session, numbers))

    async def _client(self, session, numbers):
        for _ in numbers:
            try:
                outcome = await self._request(session)
            except (aiohttp.ClientError, TimeoutError) as error:
                outcome = f"lost ({type(error).__name__})"
            self.outcomes[outcome] += 1
            if self.outcomes.total() % round(self._requests * WARM_UP_SHARE) == 0:
                self.memory.append((self.outcomes["correct"], self._front.memory_info().rss))
                print(f"{dict(self.outcomes)}, {self.memory[-1][1] / 2**20:.1f} MiB", file=sys.stderr)

    async def _request(self, session):
        case = self._random.choice(self._cases)
        cancel = self._random.random() < CANCELLED_SHARE
        stream = cancel or self._random.random() < 0.5
        body = {"prompt": case["prompt_ids"], "max_tokens": case["canvas"], "stream": stream}
        body |= request_fields(case) | {"ignore_eos": True, "return_token_ids": True}
        async with session.post("/v1/completions", json=body) as response:
            if response.status != 200:
                return f"lost ({response.status})"
            if cancel:
                if self._random.random() < 0.5:  # otherwise it is still queued or in its first prefill
                    await response.content.readline()
                response.close()
                return "cancelled"
            text = await response.text()
        lines = [line.removeprefix("data: ") for line in text.splitlines()]
        events = [json.loads(line) for line in lines if line.startswith("{")]
        if any("error" in event for event in events):
            return "lost (error event)"
        token_ids = [token for event in events for token in event["choices"][0]["token_ids"]]
        return "correct" if token_ids == case["canvas_ids"] else "wrong"

    async def _kill_workers(self, session):
        """Evenly over the run, each time a worker that holds pages."""
        while self.killed.total() < self._kills and self.outcomes.total() < self._requests:
            await asyncio.sleep(0.2)
            if self.outcomes.total() < self._requests * (self.killed.total() + 1) / (self._kills + 1):
                continue
            async with session.get("/cluster") as response:
                workers = (await response.json())["workers"]
            children = {child.pid: child for child in self._front.children()}
            busy = [w for w in workers if w["free_pages"] < w["total_pages"] and w["pid"] in children]
            if busy:
                victim = self._random.choice(busy)
                children[victim["pid"]].send_signal(signal.SIGKILL)
                self.killed[victim["role"]] += 1


def is_whole_and_idle(server):
    return [w["state"] for w in server.cluster()["workers"]] == ["ready"] * WORKERS and server.is_idle()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--time-limit", type=float, default=1800, help="seconds")
    arguments = parser.parse_args()
    if arguments.requests < 100:
        parser.error("--requests must be at least 100")

    with Server(*SERVER, *POOL) as server:
        soak, began = Soak(server, arguments.requests, arguments.kills, arguments.seed), time.monotonic()
        try:
            asyncio.run(asyncio.wait_for(soak.run(), arguments.time_limit))
        except TimeoutError:
            sys.exit(f"FAILED: not done within --time-limit; so far {dict(soak.outcomes)}")
        seconds = time.monotonic() - began
        wait_until(lambda: is_whole_and_idle(server), "every worker to be back, with every page free")

    (warm, before), (finished, after) = soak.memory[0], soak.memory[-1]
    growth = (after - before) / max(finished - warm, 1)
    print(f"{arguments.requests} requests in {seconds:.0f} s: {dict(soak.outcomes)}")
    print(f"{soak.killed.total()} workers killed: {dict(soak.killed)}; every page is free")
    print(f"front process: {before / 2**20:.1f} to {after / 2**20:.1f} MiB, {growth:.0f} bytes a request")
    failures = {
        "requests were lost or wrong": soak.outcomes.keys() - {"correct", "cancelled"},
        "too few workers were killed": soak.killed.total() < arguments.kills,
        "the front process grew": growth >= MOST_GROWTH,
        "the server's log has a traceback": "Traceback" in server.log,
    }
    if any(failures.values()):
        sys.exit(f"{server.log}\nFAILED: {'; '.join(name for name, failed in failures.items() if failed)}")


if __name__ == "__main__":
    main()
