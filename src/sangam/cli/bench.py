"""`sangam bench`."""

import contextlib
import json
from dataclasses import replace
from typing import Any

import click

from sangam.cli.load import finish, load_options, output_options, sweep_options, take


def _json_object(context: click.Context, option: click.Parameter, text: str | None) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        if text is None or isinstance(value := json.loads(text), dict):
            return text and value
    raise click.BadParameter('it must be a JSON object, such as {"temperature": 0.7}')


@click.command()
@click.option("--url", metavar="URL", help="The server. By default http://127.0.0.1:8000.")
@click.option("--api-key", metavar="KEY", envvar="SANGAM_API_KEY", help="Its key; or set SANGAM_API_KEY.")
@click.option(
    "--scenario",
    metavar="saturate|open|single",
    help="Send all rows at once; each at its arrival time (the default); or a fixed request, one by one.",
)
@load_options
@sweep_options
@click.option("--extra-body", metavar="JSON", callback=_json_object, help="More fields for every request.")
@output_options
def bench(as_json: bool, **flags: Any) -> None:
    """Measure a running server's throughput and latency."""
    from sangam.bench.outputs import Outputs
    from sangam.bench.run import run_bench
    from sangam.bench.settings import BenchSettings, SweepSettings
    from sangam.bench.sweep import explore

    settings, sweep, outputs = take(flags, BenchSettings), take(flags, SweepSettings), take(flags, Outputs)
    finish(explore(lambda rate: run_bench(replace(settings, rate=rate)), settings, sweep), outputs, as_json)
