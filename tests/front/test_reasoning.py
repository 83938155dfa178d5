"""DiffusionGemma's thoughts, calls and drafts, from a real worker to each client."""

import io
import json
import shutil

import jsonschema
import openai
import pytest
from browsers import CHROMIUM, chromium
from front.test_chat import chat_with, piped
from playwright.sync_api import expect
from rich.console import Console
from servers import PATIENCE_S, Server
from text.test_thoughts import GOLDEN, HI
from text.tokenizers_of_kinds import edit_json
from tokenizers import Tokenizer

from sangam.cli.chat.views import LiveView
from sangam.text.terminal import for_terminal

TEMPLATE = """\
{% if tools %}<|tool_call>{% endif %}{{ messages[-1].content }}
{% if enable_thinking %}<|channel>thought\n{% else %}<|channel>thought\n<channel|>{% endif %}"""
FLAGS = {"reasoning_effort": "low", "max_denoising_steps": 3, "seed": 2}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Random weights. The token of ~ closes the thought; `biases` make the model write it among letters."""
    folder = shutil.copytree(GOLDEN / "diffusion-gemma", tmp_path_factory.mktemp("gemma") / "model")
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace('"~"', '"<channel|>"'))
    tokenizer = Tokenizer.from_file(str(path))
    close_id = tokenizer.token_to_id("<channel|>")
    added = {close_id: {"content": "<channel|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE, added_tokens_decoder=added)
    flags = [part for name, value in FLAGS.items() for part in (f"--{name.replace('_', '-')}", value)]
    with Server(folder, "--served-model-name", "gemma", "--max-model-len", 512, *flags) as server:
        server.key, server.close_id = "unused", close_id
        server.biases = {tokenizer.token_to_id(token): 100 for token in ("<channel|>", *"abcdefgh")}
        yield server
    assert "Traceback" not in server.log


def ask(server, stream=False, **fields):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key)
    fields = {"max_tokens": 64, "logit_bias": server.biases, "return_token_ids": True} | fields
    return client.chat.completions.create(model="gemma", messages=HI, stream=stream, extra_body=fields)


def test_the_thought_is_split_off_whether_streamed_or_not(gemma):
    whole, chunks = ask(gemma, n=2), [chunk.choices[0] for chunk in ask(gemma, stream=True, n=2)]
    assert whole.choices[0].message.reasoning and whole.choices[0].message.content
    counted = 0
    for choice in whole.choices:
        end = choice.token_ids.index(gemma.close_id)
        parts = (choice.token_ids[:end], choice.token_ids[end + 1 :])
        texts = (gemma.client.post("/detokenize", json={"tokens": part}).json()["prompt"] for part in parts)
        reasoning, answer = (text.replace("<channel|>", "") for text in texts)
        assert choice.message.reasoning == choice.message.reasoning_content == (reasoning or None)
        assert choice.message.content == answer
        deltas = [chunk.delta for chunk in chunks if chunk.index == choice.index]
        assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == reasoning
        assert "".join(delta.content for delta in deltas) == answer
        counted += end + 1
    assert whole.usage.completion_tokens_details.reasoning_tokens == counted
    assert ask(gemma, reasoning_effort="none").choices[0].message.reasoning is None
    hidden = ask(gemma, include_reasoning=False).choices[0].message
    assert (hidden.content, hidden.model_extra) == (whole.choices[0].message.content, {})


def test_drafts_are_rewritten_and_end_as_the_whole_reply(gemma):
    whole = ask(gemma, max_denoising_steps=24).choices[0].message
    chunks = [chunk.choices[0] for chunk in ask(gemma, stream=True, diffusing=True, max_denoising_steps=24)]
    assert (chunks[-1].delta.reasoning, chunks[-1].delta.content) == (whole.reasoning, whole.content)
    assert any(not whole.content.startswith(chunk.delta.content) for chunk in chunks)
    assert not any("<" in chunk.delta.content for chunk in chunks)


@pytest.mark.parametrize("effort", ["none", "high"])
def test_a_call_is_valid_with_thinking_on_or_off(gemma, effort):
    values = {"to": {"type": "string", "maxLength": 2}, "by": {"enum": ["bus", 1]}}
    schema = {"type": "object", "properties": values, "required": list(values)}
    tools = [{"type": "function", "function": {"name": "go", "parameters": schema}}]
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "max_denoising_steps": 1}
    [choice] = ask(gemma, tools=tools, reasoning_effort=effort, max_tokens=256, **fields).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert bool(choice.message.reasoning) == (effort == "high")
    [call] = choice.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), schema)


def test_the_terminal_shows_the_thought_above_the_answer(gemma):
    whole, screen = ask(gemma).choices[0].message, io.StringIO()
    with LiveView(Console(file=screen, width=200)) as view:
        for chunk in ask(gemma, stream=True, **view.fields):
            view.show(chunk.model_dump())
    assert view.text == whole.content
    assert screen.getvalue().lstrip().startswith(f"{whole.reasoning}\n\n{whole.content}\n")


def test_a_pipe_gets_the_thought_on_standard_error(gemma):
    whole = ask(gemma, logit_bias=None, max_tokens=8).choices[0].message
    outcome = piped(chat_with(gemma, "--max-tokens", 8), b"Hi")
    assert outcome[:2] == (0, "\n")
    assert outcome[2].startswith(for_terminal(whole.reasoning))


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")
def test_the_playground_shows_the_thought_apart(gemma):
    whole = ask(gemma).choices[0].message

    def with_biases(route):
        route.continue_(
            post_data=route.request.post_data_json | {"logit_bias": gemma.biases, "max_tokens": 64}
        )

    with chromium() as browser:
        page = browser.new_page(reduced_motion="reduce")
        page.route("**/completions", with_biases)
        page.goto(gemma.url)
        page.locator("#prompt").fill("Hi")
        page.keyboard.press("Enter")
        expect(page.locator(".summary")).to_contain_text("tokens a pass", timeout=1000 * PATIENCE_S)
        assert page.locator(".thought").text_content() == whole.reasoning
        assert page.locator(".text").text_content() == whole.content
        assert "".join(page.locator(".text .token").all_text_contents()) == whole.content
