"""The transformer's tensors, and how a checkpoint's tensors are streamed into them."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sangam.core.errors import ConfigError
from sangam.models.checkpoint import read_json
from sangam.models.families import FAMILIES
from sangam.models.spec import ModelSpec

_INDEX = "model.safetensors.index.json"
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor  # gate and up rows alternate, so that one tile of the product holds both
    down: Tensor


class Weights:
    """Allocated once in their final layout, so that loading needs no second copy."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
        def new(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        self.spec = spec
        self.embedding = new(spec.vocab_size, spec.hidden_size)
        self.layers = [
            Layer(
                attention_norm=new(spec.hidden_size),
                qkv=new(spec.qkv_size, spec.hidden_size),
                qkv_bias=new(spec.qkv_size) if spec.qkv_bias else None,
                output=new(spec.hidden_size, spec.query_size),
                mlp_norm=new(spec.hidden_size),
                gate_up=new(2 * spec.mlp_size, spec.hidden_size),
                down=new(spec.hidden_size, spec.mlp_size),
            )
            for _ in range(spec.layers)
        ]
        self.final_norm = new(spec.hidden_size)
        self.head = self.embedding if spec.tied_embeddings else new(spec.vocab_size, spec.hidden_size)

    def by_checkpoint_name(self) -> dict[str, Tensor]:
        """Where each tensor of a published checkpoint goes."""
        spec, names = self.spec, FAMILIES[self.spec.architecture].tensors
        views = {
            f"{names['embedding']}.weight": self.embedding,
            f"{names['final_norm']}.weight": self.final_norm,
        }
        if not spec.tied_embeddings:
            views[f"{names['head']}.weight"] = self.head
        projections, sizes = ("query", "key", "value"), [spec.query_size, spec.kv_size, spec.kv_size]
        for index, layer in enumerate(self.layers):
            matrices = {
                "attention_norm": layer.attention_norm,
                **dict(zip(projections, torch.split(layer.qkv, sizes), strict=True)),
                "output": layer.output,
                "mlp_norm": layer.mlp_norm,
                "gate": layer.gate_up[0::2],
                "up": layer.gate_up[1::2],
                "down": layer.down,
            }
            views |= {f"{names[part].format(index)}.weight": view for part, view in matrices.items()}
            if layer.qkv_bias is not None:
                biases = zip(projections, torch.split(layer.qkv_bias, sizes), strict=True)
                views |= {f"{names[part].format(index)}.bias": view for part, view in biases}
        return views

    def randomize(self) -> None:
        """Random weights of a usual size, the same on every worker."""
        generator = torch.Generator(self.embedding.device).manual_seed(0)
        for name, view in self.by_checkpoint_name().items():
            if view.ndim == 1 and name.endswith(".weight"):
                view.fill_(1)
            else:
                view.normal_(0, 0.02, generator=generator)

    def fingerprint(self) -> str:
        """Tells checkpoints of one shape apart, from a sample of every tensor."""
        views = self.by_checkpoint_name().values()
        sample = torch.cat([view[0, :64] if view.ndim == 2 else view[:64] for view in views])
        content = repr(self.spec).encode() + sample.float().cpu().numpy().tobytes()
        return hashlib.sha256(content).hexdigest()[:16]

    def load(self, folder: Path, progress: Callable[[str], None]) -> None:
        views = self.by_checkpoint_name()
        shards = self.check(folder)
        for number, (shard, names) in enumerate(shards.items(), 1):
            progress(f"loading weights, shard {number} of {len(shards)}")
            # The file is mapped, so closing it gives its memory back before the next is read.
            with safe_open(shard, framework="pt") as tensors:
                for name in names:
                    views[name].copy_(tensors.get_tensor(name))

    def check(self, folder: Path) -> Mapping[Path, list[str]]:
        """Compare every shard's header with the model, and return the tensors to read from each."""
        views = self.by_checkpoint_name()
        redundant = f"{FAMILIES[self.spec.architecture].tensors['head']}.weight"
        found: dict[Path, list[str]] = defaultdict(list)
        for shard in _shards(folder):
            for name, (shape, dtype) in _header(shard).items():
                if name not in views:
                    if name == redundant or name.endswith(".inv_freq"):
                        continue
                    raise ConfigError(f"{shard} has the tensor {name}, which config.json does not describe")
                if shape != (expected := list(views[name].shape)):
                    raise ConfigError(
                        f"{shard}: {name} has the shape {shape}, but config.json implies {expected}"
                    )
                if dtype not in _FLOAT_TYPES:
                    raise ConfigError(f"{shard}: {name} is {dtype}; quantized checkpoints are not supported")
                found[shard].append(name)
        missing = sorted(set(views).difference(*found.values()))
        if missing:
            raise ConfigError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
        return found


def _shards(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        files = read_json(folder / _INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise ConfigError(f"{folder / _INDEX} has no valid weight_map")
        return [folder / name for name in sorted(set(files.values()))]
    if shards := sorted(folder.glob("model*.safetensors")):
        return shards
    raise ConfigError(
        f"{folder} has no safetensors weights; pickled ones are never loaded, "
        "and --load-format dummy needs none"
    )


def _header(shard: Path) -> dict[str, tuple[list[int], str]]:
    try:
        with safe_open(shard, framework="pt") as tensors:
            slices = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118
            return {name: (part.get_shape(), part.get_dtype()) for name, part in slices.items()}
    except FileNotFoundError:
        raise ConfigError(f"the shard {shard} is missing") from None
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"the shard {shard} is truncated or damaged: {error}") from None
