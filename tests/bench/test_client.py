"""What a healthy Sangam server never does, played by a scripted one on a real socket."""

import asyncio
import socket

import pytest
from aiohttp import web

from sangam.bench import BenchSettings, run_bench
from sangam.core.errors import ConfigError

MODEL = {"id": "scripted", "max_model_len": 4096, "vocab_size": 100}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "forward_passes": 1}
WARM_UP_REQUESTS = 4


def bench_against(answer, model=MODEL, **flags):
    """`answer(number, request)` replies to each measured request; they are numbered from 0."""

    async def main():
        numbers = iter(range(-WARM_UP_REQUESTS, 10_000))

        async def models(request):
            return web.json_response({"data": [model]})

        async def completions(request):
            number = next(numbers)
            reply = await answer(number, request) if number >= 0 else None
            return web.json_response({"usage": USAGE}) if reply is None else reply

        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", completions)])
        runner = web.AppRunner(app, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start()
            settings = BenchSettings(url=f"127.0.0.1:{runner.addresses[0][1]}/v1/", **flags)
            return await asyncio.to_thread(run_bench, settings)
        finally:
            await runner.cleanup()

    return asyncio.run(main())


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


def test_another_kind_of_server_is_told_apart():
    with pytest.raises(ConfigError, match=r"not a Sangam model list.*max_model_len"):
        bench_against(None, model={"id": "other"})


def test_an_unreachable_server_is_named():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"cannot reach {url}: Connection refused"):
            run_bench(BenchSettings(url=url))


@pytest.mark.parametrize("url", ["", "http://", "http://127.0.0.1:port", "http://[", "file:///models"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(ConfigError, match="--url must look like"):
        run_bench(BenchSettings(url=url))
