import datetime
import decimal
import enum
import json
import pathlib
import re
import socket
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from grammars import grammar_of_format, judge_of

from sangam import RequestError
from sangam.prepare.grammar.keywords import MAX_DEFINITIONS, MAX_SCHEMA_DEPTH
from sangam.validation.compound import MAX_SCHEMA_CHARS

PARAM = "response_format.json_schema.schema"


def grammar_of(schema):
    return grammar_of_format({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})


def accepts(schema, text):
    return judge_of("tiny-llada").accepts(grammar_of(schema), text)


class Colour(enum.StrEnum):
    red = "red"
    blue = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Household(pydantic.BaseModel):
    title: str = pydantic.Field(max_length=5, description="Named like a keyword.")
    pets: list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]] = pydantic.Field(max_length=2)
    paint: dict[Colour, bool]
    place: tuple[int, float]
    key: pydantic.UUID4
    folder: pathlib.Path
    rent: decimal.Decimal | None
    opens: datetime.time


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


LOOKAHEAD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
# In the manner of zod's two generators.
ZOD = {"$schema": "http://json-schema.org/draft-07/schema#"} | object_of(
    count={"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
    scores={"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
    maybe={"anyOf": [{"not": {}}, {"type": ["boolean", "null"]}]},
    code={"type": "string", "format": "starts_with", "pattern": "^ab.*"},
    mail={"type": "string", "format": "email", "pattern": LOOKAHEAD_EMAIL},
)
SCHEMAS = [
    Household.model_json_schema(),
    ZOD,
    {"allOf": [object_of(a={"type": "boolean"}), object_of(b={"const": [1, {"title": "é"}]})]},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1, "format": "int64"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1.7e308},
    {
        "type": "array",
        "items": {"enum": ['"', "\\", "\n", "<|eot_id|>"]},
        "minItems": 2,
        "uniqueItems": False,
    },
    {"type": "object"},
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_whatever_the_grammar_allows_is_valid_and_has_no_free_whitespace(schema):
    sentences = judge_of("tiny-llada").sentences(grammar_of(schema), 8)
    assert len(set(sentences)) > 1
    for text in sentences:
        jsonschema.validate(json.loads(text), schema)
        outside_strings = re.sub(r'"(\\.|[^"\\])*"', "s", text)
        assert not re.search(r"\s", outside_strings.replace(", ", "").replace(": ", ""))


def test_pydantic_reads_what_its_schema_allows():
    for text in judge_of("tiny-llada").sentences(grammar_of(Cat.model_json_schema()), 5):
        assert Cat.model_validate_json(text).model_dump() == json.loads(text)
    schema = pydantic.TypeAdapter(pydantic.UUID4).json_schema()
    assert accepts(schema, '"12345678-1234-4234-a234-123456789012"')
    assert not accepts(schema, '"12345678-1234-1234-a234-123456789012"')


def test_a_schema_cannot_bring_back_whitespace_or_leniency():
    loose = {"x-guidance": {"whitespace_flexible": True, "whitespace_pattern": " *", "lenient": True}}
    schema = loose | object_of(a=loose | {"type": "array", "items": {"type": "integer"}})
    assert accepts(schema, '{"a": [1, 2]}')
    for text in ('{"a":[1, 2]}', '{"a": [1,  2]}', '{ "a": []}', '{"a": [\n]}', ' {"a": []}', '{"a": []} '):
        assert not accepts(schema, text)
    with pytest.raises(RequestError, match="uniqueItems"):
        accepts(loose | {"type": "array", "uniqueItems": True}, "[]")


def test_keys_are_invented_only_where_the_schema_asks_for_them():
    schema = object_of(a={"type": "null"})
    assert not accepts(schema, '{"a": null, "b": 1}')
    assert accepts(schema | {"additionalProperties": True}, '{"a": null, "b": 1}')
    assert accepts(schema | {"required": ["b"]}, '{"a": null, "b": 1}')
    assert accepts(schema | {"anyOf": [object_of(b={})]}, '{"a": null, "b": 1}')


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"not": {"type": "string"}}, "not"),
        ({"if": {"type": "string"}, "then": False}, "if"),
        ({"type": "string", "format": "iri"}, "iri"),
        ({"type": "string", "pattern": "(?=a)b"}, "cannot be enforced"),
        ({"$ref": "#"}, "cannot be enforced: no text can match it"),
        ({"propertyNames": {"maxLength": 1}}, "propertyNames"),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "dependentRequired": {}},
            "dependentRequired",
        ),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/nowhere"}, "nowhere"),
    ],
)
def test_what_cannot_be_enforced_is_refused(schema, cause):
    with pytest.raises(RequestError, match=cause):
        accepts(schema, "1")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth > 1 else {"type": "null"}


def chain(length):
    links = {str(n): object_of(a={"$ref": f"#/$defs/{n + 1}"}) for n in range(1, length)}
    return {"$defs": links | {str(length): {"type": "null"}}, "$ref": "#/$defs/1"}


def test_schemas_at_the_limits_compile():
    depth = MAX_SCHEMA_DEPTH - 1
    assert accepts(nested(MAX_SCHEMA_DEPTH), "[" * depth + "null" + "]" * depth)
    links = MAX_DEFINITIONS - 1
    assert accepts(chain(MAX_DEFINITIONS), '{"a": ' * links + "null" + "}" * links)


@pytest.mark.parametrize(
    "schema",
    [
        nested(MAX_SCHEMA_DEPTH + 1),
        chain(MAX_DEFINITIONS + 1),
        {"description": "x" * MAX_SCHEMA_CHARS},
        {"const": 10**30},
        {"minimum": float("nan")},
        {"const": "\ud800"},
        {"const": {1, 2}},
        {"properties": {"a": 3}},
        {"not": {}},
        "{}",
    ],
    ids=lambda schema: "",
)
def test_a_schema_beyond_the_limits_is_refused_by_name(schema):
    with pytest.raises(RequestError) as caught:
        grammar_of(schema)
    assert caught.value.param == PARAM


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema"
        hidden = {"$ref": "#/elsewhere", "elsewhere": {"$ref": url}}
        for schema in (object_of(a={"$ref": url}), hidden):
            with pytest.raises(RequestError):
                accepts(schema, "1")
        assert accepts({"$schema": url, "type": "integer"}, "1")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_three_formats():
    assert grammar_of_format({"type": "text"}) is None
    any_object = grammar_of_format({"type": "json_object"})
    assert judge_of("tiny-llada").accepts(any_object, '{"a": [1.5, {"b": null}]}')
    assert not judge_of("tiny-llada").accepts(any_object, "[]")
    unwrapped = {"type": "json_schema", "json_schema": {"type": "integer"}}
    for wrong in ("json", {"type": "json"}, {"type": "json_schema"}, unwrapped):
        with pytest.raises(RequestError, match="response_format"):
            grammar_of_format(wrong)
