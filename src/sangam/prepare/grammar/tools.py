"""Makes the grammar that keeps every tool call valid, from OpenAI's `tools` and `tool_choice`."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sangam.core.errors import RequestError
from sangam.prepare.grammar.arguments import GemmaArguments, XmlArguments, any_order_rule
from sangam.prepare.grammar.keywords import Keywords, SchemaSource
from sangam.prepare.grammar.lark import ANY_BYTES, ANY_TEXT, Rules, UnspellableError, literal, text_without
from sangam.prepare.grammar.schemas import part_rule, rewritten
from sangam.text.call_forms import GEMMA_CALLS, GEMMA_QUOTE, JSON_CALLS, XML_CALLS, CallForm, JsonPatterns
from sangam.text.calls import CallReader, spell_name
from sangam.text.checks import quote, to_json
from sangam.text.thoughts import ThoughtForm
from sangam.validation.compound import MAX_GRAMMAR_CHARS
from sangam.validation.prompts import Chat, Tool

MAX_TOOLS_CHARS = 2**19
MAX_NAME_CHARS = 256

_SPARE_CHARS = 2**13  # of a grammar, for what surrounds the calls
_ANY_ARGUMENTS = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ToolUse:
    """How a reply is held to the tools that may be called, and how it is read."""

    grammar: str
    reply_start: str  # of a call that must come: it goes in the prompt, and costs no pass
    after_text: bool  # a call may follow plain text
    forced: bool = True  # the reply must be a call
    form: CallForm = JSON_CALLS
    json_patterns: JsonPatterns = field(default_factory=dict)

    def reader(self) -> CallReader:
        return CallReader(self.reply_start, self.after_text, self.form, self.json_patterns)


class _OfferedFunction(NamedTuple):
    """A tool as the model is shown it, and where its schema stands in the request."""

    shown: dict[str, Any]
    source: SchemaSource


def tool_use_of(
    chat: Chat,
    answer_rule: str | None,
    form: CallForm = JSON_CALLS,
    thought: ThoughtForm | None = None,
    keywords: Keywords | None = None,
) -> ToolUse | None:
    """None if nothing may be called. `answer_rule` is the Lark rule for a reply that is not a call.

    `thought` is given if the reply is split, and so may begin with a thought.
    """
    functions, parallel = _functions_by_name(chat.tools or []), chat.parallel_tool_calls is not False
    mode, names = _callable(chat.tool_choice or "auto", set(functions))
    if mode == "none" or not names:
        return None
    openings = {name: _opening(name, form) for name in functions if name in names}
    taken = len(answer_rule or "") + sum(len(opening) + 16 for opening in openings.values())
    rules, calls, patterns = Rules(MAX_GRAMMAR_CHARS - _SPARE_CHARS - taken), {}, {}
    for name in sorted(openings, key=lambda name: not functions[name].source.strict):  # they get room first
        shown, source = functions[name]
        rule, patterns[name] = _arguments(
            shown.get("parameters"), source, form, rules, keywords or Keywords()
        )
        calls[name] = f"{openings[name]} {rule}"
    if any(call.endswith(" any_arguments") for call in calls.values()):
        rules.lines.append(f"any_arguments: {part_rule(_ANY_ARGUMENTS, {})}")
    tag, before_name = literal(form.tag), literal(form.before_name)
    prefills = form is JSON_CALLS and thought is None
    if prefills and (mode == "named" or (mode == "required" and len(calls) == 1 and not parallel)):
        [(name, call)] = calls.items()
        grammar = "\n".join(['start: " "' + call.removeprefix(openings[name]), *rules.lines])
        return ToolUse(grammar, form.tag + form.before_name + spell_name(name), after_text=False)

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


def shown_tools(chat: Chat) -> list[dict[str, Any]]:
    """What the model is told of: every tool, whichever it may call."""
    functions = _functions_by_name(chat.tools or []).values()
    return [{"type": "function", "function": one.shown} for one in functions]


def plainly_shown(tool: Mapping[str, Any]) -> dict[str, Any]:
    """For a template that cannot spell every schema: each property is only a type and a description."""
    parameters = tool["function"].get("parameters")
    schema = parameters if isinstance(parameters, dict) else {}
    listed, required = schema.get("properties"), schema.get("required")
    properties = {}
    for key, value in listed.items() if isinstance(listed, dict) else ():
        kind = value.get("type") if isinstance(value, dict) else None
        properties[key] = {
            "type": kind if kind in ("integer", "number", "boolean", "array", "object") else "string",
            "description": json.dumps(value, ensure_ascii=False),
        }
    required = [key for key in properties if isinstance(required, list) and key in required]
    plain = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"description": "", **tool["function"], "parameters": plain}}


def _opening(name: str, form: CallForm) -> str:
    if form is JSON_CALLS:
        return literal(spell_name(name) + " ")
    if form is GEMMA_CALLS and "{" in name:
        raise RequestError(f"this model cannot call {quote(name)}: a {{ ends the name in its calls", "tools")
    return literal(name + ">" if form is XML_CALLS else name)


def _arguments(
    parameters: object, source: SchemaSource, form: CallForm, rules: Rules, keywords: Keywords
) -> tuple[str, Mapping[str, str]]:
    """The rule for a tool's arguments, and its entry in `JsonPatterns`."""
    root = rewritten(_object_schema(parameters, source), source, keywords) or _ANY_ARGUMENTS
    if form is not JSON_CALLS:
        with suppress(UnspellableError), rules.all_or_none():
            if form is GEMMA_CALLS:
                return GemmaArguments(root, rules).rule, {}
            arguments = XmlArguments(root, rules)
            return arguments.rule, arguments.json_patterns
    try:
        rule = any_order_rule(root, rules)  # every form takes JSON too
    except UnspellableError as error:
        if keywords.is_strict(source):
            raise source.unenforceable(f"with the other tools, it {error}", "") from None
        rule = "any_arguments"
    return f'"\\n" {rule}' if form is XML_CALLS else rule, {}


