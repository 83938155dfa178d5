"""Runs `sangam eval` again and again in one offline process, since lm-eval takes seconds to import."""

import io
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from sangam.cli.eval import eval as command

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "SANGAM_API_KEY": "",
}


def _set_up(folder):
    os.chdir(folder)
    os.environ.update(OFFLINE, HF_HOME=str(folder / "cache"))


def _run(arguments):
    with redirect_stdout(io.StringIO()) as table, redirect_stderr(io.StringIO()) as log:
        command.main(["--include-path", "tasks", *map(str, arguments)], standalone_mode=False)
    return table.getvalue(), log.getvalue()


@contextmanager
def evaluator(folder):
    """Gives a function from the arguments to the table, the log, and the rows by task and setting."""

    def evaluate(*arguments):
        table, log = process.submit(_run, arguments).result()
        rows = json.loads((folder / "sangam-eval" / "results.json").read_text())["results"]
        return table, log, {(row["task"], row["setting"]): row for row in rows}

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (folder,)) as process:
        yield evaluate
