"""--deterministic in bfloat16, on a worker that joins, through a hand-off, and after a worker's death."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from clusters import TOKEN, joined_worker, workers
from method_engines import GOLDEN
from servers import Server, free_port, wait_until

from sangam.cluster.messages import Ready
from sangam.cluster.requirements import Requirements
from sangam.core.scheduling.capacity import Capacity
from sangam.core.settings import Settings

FIELDS = {"max_tokens": 48, "temperature": 0.8, "logprobs": 2, "ignore_eos": True}
BODIES = [FIELDS | {"prompt": list(range(3, 40 + 9 * seed)), "seed": seed} for seed in range(3)]


def test_the_same_logprobs_wherever_a_reply_runs():
    port = free_port()
    flags = "--deterministic", "--dtype", "bfloat16", "--page-size", 16, "--cluster-port", port

    def ask(body):
        return server.client.post("/v1/completions", json=body).raise_for_status().json()["choices"]

    with Server(GOLDEN / "sdar", *flags, "--layout", "1P", env={"SANGAM_CLUSTER_TOKEN": TOKEN}) as server:
        expected = list(map(ask, BODIES))
        with (
            joined_worker(f"127.0.0.1:{port}", "--role", "decode") as decoder,
            ThreadPoolExecutor(3) as threads,
        ):
            wait_until(lambda: workers(server, role="decode"), "the worker to join")
            replies = threads.map(ask, BODIES)
            wait_until(lambda: workers(server, role="decode")[0]["steps"] > 12, "the worker to decode")
            decoder.kill()
            assert list(replies) == expected


def test_a_worker_that_rounds_differently_is_refused():
    capacity = Capacity(pages=8, page_size=16, slots=1, token_budget=1, max_length=64)
    first = Ready(capacity, "cpu", "bfloat16", "", "", [], [], arithmetic="a CPU")
    for deterministic in (False, True):
        requirements = Requirements(Settings(deterministic=deterministic), 64)
        requirements.first = first
        assert requirements.unmet_by(first, True, True) is None
        reason = requirements.unmet_by(replace(first, arithmetic="a GPU"), True, True)
        assert reason == (
            "it has a GPU, and --deterministic needs the server's: a CPU" if deterministic else None
        )
