"""Whole requests on a mixture of experts."""

import json
import random
from pathlib import Path

import pytest
import torch
from engines import DEVICES, Engine, trace
from models.tiny import write_tiny

from sangam.core.errors import ConfigError
from sangam.core.request.decoding import Decoding
from sangam.kernels.fp8 import FP8Matrix
from sangam.kernels.packed.matrix import PackedMatrix
from sangam.models.config import spec_from_config

BLOCK_ROUTED = Path(__file__).parents[1] / "data" / "golden" / "LLaDA2.2-tiny"


@pytest.mark.parametrize("device", DEVICES)
def test_requests_together_get_what_each_gets_alone_on_the_cpu(tmp_path, device):
    """On a GPU the steps are graphs with padded rows, and may sync only to read their results."""
    folder, options = (
        write_tiny(tmp_path, "llada-moe"),
        {"max_model_len": 128, "token_budget": 128, "max_num_seqs": 4},
    )
    decoding = Decoding(gen_length=16, max_tokens=16, block_length=8, steps=6)
    requests = [(random.Random(length).choices(range(480), k=length), decoding) for length in (3, 20, 41)]
    plain, engine = Engine(folder, **options), Engine(folder, device, **options)
    alone = [trace(*plain.run([request])) for request in requests]
    assert len({tuple(canvas) for canvas, _, _ in alone}) == len(requests)
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        assert list(map(trace, engine.run(requests))) == alone
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", DEVICES)
def test_block_routing_sees_a_blocks_prompt_and_filled_rows_and_no_other_request(device):
    """The head is given only masks, which one pass at a time are filled in the order of their confidence."""
    options = {"max_model_len": 128, "max_num_seqs": 4, "token_budget": 64, "page_size": 16}
    engine = Engine(BLOCK_ROUTED, device, **options)
    prompts = [random.Random(length).choices(range(250), k=length) for length in (26, 59, 92)]
    sizes = [-len(prompt) % 32 for prompt in prompts]
    states = engine.run(
        (prompt, Decoding(size, size, 32, causal=True, lead=32 - size, threshold=1.0))
        for prompt, size in zip(prompts, sizes, strict=True)
    )
    mask = engine.spec.mask_id
    for prompt, size, state in zip(prompts, sizes, states, strict=True):
        canvas = [mask] * size
        while mask in canvas:
            logits = engine.logits(prompt + canvas)[len(prompt) :]
            confidence, tokens = logits.index_fill(1, torch.tensor(mask), -torch.inf).softmax(1).max(1)
            best = confidence.where(torch.tensor(canvas) == mask, 0).argmax()
            canvas[best] = int(tokens[best])
        assert state.canvas == canvas


def test_block_routing_ignores_groups_and_needs_room_for_a_rows_experts():
    config = json.loads((BLOCK_ROUTED / "config.json").read_text())
    gating = spec_from_config(config | {"n_group": 5, "block_size": 8}, lambda _: 1).gating
    assert (gating.capacity, gating.block, gating.groups, gating.kept_groups) == (7, 8, 1, 1)
    with pytest.raises(ConfigError, match="cannot choose 4 experts with expert_capacity 3"):
        spec_from_config(config | {"expert_capacity": 3}, lambda _: 1)


@pytest.mark.parametrize("name", ["llada2", "diffusion-gemma"])
def test_fp8_experts_round_their_inputs_except_in_float32(name):
    options = {"max_model_len": 64, "max_num_seqs": 1, "quantization": "fp8"}
    half, full = (
        Engine(BLOCK_ROUTED.with_name(name), dtype=dtype, **options).loaded.weights.by_checkpoint_name()
        for dtype in ("bfloat16", "float32")
    )
    rounding, exact = (
        {key: one for key, one in named.items() if ".experts." in key} for named in (half, full)
    )
    assert {type(one) for one in rounding.values()} == {FP8Matrix}
    assert {type(one) for one in exact.values()} == {PackedMatrix}
    for key, matrix in rounding.items():
        torch.testing.assert_close(matrix.dequantize(), exact[key].dequantize())
