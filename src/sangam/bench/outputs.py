"""The files of a `Report` or a `Sweep`. Make `Outputs` before the run, so that a wrong path costs no time."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from sangam.bench.outcome import Failure, Outcome
from sangam.bench.page import to_html
from sangam.bench.report import FORMAT_VERSION, Report
from sangam.bench.sweep import Sweep
from sangam.core.errors import ConfigError
from sangam.core.settings import flag_of
from sangam.core.timing import PARTS
from sangam.text.terminal import printable

_COLUMNS = (
    *("version", "rate", "request", "arrival_s", "prompt_tokens", "output_tokens", "gen_length", "outcome"),
    *("latency_s", "completion_tokens", "forward_passes", *PARTS, "error", "ttft_s"),
)
# A spreadsheet that expects semicolons starts a new cell at each one, quoted or not.
_FORMULA_START = re.compile(r"""(^|;)(?=[\s"]*[=+\-@])""")


class Outputs:
    def __init__(self, trace: str | Path | None = None, **paths: str | Path | None) -> None:
        """`paths` are named as in `FILE_FORMS`. None of them may be the `trace` that the run reads."""
        self._paths = {name: Path(path) for name, path in paths.items() if path is not None}
        flag_of_file: dict[str, str] = {}
        for name, path in self._paths.items():
            flag = flag_of(name)
            if os.path.isdir(path):
                raise ConfigError(f"{flag} must name a file, and {str(path)!r} is a folder")
            if not os.path.isdir(path.parent):
                raise ConfigError(f"{flag}: there is no folder {str(path.parent)!r}")
            if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
                raise ConfigError(f"{flag}: no permission to write {str(path)!r}")
            if (other := flag_of_file.setdefault(os.path.realpath(path), flag)) != flag:
                raise ConfigError(f"{other} and {flag} name the same file")
        # A CSV of requests is itself a trace, so it is easy to name one file for both.
        if trace is not None and (clash := flag_of_file.get(os.path.realpath(trace))):
            raise ConfigError(f"{clash} would overwrite the trace {str(trace)!r}")

    def write(self, result: Report | Sweep) -> None:
        for name, path in self._paths.items():
            try:
                path.write_text(FILE_FORMS[name](result), encoding="utf-8", newline="")
            except OSError as error:
                raise ConfigError(f"{flag_of(name)}: cannot write {str(path)!r}: {error.strerror}") from None


def to_csv(result: Report | Sweep) -> str:
    """A row for each request of each run. One run's file is also a trace."""
    text = io.StringIO()
    runs = result.runs.items() if isinstance(result, Sweep) else [(result.offered_per_s, result)]
    estimated = any(report.setup.get("profile") == "estimate" for _, report in runs)
    marks = {"step_times": "estimate"} if estimated else {}
    writer = csv.DictWriter(text, [*_COLUMNS, *marks])
    writer.writeheader()
    for rate, report in runs:
        for number, outcome in enumerate(report.outcomes):
            cells = [("version", FORMAT_VERSION), ("rate", rate), ("request", number), *_cells(outcome)]
            writer.writerow(
                {name: f"{cell:.6f}" if isinstance(cell, float) else cell for name, cell in cells} | marks
            )
    return text.getvalue()


def _cells(outcome: Outcome) -> Iterator[tuple[str, object]]:
    request, result = outcome.request, outcome.result
    yield "arrival_s", request.arrival_s
    yield "prompt_tokens", request.prompt_tokens
    yield "output_tokens", request.max_tokens
    yield "gen_length", request.gen_length
    if isinstance(result, Failure):
        yield "outcome", "too_long" if result.too_long else "failed"
        yield "error", _FORMULA_START.sub(r"\1'", printable(result.cause))
        return
    yield "outcome", "completed"
    yield "latency_s", outcome.latency_s
    yield "ttft_s", outcome.ttft_s
    yield "completion_tokens", result.completion_tokens
    yield "forward_passes", result.forward_passes
    if result.timings:
        yield from ((part, getattr(result.timings, part)) for part in PARTS)


FILE_FORMS: dict[str, Callable[[Report | Sweep], str]] = {
    "output_json": lambda result: result.to_json() + "\n",
    "output_csv": to_csv,
    "output_html": to_html,
}
