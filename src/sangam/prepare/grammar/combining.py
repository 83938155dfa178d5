"""Works out a schema's `allOf`, `oneOf` and the like as plain objects and unions, wherever that is simple.

A plain object can be closed to invented keys and take its own in any order. What is left combined goes to
llguidance as it is. The schemas here come from `keywords.enforceable`, and are never changed in place.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import permutations, product
from typing import Any

from sangam.prepare.grammar.keywords import DEFINITION, MAX_SCHEMA_DEPTH, SchemaSource, type_of, types_of

_APPLIED = ("allOf", "$ref", "anyOf", "oneOf")
_LISTS = ("enum", "properties", "required")
_PLAIN_OBJECT = {"properties", "required", "additionalProperties"}
# Keywords that change what others of the same schema apply to.
_INTERLOCKED = {
    "patternProperties": {"patternProperties", "properties", "additionalProperties"},
    "prefixItems": {"prefixItems", "items"},
}
_AVOIDED: dict[str, Any] = {"enum": []}  # for a key that we never write, though the client's schema allows it


def parts_of(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and all those within it, but for True and False."""
    parts = [schema]
    for part in parts:
        if isinstance(part, dict):
            yield part
            _with_each(part, lambda inner, _: parts.append(inner))
            parts.extend(part.get("$defs", {}).values())


def _with_each(schema: dict[str, Any], change: Callable[[Any, str], Any]) -> dict[str, Any]:
    """A copy, with `change` applied to each schema directly within it, and the step of its path."""
    changed = dict(schema)
    for name, value in schema.items():
        if name in ("properties", "patternProperties"):
            changed[name] = {key: change(item, f".{key}") for key, item in value.items()}
        elif name in ("anyOf", "oneOf", "allOf", "prefixItems"):
            changed[name] = [change(item, "[]" * (name == "prefixItems")) for item in value]
        elif name in ("items", "additionalProperties"):
            changed[name] = change(value, "[]" if name == "items" else ".*")
    return changed


def simplified(schema: Any, source: SchemaSource, strict: bool) -> Any:
    """Unless it is strict, any `oneOf` becomes an `anyOf`, and a required key always allows some value."""
    return _Combiner(schema, source, strict).root if isinstance(schema, dict) else schema


class _TangledError(Exception):
    """Two schemas are not simple to merge."""


