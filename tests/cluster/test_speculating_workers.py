"""Speculation through a real server: hand-offs, a fault, the counts and the metrics."""

import re
import signal

import pytest
from clusters import FLAGS, body_of, signal_worker, stream_trace, workers
from engines import DEVICES, oracle_cases
from oracle_requests import FOLDERS
from servers import Server


@pytest.mark.parametrize("device", DEVICES)
def test_replies_are_the_oracles_even_when_a_worker_dies(device):
    cases = sorted(oracle_cases("tiny-llada", ["dual"]), key=lambda case: -case["passes"])
    body, expected = body_of(cases[0]), (cases[0]["canvas_ids"], cases[0]["commit_pass"], cases[0]["passes"])
    flags = ("--layout", "1P1D", "--device", device, "--speculation", 5, *FLAGS)
    with Server(FOLDERS["tiny-llada"], *flags) as server:
        reply = server.client.post("/v1/completions", json=body).json()
        saved = reply["usage"]["speculated_passes"]
        assert 0 < saved < reply["usage"]["forward_passes"] == expected[2]
        metrics = server.client.get("/metrics").text
        assert f'sangam_speculated_passes_total{{role="decode"}} {saved}.0' in metrics
        assert re.search(r'sangam_guesses_total\{role="decode"\} [1-9]', metrics)

        # Passes after the one that completes a stop string are not counted, though they shared its forward.
        stop = reply["choices"][0]["text"][12:18]
        stopped = server.client.post("/v1/completions", json=body | {"stop": stop}).json()
        assert stopped["usage"]["forward_passes"] == max(stopped["choices"][0]["commit_passes"]) + 1

        victims = workers(server, role="decode")

        def kill_it_once():
            while victims:
                signal_worker(server, victims.pop(), signal.SIGKILL)

        assert stream_trace(server, body, kill_it_once) == expected
