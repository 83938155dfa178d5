"""`sangam bench`."""

import contextlib
import json
from typing import Any

import click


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
@click.option("--workload", metavar="sharegpt|arxiv", help="A bundled workload. By default sharegpt.")
@click.option("--trace", metavar="FILE", help="A CSV of arrival_s, prompt_tokens and output_tokens.")
@click.option("--rate", type=float, help="Rescale arrivals to this many a second; inf sends all at once.")
@click.option("--requests", type=int, help="By default 64 of a workload, all of a trace, or 5 for single.")
@click.option("--gen-length", type=int, help="The canvas. By default the workload's, or each row's output.")
@click.option("--seed", type=int, help="Seeds the random prompts. By default 0.")
@click.option("--extra-body", metavar="JSON", callback=_json_object, help="More fields for every request.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
def bench(as_json: bool, **flags: Any) -> None:
    """Measure a running server's throughput and latency."""
    from sangam.bench import BenchSettings, run_bench
    from sangam.core.errors import SangamError

    report = run_bench(BenchSettings(**{name: value for name, value in flags.items() if value is not None}))
    click.echo(report.to_json() if as_json else report.to_text())
    if not report.completed:
        raise SangamError(f"no request completed: {report.failures[0].cause}")
