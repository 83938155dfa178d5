"""`sangam eval`, on small local tasks."""

import asyncio
import json
import sqlite3
from contextlib import closing
from importlib.util import find_spec

import pytest
from evaluating import evaluator
from retrained import LLADA, retrain
from servers import Server

from sangam.cli.eval.answers import AnswerSource, AnswerStore
from sangam.cli.eval.settings import read_settings
from sangam.core.errors import ConfigError, SangamError

NAMES = ("Mia", "Leo", "Zoe")
ORDER = [" was a little cat.", " cat. little a was"]
TASKS = {
    "names": {
        "output_type": "generate_until",
        "doc_to_text": "Tell a story about {{name}} the cat",
        "doc_to_target": "name",
        "generation_kwargs": {"until": ["\n\n"], "do_sample": False, "max_gen_toks": 32},
        "filter_list": [
            {
                "name": "first",
                "filter": [
                    {"function": "regex", "regex_pattern": "(Mia|Leo|Zoe)"},
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
    "order": {
        "output_type": "multiple_choice",
        "doc_to_text": "Tell a story about {{name}} the cat",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    },
    "draws": {
        "output_type": "generate_until",
        "doc_to_text": "Once upon a time",
        "doc_to_target": "name",
        "repeats": 2,
        "generation_kwargs": {"until": [], "do_sample": True, "temperature": 9, "max_new_tokens": 8},
        "metric_list": [{"metric": "exact_match"}],
    },
    "lines": {
        "output_type": "loglikelihood",
        "doc_to_text": "Once upon a time\n",
        "doc_to_target": "name",
        "metric_list": [{"metric": "acc"}],
    },
    "broken": {"output_type": "generate_until", "doc_to_text": "{{nobody}} ran", "doc_to_target": "name"},
}
ASKED = "--apply-chat-template", "--tasks", "names,order", "--samples", "8"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (tasks := tmp_path_factory.mktemp("eval") / "tasks").mkdir()
    # The last label is wrong, so that the accuracy has an error.
    questions = [
        {"name": name, "choices": [name + end for end in ORDER], "label": int(name == "Zoe")}
        for name in NAMES
    ]
    (data := tasks / "data.jsonl").write_text("\n".join(map(json.dumps, questions)))
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        (tasks / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test"} | source | task))
    return tasks.parent


@pytest.fixture(scope="module")
def evaluate(folder):
    if not find_spec("lm_eval"):
        pytest.skip("needs the eval extra")
    with evaluator(folder) as evaluate:
        yield evaluate


@pytest.fixture(scope="module")
def server():
    with Server("--enable-admin-routes") as server:
        yield server


def stored(folder, query):
    with closing(sqlite3.connect(folder / "sangam-eval" / "answers.sqlite")) as answers, answers:
        return answers.execute(query).fetchall()


def latest_answers(folder, count):
    rows = stored(folder, f"SELECT response FROM answers ORDER BY rowid DESC LIMIT {count}")
    return [json.loads(response) for [response] in rows]


def test_settings_on_a_server_and_a_run_that_resumes_until_the_weights_change(evaluate, server, folder):
    flags = "--url", server.url, *ASKED, "--setting", "steps=32"
    table, _, rows = evaluate(*flags, "--setting", "name=fast,steps=16,cfg_scale=0.1")
    assert len(table.splitlines()) == 2 + len(rows) == 6
    assert rows["names", "steps=32"]["value"] == 1
    assert [rows["names", name]["tokens_per_pass"] for name in ("steps=32", "fast")] == [1, 2]
    order = rows["order", "fast"]
    assert (order["value"], order["stderr"]) == pytest.approx((2 / 3, 1 / 3))
    assert (folder / "sangam-eval" / "accuracy.png").read_bytes().startswith(b"\x89PNG")

    stored(folder, "UPDATE answers SET response = substr(response, 1, 9) WHERE rowid = 1")
    _, log, again = evaluate(*flags)
    assert "3 requests, of which 2 were answered before" in log
    assert again["order", "steps=32"] == rows["order", "steps=32"]

    for weights in (retrain(LLADA, folder / "retrained"), LLADA):
        update = {"model_path": str(weights), "weight_version": "0"}
        server.client.post("/update_weights_from_disk", json=update).raise_for_status()
        _, log, _ = evaluate(*flags, "--tasks", "names")
        assert "3 requests, of which 0 were answered before" in log


def test_a_loaded_model(evaluate):
    _, _, rows = evaluate("--model", LLADA, *ASKED, "--setting", "quantization=int8,steps=32")
    assert [row["value"] for row in rows.values()] == pytest.approx([1, 2 / 3])


def test_a_given_canvas_is_not_cut_and_every_question_and_repeat_has_its_own_draws(evaluate, server, folder):
    evaluate("--url", server.url, "--tasks", "draws", "--setting", "gen_length=32,steps=1,ignore_eos=true")
    answers = latest_answers(folder, 6)
    assert [answer["usage"]["completion_tokens"] for answer in answers] == [32] * 6
    assert len({answer["choices"][0]["text"] for answer in answers}) == 6


def test_a_newline_after_the_context_is_scored(evaluate, server, folder):
    evaluate("--url", server.url, "--tasks", "lines", "--samples", 1, "--limit", 1)
    [answer] = latest_answers(folder, 1)
    spelled = server.client.post("/detokenize", json={"tokens": answer["continuation_token_ids"]})
    assert spelled.json()["prompt"] == "\nMia"


def test_a_broken_task_or_store_is_named(evaluate, server, folder):
    with pytest.raises(ConfigError, match="broken: 'nobody' is undefined"):
        evaluate("--url", server.url, "--tasks", "broken")
    (folder / "other").mkdir()
    with closing(sqlite3.connect(folder / "other" / "answers.sqlite")) as other:
        other.execute("CREATE TABLE answers (of_another_program TEXT)")
    with pytest.raises(SangamError, match="cannot keep answers in other"):
        evaluate("--url", server.url, "--tasks", "lines", "--output", "other")


def test_an_answer_from_other_weights_is_not_kept(tmp_path):
    versions = iter(["1", "2", "1"])

    async def post(route, body):
        return body | {"weight_version": next(versions)}

    source = AnswerSource(post, "1", "the same", concurrency=1)
    with closing(AnswerStore(tmp_path / "answers")) as store:
        with pytest.raises(SangamError, match="from version '1' to '2'"):
            asyncio.run(store.answer(source, "/", [{"n": 0}, {"n": 1}]))
        answers = asyncio.run(store.answer(source, "/", [{"n": 0}, {"n": 1}]))
    assert [one.response for one in answers] == [{"n": n, "weight_version": "1"} for n in (0, 1)]


def test_a_setting_overrides_the_flags():
    flags = {"model": "demo", "steps": 8, "confidence": "entropy", "samples": 4}
    [setting] = read_settings(["threshold=0.5,quantization=int8,cfg-scale=2"], flags, remote=False)
    assert setting.model == {"model": "demo", "quantization": "int8"}
    assert setting.completion == {"threshold": 0.5, "cfg_scale": 2, "seed": 0}
    assert setting.likelihood == {"seed": 0, "samples": 4, "cfg_scale": 2}
    [own, default] = read_settings(["steps=4", ""], {"sampler": "mine"}, remote=True)
    assert (own.completion, default.completion) == ({"steps": 4, "seed": 0}, {"sampler": "mine", "seed": 0})


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["dual"], "KEY=VALUE"),
        (["cach=dual"], "cach"),
        (["quantization=fp8"], "--url"),
        (["n=2"], "`n`"),
        (["", ""], "same name"),
    ],
)
def test_a_bad_setting_is_named(texts, cause):
    with pytest.raises(ConfigError, match=cause):
        read_settings(texts, {}, remote=True)
