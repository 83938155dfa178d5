"""`sangam bench` against a real server."""

import json
import subprocess

import pytest
from servers import SANGAM, Server, environment

from sangam.bench import BenchSettings, run_bench

KEY = "bench-test-key"
HEADER = "arrival_s,prompt_tokens,output_tokens\n"


@pytest.fixture(scope="module")
def server():
    with Server("demo", "--load-format", "dummy", "--tokens-per-pass", 2, "--api-key", KEY) as server:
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
    assert "Warming up" in done.stderr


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
