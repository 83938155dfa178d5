import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle_requests import STORY
from servers import wait_until

from sangam.api.bodies import MAX_BODY_BYTES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def said(content, role="user", **keys):
    return {"messages": [{"role": role, "content": content, **keys}]}


# Path, body, and the field that the error must name.
BAD_REQUESTS = [
    (CHAT, b"", None),
    (CHAT, b'{"messages": ', None),
    (CHAT, b"[]", None),
    (CHAT, b'{"messages": "\xff"}', None),
    (CHAT, b"[" * 100_000, None),
    (CHAT, b'{"seed": ' + b"9" * 10_000 + b"}", None),
    (CHAT, b'{"messages": ' + b"[" * 500 + b"]" * 500 + b"}", None),
    (CHAT, {}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": "Hello"}, "messages"),
    (CHAT, said("Hi", role="function"), "messages[0].role"),
    (CHAT, said("Hi", role=["user"]), "messages[0].role"),
    (CHAT, said(None), "messages[0].content"),
    (CHAT, said("\ud83d"), "messages[0].content"),
    (CHAT, said([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[0].content[0]"),
    (CHAT, said("", role="assistant", tool_calls=[{}]), "messages[0].tool_calls[0]"),
    (CHAT, said("x" * 2000), "messages"),
    (CHAT, said("x" * 3_000_000), "messages"),
    (CHAT, said("Hi") | {"model": 3}, "model"),
    (CHAT, said("Hi") | {"stream": "yes"}, "stream"),
    (CHAT, said("Hi") | {"stream_options": []}, "stream_options"),
    (CHAT, said("Hi") | {"stream": True, "gen_length": 1024}, "gen_length"),
    (CHAT, said("Hi") | {"temperature": float("nan")}, "temperature"),
    (CHAT, said("Hi") | {"temperature": 1, "typical_p": 0.9}, "typical_p"),
    (CHAT, said("Hi") | {"top_p": 7}, "top_p"),
    (CHAT, said("Hi") | {"threshold": 0.5, "steps": 8}, "steps"),
    (CHAT, said("Hi") | {"confidence": "entropy"}, "confidence"),
    (CHAT, said("Hi") | {"response_format": {"type": "yaml"}}, "response_format"),
    (CHAT, said("Hi") | {"treshold": 0.5}, "treshold"),
    (CHAT, said("Hi") | {"\ud800\n": 1}, "\ud800\n"),
    (COMPLETIONS, {"prompt": "Hi", "logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"prompt": ["Hi"] * 100, "n": 100}, "prompt"),
    *(
        (COMPLETIONS, {"prompt": prompt}, "prompt")
        for prompt in (
            None,
            "",
            [],
            [[]],
            5,
            [512],
            [-1],
            [True],
            [1.5],
            [1, "a"],
            ["Hi", ""],
            "\udc00",
            [1] * 1024,
        )
    ),
    ("/tokenize", {"prompt": [1]}, "prompt"),
    ("/tokenize", {"prompt": "x" * 2_000_000}, "prompt"),
    ("/tokenize", {"prompt": "Hi"} | said("Hi"), "prompt"),
    ("/detokenize", {"tokens": "Hi"}, "tokens"),
    ("/detokenize", {"tokens": [2**64]}, "tokens"),
]


def post(server, path, body):
    return server.client.post(path, content=json.dumps(body) if isinstance(body, dict) else body)


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert 0 < len(error["message"]) < 1000
    assert "\n" not in error["message"]
    return error


@pytest.mark.parametrize(("path", "body", "param"), BAD_REQUESTS, ids=range(len(BAD_REQUESTS)))
def test_a_bad_request_gets_a_400_that_names_the_field(demo, path, body, param):
    assert error_of(post(demo, path, body), 400)["param"] == param


def test_bad_requests_harm_no_good_one(demo):
    good = {"messages": STORY, "steps": 128, "gen_length": 128, "ignore_eos": True, "return_token_ids": True}
    alone = post(demo, CHAT, good).json()["choices"]
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(post, demo, CHAT, good)
        while not beside.done():
            assert {post(demo, path, body).status_code for path, body, _ in BAD_REQUESTS} == {400}
    assert beside.result().json()["choices"] == alone
    wait_until(demo.is_idle, "the pages to be freed")


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_gets_a_413(demo, chunked):
    body = b" " * (MAX_BODY_BYTES + 1)
    error = error_of(post(demo, CHAT, iter([body]) if chunked else body), 413)
    assert str(MAX_BODY_BYTES) in error["message"]


def test_wrong_paths_and_methods(demo):
    for path in ("/v1/embeddings", "/docs", "/%0a%ff"):
        error_of(demo.client.get(path), 404)
    wrong_method = demo.client.get(CHAT)
    error_of(wrong_method, 405)
    assert wrong_method.headers["allow"] == "POST"


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4)
KEYS = st.sampled_from(["role", "content", "type", "text", "include_usage"])
VALUES = st.recursive(
    SCALARS | st.sampled_from(["user", "text"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
NAMES = [
    "messages",
    "prompt",
    "tokens",
    "model",
    "stream_options",
    "stop",
    "seed",
    "top_k",
    "factor",
    "tools",
]


@settings(deadline=None, max_examples=200)
@given(st.sampled_from([CHAT, COMPLETIONS, "/tokenize", "/detokenize"]), st.sampled_from(NAMES), VALUES)
def test_no_value_causes_a_server_error(demo, path, name, value):
    valid = said("Hi") if path == CHAT else {"prompt": "Hi"}
    body = valid | {"max_tokens": 1, "block_length": 1, name: value}
    assert post(demo, path, body).status_code in (200, 400, 404)
