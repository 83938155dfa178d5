"""The schemas that real clients give their tools: what is enforced, what is dropped and what is refused."""

import asyncio
import itertools
import json
import random
from dataclasses import replace
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher
from text.test_call_forms import BYTES, accepts, matcher_of, sentences

from sangam import RequestError, SamplingParams
from sangam.prepare.grammar.arguments import MAX_TRACKED_KEYS, MAX_UNORDERED_KEYS
from sangam.prepare.grammar.bisection import MAX_TRIALS, compilable
from sangam.prepare.grammar.combining import simplified
from sangam.prepare.grammar.constraints import build_grammar, take_constraint
from sangam.prepare.grammar.keywords import Keywords, SchemaSource, enforceable
from sangam.prepare.grammar.tools import shown_tools
from sangam.text.call_forms import GEMMA_CALLS, JSON_CALLS, XML_CALLS
from sangam.text.trial import cause_of
from sangam.validation.prompts import Chat

FORMS = {"json": JSON_CALLS, "gemma": GEMMA_CALLS, "xml": XML_CALLS}
TEXT, WHOLE, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}

every_form = pytest.mark.parametrize("form", FORMS)


def compiled(constraint=None, chat=None, form="json", trials=None):
    """As the server does it, but in this process."""

    async def check(grammar):
        if trials is not None:
            trials.append(grammar)
        matcher = LLMatcher(BYTES, LLMatcher.grammar_from_lark(grammar.lark), log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"`grammar` cannot be enforced: {cause_of(matcher)}", "grammar")

    return asyncio.run(compilable(build_grammar(constraint, chat, FORMS[form]), check))


def chat_of(*schemas, strict=False, **options):
    tools = [{"name": f"go{n or ''}", "parameters": s, "strict": strict} for n, s in enumerate(schemas)]
    options = {"tool_choice": "required", "parallel_tool_calls": False} | options
    return Chat(messages=[{"role": "user", "content": "Go."}], tools=tools, **options)


def takes(grammar, arguments):
    return accepts(grammar.lark, f" {json.dumps(arguments, ensure_ascii=False)}")


def calls_of(grammar, count):
    for text in sentences(grammar.lark, count):
        _, [call] = grammar.tool_use.reader().feed(text, last=True)
        yield json.loads(call.arguments)


def of_format(**response_format):
    return compiled(take_constraint(SamplingParams(response_format=response_format).given(), {}))


def object_of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


