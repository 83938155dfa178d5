"""What a request may ask for. Every check on it is here, for HTTP, Python and the flags alike."""

# ruff: noqa: RUF009 (`_param` returns a field, not a shared default)

import re
import secrets
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from typing import Any, Literal, get_args, get_origin

from sangam.core.decoding import Cache, Confidence, Decoding, Schedule
from sangam.core.errors import RequestError
from sangam.core.settings import flag_of
from sangam.text.checks import check_unicode, quote

DEFAULT_MAX_TOKENS = 256
DEFAULT_BLOCK_LENGTH = 32
MAX_STOP_STRINGS = 32
MAX_STOP_CHARS = 256

_RULES = ("threshold", "steps", "factor")
_GREEDY_BELOW = 1e-5  # dividing logits by less can overflow, and changes no choice
_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, so that the seeds of a request's choices all differ
_DECODING_FIELDS = frozenset(item.name for item in fields(Decoding))


def _param(help: str, between: tuple[float, float] | None = None, flag: bool = True) -> Any:
    """With `flag`, the field has a server-wide default, set by a flag of the same name."""
    return field(default=None, metadata={"help": help, "between": between, "flag": flag})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The fields of a request. One left at None takes the server's default.

    A field is checked by its annotation and range, and reaches `Decoding` if that has one of its name.
    """

    max_tokens: int | None = _param("Most tokens to return. By default, the whole canvas.", (1, 2**63 - 1))
    max_completion_tokens: int | None = _param("Overrides max_tokens.", (1, 2**63 - 1), flag=False)
    gen_length: int | None = _param(
        "Canvas size, rounded up to whole blocks. By default max_tokens, or 256, as far as fits.", (1, 2**17)
    )
    block_length: int | None = _param("Positions unmasked together; 32 by default.", (1, 2**17))
    cache: Cache | None = _param("Which KV is reused between passes; dual by default.")
    suffix_window: int | None = _param("Lossy: attend to only this many masks beyond the block.", (0, 2**17))
    reuse_prompt: bool | None = _param("Lossy: compute the prompt's KV once, not at every refresh.")
    threshold: float | None = _param(
        "Commit every position at least this confident. The default rule, at 0.9.", (0, 1)
    )
    steps: int | None = _param("Instead: this many passes for the whole canvas.", (1, 16384))
    factor: float | None = _param("Instead: adapt the count to the confidences, by this factor.", (1e-6, 1e6))
    schedule: Schedule | None = _param("How steps shares out a block; even by default.")
    confidence: Confidence | None = _param("What ranks positions; probability by default. Others need steps.")
    temperature: float | None = _param("0, the default, is greedy.", (0, 100))
    seed: int | None = _param(
        "Fixes the random draws. By default, a new one each time.", (-(2**63), 2**64 - 1)
    )
    ignore_eos: bool | None = _param("Do not stop at a stop token.")
    return_token_ids: bool | None = _param("Add token ids and commit passes to HTTP replies.")
    stop: str | Sequence[str] | None = _param("End the reply before this text. May be repeated.")
    n: int | None = _param("Replies to each prompt.", (1, 128), flag=False)

    def __post_init__(self) -> None:
        for item in fields(self):
            if (value := getattr(self, item.name)) is not None:
                checked = _check_stop(value) if item.name == "stop" else _check(item, value)
                object.__setattr__(self, item.name, checked)
        rules = [rule for rule in _RULES if getattr(self, rule) is not None]
        if len(rules) > 1:
            raise RequestError(f"`{rules[0]}` and `{rules[1]}` are different rules: give only one", rules[1])

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def with_defaults(self, defaults: "SamplingParams") -> "SamplingParams":
        """Fill in what the request left out. Its own rule replaces the server's."""
        given, inherited = self.given(), defaults.given()
        if not given.keys().isdisjoint(_RULES):
            replaced = _RULES if "steps" in given else (*_RULES, "confidence")
            inherited = {name: value for name, value in inherited.items() if name not in replaced}
        if "max_tokens" in given:
            inherited.pop("max_completion_tokens", None)
        merged = SamplingParams(**inherited | given) if inherited else self
        if merged.confidence not in (None, "probability") and merged.steps is None:
            raise RequestError(f"`confidence` {merged.confidence} needs `steps`", "confidence")
        return merged

    @property
    def greedy(self) -> bool:
        return (self.temperature or 0) < _GREEDY_BELOW


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a running model allows."""

    max_length: int  # of prompt plus canvas
    max_default_gen_length: int
    stop_ids: tuple[int, ...]


def resolve(
    params: SamplingParams, prompt_length: int, limits: Limits, prompt_param: str = "prompt"
) -> list[Decoding]:
    """How each of the `n` replies to one prompt is decoded. `params` has the server's defaults in it."""
    if prompt_length == 0:
        raise RequestError("the prompt is empty", prompt_param)
    block = params.block_length or DEFAULT_BLOCK_LENGTH
    max_tokens = params.max_completion_tokens or params.max_tokens
    room = limits.max_length - prompt_length
    if params.gen_length is not None:
        blocks = -(-params.gen_length // block)
    else:
        wanted = -(-(max_tokens or DEFAULT_MAX_TOKENS) // block)
        blocks = max(1, min(wanted, min(room, limits.max_default_gen_length) // block))
    canvas = blocks * block
    if canvas > room:
        at_fault = "gen_length" if room >= block else "block_length" if room >= DEFAULT_BLOCK_LENGTH else None
        raise RequestError(
            f"the request is too long: a prompt of {prompt_length} tokens and a canvas of {canvas} exceed "
            f"the maximum context length of {limits.max_length} tokens; "
            + (f"lower `{at_fault}`" if at_fault else "shorten the prompt"),
            at_fault or prompt_param,
            "context_length_exceeded",
        )
    values = {name: value for name, value in params.given().items() if name in _DECODING_FIELDS}
    values.update(
        gen_length=canvas,
        max_tokens=min(canvas, max_tokens or canvas),
        block_length=block,
        steps=params.steps and max(params.steps, blocks),
        temperature=0.0 if params.greedy else params.temperature,
        stop_ids=() if params.ignore_eos else limits.stop_ids,
    )
    values.pop("seed", None)
    seed = secrets.randbits(64) if params.seed is None else params.seed
    return [
        Decoding(**values, seed=(seed + choice * _SEED_STRIDE) % 2**64) for choice in range(params.n or 1)
    ]


def in_terms_of_flags(error: RequestError) -> str:
    """The message of an error in a field that a flag set."""
    flags = {item.name for item in fields(SamplingParams) if item.metadata["flag"]}
    return re.sub(r"`(\w+)`", lambda match: flag_of(match[1]) if match[1] in flags else match[0], str(error))


def _check(item: Field[Any], value: Any) -> object:
    name, kind = item.name, get_args(item.type)[0]
    if get_origin(kind) is Literal:
        if isinstance(value, str) and value in get_args(kind):
            return value
        expected = f"one of {', '.join(get_args(kind))}"
    elif kind is bool:
        if isinstance(value, bool):
            return value
        expected = "true or false"
    else:
        low, high = item.metadata["between"]
        # NaN fails the comparison. Some JSON writers spell the integer 64 as 64.0.
        number = isinstance(value, Real) and not isinstance(value, bool)
        if number and low <= value <= high and (kind is float or value == int(value)):
            return kind(value)
        expected = f"{'an integer' if kind is int else 'a number'} from {low} to {high}"
    raise RequestError(f"`{name}` must be {expected}, not {quote(value)}", name)


def _check_stop(value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or len(strings) > MAX_STOP_STRINGS:
        raise RequestError(
            f"`stop` must be a string or a list of at most {MAX_STOP_STRINGS}, not {quote(value)}", "stop"
        )
    for string in strings:
        if not isinstance(string, str) or not 1 <= len(string) <= MAX_STOP_CHARS:
            raise RequestError(
                f"`stop` must hold strings of 1 to {MAX_STOP_CHARS} characters, not {quote(string)}", "stop"
            )
        check_unicode(string, "stop")
    return tuple(strings)
