"""Peak host memory while a sharded checkpoint loads. The target is about one shard above the weights."""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections import ChainMap
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from benchmarks.shapes import SHAPES
from sangam.core.settings import Settings
from sangam.engine.startup import open_device
from sangam.kernels.packed.codes import AT_LOAD
from sangam.models.checkpoint import open_checkpoint
from sangam.models.config import spec_from_config
from sangam.models.lora.merging import open_reader
from sangam.models.quantization.choice import choose_formats
from sangam.models.weights import Weights, checkpoint_shapes

SHARDS, TARGET_SHARDS, MIB = 4, 1.25, 2**20
SMALLER = {"d_model": 2048, "n_heads": 16, "n_kv_heads": 16, "mlp_hidden_size": 6144, "n_layers": 8}
SMALLER |= {"embedding_size": 16384, "mask_token_id": 1}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def weights_of(folder: Path, device: torch.device, quantization: str | None) -> Weights:
    settings = Settings(model=str(folder), quantization=quantization)
    checkpoint = open_checkpoint(settings)
    formats = choose_formats(checkpoint.spec, open_reader(checkpoint), settings, torch.bfloat16, device)
    return Weights(checkpoint.spec, torch.bfloat16, device, formats)


def stored_tensors(name: str, shape: list[int], gptq: bool) -> dict[str, torch.Tensor]:
    if not (gptq and len(shape) == 2 and "blocks" in name):
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    (outputs, inputs), prefix = shape, name.removesuffix("weight")
    return {
        f"{prefix}qweight": torch.ones(inputs // 8, outputs, dtype=torch.int32),
        f"{prefix}qzeros": torch.ones(inputs // 128, outputs // 8, dtype=torch.int32),
        f"{prefix}scales": torch.ones(inputs // 128, outputs, dtype=torch.float16),
    }


def write_checkpoint(folder: Path, gptq: bool) -> list[int]:
    """Returns the size of each shard."""
    config = json.loads((SHAPES["llada"].folder / "config.json").read_text()) | SMALLER
    config |= {"n_layers": 32, "quantization_config": GPTQ} if gptq else {}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = list(checkpoint_shapes(spec_from_config(config)).items())
    files = [folder / f"model-{shard}.safetensors" for shard in range(SHARDS)]
    for shard, file in enumerate(files):
        save_file(dict(ChainMap(*(stored_tensors(*one, gptq) for one in shapes[shard::SHARDS]))), file)
    return [file.stat().st_size for file in files]


def load(folder: Path, device_name: str, quantization: str | None) -> tuple[int, float]:
    """The rise in resident memory, mapped files included, beyond the weights; and the CPU seconds."""
    device, process = open_device(device_name), psutil.Process()
    weights = weights_of(folder, device, quantization)
    if device.type == "cuda":  # the memory that CUDA takes for each new kernel is no part of this
        weights.load(folder, lambda _: None)
    before, began, samples = process.memory_info().rss, time.process_time(), []
    # Sampled, because the kernel's high-water mark includes start-up and some sandboxes lack it.
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(weights.load, folder, lambda _: None)
        while not wait([loading], timeout=0.001).done:
            samples.append(process.memory_info().rss)
        loading.result()
    return max(samples) - before - weights.nbytes * (device.type == "cpu"), time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--quantization", choices=[*AT_LOAD, "gptq"], help="at load, or a GPTQ checkpoint")
    device, quantization = vars(parser.parse_args()).values()
    gptq = quantization == "gptq"
    with tempfile.TemporaryDirectory() as folder:
        shards = write_checkpoint(Path(folder), gptq)
        # A new process, which cannot reuse memory left over from the writing.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            extra, seconds = pool.submit(load, Path(folder), device, None if gptq else quantization).result()
    print(
        f"{sum(shards) / MIB:.0f} MiB in {SHARDS} shards of at most {max(shards) / MIB:.0f} MiB "
        f"onto {device}, in {seconds:.1f} CPU seconds.\n"
        f"Peak host memory beyond the weights: {extra / MIB:.0f} MiB, "
        f"or {extra / max(shards):.2f} shards (target: at most {TARGET_SHARDS})."
    )


if __name__ == "__main__":
    main()
