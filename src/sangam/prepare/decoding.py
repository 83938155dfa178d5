"""From what a request asks for and what the model allows to how each of its choices is decoded."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from sangam.core.errors import RequestError, UnknownModelError
from sangam.core.request.decoding import Decoding
from sangam.core.request.state import MASKED
from sangam.core.scheduling.capacity import WIDEST_CAUSAL_PASS
from sangam.models.checkpoint import Checkpoint
from sangam.params import SamplingParams
from sangam.prepare.methods import ModelMethod, method_fields
from sangam.prepare.samplers import sampler_fields
from sangam.text.checks import quote

DEFAULT_MAX_TOKENS = 256
MAX_DEFAULT_GEN_LENGTH = 1024  # where the model sees the whole canvas, and every mask costs time
DEFAULT_BLOCK_LENGTH = 32

_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, so that the seeds of a request's choices all differ
_DECODING_FIELDS = frozenset(item.name for item in fields(Decoding))


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a running model allows."""

    max_length: int  # of prompt plus canvas
    max_default_gen_length: int | None  # None is MAX_DEFAULT_GEN_LENGTH where that applies, or no limit
    stop_ids: tuple[int, ...]
    token_limit: int = 2**31
    shifted: bool = False
    causal_block: int | None = None
    sub_block: int | None = None
    mask_id: int = 0  # negative if the model has none
    guided_length: int = 2**31  # `max_length` under guidance
    method: ModelMethod = field(default_factory=ModelMethod)
    prefix_caching: bool = True
    model: str = ""  # as MODEL names it
    adapters: tuple[str, ...] = ()  # their names, in the order of --lora-modules
    samplers: tuple[str, ...] | None = ()  # the names in --sampler-file; None until they are known

    @property
    def has_mask(self) -> bool:
        return self.mask_id >= 0

    @property
    def predicts_next(self) -> bool:
        """Whether the model is causal, or has a causal mode, and so gives a text an exact likelihood."""
        return self.method.name == "speculate" or (self.shifted and not self.has_mask)


def model_limits(checkpoint: Checkpoint) -> dict[str, Any]:
    """The fields of `Limits` that the model alone decides."""
    spec = checkpoint.spec
    names = "shifted", "causal_block", "sub_block", "mask_id"
    return {name: getattr(spec, name) for name in names} | {"method": ModelMethod.of(checkpoint)}


