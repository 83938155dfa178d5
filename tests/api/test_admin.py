"""The routes that pause a server and change its weights. Its model caches prefixes, and has two ranks."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from clusters import signal_worker, workers
from retrained import LLADA, SDAR, retrain, tensors_of
from servers import SANGAM, Server, environment, free_port, wait_until

from sangam import LLM, SamplingParams
from sangam.cluster.weights.group import TrainerGroup
from sangam.server.admin import ADMIN_ROUTES

PROMPT = list(range(5, 55))
FIELDS = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0, "temperature": 0}
ADMIN = {"Authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return retrain(SDAR, tmp_path_factory.mktemp("new"))


@pytest.fixture(scope="module")
def new_scores(new):
    with LLM(new, device="cpu", attention="block-causal") as llm:
        [reply] = llm.generate(PROMPT, SamplingParams(**FIELDS))
    return pytest.approx([score.logprob for score in reply.logprobs], abs=1e-4)


@pytest.fixture(scope="module")
def shared_server():
    flags = "--enable-admin-routes", "--admin-key", "admin", "--api-key", "user", "--allowed-origins", "*"
    with Server(SDAR, *flags, "--tensor-parallel-size", 2, "--page-size", 16) as server:
        server.client.headers["Authorization"] = "Bearer user"
        server.old_scores = pytest.approx(scores(server), abs=1e-4)
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    admin(shared_server, "/wake_up")
    admin(shared_server, "/update_weights_from_disk", model_path=str(SDAR))
    admin(shared_server, "/resume")
    assert scores(shared_server) == shared_server.old_scores


def admin(server, route, status=200, **body):
    method = ADMIN_ROUTES[route.partition("?")[0]][0]
    response = server.client.request(method, route, json=body or None, headers=ADMIN)
    assert response.status_code == status, response.text
    return response.json() if status == 200 else response.json()["error"]["message"]


def complete(server, **fields):
    return server.client.post("/v1/completions", json={"prompt": PROMPT} | FIELDS | fields)


def scores(server):
    return complete(server).raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"]


def cached(server):
    return complete(server).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def refusal(server):
    response = complete(server)
    assert response.status_code == 503
    return response.json()["error"]["message"]


def test_a_folder_is_served_by_the_same_processes_without_the_old_prefixes(server, new, new_scores):
    pids = workers(server)[0]["pids"]
    assert scores(server) != new_scores and cached(server) == 48
    assert admin(server, "/update_weights_from_disk", model_path=str(new), weight_version="v7")["success"]
    assert cached(server) == 0
    assert scores(server) == new_scores and workers(server)[0]["pids"] == pids
    assert admin(server, "/weight_info") == {"weight_version": "v7"}
    admin(server, "/reset_prefix_cache")
    assert [cached(server), cached(server)] == [0, 48]


def test_every_format_names_the_version(server, new):
    admin(server, "/update_weights_from_disk", model_path=str(new), weight_version=12)
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4}
    bodies = {
        "/v1/completions": {"prompt": "a", "max_tokens": 4},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": "a", "max_output_tokens": 4},
    }
    for route, body in bodies.items():
        assert server.client.post(route, json=body).json()["weight_version"] == "12"
        assert '"weight_version":"12"' in server.client.post(route, json=body | {"stream": True}).text
    for route, body in (
        ("/v1/likelihood", {"prompt": "a", "continuation": "b"}),
        ("/infill", {"input_prefix": "a", "n_predict": 4}),
    ):
        assert server.client.post(route, json=body).json()["weight_version"] == "12"


def test_a_bad_folder_gets_a_400_and_changes_nothing(server, tmp_path):
    def spoiled(name, change=lambda _: None, **config):
        return retrain(SDAR, tmp_path / name, change=change, **config)

    last = "model.norm.weight"
    short = spoiled("short") / "model.safetensors"
    short.write_bytes(short.read_bytes()[:-100])
    (pickled := spoiled("pickled") / "model.safetensors").rename(pickled.with_name("pytorch_model.bin"))
    tokens = json.loads((file := spoiled("tokens") / "tokenizer.json").read_text())
    vocab = tokens["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(tokens))
    folders = {
        file.parent: "is 'b', and the server's 'a'",
        tmp_path / "absent": "is not a folder",
        short: "is not a folder",
        short.parent: "truncated",
        pickled.parent: "pickled ones are never loaded",
        LLADA: "holds another model",
        spoiled("rope", rope_theta=5.0): "its rope_theta is 5.0",
        spoiled("nan", lambda all: all[last].fill_(torch.nan)): "NaN",
        spoiled("lacking", lambda all: all.pop(last)): "lacks 1 of",
        spoiled("shape", lambda all: all.update({last: torch.ones(3)})): "has the shape",
        "x" * 4000: "x",
    }
    version = admin(server, "/weight_info")
    for folder, words in folders.items():
        assert words in admin(server, "/update_weights_from_disk", 400, model_path=str(folder))
        assert scores(server) == server.old_scores
    assert admin(server, "/weight_info") == version and cached(server) == 48


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "a\0"}, "model_path"),
        ("/update_weights_from_disk", {"model_path": str(SDAR), "weight_version": ""}, "weight_version"),
        ("/update_weights_from_disk", {"model_path": str(SDAR), "weight_version": 1.5}, "an integer, or"),
        ("/update_weights_from_disk", {"model_path": str(SDAR), "load_format": "pt"}, "load_format"),
        ("/update_weights", {"update_info": {"ipc_handles_pickled": "gAQu"}}, "nothing that is pickled"),
        ("/init_weight_transfer_engine", {"init_info": {}}, "master_address"),
        ("/start_weight_update", {}, "/init_weight_transfer_engine"),
        ("/finish_weight_update", {}, "/start_weight_update"),
        ("/pause?mode=later", {}, "`mode`"),
        ("/pause?mod=wait", {}, "mod"),
        ("/sleep?level=3", {}, "`level`"),
        ("/wake_up?tags=all", {}, "`tags`"),
        ("/wake_up", {"tags": [{}]}, "`tags`"),
    ],
)
def test_a_bad_request_leaves_the_server_serving(shared_server, route, body, words):
    assert words in admin(shared_server, route, 400, **body)
    assert admin(shared_server, "/is_paused") == {"is_paused": False}


def test_only_the_admin_key_opens_the_routes_and_never_to_a_web_page(server):
    for route, (method, _) in ADMIN_ROUTES.items():
        assert server.client.request(method, route).status_code == 401
        for page in (
            {"Origin": "https://example.com"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "same-origin"},
        ):
            assert server.client.request(method, route, headers=ADMIN | page).status_code == 403
    assert server.client.get("/v1/models", headers=ADMIN).status_code == 401
    assert scores(server) == server.old_scores


def test_the_routes_are_off_by_default():
    with Server("--admin-key=admin", wait=False) as server:
        wait_until(server.health, "the port")
        for route in ADMIN_ROUTES:
            admin(server, route, 404)


def test_without_an_admin_key_they_need_the_api_key_and_no_proxy():
    with Server("--enable-admin-routes", "--api-key=admin") as server:
        assert server.client.post("/pause").status_code == 401
        assert server.client.post("/pause", headers=ADMIN | {"X-Forwarded-For": "a"}).status_code == 403
        admin(server, "/pause?mode=keep")
        server.client.headers.update(ADMIN)
        with ThreadPoolExecutor() as threads:
            kept = threads.submit(complete, server)
            wait_until(lambda: server.cluster()["pending"], "the request")
            server.process.terminate()  # nobody can resume it now
            assert kept.result().status_code == 503


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host=0.0.0.0", "--api-key=k"], "needs an --admin-key"),
        (["--api-key=k", "--admin-key=k"], "differ"),
    ],
)
def test_off_loopback_they_need_a_key_of_their_own(flags, words):
    command = [*SANGAM, "serve", "--port=0", "--enable-admin-routes", *flags]
    ended = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert ended.returncode and words in ended.stderr


@pytest.mark.parametrize(
    ("mode", "running", "later"), [("abort", 503, 503), ("wait", 200, 503), ("keep", 200, 200)]
)
def test_a_pause_aborts_or_finishes_requests_and_refuses_or_keeps_new_ones(server, mode, running, later):
    with ThreadPoolExecutor() as threads:
        first = threads.submit(complete, server, max_tokens=128)
        wait_until(lambda: server.cluster()["active"], "the request")
        assert admin(server, f"/pause?mode={mode}") == {"status": "paused"}
        assert admin(server, "/is_paused")["is_paused"] and not server.cluster()["active"]
        second = threads.submit(complete, server)
        wait_until(lambda: second.done() or server.cluster()["pending"], "the next request")
        version = admin(server, "/update_weights_from_disk", model_path=str(SDAR))["weight_version"]
        assert second.done() == (mode != "keep")
        admin(server, "/resume")
    assert (first.result().status_code, second.result().status_code) == (running, later)
    assert second.result().json().get("weight_version") == (version if mode == "keep" else None)


def test_a_sleeping_server_says_so_and_wakes_by_tags(server, new, new_scores):
    assert admin(server, "/sleep?level=2") == {"status": "sleeping", "level": 2}
    assert "asleep" in refusal(server)
    assert admin(server, "/wake_up?tags=weights")["status"] == "sleeping"
    admin(server, "/update_weights_from_disk", model_path=str(new))
    assert admin(server, "/is_sleeping") == {"is_sleeping": True}
    assert admin(server, "/wake_up?tags=kv_cache")["status"] == "awake"
    assert scores(server) == new_scores


@contextmanager
def trainer(server, plain_torch=False):
    """Rank 0 of a group with the server's two ranks. Yields a function that sends one part of an update."""
    port = free_port()
    info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 3}
    with ThreadPoolExecutor() as threads, pytest.MonkeyPatch.context() as patch:
        joined = threads.submit(admin, server, "/init_weight_transfer_engine", init_info=info)
        if plain_torch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=60), 3, 0)
            broadcast, close = lambda tensor: dist.broadcast(tensor, 0), dist.destroy_process_group
        else:
            group = TrainerGroup("gloo", "127.0.0.1", port, 0, 3)
            broadcast, close = group.broadcast, group.close

        def send(tensors, status=200, only=None):
            """It broadcasts `only` so many of those that it announces."""
            info = {
                "names": list(tensors),
                "dtype_names": [str(one.dtype).removeprefix("torch.") for one in tensors.values()],
                "shapes": [list(one.shape) for one in tensors.values()],
            }
            answer = threads.submit(admin, server, "/update_weights", status, update_info=info)
            for tensor in list(tensors.values())[:only]:
                broadcast(tensor)
            return answer

        try:
            joined.result()
            yield send
        finally:
            close()


