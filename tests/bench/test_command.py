"""`sangam bench` against a real server."""

import csv
import json
import os
import pty
import subprocess

import pytest
from servers import SANGAM, Server, environment, wait_until

from sangam.bench import BenchSettings, run_bench
from sangam.bench.trace import read_trace
from sangam.core.timing import PARTS

KEY = "bench-test-key"
HEADER = "arrival_s,prompt_tokens,output_tokens\n"


@pytest.fixture(scope="module")
def request_log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "requests.jsonl"


@pytest.fixture(scope="module")
def server(request_log):
    flags = "--load-format", "dummy", "--tokens-per-pass", 2, "--api-key", KEY, "--request-log", request_log
    with Server(*flags) as server:
        yield server


@pytest.fixture
def bench(server):
    def run(*flags, key=KEY):
        command = [*SANGAM, "bench", "--url", server.url, "--api-key", key, *map(str, flags)]
        return subprocess.run(command, capture_output=True, text=True, env=environment())

    return run


@pytest.fixture
def trace(tmp_path):
    def write(rows):
        path = tmp_path / "trace.csv"
        path.write_text(HEADER + rows)
        return path

    return write


def test_open_replays_a_trace_and_accounts_for_its_work(bench, trace):
    done = bench("--trace", trace("100,20,32\n200,50,33\n300,7,96\n"), "--rate", 10, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    expected = {
        "version": 1,
        "scenario": "open",
        "completed": 3,
        "failed": 0,
        "failures": [],
        "offered_per_s": pytest.approx(10),
        "prompt_tokens": 20 + 50 + 7,
        "completion_tokens": 32 + 33 + 96,
        "forward_passes": 16 * (1 + 2 + 3),
        "requests_per_s": pytest.approx(3 / report["duration_s"]),
        "passes_per_s": pytest.approx(96 / report["duration_s"]),
    }
    assert {name: report[name] for name in expected} == expected
    assert 0 < report["latency_s"]["p50"] <= report["latency_s"]["p99"] <= report["duration_s"]
    assert 0 < report["ttft_s"]["mean"] < report["latency_s"]["mean"]
    assert "Warming up" in done.stderr
    split = {part: spent["mean"] for part, spent in report["timings"].items()}
    assert tuple(split) == PARTS
    assert min(split["prefill_s"], split["decode_s"]) > 0 == split["transfer_s"]
    assert sum(split.values()) <= report["latency_s"]["mean"]


def test_a_sweep_writes_its_three_files(bench, trace, tmp_path):
    files = {kind: tmp_path / f"out.{kind}" for kind in ("json", "csv", "html")}
    flags = [word for kind, path in files.items() for word in (f"--output-{kind}", path)]
    done = bench("--trace", trace("0,20,32\n1,30,32\n"), "--rates", "40,20", "--latency-target", 200, *flags)
    assert "Highest rate  40 requests/s, the highest tried" in done.stdout
    assert done.stderr.count("Warming up") == 1
    sweep = json.loads(files["json"].read_text())
    assert (sweep["version"], sweep["max_rate"]) == (1, 40)
    assert [(run["rate"], run["completed"]) for run in sweep["runs"]] == [(20, 2), (40, 2)]
    rows = list(csv.DictReader(files["csv"].read_text().splitlines()))
    assert [float(row["arrival_s"]) for row in rows] == [0, 1 / 20, 0, 1 / 40]
    assert all(0 < float(row["decode_s"]) < float(row["latency_s"]) for row in rows)
    assert "Latency against load" in files["html"].read_text()


def test_the_servers_request_log_replays(server, request_log, tmp_path):
    def post(**body):
        headers = {"Authorization": f"Bearer {KEY}"}
        return server.client.post("/v1/completions", json={"ignore_eos": True} | body, headers=headers)

    assert post(prompt=[5] * 11, max_tokens=9, gen_length=64).status_code == 200
    assert post(prompt=[5] * 11, max_tokens=-2).status_code == 400
    last = post(prompt=[[5] * 13, [6] * 13], max_tokens=7, n=2, temperature=1).json()["id"]
    lines = wait_until(lambda: last in (text := request_log.read_text()) and text.splitlines(), "the log")
    (path := tmp_path / "tail.jsonl").write_text("\n".join(lines[-3:]))

    logged = read_trace(path)
    lengths = [(row.prompt_tokens, row.output_tokens, row.gen_length) for row in logged.rows]
    assert (lengths, logged.skipped) == ([(11, 9, 64)] + [(13, 7, 32)] * 4, 1)
    report = run_bench(BenchSettings(url=server.url, api_key=KEY, trace=path))
    assert (report.completed, report.prompt_tokens, report.completion_tokens) == (5, 11 + 52, 9 + 28)


def test_chat_is_driven_with_text_in_a_closed_loop(server, trace):
    rows = trace("0,5,32\n9,6,40\n99,7,8\n")
    report = run_bench(BenchSettings(url=server.url, api_key=KEY, trace=rows, endpoint="chat", concurrency=2))
    assert (report.completed, report.completion_tokens) == (3, 80)
    assert f"counted {report.prompt_tokens} prompt tokens where the rows have 18" in report.notes[0]


def test_a_terminal_gets_a_bar(server, trace):
    screen, terminal = pty.openpty()
    command = [
        *SANGAM,
        "bench",
        "--url",
        server.url,
        "--api-key",
        KEY,
        "--trace",
        trace("0,20,32\n"),
        "--json",
    ]
    with open(screen, "rb", buffering=0) as shown:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=terminal, env=environment({"TERM": "xterm"})
        )
        os.close(terminal)
        assert json.loads(done.stdout)["completed"] == 1
        assert b"of 1 sent" in shown.read(4096)


