"""Scaled RoPE's table against that of transformers, and the ways in which a config may state it."""

import copy

import pytest
import torch
from models.tiny import LLAMA3_ROPE, SIZES, YARN_ROPE

from sangam.core.errors import ConfigError
from sangam.models.config import spec_from_config
from sangam.models.transformer import rope_table

BASE = SIZES | {"architectures": ["LlamaForCausalLM"], "head_dim": 128, "max_position_embeddings": 131072}
ORIGINAL = "original_max_position_embeddings"
QWEN = {"type": "yarn", "factor": 4.0, ORIGINAL: 32768}


@pytest.mark.parametrize(
    ("scaling", "others"),
    [
        ({"type": "linear", "factor": 2.5}, {}),
        (LLAMA3_ROPE | {ORIGINAL: 8192}, {"rope_theta": 5e5}),
        (LLAMA3_ROPE | {"factor": 32.0, "low_freq_factor": 2.0}, {"head_dim": 64}),
        (QWEN, {}),
        (QWEN, {"partial_rotary_factor": 0.5}),
        (QWEN, {ORIGINAL: 4096}),
        (QWEN | {"factor": None}, {}),
        (QWEN | {"truncate": False, "beta_fast": 16, "beta_slow": 2}, {}),
        (QWEN | {"truncate": False, "beta_fast": 4, "beta_slow": 4}, {}),
        (QWEN | {"attention_factor": 1.5, "mscale": 2.0, "mscale_all_dim": 1.0}, {}),
        (QWEN | {"mscale": 0.707, "mscale_all_dim": 1.0}, {}),
        (QWEN | {"mscale": 0.707, "mscale_all_dim": 0}, {}),
        (YARN_ROPE, {"rope_theta": 10.0}),
        (QWEN | {"factor": 0.25}, {}),
        (QWEN | {"factor": 0.25, "mscale": 2.0, "mscale_all_dim": 1.0}, {}),
        ({"type": "yarn", "factor": 8.0}, {"rope_theta": 1e4}),
    ],
)
def test_the_table_equals_that_of_transformers_before_and_after_it_saves_the_config(scaling, others):
    transformers = pytest.importorskip("transformers")
    config = BASE | others | {"rope_scaling": scaling, "eos_token_id": 2}
    theirs = transformers.LlamaConfig(**copy.deepcopy(config))
    frequencies, magnitude = transformers.ROPE_INIT_FUNCTIONS[theirs.rope_parameters["rope_type"]](theirs)
    angles = torch.outer(torch.arange(4096.0), frequencies)
    spec, saved = spec_from_config(config), theirs.to_diff_dict()
    expected = magnitude * torch.cat((angles.cos(), angles.sin()), 1)
    torch.testing.assert_close(rope_table(spec, 4096), expected, atol=1e-3, rtol=0)
    assert "rope_scaling" not in saved and spec_from_config(saved) == spec


def test_scaling_that_is_added_to_a_config_of_transformers_5_keeps_its_theta():
    nested = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    scaled = BASE | {"rope_scaling": QWEN}
    assert spec_from_config(scaled | nested) == spec_from_config(scaled)


def test_yarn_extends_the_trained_length():
    config = BASE | {"rope_scaling": QWEN, "max_position_embeddings": 32768}
    assert spec_from_config(config).max_positions == 131072


@pytest.mark.parametrize("place", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("scaling", "cause"),
    [
        ({"type": "dynamic", "factor": 2}, "'dynamic'"),
        ({"rope_type": "longrope"}, "'longrope'"),
        ({"rope_type": ["yarn"]}, "rope_type"),
        ({"factor": 2}, "factor"),
        ({"full_attention": QWEN}, "full_attention"),
        ({"type": "default", "mrope_section": [16, 24, 24]}, "mrope_section"),
        ({"type": "linear"}, "factor"),
        (QWEN | {"llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta"),
        (QWEN | {"factor": float("nan")}, "factor"),
        (QWEN | {"factor": 0}, "factor"),
        (QWEN | {"rope_theta": 1}, "rope_theta"),
        (QWEN | {ORIGINAL: "32k"}, ORIGINAL),
        (LLAMA3_ROPE | {"high_freq_factor": 1}, "high_freq_factor"),
        ("yarn", "invalid rope_"),
    ],
)
def test_other_scaling_is_refused_by_name(place, scaling, cause):
    with pytest.raises(ConfigError, match=cause):
        spec_from_config(BASE | {place: scaling})
