"""Fits the estimator's `Efficiencies` to an H100's times for LLaDA-8B, Dream-7B and LLaDA-MoE. Needs no GPU.

It prints them beside those in `sangam/sim/roofline.py`, and fails if they differ by over 3%.
"""

from dataclasses import replace

import numpy as np
from msgspec import structs

from benchmarks import validation
from benchmarks.estimates import predict, setup_of
from benchmarks.recorded import read_runs
from benchmarks.shapes import CONFIGS
from sangam.core.settings import Settings
from sangam.sim.cost import Work
from sangam.sim.hardware import CARDS
from sangam.sim.profiles import load_profile
from sangam.sim.roofline import Efficiencies, MatrixFormat, Roofline
from sangam.sim.setup import Setup

TOLERANCE = 0.03
MIXTURE = "llada-moe-7b-a1b"
EXPERTS_US = {32: 265, 128: 287, 512: 324, 2048: 472, 8192: 1441}  # its one layer, by `benchmarks.experts`
FP8_SATURATED = {"llada-8b": ("sharegpt", 2.59), "dream-7b": ("arxiv", 3.30)}  # requests a second
CARD = CARDS["h100"]


def fitted(start, names, errors_of, rounds=8, nudge=0.03):
    """`start` with better values for these fields: Gauss-Newton on their logarithms."""

    def with_values(logs):
        return start._replace(**dict(zip(names, np.exp(logs).tolist(), strict=True)))

    logs = np.log([getattr(start, name) for name in names])
    for _ in range(rounds):
        now = errors_of(with_values(logs))
        slopes = [(errors_of(with_values(logs + step)) - now) / nudge for step in nudge * np.eye(len(names))]
        logs -= np.clip(np.linalg.lstsq(np.column_stack(slopes), now, rcond=None)[0], -0.5, 0.5)
    errors = np.abs(errors_of(with_values(logs)))
    print(f"{', '.join(names)}: {len(errors):,} figures, with a median error of {np.median(errors):.1%}")
    return with_values(logs)


def step_errors(profiles, efficiencies):
    """The logarithm of estimated over measured time, for each step that did not stall."""
    errors = []
    for profile in profiles:
        spec = profile.described.checkpoint(Settings()).spec
        cost = Roofline(spec, CARD, MatrixFormat(), efficiencies)
        for work, ahead, _, seconds in profile.samples:
            if seconds < 2 * profile.step.seconds(work, 1):
                errors.append(np.log((cost.seconds(work, 0) + (not ahead) * cost.gap(work)) / seconds))
    return np.array(errors)


def expert_errors(efficiencies):
    spec = Setup.choose(Settings(), model=str(CONFIGS / MIXTURE)).checkpoint.spec
    cost = Roofline(spec, CARD, MatrixFormat(), efficiencies)
    seconds = [cost.experts(Work(1, rows, 0, 0, 0, 0, 0)) / spec.expert_layers for rows in EXPERTS_US]
    return np.log(np.array(seconds) * 1e6 / list(EXPERTS_US.values()))


def with_efficiencies(setup, efficiencies):
    spec, card = setup.checkpoint.spec, CARDS[setup.profile.hardware]
    step = Roofline(spec, card, MatrixFormat.of(spec, setup.settings.quantization, card), efficiencies)
    return replace(setup, profile=structs.replace(setup.profile, step=step))


def fp8_errors(efficiencies):
    errors = []
    for model, (workload, rate) in FP8_SATURATED.items():
        setup = Setup.choose(Settings(quantization="fp8"), model=model, tokens_per_pass="2")
        run = validation.Run(model, "saturate", workload, {})
        errors.append(
            validation.predict_with(with_efficiencies(setup, efficiencies), run)["requests/s"] / rate
        )
    return np.log(errors)


def mask_errors(efficiencies, runs):
    predicted = [predict(with_efficiencies(setup_of(run), efficiencies), run) for run in runs]
    return np.log(
        [one["tokens/s"] / run.measured["tokens/s"] for one, run in zip(predicted, runs, strict=True)]
    )


def main():
    dense = load_profile("h100").models.values()
    found = Efficiencies(
        host_s=np.mean([one.step.gap_s for one in dense]),
        host_pass_s=np.mean([one.step.gap_pass_s for one in dense]),
    )
    names = "products", "prefill_attention", "decode_attention", "layer_s"
    found = fitted(found, names, lambda trial: step_errors(dense, trial))
    found = fitted(found, ["expert_products", "experts_s"], expert_errors)
    runs = [run for run in read_runs() if run.model == MIXTURE]
    own = fitted(found, ["unlike_masks"], lambda trial: mask_errors(trial, runs), rounds=4).unlike_masks
    print(f"  LLaDA-MoE's own is {own:.2g}. It differs by model, so the source's is an assumption")
    found = fitted(found, ["fp8_products"], fp8_errors, rounds=2)
    for name, value, own in zip(found._fields, found, Efficiencies(), strict=True):
        print(f"  {name:18} {value:.3g}, and {own:.3g} in the source")
    raise SystemExit(not np.allclose(found, Efficiencies(), rtol=TOLERANCE, atol=0))


if __name__ == "__main__":
    main()
