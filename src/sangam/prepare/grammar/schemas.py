"""Turns JSON schemas into llguidance grammars whose every sentence is valid, with no free whitespace.

A strict schema is rewritten only in ways that allow the same values or fewer. What is left that llguidance
cannot enforce makes it refuse the grammar when that is compiled, and `bisection.py` finds the keyword.
"""

import json
from collections.abc import Mapping
from typing import Any

from sangam.prepare.grammar.combining import parts_of, simplified
from sangam.prepare.grammar.keywords import DEFINITION, Keywords, SchemaSource, enforceable
from sangam.text.checks import quote

_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OBJECT_KEYWORDS = {"properties", "patternProperties", "additionalProperties", "const", "enum"}


def rewritten(schema: object, source: SchemaSource, keywords: Keywords | None = None) -> dict[str, Any]:
    """The schema as llguidance can take it, made of JSON's own types."""
    if not isinstance(schema, Mapping):
        raise source.error(f"must be a JSON schema, as an object, not {quote(schema)}")
    keywords = keywords or Keywords()
    strict = keywords.is_strict(source)
    root = simplified(enforceable(schema, source, keywords), source, strict)
    if root is False and strict:
        raise source.error("allows no value")
    root = json.loads(json.dumps(root)) if isinstance(root, dict) else {}  # so that no two parts are one
    # A model that may invent keys rarely stops. Combined schemas need each other's keys, though.
    parts = list(parts_of(root))
    if not any("allOf" in part for part in parts):
        for part in parts:
            if part.keys() & _OBJECT_KEYWORDS == {"properties"}:
                part["additionalProperties"] = part.get("minProperties", 0) > len(part["properties"])
    return dict(root)


def part_rule(part: Mapping[str, Any] | bool, root: Mapping[str, Any]) -> str:
    """The body of a Lark rule for a part of the `rewritten` schema `root`."""
    return "%json " + json.dumps(with_definitions(part, root) | {"x-guidance": _STYLE}, ensure_ascii=False)


def with_definitions(part: Mapping[str, Any] | bool, root: Mapping[str, Any]) -> dict[str, Any]:
    """A part of `root` as a schema of its own."""
    schema = {key: part[key] for key in part if key != "$defs"} if isinstance(part, Mapping) else {}
    definitions: dict[str, Any] = {}
    unread = [schema]
    for each in unread:
        for inner in parts_of(each):
            if "$ref" in inner and (name := inner["$ref"].removeprefix(DEFINITION)) not in definitions:
                definitions[name] = root["$defs"][name]
                unread.append(definitions[name])
    return schema | {"$defs": definitions} if definitions else schema
