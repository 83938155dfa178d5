"""What logits do not show of each family: how it decodes, its special tokens, its chat, and its size."""

import json
import shutil
import subprocess

import pytest
import torch
from models.sparse_checkpoints import CONFIGS
from models.tiny import TINY, write_tiny
from safetensors.torch import load_file, save_file
from servers import SANGAM, environment

from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.models.families import FAMILIES
from sangam.models.weights import Weights
from sangam.text.chat import ChatOptions, Message
from sangam.text.vocabulary import load_vocabulary

HI = [Message("user", "Hi")]
CHATML = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
END, IM_END = "<|endoftext|>", "<|im_end|>"
# Causal block, sub-block, shift, mask, stop tokens.
CONVENTIONS = {
    "llada": (None, None, False, "<|mdm_mask|>", {END, "<|eot_id|>"}),
    "llada-base": (None, None, False, "<|mdm_mask|>", {END}),
    "illada": (None, None, False, "<[MASK]>", {END, IM_END}),
    "dream": (None, None, True, "<|mask|>", {END, IM_END}),
    "diffucoder": (None, None, True, "<|mask|>", {END, IM_END, "<|dlm_pad|>"}),
    "qwen3-mdlm": (None, None, False, "<|mask|>", {END, IM_END}),
    "qwen2-mdlm": (None, None, False, "<|mask|>", {END, IM_END}),
    "qwen3-bd3lm": (32, None, False, "<|mask|>", {END, IM_END}),
    "qwen2-bd3lm": (32, None, False, "<|mask|>", {END, IM_END}),
    "sdar": (4, None, False, "<|MASK|>", {END, IM_END}),
    "sdar-moe": (4, None, False, "<|MASK|>", {END, IM_END}),
    "fast-dllm": (32, 8, True, "|<MASK>|", {END, IM_END}),
    "llada-moe": (None, None, False, "<|mask|>", {END, "<|role_end|>"}),
    "llada2": (32, None, False, "<|mask|>", {END, "<|role_end|>"}),
    "llama": (1, None, True, "", {END, IM_END}),
    "qwen2": (1, None, True, "", {END, IM_END}),
    "qwen3": (1, None, True, "", {END, IM_END}),
}


def opened(folder, **settings):
    return open_checkpoint(Settings(model=str(folder), **settings))


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def chat(folder, **variables):
    tokenizer = load_vocabulary(opened(folder)).tokenizer
    return tokenizer.decode(tokenizer.encode_chat(HI, ChatOptions(variables=variables)))


@pytest.mark.parametrize("name", TINY)
def test_conventions(tmp_path, name):
    checkpoint = opened(folder := write_tiny(tmp_path, name))
    spec, vocabulary = checkpoint.spec, load_vocabulary(checkpoint)
    stops = {vocabulary.tokenizer.decode([token]) for token in vocabulary.stop_ids}
    assert (spec.causal_block, spec.sub_block, spec.shifted, vocabulary.mask_text, stops) == CONVENTIONS[name]
    assert spec.parameters == sum(map(torch.numel, load_file(folder / "model.safetensors").values()))


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [
        ("sdar-8b-chat", 8.19, 6.95),
        ("qwen3-0.6b-mdlm", 0.60, 0.44),
        ("llada-moe-7b-a1b", 7.36, 1.08),
        ("llada2-mini", 16.26, 0.79),
        ("nemotron-8b", 8.49, 7.42),
    ],
)
def test_the_real_shapes_have_their_published_sizes(name, billions, active):
    spec = opened(CONFIGS / name, load_format="dummy").spec
    assert round(spec.parameters / 1e9, 2) == billions
    assert round(spec.active_projection_parameters / 1e9, 2) == active


@pytest.mark.parametrize(
    ("name", "path", "config", "attention", "block"),
    [
        ("qwen3-mdlm", "Qwen3-BD3LM-v0.1", {}, "auto", 32),
        ("qwen3-mdlm", "hub/models--dllm-hub--Qwen3-bd3lm/snapshots/12fd25", {}, "auto", 32),
        ("qwen3-mdlm", "bd3lm-trials/mdlm/mdlm-against-bd3lm", {}, "auto", None),
        ("qwen3-mdlm", "mdlm", {}, "block-causal", 32),
        ("qwen3-mdlm", "bd3lm", {}, "full", None),
        ("sdar", "SDAR-8B-Chat-b32", {}, "auto", 32),
        ("sdar", "SDAR-8B-Chat-b32", {"block_size": 16}, "block-causal", 16),
        ("sdar", "run-b32", {}, "auto", 4),
        ("fast-dllm", "model", {"bd_size": 16}, "auto", 16),
    ],
)
def test_the_name_tells_what_the_config_does_not(tmp_path, caplog, name, path, config, attention, block):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    folder = write_tiny(tmp_path / "new", name, **config).rename(tmp_path / path)
    (tmp_path / "link").symlink_to(folder)
    for model in (folder, tmp_path / "link"):
        assert opened(model, attention=attention).spec.causal_block == block
    assert not caplog.text


@pytest.mark.parametrize(
    ("links", "path"),
    [
        ({"mdlm-runs/latest": "../store/qwen-bd3lm"}, "store/qwen-bd3lm"),
        ({"latest": "qwen-bd3lm", "qwen-bd3lm": "store/weights"}, "store/weights"),
        ({"mdlm/on/latest": "../../bd3lm/checkpoint-5"}, "bd3lm/checkpoint-5"),
    ],
)
def test_the_nearest_name_counts_along_every_link(tmp_path, links, path):
    (tmp_path / path).parent.mkdir()
    write_tiny(tmp_path / "new", "qwen3-bd3lm").rename(tmp_path / path)
    for link, target in links.items():
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(target)
    assert opened(tmp_path / next(iter(links))).spec.causal_block == 32


