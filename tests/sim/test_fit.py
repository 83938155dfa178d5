import random

import numpy as np
import pytest
from msgspec import UNSET, structs

from sangam.core.errors import ConfigError
from sangam.sim.cost import Heat, StepCost, Work, along
from sangam.sim.fit import _solve, fit_step_cost
from sangam.sim.profiles import Profile, Sample, load_profile, read_profile, write_profile

TRUTH = StepCost(
    graph_rows=(32, 64, 128, 256, 512, 1024, 2048),
    rows_s=((32, 0.006), (128, 0.006), (256, 0.007), (512, 0.011), (8192, 0.16)),
    candidates_s=((128, 0.0), (1128, 0.002)),
    prefill_pair_s=1e-9,
    decode_pair_s=6e-9,
    hot_row_s=2e-6,
    gap_s=0.0005,
    gap_pass_s=2e-5,
)


def random_work(rng, prefill_chance):
    prefills = [rng.randint(300, 4000) for _ in range(3) if rng.random() < prefill_chance]
    keys = [rng.randint(300, 4000) for _ in range(int(2 ** rng.uniform(0, 6)))]
    prefill = len(prefills), sum(prefills), sum(rows**2 for rows in prefills)
    return Work(*prefill, len(keys), 32 * len(keys), 32 * sum(keys), rng.randint(8, 24) * len(keys))


def test_the_fit_predicts_other_steps_despite_noise_and_stalls():
    rng, heat, now, samples = random.Random(0), Heat(), 0.0, []
    for index in range(900):
        work, ahead = random_work(rng, 0.4 if 300 < index < 500 else 0.01), rng.random() < 0.7
        seconds = TRUTH.seconds(work, heat.at(now)) + (0 if ahead else TRUTH.gap(work))
        seconds = seconds * rng.gauss(1, 0.01) + (0.8 if index % 100 == 50 else 0)
        if work.prefills:
            heat.add(now, now + seconds)
        now += seconds
        samples.append(Sample(work, ahead, now, seconds))
    fitted = fit_step_cost(samples, TRUTH.graph_rows)
    for _ in range(200):
        work, level = random_work(rng, 0.3), rng.random()
        assert fitted.seconds(work, level) == pytest.approx(TRUTH.seconds(work, level), rel=0.03)
    assert fitted.gap_s == pytest.approx(TRUTH.gap_s, rel=0.2)
    with pytest.raises(ConfigError, match="a fit needs 20"):
        fit_step_cost(samples[:5], ())


def decodes_of(rng, truth, widths):
    samples = []
    for index in range(400):
        count, longest = int(2 ** rng.uniform(0, 6)), rng.randint(400, 4000)
        passes = [(rng.choice(widths), rng.randint(longest // 2, longest)) for _ in range(count)]
        rows, pairs = sum(width for width, _ in passes), sum(width * keys for width, keys in passes)
        work = Work(0, 0, 0, count, rows, pairs, 3 * count)
        samples.append(Sample(work, True, index, truth.seconds(work, 0) * rng.gauss(1, 0.01)))
    return samples


def test_a_decode_of_two_blocks_may_cost_what_one_of_a_block_does():
    truth = structs.replace(TRUTH, decode_pair_s=0, decode_key_s=5e-8)
    fitted = fit_step_cost(decodes_of(random.Random(0), truth, (4, 8)), truth.graph_rows)
    for width in (4, 8):
        work = Work(0, 0, 0, 16, 16 * width, 16 * width * 4000, 48)
        assert fitted.seconds(work, 0) == pytest.approx(0.006 + 16 * 4000 * 5e-8, rel=0.02)


@pytest.mark.parametrize("widths", [(32,), (32, 33)])
def test_decodes_of_one_width_are_charged_by_pairs_so_that_wider_ones_cost_more(widths):
    fitted = fit_step_cost(decodes_of(random.Random(0), TRUTH, widths), TRUTH.graph_rows)
    assert fitted.decode_key_s is UNSET
    assert fitted.decode_pair_s == pytest.approx(TRUTH.decode_pair_s, rel=0.05)


@pytest.mark.parametrize(("key_s", "version"), [(UNSET, 1), (0.0, 2), (5e-8, 2)])
def test_only_a_file_of_version_2_has_a_cost_for_keys(key_s, version, tmp_path):
    step = structs.replace(TRUTH, decode_key_s=key_s)
    model = structs.replace(load_profile("h100").models["llada-8b"], described=UNSET, step=step, samples=())
    write_profile(Profile(2, {"one": model}), path := tmp_path / "profile.json")
    assert read_profile(path) == Profile(version, {"one": model})
    assert ("decode_key_s" in path.read_text()) == (version == 2)


def test_the_solver_finds_the_best_solution_with_no_negative_part():
    rng = np.random.default_rng(0)
    for _ in range(50):
        features, target = rng.normal(size=(30, 8)) + 1, rng.normal(size=30) + 1
        solution = _solve(features, target)
        gain = features.T @ (target - features @ solution)
        assert (solution >= 0).all() and (gain < 1e-6).all() and abs(gain @ solution) < 1e-6


def test_a_curve_is_flat_before_its_points_and_straight_after_them():
    curve = ((10, 1.0), (20, 2.0), (40, 3.0))
    assert [along(curve, count) for count in (0, 10, 15, 20, 30, 40, 80)] == [1, 1, 1.5, 2, 2.5, 3, 5]
