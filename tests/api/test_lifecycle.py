"""Clients that leave, servers that are full, and servers that are told to stop."""

import asyncio
import json
import re
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import psutil
import pytest
from clusters import frozen
from oracle_requests import ENDLESS, FOLDERS, STORY
from servers import PATIENCE_S, Server, is_running, wait_until
from starlette.responses import Response

from sangam.server.connections import ConnectionLimits
from sangam.server.lifecycle import _HttpServer

CHAT = "/v1/chat/completions"


def events_of(response):
    lines = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    assert lines[-1] == "[DONE]"
    return [json.loads(line) for line in lines[:-1]]


def holds_pages(server):
    return any(worker["free_pages"] < worker["total_pages"] for worker in server.cluster()["workers"])


@pytest.mark.parametrize(("stream", "n"), [(False, 1), (True, 1), (False, 2), (True, 2)])
def test_a_client_that_leaves_frees_its_pages(demo, stream, n):
    wait_until(demo.is_idle, "earlier requests to end")
    body = json.dumps(ENDLESS | {"messages": STORY, "stream": stream, "n": n})
    with socket.create_connection(("127.0.0.1", demo.port)) as connection:
        connection.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: holds_pages(demo), "the request to start")
    assert wait_until(demo.is_idle, "the pages to be freed")


