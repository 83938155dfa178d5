"""Turns settings into the requests to send. Nothing here needs a server."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sangam.bench.settings import BenchSettings
from sangam.bench.trace import WORKLOAD_CANVAS, Row, load_workload, read_trace, schedule
from sangam.core.errors import ConfigError

_WORKLOAD_REQUESTS = 64
_SINGLE_REQUESTS = 5
_SINGLE_ROW = Row(arrival_s=0.0, prompt_tokens=800, output_tokens=256)
_SINGLE_CANVAS = 1024
_WARM_UP_REQUESTS = 4
_WARM_UP_PROMPT = 256
_WARM_UP_CANVAS = 64


@dataclass(frozen=True, slots=True)
class Request:
    arrival_s: float
    prompt_tokens: int
    max_tokens: int
    gen_length: int
    clipped: bool = False  # its row's output was longer than the canvas

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.gen_length


def plan_requests(settings: BenchSettings) -> list[Request]:
    if settings.trace is not None:
        rows, canvas = _first(read_trace(settings.trace), settings.requests), None
    elif name := settings.workload_name:
        rows = _first(load_workload(name), settings.requests or _WORKLOAD_REQUESTS)
        canvas = WORKLOAD_CANVAS[name]
    else:
        rows, canvas = [_SINGLE_ROW] * (settings.requests or _SINGLE_REQUESTS), _SINGLE_CANVAS
    rate = math.inf if settings.scenario == "saturate" else settings.rate
    return [_request(row, settings.gen_length or canvas or row.output_tokens) for row in schedule(rows, rate)]


def plan_warm_up(requests: Sequence[Request]) -> list[Request]:
    """No longer than the shortest real request, so a server that takes any of those takes these."""
    shortest = min(requests, key=lambda request: request.length)
    canvas = min(shortest.gen_length, _WARM_UP_CANVAS)
    return [Request(0.0, min(shortest.prompt_tokens, _WARM_UP_PROMPT), canvas, canvas)] * _WARM_UP_REQUESTS


def _first(rows: list[Row], count: int | None) -> list[Row]:
    if count is not None and count > len(rows):
        raise ConfigError(f"--requests is {count}, but there are only {len(rows)} rows")
    return rows[:count]


def _request(row: Row, canvas: int) -> Request:
    max_tokens = min(row.output_tokens, canvas)
    return Request(row.arrival_s, row.prompt_tokens, max_tokens, canvas, max_tokens < row.output_tokens)
