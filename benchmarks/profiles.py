"""Writes the bundled profiles.

`h100` times the engine with `sangam profile`, on an H100, in about 90 s. `paper` needs no GPU: it adds up
kernel times for the engine of the paper's authors.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

import sangam
from benchmarks.shapes import LONGEST_ARXIV_ROW, SHAPES
from benchmarks.validation import MODELS, Run, predict
from sangam.core.scheduling.capacity import USUAL_BLOCK
from sangam.sim.cost import StepCost, Work
from sangam.sim.profiles import FORMAT_VERSION, ModelProfile, Profile, read_profile, write_profile

FOLDER = Path(sangam.__file__).parent / "data" / "profiles"
CHECKPOINTS = {"llada-8b": "GSAI-ML/LLaDA-8B-Instruct", "dream-7b": "Dream-org/Dream-v0-Instruct-7B"}

# Measured on an H100 80GB HBM3, in bfloat16.
DEVICE = "NVIDIA H100 80GB HBM3"
LAYER_PRODUCTS_US = {  # by rows
    "llada-8b": {32: 164, 128: 167, 256: 198, 512: 347, 1024: 599, 2048: 1250, 4096: 2563},
    "dream-7b": {32: 173, 128: 186, 256: 220, 512: 379, 1024: 672, 2048: 1370, 4096: 2735},
}
KEYS = 1824


class Attention(NamedTuple):
    """Microseconds a layer."""

    prefill: dict  # by length
    decode: dict  # by batch, at KEYS keys

    def costs(self, layers):
        prefill = np.mean([us / length**2 for length, us in self.prefill.items()])
        decode = (self.decode[32] - self.decode[8]) / (24 * USUAL_BLOCK * KEYS)
        return {"prefill_pair_s": layers * prefill / 1e6, "decode_pair_s": layers * decode / 1e6}


class Release(NamedTuple):
    """The authors' engine at commit bf5f000, measured on that card by the protocol of `sangam bench`."""

    attention: Attention  # FlashInfer's
    prefill_s: float  # this and the next two are a lone request's, at KEYS keys
    decode_s: float
    host_s: float
    saturated: dict  # requests a second, by token budget
    pool_tokens: int


RELEASES = {
    "llada-8b": Release(
        Attention({1824: 110, 3338: 326}, {8: 91, 32: 340}),
        *(0.0509, 0.0097, 0.0024, {1024: 1.09, 4096: 1.25, 8192: 1.30}, 90_112),
    ),
    "dream-7b": Release(
        Attention({1824: 104, 3338: 271}, {8: 52, 32: 103}),
        *(0.0479, 0.0096, 0.0028, {1024: 1.22, 4096: 1.48, 16384: 1.59}, 786_432),
    ),
}


# Their decodes replay the CUDA graph of the next size up. The sizes are assumed: 1 to 32 requests, doubling.
GRAPH_ROWS = tuple(USUAL_BLOCK * 2**power for power in range(6))

# Fitted to the paper, for both models. docs/paper.md says to which figures.
TOKENS_PER_PASS = "2.5"  # ShareGPT's; `sangam paper` has arXiv's
LINK_BYTES_PER_S = 90e9
TRANSFER_STALL = 1.0


def timed(output):
    for model, shape in MODELS.items():
        flags = ["--load-format", "dummy", "--device", "cuda", "--max-model-len", str(LONGEST_ARXIV_ROW)]
        command = ["sangam", "profile", SHAPES[shape].folder, *flags, "--name", model, "--output", output]
        subprocess.run([sys.executable, "-m", *command], check=True)
    return {
        name: replace(each, checkpoint=CHECKPOINTS[name])
        for name, each in read_profile(output).models.items()
    }


