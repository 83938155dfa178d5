"""Short runs on a few workers pick the finalists. The answer's figures are from long runs on them all."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from fractions import Fraction
from itertools import product, starmap

from sangam.bench.report import targets_of
from sangam.core.errors import ConfigError
from sangam.core.request.policies import is_resident
from sangam.core.request.state import RequestState
from sangam.core.settings import TokenBudget
from sangam.sim.plan.recipes import AUTO, OVERFLOW_THRESHOLDS, TOKEN_BUDGETS, Recipe
from sangam.sim.plan.sample import SLICE, TraceSample
from sangam.sim.plan.trials import Result, Trial, at_highest_rate, run
from sangam.sim.pool import Pool
from sangam.sim.setup import Setup

MOST_GPUS = 256

_FIRST = Recipe("colocated", token_budget=2048)
_FINALISTS = 5
_IDLE = 1e-3  # of the saturated rate
_LIKE_MANY = 4  # what suits this many workers is taken to suit a few more as well


class Search:
    """Each method returns results best first."""

    def __init__(
        self, setup: Setup, sample: TraceSample, pool: Pool, log: Callable[[str], None], moves_kv: bool
    ) -> None:
        """Without `moves_kv`, it tries only colocated layouts."""
        self._moves_kv = moves_kv
        self._setup, self._sample, self._pool, self._log = setup, sample, pool, log
        self._metric = sample.settings.target_metric
        self._screened: dict[int, list[Recipe]] = {}
        self._confirmed: dict[tuple[Recipe, int, float], Result] = {}

    def at_rate(self, workers: int, rate: float) -> list[Result]:
        recipes = self._finalists(workers, rate, _FINALISTS + 2)  # each takes only one run here
        return sorted(self._confirm(recipes, workers, rate), key=self._rank)

    def highest_rate(self, workers: int) -> list[Result]:
        rate = workers * self._rate_a_worker(workers)
        recipes, load = self._finalists(workers, rate), self._sample.long(workers)
        self._log(f"Finding the highest rate of {len(recipes)} finalists, with {len(load):,} requests a run")
        trials = [Trial(self._setup, load, recipe, workers, rate) for recipe in recipes]
        results = list(self._pool.map(at_highest_rate, trials))
        if not any(result.meets for result in results):
            raise self._out_of_reach(min(results, key=self._rank))
        return sorted(results, key=lambda result: (not result.meets, -result.rate, self._rank(result)))

    def fewest_workers(self, rate: float) -> list[Result]:
        estimate = rate / self._rate_a_worker(math.ceil(min(rate / self._saturated_rate(), SLICE)))
        too_many = ConfigError(
            f"{rate:g} requests/s need more than the {MOST_GPUS} GPUs that a plan can have"
        )
        most = MOST_GPUS // self._setup.settings.tensor_parallel_size
        if estimate > 1.5 * most:
            raise too_many
        workers = min(math.ceil(estimate), most)
        too_few, enough, step = 0, most + 1, math.ceil(workers / 32)
        while enough - too_few > 1:
            if self._suffice(workers, rate):
                enough, workers = workers, workers - step
            else:
                too_few, workers = workers, workers + step
            step *= 2
            if not too_few < workers < enough:
                workers = (too_few + enough) // 2
        if enough > most:
            raise too_many
        return sorted(self._confirm(self._finalists(enough, rate), enough, rate), key=self._rank)

    def _suffice(self, workers: int, rate: float) -> bool:
        recipes, jobs = self._finalists(workers, rate), self._pool.jobs
        batches = (recipes[start : start + jobs] for start in range(0, len(recipes), jobs))
        return any(result.meets for batch in batches for result in self._confirm(batch, workers, rate))

    def _confirm(self, recipes: list[Recipe], workers: int, rate: float) -> list[Result]:
        load = self._sample.long(workers)
        new = [recipe for recipe in recipes if (recipe, workers, rate) not in self._confirmed]
        for result in self._pool.map(run, [Trial(self._setup, load, each, workers, rate) for each in new]):
            self._confirmed[result.recipe, workers, rate] = result
            name = " ".join(str(value) for value in result.recipe.settings(workers).values() if value)
            self._log(f"{name}, {len(load):,} requests: {result.latency_s}")
        return [self._confirmed[recipe, workers, rate] for recipe in recipes]

    def _saturated_rate(self) -> float:
        """Of one worker."""
        return run(Trial(self._setup, self._sample.short(1), _FIRST, 1, math.inf)).requests_per_s

    def _rate_a_worker(self, workers: int) -> float:
        """Roughly the highest that meets the target."""
        saturated, few = self._saturated_rate(), min(workers, SLICE)
        idle = run(Trial(self._setup, self._sample.long(few), Recipe("colocated"), few, _IDLE * saturated))
        if not idle.meets:
            raise self._out_of_reach(idle)
        trial = Trial(self._setup, self._sample.short(few), _FIRST, few, 0.85 * few * saturated)
        found = at_highest_rate(trial, step=1.15, tolerance=1.07)
        return min(found.rate / few, saturated) if found.meets else saturated / 2

    def _out_of_reach(self, idle: Result) -> ConfigError:
        targets = zip(targets_of(self._sample.settings), (idle.latency_s, idle.ttft_s), strict=True)
        for flag, (target, figures) in zip(("--latency-target", "--ttft-target"), targets, strict=True):
            if target and not target.is_met_by(figures):
                return ConfigError(
                    f"no plan meets {flag} {target.seconds:g}: even on an idle server the "
                    f"{target.metric} {target.what} is {getattr(figures, target.metric):.3g} s"
                )
        return ConfigError("no plan keeps up with these rows at any rate; try --arrivals poisson")

    def _finalists(self, workers: int, rate: float, count: int = _FINALISTS) -> list[Recipe]:
        """The best of each family, and the best of the rest."""
        few = min(workers, SLICE)
        if (kind := min(few, _LIKE_MANY)) not in self._screened:
            self._screened[kind] = self._screen(few, rate * few / workers)
        recipes = list(dict.fromkeys(recipe.on(workers) for recipe in self._screened[kind]))
        leaders = _first_of_each(recipes, lambda recipe: recipe.family)
        # Hybrids that differ only in τ are often nearly the same run, and would crowd out other splits.
        unlike = _first_of_each(recipes, lambda one: replace(one, token_budget=0) if one.moves_kv else one)
        rest = [recipe for recipe in unlike if recipe not in leaders]
        finalists = sorted([*leaders, *rest[: count - len(leaders)]], key=recipes.index)
        split = next((recipe for recipe in recipes if recipe.prefill_share), None)
        if split and workers >= 2 * SLICE:  # finer splits than the short runs could try
            shares = (split.prefill_share + Fraction(side, 2 * SLICE) for side in (-1, 1))
            finalists[1:1] = [replace(split, prefill_share=share).on(workers) for share in shares]
        return list(dict.fromkeys(finalists))

    def _screen(self, workers: int, rate: float) -> list[Recipe]:
        """Every split, and then τ and θ together on the two best.

        Neither can be chosen before the other: τ matters only once θ sends prefills to colocated workers.
        """
        load = self._sample.short(workers)
        self._log(
            f"Screening settings on {workers} workers at {rate:.3g}/s, with {len(load):,} requests a run"
        )
        scores: dict[Recipe, float] = {}

        def best_of(recipes: Iterable[Recipe]) -> list[Recipe]:
            whole = list(dict.fromkeys(recipe.on(workers) for recipe in recipes))
            trials = [Trial(self._setup, load, each, workers, rate) for each in whole if each not in scores]
            scores.update((result.recipe, result.score) for result in self._pool.map(run, trials))
            return sorted(whole, key=scores.__getitem__)

        budgets: list[TokenBudget] = [*reversed(TOKEN_BUDGETS), None, "auto" if workers == 1 else None]
        best_of(Recipe("colocated", token_budget=budget) for budget in budgets)
        if workers > 1 and self._moves_kv:
            # Requests that stay on their worker prefill once, and make `auto` the colocated layout.
            resident = is_resident(RequestState.begin([0], self._setup.usual_decoding()))
            counts = range(1, workers // 2 + 1 if resident else workers)
            splits = product((Fraction(count, workers) for count in counts), OVERFLOW_THRESHOLDS[1:3])
            hybrids = best_of(Recipe("hybrid", share, overflow_threshold=theta) for share, theta in splits)
            shares = list(dict.fromkeys(recipe.prefill_share for recipe in hybrids))[:2]
            best_of(Recipe("disaggregated", share) for share in shares)
            if not resident:
                grid = product(["hybrid"], shares, TOKEN_BUDGETS[::2], OVERFLOW_THRESHOLDS)
                best_of([AUTO, *starmap(Recipe, grid)])
        # Settings that never came into play give the very same run. The first tried stands for them all.
        distinct = _first_of_each(scores, lambda recipe: (recipe.family, scores[recipe]))
        return sorted(distinct, key=lambda recipe: (scores[recipe], recipe.moves_kv))

    def _rank(self, result: Result) -> tuple[bool, float, float, bool]:
        """By how far the targets are missed, and then by latency. A tie goes to a layout that moves no KV."""
        latency_s = getattr(result.latency_s, self._metric)
        return not result.keeps_up, max(result.strain, 1), latency_s, result.recipe.moves_kv


def _first_of_each(recipes: Iterable[Recipe], kind_of: Callable[[Recipe], Hashable]) -> list[Recipe]:
    firsts: dict[Hashable, Recipe] = {}
    for recipe in recipes:
        firsts.setdefault(kind_of(recipe), recipe)
    return list(firsts.values())
