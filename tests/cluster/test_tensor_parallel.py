"""Workers of several ranks, as real processes: they give the tokens of one rank, and live and die as one."""

import signal

import psutil
import pytest
from clusters import (
    FLAGS,
    TOKEN,
    body_of,
    busy_worker,
    in_every_worker,
    joined_worker,
    oracle_load,
    short_cases,
    signal_worker,
    wait_for_replacement,
    workers,
)
from engines import DEVICES
from oracle_requests import FOLDERS
from servers import PATIENCE_S, Server, free_port, is_running, wait_until

from sangam import LLM, ConfigError, SamplingParams
from sangam.cluster.ranks import Follower

CASES = short_cases("tiny-dream")
TWO_RANKS = (FOLDERS["tiny-dream"], *FLAGS, "--tensor-parallel-size", 2)
# The file `trap` holds a statement, which the next follower to get a step runs in its reading thread.
TRAP = """
import pickle
from multiprocessing.connection import Connection
from pathlib import Path

folder = Path(__file__).parent

def recv(self):
    message = pickle.loads(pickled := self.recv_bytes())
    if isinstance(message, tuple) and message[0] == "launch":
        with open(folder / "bytes", "a") as log:
            print(len(pickled), file=log)
        try:
            own = (folder / "trap").rename(folder / str(os.getpid()))
        except FileNotFoundError:
            return message
        exec(own.read_text())
    return message

Connection.recv = recv
"""


@pytest.fixture(scope="module", params=DEVICES)
def disaggregated(request, tmp_path_factory):
    traps = tmp_path_factory.mktemp("traps")
    flags = (
        "--layout",
        "1P1D",
        "--device",
        request.param,
        "--step-timeout",
        8 if request.param == "cpu" else 30,
    )
    with Server(*TWO_RANKS, *flags, env=in_every_worker(traps, TRAP, "follower")) as server:
        server.traps = traps
        yield server
        pids = [pid for worker in workers(server) for pid in worker["pids"]]
    wait_until(lambda: not any(map(is_running, pids)), "every rank to end")
    assert server.log.count("Traceback") == server.log.count("MemoryError")


def test_kv_moves_rank_to_rank(disaggregated):
    with oracle_load(disaggregated, CASES[::2]):
        pass
    for worker in workers(disaggregated):
        assert worker["steps"] > 0
        assert worker["pids"] == [
            worker["pid"],
            *(one.pid for one in psutil.Process(worker["pid"]).children()),
        ]
        assert len(worker["pids"]) == 2
    links = disaggregated.client.get("/cluster").json()["kv_links"]
    transport = "gloo" if worker["device"] == "cpu" else "ipc"
    assert [(link["rank"], link["transport"]) for link in links] == [(0, transport), (1, transport)]
    assert "sangam_replays_total 0.0" in disaggregated.client.get("/metrics").text


def test_grammars_and_scores_need_only_rank_0(disaggregated):
    (disaggregated.traps / "bytes").write_text("")
    grammar = f'start: "a cat" // {"padding " * 10_000}'
    body = body_of(CASES[0]) | {"ignore_eos": False, "grammar": grammar, "logprobs": 1}
    [choice] = disaggregated.client.post("/v1/completions", json=body).json()["choices"]
    assert choice["text"] == "a cat"
    assert max(map(int, (disaggregated.traps / "bytes").read_text().split())) < len(grammar)


