"""Turns `LoadSettings` into requests. Nothing here needs a server.

`Load(settings)` reads the rows and draws the arrivals once. `load.requests(rate)` then only stretches time,
so every run of a sweep has the same requests in the same pattern.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from sangam.bench.settings import BenchSettings, LoadSettings
from sangam.bench.trace import WORKLOAD_CANVAS, Row, Trace, load_workload, read_trace
from sangam.core.errors import ConfigError

_WORKLOAD_REQUESTS = 64
_RATE_WITHOUT_TIMES = 1.0
_SINGLE_REQUESTS = 5
_SINGLE_ROW = Row(arrival_s=0.0, prompt_tokens=800, output_tokens=256, gen_length=1024)
_WARM_UP_REQUESTS = 4
_WARM_UP_PROMPT = 256
_WARM_UP_CANVAS = 64
_SWING_POINTS = 4097  # at which one swing is tabulated


@dataclass(frozen=True, slots=True)
class Request:
    arrival_s: float
    prompt_tokens: int
    max_tokens: int  # the output's length
    gen_length: int  # the canvas, which a server rounds up to whole blocks
    clipped: bool = False  # its row's output was longer than the canvas

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.gen_length


class Load:
    """`notes` are things that the user should know about the rows; reports carry them."""

    def __init__(self, settings: LoadSettings, trace: Trace | None = None) -> None:
        """`trace` gives the rows outright, in place of the settings' workload or file."""
        self.settings = settings
        self._canvas = settings.gen_length
        count = settings.requests
        if trace is None and settings.trace is not None:
            trace = read_trace(
                settings.trace,
                time_unit=settings.time_unit,
                date_order=settings.date_order,
                tokenizer=settings.tokenizer,
                needed=count,
            )
        elif trace is None:
            name = settings.workload or "sharegpt"
            trace, count = Trace(load_workload(name)), count or _WORKLOAD_REQUESTS
            self._canvas = settings.gen_length or WORKLOAD_CANVAS[name]
        self.skipped = trace.skipped
        self.notes = list(trace.notes)
        self._rows = list(islice(cycle(trace.rows), count or len(trace.rows)))
        if len(self._rows) > len(trace.rows):
            self.notes.append(f"The {len(trace.rows):,} rows are repeated to make {count:,} requests.")

        self.arrivals = settings.arrivals or (
            "gamma" if settings.burstiness else "replay" if trace.timed else "poisson"
        )
        if self.arrivals == "replay" and not trace.timed:
            raise ConfigError("--arrivals replay needs a trace with arrival times, and this one has none")
        self._times = _replayed(trace.rows, len(self._rows))
        random = np.random.default_rng(settings.seed)
        if not trace.timed:
            # Such rows are often the turns of one conversation after another, each longer than the last.
            self._rows = [self._rows[index] for index in random.permutation(len(self._rows))]
        if self.arrivals != "replay":
            span = self._times[-1] or (len(self._rows) - 1) / _RATE_WITHOUT_TIMES
            self._times = _drawn(random, settings.burstiness or 1.0, len(self._rows)) * span
        if settings.swing and (period := settings.requests_a_swing) and self._times[-1]:
            self._times = _swung(self._times, settings.swing, period)
            if len(self) < period:
                self.notes.append(
                    f"The run ends after {len(self):,} of a swing's {period:,} requests; "
                    "raise --requests, or lower --swing-period."
                )

    def __len__(self) -> int:
        return len(self._rows)

    def requests(self, rate: float | None = None) -> list[Request]:
        """In order of arrival, from time 0, with a mean gap of exactly 1 / rate.

        Without a rate, here or in the settings, they keep the rows' own. `math.inf` puts them all at 0.
        """
        rate = rate or self.settings.rate
        span = self._times[-1]
        if rate is None or len(self) == 1:
            scale = 1.0
        elif rate == math.inf:
            scale = 0.0
        elif span == 0:
            raise ConfigError(
                "--rate cannot rescale rows that all arrive at the same time; add --arrivals poisson"
            )
        else:
            scale = (len(self) - 1) / rate / span
        return list(map(self._request, self._rows, (self._times * scale).tolist()))

    def _request(self, row: Row, arrival_s: float) -> Request:
        canvas = self._canvas or row.gen_length or row.output_tokens
        max_tokens = min(row.output_tokens, canvas)
        return Request(arrival_s, row.prompt_tokens, max_tokens, canvas, max_tokens < row.output_tokens)


def scenario_load(settings: BenchSettings) -> Load:
    if settings.scenario == "single":
        return Load(settings, Trace([_SINGLE_ROW] * (settings.requests or _SINGLE_REQUESTS)))
    return Load(settings)


def scenario_requests(settings: BenchSettings) -> list[Request]:
    return scenario_load(settings).requests(None if settings.scenario == "open" else math.inf)


def warm_up_requests(requests: Sequence[Request]) -> list[Request]:
    """No longer than the shortest real request, so a server that takes any of those takes these."""
    shortest = min(requests, key=lambda request: request.length)
    canvas = min(shortest.gen_length, _WARM_UP_CANVAS)
    return [Request(0.0, min(shortest.prompt_tokens, _WARM_UP_PROMPT), canvas, canvas)] * _WARM_UP_REQUESTS


def _replayed(rows: list[Row], count: int) -> NDArray[np.float64]:
    """Each repeat of the rows starts one mean gap after the last one ended."""
    times = np.array([row.arrival_s - rows[0].arrival_s for row in rows[:count]], dtype=np.float64)
    period = times[-1] * len(times) / max(len(times) - 1, 1)
    repeat, place = np.divmod(np.arange(count), len(times))
    return np.asarray(times[place] + repeat * period, dtype=np.float64)


def _drawn(random: np.random.Generator, shape: float, count: int) -> NDArray[np.float64]:
    """Times from 0 to 1 with gamma gaps. A shape of 1 is a Poisson process."""
    # Dirichlet is gamma gaps over their sum, computed so that a tiny shape cannot make them all 0.
    gaps = random.dirichlet(np.full(count - 1, shape)) if count > 1 else np.empty(0)
    return np.concatenate([[0.0], np.cumsum(gaps)])


def _swung(times: NDArray[np.float64], swing: float, period: int) -> NDArray[np.float64]:
    """The same span, with the rate multiplied by 1 + swing * sin, which first rises."""
    # In units of a period: by each moment of a swing, this much of its load has arrived.
    moments = np.linspace(0, 1, _SWING_POINTS)
    arrived = moments + swing * (1 - np.cos(2 * np.pi * moments)) / (2 * np.pi)
    whole, part = np.divmod(times / times[-1] * (len(times) - 1) / period, 1)
    swung = whole + np.interp(part, arrived, moments)
    return np.asarray(swung / swung[-1] * times[-1], dtype=np.float64)
