"""Checks a checkpoint's tensors against the model's, and reads them by the model's names."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch

from sangam.core.errors import ConfigError
from sangam.kernels.packed.codes import Codes, Scheme
from sangam.models.families import FAMILIES
from sangam.models.headers import FLOAT_TYPES
from sangam.models.quantization.readers import QuantizedTensors
from sangam.models.spec import ModelSpec
from sangam.models.stored import StoredTensors


class WeightReader:
    """A quantized matrix, which is stored as several tensors, has the name of the weight that they encode."""

    def __init__(self, folder: Path, spec: ModelSpec, shapes: Mapping[str, list[int]]) -> None:
        """Raises ConfigError unless the folder holds just the tensors of `shapes`."""
        stored, self._shapes = StoredTensors(folder), shapes
        self.read, self.close = stored.read, stored.close
        if spec.tied_embeddings:
            stored.tie(*FAMILIES[spec.architecture].embedding_and_head)
        self.schemes: dict[str, Scheme] = {}  # of the matrices that are quantized
        weight_of: dict[str, str] = {}  # for each tensor that is a part of one
        names = list(stored.names)
        if spec.quantization is not None:
            self._quantized = quantized = QuantizedTensors(spec.quantization, stored)
            names = [name for name in names if not quantized.is_kv_scale(name)]
            for name, shape in shapes.items():
                if len(shape) != 2:
                    continue
                prefix = name.removesuffix(".weight")
                if scheme := quantized.scheme(prefix, shape):
                    self.schemes[name] = scheme
                    weight_of[name] = name  # its codes may be stored under that very name
                weight_of |= {part: name for part in quantized.names(prefix) if part not in shapes}
        files: dict[str, Path] = {}
        for name in names:
            if name in weight_of or _is_needed(stored, name, shapes):
                files.setdefault(weight_of.get(name, name), stored.file(name))
        if missing := sorted(name for name in shapes if name not in stored and name not in self.schemes):
            raise ConfigError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
        shards = defaultdict(list)
        for name, file in files.items():
            shards[file].append(name)
        self.shards: list[list[str]] = list(shards.values())  # the names, in the order that reads fastest

    def read_codes(self, name: str, device: torch.device | str) -> Codes:
        return self._quantized.read(name.removesuffix(".weight"), self._shapes[name], device)


def _is_needed(stored: StoredTensors, name: str, shapes: Mapping[str, list[int]]) -> bool:
    """Whether the model uses this unquantized tensor. One that it should use and cannot is refused."""
    shard, shape, dtype = stored.file(name), stored.shape(name), stored.dtype(name)
    if name not in shapes:
        if name.endswith(".inv_freq"):
            return False
        raise ConfigError(f"{shard} has the tensor {name}, which config.json does not describe")
    if shape != shapes[name]:
        raise ConfigError(f"{shard}: {name} has the shape {shape}, but config.json implies {shapes[name]}")
    if dtype not in FLOAT_TYPES:
        raise ConfigError(f"{shard}: {name} is {dtype}, but config.json has no quantization_config for it")
    return True
