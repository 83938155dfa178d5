"""A 0.6B shape on the CPU, against a plain PyTorch loop with no cache that commits as many tokens a pass."""

import time

import torch

from benchmarks.plain_loop import forward
from benchmarks.shapes import CONFIGS
from sangam import LLM, SamplingParams
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.models.weights import Weights

FOLDER = CONFIGS / "qwen3-0.6b-mdlm"
PROMPT, CANVAS, TOKENS_PER_PASS = 32, 256, 2
PASSES = CANVAS // TOKENS_PER_PASS
PLAIN_PASSES = 6  # every uncached pass is the same forward, so a few are timed


def plain_seconds():
    """The forwards alone, without the loop's sampling."""
    spec = open_checkpoint(Settings(model=str(FOLDER), load_format="dummy"), warn=False).spec
    weights = Weights(spec, torch.float32, torch.device("cpu"))
    weights.randomize()
    ids = torch.randint(100_000, (PROMPT + CANVAS,))
    forward(weights, ids, 0, [])
    began = time.perf_counter()
    for _ in range(PLAIN_PASSES):
        forward(weights, ids, 0, [])
    return (time.perf_counter() - began) * PASSES / PLAIN_PASSES


def sangam_seconds():
    with LLM(FOLDER, device="cpu", load_format="dummy", tokens_per_pass=TOKENS_PER_PASS) as llm:
        began = time.perf_counter()
        [reply] = llm.generate(list(range(PROMPT)), SamplingParams(max_tokens=CANVAS, ignore_eos=True))
        assert reply.forward_passes == PASSES
        return time.perf_counter() - began


if __name__ == "__main__":
    ours = sangam_seconds()
    with torch.inference_mode():
        plain = plain_seconds()
    print(
        f"{CANVAS} tokens in float32 on {torch.get_num_threads()} threads: {ours:.1f} s, against "
        f"{plain:.1f} s estimated from {PLAIN_PASSES} passes: {plain / ours:.1f} times as fast (target 3)"
    )
