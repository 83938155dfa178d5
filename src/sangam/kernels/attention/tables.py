"""The KV pool, and a step's attention metadata. All index tensors are int32."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class PagedKV:
    pool: Tensor  # [layers, 2, pages, kv_heads, page_size, head_size]; values are always finite
    page_table: Tensor  # vLLM's block table: [slots, most pages]; a running sequence has one slot

    @property
    def page_size(self) -> int:
        return self.pool.shape[4]


class AttentionShape(NamedTuple):
    """One kind of attention layer. Each kind in a model has its own pool and its own table of tiles."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float | None = None  # of the scores, if it is not 1 / sqrt(head_size)
    window: int = 0  # the sliding window, or 0. It needs `AttentionWork.limits`; see `Span.reach`


class Span(NamedTuple):
    """Consecutive query rows that attend to the first `keys` positions of one sequence.

    The same spans serve every kind of layer.
    """

    first_row: int
    rows: int
    slot: int
    keys: int
    block: int = 0  # block-causal size, or 0. If set, the rows are the last of those positions

    def reach(self, window: int) -> int:
        """How many keys a row sees, counting back from its limit.

        A sliding window shows it its own block, and the `window - 1` keys before that. Without a `block`,
        the rows are the last positions and make up one block. Pages before every row's reach are never read.
        """
        return window - 1 + (self.block or self.rows) if window else 1 << 30


@dataclass(frozen=True)
class AttentionWork:
    """Which keys each query row attends to. It is built once for a step and used by every layer."""

    spans: list[Span]  # on the host, for the reference
    tiles: Tensor  # the same on the device, as `Kernels.fill_attention_table` laid it out
    limits: Tensor | None = None  # for a block-causal model, how many of its span's keys each row sees
    # For speculation's branches, [rows, 3]. Beside those below its limit, a row sees its span's keys from the
    # first number on, and the keys from the second up to the third, which are in scratch pages.
    ranges: Tensor | None = None
