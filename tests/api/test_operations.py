"""What an operator sees of a running server: metrics, ids, timings, the request log and the timeline."""

import fcntl
import itertools
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from clusters import frozen, signal_worker, wait_for_replacement, workers
from observing import Scrape, events, logged
from oracle_requests import ENDLESS, STORY
from servers import PATIENCE_S, SANGAM, Server, environment, wait_until

CHECKOUT = Path(__file__).parents[2]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PARTS = ["prefill_queue_s", "prefill_s", "transfer_s", "decode_queue_s", "decode_s"]
# Two blocks of 16, each a prefill of 5 + 32 rows and three decodes of 16.
KNOWN = {"prompt": [1, 2, 3, 4, 5], "gen_length": 32, "block_length": 16, "steps": 8, "ignore_eos": True}
DECODES_FOR_EVER = ENDLESS | {"prompt": [1], "cache": "dual", "gen_length": 32, "block_length": 32}
ORIGIN = "https://app.example.com"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-a"}

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc, prlimit or pipes")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tmp_path_factory.mktemp("operations")


@pytest.fixture(scope="module")
def hybrid_server(files):
    """A prefill overflows if the prefill worker already has one."""
    flags = ["--layout", "1P1C", "--overflow-threshold", 1, "--token-budget", 40, "--kv-cache-tokens", 4096]
    flags += ["--worker-timeout", PATIENCE_S, "--api-key", "sesame", "--allowed-origins", f'["{ORIGIN}/"]']
    flags += ["--request-log", files / "requests.jsonl", "--timeline", files / "steps.json"]
    with Server(*flags) as server:
        server.client.headers["Authorization"] = "Bearer sesame"
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def hybrid(hybrid_server):
    wait_until(hybrid_server.is_idle, "earlier requests to end")
    return hybrid_server


