"""A worker's record of one request."""

from dataclasses import dataclass, field

from sangam.core.request.methods.base import Method
from sangam.core.request.passes import Pass
from sangam.core.request.state import RequestState
from sangam.core.scheduling.capacity import Footprint
from sangam.core.scheduling.page_table import PageTable
from sangam.core.scheduling.prefixes import Prefix

FIRST_PACE = 1.0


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