def resolve(
    params: SamplingParams,
    prompt_length: int,
    limits: Limits,
    prompt_param: str = "prompt",
    *,
    suffix: Sequence[int] = (),
    infill: Sequence[int] = (),
    most_scored: int | None = None,
) -> list[Decoding]:
    """How each of the `n` replies to one prompt is decoded. `params` has the server's defaults in it.

    `infill` is the canvas to fill: token ids, and MASKED in the gaps. An open-ended reply shrinks to
    `most_scored` tokens if need be, so that its `logprobs` stay within their limit.
    """
    if prompt_length == 0:
        raise RequestError("the prompt is empty", prompt_param)
    if params.steps and limits.method.name == "speculate" and params.mode != "diffusion":
        params = replace(params, steps=None)  # these modes have no rule, and `steps` would give them a canvas
    floating = limits.method.block_length
    block = params.block_length or floating or limits.causal_block or DEFAULT_BLOCK_LENGTH
    unit = 1 if suffix or floating else block  # of the canvas
    if limits.causal_block is not None and (infill or suffix):
        name = "infill" if infill else "suffix"
        raise RequestError(f"`{name}` needs full attention, and this model cannot see past its block", name)
    causal = _block_causal(params, prompt_length, unit, limits)
    lead = causal.get("lead", 0)
    max_tokens = params.max_completion_tokens or params.max_tokens
    stop_ids = (*(() if params.ignore_eos else limits.stop_ids), *(params.stop_token_ids or ()))
    max_length = allowed = longest(params.cfg_scale, limits)
    grows = limits.method.grows_canvas if params.grow_canvas is None else params.grow_canvas
    grows = grows and limits.causal_block is None and not (infill or suffix)
    open_ended = grows or limits.causal_block is not None  # the model never sees the canvas's length
    if open_ended:
        max_tokens = _open_max_tokens(params, max_tokens, max_length, most_scored)
    widest = WIDEST_CAUSAL_PASS // (2 if params.cfg_scale else 1)
    if limits.causal_block is not None and 2 * block > widest:
        max_length = min(max_length, widest)  # a pass runs up to two blocks, and cannot be cut
    room = max_length - prompt_length - len(suffix)
    if infill:
        gaps = [offset for offset, token in enumerate(infill) if token == MASKED]
        max_tokens = gaps[max_tokens] if max_tokens and max_tokens < len(gaps) else None
        canvas, template, stop_ids = len(infill), tuple(infill), ()  # the given text must all come
    else:
        # A gap is not rounded, or the part of it that is returned would not meet the suffix.
        cap = limits.max_default_gen_length or (room if open_ended else MAX_DEFAULT_GEN_LENGTH)
        canvas = _canvas_size(params, max_tokens, unit, lead, room, cap)
        template = (*[MASKED] * canvas, *suffix) if suffix else ()
    if canvas > room:
        least = unit - lead
        at_fault = "gen_length" if room >= least else "block_length" if room >= DEFAULT_BLOCK_LENGTH else None
        at_fault = None if infill else "block_length" if max_length < allowed else at_fault
        raise RequestError(
            f"the request is too long: a prompt of {prompt_length + len(suffix)} tokens and a canvas of "
            f"{canvas} exceed the maximum context length of {max_length} tokens"
            + (" with `cfg_scale`; " if params.cfg_scale else "; ")
            + (f"lower `{at_fault}`" if at_fault else "shorten the prompt"),
            at_fault or prompt_param,
            "context_length_exceeded",
        )

    values = {name: value for name, value in params.given().items() if name in _DECODING_FIELDS}
    values.update(
        _sampling(params, limits) | causal,
        gen_length=canvas + len(suffix),
        max_tokens=min(canvas, max_tokens or canvas),
        block_length=block,
        steps=params.steps and max(params.steps, 1 if template else -(-(canvas + lead) // block)),
        opening_refreshes=1 if limits.shifted else 2,
        stop_ids=stop_ids,
        template=template,
        grow_canvas=grows,
        adapter=adapter_number(params.model, limits),
    )
    values |= method_fields(params, limits.method, block, values["max_tokens"], room)
    values |= sampler_fields(params, limits.samplers, values.get("method", "unmask"), min(block, canvas))
    if grows:
        values["suffix_window"] = None
    if params.gen_length is None and not open_ended and not template:
        usual = -(-DEFAULT_MAX_TOKENS // block) * block
        values["fallback_length"] = usual if canvas > usual else None
    if (params.min_tokens or 0) > values["max_tokens"]:
        raise RequestError(
            f"`min_tokens` is more than the {values['max_tokens']} tokens that the reply may have",
            "min_tokens",
        )
    seed = values.pop("seed") if "seed" in values else secrets.randbits(64)
    return [
        Decoding(**values, seed=(seed + choice * _SEED_STRIDE) % 2**64) for choice in range(params.n or 1)
    ]


def resolve_echo(params: SamplingParams, prompt_length: int, limits: Limits) -> list[Decoding]:
    """`resolve`, for replies of no tokens. No worker runs these, and the prompt may fill the context."""
    if prompt_length > limits.max_length:
        raise RequestError(
            f"the request is too long: a prompt of {prompt_length} tokens exceeds the maximum context "
            f"length of {limits.max_length} tokens; shorten the prompt",
            "prompt",
            "context_length_exceeded",
        )
    return [replace(one, max_tokens=0) for one in resolve(params, min(prompt_length, 1), limits)]


def longest(cfg_scale: float | None, limits: Limits) -> int:
    """The most tokens that a request may have. Guidance lowers that, and some models refuse it."""
    if not cfg_scale:
        return limits.max_length
    if limits.predicts_next or limits.method.name == "denoise":
        message = "`cfg_scale` masks the prompt, and this model never reads a masked prompt"
        raise RequestError(message, "cfg_scale", "unsupported_parameter")
    return min(limits.max_length, limits.guided_length)


def unknown_model(name: str, served: Sequence[str]) -> UnknownModelError:
    message = f"the model {quote(name)} does not exist; this server has {', '.join(map(repr, served))}"
    return UnknownModelError(message, "model", "model_not_found")


def adapter_number(name: str | None, limits: Limits) -> int:
    if name in limits.adapters:
        return limits.adapters.index(name) + 1
    if name and name != limits.model:
        raise unknown_model(name, (limits.model, *limits.adapters))
    return 0


def _open_max_tokens(
    params: SamplingParams, max_tokens: int | None, max_length: int, most_scored: int | None
) -> int | None:
    """Without a length, a reply may run to the context's end. But `steps` needs a canvas to spread over."""
    if params.gen_length is not None:
        return max_tokens
    if most_scored is not None:
        least = max(MAX_DEFAULT_GEN_LENGTH if max_tokens else 1, params.min_tokens or 0)
        max_length = min(max_length, max(most_scored, least))
    if max_tokens is None and params.steps is not None and max_length >= DEFAULT_MAX_TOKENS:
        return None
    return min(max_tokens or max_length, max_length)


def _canvas_size(
    params: SamplingParams, max_tokens: int | None, unit: int, lead: int, room: int, cap: int
) -> int:
    """With the `lead` tokens before it, the canvas is a multiple of `unit`."""
    wanted = -(-((params.gen_length or max_tokens or DEFAULT_MAX_TOKENS) + lead) // unit)
    if params.gen_length is None:
        allowed = (cap + lead + (unit - 1 if lead else 0)) // unit
        wanted = max(1, min(wanted, allowed, (room + lead) // unit))
    return wanted * unit - lead


def _block_causal(params: SamplingParams, prompt_length: int, block: int, limits: Limits) -> dict[str, Any]:
    """The fields of `Decoding` that such a model sets. Its cache is exact, so every `cache` is the same."""
    if limits.causal_block is None:
        return {"cache_salt": None}
    if block != 1 and not limits.has_mask:
        raise RequestError("`block_length` must be 1, since this model has no mask token", "block_length")
    shares = limits.prefix_caching and params.cache != "none" and not params.cfg_scale
    return {
        "causal": True,
        "lead": prompt_length % block,
        "routing_block": limits.method.routing_block,
        "sub_block": limits.sub_block if params.steps is None else None,
        "cache_salt": (params.cache_salt or "") if shares else None,
        "suffix_window": None,
        "reuse_prompt": False,
    }


def _sampling(params: SamplingParams, limits: Limits) -> dict[str, Any]:
    bias = params.logit_bias or {}
    for name, ids in (("logit_bias", bias), ("stop_token_ids", params.stop_token_ids or ())):
        if ids and (highest := max(map(int, ids))) >= limits.token_limit:
            raise RequestError(
                f"`{name}` must hold token ids from 0 to {limits.token_limit - 1}, not {highest}", name
            )
    top_k = params.top_k or 0
    added = (token for token in params.stop_token_ids or () if token not in limits.stop_ids)
    return {
        "wanted_stop_ids": (*added, *(token for token in limits.stop_ids if bias.get(token, 0) > 0)),
        "temperature": 0.0 if params.greedy else params.temperature,
        "top_k": top_k if 0 < top_k < limits.token_limit else 0,
        "logit_bias": tuple(bias.items()),
        "logprobs": (params.logprobs or 0) if params.diffusing else params.logprobs,
    }
