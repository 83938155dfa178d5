"""Turns a JSON schema into Lark rules with keys in any order: as JSON, and in the other forms of tool call.

Objects, arrays, strings, enums and unions are spelled in the model's own way. A part of the schema with any
other keyword is left to llguidance's JSON, which writes keys in the schema's order.
"""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from sangam.prepare.grammar.combining import parts_of
from sangam.prepare.grammar.keywords import DEFINITION, MAX_SCHEMA_DEPTH, type_of, types_of
from sangam.prepare.grammar.lark import ANY_BYTES, Rules, UnspellableError, literal, text_without
from sangam.prepare.grammar.schemas import part_rule, with_definitions
from sangam.prepare.grammar.strings import string_pattern
from sangam.text.call_forms import BARE_KEY, GEMMA_QUOTE, PARAMETER_END, PYTHON_WORDS

MAX_TRACKED_KEYS = 63  # llguidance keeps those written as the bits of one number; its last is for others
MAX_UNORDERED_KEYS = 500
_MAX_ITEMS = 1200  # for all the objects of a union, of the 2,000 that the parser can follow at once
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SPELLED = {
    *("minLength", "maxLength", "pattern", "format", "items", "minItems", "maxItems", *_NUMBER_KEYWORDS),
    *("properties", "required", "additionalProperties", "minProperties", "maxProperties"),
}
_RANGES = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}
_RANGES |= dict.fromkeys(("integer", "number"), ("minimum", "maximum"))
_PLAIN_KEY = r'"[^"\\\x00-\x1f]*"'  # without escapes, so that it cannot be another spelling of a listed one
# In the XML form, the patterns by which values of the other types are told from strings: the whole of a
# scalar, and the start of a container. Python and llguidance both read them.
_SCALARS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
_CONTAINERS = {"array": r"\[", "object": r"\{"}

Option = tuple[str | None, Any]  # "const" and a value; a type and its schema; or None and a schema for JSON


class _Arguments:
    """What the forms share: reading a `rewritten` schema, and keys in any order."""

    def __init__(self, root: dict[str, Any], rules: Rules) -> None:
        self._root, self._rules = root, rules
        self._visits = 0
        self._json_rules: dict[str, str] = {}  # by schema, since gathering its definitions is slow

    def _options(self, schema: Any, depth: int = 0) -> Iterator[Option]:
        """The kinds of value that a schema allows, with its references and unions opened up."""
        self._visits += 1
        if depth > MAX_SCHEMA_DEPTH or self._visits > 2**16:
            raise UnspellableError("has references that loop, or too many")
        if schema is False:
            return
        given = {} if schema is True else schema
        own, types = {key: given[key] for key in given if key not in ("type", "$defs")}, types_of(given)
        match list(own.items()):
            case [("$ref", reference)] if "type" not in given:
                yield from self._options(self._root["$defs"][reference.removeprefix(DEFINITION)], depth + 1)
            case [("anyOf", parts)] if "type" not in given:
                for part in parts:
                    yield from self._options(part, depth + 1)
            case [("enum", values)]:
                self._visits += len(values) // 8
                yield from (("const", value) for value in values if type_of(value) in types)
            case [("const", value)] if type_of(value) in types:
                yield "const", value
            case _ if own.keys() <= _SPELLED:
                distinct = (kind for kind in types if kind != "integer" or "number" not in types)
                yield from ((kind, own) for kind in distinct if _has_a_size(kind, own))
            case _:
                yield None, schema

    def _constants(self, texts: list[str]) -> list[str]:
        """As one terminal, if there are any, since the parser allows only so many alternatives."""
        return [self._rules.add(" | ".join(map(literal, texts)), terminal=True)] if texts else []

    def _json(self, schema: Any) -> str:
        if (key := repr(schema)) not in self._json_rules:
            self._json_rules[key] = self._rules.add(part_rule(schema, self._root))
        return self._json_rules[key]

    def _members(
        self, schema: Mapping[str, Any], members: Mapping[str, str], separator: str, other: str = ""
    ) -> str:
        """A rule for the required members and any of the rest, each once, and any number of `other`.

        Members for which no bit is left count as `other`: to repeat a key does less harm than to forfeit one.
        """
        required = set(schema.get("required", ()))
        name, comma = self._rules.reserve(), self._rules.reserve()
        end, room = f"is_ones([0:{len(required)}])" if required else "true", "true"
        if schema.get("minProperties", 0) > len(required):
            end = f"and({end}, bit_count_ge(_, {schema['minProperties']}))"
        if schema.get("maxProperties", math.inf) < len(members):
            optional = f"[{len(required)}:{len(members)}]"
            room = f"bit_count_lt({optional}, {schema['maxProperties'] - len(required)})"
        choices = ['""' if end == "true" else f'"" %if {end}']
        keys = sorted(members, key=lambda key: key not in required)
        for bit, key in enumerate(keys[:MAX_TRACKED_KEYS]):
            may = (
                f"bit_clear({bit})" if key in required or room == "true" else f"and(bit_clear({bit}), {room})"
            )
            choices.append(f"{comma}::_ {members[key]} {name}::set_bit({bit}) %if {may}")
        for untracked in filter(None, [*map(members.get, keys[MAX_TRACKED_KEYS:]), other]):
            choices.append(f"{comma}::_ {untracked} {name}::set_bit({MAX_TRACKED_KEYS})")
        self._rules.define(f"{name}::_", "\n | ".join(choices))
        self._rules.define(f"{comma}::_", f'"" %if is_zeros(_)\n | {literal(separator)} %if not(is_zeros(_))')
        return f"{name}::0x0"

    def _listed(self, schema: Mapping[str, Any], key_pattern: str) -> dict[str, Any] | None:
        """The properties that allow a value, unless the keys are too many, unknown, or cannot be spelled."""
        listed = {
            key: value for key, value in schema.get("properties", {}).items() if any(self._options(value))
        }
        required, fewest = schema.get("required", ()), schema.get("minProperties", 0)
        tracked = min(len(listed), MAX_TRACKED_KEYS)
        if "maxProperties" in schema and (_others(schema) is not False or tracked < len(listed)):
            return None  # only tracked keys can be counted
        possible = max(fewest, len(required)) <= min(tracked, schema.get("maxProperties", math.inf))
        fit = len(listed) <= MAX_UNORDERED_KEYS and all(re.fullmatch(key_pattern, key) for key in listed)
        return listed if possible and fit and all(key in listed for key in required) else None


