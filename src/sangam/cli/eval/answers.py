"""Gets the answers to a task's requests, and keeps each on disk so that an interrupted run can resume."""

import asyncio
import json
import sqlite3
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from sangam.bench.progress import RunCounts, show_progress, to_stderr
from sangam.core.errors import ConfigError, SangamError
from sangam.replies import gather_or_cancel
from sangam.text.checks import quote

Body = dict[str, Any]

_FORMAT_VERSION = 1
_CLOCK_TICK = 1e-9


class Answered(NamedTuple):
    response: Body
    seconds: float  # since the answer before it, so that they add up to the time that a run took


class AnswerSource(NamedTuple):
    """A model, as it was when the run began."""

    post: Callable[[str, Body], Awaitable[Body]]
    weight_version: str
    identity: str  # stands for all that shapes an answer, and its time, besides the request
    concurrency: int

    async def ask(self, route: str, body: Body) -> Body:
        response = await self.post(route, body)
        if response["weight_version"] != self.weight_version:
            versions = f"from version {quote(self.weight_version)} to {quote(response['weight_version'])}"
            raise SangamError(f"the server's weights changed during the run, {versions}")
        return response


class AnswerStore:
    def __init__(self, path: Path) -> None:
        """Any method may raise `sqlite3.Error`."""
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        [[version]] = self._db.execute("PRAGMA user_version")
        if version not in (0, _FORMAT_VERSION):
            raise ConfigError(f"{path} has format {version}, and this Sangam reads {_FORMAT_VERSION}")
        self._db.executescript(
            f"PRAGMA user_version = {_FORMAT_VERSION}; PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, response TEXT, seconds REAL)"
        )

    def close(self) -> None:
        self._db.close()

    async def answer(self, source: AnswerSource, route: str, bodies: Sequence[Body]) -> list[Answered]:
        keys, seen = [], Counter[str]()
        for body in bodies:
            digest = sha256(json.dumps([source.identity, route, body], sort_keys=True).encode()).hexdigest()
            seen[digest] += 1  # each is asked and timed, even if a task has it twice
            keys.append(f"{digest} {seen[digest]}")
        rows = {key: self._find(key) for key in keys}
        missing = [(key, body) for key, body in zip(keys, bodies, strict=True) if not rows[key]]
        to_stderr(f"{len(bodies):,} requests, of which {len(bodies) - len(missing):,} were answered before")
        counts, left, latest = RunCounts(len(missing)), iter(missing), time.monotonic()

        async def take_requests() -> None:
            nonlocal latest
            for key, body in left:
                counts.sent += 1
                response = json.dumps(await source.ask(route, body))
                before, latest = latest, time.monotonic()
                rows[key] = response, max(latest - before, _CLOCK_TICK)
                self._db.execute("REPLACE INTO answers VALUES (?, ?, ?)", (key, *rows[key]))
                counts.completed += 1

        progress = asyncio.create_task(show_progress(counts, to_stderr))
        try:
            await gather_or_cancel(take_requests() for _ in range(min(source.concurrency, len(missing))))
        finally:
            progress.cancel()
            await asyncio.wait([progress])
        return [Answered(json.loads(response), seconds) for response, seconds in rows.values()]

    def _find(self, key: str) -> Any:
        """A row that a crash has damaged counts as missing."""
        query = "SELECT response, seconds FROM answers WHERE key = ? AND json_valid(response) AND seconds > 0"
        return self._db.execute(query, (key,)).fetchone()
