"""A key of config.json is read, known to be harmless, refused by name, or named in a warning."""

import copy
import json
from pathlib import Path

import pytest
from models.sparse_checkpoints import CONFIGS
from models.tiny import SIZES, TINY

from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.models.config import spec_from_config
from sangam.models.families import FAMILIES
from sangam.models.locations import DEMO_FOLDER
from sangam.models.other_keys import unknown_keys

DATA = Path(__file__).parents[1] / "data"
SHARED = Path(__file__).resolve().parents[3] / "shared"
OURS = [
    json.loads(path.read_text()) for path in (*sorted(DATA.rglob("config.json")), DEMO_FOLDER / "config.json")
]
BY_ARCHITECTURE = {
    config["architectures"][0]: config for config in OURS if "quantization_config" not in config
}
BY_ARCHITECTURE |= {
    TINY[name].architecture: SIZES
    | {"architectures": [TINY[name].architecture], "eos_token_id": 2, "head_dim": 32}
    for name in ("llama", "qwen2", "qwen3")
}
LLAMA, LLADA2 = BY_ARCHITECTURE["LlamaForCausalLM"], BY_ARCHITECTURE["LLaDA2MoeModelLM"]
CHANGES = {
    "final_logit_softcapping": 30.0,
    "attn_softcap": 50.0,
    "clip_qkv": 8.0,
    "use_sliding_window": True,
    "layer_types": ["full_attention", "sliding_attention"],
    "attention_chunk_size": 64,
    "no_rope_layers": [1, 0],
    "alibi": True,
    "rotary_dim": 6,
    "logit_scale": 0.5,
    "scale_logits": True,
    "embedding_multiplier": 12,
    "attention_multiplier": 0.01,
    "query_pre_attn_scalar": 7,
    "hidden_activation": "gelu",
    "scoring_func": "tanh",
    "n_shared_experts": 2,
}


def assert_known(config):
    spec = spec_from_config(config, lambda _: 1)
    assert unknown_keys(config, spec) == []
    return spec


def test_every_config_is_known_also_after_transformers_has_saved_it():
    transformers = pytest.importorskip("transformers")
    backbones = {
        tiny.architecture: tiny.backbone for tiny in TINY.values() if "LLaDA" not in tiny.architecture
    }
    for config in (*OURS, *BY_ARCHITECTURE.values()):
        backbone = backbones.get(config["architectures"][0])
        kind = transformers.CONFIG_MAPPING[backbone] if backbone else transformers.PreTrainedConfig
        saved = json.loads(kind(**copy.deepcopy(config)).to_json_string(use_diff=False))
        assert assert_known(saved) == assert_known(config)


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")
def test_the_published_configs_are_known():
    configs = [json.loads(path.read_text()) for path in SHARED.glob("*/*/config*.json")]
    served = [one for one in configs if one["architectures"][0] in FAMILIES]
    assert len([assert_known(config) for config in served]) > 20


@pytest.mark.parametrize("architecture", BY_ARCHITECTURE)
def test_a_key_that_changes_any_family_is_refused_in_all_unless_it_is_off(architecture):
    config, changes = BY_ARCHITECTURE[architecture], CHANGES.copy()
    if text := config.get("text_config"):  # DiffusionGemma has these two
        del changes["final_logit_softcapping"], changes["layer_types"]
    for key, value in changes.items():
        with pytest.raises(ConfigError, match=f"not supported: {key} to"):
            spec_from_config(config | ({"text_config": text | {key: value}} if text else {key: value}))
    spec = assert_known(config)
    scale = 1.0 if spec.gemma else spec.head_size**-0.5
    off = dict.fromkeys(CHANGES) | {"logit_scale": 1.0, "attention_multiplier": scale}
    assert assert_known(config | off) == spec


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("LlamaForCausalLM", "sliding_window", 2047),
        ("LLaDAModelLM", "sliding_window", 64),
        ("LLaDAModelLM", "multi_query_attention", True),
        ("Qwen3ForCausalLM", "is_causal", False),
        ("SDARMoeForCausalLM", "expert_capacity", 48),
        ("SDARMoeForCausalLM", "routed_scaling_factor", 2.5),
        ("SDARMoeForCausalLM", "score_function", "sigmoid"),
        ("SDARMoeForCausalLM", "mlp_only_layers", [0]),
        ("LLaDAMoEModel", "n_group", 4),
        ("LLaDAMoEModel", "norm_topk_prob", True),
        ("LLaDA2MoeModelLM", "norm_topk_prob", False),
        ("SDARForCausalLM", "delete_token_id", 254),
        ("NemotronLabsDiffusionModel", "dlm_paradigm", "block_diff"),
        ("NemotronLabsDiffusionModel", "sliding_window", 64),
    ],
)
def test_a_key_that_is_ordinary_in_another_family_is_refused(architecture, key, value):
    with pytest.raises(ConfigError, match=key):
        spec_from_config(BY_ARCHITECTURE[architecture] | {key: value})


@pytest.mark.parametrize(
    "window", [{"sliding_window": 2048}, {"sliding_window": 8, "use_sliding_window": False}]
)
def test_a_window_that_hides_nothing_is_harmless(window):
    assert assert_known(LLAMA | window) == assert_known(LLAMA)


@pytest.mark.parametrize("name", [name for name, tiny in TINY.items() if tiny.backbone == "qwen2"])
@pytest.mark.parametrize("bias", [True, False])
def test_qwen2s_kin_have_their_bias_whatever_the_config_says(name, bias):
    assert assert_known(BY_ARCHITECTURE[TINY[name].architecture] | {"attention_bias": bias}).qkv_bias


def test_keys_that_few_configs_change_are_read():
    assert assert_known(LLADA2 | {"block_size": 16}).causal_block == 16
    assert not assert_known(BY_ARCHITECTURE["LLaDAModelLM"] | {"rope_full_precision": False}).rope_in_float32
    assert assert_known(LLAMA | {"rope_theta": None}).rope_theta == 10000
    assert assert_known(LLAMA | {"architectures": ["FSDPLlamaForCausalLM"]}) == assert_known(LLAMA)


def test_unknown_keys_are_named_in_one_warning(tmp_path, caplog):
    config = json.loads((CONFIGS / "sdar-8b-chat" / "config.json").read_text())
    config |= {"loops": 4, "gate_kind": "x", "unused": None, "unsloth_version": "1", "z_loss_coef": 0.1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    open_checkpoint(Settings(model=str(tmp_path)))
    [warning] = caplog.messages
    assert "ignores: gate_kind, loops." in warning


def test_unknown_keys_of_quantization_are_named_by_their_path():
    config = json.loads((DATA / "quantized" / "ct-int4" / "config.json").read_text())
    settings = config["quantization_config"]
    settings |= {"smoothing": 0.5, "unused": None, "tool_version": "1"}
    settings["config_groups"]["group_0"]["weights"]["offset"] = False
    assert unknown_keys(config, spec_from_config(config, lambda _: 1)) == [
        "quantization_config.config_groups.group_0.weights.offset",
        "quantization_config.smoothing",
    ]
