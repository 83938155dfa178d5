"""Load for a real server, checked against the oracle, and ways to do harm to its workers."""

import json
import os
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent, indent

import psutil
from engines import oracle_cases
from oracle_requests import request_fields
from servers import SANGAM, START_POLL_S, environment, is_running, wait_until

TOKEN = "a-test-token"
FLAGS = ("--dtype", "float32", "--page-size", 16, "--kv-cache-tokens", 1200, "--worker-timeout", 4)


def cached_cases(model="tiny-llada"):
    return [case for case in oracle_cases(model) if case["policy"] != "none"]


def short_cases(model="tiny-llada"):
    """Every cache, rule and block length, in half the time. The rest differ mainly in their length."""
    return [case for case in cached_cases(model) if sum(case["rows_per_pass"]) < 4200]


def body_of(case):
    fixed = {"max_tokens": case["canvas"], "ignore_eos": True, "return_token_ids": True}
    return {"prompt": case["prompt_ids"]} | request_fields(case) | fixed


def stream_trace(server, body, on_piece=lambda: None):
    """The ids, commit passes and pass count of a streamed reply, joined from its pieces."""
    token_ids, commit_passes, passes = [], [], None
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    with server.client.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                assert "error" not in event, event
                for choice in event["choices"]:
                    token_ids += choice.get("token_ids") or []
                    commit_passes += choice.get("commit_passes") or []
                    on_piece()
                passes = event["usage"]["forward_passes"] if event.get("usage") else passes
    return token_ids, commit_passes, passes


@contextmanager
def oracle_load(server, cases):
    """Stream every case at once while the block runs, then require the oracle's trace of each."""
    with ThreadPoolExecutor(len(cases)) as threads:
        replies = [threads.submit(stream_trace, server, body_of(case)) for case in cases]
        yield replies
        wrong = [
            case["id"]
            for case, reply in zip(cases, replies, strict=True)
            if reply.result() != (case["canvas_ids"], case["commit_pass"], case["passes"])
        ]
    assert wrong == [], server.log
    wait_until(server.is_idle, "every page to be free")


def workers(server, state="ready", role=None):
    return [w for w in server.cluster()["workers"] if w["state"] == state and role in (None, w["role"])]


def busy_worker(server, role=None):
    """Wait for a worker that holds pages."""

    def find():
        return next((w for w in workers(server, role=role) if w["free_pages"] < w["total_pages"]), None)

    return wait_until(find, f"a busy {role or ''} worker")


def signal_worker(server, worker, number):
    """Only ever a child of the server that this test started."""
    assert worker["pid"] in [
        child.pid for child in psutil.Process(server.process.pid).children(recursive=True)
    ]
    os.kill(worker["pid"], number)


@contextmanager
def frozen(server, worker):
    signal_worker(server, worker, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_worker(server, worker, signal.SIGCONT)


def wait_for_replacement(server, worker, count):
    def replaced():
        ready = workers(server)
        return len(ready) == count and worker["id"] not in [other["id"] for other in ready]

    wait_until(replaced, "the worker to be replaced", START_POLL_S)
    assert not is_running(worker["pid"])


def in_every_worker(folder, code, module="worker"):
    """An environment in which each launched worker, or each "follower", runs `code` before anything else."""
    (folder / "sitecustomize.py").write_text(
        f"import os, sys, time\nif 'sangam.cluster.{module}' in sys.orig_argv:\n"
        + indent(dedent(code), "    ")
    )
    paths = [str(folder), str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@contextmanager
def joined_worker(address, *arguments, token=TOKEN, env=None):
    """A `sangam worker` process; its `log()` gives what it has printed."""
    command = [*SANGAM, "worker", "--join", address, "--device", "cpu", *map(str, arguments)]
    with tempfile.NamedTemporaryFile("w+") as log:
        variables = environment({"SANGAM_CLUSTER_TOKEN": token, "OMP_NUM_THREADS": "1"} | (env or {}))
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=subprocess.STDOUT)
        process.log = lambda: Path(log.name).read_text()
        try:
            yield process
        finally:
            process.kill()
            process.wait()
