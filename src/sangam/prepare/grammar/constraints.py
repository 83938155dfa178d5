"""Makes one grammar of a request's tools, `response_format` and vLLM's fields for structured output."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from sangam.core.errors import RequestError
from sangam.prepare.grammar.arguments import any_order_rule
from sangam.prepare.grammar.keywords import Keyword, Keywords, SchemaSource
from sangam.prepare.grammar.lark import Rules, UnspellableError
from sangam.prepare.grammar.schemas import rewritten
from sangam.prepare.grammar.tools import ToolUse, tool_use_of
from sangam.text.call_forms import JSON_CALLS, CallForm
from sangam.text.checks import quote
from sangam.text.thoughts import ThoughtForm
from sangam.validation.compound import MAX_GRAMMAR_CHARS, MAX_SCHEMA_CHARS
from sangam.validation.foreign import refuse_unknown
from sangam.validation.prompts import Chat

MAX_GBNF_RULES = 1024  # converting takes time as their square

# The kind of constraint that each field gives.
_KINDS = {
    "response_format": "format",
    "grammar": "grammar",
    "guided_json": "json",
    "guided_choice": "choice",
    "guided_regex": "regex",
}
# Options of `structured_outputs` that only allow or forbid what we never write.
_HARMLESS_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "disable_fallback")


class Constraint(NamedTuple):
    """What one field asks of the reply."""

    param: str
    kind: str  # format, json, choice, regex or grammar
    value: Any


class ReplyGrammar(NamedTuple):
    """The grammar, in Lark, that a request's replies follow."""

    lark: str
    param: str  # the field that errors in it are blamed on
    is_json: bool
    tool_use: ToolUse | None
    keywords: Mapping[Keyword, str]  # those of its schemas, each with the path of its property
    without: Callable[[Collection[Keyword]], "ReplyGrammar | None"]  # builds it again, less some of them


def take_constraint(fields: dict[str, Any], names: Mapping[str, str]) -> Constraint | None:
    """Remove from `fields` all that constrain the reply, of which at most one may be in use."""
    asked = [
        Constraint(names.get(name, name), kind, value)
        for name, kind in _KINDS.items()
        if (value := fields.pop(name, None)) is not None and (kind != "format" or value["type"] != "text")
    ]
    for kind, value in fields.pop("structured_outputs", {}).items():
        if kind == "json_object":
            asked.append(Constraint("structured_outputs.json_object", "json", {"type": "object"}))
        elif kind in ("json", "choice", "regex", "grammar"):
            asked.append(Constraint(f"structured_outputs.{kind}", kind, value))
        elif kind not in _HARMLESS_OPTIONS:
            refuse_unknown(f"structured_outputs.{kind}", "structured_outputs")
    asked = [one for one in asked if (one.kind, one.value) != ("grammar", "")]  # llama.cpp's default
    if len(asked) > 1:
        first, second = asked[0].param, asked[1].param
        raise RequestError(f"`{first}` and `{second}` both constrain the reply: give only one", second)
    return asked[0] if asked else None


def build_grammar(
    constraint: Constraint | None,
    chat: Chat | None = None,
    form: CallForm = JSON_CALLS,
    thought: ThoughtForm | None = None,
    dropped: Collection[Keyword] = (),
) -> ReplyGrammar | None:
    """None if any reply will do. A large schema takes a while."""
    param, kind, value = constraint or Constraint("", "", None)
    keywords, without = Keywords(dropped), partial(build_grammar, constraint, chat, form, thought)
    rule, is_json = _rule(kind, value, param, keywords), kind in ("format", "json")
    if tool_use := chat and tool_use_of(chat, rule, form, thought, keywords):
        if kind == "grammar":
            raise RequestError(f"`{param}` cannot be combined with `tools`", param)
        return ReplyGrammar(
            tool_use.grammar, "tools", is_json or not tool_use.after_text, tool_use, keywords.kept, without
        )
    if constraint is None:
        return None
    lark = _as_lark(value, param) if rule is None else f"start: {rule}"
    return ReplyGrammar(lark, param, is_json, None, keywords.kept, without)


def _rule(kind: str, value: Any, param: str, keywords: Keywords) -> str | None:
    """The body of a Lark rule for the reply, unless the constraint is a whole grammar."""
    match kind:
        case "format":
            return _json_rule(*_schema_of_format(value, param), keywords)
        case "json":
            return _json_rule(_parsed(value, param), SchemaSource(param), keywords)
        case "choice":
            return _choice_rule(value, param)
        case "regex":
            return f"/(?:{regex_to_lark(value, 'dw')})/"
    return None


def _as_lark(grammar: str, param: str) -> str:
    """vLLM's and llama.cpp's users write GBNF."""
    if not re.search(r"(?m)^[ \t]*root[ \t]*::=", grammar):
        return grammar
    _require_short(grammar, param)
    if grammar.count("::=") > MAX_GBNF_RULES:
        raise RequestError(f"`{param}` has more than {MAX_GBNF_RULES} rules", param)
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # which is what the converter raises
        raise RequestError(f"`{param}` is not valid GBNF: {quote(str(error))}", param) from None


def _schema_of_format(response_format: Mapping[str, Any], param: str) -> tuple[object, SchemaSource]:
    """llama.cpp and Together put `schema` beside `type`. Only `strict: false` makes a schema lenient."""
    named, beside = response_format.get("json_schema"), response_format.get("schema")
    inside = (named or {}).get("schema")
    if named is None and beside is None and response_format["type"] == "json_schema":
        raise RequestError(f"`{param}.json_schema` must be an object with a `schema`", f"{param}.json_schema")
    if inside and beside and inside != beside:
        raise RequestError(f"`{param}` has two schemas: give only one", param)
    strict = False not in ((named or {}).get("strict"), response_format.get("strict"))
    schema, place = (
        (inside, "json_schema.schema") if beside in (None, {}) else (_parsed(beside, param), "schema")
    )
    if response_format["type"] == "json_object" and isinstance(schema, Mapping):
        schema = {"type": "object", **schema}
    return {"type": "object"} if schema is None else schema, SchemaSource(f"{param}.{place}", strict)


def _parsed(schema: object, param: str) -> object:
    if not isinstance(schema, str):
        return schema
    _require_short(schema, param)
    try:
        return json.loads(schema)
    except (ValueError, RecursionError):
        raise RequestError(f"`{param}` must be a JSON schema, not {quote(schema)}", param) from None


def _json_rule(schema: object, source: SchemaSource, keywords: Keywords) -> str:
    rules = Rules(MAX_GRAMMAR_CHARS * 3 // 4)  # the rest is for tools
    try:
        name = any_order_rule(rewritten(schema, source, keywords), rules)
    except UnspellableError as error:
        raise source.error(str(error)) from None
    return "\n".join(["%lark {", f"start: {name}", *rules.lines, "}"])


def _choice_rule(texts: Sequence[str], param: str) -> str:
    _require_short("".join(texts), param)
    # One regular expression, since the parser allows only so many alternatives.
    escaped = ("".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text) for text in texts)
    return f"/{'|'.join(escaped)}/"


def _require_short(text: str, param: str) -> None:
    if len(text) > MAX_SCHEMA_CHARS:
        raise RequestError(f"`{param}` has {len(text)} characters; the limit is {MAX_SCHEMA_CHARS}", param)