def test_a_trainers_folder_goes_by_the_name_of_the_model_that_it_started_from(tmp_path):
    folder = write_tiny(tmp_path, "qwen3-bd3lm", _name_or_path="dllm-hub/Qwen3-bd3lm-v0.1")
    assert opened(folder.rename(tmp_path / "checkpoint-5")).spec.causal_block == 32


def test_a_name_that_tells_nothing_gets_a_warning(tmp_path, caplog):
    assert opened(write_tiny(tmp_path, "qwen3-bd3lm").rename(tmp_path / "mine")).spec.causal_block is None
    assert "--attention" in caplog.text


@pytest.mark.parametrize(("name", "attention"), [("llada", "block-causal"), ("sdar", "full")])
def test_an_attention_that_the_family_was_not_trained_with_is_refused(tmp_path, name, attention):
    with pytest.raises(ConfigError, match=f"--attention {attention} does not suit"):
        opened(write_tiny(tmp_path, name), attention=attention)


def test_the_mask_is_found_in_whichever_file_names_it(tmp_path):
    folder = write_tiny(tmp_path, "fast-dllm")
    edit(folder / "added_tokens.json", **{"|<MASK>|": 490})
    assert opened(folder).spec.mask_id == 483
    (folder / "tokenizer_config.json").unlink()
    assert opened(folder).spec.mask_id == 483
    edit(folder / "tokenizer.json", added_tokens=[])
    assert opened(folder).spec.mask_id == 490
    edit(folder / "special_tokens_map.json", mask_token={"content": "[hole]"})
    with pytest.raises(ConfigError, match=r"lacks mask_token_id.*lacks '\[hole\]'"):
        opened(folder)
    edit(folder / "config.json", mask_token_id=7)
    assert opened(folder).spec.mask_id == 7


@pytest.mark.parametrize(
    ("added", "mask_id", "warned"),
    [
        ({"<MASK>": 151669, "[MASK]": 151670}, 151669, False),
        ({"<tool>": 151669, "[MASK]": 151670}, 151670, False),
        ({"<hole>": 151669, "[gMASK]": 151670}, 151669, True),
        ({"<tool>": 151669, "[MASK]": 151670, "<mask>": 151671}, None, False),
        ({"<hole>": 151670}, None, False),
    ],
)
def test_a_mask_under_another_name(tmp_path, caplog, added, mask_id, warned):
    shutil.copyfile(CONFIGS / "qwen3-0.6b-mdlm" / "config.json", tmp_path / "config.json")
    edit(
        tmp_path / "tokenizer.json", added_tokens=[{"content": text, "id": id} for text, id in added.items()]
    )
    if mask_id is None:
        with pytest.raises(ConfigError, match="lacks mask_token_id"):
            opened(tmp_path, attention="full")
    else:
        assert opened(tmp_path, attention="full").spec.mask_id == mask_id
    assert ("'<hole>'" in caplog.text) == warned


def test_a_message_cannot_spell_a_mask_that_is_not_flagged_special(tmp_path):
    vocabulary = load_vocabulary(opened(write_tiny(tmp_path, "sdar")))
    ids = vocabulary.tokenizer.encode_chat([Message("user", "a <|MASK|> b")])
    assert vocabulary.mask_id not in ids and "a <|MASK|> b" in vocabulary.tokenizer.decode(ids)


def test_a_causal_model_does_not_stop_at_its_pad_token(tmp_path):
    edit((folder := write_tiny(tmp_path, "llama")) / "tokenizer_config.json", pad_token="!")
    assert load_vocabulary(opened(folder)).stop_ids == (480, 482)


def test_only_the_dllm_models_turn_thinking_off_and_a_request_may_turn_it_on(tmp_path):
    folder = write_tiny(tmp_path, "qwen3-mdlm")
    assert chat(folder) == CHATML + "<think>\n\n</think>\n\n"
    assert chat(folder, enable_thinking=True) == chat(write_tiny(tmp_path, "sdar")) == CHATML


def test_diffucoder_without_a_template_chats_as_dream_does(tmp_path):
    system = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    assert chat(write_tiny(tmp_path, "diffucoder")) == system + CHATML


@pytest.mark.parametrize(
    "tensor",
    [
        "mlp.experts.15.up_proj.weight",
        "mlp.shared_experts.down_proj.weight",
        "mlp.gate.expert_bias",
        "attention.key_layernorm.weight",
    ],
)
def test_a_missing_or_misshapen_tensor_of_a_mixture_is_named(tmp_path, tensor):
    folder, name = write_tiny(tmp_path, "llada2"), f"model.layers.2.{tensor}"
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    weights, whole = Weights(opened(folder).spec, torch.float32, torch.device("meta")), tensors.pop(name)
    for damaged, cause in (({}, f"lacks 1 .* {name}"), ({name: whole[1:]}, f"{name} has the shape")):
        save_file(tensors | damaged, folder / "model.safetensors")
        with pytest.raises(ConfigError, match=cause):
            weights.check(folder)


def test_the_command_lists_every_architecture_and_how_far_it_is_checked():
    text, data = (
        subprocess.check_output([*SANGAM, "models", *flags], env=environment(), text=True)
        for flags in ([], ["--json"])
    )
    families = {family["name"]: family for family in json.loads(data)["families"]}
    assert [name for family in families.values() for name in family["architectures"]] == list(FAMILIES)
    assert families["dllm Qwen3"]["attention"] == "full (mdlm) or block-causal, blocks of 32 (bd3lm)"
    assert all(
        word in text for word in (*FAMILIES, "DiffuCoder", "real weights not run", "iLLaDA", "one GPU")
    )
