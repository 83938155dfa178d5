"""Loading by hub id. The hub's library reads its address on import, so each load has its own process."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from adapters import write_adapter
from models.mock_hub import MODEL, MockHub
from models.sparse_checkpoints import INDEX
from models.tiny import write_tiny

TINY = Path(__file__).parents[1] / "data" / "oracle" / "tiny-dream"
NEEDED = {path.name: path.read_bytes() for path in TINY.iterdir()}
WEIGHTS = {name for name in NEEDED if name.endswith(".safetensors")}
UNWANTED = ["modeling_dream.py", "pytorch_model.bin", "training_args.pkl", "checkpoint-5/model.safetensors"]
UNWANTED += ["trainer_state.json", "checkpoint-5/config.json"]
SCRIPT = """
import json, logging, sys
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
logging.getLogger("sangam.models.hub").addHandler(logging.StreamHandler(sys.stdout))
try:
    print(open_checkpoint(Settings(**json.loads(sys.argv[1]))).folder)
except ConfigError as error:
    print(error)
"""
FILL_CACHE = """
import sys, transformers
transformers.Qwen2Model.from_pretrained(sys.argv[1])
transformers.Qwen2Tokenizer.from_pretrained(sys.argv[1])
"""


@pytest.fixture
def hub():
    with MockHub(NEEDED | {name: name.encode() for name in UNWANTED}) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def python(hub, tmp_path):
    def python(*arguments, offline=False):
        environment = {
            **{name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ},
            "HOME": str(tmp_path),
            "HF_ENDPOINT": hub.url,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": str(int(offline)),
        }
        return subprocess.check_output([sys.executable, "-c", *arguments], env=environment, text=True)

    return python


@pytest.fixture
def load(python):
    def load(model=MODEL, offline=False, **settings):
        """Returns the folder, or the error. The warnings are left in `load.warnings`."""
        output = python(SCRIPT, json.dumps({"model": model, **settings}), offline=offline)
        *load.warnings, line = output.splitlines()
        assert all(warning.startswith(("The hub answered", "Going on")) for warning in load.warnings)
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
    assert files_in(load(load_format="dummy")).keys() == NEEDED.keys() - WEIGHTS - {INDEX}


def test_a_stale_index_and_a_second_copy_of_the_vocabulary_are_not_fetched(hub, load, tmp_path):
    whole = files_in(write_tiny(tmp_path, "qwen3"))
    hub.files = whole | {name: NEEDED[name] for name in (*WEIGHTS, INDEX, "vocab.json", "merges.txt")}
    assert files_in(load()) == whole


def test_the_models_own_tokenizer_is_not_fetched_if_another_is_given(load):
    assert not {"vocab.json", "tokenizer_config.json"} & files_in(load(tokenizer=str(TINY))).keys()


def test_an_older_tools_quantization_file_is_fetched(hub, load):
    hub.files["quantize_config.json"] = b'{"bits": 7}'
    assert "quantize_config.json" in load()


def test_a_cache_that_transformers_filled_works_offline(hub, load, python):
    pytest.importorskip("transformers")
    config = json.loads(NEEDED["config.json"]) | {"model_type": "qwen2", "auto_map": {}}
    hub.files["config.json"] = json.dumps(config).encode()
    python(FILL_CACHE, MODEL)
    folder = Path(load(offline=True))
    assert files_in(folder).keys() == NEEDED.keys() - {"generation_config.json"}
    assert "generation_config.json" in load.warnings[0]
    assert load(offline=True, revision=folder.name) == str(folder)  # as a worker asks for it
    (folder / min(WEIGHTS)).unlink()
    assert f"the cache lacks some of {min(WEIGHTS)}" in load(offline=True)


def test_a_busy_hub_is_asked_again(hub, load):
    hub.busy.update(revision=2, tree=1, resolve=1)
    assert files_in(load()) == NEEDED
    assert not hub.busy.total() and "Retrying in 0 s" in load.warnings[0]


def test_a_hub_that_stays_busy_is_given_up(hub, load):
    hub.busy["revision"], hub.busy_headers = 100, {"RateLimit": '"api";r=0;t=0'}
    assert "keeps answering 429" in load()
    assert len(load.warnings) == 5 and hub.busy["revision"] == 94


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


def test_a_draft_adapter_comes_with_its_model(hub, load, tmp_path):
    base = TINY.parents[1] / "golden" / "nemotron"
    draft = write_adapter(tmp_path / "linear_spec_lora", base, 4)
    adapter = {f"{draft.name}/{path.name}": path.read_bytes() for path in draft.iterdir()}
    hub.files = {path.name: path.read_bytes() for path in base.iterdir()} | adapter
    folder = Path(load())
    assert all((folder / name).read_bytes() == content for name, content in adapter.items())
    for name in adapter:  # as in a cache that transformers filled
        (folder / name).unlink()
    assert load(offline=True) == str(folder)
