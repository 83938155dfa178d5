"""Load for a running server, and the report on it: `run_bench(BenchSettings(url=...))`.

Only `run`, `client`, `dialects` and `streams` know of HTTP. The rest serves anything that can turn
requests into outcomes, as `sangam.cli.simulate` does.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sangam.bench.outputs import to_csv
    from sangam.bench.page import to_html
    from sangam.bench.report import Report
    from sangam.bench.run import Bench, run_bench
    from sangam.bench.settings import BenchSettings
    from sangam.bench.sweep import Sweep, find_max_rate, sweep_rates

__all__ = [
    "Bench",
    "BenchSettings",
    "Report",
    "Sweep",
    "find_max_rate",
    "run_bench",
    "sweep_rates",
    "to_csv",
    "to_html",
]

# Imported on first use, so that the simulator and `--help` do not pay for the HTTP client.
_MODULE_OF = {
    "Bench": "run",
    "BenchSettings": "settings",
    "Report": "report",
    "Sweep": "sweep",
    "find_max_rate": "sweep",
    "run_bench": "run",
    "sweep_rates": "sweep",
    "to_csv": "outputs",
    "to_html": "page",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