def _others(schema: Mapping[str, Any]) -> Any:
    """The schema of an object's values beyond its `properties`."""
    return schema.get("additionalProperties", "properties" not in schema)


def _has_a_size(kind: str, schema: Mapping[str, Any]) -> bool:
    least, most = _RANGES.get(kind, ("", ""))
    return bool(schema.get(least, -math.inf) <= schema.get(most, math.inf))


def _either(choices: list[str]) -> str:
    if not choices:
        raise UnspellableError("has a part that allows no value")
    return " | ".join(choices)


class _NestedArguments(_Arguments, ABC):
    """A form with JSON's brackets."""

    _comma: str
    _key_pattern: str

    def __init__(self, root: dict[str, Any], rules: Rules) -> None:
        super().__init__(root, rules)
        self._names: dict[int, str] = {}  # of rules, by the `id` of their schema
        self._undefined: list[Any] = []  # a queue, since a chain of references can outgrow Python's stack
        self.rule = self._value(root)
        for part in self._undefined:
            rules.define(self._names[id(part)], self._body(part, list(self._options(part))))

    def _value(self, schema: Any) -> str:
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:  # so that all its uses share one rule
            schema = self._root["$defs"][schema["$ref"].removeprefix(DEFINITION)]
        if id(schema) not in self._names:
            self._names[id(schema)] = self._rules.reserve()
            self._undefined.append(schema)
        return self._names[id(schema)]

    def _body(self, schema: Any, options: list[Option]) -> str:
        objects = (value for kind, value in options if kind == "object")
        if sum(8 + 2 * len(one.get("properties", ())) for one in objects) > _MAX_ITEMS:
            return self._json(schema)
        choices = [self._option(kind, value) for kind, value in options if kind != "const"]
        return _either(choices + self._listing([value for kind, value in options if kind == "const"]))

    def _option(self, kind: str | None, schema: Any) -> str:
        if kind == "array" and any(self._options(schema.get("items", True))):
            return self._array(schema)
        if kind == "object" and (listed := self._listed(schema, self._key_pattern)) is not None:
            return f'"{{" {self._object(schema, listed)} "}}"'
        if kind in ("null", "boolean", "integer", "number"):
            schema = {key: schema[key] for key in _NUMBER_KEYWORDS if key in schema}
        return self._json(schema if kind is None else schema | {"type": kind})

    def _array(self, schema: Mapping[str, Any]) -> str:
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 == fewest:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        count = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 >= fewest else f"{item} ({literal(self._comma)} {item}){count}"
        return f'"[" ({items}){"" if fewest > 0 else "?"} "]"'

    def _object(self, schema: Mapping[str, Any], listed: Mapping[str, Any]) -> str:
        members = {key: f"{self._key(key)} {self._value(value)}" for key, value in listed.items()}
        other = ""
        if any(self._options(_others(schema))):
            other = f"{self._other_key(list(schema.get('properties', ())))} {self._value(_others(schema))}"
        return self._members(schema, members, self._comma, other) if members or other else ""

    @abstractmethod
    def _listing(self, values: list[Any]) -> list[str]:
        """A rule for these constants, if there are any."""

    @abstractmethod
    def _key(self, key: str) -> str:
        """A key with its colon."""

    @abstractmethod
    def _other_key(self, taken: list[str]) -> str:
        """Any key but these, with its colon."""


