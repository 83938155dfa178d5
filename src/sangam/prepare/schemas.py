"""Turns JSON schemas into llguidance grammars whose every sentence is valid, with no free whitespace.

A schema is rewritten only in ways that allow the same values or fewer. What is left that llguidance cannot
enforce makes it refuse the grammar when that is compiled.
"""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from sangam.core.errors import RequestError
from sangam.text.checks import quote, to_json
from sangam.validation.compound import MAX_SCHEMA_CHARS

MAX_SCHEMA_DEPTH = 24  # schemas within schemas
MAX_DEFINITIONS = 256  # distinct targets of `$ref`; the compiler recurses along a chain of them

_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXACT = 2**53 - 1  # llguidance holds numbers as doubles

# Without `$schema`, no keyword is skipped as unknown to an older draft.
_DROPPED = {"x-guidance", "$schema", "$comment", "title", "description", "default", "examples"}
_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_SCHEMA_LISTS = {"items", "prefixItems", "anyOf", "oneOf", "allOf"}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_OBJECT_KEYWORDS = {"properties", "patternProperties", "additionalProperties", "required", "minProperties"}

# pydantic's formats for what is any string in JSON, and its stricter kinds of UUID.
_ANY_STRING_FORMATS = ("binary", "password", "path")
_UUID_FORMATS = {f"uuid{version}": f"^.{{14}}{version}.{{4}}[89ab]" for version in range(1, 9)}
_KNOWN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# llguidance has no lookahead, which pydantic's decimals and zod's email addresses use but do not need.
_WITHOUT_LOOKAHEAD = {
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
    ),
}


def json_rule(schema: object, param: str) -> str:
    """The body of a Lark rule for the values that `schema` allows. Errors name `param`."""
    return "%json " + to_json(rewritten(schema, param) | {"x-guidance": _STYLE}, param)


def rewritten(schema: object, param: str) -> dict[str, Any]:
    """The schema as llguidance can take it, made of JSON's own types."""
    if not isinstance(schema, Mapping):
        raise RequestError(f"`{param}` must be a JSON schema, as an object, not {quote(schema)}", param)
    if (size := len(to_json(schema, param))) > MAX_SCHEMA_CHARS:
        raise RequestError(f"`{param}` has {size} characters; the limit is {MAX_SCHEMA_CHARS}", param)
    return dict(json.loads(to_json(_Rewriter(schema, param).rewrite(), param)))


def part_rule(part: Mapping[str, Any] | bool, root: Mapping[str, Any], param: str) -> str:
    """Like `json_rule`, for a part of the `rewritten` schema `root`, to which its references point."""

    def moved(schema: dict[str, Any]) -> dict[str, Any]:
        if isinstance(schema.get("$id"), str):  # which would change what # stands for
            del schema["$id"]
        if isinstance(schema.get("$ref"), str):
            schema["$ref"] = f"#/$defs/root{schema['$ref'][1:]}"
        return schema

    schema = part if isinstance(part, Mapping) else {}
    if '"$ref"' in to_json(schema, param):
        schema = json.loads(to_json({**schema, "$defs": {"root": root}}, param), object_hook=moved)
    return "%json " + to_json({**schema, "x-guidance": _STYLE}, param)


