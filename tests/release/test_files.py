"""Files that release 069f735 stored still open, and today's files have all their fields.

test_http.py has the formats that need a server.
"""

import json
import shutil

import pytest
from release import files
from release.files import RELEASE, json_lines, sangam, whole_json
from release.shapes import changes, shape_of


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASE, tmp_path / "release")


def test_a_profile_is_simulated_and_fitted_again(folder):
    limits = ["--max-model-len", 128, "--max-num-seqs", 4, "--token-budget", 128]
    load = ["--trace", "bench.csv", "--gen-length", 32, *limits, "--json"]
    report = json.loads(sangam(folder, "simulate", "--profile", "profile.json", *load))
    assert (report["model"], report["completed"]) == ("demo", 2)

    report = json.loads(sangam(folder, "simulate", "--profile", "profile.json", "--requests", 2, "--json"))
    assert report["completed"] == 2  # with far more slots than it was made with

    sangam(folder, "profile", "--refit")
    released, today = whole_json(RELEASE / "profile.json"), whole_json(folder / "profile.json")
    assert changes(shape_of(released), shape_of(today)) == {}
    assert today["models"]["demo"]["samples"] == released["models"]["demo"]["samples"]


def test_a_bench_csv_is_a_trace(folder):
    sangam(folder, "simulate", "--trace", "bench.csv", "--output-csv", "again.csv")
    released, today = (
        [
            (row["arrival_s"], row["prompt_tokens"], row["output_tokens"])
            for row in files.csv_rows(folder / name)
        ]
        for name in ("bench.csv", "again.csv")
    )
    assert today == released


@pytest.mark.parametrize(("name", "command"), [("plan.json", files.PLAN), ("sweep.json", files.SWEEP)])
def test_a_plan_and_a_sweep_have_every_field(tmp_path, name, command):
    today = json.loads(sangam(tmp_path, *command))
    assert changes(shape_of(whole_json(RELEASE / name)), shape_of(today)) == {}


def test_the_papers_runs_are_kept_but_not_taken_for_those_of_todays_profile(tmp_path):
    pytest.importorskip("matplotlib")
    released = whole_json(RELEASE / "runs.json")
    [(key, run)] = released["runs"].items()
    (tmp_path / "runs.json").write_text(json.dumps(released))

    today = files.paper_runs(tmp_path, 2)
    assert today["runs"].pop(key) == run
    [(new_key, new_run)] = today["runs"].items()
    assert new_key.rpartition(", ")[0] == key.rpartition(", ")[0], "the same point, under another digest"
    assert new_run != run
    assert changes(shape_of(released), shape_of(today)) == {}


def test_a_batch_resumes(folder):
    sangam(folder, *files.BATCH, status=3)
    released, today = (json_lines(each / "batch-results.jsonl") for each in (RELEASE, folder))
    assert not (folder / "batch-results.jsonl.stale").exists()
    assert [result["custom_id"] for result in today] == ["first", 2, "refused", "last"]
    assert today[:2] == released[:2]  # with their random ids, so they were not answered again
    assert today[2]["id"] == released[2]["id"]
    answered_today = (today[3] | {"custom_id": 2}, today[2])
    assert changes(shape_of(*released[1:]), shape_of(*answered_today)) == {}
