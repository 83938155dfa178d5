"""The methods that run on the worker's host, through a real server whose KV moves and whose worker dies."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters import signal_worker, stream_trace, workers
from method_engines import GEMMA, GOLDEN, LLADA22, NEMOTRON, cases_of, shared_engine, trace
from observing import Scrape
from servers import Server, wait_until

PROMPT = list(range(70))
SAMPLED = {"max_tokens": 200, "ignore_eos": True, "temperature": 0.7, "seed": 3}


@pytest.mark.parametrize(
    ("name", "fields", "device"),
    [
        (GEMMA, {"max_denoising_steps": 16, "max_tokens": 128}, "cpu"),
        (NEMOTRON, {}, "cpu"),
        pytest.param(GEMMA, {"max_denoising_steps": 6}, "cuda", marks=pytest.mark.gpu),
        pytest.param(LLADA22, {"max_post_steps": 2}, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_replies_outlive_a_hand_off_and_a_death(name, fields, device):
    flags = ("--layout", "1P1D", "--device", device, "--dtype", "float32", "--page-size", 16)
    limits = ("--prefill-token-budget", 48, "--kv-cache-tokens", 4096, "--max-model-len", 320)
    with Server(GOLDEN / name, *flags, *limits, wait=False) as server:
        alone, cases = trace(shared_engine(name).ask(PROMPT, **SAMPLED | fields)), cases_of(name)
        wait_until(lambda: server.health() == 200, "the server to be ready")
        bodies = [{"prompt": case["prompt_ids"], "return_token_ids": True} | case["params"] for case in cases]
        with ThreadPoolExecutor(8) as clients:
            replies = list(clients.map(lambda body: stream_trace(server, body), bodies))
        for case, (token_ids, _, passes) in zip(cases, replies, strict=True):
            assert (token_ids, passes) == (case["token_ids"], case.get("forward_passes", passes))

        victims = workers(server, role="decode")

        def kill_it_once():
            while victims:
                assert (Scrape(server)("kv_window_pages_used", role="decode") > 0) == (name == GEMMA)
                signal_worker(server, victims.pop(), signal.SIGKILL)

        body = {"prompt": PROMPT, "return_token_ids": True} | SAMPLED | fields
        assert stream_trace(server, body, kill_it_once) == alone
        wait_until(server.is_idle, "every page to be free")
