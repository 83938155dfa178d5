"""Workers that start later serve the model that the server chose, whatever has moved or been renamed."""

import json
import shutil
import signal
import threading

import pytest
from clusters import TOKEN, joined_worker, signal_worker, stream_trace, wait_for_replacement, workers
from models.mock_hub import MODEL, MockHub
from models.tiny import TINY, YARN_ROPE, write_tiny
from servers import Server, free_port, wait_until

from sangam.cluster.members import CODEC
from sangam.cluster.served_model import make_welcome, open_served_checkpoint
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.text.vocabulary import load_vocabulary

BODY = {"prompt": list(range(40)), "max_tokens": 64, "ignore_eos": True, "return_token_ids": True}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def serve(model, env):
    port = free_port()
    flags = ("--layout", "1P", "--cluster-port", port, "--cluster-token", TOKEN, "--kv-cache-tokens", 512)
    return Server(model, *flags, env=env), f"127.0.0.1:{port}"


def assert_it_decodes(server, process, expected):
    wait_until(lambda: workers(server, role="decode") or process.poll() is not None, "the worker to join")
    assert process.poll() is None, process.log()
    assert stream_trace(server, BODY) == expected
    wait_until(lambda: workers(server, role="decode")[0]["steps"], "it to have decoded")


def test_a_worker_joins_after_the_hubs_branch_has_moved(tmp_path):
    with MockHub(files_in(write_tiny(tmp_path / "old", "sdar"))) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        server, address = serve(MODEL, env | {"HF_HOME": str(tmp_path / "near")})
        with server:
            expected = stream_trace(server, BODY)
            hub.push(files_in(write_tiny(tmp_path / "new", "sdar", seed=1)))
            far = env | {"HF_HOME": str(tmp_path / "far")}
            with joined_worker(address, "--role", "decode", env=far) as process:
                assert_it_decodes(server, process, expected)
        hub.shutdown()


def test_the_attention_follows_the_name_that_the_server_was_given(tmp_path):
    folder = write_tiny(tmp_path, "qwen3-bd3lm").rename(tmp_path / "weights")
    (tmp_path / "a-bd3lm").symlink_to(folder)
    misnamed = shutil.copytree(folder, tmp_path / "a-mdlm")
    server, address = serve(tmp_path / "a-bd3lm", {})
    with server:
        expected = stream_trace(server, BODY)
        assert stream_trace(server, BODY | {"cache": "none"})[0] == expected[0]  # only exact KV gives that
        (folder / "config.json").write_text("{}")
        [first] = workers(server)
        signal_worker(server, first, signal.SIGKILL)
        with joined_worker(address, "--role", "decode", "--model", misnamed) as process:
            wait_until(lambda: workers(server, role="decode") or process.poll(), "the worker to join")
            assert process.poll() is None, process.log()
            wait_for_replacement(server, first, 2)
            assert_it_decodes(server, process, expected)


def welcome_for(folder):
    settings = Settings(model=str(folder))
    checkpoint = open_checkpoint(settings)
    [welcome] = CODEC.decode(
        CODEC.encode([make_welcome(settings, checkpoint, load_vocabulary(checkpoint))])[4:]
    )
    return welcome


@pytest.mark.parametrize("name", TINY)
def test_a_copy_under_another_name_is_the_same_model(tmp_path, name):
    folder = write_tiny(tmp_path, name)
    original, welcome = open_checkpoint(Settings(model=str(folder))), welcome_for(folder)
    copy = shutil.copytree(folder, tmp_path / "sdar-bd3lm-b16")
    (copy / "generation_config.json").write_text('{"eos_token_id": 7}')
    served = open_served_checkpoint(welcome, str(copy), check=True)
    assert (served.folder, served.spec, served.max_model_len) == (copy, original.spec, original.max_model_len)
    assert load_vocabulary(served).stop_ids == load_vocabulary(original).stop_ids


def test_a_worker_accepts_what_the_server_learned_from_the_weights(tmp_path):
    folder = write_tiny(tmp_path, "llada", embedding_size=512, weight_tying=True, rope_scaling=YARN_ROPE)
    spec = open_served_checkpoint(welcome_for(folder), str(folder), check=True).spec
    assert (spec.vocab_size, spec.tied_embeddings, spec.rope_scaling.factor) == (496, False, 4)


def test_a_link_that_has_moved_is_followed_only_on_a_host_without_the_servers_folder(tmp_path):
    old, new = (write_tiny(tmp_path / version, "sdar") for version in ("old", "new"))
    (current := tmp_path / "current").symlink_to(old)
    welcome = welcome_for(current)
    current.unlink()
    current.symlink_to(new)
    assert open_served_checkpoint(welcome, None, check=False).folder == old
    shutil.rmtree(old)
    assert open_served_checkpoint(welcome, None, check=False).folder == new


def test_another_tokenizer_is_refused(tmp_path):
    folder = write_tiny(tmp_path, "sdar")
    welcome = welcome_for(folder)
    vocab = json.loads((folder / "vocab.json").read_text())
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "vocab.json").write_text(json.dumps(vocab))
    with pytest.raises(ConfigError, match="is not the server's model: its tokenizer differs"):
        open_served_checkpoint(welcome, str(folder), check=True)
