"""/v1/responses and /v1/messages on a model that thinks and caches prefixes, and on a server that fails."""

import json
import shutil
import signal
from contextlib import ExitStack

import anthropic
import jsonschema
import openai
import pytest
from agent_apis import CHAT, MESSAGES, RESPONSES, message, post, prompt_of, read_events, respond
from clusters import signal_worker
from servers import PATIENCE_S, Server, wait_until
from starlette.testclient import TestClient
from text.test_thoughts import GOLDEN, HI
from text.tokenizers_of_kinds import edit_json
from tokenizers import Tokenizer

from sangam import AsyncLLM
from sangam.protocol.messages_body import MessagesBody
from sangam.protocol.responses_body import ResponsesBody
from sangam.server.app import create_app

TEMPLATE = """\
{% if tools %}<|tool_call>{% endif %}\
{% for turn in messages %}({{ turn.reasoning }}){{ turn.content }}{% endfor %}
{% if enable_thinking %}<|channel>thought\n{% else %}<|channel>thought\n<channel|>{% endif %}"""
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Random weights. The token of ~ closes the thought; `fields` make the model write it among letters."""
    folder = shutil.copytree(GOLDEN / "diffusion-gemma", tmp_path_factory.mktemp("gemma") / "model")
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace('"~"', '"<channel|>"'))
    ids = Tokenizer.from_file(str(path)).token_to_id
    added = {ids("<channel|>"): {"content": "<channel|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE, added_tokens_decoder=added)
    log = folder.parent / "requests.jsonl"
    flags = ["--max-denoising-steps", 3, "--seed", 2, "--diffusing", "--allow-unknown-fields"]
    sizes = ["--max-model-len", 512, "--page-size", 16, "--max-num-seqs", 1, "--max-pending", 2]
    flags += ["--worker-timeout", PATIENCE_S]  # the last test freezes the worker, which must not be replaced
    with Server(folder, *flags, *sizes, "--request-log", log, "--allowed-origins", "*") as server:
        biases = {ids(token): 100 for token in ("<channel|>", *"abcdefgh")}
        server.fields, server.request_log = {"logit_bias": biases, "max_tokens": 64}, log
        chat = server.client.post(
            CHAT, json=server.fields | {"messages": HI, "reasoning_effort": "low"}
        ).json()
        reply = chat["choices"][0]["message"]
        server.thought, server.answer = reply["reasoning"], reply["content"]
        server.thought_tokens = chat["usage"]["completion_tokens_details"]["reasoning_tokens"]
        assert server.thought and server.answer
        yield server
    assert "Traceback" not in server.log


def test_a_reasoning_item_comes_first_and_may_be_sent_back_in_any_form(gemma):
    asked = gemma.fields | {"input": HI, "include": ["reasoning.encrypted_content"]}
    reply = respond(gemma, reasoning={"effort": "low", "summary": "auto"}, **asked)
    thought, answer = reply["output"]
    assert thought["content"][0]["text"] == thought["summary"][0]["text"] == gemma.thought
    assert answer["content"][0]["text"] == gemma.answer
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] == gemma.thought_tokens
    forms = [
        {"type": "reasoning", key: thought[key]} for key in ("content", "summary", "encrypted_content", "id")
    ]
    for form in (thought, {"id": thought["id"]}, *forms):
        assert f"({gemma.thought}){gemma.answer}" in prompt_of(
            gemma, RESPONSES, input=[*HI, form, answer, *HI]
        )
    later = {"input": [*HI, thought, answer, *HI], "reasoning": {"context": "current_turn"}}
    assert f"(){gemma.answer}" in prompt_of(gemma, RESPONSES, **later)
    assert respond(gemma, reasoning={"effort": "low"}, **asked)["output"][0]["summary"] == []
    assert len(respond(gemma, reasoning={"effort": "none"}, **asked)["output"]) == 1


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_thinking_block_comes_first_and_may_be_sent_back(gemma, display):
    reply = message(gemma, messages=HI, thinking=THINKING | {"display": display}, **gemma.fields)
    thought, answer = reply["content"]
    assert (thought["thinking"], answer["text"]) == (gemma.thought * (display != "omitted"), gemma.answer)
    assert reply["usage"]["output_tokens_details"] == {"thinking_tokens": gemma.thought_tokens}
    turns = [*HI, {"role": "assistant", "content": reply["content"]}, *HI]
    assert f"({gemma.thought}){gemma.answer}" in prompt_of(gemma, MESSAGES, messages=turns)


def test_a_reply_may_end_within_its_thought_or_have_none(gemma):
    short = gemma.fields | {"max_tokens": 8, "logit_bias": dict([*gemma.fields["logit_bias"].items()][1:])}
    [item] = respond(gemma, input=HI, reasoning={"effort": "low"}, **short)["output"]
    assert (item["type"], item["status"]) == ("reasoning", "incomplete")
    for thinking, kind in ((THINKING, "thinking"), ({"type": "disabled"}, "text"), (None, "text")):
        assert [
            block["type"] for block in message(gemma, messages=HI, thinking=thinking, **short)["content"]
        ] == [kind]


def test_cached_tokens_are_counted_as_each_api_does(gemma):
    turns = [{"role": "user", "content": "a long question " * 8}]
    first, second = (message(gemma, messages=turns, max_tokens=1)["usage"] for _ in range(2))
    cached, total = (
        second["cache_read_input_tokens"],
        first["input_tokens"] + first["cache_read_input_tokens"],
    )
    assert cached > first["cache_read_input_tokens"] and second["input_tokens"] == total - cached
    usage = post(gemma, RESPONSES, input=turns, max_output_tokens=1)["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (total, cached)


@pytest.mark.parametrize(("path", "key"), [(RESPONSES, "input"), (MESSAGES, "messages")])
def test_the_log_the_metrics_openapi_and_cors_cover_the_route(gemma, path, key):
    body = gemma.fields | {key: HI, "reasoning_effort": "low", "return_token_ids": True, "colour": "red"}
    response = gemma.client.post(path, json=body, headers={"Origin": "http://app"})
    reply = response.json()
    assert response.headers["access-control-allow-origin"] == "*"
    assert response.headers.get("request-id") == (
        response.headers["x-request-id"] if path == MESSAGES else None
    )
    assert "Request-Id" in response.headers["access-control-expose-headers"].split(", ")
    wanted = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    assert gemma.client.options(path, headers={"Origin": "http://app", **wanted}).status_code == 200
    lines = wait_until(
        lambda: [line for line in gemma.request_log.read_text().splitlines() if reply["id"] in line],
        "the log",
    )
    record = json.loads(lines[0])
    assert (record["route"], record["completion_tokens"]) == (path, len(reply["token_ids"]))
    assert (
        f'sangam_http_requests_total{{route="{path}",status="200"}} 0.0'
        not in gemma.client.get("/metrics").text
    )
    assert f'route="{path}"' in gemma.client.get("/metrics").text
    operation = gemma.client.get("/openapi.json").json()["paths"][path]["post"]
    jsonschema.validate(reply, operation["responses"]["200"]["content"]["application/json"]["schema"])


def test_a_wrong_key_and_a_model_that_is_loading_have_each_apis_shape():
    client = TestClient(create_app(AsyncLLM("demo"), "demo", "secret"))
    for key, status, kind in (("wrong", 401, "authentication_error"), ("secret", 503, "overloaded_error")):
        for path in (MESSAGES, f"{MESSAGES}/count_tokens"):
            response = client.post(path, json={"messages": HI, "max_tokens": 1}, headers={"x-api-key": key})
            assert response.status_code == status
            assert anthropic.types.ErrorResponse.model_validate(response.json()).error.type == kind
        response = client.post(RESPONSES, json={"input": HI}, headers={"x-api-key": key})
        assert (response.status_code, list(response.json())) == (status, ["error"])


def test_a_full_queue_and_a_failure_within_a_stream(gemma):
    """This stops the server, so it comes last."""
    theirs = anthropic.Anthropic(base_url=gemma.url, api_key="unused", max_retries=0)
    ours = openai.OpenAI(base_url=f"{gemma.url}/v1", api_key="unused", max_retries=0)
    chat = {"model": "", "messages": HI, "max_tokens": 8, "stream": True}
    [worker] = gemma.cluster()["workers"]
    signal_worker(gemma, worker, signal.SIGSTOP)
    with theirs, ours, ExitStack() as stack:
        raw = stack.enter_context(gemma.client.stream("POST", RESPONSES, json={"input": HI, "stream": True}))
        streams = theirs.messages.create(**chat), ours.responses.create(input=HI, stream=True)
        with pytest.raises(anthropic.RateLimitError) as full:
            while True:
                stack.enter_context(theirs.messages.create(**chat))
        assert full.value.body["error"]["type"] == "rate_limit_error"
        gemma.process.send_signal(signal.SIGINT)
        wait_until(gemma.refuses_connections, "the port to close")
        gemma.process.send_signal(signal.SIGINT)
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            list(streams[0])
        with pytest.raises(openai.APIError) as failed:
            list(streams[1])
        *_, error, last = read_events(RESPONSES, raw.read().decode())
    assert failed.value.code == error["code"] == "unavailable"
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", error["message"])
    assert gemma.process.wait(PATIENCE_S) == 130


@pytest.mark.parametrize("key", ["parameters", "input_schema"])
def test_a_tools_schema_counts_under_either_apis_name(key):
    days, talk = {"properties": {"days": {}}}, [{"role": "user", "content": "Hi"}]
    for schema in (days, []):
        tool, fields = {"name": "rest", key: schema}, {"max_tokens": 1, "parallel_tool_calls": False}
        for body in (
            MessagesBody(messages=talk, tools=[tool], tool_choice={"type": "any"}, **fields),
            ResponsesBody(input=talk, tools=[tool | {"type": "function"}], **fields),
        ):
            assert body.chat.tools[0]["function"]["parameters"] == schema
            assert body.chat.parallel_tool_calls is False
