"""What became of one request."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    forward_passes: int


@dataclass(frozen=True, slots=True)
class Failure:
    cause: str


@dataclass(frozen=True, slots=True)
class Outcome:
    """Times are seconds from the start of the run."""

    arrival_s: float  # when it was due, however late it was really sent
    end_s: float
    result: Usage | Failure
