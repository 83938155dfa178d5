"""Faults that could leave a server up and useless: dead threads, deaf workers and logs that nobody reads."""

import contextlib
import os
import random
import re
import signal
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import httpx
import psutil
import pytest
from clusters import FLAGS, body_of, in_every_worker, oracle_load, short_cases, signal_worker, workers
from oracle_requests import ENDLESS
from servers import PATIENCE_S, SANGAM, TINY_LLADA, Server, environment, free_port, is_running, wait_until

CASES = short_cases()
DRAW = random.Random(0)
WORDS = ["".join(DRAW.choices(string.ascii_lowercase, k=60)) for _ in range(4000)]
LARGE_GRAMMAR = f"start: /{'|'.join(WORDS)}/"

# A file in `traps` holds a statement, which the next call of the method of that name runs first.
TRAPS = """
import os, sys, time
from pathlib import Path

traps = Path(__file__).parent

def trap(kind, name):
    method = getattr(kind, name)
    def trapped(*arguments, **keywords):
        if (traps / name).exists():
            statement = (traps / name).read_text()
            (traps / name).unlink()
            exec(statement)
        return method(*arguments, **keywords)
    setattr(kind, name, trapped)

if "sangam.cluster.worker" in sys.orig_argv:
    from sangam.cluster.compiling import CompileFirst
    from sangam.cluster.wire import Codec
    from sangam.text.grammar import Grammars

    trap(CompileFirst, "put")
    trap(Grammars, "compile")
    decode, put, copies = Codec.decode, CompileFirst.put, {}

    def counting_bytes(self, body):
        with open(traps / "bytes", "a") as log:
            print(len(body), file=log)
        return decode(self, body)

    def counting_copies(self, command):
        if hasattr(command, "state") and (grammar := command.state.decoding.grammar):
            copies[id(grammar)] = grammar
            (traps / "copies").write_text(str(len(copies)))
        put(self, command)

    Codec.decode, CompileFirst.put = counting_bytes, counting_copies
elif "serve" in sys.orig_argv:
    from sangam.cluster import supervisor
    from sangam.cluster.cluster import Cluster
    from sangam.cluster.grammars import SentGrammars
    from sangam.cluster.members import Members

    trap(Members, "add")
    # As after many crashes, and as if starting a worker took nearly all of --no-worker-timeout.
    supervisor._GROWTH = supervisor._LONGEST_DELAY = supervisor._STABLE_AFTER = 10**4
    Cluster._start_up_s = property(lambda _: 99.5, lambda *_: None)
    shorten = SentGrammars.shorten

    def failing_once(self, message):
        if hasattr(message, "state") and (traps / "send").exists():
            (traps / "send").unlink()
            raise MemoryError
        return shorten(self, message)

    SentGrammars.shorten = failing_once
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    traps = tmp_path_factory.mktemp("traps")
    (traps / "sitecustomize.py").write_text(TRAPS)
    path = os.pathsep.join(filter(None, [str(traps), os.environ.get("PYTHONPATH")]))
    with Server(*FLAGS, "--no-worker-timeout", 100, env={"PYTHONPATH": path}) as server:
        server.traps = traps
        yield server


def set_trap(server, name, statement=""):
    (server.traps / "next").write_text(statement)
    (server.traps / "next").rename(server.traps / name)


def words_written(server, **fields):
    body = {"prompt": [1], "grammar": LARGE_GRAMMAR, "max_tokens": 4, "block_length": 2} | fields
    texts = [choice["text"] for choice in server.client.post("/v1/completions", json=body).json()["choices"]]
    assert all(text and any(word.startswith(text) for word in WORDS) for text in texts)
    return texts


def test_a_large_grammar_is_sent_once_and_its_slow_compile_is_not_deafness(server):
    [worker] = workers(server)
    set_trap(server, "compile", "time.sleep(5.5)")  # longer than --worker-timeout
    assert len(words_written(server, n=128)) == 128
    words_written(server)
    assert 1 < sum(map(int, (server.traps / "bytes").read_text().split())) / len(LARGE_GRAMMAR) < 2
    assert (server.traps / "copies").read_text() == "1"
    assert workers(server)[0]["id"] == worker["id"]


def test_a_death_in_the_compiling_thread_ends_the_worker_and_the_next_gets_the_grammar(server):
    undisturbed, [worker] = words_written(server), workers(server)
    set_trap(server, "compile", "raise SystemExit('in the compiler')")
    assert words_written(server) == undisturbed
    assert not is_running(worker["pid"])
    assert "SystemExit: in the compiler" in server.log


def test_a_death_in_the_reading_thread_ends_the_worker_and_the_restart_comes_before_the_503(server):
    [worker] = workers(server)
    set_trap(server, "put", "raise MemoryError")
    with oracle_load(server, CASES[:2]):
        pass
    assert not is_running(worker["pid"])
    assert re.search(r"its thread sangam-reader died:\n.*\nMemoryError", server.log, re.DOTALL)
    assert float(re.search(rf"Replacing worker {worker['id']} in (\S+) s", server.log)[1]) < 0.5


def test_a_worker_that_beats_but_does_not_read_is_replaced(server):
    [worker] = workers(server)
    set_trap(server, "put", "time.sleep(1000)")
    with oracle_load(server, CASES[:2]):
        wait_until(lambda: server.health() == 503, "/health to tell")
    assert f"Worker {worker['id']} read no commands for 4 s" in server.log
    assert not is_running(worker["pid"])


def test_commands_that_could_not_be_sent_are_replayed(server):
    set_trap(server, "send")
    with oracle_load(server, CASES[:1]):
        pass
    assert "Commands could not be sent" in server.log


def test_the_server_exits_when_one_of_its_tasks_dies(server):
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(server.client.post, "/v1/completions", json={"prompt": [1]} | ENDLESS)
        wait_until(lambda: server.cluster()["active"], "the request")
        set_trap(server, "add", "raise MemoryError('in the supervisor')")
        signal_worker(server, workers(server)[0], signal.SIGKILL)
        assert reply.result().status_code == 503
    assert server.process.wait(PATIENCE_S) == 1
    assert "MemoryError: in the supervisor" in server.log


@pytest.fixture
def full_pipe():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n")
    os.set_blocking(writing, True)
    with open(reading, "rb") as reader, open(writing, "wb") as writer:
        yield reader, writer


def test_a_pipe_that_nobody_reads_stops_neither_serving_nor_stopping(tmp_path, full_pipe):
    noise = """
        import logging, traceback, warnings
        from sangam.core.scheduling.scheduler import Scheduler
        schedule = Scheduler.schedule
        def noisy(self):
            print("out", flush=True)
            logging.getLogger("asyncio").error("logged")
            warnings.warn(str(time.time()))
            traceback.print_stack()
            if sys.platform == "linux":
                import ctypes
                ctypes.CDLL(None).write(2, b"native", 6)
            return schedule(self)
        Scheduler.schedule = noisy
    """
    env = in_every_worker(tmp_path, noise)
    port, (_, pipe) = free_port(), full_pipe
    command = [*SANGAM, "serve", *TINY_LLADA, *map(str, ("--port", port, "--device", "cpu", *FLAGS))]
    process = subprocess.Popen(command, stdout=pipe, stderr=pipe, env=environment(env))
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_S, trust_env=False)

    def healthy():
        with contextlib.suppress(httpx.ConnectError):
            return client.get("/health").status_code == 200

    try:
        wait_until(healthy, "the server", 0.1)
        assert client.get(
            "/health", headers={"Upgrade": "x", "Connection": "Upgrade"}
        ).is_success  # is logged
        [choice] = client.post("/v1/completions", json=body_of(CASES[0])).json()["choices"]
        assert choice["token_ids"] == CASES[0]["canvas_ids"]
        [worker] = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait(PATIENCE_S) == 0
        assert not is_running(worker.pid)
        assert os.get_blocking(pipe.fileno())  # other programs may be writing to it
    finally:
        client.close()
        process.kill()
        process.wait()


def guarded(script, **streams):
    head = "import sys, threading, time\nfrom sangam.cluster.process import *\nguard_process()\n"
    return subprocess.Popen([sys.executable, "-c", head + dedent(script)], env=environment(), **streams)


@pytest.mark.parametrize(
    ("ending", "status"),
    [("", 0), ("exit_now(3)", 3), ("threading.Thread(target=sys.exit).start(); time.sleep(1000)", 1)],
)
def test_a_process_exits_with_its_pipe_full_and_otherwise_loses_no_line(full_pipe, ending, status):
    script = f"for line in range(5000): print(line, file=sys.stderr)\n{ending}"
    stuck, read = guarded(script, stderr=full_pipe[1]), guarded(script, stderr=subprocess.PIPE, text=True)
    assert read.communicate(timeout=PATIENCE_S)[1].splitlines()[:5000] == list(map(str, range(5000)))
    assert (stuck.wait(PATIENCE_S), read.returncode) == (status, status)


def test_lines_beyond_the_queue_are_dropped_whole_and_counted(full_pipe):
    reader, pipe = full_pipe
    script = """
        for _ in range(3000): print("x" * 999, file=sys.stderr)
        print("done", flush=True)
        sys.stdin.read()
    """
    with guarded(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=pipe) as process:
        process.stdout.readline()
        kept = 0
        while not (line := reader.readline()).startswith(b"sangam"):
            kept += line == b"x" * 999 + b"\n"
    assert 0 < kept < 1100
    assert f"{3000 - kept} lines were dropped" in line.decode()


LOOP_DIES = """
import logging, sys, threading, time
import psutil
from sangam import LLM, SamplingParams, UnavailableError

def setup():
    loggers = logging.root, logging.getLogger("sangam")
    return sys.stdout, sys.stderr, threading.excepthook, [(one.level, one.handlers[:]) for one in loggers]

def kill_the_loop():
    while not llm._llm.status()["active"]:
        time.sleep(0.01)
    llm._loop._loop.call_soon_threadsafe(sys.exit)

before = setup()
with LLM(sys.argv[1], device="cpu") as llm:
    assert setup() == before
    threading.Thread(target=kill_the_loop).start()
    for _ in range(2):
        try:
            llm.generate([1], SamplingParams(gen_length=960, steps=960, ignore_eos=True, n=64))
        except UnavailableError as error:
            print(error)
assert not psutil.Process().children()
"""


def test_llm_leaves_logging_alone_and_fails_its_calls_if_its_loop_dies():
    command = [sys.executable, "-c", LOOP_DIES, TINY_LLADA[0]]
    result = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=PATIENCE_S)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["the model's event loop has died: SystemExit()"] * 2
