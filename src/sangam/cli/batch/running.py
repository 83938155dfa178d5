"""Keeps the workers full with a batch's requests, and turns each outcome into a result."""

import asyncio
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from sangam.async_llm import AsyncLLM
from sangam.cli.batch.reading import BatchFile, BatchLine
from sangam.cli.batch.results import ID_PREFIX, Result, Results
from sangam.cluster.served_model import read_samplers
from sangam.core.errors import ConfigError, OverloadedError, SangamError, UnavailableError, UnknownModelError
from sangam.models.files import read_template_file
from sangam.models.locations import names_a_folder
from sangam.models.lora.sources import find_adapter, holds_adapter
from sangam.protocol.errors import describe
from sangam.protocol.formats import start_answer
from sangam.text.terminal import for_terminal

logger = logging.getLogger(__name__)

_STREAMING_FIELDS = ("stream", "stream_options", "diffusing")
_REQUESTS_PER_SLOT = 2  # one runs, and one waits to take its place
_BACKLOG_PER_REQUEST = 8  # finished results that a stream may hold back behind a slow one
_RETRY_S = 0.2
_FAILURES_SHOWN = 20
_LOG_EVERY_S = 30


@dataclass
class BatchCounts:
    total: int
    earlier: int  # answered by an earlier run
    succeeded: int = 0
    failed: int = 0
    tokens: int = 0
    seconds: float = 0

    @property
    def done(self) -> int:
        return self.earlier + self.succeeded + self.failed

    def __str__(self) -> str:
        text = f"{self.earlier + self.succeeded} of {self.total} requests succeeded"
        if self.earlier:
            text += f" ({self.earlier} in an earlier run)"
        text += f", {self.failed} failed"
        if self.done < self.total:
            text += f", {self.total - self.done} were not run"
        if self.tokens:
            text += f"; {self.tokens} tokens in {self.seconds:.1f} s"
        return text


def settings_of(llm: AsyncLLM, max_default_gen_length: int | None) -> str:
    """What shapes a reply besides its request. Devices, layouts and budgets may change between runs."""
    settings = llm.settings
    model = os.path.realpath(settings.model) if names_a_folder(settings.model) else settings.model
    weights = (settings.revision, settings.load_format == "dummy", settings.dtype, settings.quantization)
    lengths = (settings.max_model_len, max_default_gen_length, settings.tokens_per_pass)
    # Empty by default, so that results stored without these flags still count.
    later: list[tuple[str, str]] = []
    if (tokenizer := settings.tokenizer) is not None:
        later.append(("tokenizer", os.path.realpath(tokenizer) if names_a_folder(tokenizer) else tokenizer))
    if settings.chat_template is not None:
        later.append(("chat_template", read_template_file(settings.chat_template)))
    if settings.sampler_file is not None:
        later.append(("sampler_file", read_samplers(settings.sampler_file)))
    if settings.reasoning_parser != "auto":
        later.append(("reasoning_parser", settings.reasoning_parser))
    # An adapter goes by its content, since a trainer writes to one folder again and again.
    if names_a_folder(own := os.path.expanduser(settings.model)) and holds_adapter(Path(own)):
        later.append(("adapter", find_adapter(own)[0].digest))
    for name, path in sorted(settings.adapters.items()):
        local = names_a_folder(os.path.expanduser(path))
        later.append((f"adapter {name}", find_adapter(path)[0].digest if local else path))
    return repr((model, settings.attention, weights, lengths, sorted(llm.defaults.given().items()), *later))


async def run_batch(llm: AsyncLLM, model_name: str, source: BatchFile, results: Results) -> BatchCounts:
    line_of: dict[str, int] = {}
    malformed = 0
    for line in source:
        line_of[line.key] = line.number
        malformed += line.error is not None
    if not line_of:
        raise ConfigError(f"{source.name} holds no requests")
    answered = results.answered(line_of)
    counts = BatchCounts(total=len(line_of), earlier=len(answered))

    def unanswered() -> Iterable[BatchLine]:
        for key, line in zip_longest(line_of, source):
            if line is None or line.key != key:
                raise ConfigError(f"{source.name} was changed while it was being answered")
            if key not in answered:
                yield line

    async with AsyncExitStack() as stack:
        if counts.earlier + malformed < counts.total:
            await stack.enter_async_context(llm)
        results.begin()
        stack.callback(lambda: logger.info("%s", counts))
        count = stack.enter_context(_progress(counts, quiet=results.on_terminal))
        await _answer_all(llm, model_name, unanswered(), results, count)
        results.finish(line_of)
    return counts


