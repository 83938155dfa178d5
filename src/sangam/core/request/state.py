"""A request's token ids and how far it has got. The Router's copy is the truth; KV is only a cache."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from operator import attrgetter

from sangam.core.request.decoding import Decoding, FinishReason

# Masked positions are negative, so a mask id in a prompt is never taken for a position to fill.
MASKED = -1


def pinned(token: int) -> int:
    """The canvas value of a mask that a replay must commit as `token`. `pinned(pinned(token))` is `token`."""
    return -2 - token


def first_canvas(decoding: Decoding) -> list[int]:
    return list(decoding.template) or [MASKED] * decoding.gen_length


@dataclass(slots=True)
class RequestState:
    """A request's progress. *Offsets* count from the start of the canvas, *positions* from the prompt's."""

    prompt: list[int]
    decoding: Decoding
    canvas: list[int]  # if block-causal or with `grow_canvas`, only to the end of the current block
    commit_passes: list[int]  # for each offset, the pass that committed it; -1 where masked or given
    passes: int = 0  # run so far
    block: int = 0  # the current one
    block_first_pass: int = 0
    settled: int = 0  # the length of the canvas's prefix that has no masks
    final: int = 0  # the largest that `settled` has been, replays included; the client may have seen so many
    finish_reason: FinishReason | None = None

    @classmethod
    def begin(cls, prompt: list[int], decoding: Decoding) -> "RequestState":
        if decoding.scoring or not (decoding.causal or decoding.grow_canvas):
            return cls(prompt, decoding, first_canvas(decoding), [-1] * decoding.gen_length)
        state = cls(prompt, decoding, [], [])
        state._open_block()
        return state

    def copy(self) -> "RequestState":
        """A copy with its own canvas. Every command needs one, and `dataclasses.replace` is much slower."""
        clone = RequestState(*_values_of(self))
        clone.canvas, clone.commit_passes = self.canvas.copy(), self.commit_passes.copy()
        return clone

    @property
    def length(self) -> int:
        return len(self.prompt) + self.decoding.gen_length

    @property
    def block_offsets(self) -> range:
        """Under a method from `methods/`, these are only the offsets that are not yet final."""
        decoding = self.decoding
        if decoding.method == "unmask":
            return decoding.offsets_of(self.block)
        if decoding.floating:
            return range(self.settled, min(self.settled + decoding.block_length, decoding.gen_length))
        return range(self.settled, decoding.offsets_of(self.block).stop)

    @property
    def exact_end(self) -> int:
        """In a block-causal model, the KV before this position depends on final tokens only."""
        block = self.decoding.attention_block
        return (len(self.prompt) + self.settled) // block * block

    @property
    def blocks_left(self) -> int:
        return self.decoding.blocks_until(self.decoding.max_tokens) - self.block

    def masked_offsets(self) -> list[int]:
        """The next pass's candidates: the masks in the current block, or in its first open sub-block."""
        canvas, block, part = self.canvas, self.block_offsets, self.decoding.sub_block
        end = block.stop if part is None else block.stop - (block.stop - self.settled - 1) // part * part
        return [offset for offset in range(self.settled, end) if canvas[offset] < 0]

    def commit(self, offsets: Sequence[int], tokens: Sequence[int], final: int | None = None) -> bool:
        """Record one pass, and say whether it ended the block or the reply.

        Tokens with no mask before them are final, unless the pass's method says how many more are `final`.
        """
        canvas, decoding = self.canvas, self.decoding
        for offset, token in zip(offsets, tokens, strict=True):
            canvas[offset] = token
            self.commit_passes[offset] = self.passes
        self.passes += 1
        if final == 0:
            return False

        block_end = self.block_offsets.stop
        if final is not None:
            dropped = slice(self.settled + final, block_end)
            canvas[dropped], block_end = [MASKED] * (dropped.stop - dropped.start), dropped.start
        elif decoding.return_trajectory:
            # Earlier tokens attended to those after a stop token. But a grammar writes nothing after one.
            stopped = decoding.grammar is not None and any(token in decoding.stop_ids for token in tokens)
            masks = (offset for offset in range(self.settled, block_end) if canvas[offset] < 0)
            if not stopped and (first_mask := next(masks, None)) is not None:
                self.settled = first_mask
                return False
            self.settled = self.final  # to look for a stop token in the whole block
        while self.finish_reason is None and self.settled < len(canvas) and canvas[self.settled] >= 0:
            self.settled += 1
            if canvas[self.settled - 1] in decoding.stop_ids:
                self.finish_reason = "stop" if self.settled <= decoding.max_tokens else "length"
        self.final = max(self.final, self.settled)

        if self.finish_reason is None and self.settled < block_end:
            return False
        if self.finish_reason is None and self.settled >= decoding.max_tokens:
            self.finish_reason = "length"
        if self.finish_reason is None:
            self.block = decoding.blocks_until(self.settled + 1) - 1  # past blocks of given tokens
            self.block_first_pass = self.passes
            self._open_block()
        return True

    def rewind(self) -> None:
        """Undo the current block for a replay. A prefill in mid-block would lead to different tokens.

        Tokens that the client may have seen are pinned, in case the replay rounds differently.
        """
        template = self.decoding.template
        for offset in self.block_offsets:
            if template and template[offset] != MASKED:
                continue
            if offset >= self.final:
                self.canvas[offset] = MASKED
            elif self.canvas[offset] >= 0:
                self.canvas[offset] = pinned(self.canvas[offset])
            self.commit_passes[offset] = -1
        self.settled = self.block_offsets.start
        self.passes = self.block_first_pass

    def restart_if_emptied(self) -> None:
        """If the reply came out empty, start it again with options that prevent the likely cause.

        One cause is a long canvas: `fallback_length` is tried. The other is that stop tokens further right
        were committed first and drew the first position after them: `stop_last` is set.
        """
        decoding = self.decoding
        if self.finish_reason != "stop" or self.settled > 1 or self.canvas[0] in decoding.wanted_stop_ids:
            return
        if decoding.method != "unmask":
            return
        if (length := decoding.fallback_length) is not None:
            del self.canvas[length:], self.commit_passes[length:]
            most = min(decoding.max_tokens, length)
            self._restart(replace(decoding, gen_length=length, max_tokens=most, fallback_length=None))
            return
        earlier = (
            offset for offset in self.block_offsets if self.commit_passes[offset] < self.commit_passes[0]
        )
        if not decoding.stop_last and any(self.canvas[offset] in decoding.stop_ids for offset in earlier):
            fewest = 1 if decoding.grammar is None else 0  # ranking alone may leave nothing but stop tokens
            self._restart(replace(decoding, stop_last=True, min_tokens=fewest))

    def _open_block(self) -> None:
        """Grow the canvas to the end of the current block."""
        if (missing := self.block_offsets.stop - len(self.canvas)) > 0:
            self.canvas += [MASKED] * missing
            self.commit_passes += [-1] * missing

    def _restart(self, decoding: Decoding) -> None:
        self.decoding, self.finish_reason, self.final = decoding, None, 0
        self.rewind()


_values_of = attrgetter(*(item.name for item in fields(RequestState)))
