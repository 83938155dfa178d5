"""The time to first token: read from streams, reported in every form, and simulated."""

import asyncio
import csv
import io
import json
import math
from dataclasses import replace

import pytest
from aiohttp import web
from bench.mocks import listing, serving

from sangam.bench import BenchSettings, find_max_rate, run_bench, streams, to_csv, to_html
from sangam.bench.load import Load, Request
from sangam.bench.outcome import Failure, Outcome, Usage
from sangam.bench.report import summarize
from sangam.bench.settings import LoadSettings
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.sim.setup import Setup
from sangam.sim.simulation import simulate

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
TEXT = {"choices": [{"text": "é" * 200_000}]}
END = {"choices": [{"text": "", "finish_reason": "length"}]}
COUNTS = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}}


def event(chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode()


@pytest.fixture
def read(monkeypatch):
    """Reads events that come a second apart, each in two pieces."""
    now = [0]
    monkeypatch.setattr(streams, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    async def content(chunks):
        for chunk in chunks:
            now[0] += 1
            data = chunk if isinstance(chunk, bytes) else event(chunk)
            yield data[: len(data) // 2]
            yield data[len(data) // 2 :]

    return lambda *chunks, is_sangam=False: asyncio.run(
        streams.read_stream(content(chunks), Request(0, 7, 8, 8), is_sangam)
    )


@pytest.mark.parametrize("field", [None, "content", "reasoning_content", "reasoning", "tool_calls"])
def test_the_first_token_is_the_first_output_and_not_a_role_or_a_ping(read, field):
    output = {"choices": [{"delta": {field: "x"}}]} if field else TEXT
    result = read(ROLE, b": ping\n\n", output, TEXT, END, COUNTS, b"data:[DONE]\n\n")
    assert result == Usage(3, 4, streamed_s=4)


def test_only_sangams_chunks_count_without_text(read):
    chunks = {"choices": [{"text": ""}]}, END, COUNTS
    assert (read(*chunks, is_sangam=True).streamed_s, read(*chunks).streamed_s) == (2, 0)


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([TEXT], "was cut short"),
        ([b"data: [DONE]\n\n"], "has no choices"),
        ([TEXT, b"data: <html>\n\n"], "malformed reply"),
        ([TEXT, {"error": {"message": "no workers"}}, b"data: [DONE]\n\n"], "no workers"),
    ],
)
def test_a_broken_stream_is_a_failure(read, chunks, cause):
    assert cause in read(*chunks).cause


@pytest.mark.parametrize("flags", [{}, {"no_stream": True}, {"extra_body": {"stream": False}}])
def test_a_stream_is_timed_as_it_comes_unless_it_is_turned_off(flags):
    async def answer(request):
        body = await request.json()
        if not body.get("stream"):
            assert "stream_options" not in body
            return web.json_response(COUNTS)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for chunk in (ROLE, TEXT, END):
            await response.write(event(chunk))
            await asyncio.sleep(0.1)
        return response

    with serving(listing({"id": "other"}), web.post("/v1/completions", answer)) as url:
        report = run_bench(BenchSettings(url=url, scenario="single", requests=1, **flags))
    assert report.completed == 1
    if flags:
        assert report.ttft_s.mean is None
        with pytest.raises(ConfigError, match="--ttft-target needs streams"):
            BenchSettings(ttft_target=1, **flags)
    else:
        assert 0.1 <= report.ttft_s.mean < report.latency_s.mean


def report_of(**targets):
    """First tokens after 1, 2 and 3 s, and ends after 9, 5 and 4 s."""
    outcomes = [
        Outcome(Request(1, 1, 1, 1), 1 + end, Usage(1, 1, streamed_s=end - first))
        for first, end in [(1, 9), (2, 5), (3, 4)]
    ]
    outcomes.append(Outcome(Request(1, 1, 1, 1), 1, Failure("too long", too_long=True)))
    return summarize(outcomes, Load(LoadSettings(target_metric="mean", **targets)), model="m")


@pytest.mark.parametrize(
    ("targets", "met", "good"),
    [
        ({"ttft_target": 2}, True, 2),
        ({"ttft_target": 1.9}, False, 1),
        ({"ttft_target": 2, "latency_target": 6}, True, 1),
        ({"ttft_target": 3, "latency_target": 5}, False, 2),
        ({"ttft_target": 1, "latency_target": 9}, False, 1),
    ],
)
def test_the_verdict_and_the_goodput_need_every_target(targets, met, good):
    report = report_of(**targets)
    assert (report.target_met, report.goodput_per_s) == (met, good / 10)


def test_every_form_of_a_report_has_it():
    report = report_of(ttft_target=2)
    fields = json.loads(report.to_json())
    assert fields["ttft_s"] == {"mean": 2, "p50": 2, "p99": pytest.approx(2.98)}
    assert (fields["target"], fields["ttft_target"]) == (None, {"metric": "mean", "seconds": 2})
    rows = csv.DictReader(io.StringIO(to_csv(report)))
    assert [row["ttft_s"] for row in rows] == ["1", "2", "3", ""]
    for form in (report.to_text(), to_html(report)):
        assert "mean 2.000 s, p50 2.000 s, p99 2.980 s" in form
        assert "mean time to first token within 2 s: met" in form


def test_a_search_finds_the_highest_rate_for_a_first_token_target():
    setup = Setup.choose(Settings(), tokens_per_pass="8")
    load = Load(LoadSettings(workload="arxiv", gen_length=32, requests=100, ttft_target=0.5))
    sweep = find_max_rate(lambda rate: simulate(setup, load, rate))
    above = min(rate for rate in sweep.runs if rate > sweep.max_rate)
    assert sweep.runs[sweep.max_rate].ttft_s.p99 <= 0.5 < sweep.runs[above].ttft_s.p99
    assert f"{sweep.runs[above].ttft_s.p99:.3f}" in sweep.to_text()
    assert "Time to first token against load" in to_html(sweep)


@pytest.mark.parametrize("layout", ["1C", "1P1D"])
def test_a_simulated_first_token_comes_at_any_pass_of_the_first_block(layout):
    setup = Setup.choose(Settings(layout=layout), tokens_per_pass="8")
    settings = LoadSettings(workload="arxiv", gen_length=32, requests=200, rate=1e-4)
    shares = []
    for outcome in simulate(setup, Load(settings)).outcomes:
        timings = outcome.result.timings
        assert timings.prefill_s < outcome.ttft_s <= outcome.latency_s
        shares.append(min(outcome.result.streamed_s / timings.decode_s, 1))
    assert {round(3 * share) for share in shares} == {0, 1, 2, 3}
    assert math.fsum(shares) / len(shares) == pytest.approx(0.5, abs=0.08)
    longer = simulate(setup, Load(replace(settings, gen_length=512, requests=8)))
    assert longer.ttft_s.mean < longer.latency_s.mean / 2
