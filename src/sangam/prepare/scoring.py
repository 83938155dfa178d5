"""From a text to score to the passes that score it. Each pass is a request of its own to the workers."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import eq
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictBool

from sangam.core.errors import RequestError
from sangam.core.request.decoding import Decoding, Scoring
from sangam.params import SamplingParams
from sangam.prepare.decoding import Limits, adapter_number, longest
from sangam.prepare.prompts import PromptEncoder
from sangam.prepare.sizes import MAX_REPEATED
from sangam.validation.checked import Float, Int, checked, checked_as, optional

DEFAULT_SAMPLES = 128
# A block-causal model scores a long text in passes of about so many rows, since a pass cannot be cut.
_PASS_ROWS = 1024
_MOST_OPEN_ROWS = 4096  # Nemotron's masked text is one block

_Offsets = Annotated[
    Sequence[int],
    checked_as(Annotated[tuple[Annotated[Int, Field(ge=0)], ...], Field(min_length=1, max_length=2**17)]),
    BeforeValidator(lambda offsets: offsets.tolist() if hasattr(offsets, "tolist") else offsets),
]


@checked
class LikelihoodParams:
    """How a continuation is scored. A null is the same as a field left out."""

    model: str | None = optional("The name of an adapter, or of the served model, which is the default.")
    samples: Int | None = optional("Random maskings to average over; 128 by default.", ge=1, le=2**16)
    masked: _Offsets | None = optional("Instead: mask these offsets of the continuation, and run one pass.")
    cfg_scale: Float | None = optional("Classifier-free guidance; 0 is none.", ge=0, le=100)
    seed: Int | None = optional("Fixes the maskings. By default, new ones.", ge=-(2**63), le=2**64 - 1)
    block_length: Int | None = optional("A block-causal model's blocks, if not its own.", ge=1, le=_PASS_ROWS)
    priority: Int | None = optional("Lower goes first; 0 by default.", ge=-(2**63), le=2**63 - 1)
    cache_salt: str | None = optional("Share cached prefixes only with this salt's requests.", max_length=256)
    add_special_tokens: StrictBool | None = optional(
        "Give a prompt of text its start token; true by default."
    )

    def with_defaults(self, defaults: SamplingParams) -> "LikelihoodParams":
        own = {name: getattr(self, name) for name in LikelihoodParams.__dataclass_fields__}
        return LikelihoodParams(
            **{name: getattr(defaults, name, None) if value is None else value for name, value in own.items()}
        )


@dataclass(frozen=True)
class ScoredText:
    """A prompt and its continuation, checked and ready to score."""

    prompt: list[int]
    continuation: list[int]
    params: LikelihoodParams
    exact: bool  # the model is causal, and nothing is masked
    alternatives: int
    _limits: Limits
    _shared: Decoding  # the fields that all its passes have in common

    @property
    def estimated(self) -> bool:
        return not self.exact and self.params.masked is None

    def maskings(self) -> Counter[tuple[int, ...]]:
        """The offsets that each sample scores, and how many samples have just those.

        The numbers of masks are spread evenly over 1 to the length from a random start, so the estimate has
        no bias, and less variance than with independent draws.
        """
        length, samples = len(self.continuation), self.params.samples or DEFAULT_SAMPLES
        if not self.estimated:
            return Counter([tuple(sorted(self.params.masked or range(length)))])
        draws = random.Random(None if self.params.seed is None else self.params.seed % 2**64)
        start, offsets = draws.randrange(length), list(range(length))
        counts = ((start + sample * length) // samples + 1 for sample in range(samples))
        return Counter(tuple(sorted(draws.sample(offsets, count))) for count in counts)

    def passes(self, offsets: Sequence[int]) -> list[tuple[list[int], Decoding]]:
        """The prompt and the decoding of each request that it takes to score these ascending offsets."""
        limits, shared, context = self._limits, self._shared, len(self.prompt)
        scoring = shared.scoring
        assert scoring is not None
        ids = self.prompt + self.continuation
        ids += [limits.mask_id] * (-len(ids) % shared.routing_block)
        rows = len(ids)
        if shared.causal and not scoring.open:
            rows = _PASS_ROWS // scoring.attention_block * scoring.attention_block
        parts: dict[int, list[int]] = {}
        for offset in offsets:
            parts.setdefault((context + offset) // rows, []).append(context + offset)
            if not self.exact:
                ids[context + offset] = limits.mask_id
        requests = []
        for index, positions in parts.items():
            start = max(index * rows, context)
            canvas = tuple(ids[start : (index + 1) * rows])
            part = replace(
                scoring,
                offsets=tuple(position - start for position in positions),
                tokens=tuple(self.continuation[position - context] for position in positions),
            )
            sizes: dict[str, Any] = dict.fromkeys(("gen_length", "max_tokens", "block_length"), len(canvas))
            requests.append((ids[:start], replace(shared, template=canvas, scoring=part, **sizes)))
        return requests


async def encode_pair(
    encoder: PromptEncoder, prompt: object, continuation: object, max_tokens: int, adds_start: bool
) -> tuple[list[int], list[int]]:
    """Two texts are encoded as one. Spaces and any token across the boundary go to the continuation."""
    if isinstance(prompt, str) and isinstance(continuation, str) and continuation:
        await encoder.encode([continuation], max_tokens, "continuation", False)  # so that an error names it
        own, whole = await encoder.encode(
            [prompt.rstrip(" "), prompt + continuation], max_tokens, "prompt", False
        )
        split = sum(takewhile(bool, map(eq, own, whole)))
        first, rest = whole[:split], whole[split:]
    else:
        [first] = await encoder.encode([prompt], max_tokens, "prompt", False)
        if isinstance(continuation, str):
            rest = await encoder.encode_suffix(continuation, max_tokens, "continuation")
        else:
            [rest] = await encoder.encode([continuation], max_tokens, "continuation")
    if isinstance(prompt, str):
        start = encoder.missing_special_tokens(first)[0] if adds_start else []
        first = start + first or encoder.start_of_text()
    return first, rest


def prepare_scoring(
    prompt: list[int],
    continuation: list[int],
    params: LikelihoodParams,
    limits: Limits,
    alternatives: int = 1,
) -> ScoredText:
    """`params` has the server's defaults in it."""
    if limits.method.name == "denoise":
        message = "DiffusionGemma gives no likelihood: it has no masks, and does not predict the next token"
        raise RequestError(message, "continuation", "unsupported_parameter")
    for name, ids in (("prompt", prompt), ("continuation", continuation)):
        if not ids:
            raise RequestError(f"the {name} is empty", name)
    _check_masks(params, len(continuation), limits)
    exact, causal = limits.predicts_next and params.masked is None, limits.causal_block is not None
    is_open, routing_block = limits.predicts_next and not exact, limits.method.routing_block
    block = 1 if limits.predicts_next else params.block_length or limits.causal_block or 1
    limits.method.check_block(block)
    max_length = longest(params.cfg_scale, limits) // routing_block * routing_block
    if len(prompt) + len(continuation) > max_length:
        raise RequestError(
            f"the request is too long: a prompt of {len(prompt)} tokens and a continuation of "
            f"{len(continuation)} exceed the maximum context length of {max_length} tokens"
            + " with `cfg_scale`"
            * bool(params.cfg_scale),
            "prompt" if len(prompt) >= len(continuation) else "continuation",
            "context_length_exceeded",
        )
    if is_open and len(continuation) > _MOST_OPEN_ROWS:
        message = f"with `masked`, this model takes a continuation of at most {_MOST_OPEN_ROWS} tokens"
        raise RequestError(message, "continuation", "context_length_exceeded")
    shares = causal and limits.prefix_caching and not params.cfg_scale
    shared = Decoding(
        gen_length=1,
        max_tokens=1,
        cache="none",
        logprobs=alternatives,
        scoring=Scoring((), (), len(prompt), exact or limits.shifted, block, is_open),
        cfg_scale=params.cfg_scale or 0.0,
        priority=params.priority or 0,
        adapter=adapter_number(params.model, limits),
        causal=causal,
        routing_block=routing_block,
        cache_salt=(params.cache_salt or "") if shares else None,
    )
    return ScoredText(prompt, continuation, params, exact, alternatives, limits, shared)


def _check_masks(params: LikelihoodParams, length: int, limits: Limits) -> None:
    if (masked := params.masked) is None:
        positions = (params.samples or DEFAULT_SAMPLES) * length
        if positions > MAX_REPEATED and not limits.predicts_next:
            message = f"`samples` asks for {positions} positions in all; the limit is {MAX_REPEATED}"
            raise RequestError(message, "samples")
    elif not limits.has_mask:
        message = "`masked` needs a mask token. This model is causal, and gives every token's exact score"
        raise RequestError(message, "masked", "unsupported_parameter")
    elif max(masked) >= length or len(set(masked)) < len(masked):
        message = f"`masked` must hold distinct offsets from 0 to {length - 1}, the continuation's last token"
        raise RequestError(message, "masked")
