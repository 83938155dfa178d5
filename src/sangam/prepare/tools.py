"""Makes the grammar that keeps every tool call valid, from OpenAI's `tools` and `tool_choice`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sangam.core.errors import RequestError
from sangam.prepare.arguments import GemmaArguments, XmlArguments
from sangam.prepare.lark import ANY_BYTES, ANY_TEXT, Rules, literal, text_without
from sangam.prepare.schemas import json_rule
from sangam.text.call_forms import GEMMA_CALLS, GEMMA_QUOTE, JSON_CALLS, XML_CALLS, CallForm, JsonPatterns
from sangam.text.calls import CallReader, spell_name
from sangam.text.checks import quote, to_json
from sangam.text.thoughts import ThoughtForm
from sangam.validation.prompts import Chat, Tool

MAX_TOOLS_CHARS = 2**16

_NAME_PATTERN = r"[A-Za-z0-9_.:-]{1,128}"
_NO_ARGUMENTS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ToolUse:
    """How the prompt offers the tools, and how the reply is held to them and read."""

    tools: list[dict[str, Any]]  # all that the model is told of
    grammar: str
    reply_start: str  # of a call that must come: it goes in the prompt, and costs no pass
    after_text: bool  # a call may follow plain text
    forced: bool = True  # the reply must be a call
    form: CallForm = JSON_CALLS
    json_patterns: JsonPatterns = field(default_factory=dict)

    def reader(self) -> CallReader:
        return CallReader(self.reply_start, self.after_text, self.form, self.json_patterns)


def tool_use_of(
    chat: Chat, answer_rule: str | None, form: CallForm = JSON_CALLS, thought: ThoughtForm | None = None
) -> ToolUse | None:
    """None if nothing may be called. `answer_rule` is the Lark rule for a reply that is not a call.

    `thought` is given if the reply is split, and so may begin with a thought.
    """
    functions, parallel = _functions_by_name(chat.tools or []), chat.parallel_tool_calls is not False
    mode, names = _callable(chat.tool_choice or "auto", set(functions))
    if mode == "none" or not names:
        return None
    rules, calls, patterns = Rules(), {}, {}
    for index, (name, function) in enumerate(functions.items()):
        if name not in names:
            continue
        param = f"tools[{index}].function.parameters"
        schema = _object_schema(function.get("parameters"), param)
        if form is GEMMA_CALLS:
            calls[name] = f"{literal(name)} {GemmaArguments(schema, param, rules).rule}"
        elif form is XML_CALLS:
            arguments = XmlArguments(schema, param, rules)
            calls[name], patterns[name] = f"{literal(name + '>')} {arguments.rule}", arguments.json_patterns
        else:
            calls[name] = f"{literal(spell_name(name) + ' ')} {json_rule(schema, param)}"
    described = [{"type": "function", "function": function} for function in functions.values()]
    tag, before_name = literal(form.tag), literal(form.before_name)
    prefills = form is JSON_CALLS and thought is None
    if prefills and (mode == "named" or (mode == "required" and len(calls) == 1 and not parallel)):
        [(name, call)] = calls.items()
        grammar = 'start: " "' + call.removeprefix(literal(spell_name(name) + " "))
        return ToolUse(described, grammar, form.tag + form.before_name + spell_name(name), after_text=False)

    more = f"({literal(form.separator)} {tag} {before_name} call)*" if parallel and mode != "named" else ""
    lines = [f"calls: call {more}", f"call: ({' | '.join(calls.values())}) {literal(form.end)}", *rules.lines]
    reply_start, after_text = "", mode == "auto" and answer_rule is None
    if mode != "auto" and prefills:
        start, reply_start = "calls", form.tag + form.before_name
    elif mode != "auto":
        start = f"{tag} {before_name} calls"
    else:
        start = f"answer | opening {before_name} calls"
        if after_text:
            lines += ["answer: TEXT", f"opening[lazy]: TEXT {tag}", f"TEXT: {_free_text(thought)}"]
        else:
            lines += [f"answer: {answer_rule}", f"opening: {tag}"]
    return ToolUse(
        described,
        "\n".join([f"start: {start}", *lines]),
        reply_start,
        after_text,
        mode != "auto",
        form,
        patterns,
    )


def _free_text(thought: ThoughtForm | None) -> str:
    """The text before a call must not pass for a thought, or a call that is only mused on would be made."""
    if thought is None:
        return ANY_TEXT
    if thought.reserved:
        return text_without(thought.opening, thought.closing, GEMMA_QUOTE, GEMMA_CALLS.end)
    return f"{ANY_TEXT} & ~(/[ \\n]*/ {literal(thought.opening)} {ANY_BYTES})"


def _functions_by_name(tools: list[Tool]) -> dict[str, dict[str, Any]]:
    if (size := len(to_json(tools, "tools"))) > MAX_TOOLS_CHARS:
        raise RequestError(f"`tools` has {size} characters; the limit is {MAX_TOOLS_CHARS}", "tools")
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        name, where = tool["function"]["name"], f"tools[{index}].function.name"
        if not re.fullmatch(_NAME_PATTERN, name) or name in functions:
            raise RequestError(
                f"`{where}` must be unique and match {_NAME_PATTERN}, not be {quote(name)}", where
            )
        shown = (item for item in tool["function"].items() if item[0] != "strict" and item[1] is not None)
        functions[name] = dict(shown)
    return functions


def _callable(choice: Any, names: set[str]) -> tuple[str, set[str]]:
    """The mode, and the functions that may be called."""
    if isinstance(choice, str):
        mode, chosen = choice, names
    elif choice.get("type") == "allowed_tools":
        allowed = choice["allowed_tools"]
        mode, chosen = allowed["mode"], {tool["function"]["name"] for tool in allowed["tools"]}
    else:
        mode, chosen = "named", {choice["function"]["name"]}
    if mode == "required" and not chosen:
        raise RequestError("`tool_choice` requires a call, but there is no tool to call", "tool_choice")
    if unknown := chosen - names:
        raise RequestError(
            f"`tool_choice` names {quote(min(unknown))}, which is not in `tools`", "tool_choice"
        )
    return mode, chosen


def _object_schema(parameters: object, param: str) -> object:
    if parameters is None or parameters == {}:
        parameters = _NO_ARGUMENTS
    if isinstance(parameters, Mapping):
        if parameters.get("type", "object") != "object":
            raise RequestError(f"`{param}` must describe an object", param)
        parameters = {**parameters, "type": "object"}
    return parameters
