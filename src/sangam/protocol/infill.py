"""llama.cpp's `/infill`, which llama.vim and llama.vscode call."""

import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, StrictBool, StrictStr
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from sangam.core.errors import RequestError
from sangam.prepare.request import GenerationRequest
from sangam.protocol.answer import Answer, GenerationBody
from sangam.protocol.fim import gap_request
from sangam.replies import Reply, Submission
from sangam.text.checks import check_unicode
from sangam.text.tokenizer import Tokenizer
from sangam.validation.checked import Float, Int, checked, optional

_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp's ways to ask for a new seed
# Its reply has no place for what most of these add.
_NOT_TAKEN = ("suffix", "echo", "diffusing", "logprobs", "return_trajectory")
_OUR_NAMES = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty", "n_cmpl": "n"}
# The entries of `samplers` that Sangam has, by name and by letter, with the values that turn each off.
_SAMPLERS: dict[tuple[str, str], dict[str, float]] = {
    ("top_k", "k"): {"top_k": 0},
    ("top_p", "p"): {"top_p": 1},
    ("min_p", "m"): {"min_p": 0},
    ("penalties", "e"): {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
}

_Names = Annotated[list[StrictStr], Field(max_length=64)]


class _Chunk(TypedDict):
    text: StrictStr
    filename: NotRequired[StrictStr]


@checked
class InfillBody(GenerationBody):
    """A request for the text between `input_prefix` and `input_suffix`."""

    input_prefix: StrictStr | None = optional("The text before the gap.")
    input_suffix: StrictStr | None = optional("The text after the gap.")
    prompt: StrictStr | None = optional("Follows input_prefix: the cursor's line, up to the cursor.")
    input_extra: Annotated[list[_Chunk], Field(max_length=1024)] | None = optional(
        "Text from other files, which goes before input_prefix as far as it fits."
    )
    n_predict: Int | None = optional("An upper bound on the gap's length; -1 is none.", ge=-2, le=2**63 - 1)
    n_indent: Int | None = optional("End before a line that is indented by fewer characters.", ge=0)
    n_cmpl: Int | None = optional("Another name for n. Above 1, the reply is a list.", ge=1, le=128)
    samplers: _Names | StrictStr | None = optional(
        "Turns off top_k, top_p, min_p and penalties unless listed."
    )
    repeat_last_n: Int | None = optional(
        "0 turns the penalties off. Otherwise they see the whole text.", ge=-1
    )
    t_max_predict_ms: Float | None = optional("Has no effect, since a filling is not written left to right.")
    repeat_penalty: Float | None = optional("Another name for repetition_penalty.", ge=0.01, le=100)
    return_tokens: StrictBool | None = optional("Give the token ids in tokens.")
    response_fields: _Names | None = optional("Give only these fields, as in timings/predicted_n.")

    def request(self) -> GenerationRequest:
        if self.input_prefix is None and self.input_suffix is None:
            raise RequestError("`input_prefix` or `input_suffix` is required", "input_prefix")
        fields, names = self.given(), {"prompt": "input_prefix", "suffix": "input_suffix"}
        for name in (name for name in _NOT_TAKEN if fields.get(name, False) is not False):
            raise RequestError(f"`{name}` is not offered here: use /v1/fim/completions", name)
        for theirs, ours in _OUR_NAMES.items():
            if (value := getattr(self, theirs)) is not None:
                fields[ours], names[ours] = value, theirs
        for spellings, off in _SAMPLERS.items():
            if self.samplers is not None and set(spellings).isdisjoint(self.samplers):
                fields |= off
        if self.repeat_last_n == 0:
            fields |= _SAMPLERS["penalties", "e"]
        if self.seed in _RANDOM_SEEDS:
            del fields["seed"]
        extra = "".join(chunk["text"].rstrip("\n") + "\n\n" for chunk in self.input_extra or ())
        check_unicode(extra, "input_extra")
        prefix = extra + (self.input_prefix or "") + (self.prompt or "")
        fields |= {"suffix": self.input_suffix or "", "diffusing": False, "return_trajectory": False}
        return replace(gap_request([prefix], fields, self.stream), names=names)


class _Result(TypedDict, total=False):
    index: int
    content: str
    tokens: list[int]
    stop: bool
    model: str
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    weight_version: str
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int
    truncated: bool
    timings: dict[str, float]


class _IndentLimit:
    """Passes text on until a line, other than the first, is indented too little."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._held = ""  # line ends and indentation, whose fate the next character decides
        self.reached = False

    def feed(self, text: str, last: bool) -> str:
        text, self._held = self._held + text, ""
        for line in re.finditer(r"[\r\n]\s*", text) if self._least else ():
            if line.end() == len(text):
                if not last:
                    text, self._held = text[: line.start()], line[0]
            elif len(line[0].rpartition("\n")[2]) < self._least:
                self.reached = True
                return text[: line.start()]
        return text


class InfillAnswer(Answer):
    body_type = InfillBody
    summary = "Fill the gap between a prefix and a suffix, as llama.cpp does."
    whole_type, chunk_type = _Result | list[_Result], _Result
    id_prefix = "cmpl"
    ends_with_done = False

    def __init__(
        self, body: GenerationBody, submission: Submission, model: str, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(body, submission, model, tokenizer)
        assert isinstance(body, InfillBody)
        self._body, self._model, self._began = body, model, time.monotonic()
        self._indents = [_IndentLimit(body.n_indent or 0) for _ in submission.choices]
        self._predicted = [0] * self.n  # tokens, by choice

    async def whole(self) -> dict[str, Any] | list[dict[str, Any]]:
        texts, tokens = [""] * self.n, [list[int]() for _ in range(self.n)]
        async for piece in self._pieces():
            texts[piece.index] += piece.text
            tokens[piece.index] += piece.token_ids
        results = [self._result(index, texts[index], tokens[index]) for index in range(self.n)]
        return results if self.n > 1 else results[0]

    async def events(self) -> AsyncGenerator[dict[str, Any], None]:
        try:
            async with aclosing(self._pieces()) as pieces:
                async for piece in pieces:
                    if piece.text or piece.token_ids:
                        yield {
                            "index": piece.index,
                            "content": piece.text,
                            "tokens": piece.token_ids,
                            "stop": False,
                        }
                    if piece.finish_reason:
                        yield self._result(piece.index, "", [])
        except Exception as error:
            self.error = error
            raise

    async def _pieces(self) -> AsyncGenerator[Reply, None]:
        """The pieces of every choice, cut by `n_indent`, and with token ids only if those were asked for."""
        running, with_ids = set(range(self.n)), self._body.return_tokens or self._params.return_token_ids
        async with aclosing(self.submission.pieces()) as pieces:
            async for piece in pieces:
                if (indent := self._indents[piece.index]).reached:
                    continue
                text = indent.feed(piece.text, last=piece.finish_reason is not None)
                piece = replace(
                    piece, text=text, finish_reason="stop" if indent.reached else piece.finish_reason
                )
                self._count(piece)
                self._predicted[piece.index] += piece.completion_tokens
                yield piece if with_ids else replace(piece, token_ids=[])
                if piece.finish_reason:
                    running.remove(piece.index)
                if not running:
                    self.submission.cancel()
                    return

    def _result(self, index: int, content: str, tokens: list[int]) -> dict[str, Any]:
        reply, gap = self.replies[index], self.submission.choices[index].prepared.gap
        limited = reply.finish_reason == "length" or self._indents[index].reached
        result = {
            "index": index,
            "content": content,
            "tokens": tokens,
            "stop": True,
            "model": self._model,
            "stop_type": "limit" if limited else "word" if reply.stop_string else "eos",
            "stopping_word": reply.stop_string or "",
            "weight_version": self.weight_version,
            "tokens_predicted": self._predicted[index],
            "tokens_evaluated": self.prompt_tokens,
            "tokens_cached": reply.cached_tokens,
            "truncated": bool(gap and gap.truncated),
            "timings": self._timings(reply),
        }
        if not self._body.response_fields:
            return result
        paths = result | {f"timings/{name}": value for name, value in self._timings(reply).items()}
        return {path: paths[path] for path in self._body.response_fields if path in paths}

    def _timings(self, reply: Reply) -> dict[str, float]:
        """The time in prefills counts as the prompt's, and the rest as the filling's."""
        prefill = reply.timings.prefill_s if reply.timings else 0.0
        parts = {
            "prompt": (self.prompt_tokens, prefill),
            "predicted": (self._predicted[reply.index], max(time.monotonic() - self._began - prefill, 0.0)),
        }
        timings: dict[str, float] = {}
        for name, (count, seconds) in parts.items():
            timings[f"{name}_n"], timings[f"{name}_ms"] = count, 1000 * seconds
            timings[f"{name}_per_token_ms"] = 1000 * seconds / count if count else 0.0
            timings[f"{name}_per_second"] = count / seconds if seconds else 0.0
        return timings
