"""`GET /metrics`. Every label has a fixed set of values: workers are summed by role, never named."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from sangam.async_llm import AsyncLLM
from sangam.cluster.activity import RoleTotals
from sangam.cluster.members import WorkerState
from sangam.cluster.spool import Spool
from sangam.server.connections import REFUSAL_CODES, ConnectionLimits
from sangam.server.records import Record

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 7.5, 10, 15, 20)
_SECONDS_BUCKETS = (*_SECONDS, 30, 45, 60, 120, 300, 600)
_TOKENS_BUCKETS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_PARTS = {
    "prefill_queue": "waiting for its prefills",
    "prefill": "in its prefills",
    "transfer": "waiting for its KV to arrive",
    "decode_queue": "waiting to decode after a hand-off",
    "decode": "decoding",
}


class Metrics:
    """The Prometheus registry: it counts requests as they end, and reads the cluster's state when scraped."""

    def __init__(self, llm: AsyncLLM, spools: Sequence[Spool], limits: ConnectionLimits) -> None:
        disable_created_metrics()  # a series for each, which nothing reads
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_ClusterCollector(llm, spools, limits))

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"sangam_{name}", help, labels, registry=registry)

        def histogram(name: str, help: str, buckets: Sequence[float] = _SECONDS_BUCKETS) -> Histogram:
            return Histogram(f"sangam_{name}", help, buckets=buckets, registry=registry)

        self._responses = counter("http_requests", "Requests that have ended.", "route", "status")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that have ended.")
        self._prefix_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._completion_tokens = counter("completion_tokens", "Reply tokens of requests that have ended.")
        self._latency = histogram("request_latency_seconds", "From a request's arrival to its last byte.")
        self._first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival until its first token is final."
        )
        self._tokens_per_pass = histogram(
            "request_tokens_per_pass", "A request's reply tokens over its passes.", _TOKENS_BUCKETS
        )
        self._parts = {
            f"{part}_s": histogram(f"request_{part}_seconds", f"A request's time {doing}.")
            for part, doing in _PARTS.items()
        }

    async def serve(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), headers={"Content-Type": content_type})

    def expect(self, route: str, status: int) -> None:
        """Prometheus sees no increase in a series that begins above zero."""
        self._responses.labels(route, status)

    def count(self, route: str, status: int) -> None:
        self._responses.labels(route, status).inc()

    def observe(self, record: Record) -> None:
        self._prompt_tokens.inc(record.prompt_tokens or 0)
        if record.cached_tokens:
            self._prefix_hits.inc(record.cached_tokens)
        self._completion_tokens.inc(record.completion_tokens)
        if record.status != 200 or record.timings is None:
            return  # quick refusals would make the server look fast
        self._latency.observe(record.latency_s)
        if record.first_token_s is not None:
            self._first_token.observe(record.first_token_s)
        if record.forward_passes:
            self._tokens_per_pass.observe(record.completion_tokens / record.forward_passes)
        for part, seconds in record.timings.items():
            self._parts[part].observe(seconds)


