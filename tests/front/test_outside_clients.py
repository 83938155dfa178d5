"""The requests that lm-eval 0.4.13 and guidellm 0.8.1 send, which are too large to install for a test."""

import json

import pytest
from jinja2.sandbox import SandboxedEnvironment

CHAT = [{"role": "user", "content": "Repeat: the red fox"}]
LM_EVAL = {"model": "demo", "max_tokens": 32, "temperature": 0.0, "seed": 1234, "stop": ["Question:", "</s>"]}


def post(demo, path, **body):
    return demo.client.post(path, json=body).raise_for_status()


def tokens_of(demo, prompt):
    return post(demo, "/tokenize", prompt=prompt, add_special_tokens=False).json()["tokens"]


def test_lm_eval_finds_the_tokenizer_on_the_server(demo):
    info = demo.client.get("/tokenizer_info").raise_for_status().json()
    assert tokens_of(demo, info["eos_token"]) == [493]
    template = SandboxedEnvironment().from_string(info["chat_template"])
    rendered = template.render(messages=CHAT, add_generation_prompt=True, **info)
    assert tokens_of(demo, rendered) == post(demo, "/tokenize", messages=CHAT).json()["tokens"]


def test_lm_eval_has_a_chat_tokenized_and_then_completed(demo):
    plain, begun = tokens_of(demo, CHAT), tokens_of(demo, [*CHAT, {"role": "assistant", "content": "the"}])
    assert begun == plain + tokens_of(demo, "the")
    [choice] = post(demo, "/v1/completions", prompt=[plain], **LM_EVAL).json()["choices"]
    assert choice["text"] == "the red fox"


@pytest.mark.parametrize("prompt", [[], ["Hello"], [{"role": "nobody"}], [1, *CHAT]])
def test_any_other_list_is_not_tokenized(demo, prompt):
    assert demo.client.post("/tokenize", json={"prompt": prompt}).status_code == 400


def test_guidellm_gets_the_length_that_it_asks_for(demo):
    response = post(
        demo,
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