def release(model):
    """The authors' engine as measured, at 2 tokens a pass."""
    spec, measured = SHAPES[MODELS[model]].spec, RELEASES[model]
    attention = measured.attention.costs(spec.layers)

    def step_of(floor_s, row_s, **more):
        rows_s = rows_curve(model, spec.layers, lambda rows: floor_s + rows * row_s)
        no_head = (0, 0.0), (1, 0.0)
        return StepCost(graph_rows=GRAPH_ROWS, rows_s=rows_s, candidates_s=no_head, **attention, **more)

    # What the products and attention leave of a lone request's passes is a floor and a cost for each row.
    decode = Work(0, 0, 0, 1, USUAL_BLOCK, USUAL_BLOCK * KEYS, 0)
    prefill = Work(1, KEYS, KEYS**2, 0, 0, 0, 0)
    left = [measured.decode_s, measured.prefill_s] - np.array(
        [step_of(0, 0).seconds(work, 0) for work in (decode, prefill)]
    )
    floor_s, row_s = np.linalg.solve([[1, USUAL_BLOCK], [1, KEYS]], left)

    def build(gap_pass_ms):
        gap_pass_s = gap_pass_ms / 1e3
        return ModelProfile(
            checkpoint=CHECKPOINTS[model],
            device=DEVICE,
            source="The engine of the paper's authors: derived from kernel times and from its release on "
            "one H100, with tokens a pass and a transfer's cost set from the paper.",
            tokens_per_pass="2",
            schedules_ahead=False,
            memory_bytes=measured.pool_tokens * kv_token_bytes(spec),
            kv_token_bytes=kv_token_bytes(spec),
            step_row_bytes=0,
            link_bytes_per_s=LINK_BYTES_PER_S,
            streams_kv=False,
            transfer_stall=TRANSFER_STALL,
            step=rounded(step_of(floor_s, row_s, gap_s=measured.host_s - gap_pass_s, gap_pass_s=gap_pass_s)),
        )

    workload = SHAPES[MODELS[model]].workload
    runs = [
        Run(model, "saturate", workload, {"requests/s": rate}, token_budget=budget)
        for budget, rate in measured.saturated.items()
    ]
    return fitted(build, [0.4], runs)


def kv_token_bytes(spec):
    return 2 * spec.layers * spec.kv_size * torch.bfloat16.itemsize


def rows_curve(model, layers, rest_s):
    return tuple((rows, layers * us / 1e6 + rest_s(rows)) for rows, us in LAYER_PRODUCTS_US[model].items())


def rounded(step):
    def short(value):
        if isinstance(value, tuple):
            return tuple(map(short, value))
        return float(f"{value:.4g}") if isinstance(value, float) else value

    return StepCost(**{name: short(getattr(step, name)) for name in step.__struct_fields__})


def fitted(build, start, runs, nudge=0.1):
    """Gauss-Newton on the runs' relative errors."""

    def errors(constants):
        profile = build(*constants)
        return np.array(
            [predict(profile, run)[name] / value - 1 for run in runs for name, value in run.measured.items()]
        )

    constants = np.array(start)
    for _ in range(3):
        now = errors(constants)
        slopes = np.column_stack(
            [(errors(constants + step) - now) / nudge for step in nudge * np.eye(len(start))]
        )
        constants -= np.linalg.lstsq(slopes, now, rcond=None)[0]
    left = ", ".join(f"{run}: {error:+.1%}" for run, error in zip(runs, errors(constants), strict=True))
    print(f"{runs[0].model}: constants {constants.round(3)} leave errors of {left}")
    return build(*constants)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profiles", description=__doc__)
    parser.add_argument("profile", choices=["h100", "paper"])
    parser.add_argument("--output", type=Path, help="by default the bundled file")
    arguments = parser.parse_args()
    output = arguments.output or FOLDER / f"{arguments.profile}.json"
    if arguments.profile == "h100":
        models = timed(output)
    else:
        models = {model: replace(release(model), tokens_per_pass=TOKENS_PER_PASS) for model in MODELS}
    write_profile(Profile(FORMAT_VERSION, models), output)


if __name__ == "__main__":
    main()
