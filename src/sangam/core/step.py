"""What the Scheduler gives the runner for one step, and what it gets back.

Both are plain data that can be pickled, like vLLM's SchedulerOutput and ModelRunnerOutput. A request's
tokens and pages are sent once, with its first pass. From then on, its slot stands for them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sangam.core.request.decoding import Decoding, TokenScore
from sangam.core.request.passes import Pass

# In a result's `tokens`, fills a pass that committed nothing because a masked candidate had NaN or infinite
# logits. It travels with the tokens, so noticing it costs no copy from the device.
NOT_FINITE = -2


@dataclass(slots=True)
class NewSequence:
    """A request as it is before its first pass in a slot. It replaces whatever the slot held."""

    slot: int
    pages: list[int]
    decoding: Decoding
    prompt: list[int]
    canvas: list[int]
    settled: int = 0  # as in RequestState

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.canvas)


class KVTransfer(NamedTuple):
    """One worker's end of a hand-off: the pages that it sends, or that it fills from the worker `sender`."""

    request: int
    attempt: int
    pages: list[int]
    sender: int | None = None


class Step(NamedTuple):
    """The passes that run in one forward."""

    passes: dict[int, Pass]  # by slot, in the order in which their rows are packed
    new_sequences: Sequence[NewSequence]
    requests: Sequence[int] = ()  # the request of each pass, for accounting
    hand_offs: Sequence[KVTransfer] = ()  # the prefills whose KV another worker will fetch


class Pick(NamedTuple):
    """A token for one position."""

    token: int
    confidence: float  # NaN if the logits were not finite
    score: TokenScore | None = None  # if `logprobs` is set


class Prediction(NamedTuple):
    """The answer to a pass's `Query`, with an entry for each candidate."""

    drawn: list[Pick]
    best: list[Pick]  # the likeliest; the same as `drawn` for models whose method never tells them apart
    entropies: list[float]  # in nats, after the temperature; only for "denoise"

    def without_first(self, count: int) -> "Prediction":
        return Prediction(self.drawn[count:], self.best[count:], self.entropies[count:]) if count else self


class StepResult(NamedTuple):
    """What a step committed."""

    tokens: list[int]  # one for each candidate of each pass, in order; negative where none was committed
    scores: Mapping[int, list[TokenScore]] = {}  # of the committed tokens, by slot, if `logprobs` is set
    failures: Mapping[int, str] = {}  # by slot: why the request cannot go on
    predictions: Mapping[int, Prediction] = {}  # by slot, for the passes with a `query`
