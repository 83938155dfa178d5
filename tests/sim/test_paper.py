import json
import math
from collections import defaultdict

import numpy as np
import pytest
from click.testing import CliRunner

from sangam.bench.load import Load
from sangam.bench.settings import LoadSettings
from sangam.cli.paper import paper
from sangam.core.settings import Settings
from sangam.core.timing import PARTS
from sangam.sim.paper.claims import count, judge, table
from sangam.sim.paper.runs import DREAM_ARXIV, LLADA_CHAT, Experiment, Point, Summary, run_points
from sangam.sim.pool import Pool
from sangam.sim.setup import Setup
from sangam.sim.simulation import simulate


def constant(seconds):
    return Summary(seconds, {part: [seconds] * 101 for part in ("latency_s", *PARTS)}, {})


def verdict(words, runs):
    [claim] = [claim for claim in judge(defaultdict(lambda: constant(5.0), runs)) if words in claim.says]
    return claim.holds


@pytest.mark.parametrize(
    ("colocated", "hybrid", "split", "holds"),
    [(7.1, 9.0, 11.8, True), (9.0, 7.1, 11.8, False), (7.1, 11.7, 11.8, False)],
)
def test_an_order_holds_only_with_clear_leads(colocated, hybrid, split, holds):
    means = {"8C": colocated, "5P3C": hybrid, "5P3D": split}
    runs = {Point(LLADA_CHAT, layout, 7.5): constant(mean) for layout, mean in means.items()}
    assert verdict("8C < 5P3C < 5P3D", runs) is holds


@pytest.mark.parametrize(("mean", "word"), [(4.2, "yes"), (4.8, "**in direction only**"), (5.2, "**no**")])
def test_a_faint_lead_is_not_called_a_match(mean, word):
    runs = defaultdict(lambda: constant(5.0), {Point(DREAM_ARXIV, "5P3C", 7): constant(mean)})
    assert [claim.verdict for claim in judge(runs) if "5P3C is ahead of 8C" in claim.says] == [word]


def test_where_all_runs_are_alike_only_claims_of_a_tie_hold():
    holding = [claim.says for claim in judge(defaultdict(lambda: constant(5.0))) if claim.holds]
    assert len(holding) == 2
    assert "never above" in holding[0]
    assert "no τ has a lower" in holding[1]


@pytest.mark.parametrize(("batched_mean", "holds"), [(1 / (0.55 - 0.36), True), (1 / (0.55 - 0.45), False)])
def test_the_gain_of_batching_is_read_between_the_rates(batched_mean, holds):
    runs = {
        Point(LLADA_CHAT, "1C", rate, slots=1): constant(1 / (0.55 - rate)) for rate in (0.1, 0.3, 0.4, 0.5)
    }
    runs[Point(LLADA_CHAT, "1C", 1.0)] = constant(batched_mean)
    assert verdict("ShareGPT: batching", runs) is holds


@pytest.mark.parametrize(
    ("profile", "model", "workload", "token_budget", "measured"),
    [
        ("h100", "llada-8b", "arxiv", 16384, 1.782),
        ("h100", "dream-7b", "sharegpt", 16384, 1.957),
        ("paper", "llada-8b", "sharegpt", 1024, 1.09),
        ("paper", "dream-7b", "arxiv", 4096, 1.48),
    ],
)
def test_bundled_profiles_are_near_the_real_servers(profile, model, workload, token_budget, measured):
    setup = Setup.choose(Settings(token_budget=token_budget, max_model_len=4480), profile, model, "2")
    report = simulate(setup, Load(LoadSettings(workload=workload)), math.inf)
    assert report.requests_per_s == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("model", "workload", "rate", "requests", "measured"),
    [
        ("llada-8b", "sharegpt", 0.5, 24, 1.793),
        ("llada-8b", "sharegpt", 1.55, 96, 4.879),
        ("dream-7b", "arxiv", 0.6, 24, 1.174),
        ("dream-7b", "arxiv", 1.9, 96, 4.726),
    ],
)
def test_the_h100_profile_gives_the_real_mean_latency(model, workload, rate, requests, measured):
    setup = Setup.choose(Settings(max_model_len=4480), "h100", model, "2")
    report = simulate(setup, Load(LoadSettings(workload=workload, requests=requests)), rate)
    assert report.latency_s.mean == pytest.approx(measured, rel=0.1)


