"""On real processes, no request waits for all of another, for a suspect, or for newer ones."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from clusters import body_of, frozen, in_every_worker, short_cases, stream_trace, workers
from prometheus_client.parser import text_string_to_metric_families
from servers import Server, wait_until

FLAGS = ("--dtype", "float32", "--page-size", 16, "--max-num-seqs", 4, "--worker-timeout", 120)
CHOICES = 1024


def blocks(count, prompt=(1,)):
    """Each block is a prefill and one decode."""
    sizes = {"max_tokens": 2 * count, "gen_length": 2 * count, "block_length": 2, "steps": 2 * count}
    return {"prompt": prompt, "ignore_eos": True} | sizes


def complete(server, body):
    return server.client.post("/v1/completions", json=body).raise_for_status().json()


def unfinished(server):
    status = server.cluster()
    return status["pending"] + status["active"]


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(one.value for one in samples if (one.name, one.labels) == (f"sangam_{name}", labels))


@contextmanager
def many_choices(server):
    """One request of 1,024 choices, each one block of 16 passes. It is cancelled afterwards."""
    body = {"prompt": [[1]] * 8, "n": CHOICES // 8, "ignore_eos": True, "stream": True}
    sizes = dict.fromkeys(("max_tokens", "gen_length", "block_length", "steps"), 16)
    with server.client.stream("POST", "/v1/completions", json=body | sizes) as response:
        assert response.status_code == 200
        yield
    wait_until(server.is_idle, "the choices to be cancelled")


@pytest.fixture(scope="module")
def lone():
    with Server("--ordering", "fewest-blocks", *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """Files in `traps` fail a transfer, and make a prompt of 13, 13 kill its worker or hold it up."""
    traps = tmp_path_factory.mktemp("traps")
    code = f"""
        from pathlib import Path
        from sangam.cluster.transfer.endpoint import TransferEndpoint
        from sangam.core.messages import Fetched
        from sangam.core.scheduling.scheduler import Scheduler
        traps, fetch, schedule = Path({str(traps)!r}), TransferEndpoint.fetch, Scheduler.schedule
        def sprung(pattern):
            if trap := next(traps.glob(pattern), None):
                trap.unlink()
            return trap
        def faulty_fetch(self, transfer):
            if sprung("transfer"):
                self._report(Fetched(transfer.request, transfer.attempt, succeeded=False))
            else:
                fetch(self, transfer)
        def faulty_schedule(self):
            if any(seq.state.prompt == [13, 13] for seq in self.sequences.values()):
                if sprung("kill-*"):
                    os._exit(9)
                while (traps / "hold").exists():
                    time.sleep(0.02)
            return schedule(self)
        TransferEndpoint.fetch, Scheduler.schedule = faulty_fetch, faulty_schedule
    """
    flags = ("--layout", "1P1D", "--overflow-threshold", 1, *FLAGS)
    with Server(*flags, env=in_every_worker(traps, code)) as server:
        server.traps = traps
        yield server


def test_fewest_blocks_does_not_starve_a_long_request(lone):
    with many_choices(lone):
        complete(lone, blocks(4))
        assert unfinished(lone) > CHOICES / 4


@pytest.mark.parametrize("layout", ["lone", "split"])
def test_one_token_does_not_wait_for_1024_choices(request, layout):
    server = request.getfixturevalue(layout)
    with many_choices(server):
        complete(server, blocks(1) | {"max_tokens": 1})
        assert unfinished(server) > CHOICES / 4


def test_a_refresh_goes_ahead_of_newer_requests(split):
    [worker], endings = workers(split, role="prefill"), itertools.count()

    def ask(count):
        complete(split, blocks(count))
        return next(endings)

    with ThreadPoolExecutor(25) as threads, frozen(split, worker):
        oldest = threads.submit(ask, 12)
        wait_until(lambda: unfinished(split) == 1, "the oldest request to arrive")
        newer = [threads.submit(ask, 8) for _ in range(24)]
        wait_until(lambda: unfinished(split) == 25, "the newer ones to arrive")
    # If each refresh went to the back, all would advance together and the longest would end last.
    assert oldest.result() < max(one.result() for one in newer)


def test_after_a_failed_transfer_a_request_uses_the_prefill_worker_again(split):
    def counts():
        return metric(split, "replays_total"), metric(split, "prefill_passes_total", role="decode")

    replays, prefills = counts()
    (split.traps / "transfer").touch()
    complete(split, blocks(6))
    assert counts() == (replays + 1, prefills + 1)


def test_requests_are_served_while_a_suspect_has_a_worker(split):
    for trap in ("kill-1", "kill-2", "hold"):
        (split.traps / trap).touch()
    first = {worker["id"] for worker in workers(split)}
    with ThreadPoolExecutor() as threads:
        suspect = threads.submit(complete, split, blocks(1, [13, 13]))
        try:
            wait_until(lambda: len({one["id"] for one in workers(split)} - first) == 2, "two new workers")
            for case in short_cases()[:2]:
                assert stream_trace(split, body_of(case))[0] == case["canvas_ids"]
            assert not suspect.done()
        finally:
            (split.traps / "hold").unlink()
        assert suspect.result()["usage"]["completion_tokens"] == 2
