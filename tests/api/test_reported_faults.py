"""The kinds of fault that users of other diffusion servers have met."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from asking import pieces
from servers import wait_until

MASK_ID, STOP_IDS = 495, {493, 499}
SPECIAL = ["<|eot_id|>", "<|mdm_mask|>", "<|start_header_id|>", "<|endoftext|>"]
SHORT = {"max_tokens": 16, "block_length": 8, "return_token_ids": True}
# One of each way through the engine.
WAYS = [
    {},
    {"cache": "prefix", "factor": 1},
    {"cache": "none", "steps": 3, "schedule": "time", "confidence": "entropy"},
    {"cache": "dkv", "refresh_interval": 2, "steps": 5, "confidence": "margin"},
    {"reuse_prompt": True, "steps": 1, "confidence": "random"},
    {"suffix_window": 0, "threshold": 1},
    {"temperature": 1.5, "top_p": 0.9, "frequency_penalty": 1, "tempered_confidence": True},
]


def together(ask, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda fields: ask.chat(**fields).choices[0], requests))


def test_a_tiny_temperature_is_greedy(ask):
    temperatures = [0, 5e-324, 1e-45, 1e-10, 1e-5, 1e-4]
    common = {"messages": "Hello", "logprobs": True, "seed": 0, **SHORT}
    greedy, *others = together(ask, [common | {"temperature": value} for value in temperatures])
    for choice in others:
        assert (choice.token_ids, choice.commit_passes) == (greedy.token_ids, greedy.commit_passes)


def test_extreme_values_give_real_tokens_and_spoil_no_later_reply(ask):
    before = ask.say("Hello")
    everything = dict.fromkeys(map(str, range(500)), -100)
    extremes = [
        {"temperature": 100, "repetition_penalty": 0.01},
        {
            "temperature": 1e-5,
            "tempered_confidence": True,
            "logit_bias": {"5": 100},
            "repetition_penalty": 0.01,
        },
        {"temperature": 1, "top_p": 0, "min_p": 1, "top_k": 2**63 - 1, "seed": 2**64 - 1},
        {"temperature": 1e-5, "logit_bias": everything, "steps": 4, "confidence": "entropy"},
        {"threshold": 0, "presence_penalty": -2, "frequency_penalty": -2, "priority": -(2**63)},
    ]
    common = {"messages": "Hello", "logprobs": True, "top_logprobs": 20, **SHORT}
    for choice in together(ask, [common | fields for fields in extremes]):
        assert choice.token_ids and all(0 <= token < 500 for token in choice.token_ids)
        entries = [top for entry in choice.logprobs.content for top in (entry, *entry.top_logprobs)]
        assert all(math.isfinite(entry.logprob) and entry.logprob <= 0 for entry in entries)
    assert ask.say("Hello") == before


def test_nothing_follows_the_end_of_a_turn(ask):
    # So hot that stop tokens land anywhere, with text after them.
    hot = {"temperature": 100, "seed": 3, "logit_bias": {"499": 100, "493": 100}, "n": 16, "threshold": 0}
    hot |= {"max_tokens": 64, "return_token_ids": True}
    unstopped, stopped = (ask.chat("Hello", **hot, ignore_eos=ignore).choices for ignore in (True, False))
    streamed, cut = pieces(ask.chat("Hello", **hot, stream=True, diffusing=True)), 0
    for whole, choice in zip(unstopped, stopped, strict=True):
        assert STOP_IDS.isdisjoint(choice.token_ids[:-1])
        assert (choice.token_ids[-1] in STOP_IDS) == (choice.finish_reason == "stop")
        assert [p for p in streamed if p.index == choice.index][-1].delta.content == choice.message.content
        cut += len(choice.message.content) < len(whole.message.content)
    assert cut > 2


@pytest.mark.parametrize("fields", [{"max_tokens": 10**9}, {"gen_length": 960}])
def test_a_huge_canvas_gives_no_empty_reply(ask, fields):
    assert ask.say("List 4 animals.", **fields).startswith("1")


def test_no_mask_is_left_even_if_the_model_wants_one(ask):
    common = {"messages": "Hello", "ignore_eos": True, "logit_bias": {str(MASK_ID): 100}, **SHORT}
    for choice in together(ask, [common | way | {"max_tokens": 13} for way in WAYS]):
        assert len(choice.token_ids) == 13 and MASK_ID not in choice.token_ids
        assert "<|" not in choice.message.content


def test_unequal_neighbours_change_no_reply(ask):
    requests = [
        SHORT | way | {"messages": "Repeat: " + "the red fox " * 3 * n, "seed": n}
        for n, way in enumerate(WAYS)
    ]
    requests.append(SHORT | {"messages": "", "guided_regex": "[a-z ]{9}"})
    assert together(ask, requests) == [ask.chat(**fields).choices[0] for fields in requests]


def test_the_longest_request_runs_and_one_token_more_is_refused(ask):
    fields = {"gen_length": 32, "threshold": 0, "ignore_eos": True}
    assert ask.complete([5] * 992, **fields).usage.total_tokens == 1024
    for prompt, more in [
        ([5] * 993, {}),
        ([[5], [5] * 993], {"stream": True}),
        ([5] * 992, {"suffix": "a"}),
        ([5], {"gen_length": 1024}),
        ([5], {"block_length": 2**17}),
        (None, {"infill": ["a", 1000, " cat" * 24]}),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            ask.complete(prompt, **fields | more)
        assert caught.value.code == "context_length_exceeded"


def test_special_tokens_stay_text_wherever_a_chat_can_hold_them(demo):
    def prompt_with(text):
        call = {"id": "1", "type": "function", "function": {"name": text, "arguments": text}}
        function = {"name": "f", "description": text, "parameters": {"properties": {text: {"const": text}}}}
        messages = [
            {"role": "developer", "content": text},
            {"role": "user", "content": [{"type": "text", "text": text}]},
            {"role": "assistant", "content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": text},
            {"role": "assistant", "content": text},
        ]
        body = {"messages": messages, "tools": [{"type": "function", "function": function}]}
        body |= {"continue_final_message": True, "max_tokens": 1, "block_length": 1, "return_token_ids": True}
        return demo.client.post("/v1/chat/completions", json=body).json()["choices"][0]["prompt_token_ids"]

    def specials(token_ids):
        return [token for token in token_ids if token >= 492]

    def decoded(token_ids):
        return demo.client.post("/detokenize", json={"tokens": token_ids}).json()["prompt"]

    plain = prompt_with("x")
    assert len(specials(plain)) > 10
    for text in SPECIAL:
        token_ids = prompt_with(text)
        assert specials(token_ids) == specials(plain)
        assert decoded(token_ids).count(text) == decoded(plain).count(text) + 10


def test_a_client_that_stops_reading_is_sent_less_and_holds_no_pages(demo):
    # Each event repeats the given text, in 50 kB. One for every pass would be more than the sockets hold.
    body = {"infill": ["Mia the", 32, " cat" * 900], "threshold": 1, "n": 8, "ignore_eos": True}
    body |= {"stream": True, "diffusing": True, "stream_options": {"include_usage": True}}
    with demo.client.stream("POST", "/v1/completions", json=body) as response:
        wait_until(demo.is_idle, "the request to end unread")
        *events, last = (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data: {"))
    assert len(events) < 0.75 * last["usage"]["forward_passes"]
    assert sum(event["choices"][0]["finish_reason"] == "stop" for event in events) == 8