def halves(folder):
    pairs = list(tensors_of(folder).items())
    return dict(pairs[:10]), dict(pairs[10:])


def test_a_trainer_broadcasts_updates_in_parts(server, new, new_scores):
    with trainer(server, plain_torch=True) as send:
        for folder, expected in (new, new_scores), (SDAR, server.old_scores):
            admin(server, "/start_weight_update")
            for part in halves(folder):
                send(part).result()
                assert "is not finished" in refusal(server)
            assert "stays paused" in admin(server, "/resume", 400)
            admin(server, "/finish_weight_update", weight_version=folder.name)
            assert scores(server) == expected
            assert complete(server).json()["weight_version"] == folder.name


def test_a_transfer_that_breaks_off_leaves_the_server_paused_until_one_is_whole(server, new, new_scores):
    first, second = halves(new)
    with trainer(server) as send:
        admin(server, "/start_weight_update")
        send(first).result()
        answer = send(second, 400, only=2)
    assert "broke off" in answer.result()
    assert "broke off" in admin(server, "/is_paused")["reason"] and "broke off" in refusal(server)
    assert "broke off" in admin(server, "/finish_weight_update", 400)
    assert "stays paused" in admin(server, "/resume", 400)
    with trainer(server) as send:
        for part, paused in (second, True), (first, False):
            admin(server, "/start_weight_update")
            send(part).result()
            assert admin(server, "/finish_weight_update")["is_paused"] == paused
    assert scores(server) == new_scores


