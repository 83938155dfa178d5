"""Adapters as a user meets them: over HTTP, in Python, in a batch file and from the hub."""

import json
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from adapters import PEFT, WEIGHTS, base_of, edited
from clusters import busy_worker, signal_worker, stream_trace, wait_for_replacement
from engines import Engine
from models.mock_hub import MODEL, MockHub
from servers import SANGAM, Server, environment

from sangam import LLM, AsyncLLM, ConfigError, RequestError, SamplingParams
from sangam.cli.batch.running import settings_of
from sangam.cli.options import repeat_lora_flag
from sangam.cluster.served_model import make_welcome, open_served_checkpoint
from sangam.core.request.decoding import Decoding
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.text.vocabulary import load_vocabulary, warn_of_adapter_templates

BASE = base_of(PEFT["sdar"])
FOLDERS = {"base": BASE, "all": PEFT["sdar"], "team/some": PEFT["sdar-patterns"]}
MODULES = [f"{name}={folder}" for name, folder in FOLDERS.items() if name != "base"]
PROMPT, LENGTH = list(range(40, 104)), 24
BODY = {"prompt": PROMPT, "max_tokens": LENGTH, "ignore_eos": True, "return_token_ids": True}
FLAGS = ("--served-model-name", "base", "--page-size", 16, "--kv-cache-tokens", 1024, "--max-model-len", 512)


@pytest.fixture(scope="module")
def merged():
    """The tokens of each model, with its adapter merged."""
    request = PROMPT, Decoding(LENGTH, LENGTH, 4, causal=True)
    engines = {name: Engine(folder, kv_cache_tokens=128) for name, folder in FOLDERS.items()}
    tokens = {name: engine.run([request])[0].canvas for name, engine in engines.items()}
    assert len(set(map(tuple, tokens.values()))) == len(FOLDERS)
    return tokens


@pytest.fixture(scope="module")
def server():
    with Server(BASE, "--enable-lora", "--lora-modules", *MODULES, *FLAGS, "--layout", "1P1D") as server:
        yield server
    assert "Traceback" not in server.log


def complete(server, **fields):
    return server.client.post("/v1/completions", json=BODY | fields).raise_for_status().json()


def test_models_are_listed_and_replies_name_them(server, merged):
    cards = server.client.get("/v1/models").json()["data"]
    assert {card["id"]: card.get("parent") for card in cards} == dict.fromkeys(FOLDERS, "base") | {
        "base": None
    }
    assert server.client.get("/v1/models/team/some").json() == cards[2]
    assert server.client.post("/tokenize", json={"model": "all", "prompt": "a"}).status_code == 200
    with ThreadPoolExecutor(4) as clients:
        replies = list(clients.map(lambda name: complete(server, model=name), [*FOLDERS, None]))
    got = [(reply["model"], reply["choices"][0]["token_ids"]) for reply in replies]
    assert got == [*merged.items(), ("base", merged["base"])]


@pytest.mark.parametrize("name", ["other", str(BASE), str(PEFT["sdar"])])
def test_any_other_name_is_not_found(server, name):
    response = server.client.post("/v1/completions", json=BODY | {"model": name})
    assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert response.json()["error"]["message"].endswith("'base', 'all', 'team/some'")


def test_cached_prefixes_never_cross_adapters(server, merged):
    for cached in (False, True):
        for name, tokens in merged.items():
            reply = complete(server, model=name, cache_salt="own")
            assert bool(reply["usage"]["prompt_tokens_details"]["cached_tokens"]) == cached
            assert reply["choices"][0]["token_ids"] == tokens


def test_a_request_keeps_its_adapter_when_its_worker_dies(server):
    body = BODY | {"model": "all", "max_tokens": 120, "threshold": 1}
    expected = stream_trace(server, body)[0]
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(stream_trace, server, body)
        signal_worker(server, worker := busy_worker(server, "decode"), signal.SIGKILL)
        assert reply.result()[0] == expected
    wait_for_replacement(server, worker, 2)
    assert stream_trace(server, body)[0] == expected


