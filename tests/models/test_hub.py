"""Loading by hub id. The hub's library reads its address on import, so each load has its own process."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from models.mock_hub import MODEL, MockHub
from models.sparse_checkpoints import INDEX

TINY = Path(__file__).parents[1] / "data" / "oracle" / "tiny-dream"
NEEDED = {path.name: path.read_bytes() for path in TINY.iterdir()}
WEIGHTS = {name for name in NEEDED if name.endswith(".safetensors")}
UNWANTED = ["modeling_dream.py", "pytorch_model.bin", "training_args.pkl", "checkpoint-5/model.safetensors"]
SCRIPT = """
import json, sys
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
try:
    print(open_checkpoint(Settings(**json.loads(sys.argv[1]))).folder)
except ConfigError as error:
    print(error)
"""


@pytest.fixture
def hub():
    with MockHub(NEEDED | {name: name.encode() for name in UNWANTED}) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def load(hub, tmp_path):
    def load(model=MODEL, offline=False, **settings):
        """Returns the folder, or the error."""
        environment = {
            **{name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ},
            "HOME": str(tmp_path),
            "HF_ENDPOINT": hub.url,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": str(int(offline)),
        }
        command = [sys.executable, "-c", SCRIPT, json.dumps({"model": model, **settings})]
        [line] = subprocess.check_output(command, env=environment, text=True).splitlines()
        return line

    return load


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_model_is_fetched_once_without_its_code_or_pickles_and_then_works_offline(hub, load):
    folder = load()
    assert files_in(folder) == NEEDED
    assert load() == load(offline=True) == folder
    assert sorted(hub.downloads) == sorted(NEEDED)


def test_config_and_weights_come_from_one_commit_although_the_branch_moves(hub, load):
    hub.pushed_after_a_download = True
    assert files_in(load()) == NEEDED


def test_the_index_says_which_shards_to_fetch_but_cannot_ask_for_a_pickle(hub, load):
    hub.files |= {"weights[1].safetensors": b"1", "model-unused.safetensors": b"2"}
    hub.files[INDEX] = json.dumps(
        {"weight_map": {"a": "weights[1].safetensors", "b": "pytorch_model.bin"}}
    ).encode()
    load()
    assert set(hub.downloads) == NEEDED.keys() - WEIGHTS | {"weights[1].safetensors"}


def test_dummy_weights_need_no_shard(hub, load):
    assert files_in(load(load_format="dummy")).keys() == NEEDED.keys() - WEIGHTS


def test_an_unknown_architecture_is_refused_before_any_shard_is_fetched(hub, load):
    hub.files["config.json"] = b'{"architectures": ["GPT2LMHeadModel"]}'
    assert "'GPT2LMHeadModel'; Sangam serves" in load()
    assert not WEIGHTS.intersection(hub.downloads)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": "owner/absent"}, "the hub has no such model"),
        ({"model": "owner/gated"}, "it is gated"),
        ({"revision": "v9"}, "it has no --revision v9"),
        ({"offline": True}, "cannot be downloaded"),
    ],
)
def test_a_failed_download_gets_one_line(load, arguments, cause):
    assert cause in load(**arguments)
