"""`sangam bench`."""

import contextlib
import json
from typing import Any

import click

from sangam.cli.load import finish, load_options, output_options, sweep_options, take


def _json_object(context: click.Context, option: click.Parameter, text: str | None) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        if text is None or isinstance(value := json.loads(text), dict):
            return text and value
    raise click.BadParameter('it must be a JSON object, such as {"temperature": 0.7}')


@click.command()
@click.option("--url", metavar="URL", help="Any OpenAI-compatible server. By default 127.0.0.1:8000.")
@click.option("--api-key", metavar="KEY", envvar="SANGAM_API_KEY", help="Its key; or set SANGAM_API_KEY.")
@click.option("--model", metavar="NAME", help="Its name there. By default the first that the server lists.")
@click.option("--endpoint", metavar="completions|chat", help="By default completions, if the server has it.")
@click.option(
    "--scenario",
    metavar="open|closed|saturate|single",
    help="Send each row at its arrival time (the default); --concurrency rows at a time; all at once; "
    "or a fixed request, one by one.",
)
@click.option("--concurrency", type=int, help="A closed loop: keep this many requests in flight.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Fail a slower request. By default never.")
@load_options
@sweep_options
@click.option("--extra-body", metavar="JSON", callback=_json_object, help="More fields for every request.")
@output_options
def bench(as_json: bool, **flags: Any) -> None:
    """Measure a running server's throughput and latency."""
    from sangam.bench.outputs import Outputs
    from sangam.bench.run import Bench
    from sangam.bench.settings import BenchSettings, SweepSettings
    from sangam.bench.sweep import explore

    settings, sweep, outputs = take(flags, BenchSettings), take(flags, SweepSettings), take(flags, Outputs)
    outputs.spare(settings.trace)
    if sweep.rates or sweep.find_max_rate:
        settings.require_arrivals("--rates" if sweep.rates else "--find-max-rate")
    finish(explore(Bench(settings).measure, settings, sweep), outputs, as_json)
