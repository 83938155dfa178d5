"""The adapter in Nemotron's own folder, which only its draft passes use."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from adapters import WEIGHTS, write_adapter
from engines import Engine

from sangam.cluster.served_model import make_welcome, open_served_checkpoint
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.models.lora.stacks import AdapterWeights
from sangam.text.vocabulary import load_vocabulary

BASE = Path(__file__).parents[1] / "data" / "golden" / "nemotron"
DRAFT, IDS = "linear_spec_lora", list(range(3, 60))
SMALL = {"max_model_len": 128, "max_num_seqs": 2, "token_budget": 128, "kv_cache_tokens": 512}


@pytest.fixture
def model(tmp_path):
    folder = shutil.copytree(BASE, tmp_path / "model")
    write_adapter(folder / DRAFT, BASE, 128, targets=lambda module: module.endswith("o_proj"), spread=0.1)
    return folder


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_it_follows_the_served_adapters_and_leaves_the_base_alone(model, tmp_path, quantization):
    served = {"own": str(write_adapter(tmp_path / "own", BASE, 4, seed=1))}
    checkpoint = open_checkpoint(Settings(model=str(model), lora_modules=served))
    assert (checkpoint.draft_adapter, list(checkpoint.adapters)) == (2, ["own"])
    assert open_checkpoint(Settings(model=str(BASE), lora_modules=served)).draft_adapter == 0
    engine = Engine(model, lora_modules=served, quantization=quantization, **SMALL)
    plain, merged = (
        Engine(one, quantization=quantization, **SMALL).logits(IDS) for one in (BASE, model / DRAFT)
    )
    assert engine.logits(IDS).equal(plain)
    error, effect = ((one - merged).abs().mean() for one in (engine.logits(IDS, 2), plain))
    assert error < effect * (0.3 if quantization else 1e-3)


def test_a_worker_needs_the_servers_adapter_and_uses_no_other(model, tmp_path):
    def joined(served, own):
        checkpoint = open_checkpoint(settings := Settings(model=str(served)))
        welcome = make_welcome(settings, checkpoint, load_vocabulary(checkpoint))
        return open_served_checkpoint(welcome, str(own), check=True)

    copy = shutil.copytree(model, tmp_path / "copy")
    assert joined(model, copy).draft.folder == copy / DRAFT
    assert joined(BASE, model).draft_adapter == 0
    write_adapter(copy / DRAFT, BASE, 8)
    for other in (BASE, copy):
        with pytest.raises(ConfigError, match=f"lacks the adapter that the server has in {DRAFT}"):
            joined(model, other)


@pytest.mark.parametrize("targets", [["o_proj"], r".*\.o_proj"])
def test_with_dummy_weights_it_is_drawn_from_its_config_alike_on_any_number_of_ranks(model, targets):
    (model / DRAFT / WEIGHTS).unlink()
    config = {"peft_type": "LORA", "r": 128, "lora_alpha": 512, "target_modules": targets}
    (model / DRAFT / "adapter_config.json").write_text(json.dumps(config))
    checkpoint, factors = open_checkpoint(Settings(model=str(model), load_format="dummy")), []
    for rank, ranks in ((0, 1), (0, 2), (1, 2)):
        adapters = AdapterWeights([checkpoint.draft], checkpoint.spec, torch.float32, "cpu", rank, ranks)
        adapters.load()
        assert list(adapters.stacks) == [(layer, "output") for layer in range(3)]
        factors.append(adapters.stacks[2, "output"].a)
    assert factors[0].shape == (8, 1, 16, 128) and factors[0].all()
    assert factors[0].equal(torch.cat(factors[1:], -1))


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (WEIGHTS, b"version https://git-lfs", "truncated or damaged"),
        (WEIGHTS, None, f"has no {WEIGHTS}"),
        ("adapter_config.json", None, "has no adapter_config.json"),
        ("adapter_config.json", b'{"peft_type": "LORA", "r": 64}', "r = 64 imply"),
    ],
)
def test_a_damaged_one_stops_the_start_up(model, file, content, cause):
    (path := model / DRAFT / file).unlink()
    if content:
        path.write_bytes(content)
    with pytest.raises(ConfigError, match=f"{DRAFT}.*{cause}"):
        Engine(model, **SMALL)
