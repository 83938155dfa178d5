"""The settings of a benchmark. Each field is a flag of `sangam bench`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sangam.bench.trace import WORKLOAD_CANVAS
from sangam.core.errors import ConfigError

SCENARIOS = ("saturate", "open", "single")


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    url: str = "http://127.0.0.1:8000"
    api_key: str | None = field(default=None, repr=False)
    scenario: str = "open"
    workload: str | None = None  # sharegpt, unless there is a trace
    trace: str | Path | None = None
    rate: float | None = None
    requests: int | None = None
    gen_length: int | None = None
    seed: int = 0
    extra_body: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.scenario not in SCENARIOS:
            raise ConfigError(f"--scenario must be one of {', '.join(SCENARIOS)}, not {self.scenario!r}")
        if self.workload is not None and self.workload not in WORKLOAD_CANVAS:
            raise ConfigError(
                f"--workload must be {' or '.join(WORKLOAD_CANVAS)}, not {self.workload!r}; "
                "for a file, use --trace"
            )
        if self.workload is not None and self.trace is not None:
            raise ConfigError("give --workload or --trace, not both")
        if self.trace is not None and self.scenario == "single":
            raise ConfigError("--scenario single sends a fixed request, so it takes no --trace")
        if self.rate is not None and self.scenario != "open":
            raise ConfigError(f"--rate applies to --scenario open, not {self.scenario}")
        if self.rate is not None and not self.rate > 0:
            raise ConfigError(f"--rate must be above 0, not {self.rate:g}")
        for flag, count in (("--requests", self.requests), ("--gen-length", self.gen_length)):
            if count is not None and not 1 <= count < 2**24:
                raise ConfigError(f"{flag} must be between 1 and {2**24 - 1}, not {count}")
        if self.seed < 0:
            raise ConfigError(f"--seed must be 0 or more, not {self.seed}")

    @property
    def workload_name(self) -> str | None:
        """The bundled workload that the rows come from, if any."""
        if self.trace is not None or self.scenario == "single":
            return None
        return self.workload or "sharegpt"
