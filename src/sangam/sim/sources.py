"""Finds what a model costs: in a measured profile, or else by an estimate for a card."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from sangam.core.errors import ConfigError
from sangam.core.scheduling.sizing import MemoryBudget, usable_gpu_bytes
from sangam.core.settings import Settings, flag_of
from sangam.models.checkpoint import Checkpoint, open_checkpoint
from sangam.models.families import FAMILIES
from sangam.models.sharding import shard_of
from sangam.models.sizes import TOO_BIG
from sangam.models.spec import ModelSpec
from sangam.sim.hardware import CARDS, Card, load_card
from sangam.sim.profiles import ModelProfile, WorkerProfile, load_profile, short_name
from sangam.sim.roofline import ITEMSIZE, Efficiencies, MatrixFormat, Roofline, weight_bytes

ESTIMATE = "estimate"  # in place of a profile's name
_MEASURED_CARD = "h100"  # which is also the name of its profile
_COSTLY = ("quantization", "tensor_parallel_size", "gpu_memory_utilization", "dtype", "revision")
_ALIASES = {"llada": "llada-8b", "dream": "dream-7b"}
_FEW_KEYS = 2048
_DRIVER_MIB = 480  # of what nvidia-smi shows, CUDA never sees so much
_LINK_SHARE = 4 / 9  # of the peak rate; assumed
_HOPPERS = CARDS["h100"], CARDS["h200"]


class Estimate(WorkerProfile, frozen=True, kw_only=True):
    """Stands in for a measured profile. Its bytes are those of one rank."""

    hardware: str  # as --hardware names it
    step: Roofline

    def transfer_s(self, tokens: int) -> float:
        groups = self.step.spec.kv_groups
        values = sum(min(tokens, group.window or tokens) * group.token_size for group in groups)
        return values * ITEMSIZE / self.link_bytes_per_s


class Costs(NamedTuple):
    """A model's costs, in the order of the fields of `Setup`."""

    model: str
    profile_name: str
    profile: ModelProfile | Estimate
    settings: Settings  # less those that are among the profile's `serve_flags`
    checkpoint: Checkpoint | None  # None is a model with full attention, of which no more is known
    notes: tuple[str, ...]


def find_costs(
    settings: Settings, profile: str | None, model: str | None, hardware: str | None, link: float | None
) -> Costs:
    """Without `profile`, the bundled one serves where it measured just this. `link` is in bytes a second."""
    if profile is not None:
        if hardware is not None:
            raise ConfigError("give --profile or --hardware, not both: a profile is of the card that made it")
        return _measured(settings, profile, model, link)
    hardware = _MEASURED_CARD if hardware is None else hardware
    card, bundled = load_card(hardware), _bundled(model)
    if bundled is None:
        assert model is not None
        return _estimated(settings, model, model, _open(settings, model), hardware, card, link)
    name, measured = bundled
    if hardware.lower() == _MEASURED_CARD and not _unmeasured(settings, measured):
        return _measured(settings, _MEASURED_CARD, name, link)
    assert measured.described
    checkpoint = measured.described.checkpoint(settings)
    return _estimated(settings, name, measured.checkpoint, checkpoint, hardware, card, link)


def usual_tokens_per_pass(spec: ModelSpec) -> str:
    return "16" if spec.method == "denoise" else "1-3"


def _bundled(model: str | None) -> tuple[str, ModelProfile] | None:
    """A folder or another owner's model may have one of the names, and yet another config."""
    models = load_profile(_MEASURED_CARD).models
    if model is None:
        return next(iter(models.items()))
    for name, profile in models.items():
        is_short = "/" not in model and _ALIASES.get(model.lower(), short_name(model)) == name
        if (is_short and not os.path.isdir(model)) or model.lower() == profile.checkpoint.lower():
            return name, profile
    return None


def _open(settings: Settings, model: str, warn: bool = True) -> Checkpoint:
    """Reads or fetches all but the weights."""
    return open_checkpoint(replace(settings, model=model, load_format="dummy"), warn)


