"""DiffusionGemma's forward, pass by pass, against the golden logits and against transformers."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from engines import DEVICES, Engine
from safetensors.torch import load_file, save_file

from sangam.core.errors import ConfigError
from sangam.core.request.decoding import Decoding
from sangam.core.request.passes import Pass
from sangam.core.request.rules import Commit
from sangam.core.step import NewSequence, Step
from sangam.kernels.backend import Kernels
from sangam.kernels.experts.reference import choose_experts
from sangam.kernels.fp8 import FP8Matrix

FOLDER = Path(__file__).parents[1] / "data" / "golden" / "diffusion-gemma"
FIRST = json.loads((FOLDER / "golden.json").read_text())["logits"]
SMALL = {
    "max_model_len": 128,
    "max_num_seqs": 3,
    "token_budget": 512,
    "kv_cache_tokens": 512,
    "page_size": 16,
}
EXPERTS = "model.decoder.layers.1.experts."


class Run(NamedTuple):
    """A pass that encodes `ids` from `start` on, and denoises `canvas` after them."""

    ids: list
    canvas: list
    start: int = 0
    conditioned: bool = False


def start(folder=FOLDER, device="cpu", **options):
    return Engine(folder, device, enforce_eager=True, **SMALL | options)


def step(engine, runs):
    """The capped logits of each slot's canvas."""
    passes, sequences, most = {}, [], SMALL["max_model_len"] // SMALL["page_size"]
    for slot, (ids, canvas, first, conditioned) in runs.items():
        keys, offsets = len(ids) + len(canvas), list(range(len(canvas)))
        passes[slot] = Pass(0, True, range(first, keys), keys, offsets, Commit())
        passes[slot].open_from, passes[slot].conditioned = len(ids) if canvas else None, conditioned
        pages = list(range(slot * most, (slot + 1) * most))[::-1]
        sequences.append(NewSequence(slot, pages, Decoding(1, 1, 1, causal=True), ids, canvas, 0, pages))
    model, seen = engine.loaded.runner.model, []

    def record(*arguments):
        logits = type(model).logits(model, *arguments)
        seen.append(logits.to("cpu", torch.float32, copy=True))
        return logits

    model.logits = record
    engine.launch(Step(passes, sequences, requests=list(runs)), None).wait()
    cap, sizes = engine.spec.logit_cap, [len(run.canvas) for run in runs.values()]
    return (cap * torch.tanh(torch.cat(seen) / cap)).split(sizes) if seen else None


def condition(engine, slot, logits):
    """With a row of padding first."""
    rows = [-1, *(slot * engine.spec.block_length + offset for offset in range(len(logits)))]
    probabilities = torch.cat((logits[:1] * torch.nan, logits)).softmax(1).to(engine.loaded.weights.embedding)
    engine.loaded.runner.model.condition(probabilities, probabilities.new_tensor(rows, dtype=torch.int32))


def assert_golden(logits, expected):
    torch.testing.assert_close(logits[expected["rows"]], torch.tensor(expected["values"]), atol=2e-3, rtol=0)
    assert logits.argmax(1).tolist() == expected["argmax"]


def first_pass(engine):
    return step(engine, {0: Run(FIRST["ids"], FIRST["canvas"])})[0]


def copy_with(tmp_path, change):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    tensors = load_file(FOLDER / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    return tmp_path


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("config", "ranks"), [("config.json", 0), ("config.global-keys.json", 2), ("config.json", 4)]
)
def test_golden_logits(config, ranks, device, tmp_path):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    shutil.copy(FOLDER / config, tmp_path / "config.json")
    engine, ids = start(tmp_path, device, ranks=ranks), FIRST["ids"]
    second, later = FIRST["second_pass"], FIRST["second_canvas"]

    [logits] = step(engine, {1: Run(ids, FIRST["canvas"])})
    assert_golden(logits, FIRST)
    condition(engine, 1, logits / FIRST["temperature"])
    # Beside a request that is in both modes.
    beside, logits = step(
        engine, {2: Run(ids, FIRST["canvas"]), 1: Run(ids, second["canvas"], len(ids), True)}
    )
    assert_golden(beside, FIRST)
    assert_golden(logits, second)
    # The slot still holds a signal, which a new canvas must not take in.
    assert_golden(step(engine, {1: Run(later["ids"], later["canvas"], len(ids))})[0], later)


