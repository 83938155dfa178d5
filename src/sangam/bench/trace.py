"""Traces: when each request arrives and how long it is. A file's content tells its format, not its name."""

from importlib import resources
from itertools import chain
from pathlib import Path

from sangam.bench.formats.conversations import is_conversation, read_conversations
from sangam.bench.formats.records import is_json, read_records, to_sheet
from sangam.bench.formats.rows import Row, Trace
from sangam.bench.formats.sheets import to_trace
from sangam.bench.formats.table import read_table
from sangam.bench.formats.text import decode
from sangam.core.errors import ConfigError

__all__ = ["WORKLOAD_CANVAS", "Row", "Trace", "load_workload", "read_trace"]

WORKLOAD_CANVAS = {"sharegpt": 1024, "arxiv": 512}


def load_workload(name: str) -> list[Row]:
    content = (resources.files("sangam") / "data" / "workloads" / f"{name}.csv").read_bytes()
    return to_trace(read_table(decode(content)), None, None).rows


def read_trace(
    path: str | Path,
    *,
    time_unit: str | None = None,
    date_order: str | None = None,
    tokenizer: str | None = None,
    needed: int | None = None,
) -> Trace:
    """The options are the flags of those names. Reading may stop once it has the first `needed` rows."""
    try:
        text = decode(Path(path).read_bytes())
        if not text or text.isspace():
            raise ConfigError("the file is empty")
        if not is_json(text):
            trace = to_trace(read_table(text), time_unit, date_order)
        elif (first := next(records := read_records(text), None)) is None:
            trace = Trace([])
        elif is_conversation(first[1]):
            trace = read_conversations(chain([first], records), tokenizer, needed)
        else:
            trace = to_trace(to_sheet(chain([first], records)), time_unit, date_order)
        if not trace.rows:
            raise ConfigError("it holds no requests" + (f". {trace.notes[-1]}" if trace.skipped else ""))
        return trace
    except OSError as error:
        raise ConfigError(f"cannot read the trace {str(path)!r}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"trace {str(path)!r}: {error}") from None