def test_a_client_may_leave_in_the_middle_of_its_body(demo):
    with socket.create_connection(("127.0.0.1", demo.port)) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{{".encode())
        assert demo.health() == 200
    assert demo.health() == 200
    assert "Traceback" not in demo.log


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Dummy weights from a config alone, a key, one slot, a timeout and defaults of its own."""
    folder = tmp_path_factory.mktemp("config-only")
    shutil.copy(FOLDERS["tiny-llada"] / "config.json", folder)
    flags = ["--load-format", "dummy", "--served-model-name", "owner/name", "--request-timeout", 3]
    flags += ["--max-num-seqs", 1]
    flags += ["--steps", 2, "--block-length", 8, "--max-default-gen-length", 16, "--ignore-eos"]
    with Server(folder, *flags, env={"SANGAM_API_KEY": "sesame"}) as server:
        server.client.headers["Authorization"] = "Bearer sesame"
        yield server
    assert "sesame" not in server.log
    assert "Traceback" not in server.log


def test_every_path_but_health_needs_the_key(guarded):
    with httpx.Client(base_url=guarded.url, trust_env=False) as stranger:
        assert stranger.get("/health").status_code == 200
        for header in (b"", b"sesame", b"Basic sesame", b"Bearer sesam", b"Bearer \xff"):
            for path in ("/v1/models", "/cluster", "/v1/completions", "/health/../cluster"):
                response = stranger.get(path, headers={b"Authorization": header})
                assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert guarded.client.get("/v1/models/owner/name").json()["id"] == "owner/name"


def test_flags_set_the_defaults_and_ids_need_no_tokenizer(guarded):
    response = guarded.client.post("/v1/completions", json={"prompt": [1, 2], "max_tokens": 999}).json()
    assert (response["usage"]["completion_tokens"], response["usage"]["forward_passes"]) == (16, 2)
    assert (response["model"], response["choices"][0]["text"]) == ("owner/name", "")


def test_text_needs_a_tokenizer(guarded):
    for path, body in [
        ("/v1/completions", {"prompt": "Hello"}),
        ("/v1/completions", {"prompt": [1], "stop": "."}),
        (CHAT, {"messages": STORY}),
        ("/detokenize", {"tokens": [1]}),
    ]:
        response = guarded.client.post(path, json=body)
        assert response.status_code == 400
        assert "tokenizer" in response.json()["error"]["message"]


def test_a_full_queue_is_a_429_and_choices_that_could_never_fit_a_400():
    def ask(n):
        return server.client.post("/v1/completions", json={"prompt": [1] * 64, "max_tokens": 32, "n": n})

    # The pool holds one request at a time, and two more may wait.
    with Server("--max-num-seqs", 4, "--max-pending", 2, "--kv-cache-tokens", 128) as server:
        assert ask(3).status_code == 200
        refused = ask(4)
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "n")
        assert "--max-pending" in refused.json()["error"]["message"]

        endless = ENDLESS | {"prompt": [1], "gen_length": 96, "block_length": 96, "stream": True}
        [worker] = server.cluster()["workers"]
        with frozen(server, worker), server.client.stream("POST", "/v1/completions", json=endless):
            assert ask(7).json()["error"]["code"] == "too_many_choices"
            busy = ask(3)
            assert (busy.status_code, busy.headers["retry-after"]) == (429, "1")
            assert server.cluster()["pending"] == 0  # the choices that did get in are cancelled


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client frowns on /v1/completions
def test_a_timeout_is_a_504_or_an_error_event(guarded):
    with (
        ThreadPoolExecutor(1) as pool,
        openai.OpenAI(base_url=f"{guarded.url}/v1", api_key="sesame") as client,
    ):
        whole = pool.submit(guarded.client.post, "/v1/completions", json=ENDLESS | {"prompt": [1]})
        stream = client.completions.create(model="owner/name", prompt=[1], stream=True, extra_body=ENDLESS)
        with pytest.raises(openai.APIError) as caught:
            list(stream)
    assert caught.value.code == whole.result().json()["error"]["code"] == "timeout"
    assert (whole.result().status_code, whole.result().headers["x-should-retry"]) == (504, "false")


def test_a_signal_lets_requests_finish():
    body = {"messages": STORY, "stream": True, "ignore_eos": True, "steps": 128, "gen_length": 128}
    with Server() as server:
        [worker] = server.cluster()["workers"]
        with server.client.stream("POST", CHAT, json=body) as response:
            server.process.send_signal(signal.SIGTERM)
            wait_until(server.refuses_connections, "the port to close")
            assert events_of(response)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(PATIENCE_S) == 0
        assert not is_running(worker["pid"])
        assert "Traceback" not in server.log


@pytest.mark.parametrize("turns", range(6))
def test_a_connection_accepted_as_the_server_stops_is_not_served(turns):
    """asyncio takes several turns of its loop to set a connection up, and the stop may come in any."""

    async def connect_and_stop(listener):
        http = _HttpServer(Response(), ConnectionLimits(55), keep_alive_timeout=5)
        serving = asyncio.create_task(http.serve([listener]))
        while not http.started:
            await asyncio.sleep(0.01)
        with socket.create_connection(listener.getsockname(), PATIENCE_S) as client:
            for _ in range(turns):
                await asyncio.sleep(0)
            serving.cancel()
            http.force_exit = True
            await http.shutdown([listener])
            with suppress(ConnectionError):
                client.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
                assert await asyncio.to_thread(client.recv, 12) == b""

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(connect_and_stop(listener))


def test_stalled_clients_do_not_hold_up_a_stop():
    body = json.dumps({"prompt": "\u4e00" * 500_000})  # the reply is more than the sockets' buffers hold
    with (
        Server() as server,
        socket.create_connection(("127.0.0.1", server.port)) as uploader,
        socket.create_connection(("127.0.0.1", server.port)) as reader,
    ):
        uploader.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{{".encode())
        reader.sendall(
            f"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert reader.recv(12) == b"HTTP/1.1 200"
        server.process.terminate()
        assert server.process.wait(PATIENCE_S) == 0
        assert "Dropping 2 stalled connections" in server.log
        assert "Traceback" not in server.log


def test_a_second_signal_stops_at_once():
    with Server() as server, socket.create_connection(("127.0.0.1", server.port)) as stalled:
        stalled.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{{".encode())
        [worker] = server.cluster()["workers"]
        with server.client.stream(
            "POST", CHAT, json=ENDLESS | {"messages": STORY, "stream": True}
        ) as response:
            server.process.send_signal(signal.SIGINT)
            wait_until(server.refuses_connections, "the port to close")
            server.process.send_signal(signal.SIGINT)
            assert events_of(response)[-1]["error"]["code"] == "unavailable"
        assert server.process.wait(PATIENCE_S) == 130
        assert not is_running(worker["pid"])
        assert "Traceback" not in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU's OpenMP only on Linux")
@pytest.mark.parametrize(("policy", "spins"), [({}, 10000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_a_workers_threads_spin_briefly_unless_the_user_has_chosen(policy, spins, monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    with Server(env=policy | {"OMP_DISPLAY_ENV": "VERBOSE"}) as server:
        assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", server.log)) == {str(spins)}


def test_a_signal_stops_the_workers_that_are_loading():
    with Server(wait=False) as server:
        children = wait_until(psutil.Process(server.process.pid).children, "a worker to be launched")
        server.process.terminate()
        assert server.process.wait(PATIENCE_S) == 0
        assert not any(is_running(child.pid) for child in children)
        assert "Traceback" not in server.log


def test_during_a_download_requests_get_503_and_a_signal_ends_it(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        endpoint = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        env = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        with Server("owner/name", env=env | {"no_proxy": "*"}, wait=False) as server, silent_hub.accept()[0]:
            assert wait_until(server.health, "the port to open") == 503
            assert server.client.post(CHAT, json={"messages": STORY}).status_code == 503
            assert server.cluster()["workers"] == []
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(PATIENCE_S) == 0