@contextmanager
def running(server, body):
    with server.client.stream("POST", COMPLETIONS, json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        yield response


def test_a_handed_off_request_has_time_in_all_five_parts(hybrid):
    began = time.monotonic()
    timings = hybrid.client.post(COMPLETIONS, json=KNOWN).json()["usage"]["timings"]
    assert list(timings) == PARTS
    assert min(timings.values()) > 0
    assert sum(timings.values()) < time.monotonic() - began


def test_a_colocated_request_has_no_transfer_and_no_decode_queue(demo):
    timings = demo.client.post(COMPLETIONS, json=KNOWN).json()["usage"]["timings"]
    assert [part for part in PARTS if timings[part]] == ["prefill_queue_s", "prefill_s", "decode_s"]


@pytest.mark.parametrize(("role", "part"), [("prefill", "prefill_queue_s"), ("colocated", "transfer_s")])
def test_a_wait_is_charged_to_the_part_that_was_waited_for(hybrid, role, part):
    [worker] = workers(hybrid, role=role)
    prefills = Scrape(hybrid)("prefill_passes_total")
    body = KNOWN | {"stream": True, "stream_options": {"include_usage": True}}
    with frozen(hybrid, worker):
        response = hybrid.client.send(
            hybrid.client.build_request("POST", COMPLETIONS, json=body), stream=True
        )
        if role == "colocated":
            wait_until(lambda: Scrape(hybrid)("prefill_passes_total") > prefills, "the prefill")
        time.sleep(0.3)
    usage = json.loads(response.read().split(b"data: ")[-2])["usage"]
    assert usage["timings"][part] >= 0.3


def test_metrics_count_a_requests_work_exactly(hybrid):
    before = Scrape(hybrid)
    usage = hybrid.client.post(COMPLETIONS, json=KNOWN).json()["usage"]
    hybrid.client.post(COMPLETIONS, json=KNOWN | {"steps": -1})
    after = Scrape(hybrid)

    def rise(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert [rise("http_requests_total", route=COMPLETIONS, status=code) for code in ("200", "400")] == [1, 1]
    assert (rise("prompt_tokens_total"), rise("completion_tokens_total")) == (5, 32)
    assert rise("prefill_passes_total", role="prefill") == rise("steps_total", role="prefill") == 2
    assert rise("decode_passes_total", role="colocated") == rise("steps_total", role="colocated") == 6
    assert (rise("prefill_rows_total"), rise("decode_rows_total")) == (2 * 37, 6 * 16)
    assert (rise("committed_tokens_total"), rise("overflows_total")) == (32, 0)
    assert rise("request_tokens_per_pass_sum") == pytest.approx(4)
    assert rise("request_latency_seconds_count") == rise("time_to_first_token_seconds_count") == 1
    for part, seconds in usage["timings"].items():
        assert rise(f"request_{part.removesuffix('_s')}_seconds_sum") == pytest.approx(seconds, abs=1e-5)


def test_metrics_show_overflows_queues_deficit_and_kv_under_load(hybrid):
    def under_load():
        now = Scrape(hybrid)
        return now if now("deficit_tokens", role="colocated") else None

    before = Scrape(hybrid)
    [prefiller] = workers(hybrid, role="prefill")
    with frozen(hybrid, prefiller), running(hybrid, KNOWN), running(hybrid, DECODES_FOR_EVER):
        assert Scrape(hybrid)("overflows_total") == before("overflows_total") + 1
        # The decode leaves 8 tokens a step, so each of these prefills is saved up for.
        with running(hybrid, KNOWN | {"prompt": [1] * 400, "n": 128}):
            loaded = wait_until(under_load, "a deficit")
    assert loaded("deficit_tokens") < 432
    assert loaded("waiting_prefills", role="colocated") == 1
    assert loaded("requests_running") >= 2
    assert loaded("requests_waiting") > 0
    assert 0 < loaded("kv_pages_used", role="colocated") < loaded("kv_pages", role="colocated") == 4096 / 128

    gauges = ("deficit_tokens", "waiting_prefills", "requests_running", "requests_waiting", "kv_pages_used")
    wait_until(lambda: not any(map(Scrape(hybrid), gauges)), "the gauges to fall to zero")


def test_clients_cannot_add_series(hybrid):
    def series_after_asking_for(name):
        assert hybrid.client.get(f"/{name}").status_code == 404
        assert hybrid.client.get(f"/v1/models/{name}").status_code == 404
        return len(Scrape(hybrid).samples)

    Scrape(hybrid)
    assert series_after_asking_for("one") == series_after_asking_for("another")


@on_linux
def test_all_that_the_dashboard_queries_exists(hybrid):
    labels = {sample.name: {*sample.labels, "instance", "job"} for sample in Scrape(hybrid).samples}
    dashboard = json.loads((CHECKOUT / "deploy" / "grafana.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        query = target["expr"]
        selectors = re.findall(r"(\w+)\{(.*?)\}", query)
        assert len(selectors) == len(re.findall("sangam_|process_", query)) > 0, query
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        legend = re.findall(r"\{\{(\w+)", target["legendFormat"])
        for name, matchers in selectors:
            assert {*re.findall(r"(\w+)=", matchers), *grouped, *legend} <= labels[name], query


def test_the_manual_lists_every_metric_and_every_field_of_the_log(hybrid, files):
    manual = set(re.findall(r"`(\w+)`", (CHECKOUT / "docs" / "operations.md").read_text()))
    names = {
        family.name.removeprefix("sangam_") + "_total" * (family.type == "counter")
        for family in Scrape(hybrid).families
        if family.name.startswith("sangam_")
    }
    record = logged(files, hybrid.client.post(COMPLETIONS, json=KNOWN).headers["x-request-id"])
    assert (names | record.keys()) - manual == set()


def test_every_response_has_an_id_of_its_own(hybrid):
    responses = [
        hybrid.client.get("/health"),
        hybrid.client.get("/nowhere"),
        hybrid.client.get("/metrics", headers={"Authorization": "Bearer wrong"}),
        hybrid.client.post(CHAT, content="{"),
        hybrid.client.post(COMPLETIONS, json=KNOWN | {"stream": True}),
    ]
    assert [response.status_code for response in responses] == [200, 404, 401, 400, 200]
    assert len({response.headers["x-request-id"] for response in responses}) == 5


def test_a_clients_id_is_kept_only_if_it_is_harmless(hybrid, files):
    def id_for(offered):
        return hybrid.client.post(CHAT, headers={b"X-Request-Id": offered}).headers["x-request-id"]

    kept = ["0f8fad5b-d9cb-469f-a165-70867728950e", "job/7:try.2", "a" * 128]
    assert [id_for(offered.encode()) for offered in kept] == kept
    odd = [
        b"",
        b"a" * 129,
        b"=1+1",
        b"-1",
        b"@A1",
        b'a"b',
        b"a,b",
        b"a\tb",
        b"<b>",
        b"%s",
        b"a\xc2\x9b",
        b"\xff",
    ]
    replaced = list(map(id_for, odd))
    assert all(re.fullmatch("req_[0-9a-f]{32}", given) for given in replaced)
    assert {logged(files, given)["status"] for given in kept + replaced} == {400}


def test_the_log_has_the_numbers_of_usage_and_no_text(hybrid, files):
    body = {"messages": STORY, "max_tokens": 40, "n": 2, "stop": "zebra", "user": "someone"}
    response = hybrid.client.post(CHAT, json=body)
    reply, record = response.json(), logged(files, response.headers["x-request-id"])
    assert 0 < record.pop("first_token_s") <= record["latency_s"]
    assert sum(record["timings"].values()) < record.pop("latency_s")
    assert abs(record.pop("time") - reply["created"]) < PATIENCE_S
    counts = ("prompt_tokens", "completion_tokens", "forward_passes", "timings")
    assert record == {name: reply["usage"][name] for name in counts} | {
        "version": 1,
        "id": response.headers["x-request-id"],
        "route": CHAT,
        "status": 200,
        "code": None,
        "param": None,
        "traceparent": None,
        "cached_tokens": 0,
        "completion_id": reply["id"],
        "stream": False,
        "prompts": 1,
        "n": 2,
        "gen_length": 64,
        "max_tokens": 40,
        "finish_reasons": [choice["finish_reason"] for choice in reply["choices"]],
    }


def test_a_likelihood_is_logged(hybrid, files):
    body = {"prompt": [1, 2, 3], "continuation": [4, 5], "masked": [0]}
    responses = [hybrid.client.post("/v1/likelihood", json=body | more) for more in ({}, {"samples": 0})]
    records = [logged(files, response.headers["x-request-id"]) for response in responses]
    names = "route", "status", "param", "prompt_tokens", "completion_tokens", "forward_passes"
    assert [[record[name] for name in names] for record in records] == [
        ["/v1/likelihood", 200, None, 5, 0, 1],
        ["/v1/likelihood", 400, "samples", None, 0, 0],
    ]


def test_a_refusal_is_logged_without_what_it_quotes(hybrid, files):
    response = hybrid.client.post(COMPLETIONS, json={"prompt": "private", "model": "private"})
    assert "private" in response.text
    record = logged(files, response.headers["x-request-id"])
    assert (record["status"], record["prompt_tokens"], record["timings"]) == (404, None, None)
    assert "private" not in json.dumps(record) + hybrid.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_logged_as_499(hybrid, files, stream):
    body = json.dumps(DECODES_FOR_EVER | {"stream": stream})
    head = f"Host: x\r\nAuthorization: Bearer sesame\r\nX-Request-Id: left-{stream}\r\n"
    decodes = Scrape(hybrid)("decode_passes_total")
    with socket.create_connection(("127.0.0.1", hybrid.port)) as connection:
        connection.sendall(
            f"POST {COMPLETIONS} HTTP/1.1\r\n{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: Scrape(hybrid)("decode_passes_total") > decodes, "a decode")
    record = logged(files, f"left-{stream}")
    assert (record["status"], record["finish_reasons"], record["prompt_tokens"]) == (499, [None], 1)
    assert record["forward_passes"] >= 2
    assert record["timings"]["decode_s"] > 0


def test_a_log_that_is_moved_away_is_begun_again(hybrid, files):
    logged(files, hybrid.client.post(CHAT).headers["x-request-id"])
    rotated = (files / "requests.jsonl").rename(files / "requests.jsonl.1")
    old = rotated.read_text()
    logged(files, hybrid.client.post(CHAT).headers["x-request-id"])
    assert rotated.read_text() == old


def test_cors_is_off_unless_asked_for(demo):
    preflight = demo.client.options(CHAT, headers=PREFLIGHT | {"Origin": ORIGIN})
    plain = demo.client.get("/v1/models", headers={"Origin": ORIGIN})
    assert preflight.status_code == 405
    assert not [name for name in (*preflight.headers, *plain.headers) if name.startswith("access-control")]


def test_only_an_allowed_origin_may_read_responses(hybrid):
    allowed = "access-control-allow-origin"
    with httpx.Client(base_url=hybrid.url, trust_env=False) as browser:  # a preflight carries no key
        preflight = browser.options(CHAT, headers=PREFLIGHT | {"Origin": ORIGIN})
        assert (preflight.status_code, preflight.headers[allowed]) == (200, ORIGIN)
        assert "authorization" in preflight.headers["access-control-allow-headers"]
        refused = browser.post(CHAT, headers={"Origin": ORIGIN})
        assert (refused.status_code, refused.headers[allowed]) == (401, ORIGIN)
        assert "X-Request-Id" in refused.headers["access-control-expose-headers"]
        for other in ("http://app.example.com", f"{ORIGIN}.example.org", "null"):
            assert allowed not in browser.options(CHAT, headers=PREFLIGHT | {"Origin": other}).headers
            assert allowed not in hybrid.client.get("/v1/models", headers={"Origin": other}).headers


def test_the_timeline_has_every_step_in_order(hybrid, files):
    def all_steps():
        steps = events(files / "steps.json", "X")
        return steps if len(steps) == Scrape(hybrid)("steps_total") else None

    hybrid.client.post(COMPLETIONS, json=KNOWN).raise_for_status()
    steps = wait_until(all_steps, "the steps to be written")
    names = {
        e["pid"]: e["args"]["name"] for e in events(files / "steps.json", "M") if e["name"] == "process_name"
    }
    for pid in names:
        own = [step for step in steps if step["pid"] == pid]
        assert all(one["ts"] + one["dur"] <= then["ts"] for one, then in itertools.pairwise(own))

    def latest(role, count):
        [worker] = workers(hybrid, role=role)
        [pid] = [pid for pid, name in names.items() if name.startswith(f"worker {worker['id']} ({role}")]
        own = [step for step in steps if step["pid"] == pid][-count:]
        assert all(step["dur"] > 0 for step in own)
        return [(step["name"], step["args"]["prefill_rows"], step["args"]["decode_rows"]) for step in own]

    assert latest("prefill", 2) == [("prefill", 37, 0)] * 2
    assert latest("colocated", 6) == [("decode", 0, 16)] * 6
    assert any(load["args"]["kv_pages"] for load in events(files / "steps.json", "C"))


def test_a_death_shows_in_the_metrics_and_the_timeline(hybrid, files):
    [worker] = workers(hybrid, role="colocated")
    before = Scrape(hybrid)
    with running(hybrid, DECODES_FOR_EVER):
        wait_until(lambda: Scrape(hybrid)("decode_passes_total") > before("decode_passes_total"), "a decode")
        signal_worker(hybrid, worker, signal.SIGKILL)
        [death] = wait_until(lambda: events(files / "steps.json", "i"), "the exit to be written")
    wait_for_replacement(hybrid, worker, 2)
    after = Scrape(hybrid)
    assert (death["name"], death["pid"]) == ("exit", worker["id"] + 1)
    assert (after("worker_deaths_total", role="colocated"), after("replays_total")) == (1, 1)
    assert after("workers", state="ready") == 2
    assert after("steps_total") > before("steps_total")  # a dead worker's work stays counted


@on_linux
def test_a_stuck_log_and_a_full_disk_stop_nothing(tmp_path):
    pipe, timeline = tmp_path / "pipe", tmp_path / "steps.json"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as never_read:
        fcntl.fcntl(never_read, fcntl.F_SETPIPE_SZ, 4096)
        # The limit on a file's size would cut bytecode short too.
        env = {"PYTHONDONTWRITEBYTECODE": "1"}
        with Server("--request-log", pipe, "--timeline", timeline, env=env) as server:

            def generate():
                assert server.client.post(COMPLETIONS, json=KNOWN).json()["usage"]["completion_tokens"] == 32

            def limit_files_to(size):
                resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

            for _ in range(50):
                server.client.post(CHAT)
            generate()
            wait_until(lambda: len(events(timeline, "X")) == 8, "the steps to be written")
            limit_files_to(timeline.stat().st_size + 10)
            generate()
            wait_until(lambda: "--timeline is losing records: File too large" in server.log, "a warning")
            assert Scrape(server)("dropped_records_total", file="timeline") > 0
            assert len(events(timeline, "X")) == 8

            limit_files_to(resource.RLIM_INFINITY)
            generate()
            assert server.stop() == 0
    assert len(events(timeline, "X")) >= 16
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--request-log", "missing/log"], "cannot write --request-log 'missing/log': No such file"),
        (["--request-log", "one", "--timeline", "./one"], "the same file"),
        (["--allowed-origins", "app.example.com"], "such as https://app.example.com"),
    ],
)
def test_a_bad_flag_is_one_line_before_anything_loads(tmp_path, flags, cause):
    command = [*SANGAM, "serve", "--port", "0", *flags]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=60
    )
    [line] = done.stderr.splitlines()
    assert done.returncode != 0
    assert cause in line
