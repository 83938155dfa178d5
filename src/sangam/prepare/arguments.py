"""Turns a tool's JSON schema into Lark rules for its arguments, in the forms of call that are not JSON.

Objects, arrays, strings, enums and unions are spelled in the model's own way, with keys in any order. A part
of the schema with any other keyword is written as JSON instead, which llguidance enforces or refuses.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from sangam.core.errors import RequestError
from sangam.prepare.lark import ANY_BYTES, Rules, literal, text_without
from sangam.prepare.schemas import MAX_SCHEMA_DEPTH, part_rule, rewritten
from sangam.prepare.strings import string_pattern
from sangam.text.call_forms import BARE_KEY, GEMMA_QUOTE, PARAMETER_END, PYTHON_WORDS
from sangam.text.checks import quote

_MAX_KEYS = 63  # llguidance keeps those already written as the bits of one number; the last bit is for others
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# The keywords that we spell, with the types of their values.
_SPELLED: dict[str, Any] = {
    **dict.fromkeys(_NUMBER_KEYWORDS, int | float),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
    **dict.fromkeys(("items", "additionalProperties"), dict | bool),
    **dict.fromkeys(("pattern", "format"), str),
    "properties": dict,
    "required": list,
}
_NOTES = {"$id", "$defs", "definitions", "nullable", "deprecated", "readOnly", "writeOnly", "example"}
# In the XML form, the patterns by which values of the other types are told from strings: the whole of a
# scalar, and the start of a container. Python and llguidance both read them.
_SCALARS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
_CONTAINERS = {"array": r"\[", "object": r"\{"}
_ANY_TYPE = ["string", "null", "boolean", "number", *_CONTAINERS]
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPE_OF |= {list: "array", dict: "object"}

Option = tuple[str | None, Any]  # "const" and a value; a type and its schema; or None and a schema for JSON


class _Arguments:
    """What the two forms share: reading the schema, and keys in any order."""

    def __init__(self, schema: object, param: str, rules: Rules) -> None:
        self._root, self._param, self._rules = rewritten(schema, param), param, rules
        self._names: dict[int, str] = {}  # of rules, by the `id` of their schema
        self._visits = 0

    def _options(self, schema: Any, depth: int = 0) -> Iterator[Option]:
        """The kinds of value that a schema allows, with its references and unions opened up."""
        self._visits += 1
        if depth > MAX_SCHEMA_DEPTH or self._visits > 2**16:
            raise RequestError(f"`{self._param}` has references that loop, or too many", self._param)
        if schema is False:
            return
        given = {} if schema is True else schema
        if not isinstance(given, dict):
            raise RequestError(f"`{self._param}` has {quote(given)} where a schema belongs", self._param)
        own = {key: value for key, value in given.items() if key not in _NOTES and key[:2] != "x-"}
        named = own.pop("type", _ANY_TYPE)
        types = named if isinstance(named, list) else [named]
        match list(own.items()):
            case _ if not all(kind in (*_ANY_TYPE, "integer") for kind in types):
                yield None, schema
            case [("$ref", reference)] if "type" not in given:
                yield from self._options(self._target(reference), depth + 1)
            case [("anyOf", [*parts]) | ("allOf", [_] as parts)] if "type" not in given:
                for part in parts:
                    yield from self._options(part, depth + 1)
            case [("enum", [*values])]:
                yield from (("const", value) for value in values if _has_type(value, types))
            case [("const", value)] if _has_type(value, types):
                yield "const", value
            case _ if all(isinstance(value, _SPELLED.get(key, ())) for key, value in own.items()):
                yield from ((kind, own) for kind in types if _has_a_size(kind, own))
            case _:
                yield None, schema

    def _target(self, reference: str) -> Any:
        target: Any = self._root
        try:
            for step in unquote(reference).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            target = None
        if not isinstance(target, dict | bool) or reference[:2] not in ("#", "#/"):
            raise RequestError(f"`{self._param}` refers to {quote(reference)}, which it lacks", self._param)
        return target

    def _constants(self, texts: list[str]) -> list[str]:
        """As one terminal, if there are any, since the parser allows only so many alternatives."""
        return [self._rules.add(" | ".join(map(literal, texts)), terminal=True)] if texts else []

    def _json(self, schema: Any) -> str:
        return self._rules.add(part_rule(schema, self._root, self._param))

    def _members(
        self, schema: Mapping[str, Any], members: Mapping[str, str], separator: str, other: str = ""
    ) -> str:
        """A rule for the required members and any of the rest, each once, and any number of `other`."""
        required = set(schema.get("required", ()))
        name, comma = self._rules.reserve(), self._rules.reserve()
        choices = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for bit, key in enumerate(sorted(members, key=lambda key: key not in required)):
            choices.append(f"{comma}::_ {members[key]} {name}::set_bit({bit}) %if bit_clear({bit})")
        if other:
            choices.append(f"{comma}::_ {other} {name}::set_bit({_MAX_KEYS})")
        self._rules.define(f"{name}::_", "\n | ".join(choices))
        self._rules.define(f"{comma}::_", f'"" %if is_zeros(_)\n | {literal(separator)} %if not(is_zeros(_))')
        return f"{name}::0x0"

    def _listed(self, schema: Mapping[str, Any], key_pattern: str) -> dict[str, Any] | None:
        """The properties that allow a value, unless the keys are too many, unknown, or cannot be spelled."""
        listed = {
            key: value for key, value in schema.get("properties", {}).items() if any(self._options(value))
        }
        known = all(isinstance(key, str) and key in listed for key in schema.get("required", ()))
        fit = len(listed) <= _MAX_KEYS and all(re.fullmatch(key_pattern, key) for key in listed)
        return listed if known and fit else None


def _has_type(value: object, types: list[str]) -> bool:
    return _TYPE_OF[type(value)] in types or (type(value) is int and "number" in types)


def _has_a_size(kind: str, schema: Mapping[str, Any]) -> bool:
    size = {"string": "Length", "array": "Items"}.get(kind)
    return size is None or bool(schema.get(f"min{size}", 0) <= schema.get(f"max{size}", math.inf))


def _either(choices: list[str], param: str) -> str:
    if not choices:
        raise RequestError(f"`{param}` has a part that allows no value", param)
    return " | ".join(choices)


class GemmaArguments(_Arguments):
    """Gemma's form, as in {city:<|"|>Paris<|"|>,days:3}."""

    def __init__(self, schema: object, param: str, rules: Rules) -> None:
        super().__init__(schema, param, rules)
        self._undefined: list[Any] = []  # a queue, since a chain of references can outgrow Python's stack
        self.rule = self._value(self._root)
        for part in self._undefined:
            options = list(self._options(part))
            choices = [self._option(kind, value) for kind, value in options if kind != "const"]
            choices += self._constants([_gemma_constant(value) for kind, value in options if kind == "const"])
            rules.define(self._names[id(part)], _either(choices, param))

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = self._rules.reserve()
            self._undefined.append(schema)
        return self._names[id(schema)]

    def _option(self, kind: str | None, schema: Any) -> str:
        if kind == "string" and (body := string_pattern(schema)):
            mark = literal(GEMMA_QUOTE)
            return self._rules.add(f"{mark} ({body} & {text_without(GEMMA_QUOTE)}) {mark}", terminal=True)
        if kind == "array" and schema.get("items") is not False:
            return self._array(schema)
        if kind == "object" and (listed := self._listed(schema, BARE_KEY)) is not None:
            return self._object(schema, listed)
        if kind in ("null", "boolean", "integer", "number"):
            schema = {key: schema[key] for key in _NUMBER_KEYWORDS if key in schema}
        return self._json(schema if kind is None else schema | {"type": kind})

    def _array(self, schema: Mapping[str, Any]) -> str:
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 == fewest:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        count = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 >= fewest else f'{item} ("," {item}){count}'
        return f'"[" ({items}){"" if fewest > 0 else "?"} "]"'

    def _object(self, schema: Mapping[str, Any], listed: Mapping[str, Any]) -> str:
        members = {key: f"{literal(key + ':')} {self._value(value)}" for key, value in listed.items()}
        other, others = "", schema.get("additionalProperties", "properties" not in schema)
        if others is not False:
            taken = "".join(f" & ~{literal(key)}" for key in schema.get("properties", ()))
            other_key = self._rules.add(f'(/{BARE_KEY}/{taken}) ":"', terminal=True)
            other = f"{other_key} {self._value(others)}"
        body = self._members(schema, members, ",", other) if members or other else ""
        return f'"{{" {body} "}}"'


