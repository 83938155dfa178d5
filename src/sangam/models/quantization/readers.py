"""Reads the projections of a quantized checkpoint into `Codes`."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from sangam.core.errors import ConfigError
from sangam.kernels.packed.codes import Codes, Scheme
from sangam.models.headers import FLOAT_TYPES
from sangam.models.quantization.compressed import ModelOptNvfp4Projection, Nvfp4Projection, ScaledProjection
from sangam.models.quantization.config import QuantizationConfig
from sangam.models.quantization.gptq import AwqProjection, GptqProjection
from sangam.models.quantization.projection import StoredProjection
from sangam.models.stored import StoredTensors

# These say how to round activations, and never change a weight.
_ACTIVATION_PARTS = frozenset(
    {"activation_scale"}
    | {f"{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point", "global_scale")}
)
_KV_PARTS = frozenset({"k_scale", "v_scale", "k_bias", "v_bias"})
_BIASES = frozenset({"bias", "expert_bias"})  # the model's own tensors, which share a matrix's prefix


class QuantizedTensors:
    """A quantized checkpoint's projections, each found by its `prefix`: its name without ".weight".

    The stored tensors, not the config's lists of modules, tell which are quantized and how.
    """

    def __init__(self, quantization: QuantizationConfig, stored: StoredTensors) -> None:
        self._config, self._stored = quantization, stored
        self._parts: defaultdict[str, set[str]] = defaultdict(set)
        for name in stored.names:
            if name.endswith(".act.scales"):
                raise ConfigError(f"the checkpoint's {name} scales an activation, which is not supported")
            prefix, _, part = name.rpartition(".")
            if not self.is_kv_scale(name):
                self._parts[prefix].add(part)

    def is_kv_scale(self, name: str) -> bool:
        """Whether the tensor only says how to round the KV cache, which we do not."""
        return self._config.rounds_kv and name.rpartition(".")[2] in _KV_PARTS

    def scheme(self, prefix: str, shape: Sequence[int]) -> Scheme | None:
        """How the matrix of `shape`, (outputs, inputs), is quantized; None if it is not."""
        parts = self._weight_parts(prefix)
        if not parts or (parts == {"weight"} and self._stored.dtype(f"{prefix}.weight") in FLOAT_TYPES):
            return None
        return self._projection(prefix, shape).scheme

    def names(self, prefix: str) -> list[str]:
        """The projection's stored tensors, with those that are rightly unused. A bias is one only if zero."""
        parts = self._parts[prefix]
        names = [f"{prefix}.{part}" for part in parts - _BIASES]
        # Early releases of AutoGPTQ gave every projection a bias.
        if {"qweight", "bias"} <= parts and not self._stored.read(f"{prefix}.bias").any():
            names.append(f"{prefix}.bias")
        return sorted(names)

    def read(self, prefix: str, shape: Sequence[int], device: torch.device | str) -> Codes:
        """A matrix that has a `scheme`, unpacked on `device`."""
        return self._projection(prefix, shape).read(device)

    def _weight_parts(self, prefix: str) -> set[str]:
        return self._parts[prefix] - _BIASES - _ACTIVATION_PARTS

    def _projection(self, prefix: str, shape: Sequence[int]) -> StoredProjection:
        reader = self._reader(prefix)
        if unknown := self._weight_parts(prefix) - reader.PARTS:
            raise ConfigError(
                f"the checkpoint's {prefix}.{min(unknown)} is not supported in {self._config.packing} weights"
            )
        outputs, inputs = shape
        return reader(self._config, self._stored, prefix, (outputs, inputs))

    def _reader(self, prefix: str) -> type[StoredProjection]:
        packing = self._config.packing
        if packing in ("gptq", "gptq_v2", "awq"):
            return AwqProjection if packing == "awq" else GptqProjection
        nvfp4 = ModelOptNvfp4Projection if packing == "modelopt" else Nvfp4Projection
        packed = f"{prefix}.{nvfp4.WEIGHT}"
        is_nvfp4 = packed in self._stored and self._stored.dtype(packed) == "U8"
        return nvfp4 if is_nvfp4 else ScaledProjection