def test_saturate_runs_a_workload_from_python(server):
    settings = BenchSettings(url=server.url, api_key=KEY, scenario="saturate", requests=3, gen_length=64)
    report = run_bench(settings)
    assert (report.workload, report.completed, report.clipped) == ("sharegpt", 3, 2)
    assert (report.prompt_tokens, report.forward_passes) == (308 + 933 + 645, 3 * 32)


def test_single_prints_a_text_report(bench):
    done = bench("--scenario", "single", "--gen-length", 32, "--requests", 2)
    assert "2 completed, 0 failed" in done.stdout
    assert "1,600 prompt tokens, 64 completion tokens, 32 passes" in done.stdout


def test_rows_too_long_for_the_server_fail_alone(bench, trace):
    # The second row overflows only once the server rounds its canvas up to a whole block.
    done = bench("--trace", trace("0,5000,32\n0,1000,8\n0,10,32\n"), "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["completed"], report["failed"], report["prompt_tokens"]) == (0, 1, 2, 10)
    assert report["too_long"] == 2
    unsent, refused = (failure["cause"] for failure in report["failures"])
    assert "--max-model-len" in unsent
    assert refused.startswith("HTTP 400: ")


def test_a_run_in_which_nothing_completes_is_reported_and_fails(bench):
    done = bench("--rate", 0.001, "--json")  # its arrivals would take hours
    report = json.loads(done.stdout)
    assert (done.returncode, report["failed"], report["latency_s"]["mean"]) == (1, 64, None)
    assert "--max-model-len" in done.stderr.splitlines()[-1]


def test_a_wrong_key_or_trace_gets_one_line(bench, trace):
    for done, cause in [
        (bench(key="wrong"), "--api-key"),
        (bench("--model", "other"), "has no 'other'"),
        (bench("--concurrency", 2, "--rates", "1,2"), "--rates applies to --scenario open"),
        (bench("--trace", trace(""), "--output-csv", trace("")), "would overwrite the trace"),
        (bench("--trace", trace("0,ten,32\n")), "line 2: prompt_tokens"),
    ]:
        assert (done.returncode, done.stdout) == (1, "")
        (line,) = done.stderr.splitlines()
        assert cause in line


def test_extra_fields_reach_the_server(bench, trace):
    rows = trace("0,20,32\n")
    done = bench("--trace", rows, "--extra-body", '{"max_tokens": 5}', "--json")
    assert json.loads(done.stdout)["completion_tokens"] == 5
    for wrong in ("[1]", "{", ""):
        assert "--extra-body" in bench("--trace", rows, "--extra-body", wrong).stderr
