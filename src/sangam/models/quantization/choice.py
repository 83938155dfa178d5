"""Decides the format in which a worker holds each matrix, from the checkpoint and --quantization."""

from dataclasses import replace

import torch

from sangam.core.settings import Settings
from sangam.kernels.packed.codes import AT_LOAD
from sangam.models.formats import UNQUANTIZED, WeightFormats
from sangam.models.reader import WeightReader
from sangam.models.spec import ModelSpec
from sangam.models.weights import checkpoint_shapes


def choose_formats(
    spec: ModelSpec, reader: WeightReader | None, settings: Settings, dtype: torch.dtype, device: torch.device
) -> WeightFormats:
    """`reader` is None for dummy weights."""
    formats, stored = _quantized(spec, reader, settings, dtype, device), spec.quantization
    # With a checkpoint or --dtype float32, inputs keep the precision of the dtype, as they do on a GPU.
    exact = stored is not None or settings.dtype == "float32"
    terms = 1 if not exact else 3 if dtype == torch.float32 else 2
    return replace(formats, blocked=device.type == "cpu" and not settings.deterministic, int8_terms=terms)


def _quantized(
    spec: ModelSpec, reader: WeightReader | None, settings: Settings, dtype: torch.dtype, device: torch.device
) -> WeightFormats:
    stored, on_gpu = spec.quantization, device.type == "cuda"
    has_fp8 = on_gpu and torch.cuda.get_device_capability(device) >= (8, 9)
    at_load = formats_at_load(spec, settings.quantization, w8a8=has_fp8 or not on_gpu)
    if stored is None:
        return at_load
    # Rounding the inputs is worth its error only where it makes the products faster.
    w8a8 = stored.rounds_activations and has_fp8 and dtype != torch.float32
    if reader is None:
        return formats_at_load(spec, stored.nearest, w8a8)
    if reader.schemes:
        return WeightFormats(reader.schemes, checkpoint_shapes(spec), w8a8)
    # An adapter has changed every matrix, or the config is left over from a quantized original.
    return at_load


def formats_at_load(spec: ModelSpec, quantization: str | None, w8a8: bool = True) -> WeightFormats:
    """Every projection gets the scheme of this value of --quantization."""
    if quantization is None:
        return UNQUANTIZED
    shapes = checkpoint_shapes(spec)
    return WeightFormats(dict.fromkeys(shapes, AT_LOAD[quantization]), shapes, w8a8)
