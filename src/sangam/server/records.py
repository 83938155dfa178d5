"""One request in numbers: a line of the request log. It never holds a prompt or a reply."""

import re

import msgspec

from sangam.core.timing import Timings
from sangam.protocol.answer import Answer
from sangam.protocol.errors import describe
from sangam.protocol.likelihood import LikelihoodResponse

FORMAT_VERSION = 1
CLIENT_LEFT = 499  # nginx's code
# An error's `param` can be a name that the client made up, and so any text.
_FIELD_PATH = re.compile(r"[A-Za-z_][A-Za-z0-9_.$\[\]-]{0,127}")


class Record(msgspec.Struct, kw_only=True):
    """A line of the request log. The defaults describe a request that was refused before it could start."""

    version: int = FORMAT_VERSION
    id: str
    time: float
    route: str
    status: int
    code: str | None = None
    param: str | None = None
    traceparent: str | None = None
    completion_id: str | None = None
    stream: bool | None = None
    prompts: int | None = None
    n: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int = 0
    completion_tokens: int = 0
    gen_length: int | None = None
    max_tokens: int | None = None
    forward_passes: int = 0
    finish_reasons: list[str | None] = []
    latency_s: float
    first_token_s: float | None = None
    timings: dict[str, float] | None = None

    def add_error(self, error: Exception) -> None:
        status, body = describe(error)
        param = body["error"]["param"]
        self.status, self.code = status, body["error"]["code"]
        self.param = param if param and _FIELD_PATH.fullmatch(param) else None

    def add_scored(self, scored: LikelihoodResponse) -> None:
        """The model only reads the continuation, so its tokens count as the prompt's."""
        usage = scored["usage"]
        self.stream, self.prompts, self.prompt_tokens = False, 1, usage["total_tokens"]
        self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        self.forward_passes = usage["forward_passes"]

    def add(self, answer: Answer, arrived: float) -> None:
        """Take in an answer that has ended. `arrived` is by the monotonic clock."""
        generations = [choice.generation for choice in answer.submission.choices]
        states = [generation.state for generation in generations]
        self.completion_id, self.stream, self.n = answer.id, answer.stream, answer.n
        self.prompts, self.prompt_tokens = len(states) // answer.n, answer.prompt_tokens
        self.cached_tokens = sum(generation.cached_tokens for generation in generations[:: answer.n])
        self.gen_length = max(state.decoding.gen_length for state in states)
        self.max_tokens = max(state.decoding.max_tokens for state in states)
        self.finish_reasons = [
            reply.finish_reason if reply else None for reply in map(answer.replies.get, range(len(states)))
        ]
        self.timings = Timings.mean([generation.timings for generation in generations]).as_dict()
        if firsts := [one.first_token_at for one in generations if one.first_token_at is not None]:
            self.first_token_s = round(min(firsts) - arrived, 6)
        if all(self.finish_reasons):
            usage = answer.usage()
            self.completion_tokens, self.forward_passes = usage["completion_tokens"], usage["forward_passes"]
            return
        self.completion_tokens = sum(min(state.final, state.decoding.max_tokens) for state in states)
        self.forward_passes = sum(state.passes for state in states)
        if answer.error:  # a stream's status is sent before its fate is known
            self.add_error(answer.error)
        elif self.status == 200:
            self.status = CLIENT_LEFT
