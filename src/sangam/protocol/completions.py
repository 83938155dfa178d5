"""OpenAI's completions, and our `infill`."""

from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from sangam.core.errors import RequestError
from sangam.core.request.decoding import TokenScore
from sangam.params import NO_LIMIT
from sangam.prepare.prompts import split_prompts
from sangam.prepare.request import GenerationRequest, PreparedChoice
from sangam.protocol.answer import BaseChoice, ChoicesAnswer, GenerationBody, ResponseBody
from sangam.protocol.logprobs import Offsets, Speller
from sangam.replies import Reply
from sangam.validation.checked import Int, checked, checked_as, expecting, optional
from sangam.validation.prompts import InfillParts

_MaxTokensOrZero = Annotated[
    int,
    checked_as(Annotated[Int, Field(ge=NO_LIMIT, le=2**63 - 1)]),
    expecting("a whole number from 1, or -1 for no limit"),
]


@checked
class CompletionBody(GenerationBody):
    """A request to continue `prompt` or to fill `infill`. A null is the same as a field left out."""

    # `PromptEncoder` checks these two, as it does for Python.
    prompt: SkipValidation[str | list[int] | list[str | list[int]]] | None = optional(
        "Text, token ids, or a list of either."
    )
    infill: SkipValidation[InfillParts] | None = optional(
        "In place of prompt: texts and the lengths of gaps."
    )

    max_tokens: _MaxTokensOrZero | None = optional(
        "Most tokens to return. By default or at -1, the whole canvas or context. With echo, it may be 0."
    )

    def request(self) -> GenerationRequest:
        if self.infill is not None:
            if self.prompt not in (None, ""):  # OpenAI's clients insist on some `prompt`
                raise RequestError("`prompt` cannot be used with `infill`", "prompt")
            return GenerationRequest("infill", self.infill, self.given(), bool(self.stream))
        if self.prompt in (None, []):
            raise RequestError(
                "`prompt` is required" if self.prompt is None else "the prompt is empty", "prompt"
            )
        fields, dry = self.given(), False
        if self.max_tokens == 0 and self.echo:  # without it, `SamplingParams` refuses a 0
            fields["max_tokens"], dry = 1, self.max_completion_tokens is None
        return GenerationRequest("prompt", split_prompts(self.prompt), fields, bool(self.stream), dry=dry)


class _CompletionScores(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]  # None for the first token of an echoed prompt
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(BaseChoice):
    text: str
    logprobs: _CompletionScores | None


class CompletionAnswer(ChoicesAnswer):
    body_type: ClassVar[type[GenerationBody]] = CompletionBody
    summary = "Continue a prompt, or fill the gaps in a text."
    whole_type: ClassVar[Any] = ResponseBody[CompletionChoice]
    chunk_type: ClassVar[Any] = whole_type
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    @cached_property
    def _offsets(self) -> dict[int, Offsets]:
        return {}

    def _logprobs(self, index: int, scores: list[TokenScore]) -> _CompletionScores:
        opening = None
        if index not in self._offsets:
            choice = self.submission.choices[index]
            self._offsets[index] = Offsets(self._speller, choice.new_gaps(), choice.prepared.echo)
            if (of_prompt := self.replies[index].prompt_logprobs) is not None:
                opening = self._of_prompt(choice.prepared, of_prompt)
        own = self._spelled(scores, [self._offsets[index].of_next(score.token_id) for score in scores])
        if opening is None:
            return own
        return {
            "tokens": opening["tokens"] + own["tokens"],
            "token_logprobs": opening["token_logprobs"] + own["token_logprobs"],
            "top_logprobs": opening["top_logprobs"] + own["top_logprobs"],
            "text_offset": opening["text_offset"] + own["text_offset"],
        }

    def _of_prompt(self, prepared: PreparedChoice, scores: list[TokenScore]) -> _CompletionScores:
        """The echo spells the prompt's special tokens, but not a start token that was added to it."""
        first, speller = prepared.prompt_ids[0], Speller(self._tokenizer, False, skip_special=False)
        offsets = list(map(Offsets(speller, None, "").of_next, prepared.prompt_ids))
        added = max(len(speller.spoken(prepared.prompt_ids).decode(errors="replace")) - len(prepared.echo), 0)
        spelled = self._spelled([TokenScore(first, 0.0, []), *scores], [max(at - added, 0) for at in offsets])
        spelled["token_logprobs"][0] = spelled["top_logprobs"][0] = None
        return spelled

    def _spelled(self, scores: list[TokenScore], offsets: list[int]) -> _CompletionScores:
        key = self._speller.key
        return {
            "tokens": [key(score.token_id) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [
                {key(token): value for token, value in [*score.top, (score.token_id, score.logprob)]}
                for score in scores
            ],
            "text_offset": offsets,
        }

    def _content(self, reply: Reply, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}
