"""ModelOpt's settings, in each place that it has written them. tests/lora runs its tensors."""

import json

import pytest
import torch
from engines import Engine
from models.quantized_tiny import write_quantized
from models.tiny import write_tiny
from safetensors.torch import load_file, save_file

from sangam.core.errors import ConfigError
from sangam.models.quantization.config import read_quantization

PRODUCER = {"producer": {"name": "modelopt", "version": "0.49.0"}}
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
IDS = list(range(40, 60))


def read(settings):
    return read_quantization({"quantization_config": settings})


def test_its_own_file_is_enough_and_the_kv_cache_stays_unrounded(tmp_path, caplog):
    folder = write_quantized(plain := write_tiny(tmp_path, "qwen3"), tmp_path / "nvfp4", "modelopt-nvfp4")
    (folder / "config.json").write_text((plain / "config.json").read_text())
    settings = PRODUCER | {"quantization": NVFP4 | {"kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    scales = {f"model.layers.0.self_attn.{part}_proj.{part}_scale": torch.tensor(0.5) for part in "kv"}
    tensors = {name: one.clone() for name, one in load_file(folder / "model-0.safetensors").items()}
    save_file(tensors | scales, folder / "model-0.safetensors")
    torch.testing.assert_close(Engine(folder).logits(IDS), Engine(plain).logits(IDS), atol=1e-3, rtol=0)
    [warning] = caplog.messages
    assert "KV is held in --dtype" in warning


@pytest.mark.parametrize(
    "settings",
    [
        PRODUCER | NVFP4 | {"kv_cache_quant_algo": "none"},
        PRODUCER | {"quant_method": "modelopt_fp4", "quantization": NVFP4},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"one": NVFP4, "other": NVFP4}},
    ],
)
def test_each_spelling_means_the_same(settings):
    assert read(settings) == read({"quant_method": "modelopt", "quant_algo": "NVFP4"})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(({"quant_algo": name}, name) for name in ("NVFP4_AWQ", "W4A16_AWQ", "MXFP8", "FP8_PB_WO")),
        ({"quant_algo": None}, "lacks .*quant_algo"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"one": {"quant_algo": "W8A16"}}}, "W8A16"),
        ({"group_size": 32}, "group_size"),
        ({"pre_quant_scale": True}, "pre_quant_scale"),
        ({"rotation": "hadamard"}, "rotation"),
    ],
)
def test_the_rest_is_refused_by_name(changes, cause):
    for settings in (NVFP4 | changes, {"quantization": NVFP4 | changes}):
        with pytest.raises(ConfigError, match=cause):
            read(settings)