def test_python_with_two_ranks(merged):
    adapters = {name: folder for name, folder in FOLDERS.items() if name != "base"}
    with LLM(BASE, lora_modules=adapters, tensor_parallel_size=2, device="cpu", kv_cache_tokens=512) as llm:
        each = [
            SamplingParams(model=one, max_tokens=LENGTH, ignore_eos=True) for one in (str(BASE), *adapters)
        ]
        assert [reply.token_ids for reply in llm.generate([PROMPT] * 3, each)] == list(merged.values())
        with pytest.raises(RequestError, match="the model 'other' does not exist"):
            llm.generate(PROMPT, SamplingParams(model="other"))


def test_a_batch_file(merged, tmp_path):
    lines = [{"custom_id": one, "url": "/v1/completions", "body": BODY | {"model": one}} for one in FOLDERS]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps(line | {"method": "POST"}) for line in lines))
    as_json = json.dumps({"name": "all", "path": str(PEFT["sdar"])})
    flags = ["--model", BASE, "--device", "cpu", *FLAGS, "--lora-modules", as_json, MODULES[1]]
    command = [*SANGAM, "batch", *map(str, flags), str(tmp_path / "in.jsonl")]
    results = subprocess.check_output(command, env=environment()).splitlines()
    bodies = [json.loads(line)["response"]["body"] for line in results]
    assert {body["model"]: body["choices"][0]["token_ids"] for body in bodies} == merged


def test_an_adapter_from_the_hub_is_merged_or_served(merged, tmp_path):
    files = {path.name: path.read_bytes() for path in edited(tmp_path, "sdar").iterdir()}
    with MockHub(files) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        env["HF_HOME"] = str(tmp_path / "cache")
        with Server(MODEL, *FLAGS, "--lora-modules", f"twice={MODEL}", env=env) as server:
            once, twice = (
                complete(server, model=one)["choices"][0]["token_ids"] for one in ("base", "twice")
            )
        hub.shutdown()
    doubled = Engine(edited(tmp_path / "doubled", "sdar", {"lora_alpha": 10}), kv_cache_tokens=128)
    assert once == merged["all"]
    assert twice == doubled.run([(PROMPT, Decoding(LENGTH, LENGTH, 4, causal=True))])[0].canvas
    assert sorted(hub.downloads) == ["adapter_config.json", WEIGHTS]


def test_a_worker_with_an_empty_cache_gets_the_tokenizer_of_an_adapter_on_the_hub(tmp_path, monkeypatch):
    folder = edited(tmp_path, "sdar")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(BASE / name, folder)

    def download(name, revision, allow_patterns):
        (snapshot := tmp_path / host / ("a" * 40)).mkdir(parents=True, exist_ok=True)
        for file in folder.iterdir():
            if file.name in allow_patterns:
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    host = "server"
    _, welcome = welcome_for(MODEL)
    host = "worker"
    assert open_served_checkpoint(welcome, None, check=True).tokenizer_folder.parent.name == "worker"


@pytest.mark.parametrize("as_model", [False, True])
def test_a_batch_does_not_keep_the_results_of_an_adapter_that_was_written_again(tmp_path, as_model):
    folder = edited(tmp_path, "sdar")
    llm = AsyncLLM(folder) if as_model else AsyncLLM(BASE, lora_modules={"a": folder})
    before = settings_of(llm, None)
    (folder / WEIGHTS).write_bytes(content := (folder / WEIGHTS).read_bytes())
    assert settings_of(llm, None) == before
    (folder / WEIGHTS).write_bytes(content[:-4] + bytes(4))
    assert settings_of(llm, None) != before


def welcome_for(model, **options):
    checkpoint = open_checkpoint(settings := Settings(model=str(model), **options))
    return checkpoint, make_welcome(settings, checkpoint, load_vocabulary(checkpoint))


