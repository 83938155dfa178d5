"""From what a request asks for and what the model allows to how each of its choices is decoded."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sangam.core.decoding import Decoding
from sangam.core.errors import RequestError
from sangam.core.state import MASKED
from sangam.params import SamplingParams

DEFAULT_MAX_TOKENS = 256
DEFAULT_BLOCK_LENGTH = 32

_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, so that the seeds of a request's choices all differ
_DECODING_FIELDS = frozenset(item.name for item in fields(Decoding))
_ENDINGS = ("min_tokens", "stop_token_ids")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a running model allows."""

    max_length: int  # of prompt plus canvas
    max_default_gen_length: int
    stop_ids: tuple[int, ...]
    token_limit: int = 2**31
    shifted: bool = False


def resolve(
    params: SamplingParams,
    prompt_length: int,
    limits: Limits,
    prompt_param: str = "prompt",
    *,
    grammar: str | None = None,
    suffix: Sequence[int] = (),
    infill: Sequence[int] = (),
) -> list[Decoding]:
    """How each of the `n` replies to one prompt is decoded. `params` has the server's defaults in it.

    `infill` is the canvas to fill: token ids, and MASKED in the gaps.
    """
    if prompt_length == 0:
        raise RequestError("the prompt is empty", prompt_param)
    block = params.block_length or DEFAULT_BLOCK_LENGTH
    max_tokens = params.max_completion_tokens or params.max_tokens
    stop_ids = (*(() if params.ignore_eos else limits.stop_ids), *(params.stop_token_ids or ()))
    room = limits.max_length - prompt_length - len(suffix)
    if grammar is not None:
        _refuse_beside("a grammar or JSON format", params, "suffix", "ignore_eos", *_ENDINGS)
    if infill:
        _refuse_beside("`infill`", params, "suffix", "stop", "grammar", *_ENDINGS)
        if grammar is not None:
            raise RequestError("`response_format` cannot be used with `infill`", "response_format")
        gaps = [offset for offset, token in enumerate(infill) if token == MASKED]
        max_tokens = gaps[max_tokens] if max_tokens and max_tokens < len(gaps) else None
        canvas, template, stop_ids = len(infill), tuple(infill), ()  # the given text must all come
    else:
        # A gap is not rounded, or the part of it that is returned would not meet the suffix.
        canvas = _canvas_size(params, max_tokens, 1 if suffix else block, room, limits)
        template = (*[MASKED] * canvas, *suffix) if suffix else ()
    if canvas > room:
        least = 1 if suffix else block
        at_fault = "gen_length" if room >= least else "block_length" if room >= DEFAULT_BLOCK_LENGTH else None
        at_fault = None if infill else at_fault
        raise RequestError(
            f"the request is too long: a prompt of {prompt_length + len(suffix)} tokens and a canvas of "
            f"{canvas} exceed the maximum context length of {limits.max_length} tokens; "
            + (f"lower `{at_fault}`" if at_fault else "shorten the prompt"),
            at_fault or prompt_param,
            "context_length_exceeded",
        )

    values = {name: value for name, value in params.given().items() if name in _DECODING_FIELDS}
    values.update(
        _sampling(params, limits),
        gen_length=canvas + len(suffix),
        max_tokens=min(canvas, max_tokens or canvas),
        block_length=block,
        steps=params.steps and max(params.steps, -(-canvas // block)),
        opening_refreshes=1 if limits.shifted else 2,
        stop_ids=stop_ids,
        grammar=grammar,
        template=template,
    )
    if (params.min_tokens or 0) > values["max_tokens"]:
        raise RequestError(
            f"`min_tokens` is more than the {values['max_tokens']} tokens that the reply may have",
            "min_tokens",
        )
    values.pop("seed", None)
    seed = secrets.randbits(64) if params.seed is None else params.seed
    return [
        Decoding(**values, seed=(seed + choice * _SEED_STRIDE) % 2**64) for choice in range(params.n or 1)
    ]


def _canvas_size(params: SamplingParams, max_tokens: int | None, unit: int, room: int, limits: Limits) -> int:
    if params.gen_length is not None:
        return -(-params.gen_length // unit) * unit
    wanted = -(-(max_tokens or DEFAULT_MAX_TOKENS) // unit)
    return max(1, min(wanted, min(room, limits.max_default_gen_length) // unit)) * unit


def _sampling(params: SamplingParams, limits: Limits) -> Mapping[str, Any]:
    bias = params.logit_bias or {}
    for name, ids in (("logit_bias", bias), ("stop_token_ids", params.stop_token_ids or ())):
        if ids and (highest := max(map(int, ids))) >= limits.token_limit:
            raise RequestError(
                f"`{name}` must hold token ids from 0 to {limits.token_limit - 1}, not {highest}", name
            )
    top_k = params.top_k or 0
    return {
        "temperature": 0.0 if params.greedy else params.temperature,
        "top_k": top_k if 0 < top_k < limits.token_limit else 0,
        "logit_bias": tuple(bias.items()),
        "logprobs": (params.logprobs or 0) if params.diffusing else params.logprobs,
    }


def _refuse_beside(what: str, params: SamplingParams, *names: str) -> None:
    for name in names:
        if getattr(params, name):
            raise RequestError(f"`{name}` cannot be used with {what}", name)
