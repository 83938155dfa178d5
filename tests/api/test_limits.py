"""Clients that stall, flood or send slow grammars, and what they leave of the server for others."""

import contextlib
import itertools
import json
import resource
import select
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from unittest.mock import Mock

import psutil
import pytest
from clusters import signal_worker, wait_for_replacement
from observing import Scrape, logged
from oracle_requests import ENDLESS
from servers import PATIENCE_S, Server, wait_until

from sangam.prepare.grammar.compile_queue import THREADS
from sangam.protocol.bodies import MAX_BODY_BYTES
from sangam.server import connections
from sangam.server.connections import MAX_STALLED_BYTES, MAX_UNFINISHED_BYTES, STALL_S, ConnectionLimits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's prlimit and socket options")

COMPLETIONS = "/v1/completions"
READ_TIMEOUT_S, REQUEST_TIMEOUT_S, KEEP_ALIVE_S, MAX_PENDING = 1, 2, 3, 2
LIVE = b"GET /live HTTP/1.1\r\nHost: x\r\n\r\n"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tmp_path_factory.mktemp("limits")


@pytest.fixture(scope="module")
def servers(files):
    flags = ["--read-timeout", READ_TIMEOUT_S, "--request-timeout", REQUEST_TIMEOUT_S]
    flags += ["--keep-alive-timeout", KEEP_ALIVE_S]
    with (
        Server(*flags, "--request-log", files / "requests.jsonl", wait=False) as hasty,
        Server("--max-pending", MAX_PENDING) as patient,
    ):
        hasty.client.headers["Connection"] = "close"  # or the server might, just as the client reuses it
        wait_until(lambda: hasty.health() == 200, "the server to be ready")
        yield hasty, patient
    assert "Traceback" not in hasty.log + patient.log


@pytest.fixture
def hasty(servers):
    return servers[0]


@pytest.fixture
def patient(servers):
    return servers[1]


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(server, data=b""):
            connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE_S)
            stack.enter_context(connection).sendall(data)
            return connection

        yield connect


def head(length, extra="", path=COMPLETIONS):
    return f"POST {path} HTTP/1.1\r\nHost: x\r\n{extra}Content-Length: {length}\r\n\r\n".encode()


def post(fields, path=COMPLETIONS):
    body = json.dumps(fields).encode()
    return head(len(body), path=path) + body


def response_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response


def answer(connection):
    """The status, and the error's code."""
    response = response_on(connection)
    return response.status, json.loads(response.read()).get("error", {}).get("code")


def test_every_kind_of_stall_is_closed_and_no_reply_is_cut(hasty, files, connect):
    """The cases share one wait. The two long replies last until --request-timeout."""
    replying = connect(hasty, post(ENDLESS | {"prompt": [1]}) + LIVE[:20])
    streaming = connect(hasty, post(ENDLESS | {"prompt": [1], "stream": True}))
    chunked = b"POST /tokenize HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"
    halves = [LIVE[:20], b"\r\n", head(9, "X-Request-Id: half\r\n") + b"{", chunked]
    unfinished, silent = [connect(hasty, data) for data in halves], connect(hasty)
    anthropic = connect(hasty, head(9, path="/v1/messages"))
    idle, again, reused = (connect(hasty, LIVE) for _ in range(3))
    early, early_then_whole = (connect(hasty, head(2, path="/nowhere")) for _ in range(2))
    answered = (idle, again, reused, early, early_then_whole)
    assert [answer(each)[0] for each in answered] == [200, 200, 200, 404, 404]
    for connection, data in ((again, LIVE[:20]), (early, b"{"), (early_then_whole, b"{}")):
        connection.sendall(data)
    assert {answer(each) for each in (*unfinished, again)} == {(408, "read_timeout")}
    reused.sendall(LIVE)  # it has been idle for longer than --read-timeout
    assert answer(reused) == (200, None)
    assert json.load(response_on(anthropic))["type"] == "error"

    assert (answer(replying), answer(replying)) == ((504, "timeout"), (408, "read_timeout"))
    stream = response_on(streaming).read()
    assert b"--request-timeout" in stream and stream.endswith(b"data: [DONE]\n\n")
    assert {each.recv(1) for each in (*unfinished, again, silent, idle, early, early_then_whole)} == {b""}
    assert [logged(files, "half")[name] for name in ("status", "code")] == [408, "read_timeout"]


