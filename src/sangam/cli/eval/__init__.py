"""`sangam eval`."""

import sqlite3
import sys
from contextlib import redirect_stdout
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from sangam.cli.options import given, model_options
from sangam.core.errors import ConfigError, SangamError
from sangam.core.settings import Settings


@model_options(without={"return_token_ids", "diffusing"})
@click.command()
@click.option("--tasks", required=True, metavar="A,B", help="lm-eval's names of tasks or groups.")
@click.option(
    "--setting",
    "settings",
    multiple=True,
    metavar="KEY=VALUE,...",
    help="One run: request fields, flags with underscores, samples, and name for a label. May be repeated.",
)
@click.option("--include-path", type=click.Path(exists=True, file_okay=False), help="A folder of more tasks.")
@click.option("--num-fewshot", type=click.IntRange(0), help="Examples in a prompt. By default, the task's.")
@click.option("--limit", type=click.IntRange(1), help="Take only so many questions of each task.")
@click.option("--apply-chat-template", is_flag=True, help="Ask as a chat, as instruction-tuned models need.")
@click.option("--confirm-run-unsafe-code", is_flag=True, help="Allow tasks that run the model's code.")
@click.option("--samples", type=int, help="Maskings for each likelihood; 128 by default.")
@click.option(
    "--concurrency", type=click.IntRange(1), default=32, show_default=True, help="Requests at once."
)
@click.option("--url", metavar="URL", help="Measure this running server instead of loading a model.")
@click.option("--api-key", metavar="KEY", envvar="SANGAM_API_KEY", show_envvar=True, help="The server's key.")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="sangam-eval",
    show_default=True,
    help="The folder for the results and the plot. A run resumes from the answers in it.",
)
def eval(
    tasks: str,
    settings: tuple[str, ...],
    include_path: str | None,
    concurrency: int,
    url: str | None,
    api_key: str | None,
    output: Path,
    **options: Any,
) -> None:
    """Measure accuracy beside speed, on lm-eval's tasks.

    Each --setting is one run, and they are compared in a table and a plot.
    """
    from sangam.cli.eval.settings import read_settings

    names = "num_fewshot", "limit", "apply_chat_template", "confirm_run_unsafe_code"
    task_options = {name: options.pop(name) for name in names}
    if url is not None:  # only a flag that was typed is at odds with the server's
        source_of = click.get_current_context().get_parameter_source
        for item in fields(Settings):
            if source_of(item.name) is not ParameterSource.COMMANDLINE:
                options.pop(item.name, None)
    runs = read_settings(settings, given(options), remote=url is not None)
    if not (find_spec("lm_eval") and find_spec("matplotlib")):
        raise ConfigError("this command needs Sangam's eval extra: pip install lm-eval matplotlib")

    from sangam.cli.eval.report import table, write_files
    from sangam.cli.eval.running import ANSWERS, Evaluation

    try:
        output.mkdir(parents=True, exist_ok=True)
        with redirect_stdout(sys.stderr):  # lm-eval and its tasks print
            evaluation = Evaluation(tasks.split(","), include_path, task_options, concurrency, output)
            rows = evaluation.run(runs, url, api_key)
        click.echo(table(rows))
        write_files(rows, output)
    except sqlite3.Error as error:
        raise SangamError(
            f"cannot keep answers in {output / ANSWERS}: {error}; try another --output"
        ) from None
    except OSError as error:
        raise SangamError(str(error)) from None
