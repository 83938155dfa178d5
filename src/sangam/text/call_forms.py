"""The forms in which models write tool calls, and how each is read back as a name and JSON arguments.

A grammar has already held the call to its form, so reading fails only where the text is cut short.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple


class ToolCall(NamedTuple):
    """A call that the model made."""

    name: str
    arguments: str  # JSON


# By function and parameter: a pattern for the values that are JSON. Any other value is a bare string.
JsonPatterns = Mapping[str, Mapping[str, str]]


class CallForm(NamedTuple):
    """A call is `tag`, `before_name`, the name and the arguments, and `end`."""

    tag: str
    before_name: str
    end: str
    separator: str  # between two calls
    # Takes the text after `before_name`. Returns the call and where its arguments end, or raises ValueError.
    read: Callable[[str, JsonPatterns], tuple[ToolCall, int]]


BEFORE_ARGUMENTS = ', "arguments":'
GEMMA_QUOTE = '<|"|>'
BARE_KEY = r'[^"<>:,{}\[\]]+'
PARAMETER_END = "\n</parameter>"
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print these values

_GEMMA_PART = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|(?<=[{,])(?P<key>' + BARE_KEY + r")(?=:)|[^<\"]",
    re.DOTALL,
)
_PARAMETER = re.compile(f"<parameter=([^>]*)>\n(.*?){PARAMETER_END}\n", re.DOTALL)


def _json_end(text: str, start: int) -> int:
    """Only the end is wanted: the model's own spelling is kept, and no number is converted."""
    return json.JSONDecoder(parse_int=str, parse_float=str).raw_decode(text, start)[1]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _read_json(text: str, _: JsonPatterns) -> tuple[ToolCall, int]:
    name_end = text.index(f"{BEFORE_ARGUMENTS} ")
    start = name_end + len(BEFORE_ARGUMENTS) + 1
    end = _json_end(text, start)
    return ToolCall(json.loads(text[:name_end]), text[start:end]), end


def _read_gemma(text: str, _: JsonPatterns) -> tuple[ToolCall, int]:
    """The arguments are JSON but for bare keys and another kind of string. Parts may be plain JSON."""
    name_end = place = text.index("{")
    parts, depth = [], 0
    while part := _GEMMA_PART.match(text, place):
        place, bare = part.end(), part["key"] or part["string"]
        parts.append(part[0] if bare is None else _quoted(bare))
        depth += (part[0] == "{") - (part[0] == "}")
        if depth == 0:
            return ToolCall(text[:name_end], "".join(parts)), place
    raise ValueError("the arguments have not ended")


def _read_xml(text: str, patterns: JsonPatterns) -> tuple[ToolCall, int]:
    name = text[: text.index(">\n")]
    place, members = len(name) + 2, []
    if text.startswith("{", place):  # arguments that cannot be listed by name
        end = _json_end(text, place)
        return ToolCall(name, text[place:end]), end
    while parameter := _PARAMETER.match(text, place):
        place, (key, value) = parameter.end(), parameter.groups()
        is_json = key in patterns[name] and re.fullmatch(patterns[name][key], value)
        members.append(f"{_quoted(key)}: {PYTHON_WORDS.get(value, value) if is_json else _quoted(value)}")
    if not text.startswith("</function>", place):
        raise ValueError("the arguments have not ended")
    return ToolCall(name, "{" + ", ".join(members) + "}"), place - 1


# <tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>, as in Qwen's templates.
JSON_CALLS = CallForm("<tool_call>", '\n{"name":', "}\n</tool_call>", "\n", _read_json)
# <|tool_call>call:weather{city:<|"|>Paris<|"|>}<tool_call|>
GEMMA_CALLS = CallForm("<|tool_call>", "call:", "<tool_call|>", "", _read_gemma)
# <tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>,
# as in the templates of Qwen3-Coder and Nemotron 3.
XML_CALLS = CallForm("<tool_call>", "\n<function=", "\n</function>\n</tool_call>", "\n", _read_xml)


def call_form_of(template: str) -> CallForm:
    """The form in which a chat template writes calls. For one that writes none, JSON."""
    if GEMMA_CALLS.tag in template:
        return GEMMA_CALLS
    return XML_CALLS if all(part in template for part in (XML_CALLS.tag, "<parameter=")) else JSON_CALLS
