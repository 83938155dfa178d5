"""Quantized weights in the whole model: from a published checkpoint or --quantization, on any rank."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from engines import DEVICES, Engine
from quantized import QUANTIZED, quantized_shapes, write_reference
from safetensors.torch import load_file, save_file

from sangam import LLM, ConfigError, SamplingParams
from sangam.core.request.decoding import Decoding
from sangam.core.settings import Settings
from sangam.kernels.fp8 import FP8Matrix
from sangam.kernels.packed.codes import AT_LOAD, quantize
from sangam.kernels.packed.matrix import PackedMatrix
from sangam.models.checkpoint import open_checkpoint
from sangam.models.linear import PackedLinear
from sangam.models.lora.merging import open_reader
from sangam.models.quantization.choice import choose_formats, formats_at_load
from sangam.models.weights import META, Weights

DATA = Path(__file__).parents[1] / "data"
CPU = torch.device("cpu")
IDS = list(range(40, 80))
each_device = pytest.mark.parametrize("device", DEVICES)


def spec_of(folder):
    return open_checkpoint(Settings(model=str(folder), load_format="dummy"), warn=False).spec


def error(actual, expected):
    return (actual - expected).norm() / expected.norm()


def assert_same_reply(*engines):
    """Unlike a comparison of `logits`, this works with several ranks."""
    decoding = Decoding(8, 8, engines[0].spec.causal_block, causal=True, logprobs=0)
    one, other = (engine.run([(IDS, decoding)])[0].canvas for engine in engines)
    assert one == other
    one, other = ([score.logprob for score in engine.scores[0].values()] for engine in engines)
    assert len(one) == 8
    assert one == pytest.approx(other, abs=1e-3)


def rewritten(folder, parent, change):
    copy = shutil.copytree(folder, parent / "copy")
    tensors = {name: one.clone() for name, one in load_file(copy / "model.safetensors").items()}
    save_file(change(tensors), copy / "model.safetensors")
    return copy


@each_device
@pytest.mark.parametrize("name", QUANTIZED)
def test_a_published_format_gives_the_logits_of_its_dequantized_weights(tmp_path, name, device):
    engine = Engine(QUANTIZED[name], device, enforce_eager=True)
    expected = Engine(write_reference(tmp_path, name)).logits(IDS)
    assert error(engine.logits(IDS), expected) < 1e-4
    held = engine.loaded.weights.by_checkpoint_name()
    unpacked = [one for one in quantized_shapes(name) if not isinstance(held[f"{one}.weight"], PackedMatrix)]
    assert "mixed" in name or not unpacked


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in QUANTIZED if "moe" not in name])
def test_a_published_format_in_bfloat16_and_in_graphs(tmp_path, name):
    engine = Engine(QUANTIZED[name], "cuda", dtype="bfloat16", max_model_len=128, max_num_seqs=2)
    expected = Engine(write_reference(tmp_path, name)).logits(IDS)
    w8a8 = any(isinstance(one, FP8Matrix) for one in engine.loaded.weights.by_checkpoint_name().values())
    assert w8a8 or name != "ct-fp8-channel"
    assert error(engine.logits(IDS), expected) < (0.15 if w8a8 else 0.03)


@pytest.mark.parametrize(
    "name", ["awq", "ct-mixed-head", "ct-nvfp4-moe", "fp8-block", "gptq-int4-actorder-moe", "gptq-v2-mixed"]
)
def test_a_published_format_is_sharded(name):
    assert_same_reply(Engine(QUANTIZED[name], ranks=4), Engine(QUANTIZED[name]))


@each_device
@pytest.mark.parametrize("quantization", ["int4", "int8"])
@pytest.mark.parametrize("family", ["fast-dllm", "llada2"])
def test_quantizing_at_load_rounds_the_projections_and_nothing_else(tmp_path, family, quantization, device):
    def rounded(tensors):
        scheme = AT_LOAD[quantization]
        projections = [n for n, one in tensors.items() if one.ndim == 2 and ".layers." in n]
        kept = [name for name in projections if not name.endswith(".gate.weight")]
        return tensors | {name: quantize(tensors[name], scheme).dequantize().clone() for name in kept}

    folder = DATA / "golden" / family
    actual = Engine(folder, device, quantization=quantization).logits(IDS)
    assert error(actual, Engine(rewritten(folder, tmp_path, rounded)).logits(IDS)) < 1e-4
    assert error(actual, Engine(folder).logits(IDS)) > 1e-3


@pytest.mark.parametrize("dummy", ["auto", "dummy"])
def test_weights_quantized_at_load_do_not_depend_on_the_ranks(dummy):
    options = {"quantization": "int4", "load_format": dummy}
    folder = DATA / "golden" / "llada2"
    assert_same_reply(Engine(folder, ranks=2, **options), Engine(folder, **options))


@each_device
def test_a_long_prefill_unpacks_each_matrix_once(tmp_path, device):
    ids = IDS * (PackedLinear.UNPACK_FROM_ROWS // len(IDS) + 1)
    actual = Engine(QUANTIZED["awq"], device, enforce_eager=True).logits(ids)
    assert error(actual, Engine(write_reference(tmp_path, "awq")).logits(ids)) < 1e-4


@each_device
def test_fp8_covers_experts(device):
    engine, plain = (Engine(DATA / "golden" / "llada-moe", device, quantization=one) for one in ("fp8", None))
    packed, dense = (one.loaded.weights.layers[0].mlp.experts.down for one in (engine, plain))
    assert packed[2].dequantize().equal(quantize(dense[2], AT_LOAD["fp8"]).dequantize())
    assert 1e-3 < error(engine.logits(IDS), plain.logits(IDS)) < 0.5  # roundings tip the choice of experts


def test_experts_stay_packed_beside_a_shared_expert_that_is_not(tmp_path, monkeypatch):
    def formats(spec, *_):
        every = formats_at_load(spec, "int8")
        return replace(every, schemes={name: every.schemes[name] for name in routed(every.schemes)})

    def routed(names):
        return [name for name in names if ".experts." in name]

    def rounded(tensors):
        return tensors | {n: quantize(tensors[n], AT_LOAD["int8"]).dequantize() for n in routed(tensors)}

    folder = DATA / "golden" / "llada2"
    expected = Engine(rewritten(folder, tmp_path, rounded))
    monkeypatch.setattr("sangam.engine.startup.choose_formats", formats)
    engine = Engine(folder)
    assert isinstance(engine.loaded.weights.layers[-1].mlp.experts.down, PackedMatrix)
    assert_same_reply(Engine(folder, ranks=2), expected)
    assert error(engine.logits(IDS), expected.logits(IDS)) < 1e-4


def test_a_matrix_that_is_merged_with_one_of_another_format_is_dequantized_and_named(tmp_path):
    reference, key = write_reference(tmp_path, "ct-int4"), "model.layers.0.self_attn.k_proj."
    plain = {f"{key}weight": load_file(reference / "model.safetensors")[f"{key}weight"]}
    folder = rewritten(
        QUANTIZED["ct-int4"], tmp_path, lambda all: {n: t for n, t in all.items() if key not in n} | plain
    )
    assert error(Engine(folder).logits(IDS), Engine(reference).logits(IDS)) < 1e-4
    settings, said = Settings(model=str(folder)), []
    checkpoint = open_checkpoint(settings)
    formats = choose_formats(checkpoint.spec, open_reader(checkpoint), settings, torch.float32, CPU)
    Weights(checkpoint.spec, torch.float32, CPU, formats).load(folder, said.append)
    assert said[-1].startswith("2 quantized matrices, such as model.layers.0.self_attn.q_proj.weight")


def test_quantized_tensors_without_their_config_are_refused(tmp_path):
    for name in ("ct-int4", "ct-fp8-channel"):
        folder = shutil.copytree(QUANTIZED[name], tmp_path / name)
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": None}
        (folder / "config.json").write_text(json.dumps(config))
        with pytest.raises(ConfigError, match=r"_proj\.weight.*config\.json"):
            Engine(folder)


def test_a_flag_must_agree_with_a_quantized_checkpoint():
    assert open_checkpoint(Settings(model=str(QUANTIZED["awq"]), quantization="int4")).spec.quantization
    with pytest.raises(ConfigError, match=r"--quantization fp8 .* already quantized \(awq, int4\)"):
        open_checkpoint(Settings(model=str(QUANTIZED["awq"]), quantization="fp8"))


def test_random_weights_take_the_format_nearest_to_the_configs():
    engine = Engine(QUANTIZED["ct-nvfp4"], load_format="dummy")
    assert engine.loaded.weights.layers[0].qkv.weight.scheme == AT_LOAD["int4"]
    assert engine.logits(IDS).isfinite().all()


@pytest.mark.parametrize(("name", "gigabytes"), [("llada-8b-instruct", 6.0), ("llada2-mini", 9.6)])
def test_the_size_of_published_models_at_four_bits(name, gigabytes):
    spec = spec_of(DATA / "configs" / name)
    weights = Weights(spec, torch.bfloat16, META, formats_at_load(spec, "int4"))
    assert weights.nbytes / 1e9 == pytest.approx(gigabytes, abs=0.1)


def test_real_workers_serve_a_quantized_mixture(tmp_path):
    def reply(folder, **options):
        with LLM(folder, device="cpu", **options) as llm:
            return llm.generate(IDS, SamplingParams(max_tokens=16, temperature=1, seed=3, ignore_eos=True))

    assert reply(QUANTIZED["awq-moe"], tensor_parallel_size=2) == reply(write_reference(tmp_path, "awq-moe"))