def any_order_rule(root: dict[str, Any], rules: Rules) -> str:
    """The name of a rule for the JSON that a `rewritten` schema allows.

    In the schema's order, writing a later key would forfeit the optional ones before it.
    """
    if any(map(_has_optional_keys, parts_of(root))):
        with suppress(UnspellableError), rules.all_or_none():
            return JsonArguments(root, rules).rule
    with rules.all_or_none():
        return rules.add(part_rule(root, root))


def _has_optional_keys(schema: Mapping[str, Any]) -> bool:
    return not schema.get("properties", {}).keys() <= set(schema.get("required", ()))


class JsonArguments(_NestedArguments):
    """JSON. Its lexemes are cut as llguidance cuts its own, or in a union the longer would always win."""

    _comma, _key_pattern = ", ", "(?s:.*)"

    def _body(self, schema: Any, options: list[Option]) -> str:
        nests = any(
            kind in _CONTAINERS and value.keys() & {"properties", "items", "additionalProperties"}
            for kind, value in options
        )
        return super()._body(schema, options) if nests else self._json(schema)

    def _object(self, schema: Mapping[str, Any], listed: Mapping[str, Any]) -> str:
        if _others(schema) is False and listed.keys() == set(schema.get("required", ())):
            return ' ", " '.join(f"{self._key(key)} {self._value(value)}" for key, value in listed.items())
        return super()._object(schema, listed)

    def _listing(self, values: list[Any]) -> list[str]:
        return [self._json({"enum": values})] if values else []

    def _key(self, key: str) -> str:
        return f'{literal(json.dumps(key, ensure_ascii=False))} ": "'

    def _other_key(self, taken: list[str]) -> str:
        others = "".join(f" & ~{literal(json.dumps(key, ensure_ascii=False))}" for key in taken)
        return f'{self._rules.add(f"/{_PLAIN_KEY}/{others}", terminal=True)} ": "'


class GemmaArguments(_NestedArguments):
    """Gemma's form, as in {city:<|"|>Paris<|"|>,days:3}."""

    _comma, _key_pattern = ",", BARE_KEY

    def _option(self, kind: str | None, schema: Any) -> str:
        if kind == "string" and (body := string_pattern(schema)):
            mark = literal(GEMMA_QUOTE)
            return self._rules.add(f"{mark} ({body} & {text_without(GEMMA_QUOTE)}) {mark}", terminal=True)
        return super()._option(kind, schema)

    def _listing(self, values: list[Any]) -> list[str]:
        return self._constants(list(map(_gemma_constant, values)))

    def _key(self, key: str) -> str:
        return literal(key + ":")

    def _other_key(self, taken: list[str]) -> str:
        others = "".join(f" & ~{literal(key)}" for key in taken)
        return self._rules.add(f'(/{BARE_KEY}/{others}) ":"', terminal=True)


def _gemma_constant(value: object) -> str:
    if isinstance(value, str) and GEMMA_QUOTE not in value:
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    return json.dumps(value, ensure_ascii=False)


def _spelled_type(value: object) -> str:
    return "number" if isinstance(value, float) else type_of(value)


class XmlArguments(_Arguments):
    """The form of Qwen3-Coder: a <parameter=KEY> for each. A string is bare, and other values are JSON."""

    def __init__(self, root: dict[str, Any], rules: Rules) -> None:
        super().__init__(root, rules)
        self.json_patterns: dict[str, str] = {}  # see `JsonPatterns`
        [(kind, own), *others] = list(self._options(root)) or [(None, {})]
        listed = self._listed(own, "[^>]*") if kind == "object" and not others else None
        if listed is None or (not listed and _others(own) is not False):
            self.rule = f'"\\n" {any_order_rule(root, rules)}'
        else:
            members = {key: self._parameter(key, value) for key, value in listed.items()}
            self.rule = self._members(own, members, "") if members else '""'

    def _parameter(self, key: str, schema: Any) -> str:
        options, end = list(self._options(schema)), literal(PARAMETER_END)
        kinds = [_spelled_type(value) if kind == "const" else kind for kind, value in options]
        texts = [
            literal(value) if kind == "const" else string_pattern(value)
            for (kind, value), its_type in zip(options, kinds, strict=True)
            if its_type == "string"
        ]
        opening = literal(f"\n<parameter={key}>\n")
        if None in kinds or None in texts:
            self.json_patterns[key] = "(?s:.*)"
            return f"{opening} {self._unordered(schema)} {end}"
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
        return f"{opening} ({_either(choices)})"

    def _unordered(self, schema: Any) -> str:
        if (key := repr(schema)) not in self._json_rules:
            self._json_rules[key] = any_order_rule(with_definitions(schema, self._root), self._rules)
        return self._json_rules[key]

    def _not_strings(self, options: list[Option]) -> list[str]:
        words = {"null": ["null"], "boolean": ["true", "false"]}
        texts, rules = [], []
        for kind, value in options:
            if kind == "const":
                texts.append(json.dumps(value, ensure_ascii=False))
            elif kind in words:
                texts += words[kind]
            else:
                rules.append(self._unordered(value | {"type": kind}))
        texts += [word for word, meaning in PYTHON_WORDS.items() if meaning in texts]
        return rules + self._constants(texts)
