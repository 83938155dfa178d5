"""A worker's record of one request."""

from dataclasses import dataclass, field

from sangam.core.request.methods.base import Method
from sangam.core.request.passes import Pass
from sangam.core.request.state import RequestState
from sangam.core.scheduling.capacity import Footprint
from sangam.core.scheduling.page_table import PageTable
from sangam.core.scheduling.prefixes import Prefix
from sangam.core.step import NewSequence

FIRST_PACE = 1.0
_PACE_DECAY = 0.9
# After so many misses in a row, `auto` guesses in only the first few of every so many forwards.
_PATIENCE, _PROBES, _PERIOD = 12, 3, 32


def next_pace(pace: float, committed: int) -> float:
    return max(committed, pace * _PACE_DECAY)


def outlasts_pass(masks: int, expected_commits: float) -> bool:
    """Whether a block with `masks` masks seems sure to need another pass after the one in flight."""
    return masks >= expected_commits + 1


@dataclass(slots=True, eq=False)
class WorkerSequence:
    """One attempt of a request. Only the Scheduler and its KVManager change it."""

    request: int
    attempt: int
    state: RequestState
    footprint: Footprint  # on arrival
    round: int
    table: PageTable
    hand_off: bool = False  # only its prefill runs here
    sender: int | None = None  # the worker from which its KV is fetched
    lacks_prompt_kv: bool = False  # it has `reuse_prompt`, and its prompt's KV stayed on another worker
    prefix: Prefix | None = None  # only for a block-causal request
    method: Method | None = None  # decides its passes, unless the sampler does; made for the first of them
    slot: int | None = None  # its row in the device's token and page tables, once allocated
    is_new: bool = True  # no step has carried its tokens and pages to the runner yet
    unsent: tuple[int, int] | None = None  # where the pages that the runner lacks begin, in each pool's list
    in_flight: int = 0  # passes begun and not ended, which may write to its pages
    awaited: list[Pass] = field(default_factory=list)  # those of them whose tokens are still wanted
    released: bool = False  # its slot and pages are freed once no pass is in flight
    pace: float = FIRST_PACE  # estimates the most tokens that its next pass will commit: a decaying maximum
    misses: int = 0  # since a guess was right: see `count_miss`

    @property
    def backs_off(self) -> bool:
        """Whether `auto` makes no guesses for its next forward, because too many have missed."""
        return self.misses >= _PATIENCE and self.misses % _PERIOD >= _PROBES

    def count_miss(self, guessed: bool) -> None:
        """Note a forward that saved no pass. One without guesses only brings the next try nearer."""
        if guessed or self.misses >= _PATIENCE:
            self.misses += 1

    def as_new(self, slot: int) -> NewSequence:
        """It has copies of the lists that change."""
        state, pages, window_pages = self.state, self.table.pages.copy(), self.table.window_pages.copy()
        canvas = state.canvas.copy()
        return NewSequence(slot, pages, state.decoding, state.prompt, canvas, state.settled, window_pages)
