"""A block-causal request's KV moves between real workers, and is rebuilt when they die."""

import re
import signal

import pytest
from clusters import signal_worker, stream_trace, workers
from models.tiny import write_tiny
from servers import Server, wait_until


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_reply_outlives_its_decode_worker(tmp_path, device):
    flags = ("--layout", "1P1D", "--device", device, "--dtype", "float32", "--page-size", 16)
    limits = ("--prefill-token-budget", 32, "--kv-cache-tokens", 640, "--max-model-len", 512)
    body = {"prompt": list(range(70)), "max_tokens": 400, "ignore_eos": True, "return_token_ids": True}
    body |= {"temperature": 1.0, "seed": 3}
    with Server(write_tiny(tmp_path, "sdar"), *flags, *limits) as server:
        whole = stream_trace(server, body)
        uncached = stream_trace(server, body | {"cache": "none", "max_tokens": 40})
        assert [part[:40] for part in whole[:2]] == list(uncached[:2])
        assert "WARNING" not in server.log

        # Without a length they run to the context's end, which the pool cannot hold for all at once.
        endless = {"prompt": list(range(70)), "ignore_eos": True, "threshold": 0, "n": 3}
        reply = server.client.post("/v1/completions", json=endless).json()
        assert reply["usage"]["completion_tokens"] == 3 * (512 - 70)
        assert reply["usage"]["forward_passes"] == 3 * (512 - 68) // 4
        assert re.search(r"^sangam_preemptions_total [1-9]", server.client.get("/metrics").text, re.MULTILINE)

        victims = workers(server, role="decode")

        def kill_it_once():
            while victims:
                signal_worker(server, victims.pop(), signal.SIGKILL)

        assert stream_trace(server, body, kill_it_once) == whole
        wait_until(server.is_idle, "every page to be free")
