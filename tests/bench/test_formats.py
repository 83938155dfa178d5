"""Other people's formats, as published and as a spreadsheet saves them."""

import contextlib
import csv
import json
import random
import re
from datetime import datetime
from pathlib import Path

import pytest

from sangam.bench.trace import Row, read_trace
from sangam.core.errors import ConfigError
from sangam.models.locations import DEMO_FOLDER
from sangam.text.tokenizer import Tokenizer

SHARED = Path(__file__).resolve().parents[3] / "shared" / "traces"
PUBLISHED = [
    "AzureLLMInferenceTrace_code.csv",
    "AzureLLMInferenceTrace_conv.csv",
    "arxiv_summarization_stats_llama2_tokenizer_filtered_v2.csv",
    "sharegpt_8k_filtered_stats_llama2_tokenizer.csv",
]
MOONCAKE = [
    {"timestamp": 0, "input_length": 6000, "output_length": 500, "hash_ids": [0, 1]},
    {"timestamp": 2500, "input_length": 700, "output_length": 9, "hash_ids": [0, 2]},
]
LOGGED = {"version": 1, "time": 1.8e9, "route": "/v1/completions", "status": 200, "prompt_tokens": 9}


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def conversation(*turns):
    return {"id": "a", "conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


def lengths(trace):
    return [(row.prompt_tokens, row.output_tokens) for row in trace.rows]


def saved_in_german(cell):
    if cell.isdigit():
        return f"{int(cell):,}".replace(",", ".")
    return re.sub(r"^(\d+)-(\d+)-(\d+)", r"\3.\2.\1", cell.replace(".", ","))


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/traces is absent")
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_public_trace_loads_as_published_and_as_saved(read, name):
    header, *cells = csv.reader((SHARED / name).read_text().splitlines())
    trace = read_trace(SHARED / name)
    assert (len(trace.rows), trace.skipped, trace.timed) == (2000, 0, name.startswith("Azure"))
    assert lengths(trace) == [tuple(map(int, row[1:] if trace.timed else row[:2])) for row in cells]
    if trace.timed:
        times = [datetime.fromisoformat(row[0]) for row in cells]
        gaps = [row.arrival_s - trace.rows[0].arrival_s for row in trace.rows]
        assert gaps == pytest.approx([(time - times[0]).total_seconds() for time in times], abs=1e-5)

    lines = ["Anfragen für März;;", ";;", ";".join(header).upper()]
    lines += [";".join(map(saved_in_german, row)) for row in cells]
    for encoding in ("cp1252", "utf-8-sig", "utf-16"):
        assert read("\r\n".join([*lines, ";;", ""]).encode(encoding)).rows == trace.rows


@pytest.mark.parametrize(
    "content",
    [
        jsonl(MOONCAKE),
        ("Exported today\n\n" + jsonl(MOONCAKE).upper().replace("\n", "\r\n\r\n")).encode("utf-16"),
        json.dumps(MOONCAKE, indent=2).encode("utf-8-sig"),
        "".join('"{}"\r\n'.format(line.replace('"', '""')) for line in jsonl(MOONCAKE).splitlines()),
        "timestamp,input_length,output_length\n0,6000,500\n2500,700,9\n",
    ],
    ids=["as published", "edited on Windows", "an array", "a line in each cell", "a table"],
)
def test_mooncake_counts_in_milliseconds(read, content):
    assert read(content).rows == [Row(0, 6000, 500), Row(2.5, 700, 9)]


def test_rows_without_output_are_counted_as_skipped(read):
    trace = read("Timestamp,Model,Request tokens,Response tokens\n5,a,40,7\n9,a,0,0\n12,b,30,2\n")
    assert (trace.rows, trace.skipped) == ([Row(5, 40, 7), Row(12, 30, 2)], 1)
    assert trace.notes == ["Skipped line 3: it has no output."]


def test_a_conversation_gives_its_first_exchange(read):
    chats = [
        conversation(("human", "q" * 40), ("gpt", "a" * 80), ("human", "later"), ("gpt", "later")),
        conversation(("gpt", "no question")),
        conversation(("system", "s" * 7), ("user", "q" * 8), ("bing", "a")),
        {
            "messages": [
                {"role": "user", "content": [{"text": "four"}]},
                {"role": "assistant", "content": "éé"},
            ]
        },
        conversation(),
    ]
    for content in (json.dumps(chats, indent=1), jsonl(chats)):
        trace = read(content)
        assert (lengths(trace), trace.timed, trace.skipped) == ([(10, 20), (4, 1), (1, 1)], False, 2)
    assert lengths(read(jsonl(chats), needed=1)) == [(10, 20)]


def test_a_tokenizer_counts_a_conversation_exactly(read):
    texts = "Count from three to nine, please.", "three, four, five, six, seven, eight, nine"
    content = jsonl([conversation(("human", texts[0]), ("gpt", texts[1]))])
    counts = tuple(len(Tokenizer(DEMO_FOLDER).encode(text)) for text in texts)
    assert lengths(read(content, tokenizer="demo")) == [counts] != lengths(read(content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (jsonl(MOONCAKE)[:-9], "line 2: this record is not valid JSON"),
        (json.dumps(MOONCAKE)[:-1], "is the file cut short?"),
        (jsonl([*MOONCAKE, {"timestamp": 1, "input_length": 5}]), "line 3: the record lacks output_length"),
        (jsonl([*MOONCAKE, MOONCAKE[0] | {"input_length": True}]), "line 3: input_length must be a whole"),
        (jsonl([*MOONCAKE, MOONCAKE[0] | {"timestamp": None}]), "line 3: timestamp is empty"),
        (jsonl([*MOONCAKE, 7]), "line 3: expected a JSON object"),
        ('{"a":' * 100_000, "line 1: this record is nested too deeply"),
        (jsonl([conversation(("narrator", "hi"))]), "line 1: conversation 1: a turn must be from human"),
        (
            jsonl([LOGGED | {"version": 2, "completion_tokens": 1}]),
            "line 1: this request log has version '2'",
        ),
        (jsonl([LOGGED | {"status": 500, "completion_tokens": 0}]), "no requests. Skipped line 1: it failed"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_record_names_its_line_and_the_cause(read, content, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        "TIMESTAMP;ContextTokens;GeneratedTokens\n16.11.2023 18:17:03,9;4.808;1\n17.11.2023 6:17 PM;31;8\n",
        "time,prompt_tokens,output_tokens\nms,tokens,\n0.5,1e3,7\n",
        jsonl(MOONCAKE),
        jsonl([LOGGED | {"completion_tokens": 5, "n": 2, "finish_reasons": ["stop"] * 2, "gen_length": 32}]),
        json.dumps([conversation(("human", "hi"), ("gpt", "hello"))]),
    ],
    ids=["dates", "numbers", "mooncake", "log", "conversation"],
)
def test_a_damaged_file_gives_sound_rows_or_a_message(read, content):
    draw = random.Random(0)
    pieces = [*'0159.,;:-"\n\t {}[]e\0²٣', "", "null", "9" * 400]
    for _ in range(300):
        damaged = list(content)
        for _ in range(draw.randint(1, 3)):
            damaged[draw.randrange(len(damaged))] = draw.choice(pieces)
        with contextlib.suppress(ConfigError):
            rows = read("".join(damaged)).rows
            assert all(
                row.prompt_tokens > 0 < row.output_tokens and abs(row.arrival_s) < 1e308 for row in rows
            )