def _estimated(
    settings: Settings,
    name: str,
    model: str,
    checkpoint: Checkpoint,
    hardware: str,
    card: Card,
    link: float | None,
) -> Costs:
    if settings.dtype == "float32":
        raise ConfigError("--dtype float32 cannot be estimated; `sangam profile` can measure it")
    ranks, link = settings.tensor_parallel_size, link or card.link_gb_per_s * 1e9 * _LINK_SHARE
    spec = shard_of(checkpoint.spec, 0, ranks)
    matrices = MatrixFormat.of(spec, settings.quantization, card)
    total = (card.memory_mib - _DRIVER_MIB) << 20
    usable = usable_gpu_bytes(int(total * settings.gpu_memory_utilization), total)
    memory = MemoryBudget(f"the {card.name}", usable)
    memory = memory.take(weight_bytes(spec, matrices), "the weights", TOO_BIG)
    estimate = Estimate(
        checkpoint=model,
        hardware=hardware,
        device=card.name,
        source="Step times are an estimate, from the model's config and the specifications of the "
        f"{card.name}. `sangam profile` measures them.",
        tokens_per_pass=usual_tokens_per_pass(spec),
        memory_bytes=memory.available,
        kv_token_bytes=spec.kv_groups[0].token_size * ITEMSIZE,
        step_row_bytes=0,  # `Setup` sizes the buffers themselves
        link_bytes_per_s=link,
        step=Roofline(spec, card, matrices, Efficiencies(), ranks, link),
    )
    doubts = {
        "Estimates have been checked only on the H100 and the H200. Other cards run other kernels.": (
            card not in _HOPPERS
        ),
        f"Tensor parallelism is unchecked: its sums are taken to move at {link / 1e9:.3g} GB/s.": ranks > 1,
        "How many experts a pass reads depends on the weights. It is assumed, so with a few requests at a "
        "time this estimate can be off by a factor of two.": spec.gating and spec.method != "denoise",
        "Experts with packed weights have run a quarter slower than their estimate, and have taken 0.7 GB "
        "more memory.": spec.gating and matrices.unpacking,
    }
    notes = estimate.source, *(doubt for doubt, applies in doubts.items() if applies)
    return Costs(name, ESTIMATE, estimate, settings, checkpoint, notes)


def _measured(settings: Settings, profile: str, model: str | None, link: float | None) -> Costs:
    profiles = load_profile(profile)
    name, costs = profiles.choose(model if model in profiles.models else model and _ALIASES.get(model, model))
    if flag := _unmeasured(settings, costs):
        raise ConfigError(f"{name!r} was not profiled with {flag}; leave out --profile for an estimate")
    settings = replace(settings, **{name: getattr(Settings, name) for name in _COSTLY})
    notes = _extrapolation(costs)
    if costs.samples and not (costs.described or costs.on_gpu):
        # Version 1 has only the memory that the profiler's own limits needed, which says nothing of the host.
        costs = structs.replace(costs, memory_bytes=2**50)
    costs = structs.replace(costs, samples=(), link_bytes_per_s=link or costs.link_bytes_per_s)
    if costs.described:
        return Costs(name, profile, costs, settings, costs.described.checkpoint(settings), notes)
    checkpoint, doubts = _identify(settings, costs, model)
    return Costs(name, profile, costs, settings, checkpoint, (*notes, *doubts))


def _extrapolation(profile: ModelProfile) -> tuple[str, ...]:
    """A note if the profiler had the time, or the context, only for short requests."""
    works = [sample.work for sample in profile.samples]
    keys = max((one.prefill_pairs // one.prefill_rows for one in works if one.prefill_rows), default=0)
    if not 0 < keys < _FEW_KEYS:
        return ()
    return (f"The profile timed prefills of up to {keys:,} tokens. Longer ones are extrapolated.",)


def _unmeasured(settings: Settings, profile: ModelProfile) -> str | None:
    """A flag that changes the costs, and that the profile was made without."""
    made_with = dict(zip(profile.serve_flags, profile.serve_flags[1:], strict=False))
    made_with.setdefault("--dtype", "bfloat16" if profile.on_gpu else "")
    for name in _COSTLY:
        value, flag = getattr(settings, name), flag_of(name)
        if value != getattr(Settings, name) and made_with.get(flag) != str(value):
            return f"{flag} {value}"
    return None


def _identify(
    settings: Settings, profile: ModelProfile, model: str | None
) -> tuple[Checkpoint | None, tuple[str, ...]]:
    """The model of a profile that only names it, as those of version 1 do, and any notes on that."""
    place = model if model and os.path.isdir(model) else profile.checkpoint
    if (bundled := _bundled(place)) and bundled[1].described:
        return bundled[1].described.checkpoint(settings), ()
    name = short_name(profile.checkpoint)
    family = next((one for one in FAMILIES.values() if name in map(short_name, one.models)), None)
    try:
        checkpoint = _open(settings, place, warn=False)
        if profile.kv_token_bytes / checkpoint.spec.kv_groups[0].token_size not in (2, 4):
            raise ConfigError(f"{place} now holds a model of another shape")
    except ConfigError as error:
        remedy = f"Profile it again, or give --model a folder named {Path(place).name} with its config.json."
        if family and not family.block_by_name and "causal_block" not in family.facts:
            return None, ()
        if family and ("causal_block" in family.facts or "bd3lm" in name):
            raise ConfigError(f"the profile is of a block-causal model, but {error}. {remedy}") from None
        return None, (
            f"The profile does not say how its model decodes, and {place} cannot be read. It is simulated "
            f"with full attention, which is wrong for a block-causal model. {remedy}",
        )
    if checkpoint.spec.causal_block is None:
        return checkpoint, ()
    return checkpoint, (
        "The profile timed this block-causal model on passes with full attention, so its times are rough. "
        "Profile it again.",
    )
