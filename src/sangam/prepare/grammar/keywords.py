"""Reads a client's JSON schema, of any draft, down to the keywords that a grammar can enforce.

Any other keyword that constrains a value is refused if the schema is strict. Otherwise it is dropped, which
only ever allows more values. All references in the result point to its own `$defs`.
"""

import functools
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote

from sangam.core.errors import RequestError
from sangam.text.checks import quote, to_json
from sangam.validation.compound import MAX_SCHEMA_CHARS

MAX_SCHEMA_DEPTH = 24  # schemas within schemas
MAX_DEFINITIONS = 256  # distinct targets of `$ref`; the compiler recurses along a chain of them
DEFINITION = "#/$defs/"
TYPES = ("string", "null", "boolean", "number", "array", "object", "integer")

_EXACT = 2**53 - 1  # llguidance holds numbers as doubles
_MAX_COUNT = 2**30  # and counts in 32 bits
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_ENFORCED = {
    *("type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "pattern", "format", "multipleOf"),
    *("properties", "patternProperties", "additionalProperties", "required", "propertyNames"),
    *("items", "prefixItems", *_BOUNDS, *_COUNTS),
}
_CONDITIONS = {"if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"}
_UNENFORCED = {
    *("not", "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("unevaluatedProperties", "$dynamicRef", "$recursiveRef", *_CONDITIONS),
}
# These may ask for keys that `properties` lacks, so an object that loses one must not be closed.
_NAME_KEYS = {"$ref", "$dynamicRef", "$recursiveRef", "anyOf", "oneOf", "allOf", *_CONDITIONS}
# What hand-written schemas, and Gemini's in upper case, call the types.
_TYPE_NAMES = {"str": "string", "int": "integer", "float": "number", "double": "number", "bool": "boolean"}
_TYPE_NAMES |= {"list": "array", "tuple": "array", "dict": "object", "none": "null"}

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
# Its group finds lookarounds, word boundaries and backreferences. The rest steps over escapes and classes.
_IRREGULAR = re.compile(r"(\(\?<?[=!]|\\[1-9bBk])|\\.|\[(?:\\.|[^\]\\])*\]?", re.DOTALL)


class SchemaSource(NamedTuple):
    """Where in a request a schema stands, and whether all of it must be enforced."""

    param: str
    strict: bool = True
    tool: str | None = None

    def error(self, complaint: str, path: str = "", param: str | None = None) -> RequestError:
        owner = f", of the tool {quote(self.tool)}," if self.tool else ""
        place = f", at the property {quote(path)}" if path else ""
        return RequestError(f"`{self.param}`{owner} {complaint}{place}", param or self.param)

    def unenforceable(self, cause: str, path: str) -> RequestError:
        """Its `param` is the field that holds the schema, as for any grammar that does not compile."""
        param = re.sub(r"(?<=^tools).*|(?<=^response_format).*", "", self.param)
        return self.error(f"cannot be enforced: {cause}", path, param)


class Keyword(NamedTuple):
    """One keyword at one place of one schema."""

    source: SchemaSource
    pointer: str
    name: str


@dataclass
class Keywords:
    """The keywords that a request's schemas must do without, and a record of those that were kept."""

    dropped: Collection[Keyword] = ()
    kept: dict[Keyword, str] = field(default_factory=dict)  # with the path of the property

    def is_strict(self, source: SchemaSource) -> bool:
        """A strict schema loses keywords only while the one to blame is sought."""
        return source.strict and all(keyword.source != source for keyword in self.dropped)


class _Spot(NamedTuple):
    pointer: str
    path: str  # for people, as in stops[].city
    depth: int
    document: Any  # the nearest schema with an `$id`, which is what # stands for

    def within(self, step: str, path: str = "") -> "_Spot":
        return _Spot(f"{self.pointer}/{step}", self.path + path, self.depth + 1, self.document)


class _UnusableError(Exception):
    """A keyword is malformed or beyond a limit."""


class _UnenforceableError(Exception):
    """A keyword is sound, but no grammar of ours can hold a reply to it."""


def enforceable(schema: object, source: SchemaSource, keywords: Keywords | None = None) -> Any:
    """The schema in today's draft, with only keywords that llguidance knows. It may be True or False."""
    text = to_json(schema, source.param)
    if len(text) > MAX_SCHEMA_CHARS and not source.tool:  # tools have one limit for all
        raise source.error(f"has {len(text)} characters; the limit is {MAX_SCHEMA_CHARS}")
    return _KeywordReader(json.loads(text), source, keywords or Keywords(), 32 * len(text)).read()


def type_of(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    names = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
    return names.get(type(value), "array" if isinstance(value, list) else "object")


def types_of(schema: dict[str, Any]) -> list[str]:
    """The types that an `enforceable` schema allows. With number, integer is listed too."""
    named = schema.get("type", TYPES)
    named = [named] if isinstance(named, str) else named
    return [kind for kind in TYPES if kind in named or (kind == "integer" and "number" in named)]


class _KeywordReader:
    def __init__(self, root: Any, source: SchemaSource, keywords: Keywords, room: int) -> None:
        self._root, self._source, self._keywords = root, source, keywords
        self._strict = keywords.is_strict(source)
        self._names: dict[int, str] = {}  # of definitions, by the `id` of their schema
        self._unread: list[tuple[Any, _Spot]] = []  # a queue, since a chain can outgrow Python's stack
        self._room = min(room, MAX_SCHEMA_CHARS)  # characters that `propertyNames` may add

    def read(self) -> Any:
        root = self._schema(self._root, _Spot("#", "", 1, self._root))
        definitions = {self._names[id(target)]: self._schema(target, place) for target, place in self._unread}
        return root | {"$defs": definitions} if definitions and isinstance(root, dict) else root

    def _schema(self, given: Any, place: _Spot) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict) or place.depth > MAX_SCHEMA_DEPTH:
            if not self._strict:
                return True
            deep = f"is nested more than {MAX_SCHEMA_DEPTH} schemas deep"
            complaint = deep if isinstance(given, dict) else f"has {quote(given)} where a schema belongs"
            raise self._source.error(complaint, place.path.lstrip("."))
        if given.get("not") == {} or given.get("not") is True:  # zod's way to say "never"
            return False
        if isinstance(given.get("$id"), str) and not given["$id"].startswith("#"):
            place = place._replace(document=given)
        given, schema = _in_todays_terms(given), {}
        for name, value in given.items():
            keyword, path = Keyword(self._source, place.pointer, name), place.path.lstrip(".")
            if keyword in self._keywords.dropped:
                continue
            try:
                self._keywords.kept[keyword] = path
                schema[name] = self._value(name, value, place)
            except (_UnusableError, _UnenforceableError) as error:
                del self._keywords.kept[keyword]
                if self._strict:
                    refuse = (
                        self._source.error if type(error) is _UnusableError else self._source.unenforceable
                    )
                    raise refuse(str(error), path) from None
        _make_up_for(given.keys() - schema.keys(), schema)
        self._list_names(schema, place)
        return schema

    def _value(self, name: str, value: Any, place: _Spot) -> Any:
        match name, value:
            case "anyOf" | "oneOf" | "allOf" | "prefixItems", list():
                paths = (f"[{index}]" * (name == "prefixItems") for index in range(len(value)))
                places = (place.within(f"{name}/{index}", path) for index, path in enumerate(paths))
                return list(map(self._schema, value, places))
            case "properties" | "patternProperties", dict():
                if name == "patternProperties":
                    value = {_regular(pattern): item for pattern, item in value.items()}
                return {
                    key: self._schema(item, place.within(f"{name}/{key}", f".{key}"))
                    for key, item in value.items()
                }
            case "items" | "additionalProperties", _:
                return self._schema(value, place.within(name, "[]" if name == "items" else ".*"))
            case "propertyNames", _:
                return self._allowed_names(value, place)
            case "$ref", str():
                return self._definition(value, place)
            case "required", list() if all(isinstance(key, str) for key in value):
                return list(dict.fromkeys(value))
            case "type", str() | [_, *_]:
                return _type_name(value) if isinstance(value, str) else list(map(_type_name, value))
            case ("enum", list()) | ("const", _):
                return _exact(value, place.depth)
            case "pattern", str():
                return _regular(value)
            case "format", str() if value in _KNOWN_FORMATS:
                return value
            case "format", str():
                raise _UnenforceableError(f"the `format` {quote(value)} is not supported")
            case _ if name in _UNENFORCED:
                raise _UnenforceableError(f"`{name}` is not supported")
            case _ if name in _COUNTS and type_of(value) == "integer" and value >= 0:
                return min(int(value), _MAX_COUNT)
            case _ if name in _BOUNDS and type(value) in (int, float):
                return _EXACT * _BOUNDS[name] if value * _BOUNDS[name] > _EXACT else _exact(value, 0)
            case "multipleOf", _ if type(value) in (int, float) and value > 0:
                return _exact(value, 0)
        raise _UnusableError(f"has {quote(value)} as its `{name}`")

    def _definition(self, reference: str, place: _Spot) -> str:
        target = self._target(reference, place)
        if id(target) not in self._names:
            if len(self._names) == MAX_DEFINITIONS:
                raise _UnusableError(f"refers to more than {MAX_DEFINITIONS} definitions")
            self._names[id(target)] = str(len(self._names))
            self._unread.append((target, _Spot(f"({reference})", place.path, 1, place.document)))
        return DEFINITION + self._names[id(target)]

    def _target(self, reference: str, place: _Spot) -> Any:
        """Never fetches anything."""
        name, _, pointer = reference.partition("#")
        if pointer and not pointer.startswith("/"):
            name, pointer = f"#{pointer}", ""
        documents: list[Any] = [self._identified.get(name)] if name else [place.document, self._root]
        for target in documents:
            try:
                for step in unquote(pointer).split("/")[1:]:
                    step = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(step) if isinstance(target, list) else step]
            except (LookupError, TypeError, ValueError):
                continue
            if isinstance(target, dict | bool):
                return target
        raise _UnusableError(
            f"refers to {quote(reference)}, which it lacks: a `$ref` must stay in the schema"
        )

    @functools.cached_property
    def _identified(self) -> dict[str, Any]:
        """The schemas that a reference can name without a path."""
        found, parts = {}, [self._root]
        for part in parts:
            if isinstance(part, dict):
                for key, start in (("id", ""), ("$id", ""), ("$anchor", "#")):
                    if isinstance(part.get(key), str):
                        found[start + part[key].removesuffix("#")] = part
            if isinstance(part, dict | list):
                parts += part.values() if isinstance(part, dict) else part
        return found

    def _allowed_names(self, names: Any, place: _Spot) -> list[str] | None:
        """The names that a map's `propertyNames` lists, or None if it allows any."""
        if isinstance(names, dict) and names.keys() == {"$ref"}:
            names = self._target(str(names["$ref"]), place)
        if isinstance(names, dict) and names.get("type", "string") == "string":
            match list(names.keys() & (_ENFORCED | _UNENFORCED) - {"type"}), names.get("enum"):
                case [], _:
                    return None
                case ["enum"], [*listed] if all(isinstance(name, str) for name in listed):
                    return listed
        if names is True:
            return None
        raise _UnenforceableError("`propertyNames` is not supported, unless it lists the names")

    def _list_names(self, schema: dict[str, Any], place: _Spot) -> None:
        if (names := schema.pop("propertyNames", None)) is None:
            return
        values, listed = schema.get("additionalProperties", True), schema.get("properties", {})
        # Each name gets a copy, so maps within maps would multiply.
        self._room -= len(names) * len(json.dumps(values)) + sum(map(len, names))
        if self._room >= 0 and "patternProperties" not in schema:
            schema["properties"] = {name: listed.get(name, values) for name in names}
            schema["additionalProperties"] = False
        elif self._strict:
            complaint = (
                "has a `propertyNames` that lists too many names, or stands beside `patternProperties`"
            )
            raise self._source.error(complaint, place.path.lstrip("."))


def _in_todays_terms(given: dict[str, Any]) -> dict[str, Any]:
    """The keywords that constrain a value, with the forms of older drafts and of generators respelled."""
    schema = {
        name: value
        for name, value in given.items()
        if (name in _ENFORCED or name in _UNENFORCED) and (value is not None or name == "const")
    }
    for name in ("uniqueItems", "not", "required"):
        if schema.get(name) is False:
            del schema[name]
    if schema.get("properties") == []:  # as PHP and Lua write an empty object
        schema["properties"] = {}
    if schema.get("required") == {}:
        schema["required"] = []
    if isinstance(schema.get("items"), list):
        rest = given.get("additionalItems")
        schema["prefixItems"], schema["items"] = schema["items"], True if rest is None else rest
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if "unevaluatedProperties" in schema and schema.keys().isdisjoint(_NAME_KEYS):
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    if isinstance(kind := schema.get("format"), str) and kind not in _KNOWN_FORMATS:
        # zod spells out its own formats as patterns.
        if kind in _ANY_STRING_FORMATS or "pattern" in schema or not _may_be_string(schema):
            del schema["format"]
        elif kind in _UUID_FORMATS:
            schema.update(format="uuid", pattern=_UUID_FORMATS[kind])
    return schema


def _may_be_string(schema: dict[str, Any]) -> bool:
    return "str" in str(schema.get("type", "string")).lower()


def _make_up_for(lost: set[str], schema: dict[str, Any]) -> None:
    """Without the `lost` keywords, some of those that are left would forbid more than they did."""
    if "prefixItems" in lost:
        schema.pop("items", None)
    if lost & {"properties", "patternProperties"}:
        schema["additionalProperties"] = True
    elif lost & _NAME_KEYS:
        schema.setdefault("additionalProperties", True)


def _type_name(given: object) -> str:
    name = "null" if given is None else str(given).lower()
    if (name := _TYPE_NAMES.get(name, name)) not in TYPES:
        raise _UnusableError(f"has {quote(given)} as a `type`")
    return name


def _regular(pattern: str) -> str:
    pattern = _WITHOUT_LOOKAHEAD.get(pattern, pattern)
    if found := next((match[1] for match in _IRREGULAR.finditer(pattern) if match[1]), None):
        raise _UnenforceableError(f"{found} is not supported in a pattern")
    return pattern


def _exact(value: Any, depth: int) -> Any:
    if depth > 2 * MAX_SCHEMA_DEPTH:
        raise _UnusableError("has a value that is nested too deeply")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _exact(item, depth + 1)
    elif isinstance(value, int | float) and abs(value) > _EXACT:
        raise _UnusableError(f"has the number {quote(value)}; those beyond ±{_EXACT} cannot be enforced")
    return value