class _ClusterCollector(Collector):
    def __init__(self, llm: AsyncLLM, spools: Sequence[Spool], limits: ConnectionLimits) -> None:
        self._llm = llm
        self._spools = spools
        self._limits = limits

    def collect(self) -> Iterator[Metric]:
        yield from self._load()
        yield from self._work()
        dropped = CounterMetricFamily(
            "sangam_dropped_records", "Records lost to a slow or full disk.", labels=["file"]
        )
        for file in ("request-log", "timeline"):
            dropped.add_metric([file], sum(one.dropped for one in self._spools if one.flag == f"--{file}"))
        yield dropped
        refused = CounterMetricFamily(
            "sangam_dropped_connections", "Connections closed at a limit.", labels=["code"]
        )
        for code in REFUSAL_CODES:
            refused.add_metric([code], self._limits.refused[code])
        yield refused

    def _load(self) -> Iterator[Metric]:
        status, activity = self._llm.status(), self._llm.activity
        by_role = {role: [one for one in status["workers"] if one["role"] == role] for role in activity.work}

        def gauge(name: str, help: str, value: Callable[[list[dict[str, Any]]], float]) -> Metric:
            family = GaugeMetricFamily(f"sangam_{name}", help, labels=["role"])
            for role, workers in by_role.items():
                family.add_metric([role], value(workers))
            return family

        def used(worker: dict[str, Any]) -> int:
            return int(worker["total_pages"] - worker["free_pages"])

        def of_last_steps(name: str, workers: list[dict[str, Any]]) -> list[int]:
            # A worker that has gone idle reports no further step.
            return [getattr(activity.last_steps.get(one["id"]), name, 0) for one in workers if used(one)]

        yield GaugeMetricFamily("sangam_requests_running", "Choices on workers.", status["active"])
        yield GaugeMetricFamily(
            "sangam_requests_waiting", "Choices waiting for a grammar, a worker or room.", status["pending"]
        )
        yield gauge("kv_pages", "KV pages in all.", lambda workers: sum(w["total_pages"] for w in workers))
        yield gauge("kv_pages_used", "KV pages in use.", lambda workers: sum(map(used, workers)))
        yield gauge(
            "kv_window_pages",
            "KV pages of the sliding layers in all.",
            lambda workers: sum(w["total_window_pages"] for w in workers),
        )
        yield gauge(
            "kv_window_pages_used",
            "KV pages of the sliding layers in use.",
            lambda workers: sum(w["total_window_pages"] - w["free_window_pages"] for w in workers),
        )
        yield gauge(
            "deficit_tokens",
            "The largest deficit of a Batcher.",
            lambda workers: max(of_last_steps("deficit", workers), default=0),
        )
        yield gauge(
            "waiting_prefills",
            "Prefills waiting in Batchers.",
            lambda workers: sum(of_last_steps("waiting", workers)),
        )
        yield gauge(
            "token_budget",
            "The largest token budget of a Batcher.",
            lambda workers: max((w["token_budget"] for w in workers if w["total_pages"]), default=0),
        )
        counts = GaugeMetricFamily("sangam_workers", "Workers.", labels=["role", "state"])
        for role, workers in by_role.items():
            for state in get_args(WorkerState):
                counts.add_metric([role, state], sum(one["state"] == state for one in workers))
        yield counts

    def _work(self) -> Iterator[Metric]:
        activity = self._llm.activity

        def counter(name: str, help: str, value: Callable[[RoleTotals], float]) -> Metric:
            family = CounterMetricFamily(f"sangam_{name}", help, labels=["role"])
            for role, work in activity.work.items():
                family.add_metric([role], value(work))
            return family

        yield counter("steps", "Steps run.", lambda work: work.steps)
        yield counter("busy_seconds", "Time in steps.", lambda work: work.seconds)
        yield counter("prefill_passes", "Prefills run.", lambda work: work.prefills)
        yield counter("decode_passes", "Decodes run, less those discarded.", lambda work: work.decodes)
        yield counter("prefill_rows", "Rows that prefills ran.", lambda work: work.prefill_rows)
        yield counter("decode_rows", "Rows that decodes ran.", lambda work: work.decode_rows)
        yield counter("committed_tokens", "Tokens committed, again in a replay.", lambda work: work.tokens)
        yield counter("guesses", "Guesses that speculation ran.", lambda work: work.guesses)
        yield counter("speculated_passes", "Passes that needed no forward.", lambda work: work.speculated)
        yield counter("worker_deaths", "Workers lost, not counting those drained.", lambda work: work.deaths)
        router = activity.router
        yield CounterMetricFamily(
            "sangam_overflows",
            "Prefills that overflowed to colocated workers.",
            router.overflows if router else 0,
        )
        yield CounterMetricFamily(
            "sangam_replays", "Turns begun again after a fault.", router.replays if router else 0
        )
        yield CounterMetricFamily(
            "sangam_preemptions",
            "Requests that gave way, to resume later, because a KV pool had run out.",
            router.preemptions if router else 0,
        )
        yield CounterMetricFamily(
            "sangam_role_changes", "Changes of a worker's role.", router.role_changes if router else 0
        )
