"""Quantized checkpoints are read as the libraries that wrote them read them."""

import json
import re

import pytest
import torch
from quantized import QUANTIZED, open_quantized, quantized_shapes, reference_weights
from safetensors.torch import load_file, save_file

from sangam.core.errors import ConfigError
from sangam.models.quantization.config import read_quantization, with_legacy_settings

DOWN, SHAPE = "model.layers.0.mlp.down_proj", (128, 256)
WEIGHTS = "config_groups.group_0.weights"
DROP = object()


def settings(name, changes=None):
    """The checkpoint's quantization_config, with `changes` to the keys at some dotted paths."""
    whole = json.loads((QUANTIZED[name] / "config.json").read_text())["quantization_config"]
    for path, value in (changes or {}).items():
        *parents, key = path.split(".")
        section = whole
        for parent in parents:
            section = section[parent]
        section[key] = value
        if value is DROP:
            del section[key]
    return whole


@pytest.fixture
def altered(tmp_path):
    """Opens a copy of one matrix, each of whose `parts` is dropped, or replaced by a function of all."""

    def open_copy(name, changes=None, **parts):
        stored = load_file(QUANTIZED[name] / "model.safetensors")
        old = {key.rpartition(".")[2]: tensor for key, tensor in stored.items() if key.startswith(DOWN)}
        new = {part: tensor for part, tensor in old.items() if part not in parts}
        new |= {
            part: change(old).contiguous().clone() for part, change in parts.items() if change is not DROP
        }
        save_file({f"{DOWN}.{part}": tensor for part, tensor in new.items()}, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings(name, changes)}))
        return open_quantized(tmp_path)

    return open_copy


def pack_nibbles(values):
    words = (values.long().unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2)
    return words.int()