@pytest.mark.parametrize("as_model", [False, True])
def test_a_later_worker_refuses_an_adapter_that_was_written_again(tmp_path, as_model):
    folder = edited(tmp_path, "sdar")
    _, welcome = welcome_for(folder) if as_model else welcome_for(BASE, lora_modules={"a": folder})
    open_served_checkpoint(welcome, None, check=True)
    content = (folder / WEIGHTS).read_bytes()
    (folder / WEIGHTS).write_bytes(content[:-4] + bytes(4))
    with pytest.raises(ConfigError, match="differs from the one that the server started with"):
        open_served_checkpoint(welcome, None, check=True)


def test_a_worker_may_have_its_own_copy_of_the_adapter_or_of_its_base(tmp_path):
    served, welcome = welcome_for(PEFT["resized"])
    adapter, base = (shutil.copytree(one, tmp_path / one.name) for one in (PEFT["resized"], served.folder))
    for own, folders in ((adapter, (adapter, served.folder)), (base, (PEFT["resized"], base))):
        checkpoint = open_served_checkpoint(welcome, str(own), check=True)
        assert (checkpoint.merged.adapter.folder, checkpoint.folder) == folders
        assert checkpoint.spec == served.spec


def test_an_adapters_own_chat_template_is_warned_of(tmp_path, caplog):
    (edited(tmp_path, "sdar") / "chat_template.jinja").write_text("{{ messages }}")
    modules = {"plain": PEFT["sdar"], "chatty": tmp_path / "sdar"}
    warn_of_adapter_templates(open_checkpoint(Settings(model=str(BASE), lora_modules=modules)))
    assert caplog.text.count("chat template of its own") == caplog.text.count("adapter chatty") == 1


@pytest.mark.parametrize(
    ("served", "stated", "warns"),
    [
        ("Chat", "../Chat", False),
        ("Chat", "owner/chat", False),
        ("Chat", "/on/the/trainer/Chat/", False),
        ("Chat", "C:\\models\\Chat", False),
        ("Chat", "/cache/models--owner--Chat/snapshots/abc", False),
        ("Chat", None, False),
        ("models--owner--Chat/snapshots/abc", "owner/Chat", False),
        ("models--owner--Chat/snapshots/abc", "../other/Chat", False),
        ("models--owner--Chat/snapshots/abc", "owner/Base", True),
        ("Chat", "owner/Base", True),
        ("Chat", "/on/the/trainer/Chat/checkpoint-5", True),
        ("Chat", "../other/Chat", True),
    ],
)
def test_an_adapter_of_another_base_is_warned_of(tmp_path, caplog, served, stated, warns):
    model = shutil.copytree(BASE, tmp_path / served)
    (tmp_path / "other" / "Chat").mkdir(parents=True)
    adapter = edited(tmp_path, "sdar", {"base_model_name_or_path": stated})
    assert "tuned" in open_checkpoint(Settings(model=str(model), lora_modules={"tuned": adapter})).adapters
    assert ("The adapter tuned was trained on" in caplog.text) == warns


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        (["a"], "takes NAME=PATH, not 'a'"),
        (["=b"], "takes NAME=PATH"),
        ([7], "takes NAME=PATH"),
        ({"a=b": "c"}, "cannot be an adapter's name"),
        (["a=b", "a=c"], "has the name 'a' twice"),
        (["a=/no/such/folder"], "a: '/no/such/folder' is not a folder"),
        ([f"a={BASE}"], "a: .* has no adapter_config.json"),
        ([f"a={PEFT['llada']}"], "a: .* which SDAR models do not have"),
    ],
)
def test_wrong_modules_are_refused_before_any_worker_starts(modules, cause):
    with pytest.raises(ConfigError, match=f"^--lora-modules.*{cause}"):
        open_checkpoint(Settings(model=str(BASE), lora_modules=modules))


def test_an_adapter_cannot_have_the_models_name():
    command = [*SANGAM, "serve", "--port", "0", "--lora-modules", f"demo={PEFT['sdar']}"]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (result.returncode, "'demo' is the model's own name" in result.stderr) == (1, True)


def test_only_values_with_a_name_follow_the_flag():
    given = "serve --lora-modules a=x b=y some/model --stop c=z"
    expected = "serve --lora-modules a=x --lora-modules b=y some/model --stop c=z"
    assert repeat_lora_flag(given.split()) == expected.split()
