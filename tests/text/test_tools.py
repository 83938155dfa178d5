import json

import jsonschema
import pytest
from grammars import grammar_of_format, judge_of
from hypothesis import given
from hypothesis import strategies as st
from oracle_requests import FOLDERS, STORY

from sangam.prepare.chats import turns_of
from sangam.prepare.grammar.tools import tool_use_of
from sangam.text.calls import CallReader, ToolCall, spell_call
from sangam.text.chat import ChatOptions, ChatTemplate, Message
from sangam.validation.prompts import Chat

SCHEMAS = {
    "paint": {
        "type": "object",
        "properties": {"colour": {"$ref": "#/$defs/item"}, "note": {"type": "string"}},
        "required": ["colour"],
        "$defs": {"item": {"enum": ["red", "blue"]}},
    },
    "paint_all": {
        "properties": {"coats": {"$ref": "#/$defs/item"}},
        "required": ["coats"],
        "$defs": {"item": {"type": "integer", "minimum": 1, "maximum": 3}},
    },
    "rest": None,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": s}} for name, s in SCHEMAS.items()]
PAINT = ToolCall("paint", '{"colour": "red", "note": "}\\n</tool_call><tool_call>, \\"arguments\\": "}')
REST = ToolCall("rest", "{}")

both_models = pytest.mark.parametrize("model", FOLDERS)


def use_of(choice, parallel=True, answer_rule=None):
    chat = Chat(messages=STORY, tools=TOOLS, tool_choice=choice, parallel_tool_calls=parallel)
    return tool_use_of(chat, answer_rule)


def named(name):
    return {"type": "function", "function": {"name": name}}


@both_models  # `<tool_call>` is one token for Dream, and several for LLaDA
def test_auto_allows_text_and_valid_calls_only(model):
    def accepts(text, parallel=True):
        return judge_of(model).accepts(use_of("auto", parallel).grammar, text)

    two = f"{spell_call(PAINT)}\n{spell_call(REST)}"
    for text in ("", "a < b\n{", "<tool", spell_call(REST), f"Let me see.\n{spell_call(PAINT)}", two):
        assert accepts(text), text
    assert not accepts(two, parallel=False)
    wrong = [("nap", "{}"), ("rest", '{"a": 1}'), ("paint", "{}"), ("paint_all", '{"coats": "red"}')]
    for text in ("Hi <tool_call>", spell_call(REST) + " Done.", *(spell_call(ToolCall(*w)) for w in wrong)):
        assert not accepts(text), text


@both_models
@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", set(SCHEMAS)),
        (named("paint"), {"paint"}),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("rest")]}},
            {"rest"},
        ),
    ],
)
def test_every_sentence_of_a_forced_grammar_reads_as_valid_calls(model, choice, names):
    use, seen = use_of(choice), set()
    for text in judge_of(model).sentences(use.grammar, 25):
        content, calls = use.reader().feed(text, last=True)
        assert (content, len(calls)) == ("", max(1, text.count("\n</tool_call>")))
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name] or {"const": {}})
            seen.add(name)
    assert seen == names


def test_with_a_format_a_reply_is_either_json_or_calls():
    use = use_of(None, answer_rule=grammar_of_format({"type": "json_object"}).removeprefix("start: "))
    answer = '{"a": "<tool_call>"}'
    verdicts = [
        judge_of("tiny-dream").accepts(use.grammar, text) for text in (answer, spell_call(REST), "Hi")
    ]
    assert verdicts == [True, True, False]
    assert use.reader().feed(answer, last=True) == (answer, None)
    assert use.reader().feed(spell_call(REST), last=True) == ("", [REST])


@given(st.text("a <t\n", max_size=6), st.lists(st.sampled_from([PAINT, REST]), max_size=2), st.data())
def test_a_reply_reads_the_same_however_it_is_cut(lead, calls, data):
    text = lead + "\n".join(map(spell_call, calls))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    reader = CallReader("", after_text=True)
    pieces = [reader.feed(text[a:b], last=b is None) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert "".join(content for content, _ in pieces) == (lead.rstrip() if calls else lead)
    assert [call for _, found in pieces for call in found or ()] == calls


def test_a_call_that_is_cut_short_is_left_out():
    first, second = spell_call(REST) + "\n", spell_call(PAINT)
    arguments_end = second.index(PAINT.arguments) + len(PAINT.arguments)
    for length in range(len(second)):
        _, calls = CallReader("", after_text=True).feed(first + second[:length], last=True)
        assert calls == ([REST, PAINT] if length >= arguments_end else [REST])


def test_earlier_calls_and_results_are_spelled_as_the_model_writes_them():
    calls = [{"id": "1", "type": "function", "function": call._asdict()} for call in (REST, PAINT)]
    results = [{"role": "tool", "tool_call_id": "1", "content": text} for text in "ab"]
    turns = turns_of([{"role": "assistant", "content": None, "tool_calls": calls}, *results])
    template = ChatTemplate("{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}", {})
    assert template.render(turns, ChatOptions(), "$") == (
        f'[assistant: <tool_call>\n{{"name": "rest", "arguments": {{}}}}\n</tool_call>\n{spell_call(PAINT)}]'
        "[user: <tool_response>\na\n</tool_response>\n<tool_response>\nb\n</tool_response>]"
    )


def test_a_template_that_knows_tools_describes_them_itself():
    options = ChatOptions(tools=[named("rest")], variables={"mood": "calm"})
    turns = "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}"
    chat = [Message("system", "Be kind."), Message("user", "Hi")]
    native = ChatTemplate("{{ mood }} {{ tools[0].function.name }} <tool_call>" + turns, {})
    assert native.render(chat, options, "$") == "calm rest <tool_call>[system: Be kind.][user: Hi]"
    plain = ChatTemplate(turns, {}).render(chat, options, "$")
    assert plain.startswith('[system: Be kind.\n\nYou can call these functions:\n{"name": "rest"}\n')
    assert plain.endswith("</tool_call>][user: Hi]")
