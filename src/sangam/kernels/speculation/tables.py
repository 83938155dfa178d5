"""The tables of a forward over branches. All are int32 but for the confidences."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sangam.core.request.branches import MAX_GUESSES, WIDEST_BLOCK

# A guess fills some masks with the tokens that the latest pass chose for them. It names the masks by their
# ranks in confidence. These sets most often came next at about one token a pass, the likeliest first.
_TREE = ((0,), (0, 1), (0, 1, 2), (1,), (0, 2), (0, 1, 2, 3), (2,), (0, 1, 3), (1, 2), (0, 3), (3,))
_CHAIN = [2**count - 1 for count in range(MAX_GUESSES + 1)]
_TREE_BITS = [0, *(sum(1 << rank for rank in ranks) for ranks in _TREE)]
# The set of each copy, with a bit for each rank: in a tree, and in a chain. Copy 0 is the true block.
RANK_SETS = (list(dict.fromkeys(_TREE_BITS + _CHAIN))[: MAX_GUESSES + 1], _CHAIN)


class BranchRecord(NamedTuple):
    """One request's `Branches`, as the device reads them. An unused record is all zeros."""

    slot: int
    first_row: int
    width: int
    start: int
    end: int
    part: int  # the width of a sub-block, or else of the block
    resume: int  # a copy sees the cached keys before its block, and those from this position on
    before: int
    copies: int
    beyond: int
    first_rule: int  # the row of the sampler's tables for the pass `number`; later passes follow it
    rules: int  # the last of these serves all further passes
    number: int
    follows: int
    chain: int  # which of RANK_SETS: the chain, for a rule that may commit several tokens by count
    assumed_passes: int


class Guessing(NamedTuple):
    """What the device keeps of each slot from one forward to the next."""

    numbers: Tensor  # [slots]: the number of its next pass
    # [slots, WIDEST_BLOCK], by position modulo that. Guesses are made of these, so stale ones only miss.
    choices: Tensor
    confidences: Tensor

    @classmethod
    def new(cls, slots: int, like: Tensor) -> "Guessing":
        choices = like.new_zeros(slots, WIDEST_BLOCK)
        return cls(like.new_zeros(slots), choices, choices.float())


@dataclass(frozen=True)
class BranchTables:
    records: Tensor  # [passes, 16]: BranchRecord
    rank_sets: Tensor  # RANK_SETS
    first_scratch: int  # the key, in every slot's page table, at which the scratch pages begin
    # `draft` fills these for each row:
    tokens: Tensor
    position: Tensor
    kv_row: Tensor
    limits: Tensor  # as in AttentionWork
    ranges: Tensor  # likewise
    rule: Tensor  # the sampler's `pass_index`
