"""The settings of a benchmark. Each field is a flag of `sangam bench`.

`LoadSettings` and `SweepSettings` say nothing of a server, so the simulator takes them too.
"""

# ruff: noqa: RUF009 (`_flag` returns a field, not a shared default)

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from sangam.bench.formats.columns import SECONDS_IN
from sangam.bench.formats.times import DATE_ORDERS
from sangam.bench.trace import WORKLOAD_CANVAS
from sangam.core.errors import ConfigError
from sangam.core.settings import flag_of

METRICS = ("mean", "p50", "p99")
_SWING_PERIOD = 1000


class _Rule(NamedTuple):
    """The values that a flag takes: a test, and the words that follow "must be" in its error."""

    allows: Callable[[Any], bool]
    words: str
    metavar: str | None = None

    def check(self, flag: str, value: object) -> None:
        if value is not None and not self.allows(value):
            shown = f"{value:g}" if isinstance(value, float) else repr(value)
            raise ConfigError(f"{flag} must be {self.words}, not {shown}")


def _one_of(*choices: str) -> _Rule:
    return _Rule(lambda value: value in choices, f"one of {', '.join(choices)}", "|".join(choices))


_RATE = _Rule(lambda rate: rate >= 1e-6, "above 0 (0.000001 at the least)")
_COUNT = _Rule(lambda count: 1 <= count < 2**24, f"between 1 and {2**24 - 1}")
_SECONDS = _Rule(lambda seconds: 0 < seconds < math.inf, "above 0 seconds and finite", "SECONDS")
_SEED = _Rule(lambda seed: seed >= 0, "0 or more")
_SHAPE = _Rule(lambda shape: 0.001 <= shape <= 1e6, "between 0.001 and 1,000,000")
_SWING = _Rule(lambda share: 0 <= share <= 1, "a share of the rate, between 0 and 1", "SHARE")
_PERIOD = _Rule(lambda count: 2 <= count < 2**24, f"between 2 and {2**24 - 1} requests", "REQUESTS")


def _flag(help: str, rule: _Rule | None = None, metavar: str | None = None, **options: Any) -> Any:
    """A field and its flag. `options` are those of `field`; without any, the default is None."""
    metadata = {"help": help, "rule": rule, "metavar": rule.metavar if rule else metavar}
    return field(metadata=metadata, **options or {"default": None})


@dataclass(frozen=True, kw_only=True)
class LoadSettings:
    """Which requests arrive when, and how soon they should be answered."""

    workload: str | None = _flag("A bundled workload. By default sharegpt.", metavar="sharegpt|arxiv")
    trace: str | Path | None = _flag("Your own requests: CSV, JSONL or ShareGPT's JSON.", metavar="FILE")
    rate: float | None = _flag("Rescale arrivals to this many a second; inf is all at once.", _RATE)
    requests: int | None = _flag("By default 64 of a workload, or all of a trace.", _COUNT)
    gen_length: int | None = _flag("The canvas. By default the workload's, or a row's output.", _COUNT)
    seed: int = _flag("Seeds all that is random. By default 0.", _SEED, default=0)
    arrivals: str | None = _flag(
        "By default the rows' own times, or poisson if they have none.", _one_of("replay", "poisson", "gamma")
    )
    burstiness: float | None = _flag("Gamma arrivals of this shape: under 1 is bursty.", _SHAPE)  # as in vLLM
    swing: float | None = _flag("The rate rises and falls by this share of itself, such as 0.33.", _SWING)
    swing_period: int | None = _flag("The requests of one rise and fall. By default 1000.", _PERIOD)
    latency_target: float | None = _flag("Adds goodput and a verdict.", _SECONDS)
    ttft_target: float | None = _flag("The same for the time to first token.", _SECONDS)
    target_metric: str = _flag("What must meet them. By default p99.", _one_of(*METRICS), default="p99")
    time_unit: str | None = _flag("Of a trace's times, if it does not say.", _one_of(*SECONDS_IN))
    date_order: str | None = _flag("Of a trace's dates, if they do not show it.", _one_of(*DATE_ORDERS))
    tokenizer: str | None = _flag("Counts a conversation's tokens; else an estimate.", metavar="MODEL")

    def __post_init__(self) -> None:
        if self.workload is not None and self.workload not in WORKLOAD_CANVAS:
            raise ConfigError(
                f"--workload must be {' or '.join(WORKLOAD_CANVAS)}, not {self.workload!r}; "
                "for a file, use --trace"
            )
        if self.workload is not None and self.trace is not None:
            raise ConfigError("give --workload or --trace, not both")
        for item in fields(self):
            if rule := item.metadata.get("rule"):
                rule.check(flag_of(item.name), getattr(self, item.name))
        if self.burstiness is None and self.arrivals == "gamma":
            raise ConfigError("--arrivals gamma needs --burstiness: 1 is Poisson, and less is burstier")
        if self.burstiness is not None and self.arrivals not in (None, "gamma"):
            raise ConfigError(f"--burstiness applies to --arrivals gamma, not {self.arrivals}")
        if self.swing_period is not None and self.swing is None:
            raise ConfigError("--swing-period needs --swing, such as 0.33")

    @property
    def requests_a_swing(self) -> int | None:
        """The requests of one rise and fall of the rate, or None if it is steady."""
        return (self.swing_period or _SWING_PERIOD) if self.swing else None

    @property
    def has_target(self) -> bool:
        return bool(self.latency_target or self.ttft_target)

    @property
    def workload_name(self) -> str | None:
        """The bundled workload that the rows come from, if any."""
        return None if self.trace is not None else self.workload or "sharegpt"


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """With neither field there is a single run."""

    rates: Sequence[float] = _flag("Run at each of these rates.", metavar="R1,R2,...", default=())
    find_max_rate: bool = _flag(
        "Search, from --rate, for the highest rate that meets the targets.", default=False
    )

    def __post_init__(self) -> None:
        if self.rates and self.find_max_rate:
            raise ConfigError("give --rates or --find-max-rate, not both")
        for rate in self.rates:
            _RATE.check("--rates", rate)
            if rate == math.inf:
                raise ConfigError("--rates must be finite; to send everything at once, use --rate inf")


