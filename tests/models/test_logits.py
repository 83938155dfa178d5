"""Every family's logits against its backbone in transformers, given the same attention mask.

The backbone of LLaDA2 is GLM-4.5's, which has the same gating, shared expert, qk-norm and partial RoPE.
"""

import pytest
import torch
from engines import DEVICES, FUSED_DEVICE, Engine
from fused_kernels import fused
from models.tiny import LLAMA3_ROPE, SIZES, TINY, YARN_ROPE, backbone_tensors, write_tiny
from safetensors.torch import load_file, save_file

from sangam.core.request.decoding import Decoding
from sangam.models.families import FAMILIES

IDS = torch.randint(480, (75,), generator=torch.Generator().manual_seed(0))
BLOCKS = {"qwen3-bd3lm": 32, "qwen2-bd3lm": 32, "sdar": 4, "sdar-moe": 4, "fast-dllm": 32, "llada2": 32}
BLOCKS |= {"llama": 1, "qwen2": 1, "qwen3": 1}
SMALL = {"max_model_len": 128, "token_budget": 128, "max_num_seqs": 2, "kv_cache_tokens": 256}


def backbone_logits(name, ids, more_tensors=(), **changes):
    transformers = pytest.importorskip("transformers")
    tiny, tensors = TINY[name], backbone_tensors(name) | dict(more_tensors)
    config = transformers.AutoConfig.for_model(tiny.backbone, **SIZES | tiny.options | changes)
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, attn_implementation="eager",
        experts_implementation="eager", output_loading_info=True,
    )  # fmt: skip
    assert not any(report.values()), report
    block = torch.arange(len(ids)) // BLOCKS.get(name, len(ids))
    mask = torch.where(block[:, None] >= block, 0, -torch.inf)
    with torch.no_grad():
        return model(ids[None], attention_mask=mask[None, None]).logits[0]


def test_every_family_has_a_tiny_checkpoint():
    tested = {FAMILIES[tiny.architecture].name for tiny in TINY.values()}
    golden = {"DiffusionGemma", "Nemotron-Labs-Diffusion"}  # whose golden logits are from transformers
    assert {f.name for f in FAMILIES.values()} - tested == golden


@pytest.mark.parametrize("name", TINY)
def test_logits_equal_the_backbones(tmp_path, name):
    engine = Engine(write_tiny(tmp_path, name), **SMALL)
    torch.testing.assert_close(engine.logits(IDS.tolist()), backbone_logits(name, IDS), atol=1e-3, rtol=0)


def write_biased(parent, name):
    folder, generator = write_tiny(parent, name, attention_bias=True), torch.Generator().manual_seed(0)
    tensors = {key: one.clone() for key, one in load_file(folder / "model.safetensors").items()}
    biases = {
        key.replace("weight", "bias"): torch.randn(len(one), generator=generator) / 3
        for key, one in tensors.items()
        if "self_attn" in key and one.ndim == 2
    }
    save_file(tensors | biases, folder / "model.safetensors")
    return folder, biases


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3-mdlm", "sdar", "sdar-moe", "llada-moe"])
def test_attention_bias_is_of_all_four_projections(tmp_path, name):
    folder, biases = write_biased(tmp_path, name)
    expected = backbone_logits(name, IDS, biases, attention_bias=True)
    torch.testing.assert_close(Engine(folder, **SMALL).logits(IDS.tolist()), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_ranks_add_the_output_bias_once(tmp_path, device):
    folder, _ = write_biased(tmp_path, "qwen3-mdlm")
    engines = Engine(folder, **SMALL), Engine(folder, device, ranks=2, **SMALL)
    for engine in engines:
        engine.run([(IDS.tolist(), Decoding(4, 4, 4, logprobs=0))])
    alone, sharded = ([engine.scores[0][offset].logprob for offset in range(4)] for engine in engines)
    assert sharded == pytest.approx(alone, abs=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "place", "scaling"),
    [("llama", "rope_scaling", LLAMA3_ROPE), ("llada2", "rope_parameters", YARN_ROPE)],
    ids=["llama3", "yarn"],
)
def test_logits_with_scaled_rope(tmp_path, name, place, scaling, device):
    logits = Engine(write_tiny(tmp_path, name, **{place: scaling}), device, **SMALL).logits(IDS.tolist())
    torch.testing.assert_close(
        logits, backbone_logits(name, IDS, **{place: dict(scaling)}), atol=2e-3, rtol=0
    )
    assert (logits - backbone_logits(name, IDS)).abs().max() > 1


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("llada2", "cpu"),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("llada2", "llada-moe")),
    ],
)
def test_the_fused_kernels_give_the_same_logits(tmp_path, name, device):
    """LLaDA2 uses every kernel that LLaDA and Dream do not. YaRN scales only its rotated dimensions."""
    if device != FUSED_DEVICE.type:
        pytest.skip("the interpreter is off where there is a GPU")
    folder = write_tiny(tmp_path, name, rope_scaling=YARN_ROPE)
    ids = IDS.tolist()[: 75 if device == "cuda" else 2]
    plain, engine = Engine(folder, **SMALL), Engine(folder, device, **SMALL)
    if device == "cpu":  # only now, since a warm-up in the interpreter is slow
        engine.loaded.runner.model.kernels = fused(
            plain.spec.heads, plain.spec.kv_heads, plain.spec.head_size
        )
        engine.loaded.runner.slots.kv.pool.zero_()
    torch.testing.assert_close(engine.logits(ids), plain.logits(ids), atol=2e-3, rtol=0)
