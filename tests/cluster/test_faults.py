"""Real processes that are killed, stopped and drained while they serve."""

import random
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters import (
    FLAGS,
    body_of,
    busy_worker,
    in_every_worker,
    oracle_load,
    short_cases,
    signal_worker,
    stream_trace,
    wait_for_replacement,
    workers,
)
from oracle_requests import ENDLESS, FOLDERS
from servers import Server, is_running, wait_until

CASES = short_cases()


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def disaggregated(request):
    with Server("--layout", "1P1D", "--device", request.param, *FLAGS) as server:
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
        "gen_length": 128,
        "max_tokens": 128,
        "steps": 128,
        "temperature": 1.0,
        "seed": 5,
    }
    body = {name: value for name, value in body.items() if name not in ("threshold", "factor")}
    with Server(*FLAGS) as server:
        undisturbed, [worker], pieces = stream_trace(server, body), workers(server), iter(range(10**6))

        def kill_at_the_third_piece():
            if next(pieces) == 2:
                signal_worker(server, worker, signal.SIGKILL)

        assert stream_trace(server, body, kill_at_the_third_piece) == undisturbed
        assert workers(server)[0]["id"] != worker["id"]


def test_seeded_chaos():
    choose = random.Random(3)
    with Server("--layout", "1P1D1C", "--overflow-threshold", 300, *FLAGS) as server:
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
    code = f"""
        from sangam.core.scheduling.scheduler import Scheduler
        schedule = Scheduler.schedule
        def faulty(self):
            step = schedule(self)
            if step and any(self.sequences[each].state.prompt[:2] == [13, 13] for each in step.requests):
                {statement}
            return step
        Scheduler.schedule = faulty
    """
    return in_every_worker(tmp_path, code)


@pytest.fixture(scope="module")
def sabotaged(tmp_path_factory):
    """A file in `traps`, named for a method of Lane, holds the signal that its next second layer brings."""
    traps = tmp_path_factory.mktemp("traps")
    code = f"""
        from pathlib import Path
        from sangam.cluster.transfer import buffers
        from sangam.cluster.transfer.lane import Lane
        buffers.BUFFER_BYTES = 1  # so that the layers go one by one
        def trapped(method, layers_at):
            trap = Path({str(traps)!r}, method.__name__)
            def call(self, *arguments):
                if arguments[layers_at].storage_offset() > 0 and trap.exists():
                    number = int(trap.read_text())
                    trap.unlink()
                    os.kill(os.getpid(), number)
                return method(self, *arguments)
            return call
        Lane.pack, Lane.unpack = trapped(Lane.pack, 0), trapped(Lane.unpack, 1)
    """
    with Server("--layout", "1P1D", *FLAGS, env=in_every_worker(traps, code)) as server:
        server.traps = traps
        yield server


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda s: s.name)
@pytest.mark.parametrize(("role", "method"), [("prefill", "pack"), ("decode", "unpack")])
def test_requests_outlive_a_fault_in_mid_transfer(sabotaged, role, method, number):
    [worker] = workers(sabotaged, role=role)
    (sabotaged.traps / method).write_text(str(int(number)))
    with oracle_load(sabotaged, CASES[:4]):
        pass
    assert not (sabotaged.traps / method).exists()
    wait_for_replacement(sabotaged, worker, 2)
    assert "Traceback" not in sabotaged.log


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_lost_role_is_covered_while_its_restarts_back_off(tmp_path, role):
    def delays():
        return [float(delay) for delay in re.findall(r"Replacing worker \d+ in (\S+) s", server.log)]

    broken = tmp_path / "broken"
    env = in_every_worker(tmp_path, f"os.path.exists({str(broken)!r}) and os._exit(3)")
    with Server("--layout", "1P1D", *FLAGS, env=env) as server:
        broken.touch()
        with oracle_load(server, CASES[:4]):
            signal_worker(server, busy_worker(server, role), signal.SIGKILL)
        with oracle_load(server, CASES[4:6]):
            assert server.health() == 200
        assert workers(server, role=role) == []
        wait_until(lambda: len(delays()) >= 3, "three restarts")
        first = delays()[0]
        assert delays()[:3] == [first, 2 * first, 4 * first]


def test_a_request_that_keeps_killing_workers_fails_alone(tmp_path):
    with Server(*FLAGS, env=with_a_fault(tmp_path, "os._exit(9)")) as server:
        with oracle_load(server, CASES[:5]):
            busy_worker(server)
            response = server.client.post("/v1/completions", json={"prompt": [13, 13], "max_tokens": 32})
        assert response.status_code == 500
        assert "workers died running it" in response.json()["error"]["message"]


def test_a_worker_that_hangs_in_a_step_is_replaced(tmp_path):
    flag = tmp_path / "hung-once"
    hang_once = f"os.path.exists({str(flag)!r}) or (open({str(flag)!r}, 'w'), time.sleep(1000))"
    with Server(*FLAGS, "--step-timeout", 3, env=with_a_fault(tmp_path, hang_once)) as server:
        response = server.client.post("/v1/completions", json={"prompt": [13, 13], "max_tokens": 32})
        assert response.status_code == 200
        assert "was stuck in one step" in server.log


def test_without_any_worker_requests_get_503(tmp_path):
    folder = shutil.copytree(FOLDERS["tiny-llada"], tmp_path / "model")
    with Server(folder, *FLAGS, "--no-worker-timeout", 0) as server, ThreadPoolExecutor() as threads:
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
    with Server("--layout", "2C", *FLAGS) as server:
        running = workers(server)
        signal_worker(server, running[0], signal.SIGSTOP)
        server.process.kill()
        wait_until(lambda: not any(is_running(worker["pid"]) for worker in running), "the workers to exit")


def test_sigterm_finishes_requests_that_are_between_workers():
    started = threading.Semaphore(0)
    with Server("--layout", "1P1D", *FLAGS) as server, ThreadPoolExecutor(4) as threads:
        running, case = workers(server), max(CASES, key=lambda case: case["passes"])
        reply = threads.submit(stream_trace, server, body_of(case), started.release)
        started.acquire()
        server.process.terminate()
        assert reply.result() == (case["canvas_ids"], case["commit_pass"], case["passes"])
        assert server.process.wait() == 0
        assert not any(is_running(worker["pid"]) for worker in running)


def test_sigterm_to_the_server_and_its_workers_at_once_finishes_requests():
    # Without a worker the requests would fail at once, so they cannot be finished by a replacement.
    with Server("--layout", "1P1D", *FLAGS, "--no-worker-timeout", 0) as server:
        running, started = workers(server), threading.Barrier(9)
        with ThreadPoolExecutor(8) as threads:
            body = {"prompt": [1], "gen_length": 256, "steps": 128, "ignore_eos": True, "stream": True}

            def finish_reason():
                with server.client.stream("POST", "/v1/completions", json=body) as response:
                    started.wait()
                    return re.findall(r'"finish_reason":"(\w+)"', response.read().decode())

            replies = [threads.submit(finish_reason) for _ in range(8)]
            started.wait()
            for worker in running:
                signal_worker(server, worker, signal.SIGTERM)
            server.process.terminate()
            assert [reply.result() for reply in replies] == [["length"]] * 8, server.log
        assert server.process.wait() == 0
        assert not any(is_running(worker["pid"]) for worker in running)
