"""Lossless speculation: one forward runs a block as it is, and guesses at what its next passes will leave.

If a pass leaves exactly the tokens of some guess, then the logits of the pass after it are already there.
"""

from typing import NamedTuple

from sangam.core.request.rules import Commit

MAX_GUESSES = 31
WIDEST_BLOCK = 128
SMALL_BLOCK = 8  # up to this width, the device goes on into the next block by itself
DUMMY_GUESSES = 3


class Branches(NamedTuple):
    """The rows of one request in a speculative forward, which makes one or more of its passes.

    The device takes the first block from `start` on that still has masks, so the host need not know how
    far the forward before has got. The rows are then whole blocks, in this order:

    - with `before`, the block before it, whose KV is written anew if this one has had no pass;
    - `copies` of it: the true one, and the guesses. Each sees itself and the cached KV outside the block;
    - with `beyond`, one more guess: the block with every mask filled, and then the next block. The filled
      one writes to the request's pages, so that if it proves right, its KV is final.
    """

    start: int  # a position, as is `end`
    end: int  # nothing is committed from here on
    width: int  # of a block
    keys: int  # as in Pass
    number: int  # of the first pass, unless it `follows`
    commits: list[Commit]  # of the passes from `number` on; the last serves for all further ones
    follows: bool = False  # other branches of the request are in flight, and the device counts their passes
    before: bool = False
    copies: int = 1
    beyond: bool = False
    assumed_passes: int = 0  # from --dummy-acceptance: make so many, whatever the guesses were

    @property
    def guesses(self) -> int:
        return self.copies - 1 + self.beyond

    @property
    def rows(self) -> int:
        return self.width * (self.before + self.copies + 2 * self.beyond)
