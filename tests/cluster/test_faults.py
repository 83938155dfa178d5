"""Real processes that are killed, stopped and drained while they serve."""

import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters import body_of, busy_worker, cached_cases, oracle_load, signal_worker, stream_trace, workers
from oracle_requests import ENDLESS, FOLDERS
from servers import Server, is_running, wait_until

FLAGS = ("--dtype", "float32", "--page-size", 16, "--kv-cache-tokens", 1200, "--worker-timeout", 4)
CASES = cached_cases()


def wait_for_replacement(server, worker, count):
    def replaced():
        ready = workers(server)
        return len(ready) == count and worker["id"] not in [other["id"] for other in ready]

    wait_until(replaced, "the worker to be replaced")
    assert not is_running(worker["pid"])


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def disaggregated(request):
    with Server("demo", "--layout", "1P1D", "--device", request.param, *FLAGS) as server:
        yield server


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda s: s.name)
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_requests_outlive_a_worker(disaggregated, role, number):
    with oracle_load(disaggregated, CASES[::2]):
        worker = busy_worker(disaggregated, role)
        signal_worker(disaggregated, worker, number)
    wait_for_replacement(disaggregated, worker, 2)
    assert "Traceback" not in disaggregated.log


def test_a_sampled_stream_has_no_gap_and_no_repeat():
    body = body_of(CASES[0]) | {
        "gen_length": 256,
        "max_tokens": 256,
        "steps": 256,
        "temperature": 1.0,
        "seed": 5,
    }
    body = {name: value for name, value in body.items() if name not in ("threshold", "factor")}
    with Server("demo", *FLAGS) as server:
        undisturbed, [worker], pieces = stream_trace(server, body), workers(server), iter(range(10**6))

        def kill_at_the_third_piece():
            if next(pieces) == 2:
                signal_worker(server, worker, signal.SIGKILL)

        assert stream_trace(server, body, kill_at_the_third_piece) == undisturbed
        assert workers(server)[0]["id"] != worker["id"]


def test_seeded_chaos():
    choose = random.Random(3)
    with Server("demo", "--layout", "1P1D1C", "--overflow-threshold", 300, *FLAGS) as server:
        for _ in range(3):
            with oracle_load(server, choose.sample(CASES, 16)):
                for number in choose.choices(
                    [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], [3, 1, 1], k=2
                ):
                    with server.client.stream(
                        "POST", "/v1/completions", json={"prompt": [1], "stream": True} | ENDLESS
                    ):
                        time.sleep(choose.uniform(0, 0.3))  # then hang up
                    signal_worker(
                        server, choose.choice(wait_until(lambda: workers(server), "a worker")), number
                    )
        wait_until(lambda: len(workers(server)) == 3 and server.is_idle(), "all three workers, idle")
        assert "Traceback" not in server.log


def with_a_fault(tmp_path, statement):
    """An environment whose workers run `statement` when a step holds a prompt that begins 13, 13."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if 'sangam.cluster.worker' in sys.orig_argv:\n"
        "    from sangam.core.scheduler import Scheduler\n"
        "    plan = Scheduler.plan\n"
        "    def faulty(self):\n"
        "        step = plan(self)\n"
        "        if step and any(tenant.state.prompt[:2] == [13, 13] for tenant, _ in step.passes):\n"
        f"            {statement}\n"
        "        return step\n"
        "    Scheduler.plan = faulty\n"
    )
    return {"PYTHONPATH": str(tmp_path)}


def test_a_request_that_keeps_killing_workers_fails_alone(tmp_path):
    with Server("demo", *FLAGS, env=with_a_fault(tmp_path, "os._exit(9)")) as server:
        with oracle_load(server, CASES[:5]):
            busy_worker(server)
            response = server.client.post("/v1/completions", json={"prompt": [13, 13], "max_tokens": 32})
        assert response.status_code == 500
        assert "workers died running it" in response.json()["error"]["message"]


def test_a_worker_that_hangs_in_a_step_is_replaced(tmp_path):
    flag = tmp_path / "hung-once"
    hang_once = f"os.path.exists({str(flag)!r}) or (open({str(flag)!r}, 'w'), time.sleep(1000))"
    with Server("demo", *FLAGS, "--step-timeout", 3, env=with_a_fault(tmp_path, hang_once)) as server:
        response = server.client.post("/v1/completions", json={"prompt": [13, 13], "max_tokens": 32})
        assert response.status_code == 200
        assert "was stuck in one step" in server.log


def test_without_any_worker_requests_get_503(tmp_path):
    folder = shutil.copytree(FOLDERS["tiny-llada"], tmp_path / "model")
    with Server(folder, *FLAGS, "--no-worker-timeout", 1) as server, ThreadPoolExecutor() as threads:
        accepted = threads.submit(server.client.post, "/v1/completions", json={"prompt": [1]} | ENDLESS)
        worker = busy_worker(server)
        (folder / "config.json").rename(folder / "away")
        signal_worker(server, worker, signal.SIGKILL)
        assert accepted.result().status_code == 503
        assert server.client.post("/v1/completions", json={"prompt": [1]}).status_code == 503
        assert server.health() == 503

        (folder / "away").rename(folder / "config.json")
        wait_until(lambda: server.health() == 200, "the worker to come back")
        with oracle_load(server, CASES[:1]):
            pass


def test_workers_do_not_outlive_a_killed_server():
    with Server("demo", "--layout", "2C", *FLAGS) as server:
        running = workers(server)
        signal_worker(server, running[0], signal.SIGSTOP)
        server.process.kill()
        wait_until(lambda: not any(is_running(worker["pid"]) for worker in running), "the workers to exit")


def test_sigterm_finishes_requests_that_are_between_workers():
    started = threading.Semaphore(0)
    with Server("demo", "--layout", "1P1D", *FLAGS) as server, ThreadPoolExecutor(4) as threads:
        running, case = workers(server), max(CASES, key=lambda case: case["passes"])
        reply = threads.submit(stream_trace, server, body_of(case), started.release)
        started.acquire()
        server.process.terminate()
        assert reply.result() == (case["canvas_ids"], case["commit_pass"], case["passes"])
        assert server.process.wait() == 0
        assert not any(is_running(worker["pid"]) for worker in running)