@pytest.mark.parametrize(
    ("role", "rank", "signals", "cause"),
    [
        ("decode", 1, [signal.SIGKILL], "rank 1 was ended by a signal"),
        ("prefill", 1, [signal.SIGSTOP], "rank 1 sent no heartbeat"),
        ("decode", 0, [signal.SIGKILL], "Replacing worker"),
        ("prefill", 1, [signal.SIGTERM, signal.SIGINT], "is draining"),
    ],
)
def test_the_fate_of_one_rank_is_the_workers(disaggregated, role, rank, signals, cause):
    logged = len(disaggregated.log)
    with oracle_load(disaggregated, CASES[::3]):
        worker = busy_worker(disaggregated, role)
        for number in signals:
            signal_worker(disaggregated, {"pid": worker["pids"][rank]}, number)
    wait_for_replacement(disaggregated, worker, 2)
    wait_until(lambda: not any(map(is_running, worker["pids"])), "every rank to end")
    assert cause in disaggregated.log[logged:]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("raise MemoryError", "rank 1 exited with status 1"),
        (
            "import sangam.engine.runner as runner; runner.Runner.launch = lambda *_: time.sleep(1000)",
            "was stuck in one step",
        ),
    ],
    ids=["its reading thread dies", "it beats but hangs in a step"],
)
def test_a_rank_that_stays_up_and_useless_ends_its_worker(disaggregated, statement, cause):
    logged, before = len(disaggregated.log), workers(disaggregated)
    (disaggregated.traps / "next").write_text(statement)
    (disaggregated.traps / "next").rename(disaggregated.traps / "trap")
    with oracle_load(disaggregated, CASES[:2]):
        pass
    [worker] = [one for one in before if (disaggregated.traps / str(one["pids"][1])).exists()]
    wait_for_replacement(disaggregated, worker, 2)
    wait_until(lambda: not any(map(is_running, worker["pids"])), "every rank to end")
    assert cause in disaggregated.log[logged:]


def test_a_rank_that_waits_for_its_model_is_not_taken_for_hung():
    follower = Follower(1)
    try:
        for _ in range(3):
            assert follower._pipe.poll(PATIENCE_S)
            assert follower._pipe.recv() is None
    finally:
        follower.process.kill()
        follower.process.wait()


@pytest.mark.parametrize("victim", ["rank", "server"])
def test_a_death_while_loading_leaves_nothing_behind(tmp_path, victim):
    slow = "import sangam.models.weights as weights; weights.Weights.load = lambda *_: time.sleep(1000)"
    env = in_every_worker(tmp_path, slow, "follower") | {"TMPDIR": str(tmp_path)}
    with Server(*TWO_RANKS, env=env, wait=False) as server:
        wait_until(lambda: server.health() and "loading weights" in server.log, "rank 0 to load", 0.1)
        ranks = psutil.Process(server.process.pid).children(recursive=True)
        (ranks[1] if victim == "rank" else server.process).kill()
        status = server.process.wait(PATIENCE_S)
        wait_until(lambda: not any(is_running(rank.pid) for rank in ranks), "every rank to end")
    assert list(tmp_path.glob("sangam-*")) == []
    if victim == "rank":
        assert status == 1
        assert "sangam: error: rank 1 was ended by a signal" in server.log


def test_a_worker_that_joins_has_as_many_ranks():
    port = free_port()
    with (
        Server(*TWO_RANKS, "--layout", "1P", "--cluster-port", port, "--cluster-token", TOKEN) as server,
        joined_worker(f"127.0.0.1:{port}", "--role", "decode"),
    ):
        [joined] = wait_until(lambda: workers(server, role="decode"), "the worker to join")
        assert len(joined["pids"]) == 2
        with oracle_load(server, CASES[:4]):
            pass
        assert workers(server, role="decode")[0]["steps"] > 0


def test_four_ranks_in_python_with_a_seed():
    def replies(size):
        with LLM(FOLDERS["tiny-dream"], device="cpu", tensor_parallel_size=size) as llm:
            return llm.generate(
                CASES[0]["prompt_ids"], SamplingParams(max_tokens=32, temperature=1, seed=1, n=3)
            )

    assert replies(4) == replies(1)


def test_a_size_that_does_not_divide_the_model_is_refused_before_any_worker_starts():
    with pytest.raises(ConfigError, match=r"these sizes do: 1, 2, 4$"):
        LLM(FOLDERS["tiny-dream"], device="cpu", tensor_parallel_size=3)
