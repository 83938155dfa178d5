import json

import pytest
from models.sparse_checkpoints import CONFIGS

from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint

LLADA, DREAM, SDAR, MOE, LLADA2 = (
    json.loads((CONFIGS / name / "config.json").read_text())
    for name in ("llada-8b-instruct", "dream-7b-instruct", "sdar-8b-chat", "llada-moe-7b-a1b", "llada2-mini")
)


@pytest.fixture
def open_with(tmp_path):
    def open_with(config, **settings):
        content = config if isinstance(config, bytes) else json.dumps(config).encode()
        (tmp_path / "config.json").write_bytes(content)
        return open_checkpoint(Settings(model=str(tmp_path), **settings))

    return open_with


@pytest.mark.parametrize(
    ("config", "facts"),
    [
        (LLADA, (32, 32, 128, 1e-5, 5e5, True, False, 126336, (126081,))),
        (DREAM, (28, 4, 128, 1e-6, 1e6, False, True, 151666, (151643,))),
        (SDAR, (32, 8, 128, 1e-6, 1e6, False, False, 151669, (151643,))),
        (MOE, (16, 16, 128, 1e-5, 5e4, False, False, 156895, (156892,))),
        (LLADA2, (16, 4, 128, 1e-6, 6e5, False, False, 156895, ())),
    ],
)
def test_what_the_tensor_shapes_do_not_show(open_with, config, facts):
    spec = open_with(config).spec
    names = "heads kv_heads head_size norm_eps rope_theta rope_in_float32 shifted mask_id eos_ids"
    assert tuple(getattr(spec, name) for name in names.split()) == facts


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLADA | {"architectures": ["GPT2Model"]}, "'GPT2Model'; Sangam serves LLaDAModelLM"),
        (LLADA | {"architectures": ["ModernBertForMaskedLM"]}, "is an encoder"),
        (SDAR | {"head_dim": 127}, "cannot share a width"),
        (SDAR | {"block_size": 0}, "invalid block_size"),
        (SDAR | {"mlp_bias": True}, "mlp_bias"),
        (SDAR | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        (MOE | {"num_experts": None}, "lacks num_experts"),
        (MOE | {"num_experts_per_tok": 65}, "cannot choose 65 of 64 experts"),
        (MOE | {"moe_layer_freq": [0, 1]}, "moe_layer_freq"),
        (MOE | {"shared_expert_intermediate_size": 512}, "shared_expert_intermediate_size"),
        (LLADA2 | {"n_group": 7}, "8 of 256 experts in 4 of 7 groups"),
        (LLADA2 | {"topk_group": 9}, "in 9 of 8 groups"),
        (LLADA2 | {"num_shared_experts": 2}, "2 shared experts"),
        (LLADA2 | {"partial_rotary_factor": 1e308}, "invalid partial_rotary_factor"),
        (LLADA2 | {"partial_rotary_factor": 0.01}, "invalid partial_rotary_factor"),
        (LLADA2 | {"score_function": "softmax"}, "score_function"),
        (LLADA | {"architectures": [["LLaDAModelLM"]]}, "architecture"),
        ({}, "architecture"),
        (LLADA | {"d_model": None}, "lacks d_model"),
        (LLADA | {"n_layers": "32"}, "invalid n_layers"),
        (LLADA | {"n_layers": True}, "invalid n_layers"),
        (LLADA | {"n_heads": 0}, "invalid n_heads"),
        (LLADA | {"n_heads": 33}, "33 heads"),
        (LLADA | {"rope_theta": float("nan")}, "invalid rope_theta"),
        (LLADA | {"rope_theta": 10**400}, "invalid rope_theta"),
        (LLADA | {"alibi": True}, "alibi"),
        (LLADA | {"mask_token_id": 126464}, "mask_token_id"),
        (LLADA | {"weight_tying": "true"}, "invalid weight_tying"),
        (LLADA | {"eos_token_id": "126081"}, "invalid eos_token_id"),
        (DREAM | {"eos_token_id": [151643, -1]}, "invalid eos_token_id"),
        (DREAM | {"num_key_value_heads": 5}, "5 KV heads"),
        (DREAM | {"rope_parameters": 5}, "invalid rope_parameters"),
        (DREAM | {"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config"),
        (b'{"architectures": ', "not valid JSON"),
        (b"\xff\x00\xfe", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "must hold a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_gets_one_line_that_names_the_cause(open_with, config, cause):
    with pytest.raises(ConfigError, match=rf"\A.*config\.json.*{cause}.*\Z"):
        open_with(config)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(open_with, encoding):
    text = json.dumps(DREAM, indent=2).replace("\n", "\r\n")
    assert open_with(text.encode(encoding)).spec == open_with(DREAM).spec


def test_a_config_that_nests_its_rope_parameters(open_with):
    config = {key: value for key, value in DREAM.items() if not key.startswith("rope_")}
    config["rope_parameters"] = {"rope_theta": 1000000.0, "rope_type": "default"}
    assert open_with(config).spec == open_with(DREAM).spec


@pytest.mark.parametrize(
    ("config", "asked", "length", "warned"),
    [
        (LLADA, None, 4096, False),
        (LLADA, 5000, 5000, True),
        (DREAM, None, 4096, True),
        (DREAM, 2048, 2048, False),
    ],
)
def test_a_length_beyond_the_trained_one_gets_a_warning(open_with, caplog, config, asked, length, warned):
    assert open_with(config, max_model_len=asked).max_model_len == length
    assert ("--max-model-len" in caplog.text) == warned


@pytest.mark.parametrize("model", ["/no/such/folder", "~no-such-user/model", "llada", "a\0b", "x" * 300])
def test_a_name_that_is_neither_a_folder_nor_a_hub_id(model):
    with pytest.raises(ConfigError, match="is not a folder, a hub id"):
        open_checkpoint(Settings(model=model))


def test_a_folder_without_a_config(tmp_path):
    with pytest.raises(ConfigError, match=r"has no config\.json"):
        open_checkpoint(Settings(model=str(tmp_path)))