async def _answer_all(
    llm: AsyncLLM,
    model_name: str,
    lines: Iterable[BatchLine],
    results: Results,
    count: Callable[[Result], None],
) -> None:
    slots = max(1, len(llm.status()["workers"])) * llm.settings.max_num_seqs
    most = min(_REQUESTS_PER_SLOT * slots, slots + llm.settings.max_pending)
    turns: dict[asyncio.Task[Result], int] = {}
    finished: asyncio.Queue[asyncio.Task[Result]] = asyncio.Queue()

    async def deliver_next() -> None:
        task = await finished.get()
        results.write(turns.pop(task), task.result())
        count(task.result())

    try:
        for turn, line in enumerate(lines):
            task = asyncio.create_task(_answer(llm, model_name, line))
            task.add_done_callback(finished.put_nowait)
            turns[task] = turn
            while len(turns) >= most or results.backlog >= _BACKLOG_PER_REQUEST * most:
                await deliver_next()
        while turns:
            await deliver_next()
    finally:
        for task in turns:
            task.cancel()
        await asyncio.gather(*turns, return_exceptions=True)


async def _answer(llm: AsyncLLM, model_name: str, line: BatchLine) -> Result:
    result: Result = {"id": ID_PREFIX + line.key, "custom_id": line.custom_id, "response": None}
    if line.error is not None:
        return result | {"error": _error(line, str(line.error), line.error.code or "invalid_request")}
    error = None
    body: Mapping[str, Any]
    try:
        status, body = 200, await _respond(llm, model_name, line)
    except UnavailableError:  # every later line would fail too
        raise
    except Exception as cause:
        if not isinstance(cause, SangamError):
            logger.exception("Line %d could not be answered", line.number)
        status, body = describe(cause)
        hint = ": see --model and --served-model-name" if isinstance(cause, UnknownModelError) else ""
        error = _error(line, body["error"]["message"] + hint, body["error"]["code"] or "invalid_request")
    response = {"status_code": status, "request_id": f"req_{uuid.uuid4().hex}", "body": body}
    return result | {"response": response, "error": error}


async def _respond(llm: AsyncLLM, model_name: str, line: BatchLine) -> dict[str, Any]:
    body = {name: value for name, value in line.body.items() if name not in _STREAMING_FIELDS}
    while True:
        try:
            with await start_answer(llm, model_name, line.url, body) as answer:
                whole = await answer.whole()
                assert isinstance(whole, dict)  # only /infill gives a list, and no line may call it
                return whole
        except OverloadedError:  # lines with several choices have filled the queue
            await asyncio.sleep(_RETRY_S)


def _error(line: BatchLine, message: str, code: str) -> dict[str, Any]:
    return {"code": code, "message": f"line {line.number}: {message}", "line": line.number}


@contextmanager
def _progress(counts: BatchCounts, quiet: bool) -> Iterator[Callable[[Result], None]]:
    """Gives a function that counts a result, with a bar on a terminal, and a line now and then in a log."""
    began = logged = time.monotonic()
    console = Console(stderr=True)
    has_bar = os.isatty(2) and console.is_interactive and not quiet
    columns = BarColumn(), MofNCompleteColumn(), "{task.description}", TimeElapsedColumn()
    bar = Progress(*columns, TimeRemainingColumn(), console=console, redirect_stdout=False, transient=True)
    task = bar.add_task("", total=counts.total, completed=counts.earlier)

    def count(result: Result) -> None:
        nonlocal logged
        now = time.monotonic()
        counts.seconds = now - began
        if result["error"] is None:
            counts.succeeded += 1
            counts.tokens += result["response"]["body"]["usage"]["completion_tokens"]
        else:
            counts.failed += 1
            if counts.failed <= _FAILURES_SHOWN:
                console.out(for_terminal(result["error"]["message"]), highlight=False)
            elif counts.failed == _FAILURES_SHOWN + 1:
                console.out("Further failures are only in the results.", highlight=False)
        bar.update(task, completed=counts.done, description=f"{counts.failed} failed")
        if not has_bar and now - logged > _LOG_EVERY_S:
            logged = now
            logger.info("%d of %d requests done, %d failed", counts.done, counts.total, counts.failed)

    with bar if has_bar else nullcontext():
        yield count