SIZES = {"vocab_size": 200, "hidden_size": 48, "intermediate_size": 40, "moe_intermediate_size": 24}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 6, "top_k_experts": 2}
OTHER_ROPES = {
    "sliding_attention": {
        "rope_type": "proportional",
        "rope_theta": 50.0,
        "partial_rotary_factor": 0.5,
        "factor": 2.0,
    },
    "full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 3.0},
}
SHAPES = {
    "the release's heads and pattern": {
        "num_hidden_layers": 7,
        "sliding_window": 21,
        "num_global_key_value_heads": 1,
    },
    "another pattern, RoPE and cap": {
        "num_hidden_layers": 4,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention", "sliding_attention"],
        "head_dim": 64,
        "global_head_dim": 32,
        "sliding_window": 5,
        "top_k_experts": 1,
        "rms_norm_eps": 0.01,
        "final_logit_softcapping": 4.0,
        "rope_parameters": OTHER_ROPES,
    },
    "no window": {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "global_head_dim": 32},
}


def random_reference(folder, text):
    transformers = pytest.importorskip("transformers", "5.27")
    vision = json.loads((FOLDER / "config.json").read_text())["vision_config"]
    config = transformers.DiffusionGemmaConfig(
        text_config=json.loads(json.dumps(text)), vision_config=vision, canvas_length=24
    )
    torch.manual_seed(0)
    model = transformers.DiffusionGemmaForBlockDiffusion(config).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        else:  # scores are not scaled, so the real keys' gain is small too
            tensor.uniform_(0.5, 1.5).mul_(0.15 if "k_norm" in name else 1)
    model.save_pretrained(folder)
    # Only what was asked for, so that the rest is left to our defaults.
    written = {"architectures": [type(model).__name__], "canvas_length": 24, "text_config": text}
    (folder / "config.json").write_text(json.dumps(written))
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", SHAPES)
def test_chunks_and_passes_give_the_logits_of_transformers(shape, device, tmp_path):
    reference = random_reference(tmp_path, SIZES | SHAPES[shape])
    engine = start(tmp_path, device)
    scalars = 2 * engine.spec.layers  # which transformers does not count
    assert engine.spec.parameters == reference.model.decoder.num_parameters() + scalars

    for length, width, edges in ((3, 24, []), (90, 24, [1, 33, 70]), (41, 7, [41])):
        ids, *canvases = (torch.randint(200, (size,)).tolist() for size in (length, width, width))
        for first, end in zip([0, *edges], edges, strict=False):
            step(engine, {2: Run(ids[:end], [], first)})
        first, before = max(edges, default=0), None
        for canvas in canvases:
            expected = reference(
                input_ids=torch.tensor([ids]),
                decoder_input_ids=torch.tensor([canvas]),
                self_conditioning_logits=before,
            ).logits
            [logits] = step(engine, {2: Run(ids, canvas, first, before is not None)})
            torch.testing.assert_close(logits, expected[0], atol=1e-3, rtol=0)
            condition(engine, 2, logits / 0.5)
            first, before = length, expected / 0.5