def _gemma_constant(value: object) -> str:
    if isinstance(value, str) and GEMMA_QUOTE not in value:
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    return json.dumps(value, ensure_ascii=False)


class XmlArguments(_Arguments):
    """The form of Qwen3-Coder: a <parameter=KEY> for each. A string is bare, and other values are JSON."""

    def __init__(self, schema: object, param: str, rules: Rules) -> None:
        super().__init__(schema, param, rules)
        self.json_patterns: dict[str, str] = {}  # see `JsonPatterns`
        [(kind, root), *others] = list(self._options(self._root)) or [(None, {})]
        listed = self._listed(root, "[^>]*") if kind == "object" and not others else None
        if listed is None or (
            not listed and root.get("additionalProperties", "properties" not in root) is not False
        ):
            self.rule = f'"\\n" {self._json(self._root)}'
        else:
            members = {key: self._parameter(key, value) for key, value in listed.items()}
            self.rule = self._members(root, members, "") if members else '""'

    def _parameter(self, key: str, schema: Any) -> str:
        options, end = list(self._options(schema)), literal(PARAMETER_END)
        kinds = [_TYPE_OF[type(value)] if kind == "const" else kind for kind, value in options]
        texts = [
            literal(value) if kind == "const" else string_pattern(value)
            for (kind, value), its_type in zip(options, kinds, strict=True)
            if its_type == "string"
        ]
        opening = literal(f"\n<parameter={key}>\n")
        if None in kinds or None in texts:
            self.json_patterns[key] = "(?s:.*)"
            return f"{opening} {self._json(schema)} {end}"
        scalars = [pattern for kind, pattern in _SCALARS.items() if kind in kinds]
        starts = [pattern for kind, pattern in _CONTAINERS.items() if kind in kinds]
        if scalars or starts:
            self.json_patterns[key] = "|".join([*scalars, *(f"{start}(?s:.*)" for start in starts)])
        others = [option for option, kind in zip(options, kinds, strict=True) if kind != "string"]
        choices = [f"{value} {end}" for value in self._not_strings(others)]
        if texts:
            body = f"({' | '.join(map(str, texts))}) & {text_without(PARAMETER_END)}"
            # A string must not read as one of the other types, even by its first line.
            body += "".join(f' & ~(/{scalar}/ ("\\n" {ANY_BYTES})?)' for scalar in scalars)
            body += "".join(f" & ~(/{start}/ {ANY_BYTES})" for start in starts)
            choices.append(self._rules.add(f"({body}) {end}", terminal=True))
        return f"{opening} ({_either(choices, self._param)})"

    def _not_strings(self, options: list[Option]) -> list[str]:
        words = {"null": ["null"], "boolean": ["true", "false"]}
        texts, rules = [], []
        for kind, value in options:
            if kind == "const":
                texts.append(json.dumps(value, ensure_ascii=False))
            elif kind in words:
                texts += words[kind]
            else:
                rules.append(self._json(value | {"type": kind}))
        texts += [word for word, meaning in PYTHON_WORDS.items() if meaning in texts]
        return rules + self._constants(texts)
