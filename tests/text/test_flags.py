"""--tokenizer and --chat-template, from Python and for workers that start later."""

import json
import shutil
import signal
import threading

import pytest
from clusters import TOKEN, joined_worker, signal_worker, wait_for_replacement, workers
from models.mock_hub import MODEL, MockHub
from models.tiny import write_tiny
from servers import Server, free_port, wait_until
from text.tokenizers_of_kinds import edit_json

from sangam import AsyncLLM, ConfigError
from sangam.cli.batch.running import settings_of
from sangam.cluster.served_model import make_welcome, open_served_checkpoint
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.text.chat import Message
from sangam.text.vocabulary import load_vocabulary

TEMPLATE = "{% for m in messages %}\né {{ m.content }}{{ eos_token }}\n{% endfor %}"
RENDERED = "é Hi<|endoftext|>\n"


@pytest.fixture
def parts(tmp_path):
    """A trainer's folder without a tokenizer, its tokenizer, and a template."""
    model, tokenizer = write_tiny(tmp_path, "sdar"), tmp_path / "tokenizer"
    tokenizer.mkdir()
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json", "chat_template.jinja"):
        (model / name).rename(tokenizer / name)
    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding="utf-8")
    return model, tokenizer, tmp_path / "chat.jinja"


def loaded(model, **options):
    return load_vocabulary(open_checkpoint(AsyncLLM(model, **options).settings))


def rendered(vocabulary):
    return vocabulary.tokenizer.decode(vocabulary.tokenizer.encode_chat([Message("user", "Hi")]))


def swap_two_tokens(folder):
    vocab = json.loads((folder / "vocab.json").read_bytes())
    edit_json(folder / "vocab.json", a=vocab["b"], b=vocab["a"])


def test_the_tokenizer_gives_the_mask_the_stop_tokens_and_the_template(parts, tmp_path):
    model, tokenizer, _ = parts
    whole = loaded(write_tiny(tmp_path / "whole", "sdar"))
    (model / "tokenizer.json").write_text("the model's own is not read")
    apart = loaded(model, tokenizer=tokenizer)
    assert (apart.mask_id, apart.stop_ids, apart.digest()) == (483, whole.stop_ids, whole.digest())
    assert rendered(apart).startswith("<|im_start|>user\nHi<|im_end|>")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jinja", TEMPLATE.encode()),
        ("windows.txt", (TEMPLATE + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.jinja", TEMPLATE.encode("utf-16")),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE}).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_template_replaces_even_an_invalid_one(parts, tmp_path, name, content):
    model, tokenizer, _ = parts
    (tokenizer / "chat_template.jinja").write_text("{% if %}")
    (tmp_path / name).write_bytes(content)
    assert rendered(loaded(model, tokenizer=tokenizer, chat_template=tmp_path / name)) == RENDERED


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("tokenizer", None, "has no tokenizer.*--tokenizer"),
        ("tokenizer", ".", "--tokenizer: . has neither"),
        ("tokenizer", "missing", "--tokenizer: 'missing' is not a folder"),
        ("tokenizer", "demo", "has [0-9]+ tokens, but the model only 496"),
        ("chat_template", "missing", "--chat-template must be a readable file.*no missing"),
        ("chat_template", "sdar", "--chat-template must be a readable file"),
        ("chat_template", TEMPLATE * 9, "--chat-template must be a readable file"),
        ("chat_template", "sdar/config.json", "no Jinja template that uses `messages`"),
        ("chat_template", "tokenizer/merges.txt", "no Jinja template that uses `messages`"),
        ("chat_template", "cut.jinja", "chat template is invalid at line 2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named(parts, tmp_path, monkeypatch, option, value, cause):
    monkeypatch.chdir(tmp_path)
    edit_json(tmp_path / "sdar" / "config.json", mask_token_id=483)
    (tmp_path / "cut.jinja").write_text(TEMPLATE[:32], encoding="utf-8")
    with pytest.raises(ConfigError, match=cause):
        loaded("sdar", **{"tokenizer": "tokenizer"} | {option: value})


def test_a_batch_does_not_keep_results_of_another_tokenizer_or_template(parts):
    model, tokenizer, template = parts
    options = [{}, {"tokenizer": tokenizer}, {"chat_template": template}]
    keys = {settings_of(AsyncLLM(model, **some), None) for some in options}
    template.write_text(TEMPLATE + ".", encoding="utf-8")
    assert len(keys | {settings_of(AsyncLLM(model, chat_template=template), None)}) == 4


def test_a_worker_takes_a_copy_of_the_tokenizer_but_no_other(parts, tmp_path, monkeypatch):
    model, tokenizer, _ = parts
    monkeypatch.chdir(tmp_path)
    settings = Settings(model=str(model), tokenizer="tokenizer")
    checkpoint = open_checkpoint(settings)
    welcome = make_welcome(settings, checkpoint, load_vocabulary(checkpoint))
    monkeypatch.chdir(model)
    assert open_served_checkpoint(welcome, None, True).tokenizer.folder == tokenizer
    copy = shutil.copytree(tokenizer, tmp_path / "copy")
    swap_two_tokens(tokenizer)
    assert open_served_checkpoint(welcome, None, True, str(copy)).tokenizer.folder == copy
    with pytest.raises(ConfigError, match="is not the server's"):
        open_served_checkpoint(welcome, str(model), False)


def test_they_hold_for_restarted_and_joined_workers(parts, tmp_path):
    model, tokenizer, template = parts
    (tokenizer / "chat_template.jinja").write_text("{% if %}")

    def files():
        return {path.name: path.read_bytes() for path in tokenizer.iterdir()} | {"model.safetensors": b""}

    def answer():
        """A worker needs the tokenizer for the grammar."""
        body = {
            "messages": [{"role": "user", "content": "Hi"}],
            "guided_regex": "(a b ){6}",
            "max_tokens": 32,
        }
        response = server.client.post("/v1/chat/completions", json=body | {"return_token_ids": True})
        [choice] = response.raise_for_status().json()["choices"]
        prompt = server.client.post("/detokenize", json={"tokens": choice["prompt_token_ids"]}).json()
        return prompt["prompt"], choice["message"]["content"]

    with MockHub(files()) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        env, port = (
            {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"},
            free_port(),
        )
        flags = ("--layout", "1P", "--cluster-port", port, "--cluster-token", TOKEN, "--kv-cache-tokens", 512)
        flags += ("--tokenizer", MODEL, "--chat-template", template)
        with Server(model, *flags, env=env | {"HF_HOME": str(tmp_path / "near")}) as server:
            template.unlink()
            swap_two_tokens(tokenizer)
            hub.push(files())
            [first] = workers(server)
            signal_worker(server, first, signal.SIGKILL)
            wait_for_replacement(server, first, 1)
            assert answer() == (RENDERED, "a b " * 6)
            far = env | {"HF_HOME": str(tmp_path / "far")}
            with joined_worker(f"127.0.0.1:{port}", "--role", "decode", env=far) as process:
                wait_until(lambda: workers(server, role="decode") or process.poll(), "the worker to join")
                assert process.poll() is None, process.log()
                assert answer() == (RENDERED, "a b " * 6)
                wait_until(lambda: workers(server, role="decode")[0]["steps"], "it to have decoded")
        hub.shutdown()
    assert "model.safetensors" not in hub.downloads
