"""Answers one parsed generation request, whatever carried it: HTTP, or a line of a batch file."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, Self

from sangam.api.completions import ChatWriter, CompletionWriter
from sangam.api.errors import UnknownModelError
from sangam.api.fields import CHAT, COMPLETIONS, parse_options
from sangam.api.outcome import Outcome
from sangam.async_llm import AsyncLLM
from sangam.core.errors import OverloadedError, RequestError
from sangam.replies import Submission
from sangam.text.checks import quote
from sangam.text.prompts import split_prompts

__all__ = ["CHAT", "COMPLETIONS", "Answer", "check_model", "start_answer"]

MAX_CHOICES = 1024  # prompts times n, in one request


class Answer:
    """A request that is running. Leaving its `with` block cancels what is left of it.

    Read it once: with `events` if `outcome.stream`, and otherwise with `whole`.
    """

    def __init__(self, submission: Submission, writer: CompletionWriter, outcome: Outcome) -> None:
        self.submission = submission
        self.outcome = outcome
        self._writer = writer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        self.submission.cancel()

    async def whole(self) -> dict[str, Any]:
        choices = [self._writer.choice(reply) for reply in await self.submission.replies()]
        return self._writer.whole(choices)

    async def events(self) -> AsyncGenerator[dict[str, Any], None]:
        try:
            async with aclosing(self.submission.pieces()) as pieces:
                async for piece in pieces:
                    yield self._writer.chunk(self._writer.choice(piece))
        except Exception as error:
            self.outcome.error = error
            raise
        if last := self._writer.usage_chunk():
            yield last


async def start_answer(llm: AsyncLLM, model_name: str, route: str, body: Mapping[str, Any]) -> Answer:
    """Check a request and start it. `errors.describe` gives the status and body for whatever this raises."""
    if route not in (CHAT, COMPLETIONS):
        raise RequestError(f"the route must be {CHAT} or {COMPLETIONS}, not {quote(route)}", "url")
    given = {name: value for name, value in body.items() if value is not None}
    check_model(given.get("model", ""), model_name)
    prompt_param = "messages" if route == CHAT else "prompt"
    if prompt_param not in given:
        raise RequestError(f"`{prompt_param}` is required", prompt_param)
    options = parse_options(given, prompt_param, llm.defaults)
    n = options.params.n or 1
    if route == CHAT:
        prompts = [await llm.encoder.encode_chat(given["messages"], llm.max_length)]
    else:
        prompts = await llm.encoder.encode(_split(given["prompt"], n), llm.max_length)
    try:
        submission = await llm.submit(prompts, options.params, prompt_param)
    except OverloadedError:
        _require_admissible(llm, len(prompts) * n, "n" if n > 1 else prompt_param)
        raise
    outcome = Outcome(route, options.stream, prompt_tokens=sum(map(len, prompts)), n=n)
    writer = (ChatWriter if route == CHAT else CompletionWriter)(model_name, options, outcome)
    return Answer(submission, writer, outcome)


def check_model(name: object, model_name: str) -> None:
    if not isinstance(name, str):
        raise RequestError(f"`model` must be a string, not {quote(name)}", "model")
    if name not in ("", model_name):
        raise UnknownModelError(
            f"the model {quote(name)} does not exist; this server has {model_name!r}", "model"
        )


def _split(prompt: object, n: int) -> list[object]:
    prompts = split_prompts(prompt)
    if not prompts:
        raise RequestError("the prompt is empty", "prompt")
    if (choices := len(prompts) * n) > MAX_CHOICES:
        raise RequestError(
            f"the prompts and `n` ask for {choices} choices; the limit is {MAX_CHOICES}", "prompt"
        )
    return prompts


def _require_admissible(llm: AsyncLLM, choices: int, param: str) -> None:
    """Retrying is futile if the choices outnumber all seats, or overflowed a whole and idle cluster."""
    status, settings = llm.status(), llm.settings
    workers = status["workers"]
    whole = bool(workers) and all(worker["state"] == "ready" for worker in workers)
    idle = not (status["pending"] or status["active"])
    if (whole and idle) or choices > settings.max_pending + len(workers) * settings.max_num_seqs:
        raise RequestError(
            f"{choices} choices are more than this server can hold at once, on its workers and in its "
            f"queue of {settings.max_pending} (--max-pending): split the request",
            param,
            "too_many_choices",
        )
