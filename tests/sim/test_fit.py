import random

import numpy as np
import pytest

from sangam.core.errors import ConfigError
from sangam.sim.cost import Heat, StepCost, Work, along
from sangam.sim.fit import _solve, fit_step_cost
from sangam.sim.profiles import Sample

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
