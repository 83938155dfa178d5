import json
import math
import re
import shlex
import subprocess
from fractions import Fraction
from pathlib import Path

import pytest
from servers import PATIENCE_S, SANGAM, environment

from sangam.bench.load import Load
from sangam.bench.outcome import Outcome, Usage
from sangam.bench.report import summarize
from sangam.bench.settings import LoadSettings
from sangam.cli import sangam as program
from sangam.cli.options import given
from sangam.cli.serve import serve
from sangam.core.errors import ConfigError
from sangam.core.layout import parse_layout
from sangam.core.settings import Settings
from sangam.sim.plan import trials
from sangam.sim.plan.answer import make_plan
from sangam.sim.plan.recipes import Recipe
from sangam.sim.plan.sample import TraceSample
from sangam.sim.plan.trials import Trial, backlog_grows, run
from sangam.sim.pool import Pool
from sangam.sim.setup import Setup
from sangam.sim.simulation import simulate

# One block of four passes a request, which simulates quickly. One GPU serves about 11 a second.
LOAD = {"workload": "arxiv", "gen_length": 32, "requests": 96}
SDAR = Path(__file__).parents[1] / "data" / "configs" / "sdar-8b-chat"
CHOSEN = ("layout", "token_budget", "overflow_threshold")


def setup_of(**settings):
    return Setup.choose(Settings(**settings), tokens_per_pass="8")


def plan_of(gpus=None, colocated=False, **load):
    return make_plan(setup_of(gpus=gpus), LoadSettings(**LOAD | load), Pool(1), lambda line: None, colocated)


def test_the_ranking_is_what_simulate_gives_for_the_printed_commands():
    plan = json.loads(plan_of(gpus=3, rate=24, target_metric="mean").to_json())
    means = [entry["latency_s"]["mean"] for entry in plan["ranking"] if entry["keeps_up"]]
    assert len(means) > 3
    assert means == sorted(means)
    assert {re.sub(r"\d", "", entry["layout"]) for entry in plan["ranking"]} == {"C", "PC", "PD", "auto:"}
    for entry in plan["ranking"]:
        words = shlex.split(entry["command"])
        assert words[:3] == ["sangam", "serve", "GSAI-ML/LLaDA-8B-Instruct"]
        flags = serve.make_context("serve", words[2:], **program.context_settings).params
        setup = setup_of(**given({name: flags[name] for name in CHOSEN}))
        report = simulate(setup, Load(LoadSettings(**LOAD)), 24)
        assert report.latency_s.mean == pytest.approx(entry["latency_s"]["mean"])
        assert report.ttft_s.p99 == pytest.approx(entry["ttft_s"]["p99"])
        assert entry["untested_transfers"] == (entry["layout"] != "3C")


def scripted(monkeypatch, figures):
    """Puts `figures(settings)`, a latency and a time to first token, in place of every simulation."""

    def simulate(setup, load, rate):
        latency_s, ttft_s = figures(setup.settings)
        usage = Usage(1, 1, streamed_s=latency_s - ttft_s)
        return summarize(
            [Outcome(one, one.arrival_s + latency_s, usage) for one in load.requests(rate)], load, model=""
        )

    monkeypatch.setattr(trials, "simulate", simulate)


def test_a_threshold_that_pays_only_with_one_budget_and_split_is_found(monkeypatch):
    def figures(settings):
        chosen = tuple(getattr(settings, name) for name in CHOSEN)
        if chosen == ("4P4C", 2048, 2048):
            return 1, 1
        return {"5P3C": 2, "4P4C": 3}.get(settings.layout, 4) + (settings.token_budget or 0) / 1e6, 1

    scripted(monkeypatch, figures)
    assert plan_of(gpus=8, rate=1).ranking[0].recipe == Recipe("hybrid", Fraction(1, 2), 2048, 2048)


@pytest.mark.parametrize(
    ("question", "layout", "advice"),
    [
        ({}, "auto:4", "4C moves no KV, and is good enough too"),
        ({"latency_target": 2.5}, "auto:4", "4C moves no KV, but is not good enough"),
        ({"ttft_target": 0.5}, "4C", None),
        ({"ttft_target": 0.5, "latency_target": 9}, "4C", None),
        ({"colocated": True}, "4C", None),
    ],
)
def test_auto_can_win_and_the_plan_then_warns_of_transfers(monkeypatch, question, layout, advice):
    scripted(monkeypatch, lambda one: {"auto:4": (2, 1), "4C": (3, 0.4)}.get(one.layout, (4, 0.3)))
    plan = plan_of(gpus=4, rate=1, **question)
    fields, text = json.loads(plan.to_json()), plan.to_text()
    assert (fields["layout"], fields["untested_transfers"]) == (layout, bool(advice))
    assert ("untested transfers" in text) == bool(advice)
    assert advice is None or (advice in text and text.endswith("--layout auto:4"))
    assert ("auto:4" in text) != ("colocated" in question)


