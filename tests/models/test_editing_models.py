"""How a LLaDA2 checkpoint shows that it edits: 2.1 by its name, and 2.2 by its keys."""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sangam.cluster.served_model import make_welcome, open_served_checkpoint
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.models.config import spec_from_config
from sangam.models.weights import Weights
from sangam.text.vocabulary import load_vocabulary

DATA = Path(__file__).parents[1] / "data"
NAMED = DATA / "golden" / "LLaDA2.1-tiny"
CONFIG = json.loads((NAMED / "config.json").read_text())
EDIT_TOKENS = {"delete_token_id": 254, "split_token_id": 255}


def opened(folder, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"mask_token_id": 259} | config))
    return open_checkpoint(Settings(model=str(folder), load_format="dummy")).spec


@pytest.mark.parametrize(
    ("paths", "method", "logged"),
    [
        (
            "LLaDA2.1-mini llada2_1_flash LLADA2-1-mini my-llada-2.1 LLaDA2.1mini LLaDA2.1-100B-fp8 "
            "hub/models--inclusionAI--LLaDA2.1-mini/snapshots/21fd25 LLaDA2.0-runs/LLaDA2.1/checkpoint-5",
            "edit",
            "quality mode: threshold 0.7 and editing_threshold 0.5",
        ),
        (
            "LLaDA2.0-mini LLaDA2.0-1B LLaDA2-1B LLaDA2-1.5B LLaDA2-16B llada2_1epoch LLaDA-2.1B run-2.1 "
            "LLaDA2.1-runs/LLaDA2.0-mini LLaDA2.1-against-LLaDA2.0 python3.12.1/llada2",
            "unmask",
            "--editing-threshold turns it on",
        ),
    ],
    ids=["edits", "does-not"],
)
def test_the_name_decides(tmp_path, caplog, paths, method, logged):
    caplog.set_level(logging.INFO)
    for number, path in enumerate(paths.split()):
        (link := tmp_path / f"link{number}").symlink_to(tmp_path / path)
        for folder in (tmp_path / path, link):
            caplog.clear()
            assert opened(folder).method == method, path
            assert logged in caplog.text


def test_a_trainers_folder_and_an_adapter_go_by_their_base(tmp_path):
    assert opened(tmp_path / "step-5", _name_or_path="inclusionAI/LLaDA2.1-mini").method == "edit"
    base = shutil.copytree(DATA / "golden" / "llada2", tmp_path / "LLaDA2.1-mini")
    adapter = shutil.copytree(DATA / "lora" / "llada2", tmp_path / "tuned")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    assert open_checkpoint(Settings(model=str(adapter))).spec.method == "edit"


def test_a_worker_with_a_copy_under_another_name_edits_too(tmp_path):
    checkpoint = open_checkpoint(settings := Settings(model=str(NAMED)))
    welcome = make_welcome(settings, checkpoint, load_vocabulary(checkpoint))
    spec = open_served_checkpoint(welcome, str(shutil.copytree(NAMED, tmp_path / "copy")), check=True).spec
    assert spec.method == "edit"
    fingerprints = set()
    for one in (spec, replace(spec, method="unmask")):
        (weights := Weights(one, torch.float32, torch.device("cpu"))).randomize()
        fingerprints.add(weights.fingerprint())
    assert len(fingerprints) == 1


def test_edit_tokens_decide_whatever_the_name(tmp_path):
    spec = opened(tmp_path / "LLaDA2.0-mini", **EDIT_TOKENS)
    assert (spec.method, spec.edit_tokens) == ("edit", (254, 255))


@pytest.mark.parametrize("split", [None, 254, 258, 259, 260, -1, "255"])
def test_unusable_edit_tokens_are_refused(split):
    with pytest.raises(ConfigError, match="split_token_id"):
        spec_from_config(
            CONFIG | EDIT_TOKENS | {"split_token_id": split, "mask_token_id": 259, "eos_token_id": 258}
        )
