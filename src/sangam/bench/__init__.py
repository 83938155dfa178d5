"""Load for a running server, and the report on it: `run_bench(BenchSettings(url=...))`."""

from sangam.bench.report import Report
from sangam.bench.run import run_bench
from sangam.bench.settings import BenchSettings

__all__ = ["BenchSettings", "Report", "run_bench"]