def test_a_target_on_the_first_token_sets_the_rate_and_the_gpus():
    best = plan_of(gpus=1, ttft_target=0.4, latency_target=100).ranking[0]
    assert best.ttft_s.p99 <= 0.4 < best.latency_s.p99
    assert plan_of(rate=1.5 * best.rate, ttft_target=0.4).ranking[0].workers == 2


def test_the_highest_rate_meets_the_target_and_a_tenth_more_does_not():
    plan = plan_of(gpus=2, latency_target=1.0)
    best = plan.ranking[0]
    assert best.latency_s.p99 <= 1.0
    assert best.rate == max(result.rate for result in plan.ranking)
    load = Load(LoadSettings(**LOAD, latency_target=1.0))
    assert not run(Trial(plan.setup, load, best.recipe, 2, 1.1 * best.rate)).meets


def test_one_gpu_fewer_than_the_fewest_misses_the_target():
    best = plan_of(rate=25, latency_target=0.8).ranking[0]
    assert best.meets
    assert best.workers > 1
    fewer = plan_of(gpus=best.workers - 1, rate=25, latency_target=0.8)
    assert not any(result.meets for result in fewer.ranking)
    assert "No setting tried is good enough" in fewer.to_text()


def test_a_lax_target_does_not_excuse_a_growing_backlog():
    load = Load(LoadSettings(**LOAD | {"requests": 400}, latency_target=1000))
    capacity = simulate(setup_of(), load, math.inf).requests_per_s
    assert not backlog_grows(simulate(setup_of(), load, 0.85 * capacity))
    overloaded = simulate(setup_of(), load, 1.2 * capacity)
    assert overloaded.target_met
    assert backlog_grows(overloaded)


@pytest.mark.parametrize(("model", "grows"), [("llada-8b", False), (str(SDAR), True)])
def test_a_block_causal_model_keeps_its_many_requests_a_worker(model, grows):
    sample = TraceSample(LoadSettings(), Setup.choose(Settings(), model=model))
    assert (len(sample.long(64)) > 7.9 * len(sample.long(8))) == grows


def test_rows_are_left_out_by_the_models_own_blocks(tmp_path):
    (trace := tmp_path / "trace.csv").write_text("prompt_tokens,output_tokens\n97,3\n97,4\n")
    setup = Setup.choose(Settings(max_model_len=102), model=str(SDAR))
    assert TraceSample(LoadSettings(trace=trace), setup).notes[-1].startswith("1 of 2 rows are over 102")


def test_a_few_requests_do_not_pass_for_any_rate():
    plan = plan_of(gpus=1, latency_target=100, requests=3)
    assert plan.ranking[0].rate <= 2 * plan.ranking[0].requests_per_s
    assert "too few to show a steady state" in plan.to_text()


@pytest.mark.parametrize("gpus", [1, 2, 3, 8, 64])
@pytest.mark.parametrize("share", [Fraction(1, 16), Fraction(5, 8), Fraction(15, 16)])
def test_a_recipe_fills_any_number_of_gpus_and_leaves_both_sides_a_worker(gpus, share):
    roles = parse_layout(Recipe("disaggregated", share).settings(gpus)["layout"])
    assert len(roles) == gpus
    assert set(roles) == ({"colocated"} if gpus == 1 else {"prefill", "decode"})


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ({"gpus": 2}, "two or more of"),
        ({"rate": 2}, "two or more of"),
        ({"latency_target": 5}, "no rate of their own"),
        ({"gpus": 2, "rate": math.inf}, "must be finite"),
        ({"gpus": 999, "rate": 1}, "at most 256"),
        ({"rate": 1e6, "latency_target": 5}, "more than the 256 GPUs"),
        ({"rate": 1, "latency_target": 0.01}, "even on an idle server"),
        ({"gpus": 1, "latency_target": 9, "ttft_target": 0.01}, "--ttft-target 0.01: even on an idle server"),
        ({"gpus": 1, "rate": 1, "gen_length": 9000}, "raise --max-model-len"),
    ],
)
def test_questions_without_an_answer(question, cause):
    with pytest.raises(ConfigError, match=cause):
        plan_of(**question)


def test_the_command_plans_for_a_traces_own_rate_whatever_the_jobs(tmp_path):
    rows = [f"{row / 2},{9000 if row == 7 else 5000},20" for row in range(21)]
    trace = tmp_path / "trace.csv"
    trace.write_text("\n".join(["arrival_s,prompt_tokens,output_tokens", *rows]))
    flags = ["--trace", trace, "--latency-target", "2", "--requests", "20", "--tokens-per-pass", "8"]
    command = [*SANGAM, "plan", *flags, "--jobs", "2", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=PATIENCE_S)
    plan = json.loads(result.stdout)
    assert (plan["gpus"], plan["layout"], plan["rate"], plan["target_met"]) == (1, "1C", 1.9, True)
    assert plan["command"].endswith("--max-model-len 5032")
    assert plan["notes"][0].startswith("1 of 21 rows are over 8,192 tokens")
    load = LoadSettings(trace=str(trace), latency_target=2.0, requests=20)
    assert plan == json.loads(make_plan(setup_of(), load, Pool(1), lambda line: None).to_json())