def test_the_table_gives_each_load_its_own_verdict():
    steady = defaultdict(lambda: constant(5.0))
    swung = steady | {Point(LLADA_CHAT, "3P5C", 7.5): constant(5.5)}
    claims = judge(steady), judge(swung)
    assert table(*claims).endswith("| +9% | +0% | **no** | +10% | yes |")
    assert [count(each) for each in claims] == [2, 3]


def test_the_load_has_the_authors_capped_gaps_and_follows_the_seed():
    one, other = (Experiment("paper", 4000, seed).load("sharegpt").requests(1) for seed in (0, 1))
    gaps = np.diff([request.arrival_s for request in one])
    assert gaps.max() == pytest.approx(3 * 1.052, rel=0.05)
    assert np.mean(gaps > 0.999 * gaps.max()) == pytest.approx(math.exp(-3), rel=0.2)
    assert one[1].arrival_s != other[1].arrival_s
    assert [request.prompt_tokens for request in one] != [request.prompt_tokens for request in other]


def test_only_the_papers_profile_takes_its_tokens_a_pass_from_the_workload():
    point = Point(DREAM_ARXIV, "8C", 7)
    tokens = [Experiment(name, 1, 0).setup(point).profile.tokens_per_pass for name in ("paper", "h100")]
    assert tokens == ["2.1", "1-3"]


def test_a_hybrid_leads_on_long_prompts_with_cheap_decodes(tmp_path):
    points = [Point(DREAM_ARXIV, layout, 7) for layout in ("5P3C", "8C")]
    runs = run_points(Experiment("paper", 250, 1), points, tmp_path / "runs.json", Pool(1), print)
    hybrid, colocated = runs.values()
    assert hybrid.mean / colocated.mean == pytest.approx(0.83, abs=0.05)


def test_a_low_budget_cuts_the_tail_only_if_overload_comes_and_goes():
    def p99(token_budget, **swing):
        setup = Setup.choose(Settings(layout="2C", token_budget=token_budget), "paper")
        return simulate(setup, Load(LoadSettings(requests=192, **swing)), 1.8).latency_s.p99

    swing = {"swing": 0.67, "swing_period": 192}
    assert p99(1024) > p99(16384)
    assert p99(1024, **swing) < 0.95 * p99(16384, **swing)


def test_a_bad_swing_is_refused_before_any_run(tmp_path):
    result = CliRunner().invoke(paper, ["-o", tmp_path / "new", "--swing", "33"])
    assert "--swing must be" in str(result.exception)
    assert not (tmp_path / "new").exists()


def test_stored_runs_are_used_only_for_the_same_experiment(tmp_path):
    path, point = tmp_path / "runs.json", Point(LLADA_CHAT, "2C", 1.0)

    def mean(profile="paper", requests=3, seed=0, swing=None):
        experiment = Experiment(profile, requests, seed, swing)
        return run_points(experiment, [point], path, Pool(1), print)[point].mean

    path.write_text("cut sho")
    true_mean = mean()
    stored = json.loads(path.read_text())
    next(iter(stored["runs"].values()))["mean"] = -1
    path.write_text(json.dumps(stored))
    assert mean() == -1
    assert len({true_mean, mean("h100"), mean(requests=4), mean(seed=1), -1}) == 5
    assert mean(swing=0.5) > 0


def test_one_command_writes_every_figure_and_the_table(tmp_path):
    result = CliRunner().invoke(paper, ["-o", tmp_path / "new", "--requests", "2", "--jobs", "1"])
    assert result.exit_code == 0, result.output
    for number in (5, 8, 9, 10, 11, 12):
        for name in (f"figure-{number}.png", f"figure-{number}-swinging.png"):
            assert (tmp_path / "new" / name).read_bytes().startswith(b"\x89PNG")
        assert f"\n| {number} | " in result.output
    assert (tmp_path / "new" / "claims.md").read_text(encoding="utf-8") in result.output
