"""Chooses a request's decoding method, and refuses the fields that belong to another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sangam.core.errors import RequestError
from sangam.core.request.decoding import Decoding, MethodName
from sangam.models.checkpoint import Checkpoint
from sangam.params import SamplingParams

_QUALITY_THRESHOLD = 0.7  # of LLaDA2.1's quality mode; `Decoding` has its `editing_threshold`
_EDITING = ("editing_threshold", "max_post_steps")
_DENOISING = (
    *("entropy_bound", "max_denoising_steps", "t_min", "t_max"),
    *("stability_threshold", "confidence_threshold", "initial_canvas"),
)
_UNMASKING = ("threshold", "steps", "factor", "tempered_confidence", "stop_last")
_DEFAULTS = Decoding(gen_length=1, max_tokens=1)


@dataclass(frozen=True, kw_only=True)
class ModelMethod:
    """How the served model is decoded."""

    name: MethodName = "unmask"
    block_length: int | None = None  # only where blocks float
    can_edit: bool = False
    grows_canvas: bool = False  # by default
    edit_tokens: tuple[int, int] | None = None
    routing_block: int = 1  # its routers see so many positions together
    vocab_size: int = 0
    defaults: Mapping[str, float] = field(default_factory=dict)  # from its generation_config.json

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ModelMethod":
        spec = checkpoint.spec
        fixed_blocks = spec.causal_block is not None and spec.block_length is None
        return cls(
            name=spec.method,
            block_length=spec.block_length,
            can_edit=fixed_blocks and not spec.shifted,
            grows_canvas=checkpoint.family.grows_canvas,
            edit_tokens=spec.edit_tokens,
            routing_block=spec.routing_block,
            vocab_size=spec.vocab_size,
            defaults=checkpoint.loop_defaults,
        )

    def check_block(self, length: int) -> None:
        if length % self.routing_block:
            rule = f"must be a multiple of {self.routing_block}, as this model routes whole blocks"
            raise RequestError(f"`block_length` {rule}", "block_length")


def method_fields(
    params: SamplingParams, model: ModelMethod, block: int, length: int, room: int
) -> dict[str, Any]:
    """The fields of `Decoding` that the method sets, for a reply of up to `length` tokens."""
    if model.name != "speculate":
        _refuse(params, ("mode",), "is only for Nemotron-Labs-Diffusion")
    if model.name != "denoise":
        _refuse(params, _DENOISING, "is only for DiffusionGemma")
    if not model.can_edit:
        _refuse(params, _EDITING, "is only for models that unmask fixed blocks, as LLaDA2 does")
    model.check_block(block)
    if model.name == "edit" or params.editing_threshold is not None:
        return _editing(params, model)
    if model.can_edit:
        _refuse(params, _EDITING, "needs `editing_threshold`, since this model does not edit by default")
    if model.name == "unmask":
        return {}
    # The last block is as wide as the others if the context has room, and the reply is then cut.
    fields: dict[str, Any] = {"gen_length": min(length + block - 1, room)}
    if model.name == "denoise":
        return fields | _denoising(params, model, block, min(block, room))
    if params.mode == "diffusion":
        return fields | {"method": "seeded", "gen_length": min(-(-length // block) * block, room)}
    return fields | {"method": "speculate", "block_length": 1 if params.mode == "autoregressive" else block}


def _editing(params: SamplingParams, model: ModelMethod) -> dict[str, Any]:
    threshold = _QUALITY_THRESHOLD if params.threshold is None else params.threshold
    fields = {"method": "edit", "threshold": threshold, "edit_tokens": model.edit_tokens, "sub_block": None}
    # A rewrite needs a token's probability. Only LLaDA2.2's passes return that beside another measure.
    if params.confidence not in (None, "probability") and model.edit_tokens is None:
        if params.editing_threshold not in (None, 1):
            raise RequestError(
                f"`editing_threshold` needs `confidence` probability, not {params.confidence}", "confidence"
            )
        fields["editing_threshold"] = 1.0
    return fields


def _denoising(params: SamplingParams, model: ModelMethod, block: int, width: int) -> dict[str, Any]:
    hint = (
        "does not apply to DiffusionGemma, which has no masks; see `entropy_bound` and `max_denoising_steps`"
    )
    _refuse(params, _UNMASKING, hint)
    if block > (model.block_length or block):
        raise RequestError(
            f"`block_length` must be at most {model.block_length}, this model's canvas", "block_length"
        )
    canvas = params.initial_canvas
    if canvas is not None and (len(canvas) != width or max(canvas) >= model.vocab_size):
        raise RequestError(
            f"`initial_canvas` must hold {width} token ids from 0 to {model.vocab_size - 1}", "initial_canvas"
        )
    fields = dict(model.defaults) | {
        name: value for name, value in params.given().items() if name in _DENOISING
    }
    t_min, t_max = fields.get("t_min", _DEFAULTS.t_min), fields.get("t_max", _DEFAULTS.t_max)
    if t_min > t_max:
        name = "t_max" if params.t_min is None else "t_min"
        raise RequestError(f"`t_min` is {t_min:g}, and must not be above `t_max`, which is {t_max:g}", name)
    if params.seed is None and params.temperature is not None and params.greedy:
        fields["seed"] = 0  # it has no greedy mode, but a temperature of 0 asks for the same reply each time
    return fields | {"method": "denoise", "temperature": 0.0, "vocab_size": model.vocab_size}


def _refuse(params: SamplingParams, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if (value := getattr(params, name)) is not None and value is not False:
            raise RequestError(f"`{name}` {reason}", name, "unsupported_parameter")