class _Combiner:
    def __init__(self, schema: dict[str, Any], source: SchemaSource, strict: bool) -> None:
        self._given, self._source, self._strict = schema.get("$defs", {}), source, strict
        self._done: dict[str, Any] = {}  # the definitions; None while one is being worked out
        self._paths: dict[str, str] = {}  # of a property that refers to each
        self._depth = 0
        # Merging and comparing could take time as a power of the depth, so they get a budget by size.
        size = len(json.dumps(schema))
        self._steps, self._characters = 256 + size // 2, 2048 + 4 * size
        root = self._schema({name: value for name, value in schema.items() if name != "$defs"}, "")
        for name in self._given:
            self._definition(name)
        self.root = root | {"$defs": self._done} if self._done and isinstance(root, dict) else root

    def _definition(self, name: str) -> Any:
        if name not in self._done:
            self._done[name] = None
            self._done[name] = self._schema(self._given[name], self._paths.get(name, ""))
        return self._done[name]

    def _opened(self, schema: Any, to_compare: bool = False) -> Any:
        """What a bare reference stands for. A definition that is not yet worked out can only be compared."""
        while isinstance(schema, dict) and schema.keys() == {"$ref"}:
            self._spend()
            name = schema["$ref"].removeprefix(DEFINITION)
            too_deep = name not in self._done and self._depth > 2 * MAX_SCHEMA_DEPTH
            if too_deep or (schema := self._definition(name)) is None:
                if not to_compare:
                    raise _TangledError
                schema = self._given[name]
        return {} if schema is True else schema

    def _spend(self, steps: int = 1) -> None:
        self._steps -= steps
        if self._steps < 0 or self._characters < 0:
            raise _TangledError

    def _schema(self, given: Any, path: str) -> Any:
        if isinstance(given, bool):
            return given
        if "$ref" in given:
            self._paths.setdefault(given["$ref"].removeprefix(DEFINITION), path)
        self._depth += 1
        schema = _with_each(given, lambda inner, step: self._schema(inner, path + step))
        own = {name: value for name, value in schema.items() if name not in _APPLIED}
        parts = [own, *schema.get("allOf", ())]
        parts += [{name: schema[name]} for name in ("$ref", "anyOf") if name in schema]
        merged = self._all_of(parts)
        if "oneOf" in schema:
            merged = self._one_of(merged, schema["oneOf"], path)
        self._depth -= 1
        return self._finished(merged)

    def _all_of(self, parts: list[Any]) -> Any:
        merged = parts[0]
        for part in parts[1:]:
            if merged is True or merged == {} or part is False:
                merged = part
            elif merged is not False and part is not True and part not in ({}, merged):
                try:
                    both = self._both(self._opened(merged), self._opened(part))
                    self._characters -= len(json.dumps(both))
                except (_TangledError, RecursionError):
                    both = {"allOf": [*(merged["allOf"] if merged.keys() == {"allOf"} else [merged]), part]}
                merged = both
        return merged

    def _both(self, first: Any, second: Any) -> Any:
        self._spend()
        if first is False or second is False:
            return False
        for union, other in ((first, second), (second, first)):
            if union.keys() == {"anyOf"}:
                pairs = ([other, one] if union is second else [one, other] for one in union["anyOf"])
                return {"anyOf": [self._finished(self._all_of(pair)) for pair in pairs]}
        names = first.keys() | second.keys()
        differing = {name for name in first.keys() & second.keys() if repr(first[name]) != repr(second[name])}
        if differing - {"type", *_PLAIN_OBJECT} or "allOf" in names:
            raise _TangledError
        for keyword, affected in _INTERLOCKED.items():
            if keyword in names and first.keys() & affected and second.keys() & affected:
                raise _TangledError
        merged = first | second
        if "type" in differing:
            if not (types := [kind for kind in types_of(first) if kind in types_of(second)]):
                return False
            merged["type"] = types
        if "required" in differing:
            merged["required"] = list(dict.fromkeys(first["required"] + second["required"]))
        if "properties" in names and "patternProperties" not in names:
            keys = {**first.get("properties", {}), **second.get("properties", {})}
            merged["properties"] = {key: self._all_of([_at(first, key), _at(second, key)]) for key in keys}
        if "additionalProperties" in differing:
            merged["additionalProperties"] = self._all_of([_at(first, None), _at(second, None)])
        return merged

    def _one_of(self, common: Any, branches: list[Any], path: str) -> Any:
        """An `anyOf` is the same, once no value that is written for one branch can fit another."""
        merged = [self._finished(self._all_of([common, branch])) for branch in branches]
        try:
            whole = [self._opened(branch, to_compare=True) for branch in merged]
            for one, other in () if self._are_tagged(whole) else permutations(range(len(whole)), 2):
                if self._overlap(merged[one], whole[other]):
                    merged[one] = _kept_from(self._opened(merged[one]), whole[other], branches[other])
        except (_TangledError, RecursionError):
            if self._strict:
                cause = "a value might fit several branches of its `oneOf`; make that an `anyOf`"
                raise self._source.unenforceable(cause, path.lstrip(".")) from None
            return self._all_of([common, {"anyOf": branches}])
        return {"anyOf": merged}

    def _are_tagged(self, branches: list[Any]) -> bool:
        """Whether constants, or one key that holds them, tell all apart. That needs no look at each pair."""
        if False in branches:
            return False
        objects = bool(branches) and all(branch.get("type") == "object" for branch in branches)
        for key in branches[0].get("required", ()) if objects else [None]:
            with suppress(_TangledError):
                tags: list[Any] = []
                for branch in branches:
                    tag = (
                        branch
                        if key is None
                        else self._opened(branch.get("properties", {}).get(key), to_compare=True)
                    )
                    values = (
                        _values(tag) if tag and (key is None or key in branch.get("required", ())) else None
                    )
                    self._spend(1 + len(values or ()) // 8)
                    tags += values or [[]]
                if not any(isinstance(tag, list | dict) for tag in tags) and len(set(tags)) == len(tags):
                    return True
        return False

    def _overlap(self, first: Any, second: Any) -> bool:
        """False only if no value that is written for the first fits the second."""
        if second is _AVOIDED:
            return True
        first, second = self._opened(first, to_compare=True), self._opened(second, to_compare=True)
        if first is False or second is False:
            return False
        self._spend(1 + sum(len(one.get(name, ())) for one in (first, second) for name in _LISTS) // 8)
        if "anyOf" in first or "anyOf" in second:
            ours, theirs = first.get("anyOf", [first]), second.get("anyOf", [second])
            return any(self._overlap(*pair) for pair in product(ours, theirs))
        types = set(_possible_types(first)) & set(_possible_types(second))
        if (values := _values(first)) is not None and (others := _values(second)) is not None:
            self._spend(len(values) * len(others) // 64)
            return any(value in others for value in values)
        if types <= {"integer", "number"}:
            return bool(types) and not (_is_below(first, second) or _is_below(second, first))
        if types != {"object"} or "patternProperties" in first.keys() | second.keys():
            return True
        required = (*first.get("required", ()), *second.get("required", ()))
        # Constants first, since another key may lead back to this union.
        pairs = sorted(((_at(first, key), _at(second, key)) for key in required), key=_lists_no_values)
        return all(self._overlap(*pair) for pair in pairs)

    def _finished(self, schema: Any) -> Any:
        """False if it plainly allows no value. Its required keys are all among its `properties`."""
        if isinstance(schema, bool):
            return schema
        if schema.get("anyOf") == [] or _values(schema) == []:
            return False
        if "patternProperties" in schema or not ("properties" in schema and "required" in schema):
            return schema
        properties, lenient = dict(schema["properties"]), not self._source.strict
        for key in schema["required"]:
            properties[key] = True if _at(schema, key) is False and lenient else _at(schema, key)
        return schema | {"properties": properties}


def _at(schema: dict[str, Any], key: str | None) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties", True))


def _values(schema: dict[str, Any]) -> list[Any] | None:
    """All that the schema may allow, if it lists them."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    types = types_of(schema)
    return values and [value for value in values if type_of(value) in types]


def _lists_no_values(schemas: tuple[Any, ...]) -> bool:
    return not any(isinstance(schema, dict) and schema.keys() & {"const", "enum"} for schema in schemas)


def _possible_types(schema: dict[str, Any]) -> list[str]:
    values = _values(schema)
    return types_of(schema) if values is None else list(map(type_of, values))


def _is_below(first: dict[str, Any], second: dict[str, Any]) -> bool:
    top = min((first.get("maximum", math.inf), 1), (first.get("exclusiveMaximum", math.inf), 0))
    bottom = max((second.get("minimum", -math.inf), 0), (second.get("exclusiveMinimum", -math.inf), 1))
    return bool(top <= bottom)


def _kept_from(schema: dict[str, Any], other: dict[str, Any], given: Any) -> dict[str, Any]:
    """An object's schema, less a key that the `other` branch requires and that this one can do without."""
    listed = schema.get("properties", {})
    lacked = [key for key in other.get("required", ()) if key not in schema.get("required", ())]
    by_presence = len(lacked) == 1 and isinstance(given, dict) and given.keys() == {"required"}
    spare = [key for key in lacked if by_presence or key not in listed]
    if not spare or "properties" not in schema or "object" not in types_of(schema):
        raise _TangledError
    return schema | {"type": "object", "properties": listed | {spare[0]: _AVOIDED}}