# A property's schema, a value that stays allowed, and one that stays forbidden.
UNENFORCEABLE = [
    ({"type": "array", "items": TEXT, "uniqueItems": True}, ["a"], [1]),
    ({"type": "array", "contains": WHOLE, "minContains": 1, "maxItems": 1}, [1], [1, 2]),
    *(({"type": "string", "format": name}, "a", 1) for name in ("int64", "byte", "uri-reference", "regex")),
    *(
        ({"type": "string", "pattern": pattern, "maxLength": 3}, "a", "abcd")
        for pattern in (r"^(?!\s*$).+", r"(?<=a)b", r"\bid\b", r"(a)\1", r"[^]", r"\Aa\Z", "a^b", "(")
    ),
    ({"type": "string", "not": {"const": ""}}, "a", 1),
    (
        object_of(a=WHOLE) | {"if": {"required": ["a"]}, "then": {"required": ["b"]}},
        {"a": 1, "b": 1},
        {"a": ""},
    ),
    (object_of(a=WHOLE) | {"dependencies": {"a": ["b"]}}, {"b": 1, "a": 1}, {"a": ""}),
    (
        {"type": "object", "propertyNames": {"pattern": "^a"}, "additionalProperties": WHOLE},
        {"a": 1},
        {"a": ""},
    ),
    (
        {"type": "object", "patternProperties": {"^a": {}, "b$": {}}, "additionalProperties": False},
        {"a": 1},
        1,
    ),
    ({"oneOf": [TEXT, {"enum": ["a", 1]}]}, 1, 2),
    ({"type": "string", "$ref": "#/$defs/Lost"}, "a", 1),
    ({"type": "string", "$ref": "other.json"}, "a", 1),
    ({"type": "integer", "enum": [2**60]}, 1, "a"),
    ({"type": "number", "minimum": 1e-300}, 1, "a"),
    ({"type": "integer", "minimum": "1", "multipleOf": 0, "maximum": 5}, 1, 6),
    ({"type": "integer", "minimum": 5, "maximum": 1}, 6, 4),
    ({"type": "string", "required": True}, "a", 1),
    ({"type": "any", "maxLength": 1}, "a", "ab"),
    (object_of(["a"], a={"enum": []}), {"a": 1}, {}),
    (object_of(["b"], a=WHOLE) | {"additionalProperties": False}, {"b": 1}, {"a": "", "b": 1}),
]
CAT, DOG = (object_of(["kind"], kind={"const": kind}, age=WHOLE) for kind in ("cat", "dog"))
ENFORCEABLE = [
    ({"type": "object", "properties": {"a": WHOLE}, "required": None}, {}, {"a": ""}),
    ({"type": "object", "properties": [], "required": {}}, {}, {"a": 1}),
    ({"type": "STRING", "format": None, "enum": None, "nullable": True, "x-order": 1}, "a", 1),
    ({"type": ["int", None], "default": float("nan"), "maximum": float("inf")}, None, "a"),
    ({"type": "integer", "format": "int32", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
    ({"type": "array", "items": [WHOLE, TEXT], "additionalItems": False, "maxItems": 2.0}, [1, "a"], ["a"]),
    ({"oneOf": [{"$ref": "#/definitions/cat"}, {"$ref": "#dog"}]}, {"age": 1, "kind": "dog"}, {"kind": "ox"}),
    ({"oneOf": [object_of(["a"], a=WHOLE), object_of(["b"], b=WHOLE), NULL]}, {"b": 1}, {"a": 1, "b": 1}),
    (
        object_of(a=WHOLE, b=WHOLE) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"b": 1},
        {"a": 1, "b": 1},
    ),
    (
        object_of(a=WHOLE, b=WHOLE) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"b": 1, "a": 1},
        {},
    ),
    ({"oneOf": [WHOLE | {"maximum": 0}, WHOLE | {"exclusiveMinimum": 1}]}, 2, 1),
    ({"allOf": [{"$ref": "#/definitions/cat"}, object_of(b=TEXT)]}, {"b": "", "kind": "cat"}, {"b": ""}),
    ({"anyOf": [{"$ref": "#"}, NULL], "default": None}, {"v": {"v": None}}, {"v": 1}),
    ({"$ref": "#/properties/w", "description": "As zod reuses a schema."}, 1, "a"),
    (object_of(a=WHOLE, b=WHOLE, c=WHOLE) | {"minProperties": 2}, {"c": 1, "a": 1}, {"a": 1}),
    (
        object_of(["c"], a=WHOLE, b=WHOLE, c=WHOLE) | {"maxProperties": 2},
        {"b": 1, "c": 1},
        dict.fromkeys("abc", 1),
    ),
    (object_of(a=WHOLE) | {"unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
]


def holding(schema):
    return object_of(["v"], v=schema, w=WHOLE) | {
        "definitions": {"cat": CAT, "dog": DOG | {"$anchor": "dog"}}
    }


@pytest.mark.parametrize(("schema", "allowed", "forbidden"), UNENFORCEABLE + ENFORCEABLE, ids=lambda _: "")
def test_a_tool_that_is_not_strict_keeps_what_can_be_enforced(schema, allowed, forbidden):
    grammar = compiled(chat=chat_of(holding(schema)))
    assert takes(grammar, {"w": 1, "v": allowed})
    assert not any(takes(grammar, wrong) for wrong in ({"v": forbidden}, {"v": allowed, "w": ""}, {}))
    for form in ("gemma", "xml"):
        assert next(calls_of(compiled(chat=chat_of(holding(schema)), form=form), 5))


@pytest.mark.parametrize(("schema", "allowed", "forbidden"), ENFORCEABLE, ids=lambda _: "")
def test_a_strict_tool_takes_every_draft_and_a_one_of_whose_branches_differ(schema, allowed, forbidden):
    grammar = compiled(chat=chat_of(holding(schema), strict=True))
    assert (takes(grammar, {"v": allowed}), takes(grammar, {"v": forbidden})) == (True, False)


@pytest.mark.parametrize("schema", [case[0] for case in UNENFORCEABLE], ids=lambda _: "")
def test_a_strict_tool_is_refused_with_its_name_and_the_path(schema):
    stops = {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1}
    nested = object_of(["stops"], stops=stops) | {"$defs": {"stop": object_of(["city"], city=schema)}}
    with pytest.raises(RequestError, match=r"tools\[1\].* 'go1', .* property 'stops\[\]\.city") as refusal:
        compiled(chat=chat_of(CAT, nested, DOG, strict=True))
    assert "(8)" not in str(refusal.value)


@every_form
@pytest.mark.parametrize("parameters", [None, {}, [], "", "none", 7, True, TEXT, {"not": {}}, {"$ref": "#"}])
def test_parameters_that_describe_no_object_give_one(form, parameters):
    assert isinstance(next(calls_of(compiled(chat=chat_of(parameters), form=form), 5)), dict)


def test_one_bad_keyword_costs_no_other_and_many_cost_few_trials():
    good, bad = (object_of(["a"], a=TEXT | {"pattern": pattern}) for pattern in ("^a$", "[^]"))
    for schemas in ([bad, good], [good, *[bad] * 40]):
        trials = []
        lark = compiled(chat=chat_of(*schemas), trials=trials).lark
        kept, dropped = (f"go{schemas.index(one) or ''}" for one in (good, bad))
        for name, value, allowed in [
            (kept, '"a"', True),
            (kept, '"b"', False),
            (dropped, '"b"', True),
            (dropped, 1, False),
        ]:
            assert accepts(lark, f' "{name}", "arguments": {{"a": {value}}}}}\n</tool_call>') == allowed
        assert len(trials) <= MAX_TRIALS + 1


@every_form
def test_tools_that_would_outgrow_a_grammar_are_enforced_less(form):
    wide = {"properties": {f"{n}": {} for n in range(60)}}
    deep = {
        "$ref": "#/$defs/0",
        "$defs": {f"{n}": {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(300)},
    }
    grammar = compiled(
        chat=chat_of(*[wide] * 140, {"properties": {"a": deep}, "$defs": deep["$defs"]}), form=form
    )
    assert "any_arguments" in grammar.lark
    assert SamplingParams(grammar=grammar.lark) and list(calls_of(grammar, 3))


def test_an_agents_long_list_of_tools_is_enforced_whole():
    schemas = [
        object_of(**{f"key_{n}_{k}": WHOLE | {"description": "." * 30} for k in range(16)})
        for n in range(200)
    ]
    chat = chat_of(*schemas)
    assert len(json.dumps(chat.tools)) > 250_000
    start = matcher_of(compiled(chat=chat).lark)
    for value, allowed in (("1", True), ('""', False)):
        call = f' "go199", "arguments": {{"key_199_9": 1, "key_199_0": {value}}}'
        assert start.deep_copy().consume_tokens(list(call.encode())) == allowed


def chat_with(*functions):
    return replace(chat_of(CAT), tools=list(functions))


@every_form
@pytest.mark.parametrize("name", ["Search the web", 'say "a", "arguments": <b>', "天気\\"])
def test_a_tool_may_have_any_printable_name(form, name):
    grammar = compiled(chat=chat_with({"name": name}, {"name": name + " 2"}), form=form)
    calls = (grammar.tool_use.reader().feed(text, last=True)[1] for text in sentences(grammar.lark, 12))
    assert {call for [call] in calls} == {(name, "{}"), (name + " 2", "{}")}


def test_of_tools_that_share_a_name_a_strict_one_counts_or_else_the_last():
    cat, dog = ({"name": "go", "parameters": schema} for schema in (CAT, DOG))
    strict_cat, strict_dog = (tool | {"strict": True} for tool in (cat, dog))
    for tools, counted in [((cat, dog), dog), ((strict_cat, dog, strict_cat), cat)]:
        chat = chat_with(*tools)
        assert [tool["function"] for tool in shown_tools(chat)] == [counted]
        grammar = compiled(chat=chat)
        assert [takes(grammar, {"kind": kind}) for kind in ("cat", "dog")] == [counted is cat, counted is dog]
    with pytest.raises(RequestError, match=r"tools\[1\].* unique"):
        compiled(chat=chat_with(strict_cat, strict_dog))


def test_a_wide_one_of_is_exact_if_constants_tell_its_branches_apart():
    tagged = [object_of(["kind"], kind={"const": n}, age=WHOLE) for n in range(90)]
    grammar = compiled(
        chat=chat_of(
            object_of(a={"oneOf": [{"const": n} for n in range(500)]}, b={"oneOf": tagged}), strict=True
        )
    )
    assert takes(grammar, {"b": {"age": 1, "kind": 89}, "a": 499})
    with pytest.raises(RequestError, match="oneOf"):
        compiled(chat=chat_of(object_of(b={"oneOf": [*tagged, tagged[7]]}), strict=True))


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


class Fork(pydantic.BaseModel):
    left: "Annotated[Leaf | Fork, pydantic.Field(discriminator='kind')]"
    kind: Literal["fork"] = "fork"
    labels: dict[str, int] = {}


def test_pydantics_recursive_unions_are_strict():
    grammar = compiled(chat=chat_of(Fork.model_json_schema(), strict=True))
    assert takes(grammar, {"labels": {"a": 1}, "left": {"kind": "fork", "left": {"kind": "leaf"}}})
    assert not takes(grammar, {"left": {"kind": "fork"}})


def test_a_union_of_many_objects_stays_within_the_parsers_limit():
    branches = [object_of(**{f"k{n}": NULL}) for n in range(390)]
    matcher = matcher_of(compiled(chat=chat_of(object_of(["v"], v={"anyOf": branches}))).lark)
    assert matcher.consume_tokens(list(b' {"v": {"k1": null}}')), matcher.get_error()[:200]


def test_a_format_is_lenient_only_if_it_says_so():
    labels = object_of(labels=UNENFORCEABLE[0][0])
    with pytest.raises(RequestError, match=r"uniqueItems.* property 'labels'"):
        of_format(type="json_schema", json_schema={"schema": labels})
    lark = of_format(type="json_schema", json_schema={"schema": labels, "strict": False}).lark
    assert (accepts(lark, '{"labels": ["a"]}'), accepts(lark, '{"labels": [1]}')) == (True, False)


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
@pytest.mark.parametrize(
    "given", [{"schema": CAT}, {"schema": json.dumps(CAT)}, {"json_schema": {"schema": CAT}}]
)
def test_a_schema_is_enforced_wherever_in_the_format_it_stands(kind, given):
    lark = of_format(type=kind, **given).lark
    assert (accepts(lark, '{"kind": "cat"}'), accepts(lark, '{"kind": "dog"}')) == (True, False)


@pytest.mark.parametrize("required", [(), ("c",)])
@pytest.mark.parametrize("others", [False, NULL])
def test_any_subset_of_the_keys_comes_in_any_order_and_none_twice(required, others):
    keys = ["a", 'a"é', "c"]
    schema = object_of(required, **dict.fromkeys(keys, WHOLE)) | {"additionalProperties": others}
    start = matcher_of(of_format(type="json_schema", schema={"type": "array", "items": schema}).lark)
    for written in (row for size in range(5) for row in itertools.product([*keys, "x"], repeat=size)):
        members = (f"{json.dumps(key, ensure_ascii=False)}: {'null' if key == 'x' else 1}" for key in written)
        matcher, listed = start.deep_copy(), [key for key in written if key != "x"]
        taken = (
            matcher.consume_tokens(list(f"[{{{', '.join(members)}}}]".encode())) and matcher.is_accepting()
        )
        valid = set(required) <= set(listed) and (bool(others) or "x" not in written)
        assert taken == (valid and len(set(listed)) == len(listed)), written


def test_keys_keep_the_schemas_order_if_all_are_required_or_they_are_too_many():
    def reversible(count, required):
        keys = dict.fromkeys(map("k{}".format, range(count)), NULL)
        grammar = compiled(chat=chat_of(object_of(list(keys)[:required], **keys)))
        assert takes(grammar, dict.fromkeys(keys))
        return takes(grammar, dict.fromkeys(reversed(keys)))

    most = MAX_UNORDERED_KEYS
    assert [reversible(3, 2), reversible(3, 3), reversible(most, 1), reversible(most + 1, 1)] == [
        True,
        False,
    ] * 2


@every_form
def test_an_object_too_wide_to_track_still_requires_its_keys(form):
    keys = dict.fromkeys(map("k{}".format, range(MAX_TRACKED_KEYS + 2)), NULL)
    schema = object_of([list(keys)[-1]], **keys) | {"minProperties": 2}
    calls = list(calls_of(compiled(chat=chat_of(schema, strict=True), form=form), 4))
    assert calls and all(map(jsonschema.Draft202012Validator(schema).is_valid, calls))


VALUES = [None, True, 0, 1, 7, 2.5, "", "a", "ab", "b1", [], [1], [1, 1], ["a", 1], {}]
JUNK = [None, True, -1, 1.5, "x", "#", [], ["x"], [None], {}, {"x": 1}, 2**70]


def random_schema(draw, depth, junk=0.0):
    """Valid, unless `junk` of its keywords get any value at all."""

    def inner():
        return random_schema(draw, depth - 1, junk)

    def some(items, most=2):
        return draw.sample(list(items), draw.randint(1, most))

    if draw.random() < 0.08:
        return draw.random() < 0.8
    types = ["object", "array", "string", "integer", "number", "null", "boolean"]
    makers = {
        "type": lambda: draw.choice([draw.choice(types[:4]), some(types)]),
        "enum": lambda: some(VALUES, 4),
        "const": lambda: draw.choice(VALUES),
        "pattern": lambda: draw.choice(["^a", "1$", "^(?!b)", r"\ba", r"(.)\1", r"a\Z", "^[ab]+$"]),
        "format": lambda: draw.choice(["int64", "iri", "binary"]),
        "required": lambda: some("abc"),
        "uniqueItems": lambda: True,
        "multipleOf": lambda: draw.choice([2, 0.5]),
        "dependentRequired": lambda: {"a": ["c"]},
        "propertyNames": lambda: draw.choice([{"enum": ["a", "b"]}, {"maxLength": 1}, TEXT]),
        **dict.fromkeys(
            ["minimum", "exclusiveMaximum", "minLength", "maxLength"], lambda: draw.randint(0, 3)
        ),
        **dict.fromkeys(
            ["minItems", "maxItems", "minProperties", "maxProperties"], lambda: draw.randint(0, 2)
        ),
    }
    nesting = {
        "properties": lambda: {key: inner() for key in some("abc", 3)},
        "patternProperties": lambda: {key: inner() for key in some(["^a", "b$", "^(?!c)"])},
        **dict.fromkeys(["items", "additionalProperties", "not", "if", "then", "contains"], inner),
        **dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lambda: [inner(), inner()]),
    }
    if depth:
        makers |= nesting
    names = some(makers, 3) + ["type"] * draw.randint(0, 1) + ["properties"] * (depth and draw.randint(0, 1))
    schema = {name: draw.choice(JUNK) if draw.random() < junk else makers[name]() for name in names}
    if isinstance(schema.get("properties"), dict) and draw.random() < 0.2:
        schema["properties"]["b"] = {"$ref": draw.choice(["#", "#/$defs/d"])}
    return schema


def random_tool(seed, junk=0.0):
    draw = random.Random(seed)
    properties = {"a": random_schema(draw, 2, junk), "b": random_schema(draw, 1, junk)}
    return object_of(draw.sample("ab", draw.randint(0, 2)), **properties) | {
        "$defs": {"d": random_schema(draw, 1, junk)}
    }


def random_value(draw, depth=2):
    if depth and draw.random() < 0.5:
        return {key: random_value(draw, depth - 1) for key in draw.sample("abc", draw.randint(0, 3))}
    return draw.choice(VALUES)


SEEDS = range(60)


@every_form
def test_no_schema_fails_a_tool_that_is_not_strict(form):
    called = 0
    for seed in SEEDS:
        grammar = compiled(chat=chat_of(random_tool(seed, junk=0.15)), form=form)
        calls = list(calls_of(grammar, 2))
        assert all(isinstance(arguments, dict) for arguments in calls), seed
        called += bool(calls)
    assert called > len(SEEDS) * 0.8  # a random walk may run too long


def test_what_is_dropped_only_loosens_a_schema():
    valid = 0
    for seed in SEEDS:
        schema, draw, source, keywords = (
            random_tool(seed),
            random.Random(seed),
            SchemaSource("", False),
            Keywords(),
        )
        loosened = [enforceable(schema, source, keywords)]
        loosened += [
            enforceable(schema, source, Keywords(draw.sample(list(keywords.kept), 3))) for _ in range(3)
        ]
        # A branch of a `oneOf` is kept from writing another's keys. That drops nothing, so undo it.
        plain = (json.dumps(simplified(one, source, strict=False)) for one in loosened)
        loosened = [json.loads(text.replace('{"enum": []}', "true")) for text in plain]
        original, *looser = map(jsonschema.Draft202012Validator, [schema, *loosened])
        for value in filter(
            original.is_valid, ({"a": random_value(draw), "b": random_value(draw)} for _ in range(100))
        ):
            valid += 1
            assert all(one.is_valid(value) for one in looser), (seed, value)
    assert valid > 10 * len(SEEDS)


@every_form
def test_a_strict_tool_is_refused_or_all_its_calls_are_valid(form):
    checked = 0
    for seed in range(5 * len(SEEDS)):
        schema = random_tool(seed)
        try:
            grammar = compiled(chat=chat_of(schema, strict=True), form=form)
        except RequestError as refusal:
            assert "'go'" in str(refusal), seed
            continue
        for arguments in calls_of(grammar, 3):
            checked += 1
            assert jsonschema.Draft202012Validator(schema).is_valid(arguments), (seed, arguments)
    assert checked > len(SEEDS) / 2
