"""The runner's tables of tokens and KV pages, with one row (a slot) for each request on the worker.

They are on the device, where the sampler commits tokens, so a step can be queued before the last has ended.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from sangam.core.request.state import MASKED
from sangam.core.scheduling.capacity import Capacity
from sangam.core.step import NewSequence, Step
from sangam.engine.packing import Array, staged, to_device
from sangam.kernels.attention.tables import PagedKV


class SlotTables:
    def __init__(self, pools: Sequence[Tensor], capacity: Capacity) -> None:
        """There is a pool for each of `ModelSpec.kv_groups`."""

        def table(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=pools[0].device)

        self.stride = capacity.max_length
        self.always_masked = capacity.slots * self.stride  # an index of `tokens` that belongs to no slot
        self.tokens = table(self.always_masked + 1).fill_(MASKED)
        page_table = table(capacity.slots, capacity.pages_for(capacity.max_length))
        self.kv_groups = [PagedKV(pool, page_table) for pool in pools]
        self.kv = self.kv_groups[0]  # of the layers that see every key
        self.positions = np.arange(self.stride, dtype=np.int32)  # a slice of this is cheaper than an arange
        # On the host, by slot:
        self.sequences: dict[int, NewSequence] = {}  # as they arrived: only `tokens` has the later commits
        self.kv_rows: dict[int, Array] = {}  # the pool row of each position
        self.window_rows = self.kv_rows  # the same in the pool of the sliding layers

    def add(self, sequences: Iterable[NewSequence]) -> None:
        """Queue the copy of each new request's tokens and page table into its slot."""
        size = self.kv.page_size
        for seq in sequences:
            self.write_tokens(seq.slot, 0, seq.prompt + seq.canvas)
            with staged(self.kv.page_table[seq.slot, : len(seq.pages)]) as pages:
                pages[:] = seq.pages
            self.sequences[seq.slot] = seq
            self.kv_rows[seq.slot] = np.add.outer(pages * size, np.arange(size, dtype=np.int32)).ravel()

    def write_queries(self, step: Step) -> None:
        """Queue one copy of all the tokens that the step's passes bring with them."""
        ends = [
            (slot * self.stride + pass_.keys, pass_.query.tokens)
            for slot, pass_ in step.passes.items()
            if pass_.query
        ]
        if ends:
            index = np.concatenate([np.arange(end - len(tokens), end) for end, tokens in ends])
            both = np.stack((index, np.concatenate([tokens for _, tokens in ends])))
            places, tokens = to_device(both, torch.int32, self.tokens.device)
            self.tokens[places] = tokens

    def write_tokens(self, slot: int, position: int, tokens: list[int]) -> None:
        start = slot * self.stride + position
        with staged(self.tokens[start : start + len(tokens)]) as host:
            host[:] = tokens