def nibbles(words):
    return ((words[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(1)


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_matrix_is_what_its_library_dequantizes(name):
    tensors, shapes = open_quantized(QUANTIZED[name]), quantized_shapes(name)
    assert len(shapes) >= 6
    for prefix, expected in reference_weights(name).items():
        codes = tensors.read(prefix, shapes[prefix], "cpu")
        assert codes.scheme == tensors.scheme(prefix, shapes[prefix])
        torch.testing.assert_close(codes.dequantize(), expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_other_tensor_is_a_plain_weight(name):
    tensors, stored = open_quantized(QUANTIZED[name]), load_file(QUANTIZED[name] / "model.safetensors")
    for prefix in quantized_shapes(name):
        for part in tensors.names(prefix):
            del stored[part]
    assert "model.norm.weight" in stored
    for key, weight in stored.items():
        assert key.endswith(".weight")
        assert tensors.scheme(key.removesuffix(".weight"), weight.shape) is None


@pytest.mark.parametrize("name", [name for name in QUANTIZED if "actorder" in name])
def test_projections_of_one_input_share_an_order_of_their_own(name):
    tensors, shapes = open_quantized(QUANTIZED[name]), quantized_shapes(name)
    prefixes = [f"model.layers.0.self_attn.{part}_proj" for part in "qkvo"]
    q, k, v, o = (tensors.scheme(prefix, shapes[prefix]) for prefix in prefixes)
    assert q == k == v != o
    assert None not in (q.order, o.order)


@pytest.mark.parametrize(
    ("name", "nearest", "rounds"),
    [
        ("ct-fp8-channel", "fp8", True), ("fp8-block", "fp8", True), ("ct-int8-channel", "int8", True),
        ("ct-nvfp4", "int4", True), ("ct-nvfp4-moe", "int4", False), ("awq", "int4", False),
        ("gptq-int8-channel", "int8", False), ("auto-round-mixed", "int4", False),
    ],
)  # fmt: skip
def test_the_config_tells_the_width_and_whether_activations_were_rounded(name, nearest, rounds):
    quantization = read_quantization({"quantization_config": settings(name)})
    assert (quantization.nearest, quantization.rounds_activations) == (nearest, rounds)


@pytest.mark.parametrize(
    ("name", "changes", "parts"),
    [
        ("gptq-int4", {"checkpoint_format": DROP, "format": DROP, "sym": DROP}, {"g_idx": DROP}),
        ("gptq-int4", {"desc_act": True, "static_groups": True}, {"g_idx": DROP}),
        ("gptq-int4", {}, {"bias": lambda old: torch.zeros(128)}),
        ("gptq-v2-mixed", {"checkpoint_format": DROP}, {}),
        ("awq", {"version": "GEMM", "backend": "marlin"}, {}),
        ("ct-int4", {"config_groups.group_0.format": DROP, "sparsity_config": {"format": "dense"}}, {}),
        ("ct-int4", {}, {"weight_g_idx": lambda old: torch.full((256,), -1)}),
        ("ct-int4", {}, {"weight_zero_point": lambda old: torch.zeros(128, 2, dtype=torch.int8)}),
        ("ct-fp8-channel", {}, {"weight_scale": lambda old: old["weight_scale"].flatten()}),
        ("ct-fp8-tensor", {}, {"weight_scale": lambda old: old["weight_scale"].reshape(())}),
        (
            "fp8-block",
            {"fmt": DROP},
            {"weight_scale_inv": DROP, "weight_scale": lambda o: o["weight_scale_inv"]},
        ),
    ],
)
def test_what_other_releases_write_gives_the_same_weights(altered, tmp_path, name, changes, parts):
    tensors = altered(name, changes, **parts)
    assert tensors.read(DOWN, SHAPE, "cpu").dequantize().equal(reference_weights(name)[DOWN])
    assert tensors.names(DOWN) == sorted(load_file(tmp_path / "model.safetensors"))


def test_a_bias_that_is_not_zero_is_left_for_the_model_to_use_or_refuse(altered):
    assert f"{DOWN}.bias" not in altered("gptq-int4", bias=lambda old: torch.ones(128)).names(DOWN)


@pytest.mark.parametrize(("version", "less"), [("gptq", 0x11111111), ("gptq_v2", 0)])
def test_zero_points_of_every_value_survive(altered, version, less):
    """GPTQModel makes version 1 by subtracting from whole words, so a 0 borrows from its neighbor."""
    zeros = torch.randint(16, (8, 128), generator=torch.Generator().manual_seed(0))
    changes = {"checkpoint_format": version}
    tensors = altered("gptq-int4-actorder", changes, qzeros=lambda old: pack_nibbles(zeros) - less)
    assert tensors.read(DOWN, SHAPE, "cpu").zeros.tolist() == zeros.T.tolist()


def test_the_last_blocks_may_be_short(altered, tmp_path):
    scales = torch.arange(1.0, 10).view(3, 3)
    tensors = altered("fp8-block", {"weight_block_size": [48, 96]}, weight_scale_inv=lambda old: scales)
    weight = load_file(tmp_path / "model.safetensors")[f"{DOWN}.weight"].float()
    expected = weight * scales[torch.arange(128) // 48][:, torch.arange(256) // 96]
    assert tensors.read(DOWN, SHAPE, "cpu").dequantize().equal(expected)


def test_the_last_group_and_the_last_word_may_be_short(altered):
    tensors = altered(
        "ct-int4",
        weight_packed=lambda old: old["weight_packed"][:, :25],
        weight_shape=lambda old: torch.tensor([128, 196]),
    )
    assert (
        tensors.read(DOWN, (128, 196), "cpu").dequantize().equal(reference_weights("ct-int4")[DOWN][:, :196])
    )


def test_4_bit_values_may_be_stored_in_bytes(altered):
    changes = {"config_groups.group_0.format": "int-quantized"}
    parts = {"weight": lambda old: (nibbles(old["weight_packed"]) - 8).char(), "weight_packed": DROP}
    codes = altered("ct-int4", changes, **parts).read(DOWN, SHAPE, "cpu")
    assert codes.scheme.kind == "int4"
    assert codes.dequantize().equal(reference_weights("ct-int4")[DOWN])


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("gptq-int4-actorder", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        (
            "awq",
            "quant_config.json",
            {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"},
        ),
    ],
)
def test_an_older_tools_own_file_stands_in_for_the_config(tmp_path, name, file, content):
    (tmp_path / file).write_text(json.dumps(content))
    config = {"quantization_config": settings(name)}
    assert read_quantization(with_legacy_settings({}, tmp_path)) == read_quantization(config)
    assert with_legacy_settings(config, tmp_path) == config


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("quantize_config.json", {"bits": 3}, "bits to 3"),
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "MXFP8"}},
            "quantization.quant_algo to 'MXFP8'",
        ),
    ],
)
def test_an_older_tools_file_is_refused_by_its_own_name(tmp_path, file, content, cause):
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(ConfigError, match=f"{file} sets {cause}"):
        with_legacy_settings({}, tmp_path)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *(("awq", "quant_method", method) for method in ("bitsandbytes", "mxfp4", "torchao", DROP)),
        ("ct-fp8-channel", "kv_cache_scheme", {"num_bits": 8, "type": "float"}),
        ("ct-int4", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
        ("ct-int4", "sparsity_config", {"format": "sparse-24-bitmask"}),
        ("ct-int4", "moe_sparsity_config", {"method": "prune"}),
        ("ct-int4", "config_groups", ["group_0"]),
        *(
            ("ct-int4", "config_groups.group_0.format", f)
            for f in ("marlin-24", "mxfp4-pack-quantized", "dense")
        ),
        ("ct-int4", f"{WEIGHTS}.num_bits", 3),
        ("ct-int4", f"{WEIGHTS}.dynamic", True),
        ("ct-int4", f"{WEIGHTS}.group_size", "wide"),
        ("ct-int4", f"{WEIGHTS}.strategy", "token"),
        ("ct-fp8-channel", f"{WEIGHTS}.symmetric", False),
        ("ct-fp8-block", f"{WEIGHTS}.block_structure", [0, 128]),
        ("ct-nvfp4", f"{WEIGHTS}.group_size", 32),
        ("fp8-block", "fmt", "e5m2"),
        ("fp8-block", "expert_dtype", "fp4"),
        ("fp8-block", "weight_scale_semantics", "inverse"),
        ("fp8-block", "kv_cache_scheme", "static"),
        *(("gptq-int4", "bits", bits) for bits in (2, 3, True, DROP)),
        *(("gptq-int4", "checkpoint_format", layout) for layout in ("marlin", "bitblas", "gptq_p")),
        ("gptq-int4", "is_marlin_format", True),
        ("gptq-int4", "pack_dtype", "int16"),
        ("gptq-int4", "dynamic", {"+:.*mlp.*": {"bits": 2}}),
        ("gptq-int4", "adapter", {"name": "lora", "rank": 8}),
        ("gptq-int4", "rotation", "hadamard"),
        ("gptq-int4", "activation", {"mode": "w4a_nvfp4"}),
        ("awq", "bits", 8),
        *(("awq", "version", version) for version in ("gemv", "gemv_fast", "marlin")),
        ("awq", "backend", "llm-awq"),
        *(("auto-round-mixed", "packing_format", packing) for packing in ("auto_round:llm_compressor", DROP)),
        ("auto-round-mixed", "data_type", "mx_fp"),
        ("auto-round-mixed", "rotation_configs", [{"algorithm": "hadamard"}]),
        ("auto-round-mixed", "static_kv_dtype", "fp8"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(name, key, value):
    with pytest.raises(ConfigError, match=re.escape(f"quantization_config.{key}")):
        read_quantization({"quantization_config": settings(name, {key: value})})


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("ct-fp8-channel", "weight_scale", DROP, "is missing"),
        ("ct-fp8-channel", "weight_scale", lambda old: old["weight_scale"].T, "has shape"),
        ("ct-fp8-channel", "weight_scale", lambda old: old["weight_scale"] / 0, "NaN or infinite"),
        ("ct-fp8-channel", "weight_scale_inv", lambda old: old["weight_scale"], "stands beside"),
        ("ct-fp8-channel", "weight_zero_point", lambda old: torch.ones(128, 1), "is not zero"),
        ("ct-fp8-channel", "weight", lambda old: old["weight"].to(torch.float8_e5m2), "F8_E5M2"),
        ("ct-fp8-channel", "weight", lambda old: old["weight"].float(), "has dtype F32"),
        ("ct-fp8-channel", "weight", lambda old: old["weight"].view(torch.int8), "does not mention"),
        ("fp8-block", "weight_scale_inv", lambda old: torch.ones(1, 4), "has shape"),
        ("fp8-block", "weight_scale_inv", lambda old: old["weight_scale_inv"].byte(), "has dtype U8"),
        ("ct-int4", "weight_shape", lambda old: torch.tensor([128, 250]), "is not"),
        ("ct-int4", "weight_packed", lambda old: old["weight_packed"][:64], "has shape"),
        ("ct-int4", "weight_scale", lambda old: torch.ones(128, 3), "3 groups"),
        ("ct-int4", "weight_global_scale", lambda old: torch.ones(1), "not supported"),
        ("ct-int4", "bitmask", lambda old: torch.ones(128, 32), "not supported"),
        ("ct-int8-asym", "weight_zero_point", DROP, "is missing"),
        ("ct-nvfp4", "weight_global_scale", lambda old: torch.zeros(1), "is zero"),
        ("ct-nvfp4", "weight_global_scale", DROP, "is missing"),
        ("gptq-int4", "qzeros", lambda old: old["qzeros"] + 0x11111111, "symmetric"),
        ("gptq-int4", "weight", lambda old: torch.ones(SHAPE), "not supported"),
        ("gptq-int4-actorder", "g_idx", DROP, "desc_act"),
        ("gptq-int4-actorder", "g_idx", lambda old: old["g_idx"] + 1, "groups of 32"),
        ("awq", "g_idx", lambda old: torch.arange(256) // 128, "not supported"),
        ("awq", "qweight", lambda old: old["qweight"].view(32, 128), "has shape"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(altered, name, part, change, cause):
    with pytest.raises(ConfigError, match=f"{DOWN}.{part} .*{cause}"):
        altered(name, **{part: change}).read(DOWN, SHAPE, "cpu")


def test_scaled_activations_are_refused(altered):
    with pytest.raises(ConfigError, match=r"act\.scales scales an activation"):
        altered("awq", **{"act.scales": lambda old: torch.ones(256)})
