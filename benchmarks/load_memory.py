"""Peak host memory while a sharded checkpoint loads. The target is about one shard above the weights."""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from benchmarks.shapes import SHAPES
from sangam.core.settings import Settings
from sangam.engine.startup import open_device
from sangam.models.checkpoint import open_checkpoint
from sangam.models.weights import Weights

SHARDS, TARGET_SHARDS, MIB = 4, 1.25, 2**20
SMALLER = {"d_model": 2048, "n_heads": 16, "n_kv_heads": 16, "mlp_hidden_size": 6144, "n_layers": 8}
SMALLER |= {"embedding_size": 16384, "mask_token_id": 1}


def weights_of(folder: Path, device: torch.device) -> Weights:
    return Weights(open_checkpoint(Settings(model=str(folder))).spec, torch.bfloat16, device)


def write_checkpoint(folder: Path) -> list[int]:
    """Returns the size of each shard."""
    config = json.loads((SHAPES["llada"].folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | SMALLER))
    views = list(weights_of(folder, torch.device("meta")).by_checkpoint_name().items())
    files = [folder / f"model-{shard}.safetensors" for shard in range(SHARDS)]
    for shard, file in enumerate(files):
        save_file(
            {name: torch.ones(view.shape, dtype=view.dtype) for name, view in views[shard::SHARDS]}, file
        )
    return [file.stat().st_size for file in files]


def load(folder: Path, device_name: str) -> tuple[int, float]:
    """The rise in resident memory, mapped files included, and the CPU seconds."""
    device, process = open_device(device_name), psutil.Process()
    torch.empty(64, 64, device=device)[::2].copy_(torch.ones(32, 64))  # the runtime's own memory comes first
    before, began, samples = process.memory_info().rss, time.process_time(), []
    # Sampled, because the kernel's high-water mark includes start-up and some sandboxes lack it.
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(lambda: weights_of(folder, device).load(folder, lambda _: None))
        while not wait([loading], timeout=0.001).done:
            samples.append(process.memory_info().rss)
        loading.result()
    return max(samples) - before, time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as folder:
        shards = write_checkpoint(Path(folder))
        # A new process, which cannot reuse memory left over from the writing.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rise, seconds = pool.submit(load, Path(folder), device).result()
    extra = rise - (sum(shards) if device == "cpu" else 0)
    print(
        f"{sum(shards) / MIB:.0f} MiB in {SHARDS} shards of at most {max(shards) / MIB:.0f} MiB "
        f"onto {device}, in {seconds:.1f} CPU seconds.\n"
        f"Peak host memory beyond the weights: {extra / MIB:.0f} MiB, "
        f"or {extra / max(shards):.2f} shards (target: at most {TARGET_SHARDS})."
    )


if __name__ == "__main__":
    main()