def _functions_by_name(tools: list[Tool]) -> dict[str, _OfferedFunction]:
    """Of tools that share a name, as those of two MCP servers may, a strict one counts, or else the last."""
    # Python's generators write Infinity and NaN, as bounds and defaults, though JSON has neither.
    if len(text := to_json(tools, "tools", allow_nan=True)) > MAX_TOOLS_CHARS:
        raise RequestError(f"`tools` has {len(text)} characters; the limit is {MAX_TOOLS_CHARS}", "tools")
    functions: dict[str, _OfferedFunction] = {}
    for index, tool in enumerate(json.loads(text, parse_constant=lambda _: None)):
        shown = {key: value for key, value in tool["function"].items() if value is not None}
        name, strict, where = shown["name"], shown.pop("strict", None) is True, f"tools[{index}].function"
        if not (0 < len(name) <= MAX_NAME_CHARS and name.isprintable()):
            complaint = f"must be 1 to {MAX_NAME_CHARS} printable characters, not {quote(name)}"
            raise RequestError(f"`{where}.name` {complaint}", f"{where}.name")
        if name not in functions or not functions[name].source.strict:
            functions[name] = _OfferedFunction(shown, SchemaSource(f"{where}.parameters", strict, name))
        elif strict and shown != functions[name].shown:
            complaint = f"must be unique among strict tools, but {quote(name)} is taken"
            raise RequestError(f"`{where}.name` {complaint}", f"{where}.name")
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


def _object_schema(parameters: object, source: SchemaSource) -> object:
    if isinstance(parameters, str) and not source.strict:
        with suppress(ValueError, RecursionError, RequestError):
            parameters = json.loads(to_json(json.loads(parameters), source.param))
    if parameters in (None, {}, [], ""):
        return _NO_ARGUMENTS
    if not isinstance(parameters, Mapping):
        return parameters if source.strict else _ANY_ARGUMENTS
    if source.strict and not re.search("object|dict", str(parameters.get("type") or "object").lower()):
        raise source.error("must describe an object")
    return {**parameters, "type": "object"}
