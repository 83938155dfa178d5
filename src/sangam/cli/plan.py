"""`sangam plan`."""

from typing import Any

import click

from sangam.bench.settings import LoadSettings
from sangam.cli.load import options_of, take
from sangam.cli.options import settings_options
from sangam.cli.simulate import LIMITS, PROFILE_OPTIONS, jobs_option, take_setup

_GPUS = click.Option(["--gpus"], type=int, help="How many there are. Without it, the plan finds the fewest.")
_HELP = {
    "rate": "Requests a second. Without it and with --gpus, the plan finds the highest.",
    "requests": "Of each finalist's run. By default about 2,000, and more for many GPUs.",
    "latency_target": "What --target-metric must not exceed.",
    "ttft_target": "The same for the time to first token.",
    "target_metric": "The figure to rank by, and that must meet the targets. By default p99.",
}


@settings_options((*LIMITS, "prefill_token_budget", "routing", "ordering"))
@click.command(params=[*PROFILE_OPTIONS, _GPUS, *options_of(LoadSettings, **_HELP)])
@click.option("--colocated", is_flag=True, help="Try only layouts that move no KV between GPUs.")
@jobs_option
@click.option("--json", "as_json", is_flag=True, help="Print the plan as one JSON object.")
def plan(as_json: bool, colocated: bool, jobs: int | None, **flags: Any) -> None:
    """Find the layout and budgets for a load, with no GPU.

    Give two or more of --gpus, --rate and a target (--latency-target, --ttft-target).
    """
    from sangam.bench.progress import to_stderr
    from sangam.sim.plan.answer import make_plan
    from sangam.sim.pool import Pool

    load = take(flags, LoadSettings)
    setup = take_setup(flags)
    with Pool(jobs) as pool:
        answer = make_plan(setup, load, pool, to_stderr, colocated)
    click.echo(answer.to_json() if as_json else answer.to_text())