@dataclass(frozen=True, kw_only=True)
class BenchSettings(LoadSettings):
    url: str = _flag(
        "Any OpenAI-compatible server. By default 127.0.0.1:8000.",
        metavar="URL",
        default="http://127.0.0.1:8000",
    )
    api_key: str | None = _flag("Its key; or set SANGAM_API_KEY.", metavar="KEY", default=None, repr=False)
    model: str | None = _flag("Its name there. By default the first that the server lists.", metavar="NAME")
    endpoint: str | None = _flag(
        "By default completions, if the server has it.", _one_of("completions", "chat")
    )
    scenario: str = _flag(
        "Send each row at its arrival time (the default); --concurrency rows at a time; all at once; "
        "or a fixed request, one by one.",
        _one_of("open", "closed", "saturate", "single"),
        default="",
    )
    concurrency: int | None = _flag("A closed loop: keep this many requests in flight.", _COUNT)
    timeout: float | None = _flag("Fail a slower request. By default never.", _SECONDS)
    extra_body: Mapping[str, object] = _flag(
        "More fields for every request.", metavar="JSON", default_factory=dict
    )
    no_stream: bool = _flag("Ask for whole replies, which have no time to first token.", default=False)

    def __post_init__(self) -> None:
        if not self.scenario:
            object.__setattr__(self, "scenario", "open" if self.concurrency is None else "closed")
        if self.scenario == "single" and self.concurrency is None:
            object.__setattr__(self, "concurrency", 1)
        super().__post_init__()
        if self.scenario == "closed" and self.concurrency is None:
            raise ConfigError("--scenario closed needs --concurrency")
        if self.scenario in ("open", "saturate") and self.concurrency is not None:
            raise ConfigError(f"--concurrency applies to --scenario closed or single, not {self.scenario}")
        if self.ttft_target and not self.streams:
            raise ConfigError("--ttft-target needs streams, which --no-stream or --extra-body turns off")
        if self.trace is not None and self.scenario == "single":
            raise ConfigError("--scenario single sends a fixed request, so it takes no --trace")
        for name in ("rate", "arrivals", "burstiness", "swing"):
            if getattr(self, name) is not None:
                self.require_arrivals(f"--{name}")

    @property
    def streams(self) -> bool:
        return bool(self.extra_body.get("stream", not self.no_stream))

    def require_arrivals(self, flag: str) -> None:
        if self.scenario != "open":
            reason = ", where replies set the pace (--concurrency)" if self.scenario == "closed" else ""
            raise ConfigError(f"{flag} applies to --scenario open, not {self.scenario}{reason}")

    @property
    def workload_name(self) -> str | None:
        return None if self.scenario == "single" else super().workload_name
