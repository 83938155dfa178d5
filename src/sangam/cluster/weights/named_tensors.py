"""The forms in which Python code may give new weights."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from sangam.core.errors import RequestError

if TYPE_CHECKING:
    from torch import Tensor

NamedTensors = Mapping[str, "Tensor"] | Iterable[tuple[str, "Tensor"]]
NewWeights = str | os.PathLike[str] | NamedTensors


def by_name(tensors: NamedTensors) -> dict[str, "Tensor"]:
    pairs = list(
        tensors.items()
        if isinstance(tensors, Mapping)
        else tensors
        if isinstance(tensors, Iterable)
        else [tensors]
    )
    if not all(
        isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) for pair in pairs
    ):
        raise RequestError(
            "`weights` must be a folder, or tensors by name, such as a state_dict()", "weights"
        )
    if len(named := dict(pairs)) < len(pairs):
        raise RequestError("`weights` names a tensor twice", "weights")
    return named
