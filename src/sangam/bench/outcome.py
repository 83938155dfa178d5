"""What became of one request: `Outcome(request, end_s, Usage(...) or Failure(...))`."""

from dataclasses import dataclass

from sangam.bench.load import Request
from sangam.core.timing import Timings


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    forward_passes: int | None = None  # other servers give neither this nor the timings
    timings: Timings | None = None
    assumed: bool = False  # the reply had no counts, and these are the request's
    streamed_s: float | None = None  # from its first token to its end; None if it came whole


@dataclass(frozen=True, slots=True)
class Failure:
    cause: str
    too_long: bool = False  # for the model, so the load is not to blame
    status: int | None = None  # of HTTP


def too_long_for(limit: int) -> Failure:
    return Failure(
        f"too long: prompt plus canvas is over the limit of {limit} tokens; "
        "raise the server's --max-model-len or lower --gen-length",
        too_long=True,
    )


@dataclass(frozen=True, slots=True)
class Outcome:
    """Times are seconds from the start of the run."""

    request: Request
    end_s: float
    result: Usage | Failure
    late_s: float = 0.0  # how long after its arrival it was sent

    @property
    def latency_s(self) -> float:
        """From when the request was due, however late it was really sent."""
        return self.end_s - self.request.arrival_s

    @property
    def ttft_s(self) -> float | None:
        """The time to first token, counted like the latency. Only a completed stream has one."""
        if isinstance(self.result, Failure) or self.result.streamed_s is None:
            return None
        return self.latency_s - self.result.streamed_s