def test_on_a_cpu_the_logits_have_the_same_bits_whatever_the_chunks_batch_ranks_and_threads(tmp_path):
    wide = {"hidden_size": 328, "intermediate_size": 264, "moe_intermediate_size": 44, "num_hidden_layers": 3}
    random_reference(tmp_path, SIZES | SHAPES["the release's heads and pattern"] | wide)
    ids, canvas = (torch.randint(200, (size,)).tolist() for size in (70, 23))

    def second_pass(engine, edges, others):
        for first, end in zip([0, *edges], edges, strict=False):
            step(engine, {2: Run(ids[:end], [], first)})
        *_, logits = step(engine, others | {2: Run(ids, canvas, max(edges, default=0))})
        condition(engine, 2, logits)
        return step(engine, others | {2: Run(ids, canvas, len(ids), True)})[-1]

    engine, threads = start(tmp_path), torch.get_num_threads()
    expected = second_pass(engine, [], {})
    assert torch.equal(second_pass(start(tmp_path, ranks=2), [69], {}), expected)
    torch.set_num_threads(3)
    try:
        assert torch.equal(second_pass(engine, [1, 33], {0: Run(ids[:9], canvas[:5])}), expected)
    finally:
        torch.set_num_threads(threads)


def test_the_kernels_of_other_dtypes_give_the_golden_logits_too():
    engine, second = start(kernels=Kernels(), ranks=2), FIRST["second_pass"]
    assert_golden(logits := first_pass(engine), FIRST)
    condition(engine, 0, logits / FIRST["temperature"])
    assert_golden(step(engine, {0: Run(FIRST["ids"], second["canvas"], len(FIRST["ids"]), True)})[0], second)


def test_unfused_experts_and_copies_of_tied_tensors_load(tmp_path):
    def change(tensors):
        for expert, (gate_up, down) in enumerate(
            zip(tensors.pop(EXPERTS + "gate_up_proj"), tensors.pop(EXPERTS + "down_proj"), strict=True)
        ):
            for part, matrix in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                tensors[f"{EXPERTS}{expert}.{part}_proj.weight"] = matrix
        tensors["lm_head.weight"] = tensors["model.decoder.embed_tokens.weight"]
        for name in ("embed_tokens.weight", "layers.0.experts.down_proj", "layers.0.router.scale"):
            tensors[f"model.encoder.language_model.{name}"] = tensors[f"model.decoder.{name}"]

    assert_golden(first_pass(start(copy_with(tmp_path, change))), FIRST)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.encoder.language_model.norm.weight", torch.ones(64), "twice, with different values"),
        ("model.encoder.language_model.layers.2.layer_scalar", None, "lacks 1 .*layers.2.layer_scalar"),
        ("model.decoder.layers.1.self_attn.v_proj.weight", torch.ones(64, 64), "v_proj.* does not describe"),
    ],
)
def test_tensors_that_would_change_the_function_are_refused(name, tensor, message, tmp_path):
    def change(tensors):
        return tensors.pop(name) if tensor is None else tensors.update({name: tensor})

    with pytest.raises(ConfigError, match=message):
        start(copy_with(tmp_path, change))


@pytest.mark.parametrize(("quantization", "least"), [("fp8", 0.9), ("int8", 0.99), ("int4", 0.8)])
def test_quantization_at_load_stays_close(quantization, least):
    plain, rounded = first_pass(start()), first_pass(start(quantization=quantization, ranks=2))
    assert least < torch.cosine_similarity(plain, rounded).median() < 0.999999


def test_dummy_weights_are_finite_and_spread_the_rows_over_the_experts():
    engine, picks = start(load_format="dummy", dtype="bfloat16"), []
    kernels = engine.loaded.runner.model.kernels
    mix = kernels.mix_experts

    def record(x, scored, experts, *rest):
        picks.append(choose_experts(scored, experts)[0])
        mix(x, scored, experts, *rest)

    kernels.mix_experts = record
    assert first_pass(engine).isfinite().all()
    assert [len(layer.unique()) for layer in picks] == [8] * 4


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_experts_read_the_rows_that_the_norm_rounded(device):
    plain, engine = start(), start(device=device, dtype="float16", quantization="fp8")
    assert isinstance(engine.loaded.weights.gemma.layers[0].mixture.experts.gate_up, FP8Matrix)
    assert torch.cosine_similarity(first_pass(plain), first_pass(engine)).median() > 0.9
