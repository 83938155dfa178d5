"""Tool calls in Gemma's form and in Qwen3-Coder's: their grammars, and reading them back as JSON."""

import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from sangam.core.errors import RequestError
from sangam.prepare.grammar.tools import tool_use_of
from sangam.text.call_forms import GEMMA_CALLS, XML_CALLS
from sangam.validation.prompts import Chat

BYTES = LLTokenizer("byte")
FORMS = {"gemma": GEMMA_CALLS, "xml": XML_CALLS}
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
DEFS = {"tree": TREE, "colour": {"enum": ["red", "redder"]}, "a/b": WHOLE}
VALUES = [
    {},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": r"^\d{2}/[a-c]$"},
    {"type": ["string", "null", "array"], "minLength": 1, "maxLength": 5000},
    {"enum": [*range(3000), "\x7f🦉"]},
    {"type": "object", "properties": {"none": {"enum": []}}},
    {"type": "string", "pattern": "ab", "maxLength": 4},
    *({"type": "string", "format": name} for name in ("date", "email", "ipv4", "ipv6", "uuid")),
    {"type": "integer", "minimum": 5, "maximum": 120},
    {"type": ["string", "number", "null"], "maxLength": 2, "minimum": 50},
    {"anyOf": [{"type": "string", "pattern": "^[0-9t{]+$"}, {"const": 7}, {"type": "boolean"}]},
    {"enum": ['<|"|>', "a\n</parameter>", "", "1", 1, None, True, [1, "x"], {"k": "v"}]},
    {"type": "array", "items": {"$ref": "#/$defs/colour"}, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [WHOLE, {"$ref": "#/$defs/colour"}], "items": False, "minItems": 2},
    {"type": "object", "additionalProperties": {"$ref": "#/$defs/a~1b"}},
    {"type": "object", "properties": {"a": WHOLE}, "additionalProperties": {"type": "null"}},
    {"type": "object", "properties": {"a:b": WHOLE, "é >": TEXT}, "required": ["a:b"]},
    {"oneOf": [{"const": "red"}, WHOLE]},
    {"allOf": [{"$ref": "#/$defs/tree"}]},
]
SCHEMAS = [{"properties": {"v": v, "w": WHOLE}, "required": ["v"], "$defs": DEFS} for v in VALUES] + [
    {"$ref": "#/$defs/tree", "$defs": DEFS},
    {"type": "object"},
    {"properties": {}},
]
TRIP = {
    "properties": {
        "days": WHOLE,
        "city": TEXT,
        "zip": {"anyOf": [TEXT, {"type": "null"}]},
        "stops": {"type": "array", "items": {"type": "object", "properties": {"at": {"type": "number"}}}},
        "back": {"type": "boolean"},
    },
    "required": ["city"],
}
CITY = 'P"a:r,{s}\n</function>\n</tool_call><tool_call|>'
ARGUMENTS = {"back": True, "city": CITY, "days": 3, "stops": [{"at": 1.5}, {}], "zip": "75001"}
XML_VALUES = ARGUMENTS | {"stops": json.dumps(ARGUMENTS["stops"])}
WRITTEN = {
    "gemma": f'<|tool_call>call:go{{back:true,city:<|"|>{CITY}<|"|>,days:3,stops:[{{at:1.5}},{{}}],'
    'zip:<|"|>75001<|"|>}<tool_call|>',
    "xml": "<tool_call>\n<function=go>\n"
    + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in XML_VALUES.items())
    + "</function>\n</tool_call>",
}

both_forms = pytest.mark.parametrize("form", FORMS)


def use_of(form, schema, strict=True, **options):
    tools = [{"function": {"name": "go", "parameters": schema, "strict": strict}}]
    chat = Chat(messages=[{"role": "user", "content": "Go."}], tools=tools, **options)
    return tool_use_of(chat, None, FORMS[form])


def matcher_of(grammar):
    matcher = LLMatcher(BYTES, LLMatcher.grammar_from_lark(grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(grammar, text):
    matcher = matcher_of(grammar)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def sentences(grammar, count):
    """Random walks, which often try the pieces that end something. None may reach a dead end."""
    pieces = [*map(str.encode, ('<|"|>', "\n</parameter>", "null", "true", *'"}],:@.17'))]
    draw, start = random.Random(0), matcher_of(grammar)
    for _ in range(count):
        matcher, written = start.deep_copy(), b""
        while not matcher.is_accepting() and len(written) < 2000:
            piece = draw.choice(pieces)
            if matcher.validate_tokens(list(piece)) < len(piece):
                bias = matcher.compute_logit_bias()
                piece = bytes([draw.choice([byte for byte in range(256) if bias[byte]])])
            assert matcher.consume_tokens(list(piece)), written
            written += piece
        if matcher.is_accepting():
            yield written.decode()


@both_forms
@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_sentence_reads_as_a_valid_call(form, schema):
    use = use_of(form, schema, tool_choice="required")
    texts = list(sentences(use.grammar, 10))
    assert texts
    for text in texts:
        content, [call] = use.reader().feed(text, last=True)
        assert (content, call.name) == ("", "go")
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        validator.validate(json.loads(call.arguments))


@both_forms
def test_calls_as_the_templates_write_them_are_allowed_and_read_piece_by_piece(form):
    use = use_of(form, TRIP)
    text = "Let me see.\n" + FORMS[form].separator.join([WRITTEN[form]] * 2)
    assert accepts(use.grammar, text)
    assert not accepts(use_of(form, TRIP, parallel_tool_calls=False).grammar, text)
    reader = use.reader()
    pieces = [reader.feed(character, last=False) for character in text]
    assert "".join(content for content, _ in pieces) == "Let me see."
    assert [json.loads(call.arguments) for _, calls in pieces for call in calls or ()] == [ARGUMENTS] * 2


@both_forms
def test_a_call_that_is_cut_short_is_left_out(form):
    use, text = use_of(form, TRIP), WRITTEN[form]
    whole = text.rindex("}") + 1 if form == "gemma" else text.rindex("\n</tool_call>")
    for length in range(len(text)):
        assert bool(use.reader().feed(text[:length], last=True)[1]) == (length >= whole)


@pytest.mark.parametrize(
    ("arguments", "allowed"),
    [
        ('days:3,city:<|"|><|"|>', True),
        ("days:3", False),
        ('city:<|"|>a<|"|>,city:<|"|>a<|"|>', False),
        ('city:<|"|>a<|"|>,days:1.5', False),
        ('city:<|"|>a<|"|>,other:1', False),
    ],
)
def test_keys_come_in_any_order_but_only_as_the_schema_says(arguments, allowed):
    assert (
        accepts(use_of("gemma", TRIP).grammar, f"<|tool_call>call:go{{{arguments}}}<tool_call|>") == allowed
    )


@both_forms
@pytest.mark.parametrize("target", ["#/$defs/none", "#/required"])
def test_a_reference_that_leads_nowhere_is_refused(form, target):
    with pytest.raises(RequestError, match=r"tools\[0\].function.parameters"):
        use_of(form, {"properties": {"v": {"$ref": target}}, "required": ["v"]})
