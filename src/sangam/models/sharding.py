"""Tensor parallelism: which part of a model each rank holds. Needs no torch.

Every rank has an equal part of the heads and of each MLP's and expert's width. Rank 0 alone also has the
embedding and the LM head, and so it alone sees tokens and samples them.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from sangam.core.errors import ConfigError
from sangam.models.families import FAMILIES
from sangam.models.spec import ModelSpec


def shard_of(spec: ModelSpec, rank: int, ranks: int) -> ModelSpec:
    """The shape of one rank's part. Where KV heads are fewer than ranks, several ranks hold the same one."""
    if not _divides(spec, ranks):
        sizes = ", ".join(str(size) for size in range(1, spec.heads + 1) if _divides(spec, size))
        widths = " and ".join(str(width) for width in (spec.mlp_size, spec.expert_size) if width)
        kv_heads = " or ".join(str(group.kv_heads) for group in spec.kv_groups)
        raise ConfigError(
            f"--tensor-parallel-size {ranks} does not divide this model's {spec.heads} heads, "
            f"{kv_heads} KV heads and MLPs of width {widths}; these sizes do: {sizes}"
        )
    return replace(
        spec,
        heads=spec.heads // ranks,
        kv_heads=max(spec.kv_heads // ranks, 1),
        sliding=spec.sliding and replace(spec.sliding, kv_heads=max(spec.sliding.kv_heads // ranks, 1)),
        mlp_size=spec.mlp_size // ranks,
        expert_size=spec.expert_size // ranks,
        vocab_size=0 if rank else spec.vocab_size,
    )


def own_part(
    spec: ModelSpec, name: str, whole: Sequence[int], own: Sequence[int], rank: int, ranks: int
) -> tuple[list[slice], slice]:
    """The rows and the columns of the checkpoint's tensor that a rank holds, given the shapes of the two."""
    everything = slice(None)
    if ranks == 1:
        return [everything], everything
    if len(own) == 2 and own[1] != whole[1]:
        return [everything], parts_of(whole[1:], own[1:], rank, ranks)[0]
    sections = [[whole[0]], [own[0]]]
    fused = FAMILIES[spec.architecture].tensors.get("qkv")
    if fused and re.sub(r"\d+", "{}", name).startswith(f"{fused}."):
        sections = [[one.query_size, one.kv_size, one.kv_size] for one in (spec, shard_of(spec, rank, ranks))]
    return parts_of(sections[0], sections[1], rank, ranks), everything


def parts_of(whole: Sequence[int], own: Sequence[int], rank: int, ranks: int) -> list[slice]:
    """Where a rank's elements lie along a dimension made of sections, such as queries, keys and values.

    `whole` has each section's size in the checkpoint, and `own` its size on the rank.
    """
    parts, section_start = [], 0
    for whole_size, own_size in zip(whole, own, strict=True):
        start = section_start + rank * (whole_size // own_size) // ranks * own_size
        parts.append(slice(start, start + own_size))
        section_start += whole_size
    return parts


def _divides(spec: ModelSpec, ranks: int) -> bool:
    even = not any(size % ranks for size in (spec.heads, spec.mlp_size, spec.expert_size))
    return even and all(one.kv_heads % ranks == 0 or ranks % one.kv_heads == 0 for one in spec.kv_groups)
