"""What an operator sees of a running server: metrics, ids, timings, the request log and the timeline."""

import json
import time

import pytest
from oracle_requests import STORY
from servers import Server, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PARTS = ["prefill_queue_s", "prefill_s", "transfer_s", "decode_queue_s", "decode_s"]
# Two blocks of 16, each a prefill of 5 + 32 rows and three decodes of 16.
KNOWN = {"prompt": [1, 2, 3, 4, 5], "gen_length": 32, "block_length": 16, "steps": 8, "ignore_eos": True}
ORIGIN = "https://app.example.com"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tmp_path_factory.mktemp("operations")


@pytest.fixture(scope="module")
def hybrid(files):
    """Any prefill that arrives while the prefill worker has one overflows."""
    flags = ["--layout", "1P1C", "--overflow-threshold", 1, "--kv-cache-tokens", 4096, "--api-key", "sesame"]
    flags += ["--request-log", files / "requests.jsonl", "--timeline", files / "steps.json"]
    with Server(*flags, "--allowed-origins", f'["{ORIGIN}/"]') as server:
        server.client.headers["Authorization"] = "Bearer sesame"
        yield server
    assert "Traceback" not in server.log


def logged(files, request_id):
    def find():
        lines = (files / "requests.jsonl").read_text().split("\n")[:-1]
        return [record for record in map(json.loads, lines) if record["id"] == request_id]

    [record] = wait_until(find, f"{request_id} to be logged")
    return record


def test_a_handed_off_request_has_time_in_all_five_parts(hybrid):
    began = time.monotonic()
    timings = hybrid.client.post(COMPLETIONS, json=KNOWN).json()["usage"]["timings"]
    assert list(timings) == PARTS
    assert min(timings.values()) > 0
    assert sum(timings.values()) < time.monotonic() - began


def test_the_log_has_the_numbers_of_usage_and_no_text(hybrid, files):
    body = {"messages": STORY, "max_tokens": 40, "n": 2, "stop": "zebra", "user": "someone"}
    response = hybrid.client.post(CHAT, json=body)
    reply, record = response.json(), logged(files, response.headers["x-request-id"])
    assert 0 < record.pop("first_token_s") <= record["latency_s"]
    assert sum(record["timings"].values()) < record.pop("latency_s")
    assert abs(record.pop("time") - reply["created"]) < 60
    del reply["usage"]["total_tokens"]
    assert record == {
        "version": 1,
        "id": response.headers["x-request-id"],
        "route": CHAT,
        "status": 200,
        "completion_id": reply["id"],
        "stream": False,
        "prompts": 1,
        "n": 2,
        "gen_length": 64,
        "max_tokens": 40,
        "finish_reasons": [choice["finish_reason"] for choice in reply["choices"]],
        **{
            name: reply["usage"][name]
            for name in ("prompt_tokens", "completion_tokens", "forward_passes", "timings")
        },
    }