def test_a_trickle_does_not_extend_the_deadline(hasty, connect):
    trickling = {connect(hasty, start) for start in (LIVE[:-2] + b"Cookie: ", head(10**6))}
    began = time.monotonic()
    while trickling:
        assert time.monotonic() - began < PATIENCE_S
        for connection in select.select(trickling, [], [], READ_TIMEOUT_S / 10)[0]:
            assert answer(connection) == (408, "read_timeout")
            trickling.remove(connection)
        for connection in trickling:
            with contextlib.suppress(ConnectionError):  # it may have just been closed, with its answer unread
                connection.sendall(b" ")


@pytest.fixture(scope="module", autouse=True)
def deaf_client(servers):
    """It begins here, so that its long wait passes during other tests."""
    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        reader.connect(("127.0.0.1", servers[0].port))
        reader.sendall(post({"prompt": "\u4e00" * 400_000}, "/tokenize"))  # more than the buffers hold
        assert reader.recv(12) == b"HTTP/1.1 200"
        yield reader


def test_a_flood_of_stalled_uploads_spares_an_older_one_that_is_small(patient, connect):
    slow, silent = connect(patient, post({"prompt": "a"}, "/tokenize")[:-1]), connect(patient)
    nearly_whole = head(MAX_BODY_BYTES, path="/tokenize") + b'{"prompt": "a"'.ljust(MAX_BODY_BYTES - 1)
    uploads = [connect(patient, nearly_whole) for _ in range(MAX_UNFINISHED_BYTES // MAX_BODY_BYTES + 4)]
    assert {answer(each) for each in uploads[:4]} == {(503, "too_many_uploads")}
    for connection, rest in ((uploads[-1], b"}"), (slow, b"}"), (silent, LIVE)):
        connection.sendall(rest)
        assert answer(connection) == (200, None)


def test_stalled_uploads_give_way_sooner_than_those_that_keep_sending(monkeypatch):
    clock, limits, size = Mock(), ConnectionLimits(55), MAX_STALLED_BYTES // 2
    monkeypatch.setattr(connections, "time", clock)
    sending, *stalled = uploads = [Mock() for _ in range(4)]
    for now, heard, dropped in ((0, uploads, 0), (STALL_S - 1, [], 0), (STALL_S + 1, [sending], 3)):
        clock.monotonic.return_value = now
        for upload in heard:
            limits.expect(upload, size)
        limits.enforce()
        assert (sending.refuse.called, sum(one.refuse.called for one in stalled)) == (False, dropped)


def test_a_body_that_is_refused_takes_no_room(patient, connect):
    upload = connect(patient, post({"prompt": "a"}, "/tokenize")[:-1])
    refused = connect(patient, head(4 * MAX_UNFINISHED_BYTES))
    assert answer(refused) == (413, "request_too_large")
    for _ in range(2 * MAX_UNFINISHED_BYTES // 2**20):
        refused.sendall(bytes(2**20))
    assert select.select([refused], [], [], 0.2)[0] == []  # the limit is applied every 0.1 s
    upload.sendall(b"}")
    assert answer(upload) == (200, None)


def new_grammar(slow=False):
    return {"prompt": [1], "max_tokens": 4, "guided_regex": f"x{next(_numbers)}" + "(a{100}){100}" * slow}


def test_at_the_limit_of_open_files_open_connections_lack_nothing(patient, connect):
    [worker], log = patient.cluster()["workers"], patient.log  # this opens the client's connection
    before = resource.prlimit(patient.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(patient.process.pid, resource.RLIMIT_NOFILE, (128, before[1]))
    try:
        answers = [answer(each) for each in [connect(patient, LIVE) for _ in range(200)]]
        assert set(answers) == {(200, None), (503, "too_many_connections")}
        assert patient.client.post(COMPLETIONS, json=new_grammar()).status_code == 200
        signal_worker(patient, worker, signal.SIGKILL)
        wait_for_replacement(patient, worker, 1)
        assert patient.client.post(COMPLETIONS, json=new_grammar()).status_code == 200
        refused = Scrape(patient)("dropped_connections_total", code="too_many_connections")
        assert refused == answers.count((503, "too_many_connections"))
        assert patient.log.removeprefix(log).count("open files") == 1
    finally:
        resource.prlimit(patient.process.pid, resource.RLIMIT_NOFILE, before)


def trials(server):
    found = []
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.Error):
            if "".join(child.cmdline()).endswith("trial.py"):
                found.append(child)
    return found


@contextlib.contextmanager
def compilers_stuck(server, connect):
    """Each thread of the queue waits for a trial process that has been stopped."""
    for _ in range(THREADS):
        connect(server, post(new_grammar(slow=True)))
    stuck = wait_until(lambda: len(found := trials(server)) == THREADS and found, "the trials", 0.005)
    try:
        for trial in stuck:
            trial.suspend()
        yield
    finally:
        for trial in stuck:
            trial.resume()
        psutil.wait_procs(stuck, PATIENCE_S)


def wait_for_pending(server, count):
    wait_until(lambda: server.cluster()["pending"] == count, f"{count} requests to be pending")


def test_the_compile_queue_is_bounded_and_holds_up_no_known_grammar(patient, connect):
    known = new_grammar()
    assert patient.client.post(COMPLETIONS, json=known).status_code == 200
    with compilers_stuck(patient, connect):
        leaving, staying = (
            connect(patient, post(new_grammar(slow=True))),
            connect(patient, post(new_grammar())),
        )
        wait_for_pending(patient, THREADS + MAX_PENDING)
        assert answer(connect(patient, post(new_grammar()))) == (429, "overloaded")
        assert patient.client.post(COMPLETIONS, json=known).status_code == 200
        leaving.close()
        wait_for_pending(patient, THREADS + 1)
    assert answer(staying) == (200, None)
    assert trials(patient) == []  # the slow grammar of the client that left was never begun


def test_the_wait_for_a_grammar_counts_towards_the_timeout(hasty, connect):
    with compilers_stuck(hasty, connect):
        assert answer(connect(hasty, post(new_grammar()))) == (504, "timeout")


@pytest.mark.parametrize("name", ["TERM", "KILL", "INT", "SEGV", "BUS", "ABRT", "XCPU"])
def test_a_signal_to_the_trial_is_no_verdict(patient, name):
    body = new_grammar()
    with ThreadPoolExecutor(1) as pool:
        response, signalled = pool.submit(patient.client.post, COMPLETIONS, json=body), set()
        while not response.done():
            for trial in set(trials(patient)) - signalled:
                with contextlib.suppress(psutil.NoSuchProcess):
                    trial.send_signal(signal.Signals[f"SIG{name}"])
                signalled.add(trial)
    assert signalled
    assert response.result().status_code in (503, 200)  # the second, if the signal was blocked or late
    assert patient.client.post(COMPLETIONS, json=body).status_code == 200


def test_a_client_that_reads_nothing_is_dropped(hasty, deaf_client):
    front, address = psutil.Process(hasty.process.pid), deaf_client.getsockname()
    wait_until(lambda: address not in [each.raddr for each in front.net_connections()], "a drop", 0.1)


def test_a_stopping_server_waits_for_grammars(patient, connect):
    """This stops the server, so it comes last."""
    with compilers_stuck(patient, connect):
        waiting, stalled = connect(patient, post(new_grammar())), connect(patient, head(9))
        wait_for_pending(patient, THREADS + 1)
        patient.process.terminate()
        assert select.select([waiting, stalled], [], [], 5.5)[0] == []  # longer than stalled clients get
        stalled.close()
    assert answer(waiting) == (200, None)
    assert patient.process.wait(PATIENCE_S) == 0
