"""The requests that lm-eval 0.4.13 and guidellm 0.8.1 send."""

import json

from jinja2.sandbox import SandboxedEnvironment

CHAT = [{"role": "user", "content": "Repeat: the red fox"}]
LM_EVAL = {"model": "demo", "max_tokens": 32, "temperature": 0.0, "seed": 1234, "stop": ["Question:", "</s>"]}


def post(server, path, **body):
    return server.client.post(path, json=body).raise_for_status()


def tokens_of(server, prompt):
    return post(server, "/tokenize", prompt=prompt, add_special_tokens=False).json()["tokens"]


def test_lm_eval_finds_the_tokenizer_on_the_server(server):
    info = server.client.get("/tokenizer_info").raise_for_status().json()
    assert tokens_of(server, info["eos_token"]) == [493]
    template = SandboxedEnvironment().from_string(info["chat_template"])
    rendered = template.render(messages=CHAT, add_generation_prompt=True, **info)
    assert tokens_of(server, rendered) == post(server, "/tokenize", messages=CHAT).json()["tokens"]


def test_lm_eval_sends_batches_of_token_ids(server):
    prompt = post(server, "/tokenize", messages=CHAT).json()["tokens"]
    choices = post(server, "/v1/completions", prompt=[prompt, prompt], **LM_EVAL).json()["choices"]
    assert {choice["index"]: choice["text"] for choice in choices} == {0: "the red fox", 1: "the red fox"}


def test_guidellm_gets_the_length_that_it_asks_for(server):
    response = post(
        server,
        "/v1/chat/completions",
        model="demo",
        messages=[{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        stream=True,
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        max_completion_tokens=40,
        stop=None,
        ignore_eos=True,
    )
    events = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    counts = [event["usage"]["completion_tokens"] for event in events]
    assert (counts, counts[-1]) == (sorted(counts), 40)