@pytest.mark.parametrize(
    ("bad", "only"), [({"model.norm.weight": torch.ones(3)}, 0), ({"a": torch.ones([1] * 9)}, 0), (None, 1)]
)
def test_an_update_with_a_refused_part_cannot_be_finished(server, new, bad, only):
    first, second = halves(new)
    with trainer(server) as send:
        admin(server, "/start_weight_update")
        send(first).result()
        send(bad or {"model.norm.weight": second["model.norm.weight"] * torch.nan}, 400, only).result()
    admin(server, "/finish_weight_update", 400)
    assert "an update must bring" in refusal(server)


def test_a_trainer_that_never_comes_harms_nothing(server):
    info = {"master_address": "127.0.0.1", "master_port": free_port(), "rank_offset": 1, "timeout": 0.2}
    assert "at least 3" in admin(
        server, "/init_weight_transfer_engine", 400, init_info=info | {"world_size": 2}
    )
    admin(server, "/init_weight_transfer_engine", 400, init_info=info | {"world_size": 3})
    assert scores(server) == server.old_scores


def test_a_restarted_worker_loads_the_latest_folder_unless_that_has_changed(server, new_scores, tmp_path):
    def restart(state):
        [worker] = workers(server)
        signal_worker(server, worker, signal.SIGKILL)
        wait_until(lambda: any(one["id"] != worker["id"] for one in workers(server, state)), "a worker", 0.1)

    admin(server, "/update_weights_from_disk", model_path=str(retrain(SDAR, tmp_path)))
    restart("ready")
    assert scores(server) == new_scores
    retrain(SDAR, tmp_path, seed=1)
    restart("stale")
    assert "no worker has the current weights" in refusal(server)
