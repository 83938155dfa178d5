"""Fits the step-time model to timed steps. The model is linear in its constants, and none is negative."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from sangam.core.errors import ConfigError
from sangam.sim.cost import Curve, Heat, StepCost, padded
from sangam.sim.profiles import Sample

Array = npt.NDArray[np.float64]

MIN_SAMPLES = 20
_ROW_KNOTS = (128, 256, 512, 1024, 2048, 4096)
_CANDIDATE_KNOTS = (128,)
_SAMPLES_IN_A_SEGMENT = 6
_UNLIKE_WIDTHS = 1.5  # unless decodes' rows differ this much, a cost for keys is just one for pairs
_STALL = 2.0  # a step that took this many times its prediction met a compilation or a busy host


def fit_step_cost(samples: Sequence[Sample], graph_rows: tuple[int, ...]) -> StepCost:
    if len(samples) < MIN_SAMPLES:
        raise ConfigError(f"a fit needs {MIN_SAMPLES} timed steps, and there are {len(samples)}")
    prefills, prefill_rows, prefill_pairs, decodes, decode_rows, decode_pairs, candidates = np.array(
        [sample.work for sample in samples], dtype=float
    ).T
    rows = np.array([padded(int(count), graph_rows) for count in prefill_rows + decode_rows], dtype=float)
    waited = np.array([not sample.scheduled_ahead for sample in samples], dtype=float)
    if waited.all():
        waited[:] = 0  # the gap cannot be told from the step
    row_knots, candidate_knots = _knots(rows, _ROW_KNOTS), _knots(candidates, _CANDIDATE_KNOTS)
    single = {
        "prefill_pair_s": prefill_pairs,
        "decode_pair_s": decode_pairs,
        "hot_row_s": prefill_rows * np.array(_heats(samples)),
        "gap_s": waited,
        "gap_pass_s": waited * (prefills + decodes),
    }
    widths = decode_rows[decodes > 0] / decodes[decodes > 0]
    if len(widths) and widths.max() >= _UNLIKE_WIDTHS * widths.min():
        single["decode_key_s"] = np.array([sample.work.decode_keys for sample in samples])
    ramps = [*_ramps(rows, row_knots), *_ramps(candidates, candidate_knots)]
    features = np.column_stack([*single.values(), np.ones(len(samples)), *ramps])
    solved = _solve_without_stalls(features, np.array([sample.seconds for sample in samples]))
    floor, slopes = solved[len(single)], solved[len(single) + 1 :]
    return StepCost(
        graph_rows=graph_rows,
        rows_s=_curve(max(floor, 1e-9), row_knots, slopes[: len(row_knots) - 1]),
        candidates_s=_curve(0.0, candidate_knots, slopes[len(row_knots) - 1 :]),
        **{name: _rounded(value) for name, value in zip(single, solved, strict=False)},
    )


def relative_errors(cost: StepCost, samples: Sequence[Sample]) -> list[float]:
    return [
        (cost.seconds(sample.work, heat) + (0 if sample.scheduled_ahead else cost.gap(sample.work)))
        / sample.seconds
        - 1
        for sample, heat in zip(samples, _heats(samples), strict=True)
    ]


def _heats(samples: Sequence[Sample]) -> list[float]:
    heat, levels = Heat(), []
    for sample in samples:
        levels.append(heat.at(sample.end_s - sample.seconds))
        if sample.work.prefills:
            heat.add(sample.end_s - sample.seconds, sample.end_s)
    return levels


def _knots(counts: Array, wanted: Sequence[int]) -> list[int]:
    """The ends of the segments. One with too few samples joins the next."""
    knots = [int(counts.min())]
    for knot in wanted:
        inside, beyond = np.sum((counts > knots[-1]) & (counts <= knot)), np.sum(counts > 1.25 * knot)
        if min(inside, beyond) >= _SAMPLES_IN_A_SEGMENT:
            knots.append(knot)
    return [*knots, max(int(counts.max()), knots[-1] + 1)]


def _ramps(counts: Array, knots: Sequence[int]) -> list[Array]:
    return [np.clip(counts - low, 0, high - low) for low, high in pairwise(knots)]


def _curve(floor: float, knots: Sequence[int], slopes: Array) -> Curve:
    seconds = floor + np.cumsum([0, *(slopes * np.diff(knots))])
    return tuple(zip(knots, map(_rounded, seconds), strict=True))


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _solve_without_stalls(features: Array, seconds: Array) -> Array:
    # Relative errors first, since a stall cannot pull far on those.
    predicted = features @ _solve(features / seconds[:, None], np.ones(len(seconds)))
    kept = seconds < _STALL * predicted
    # Then weights under which the errors add up to about nothing, so that throughput comes out right.
    weights = kept / np.sqrt(np.maximum(predicted, seconds.min()))
    return _solve(features * weights[:, None], seconds * weights)


def _solve(features: Array, target: Array) -> Array:
    """Least squares with no negative unknown, by Lawson and Hanson's active set."""
    scale = np.maximum(np.linalg.norm(features, axis=0), 1e-300)
    features = features / scale
    solution, free = np.zeros(len(scale)), np.zeros(len(scale), dtype=bool)
    for _ in range(10 * len(scale)):
        gain = np.where(free, 0, features.T @ (target - features @ solution))
        if gain.max() <= 1e-9 * np.linalg.norm(target):
            break
        free[gain.argmax()] = True
        while True:
            trial = np.zeros(len(scale))
            trial[free] = np.linalg.lstsq(features[:, free], target, rcond=None)[0]
            if (trial >= 0).all():
                solution = trial
                break
            falling = np.flatnonzero(trial < 0)
            reach = solution[falling] / (solution[falling] - trial[falling])
            solution = np.maximum(solution + reach.min() * (trial - solution), 0)
            free[falling[reach.argmin()]] = False
    result: Array = solution / scale
    return result
