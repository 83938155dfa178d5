"""What a healthy Sangam server never does, played by a scripted one on a real socket."""

import asyncio
import itertools
import socket
import time

import pytest
from aiohttp import web
from bench.mocks import WARM_UP_REQUESTS, listing, serving

from sangam.bench import BenchSettings, progress, run_bench
from sangam.bench.load import Request
from sangam.bench.outcome import Usage
from sangam.bench.sending import send_on_schedule
from sangam.core.errors import ConfigError

MODEL = {"id": "scripted", "max_model_len": 4096, "vocab_size": 100}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "forward_passes": 1}


def bench_against(answer, log=print, **flags):
    """`answer(number, request)` replies to each measured request; they are numbered from 0."""
    numbers = itertools.count(-WARM_UP_REQUESTS)

    async def completions(request):
        number = next(numbers)
        reply = await answer(number, request) if number >= 0 else None
        return web.json_response({"usage": USAGE}) if reply is None else reply

    with serving(listing(MODEL), web.post("/v1/completions", completions)) as url:
        return run_bench(BenchSettings(url=url, **flags), log)


def test_connections_are_not_capped():
    everyone = asyncio.Barrier(150)

    async def answer_once_all_have_come(number, request):
        await asyncio.wait_for(everyone.wait(), 30)

    assert bench_against(answer_once_all_have_come, scenario="saturate", requests=150).completed == 150


def test_single_never_overlaps_its_requests():
    events = []

    async def answer(number, request):
        events.append(number)
        await asyncio.sleep(0.01)
        events.append(number)

    bench_against(answer, scenario="single")
    assert events == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_prompts_follow_the_seed():
    def prompts(seed):
        sent = []

        async def record(number, request):
            sent.append((await request.json())["prompt"])

        bench_against(record, scenario="single", requests=2, seed=seed)
        return sent

    first, second = prompts(7)
    assert first != second
    assert prompts(7) == [first, second] != prompts(8)


def test_every_kind_of_failure_is_counted_with_its_cause():
    async def misbehave(number, request):
        if number == 0:
            request.transport.abort()
        return {
            1: web.Response(text="<html>"),
            2: web.Response(status=502, text="<html>"),
            3: web.json_response({"error": {"message": "busy\n\x1b[2J"}}, status=429),
        }.get(number)

    report = bench_against(misbehave, scenario="single")
    assert (report.completed, report.failed) == (1, 4)
    dropped, malformed, gateway, busy = (failure.cause for failure in report.failures)
    assert dropped.startswith("connection failed: ")
    assert malformed.startswith("malformed reply: ")
    assert (gateway, busy) == ("HTTP 502: Bad Gateway", r"HTTP 429: busy\n\x1b[2J")


def test_a_closed_loop_keeps_its_number_in_flight():
    in_flight, peaks = set(), []
    three = asyncio.Barrier(3)

    async def answer_in_threes(number, request):
        in_flight.add(number)
        await asyncio.wait_for(three.wait(), 30)
        await asyncio.sleep(0.02)  # room for a fourth to come, if the client would send it
        peaks.append(len(in_flight))
        in_flight.remove(number)

    report = bench_against(answer_in_threes, concurrency=3, requests=12)
    assert (report.scenario, report.concurrency, report.completed, max(peaks)) == ("closed", 3, 12, 3)
    assert (report.arrivals, report.offered_per_s) == (None, None)
    assert report.outcomes[3].request.arrival_s >= min(each.end_s for each in report.outcomes[:3])


def test_an_open_loop_sends_no_sooner_than_due_and_waits_for_no_reply():
    everyone = asyncio.Barrier(5)

    async def answer_once_all_have_come(number, request):
        await asyncio.wait_for(everyone.wait(), 30)

    report = bench_against(answer_once_all_have_come, arrivals="poisson", rate=20, requests=5)
    assert report.completed == 5
    assert report.outcomes[0].latency_s >= 4 / 20


def test_a_stalled_client_counts_its_delay_as_latency():
    async def stall_on_the_first(request):
        time.sleep(0.2 if request.arrival_s == 0 else 0)
        return Usage(1, 1)

    _, late = asyncio.run(send_on_schedule([Request(0, 1, 1, 1), Request(0.05, 1, 1, 1)], stall_on_the_first))
    assert late.request.arrival_s == 0.05
    assert late.latency_s >= late.late_s >= 0.15


def test_a_client_that_falls_behind_says_so(monkeypatch):
    monkeypatch.setattr(progress, "LINE_INTERVAL_S", 0.001)
    stalls = [0.5]

    def slow_log(line):
        time.sleep(stalls.pop() if "sent" in line and stalls else 0)

    report = bench_against(lambda *_: asyncio.sleep(0), slow_log, rate=40, requests=4)
    assert "s late on average, which counts as latency" in report.notes[-1]


def test_a_timeout_fails_the_slow_request_alone():
    async def hang_on_the_second(number, request):
        await asyncio.sleep(60 if number == 1 else 0)

    report = bench_against(hang_on_the_second, scenario="single", requests=3, timeout=1.5)
    assert [isinstance(each.result, Usage) for each in report.outcomes] == [True, False, True]
    assert report.failures[0].cause == "timed out: no reply within 1.5 s"


def test_progress_is_shown_while_requests_are_out(monkeypatch):
    monkeypatch.setattr(progress, "LINE_INTERVAL_S", 0.01)
    lines = []

    async def answer_once_shown(number, request):
        while not any(f"{number + 1} of 2 sent, {number} completed, 0 failed" in line for line in lines):
            await asyncio.sleep(0.01)

    assert (
        bench_against(answer_once_shown, lines.append, scenario="single", requests=2, timeout=30).completed
        == 2
    )
    assert lines[-1].startswith("Done: 2 completed")


def test_an_unreachable_server_is_named():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"cannot reach {url}/v1: Connection refused"):
            run_bench(BenchSettings(url=url))


@pytest.mark.parametrize("url", ["", "http://", "http://127.0.0.1:port", "http://[", "file:///models"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(ConfigError, match="--url must look like"):
        run_bench(BenchSettings(url=url))
