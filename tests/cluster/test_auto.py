"""A real server changes its workers' roles under load, and still gives the oracle's tokens."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from clusters import busy_worker, cached_cases, oracle_load, signal_worker, workers
from servers import Server, wait_until

# Two passes over a long prompt, so that nearly all its work is prefill.
HEAVY = {"prompt": [5] * 700, "max_tokens": 32, "steps": 2, "ignore_eos": True}


@contextmanager
def heavy_prefills(server, clients=12):
    stop = threading.Event()

    def send():
        texts = set()
        while not stop.is_set():
            texts.add(server.client.post("/v1/completions", json=HEAVY).json()["choices"][0]["text"])
        return texts

    with ThreadPoolExecutor(clients) as threads:
        sent = [threads.submit(send) for _ in range(clients)]
        try:
            yield
        finally:
            stop.set()
        assert len(set().union(*(one.result() for one in sent))) == 1


def metric(server, name):
    lines = server.client.get("/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"sangam_{name} "))


def test_roles_change_under_load_and_the_tokens_do_not():
    cases = cached_cases()
    with Server("--layout", "auto:3", "--dtype", "float32", "--kv-cache-tokens", 32768) as server:
        assert [worker["role"] for worker in workers(server)] == ["colocated"] * 3
        with oracle_load(server, cases) as replies, heavy_prefills(server):
            wait_until(lambda: metric(server, 'prefill_passes_total{role="prefill"}') > 5, "a prefill worker")
            assert not all(reply.done() for reply in replies)
        assert metric(server, "replays_total") == 0
        assert "WARNING" not in server.log

        def merges_under_a_light_load():
            with oracle_load(server, cases[1:2]):
                return len(workers(server, role="colocated")) == 3

        wait_until(merges_under_a_light_load, "the roles to merge")
        assert metric(server, "role_changes_total") >= 2

        with oracle_load(server, cases[6:12]), heavy_prefills(server):
            signal_worker(server, busy_worker(server, "prefill"), signal.SIGKILL)
        assert "Traceback" not in server.log
