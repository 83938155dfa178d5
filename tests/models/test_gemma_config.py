"""DiffusionGemma's config.json and generation_config.json."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.models.config import spec_from_config
from sangam.models.other_keys import unknown_keys
from sangam.models.sharding import shard_of
from sangam.models.spec import NO_MASK, KVGroup
from sangam.models.weights import META, Weights

DATA = Path(__file__).parents[1] / "data"
RELEASE, TINY = DATA / "configs" / "diffusiongemma", DATA / "golden" / "diffusion-gemma"
CONFIG = json.loads((RELEASE / "config.json").read_text())
FULL = (5, 11, 17, 23, 29)
BY_LAYER = {f"{layer:02}": {"head_dim": 512, "num_key_value_heads": 2} for layer in FULL}
DEFAULTS = {"entropy_bound": 0.1, "max_denoising_steps": 48, "t_min": 0.4, "t_max": 0.8}
DEFAULTS |= {"stability_threshold": 1, "confidence_threshold": 0.005}


def with_text(**keys):
    return CONFIG | {"text_config": CONFIG["text_config"] | keys}


def with_full_rope(**keys):
    full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    sliding = {"rope_type": "default", "rope_theta": 1e4}
    return with_text(rope_parameters={"full_attention": full | keys, "sliding_attention": sliding})


def test_the_release():
    spec = spec_from_config(CONFIG)
    sliding = tuple(layer for layer in range(30) if layer not in FULL)
    assert spec.kv_groups == (KVGroup(FULL, 2, 512), KVGroup(sliding, 8, 256, 1024))
    assert (spec.method, spec.causal_block, spec.block_length) == ("denoise", 1, 256)
    assert (spec.logit_cap, spec.mask_id, spec.eos_ids, spec.shifted) == (30, NO_MASK, (1, 106), False)
    assert round(spec.parameters / 1e9, 2) == 25.25
    assert unknown_keys(CONFIG, spec) == []
    assert spec_from_config(with_text(per_layer_config=BY_LAYER, global_head_dim=64)) == spec
    assert unknown_keys(with_text(novelty=1) | {"other": 2}, spec) == ["novelty", "other"]


def test_the_spec_counts_what_the_weights_hold():
    config = json.loads((TINY / "config.json").read_text())
    spec = spec_from_config(config)
    assert unknown_keys(config, spec) == []
    assert Weights(spec, torch.float32, META).nbytes == 4 * spec.parameters


def test_both_kinds_of_layer_are_sharded():
    shard = shard_of(spec_from_config(CONFIG), 3, 4)
    assert [group.kv_heads for group in shard.kv_groups] == [1, 2]
    uneven = with_text(num_attention_heads=12, num_key_value_heads=3, num_global_key_value_heads=1)
    with pytest.raises(ConfigError, match=r"1 or 3 KV heads.*these sizes do: 1$"):
        shard_of(spec_from_config(uneven), 0, 2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIG | {"text_config": None}, "invalid text_config"),
        (CONFIG | {"canvas_length": 0}, "invalid canvas_length"),
        (CONFIG | {"tie_word_embeddings": False}, "tie_word_embeddings"),
        (with_text(use_bidirectional_attention="all"), "use_bidirectional_attention"),
        (with_text(hidden_activation="silu"), "hidden_activation"),
        (with_text(attention_bias=True), "attention_bias"),
        (with_text(attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (with_text(num_kv_shared_layers=2), "num_kv_shared_layers"),
        (with_text(num_experts=None), "lacks num_experts"),
        (with_text(sliding_window=0), "invalid sliding_window"),
        (with_text(final_logit_softcapping=-1), "invalid final_logit_softcapping"),
        (with_text(num_hidden_layers=4, layer_types=["sliding_attention"] * 30), "30 layer_types"),
        (with_text(layer_types=["chunked_attention"] * 30), "invalid layer_types"),
        (with_text(num_global_key_value_heads=3), "full_attention layers 16 heads and 3 KV heads"),
        (with_text(per_layer_config=BY_LAYER | {"0": {"head_dim": 128}}), "several shapes"),
        (with_text(per_layer_config=BY_LAYER | {"0": {"sliding_window": 9}}), "sliding_window in per_layer"),
        (with_text(per_layer_config={"30": {}}), "layer '30'"),
        (with_text(rope_parameters={"rope_theta": 1e4}), "rope_parameters.full_attention"),
        (with_full_rope(rope_type="yarn"), "'yarn'"),
        (with_full_rope(rope_type="default"), "partial_rotary_factor"),
        (with_full_rope(beta_fast=32), "beta_fast"),
    ],
)
def test_refused_configs(config, message):
    with pytest.raises(ConfigError, match=message):
        spec_from_config(config)


def loop_defaults(folder, given):
    shutil.copy(RELEASE / "config.json", folder)
    (folder / "generation_config.json").write_text(json.dumps(given))
    return open_checkpoint(Settings(model=str(folder))).loop_defaults


def test_loop_defaults(tmp_path):
    for folder in (RELEASE, TINY):
        assert open_checkpoint(Settings(model=str(folder))).loop_defaults == DEFAULTS
    given = {"t_max": 1, "t_min": None, "stability_threshold": 0, "sampler_config": {"entropy_bound": 0.5}}
    changed = {"t_max": 1, "stability_threshold": 0, "entropy_bound": 0.5}
    assert loop_defaults(tmp_path, given) == DEFAULTS | changed
    assert open_checkpoint(Settings(model="demo")).loop_defaults == {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sampler_config": {"_cls_name": "OtherSampler"}}, "OtherSampler"),
        ({"sampler_config": {"renoise": False}}, "renoise"),
        ({"sampler_config": []}, "invalid sampler_config"),
        ({"sampler_config": {"entropy_bound": float("nan")}}, "invalid entropy_bound"),
        ({"max_denoising_steps": 0}, "invalid max_denoising_steps"),
        ({"t_min": 0.9}, "more than t_max"),
    ],
)
def test_refused_loop_defaults(given, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        loop_defaults(tmp_path, given)


def test_adapters_are_refused(tmp_path):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(TINY)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    (tmp_path / "adapter_model.safetensors").touch()
    for settings in (
        Settings(model=str(tmp_path)),
        Settings(model=str(TINY), lora_modules=(f"a={tmp_path}",)),
    ):
        with pytest.raises(ConfigError, match="adapters of DiffusionGemma are not supported"):
            open_checkpoint(settings)