class _Rewriter:
    def __init__(self, root: Mapping[str, Any], param: str) -> None:
        self._root = root
        self._param = param
        self._references: set[str] = set()
        self._open_objects: list[dict[str, Any]] = []
        self._copied = 0  # characters that rewriting has added
        self._combines = False  # a value must fit several schemas at once, or exactly one of them

    def rewrite(self) -> dict[str, Any]:
        root = self._schema(self._root, 1)
        if root is False:
            self._refuse("allows no value")
        # A model that may invent keys rarely stops. Combined schemas need each other's keys, though.
        if not self._combines:
            for schema in self._open_objects:
                schema["additionalProperties"] = False
        return dict(root)

    def _refuse(self, complaint: str) -> NoReturn:
        raise RequestError(f"`{self._param}` {complaint}", self._param)

    def _schema(self, given: object, depth: int) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, Mapping):
            self._refuse(f"has {quote(given)} where a schema belongs")
        if depth > MAX_SCHEMA_DEPTH:
            self._refuse(f"is nested more than {MAX_SCHEMA_DEPTH} schemas deep")
        if given.get("not") in ({}, True):  # zod's way to say "never"
            return False
        schema = {key: self._value(key, value, depth) for key, value in given.items() if key not in _DROPPED}
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        self._rewrite_string(schema)
        self._rewrite_names(schema)
        self._note_shape(schema)
        return schema

    def _value(self, key: str, value: Any, depth: int) -> Any:
        if key in _SCHEMA_LISTS and isinstance(value, list | tuple):
            return [self._schema(item, depth + 1) for item in value]
        if key in _SCHEMA_MAPS and isinstance(value, Mapping):
            return {name: self._schema(item, depth + 1) for name, item in value.items()}
        if key in _ONE_SCHEMA:
            return self._schema(value, depth + 1)
        if key == "$ref":
            if not isinstance(value, str) or not value.startswith("#"):
                self._refuse(f"refers to {quote(value)}: a `$ref` must start with # and stay in the schema")
            self._references.add(value)
            if len(self._references) > MAX_DEFINITIONS:
                self._refuse(f"refers to more than {MAX_DEFINITIONS} definitions")
        elif key in _BOUNDS and type(value) in (int, float) and value * _BOUNDS[key] > _EXACT:
            return _EXACT * _BOUNDS[key]
        elif key in _BOUNDS or key in ("const", "enum", "multipleOf"):
            self._require_exact(value, depth)
        return value

    def _require_exact(self, value: object, depth: int) -> None:
        if depth > 2 * MAX_SCHEMA_DEPTH:
            self._refuse("has a value that is nested too deeply")
        if isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                self._require_exact(item, depth + 1)
        elif isinstance(value, int | float) and abs(value) > _EXACT:
            self._refuse(f"has the number {quote(value)}; those beyond ±{_EXACT} cannot be enforced")

    def _rewrite_string(self, schema: dict[str, Any]) -> None:
        name, pattern = schema.get("format"), schema.get("pattern")
        if isinstance(pattern, str):
            schema["pattern"] = _WITHOUT_LOOKAHEAD.get(pattern, pattern)
        if not isinstance(name, str) or name in _KNOWN_FORMATS:
            return
        if name in _ANY_STRING_FORMATS or pattern is not None:  # zod spells out its own formats as patterns
            del schema["format"]
        elif name in _UUID_FORMATS:
            schema.update(format="uuid", pattern=_UUID_FORMATS[name])

    def _rewrite_names(self, schema: dict[str, Any]) -> None:
        """A map's `propertyNames`, where it allows any name or lists them."""
        names = schema.get("propertyNames")
        if isinstance(names, Mapping) and names.keys() == {"$ref"}:
            definitions = self._root.get("$defs")
            if isinstance(definitions, Mapping):
                names = definitions.get(str(names["$ref"]).removeprefix("#/$defs/"))
        if not isinstance(names, Mapping) or names.get("type", "string") != "string":
            return
        keywords, listed = names.keys() - _DROPPED - {"type"}, names.get("enum")
        if not keywords:
            del schema["propertyNames"]
        elif (
            keywords == {"enum"}
            and isinstance(listed, list)
            and all(isinstance(name, str) for name in listed)
            and schema.keys().isdisjoint(("properties", "patternProperties"))
        ):
            values = schema.get("additionalProperties", True)
            # Each name gets a copy, so maps within maps would multiply.
            self._copied += len(listed) * len(json.dumps(values)) + sum(map(len, listed))
            if self._copied > MAX_SCHEMA_CHARS:
                self._refuse("has a `propertyNames` that lists too many names")
            schema.update(properties=dict.fromkeys(listed, values), additionalProperties=False)
            del schema["propertyNames"]

    def _note_shape(self, schema: dict[str, Any]) -> None:
        keys = schema.keys()
        applied = keys & {"anyOf", "$ref", "const", "enum"}
        if keys & {"allOf", "oneOf"} or len(applied) + bool(keys & {*_OBJECT_KEYWORDS, "items"}) > 1:
            self._combines = True
        properties, required = schema.get("properties"), schema.get("required", [])
        if (
            isinstance(properties, dict)
            and keys & _OBJECT_KEYWORDS <= {"properties", "required"}
            and isinstance(required, list | tuple)
            and all(isinstance(name, str) and name in properties for name in required)
        ):
            self._open_objects.append(schema)
