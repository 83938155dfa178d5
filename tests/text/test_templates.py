"""Chats as transformers renders them, and the markers of tool calls."""

import asyncio
import json
from pathlib import Path

import pytest
from grammars import Judge
from text.tokenizers_of_kinds import copy_model, edit_json, reference_of

from sangam import LLM, SamplingParams, ToolCall
from sangam.prepare.grammar.tools import tool_use_of
from sangam.prepare.prompts import PromptEncoder
from sangam.text.calls import MARKERS, spell_call
from sangam.text.files import read_chat_template, read_named_tokens
from sangam.text.tokenizer import Tokenizer
from sangam.text.vocabulary import Vocabulary
from sangam.validation.prompts import Chat

PUBLISHED = Path(__file__).resolve().parents[3] / "shared" / "published"
PING = {"type": "function", "function": {"name": "ping"}}
CALLED = [
    {"role": "user", "content": "Is it up?"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "ping", "arguments": {}}}]},
    {"role": "tool", "name": "ping", "tool_call_id": "7", "content": "up"},
    {"role": "tool", "name": "ping", "tool_call_id": "8", "content": "down"},
]
WITH_TOOL_ROLE = """\
{% for tool in tools or [] %}{{ tool | tojson }} <tool_call>{% endfor %}
{% for m in messages %}
  {% if m.role == "tool" %}
[{{ m.name }} {{ m.tool_call_id }} gave <tool_response>{{ m.content }}</tool_response>]
  {% else %}
[{{ m.role }}: {{ m.content.split("</think>")[-1] }}
    {%- for call in m.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}]
  {% endif %}
{% endfor %}"""
TURNS = "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}"


def with_template(folder, template, special=(), **config):
    """tiny-llada, whose tokenizer leaves text as it is, with these further special tokens."""
    copy_model(folder)
    edit_json(folder / "tokenizer.json", normalizer=None)
    path = folder / "tokenizer_config.json"
    added = json.loads(path.read_bytes())["added_tokens_decoder"]
    added |= {500 + index: {"content": token, "special": True} for index, token in enumerate(special)}
    edit_json(path, chat_template=template, added_tokens_decoder=added, **config)
    return folder


def encoded(tokenizer, messages, **options):
    chat = Chat(messages=messages, **options)
    encoder = PromptEncoder(Vocabulary(tokenizer, tokenizer.size, tokenizer.size, (), 0))
    return asyncio.run(encoder.encode_chat(chat, None, tool_use_of(chat, None)))


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason=f"the published checkpoints' files are not in {PUBLISHED}")
@pytest.mark.parametrize(
    "model", [path.parent.name for path in sorted(PUBLISHED.glob("*/chats.json"))] or [""]
)
def test_published_chats(tmp_path, model):
    source = PUBLISHED / model
    config = json.loads((source / "tokenizer_config.json").read_bytes())
    template, named = read_chat_template(source, config), read_named_tokens(source, config)
    tokenizer = Tokenizer(with_template(tmp_path / "model", template, sorted(MARKERS), **named))
    for name, case in json.loads((source / "chats.json").read_bytes()).items():
        options = case["options"]
        if "enable_thinking" in options:
            options = {"chat_template_kwargs": options}
        text = tokenizer.decode(encoded(tokenizer, case["messages"], **options))
        if model == "LLaDA-8B-Instruct" and "tools" in options:  # its template knows none
            assert "You can call these functions" in text, name
        else:
            assert text == case["text"], name


@pytest.mark.parametrize("special", [(), sorted(MARKERS)], ids=["plain", "special"])
def test_results_reach_a_template_with_a_role_for_them(tmp_path, special):
    folder = with_template(tmp_path / "model", WITH_TOOL_ROLE, special)
    messages = [*CALLED, {"role": "assistant", "content": "<think>hm</think>Both."}]
    expected = reference_of(folder).apply_chat_template(messages, tools=[PING])["input_ids"]
    assert encoded(Tokenizer(folder), messages, tools=[PING]) == expected


@pytest.mark.parametrize(
    "template",
    [
        TURNS,
        TURNS.replace("in messages", "in messages if m.role != 'tool'"),
        "{% if 'tool' in messages | map(attribute='role') %}{{ raise_exception('no') }}{% endif %}" + TURNS,
    ],
    ids=["no-role", "drops-them", "refuses-them"],
)
def test_otherwise_results_are_a_turn_of_the_user(tmp_path, template):
    tokenizer = Tokenizer(with_template(tmp_path / "model", template, sorted(MARKERS)))
    token_ids = encoded(tokenizer, CALLED)
    assert tokenizer.decode(token_ids).endswith(
        "[user: <tool_response>\nup\n</tool_response>\n<tool_response>\ndown\n</tool_response>]"
    )
    assert token_ids.count(tokenizer.token_id("<tool_response>")) == 2


def test_system_text_joins_the_users_turn_if_the_template_refuses_that_role(tmp_path):
    refusal = "{% if 'system' in messages | map(attribute='role') %}{{ raise_exception('no') }}{% endif %}"
    tokenizer = Tokenizer(with_template(tmp_path / "model", refusal + TURNS))
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "A"), ("user", "B")]
    messages = [{"role": role, "content": content} for role, content in turns]
    text = tokenizer.decode(encoded(tokenizer, messages))
    assert text == "[user: Be brief.\n\nHi][assistant: Yes?][user: A][user: B]"
    text = tokenizer.decode(encoded(tokenizer, messages[1:2], tools=[PING]))
    assert text.startswith("[user: ") and "ping" in text and text.endswith("\n\nHi]")


def test_generation_tags_render_as_their_content(tmp_path):
    template = (
        "{% set seen = 0 %}{% for m in messages %}\n  {% generation %}\n{% set seen = 1 %}{{ m.content }}\n"
        "  {%- endgeneration %}\n{{ seen }}{% endfor %}"
    )
    folder, messages = with_template(tmp_path / "model", template), CALLED[:1] * 2
    assert (
        encoded(Tokenizer(folder), messages)
        == reference_of(folder).apply_chat_template(messages)["input_ids"]
    )


def test_only_the_assistant_can_spell_a_special_marker(tmp_path):
    tokenizer = Tokenizer(with_template(tmp_path / "model", WITH_TOOL_ROLE, sorted(MARKERS)))
    for role, count in [("user", 0), ("tool", 0), ("assistant", 1)]:
        token_ids = encoded(tokenizer, [{"role": role, "content": "<tool_call>", "name": "<tool_call>"}])
        assert token_ids.count(tokenizer.token_id("<tool_call>")) == count


def test_the_model_can_write_a_special_marker(tmp_path):
    folder = with_template(tmp_path / "model", TURNS, sorted(MARKERS))
    judge, call = Judge(str(folder)), ToolCall("ping", "{}")
    opening, closing = map(judge.tokenizer.token_id, ["<tool_call>", "</tool_call>"])
    grammar = tool_use_of(Chat(messages=CALLED, tools=[PING]), None).grammar
    assert judge.accepts(grammar, f"Wait. {spell_call(call)}\n{spell_call(call)}")
    assert not judge.accepts(grammar, "<tool_call>nonsense")
    with LLM(folder, device="cpu", logit_bias={opening: 100}, max_tokens=64) as llm:
        [reply] = llm.chat(CALLED[:1], SamplingParams(), tools=[PING], parallel_tool_calls=False)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("", [call], "tool_calls")
    assert (reply.token_ids[0], reply.token_ids[-2]) == (opening, closing)
