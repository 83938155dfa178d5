"""DiffusionGemma's method: a canvas of random tokens is predicted again and again, until it settles."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from hashlib import shake_128

from sangam.core.request.methods.base import Loop, Method

_LEAST_TEMPERATURE = 1e-6  # the logits are divided by it


def within_bound(entropies: Sequence[float], bound: float) -> list[int]:
    """The indices of the least entropies, for as long as those before them sum to at most `bound`."""
    accepted, total = [], 0.0
    for index in sorted(range(len(entropies)), key=entropies.__getitem__):
        if total > bound:
            break
        accepted.append(index)
        total += entropies[index]
    return accepted


class Denoise(Method):
    """Each pass keeps its surest draws, with fresh noise between them. The last argmax is the result."""

    def block(self) -> Loop:
        decoding, offsets = self.decoding, self.state.block_offsets
        width, forced = len(offsets), self.forced_count()
        steps = -(-width // forced) if forced else decoding.max_denoising_steps
        canvas = self.noise(width)
        if offsets.start == 0 and decoding.initial_canvas:
            canvas = list(decoding.initial_canvas)
        before: list[int] = []
        unchanged = 0  # how many passes before this one had the same argmax
        for left in range(steps, 0, -1):
            temperature = decoding.t_min + (decoding.t_max - decoding.t_min) * left / steps
            query = self.query()._replace(temperature=max(temperature, _LEAST_TEMPERATURE))
            pass_ = self.forward(canvas, offsets, self.start, query)
            drawn, best, entropies = yield replace(pass_, conditioned=left < steps)

            argmax = [pick.token for pick in best]
            before, unchanged = argmax, unchanged + 1 if argmax == before else 0
            stable = unchanged >= decoding.stability_threshold
            confident = sum(entropies) / width < decoding.confidence_threshold
            yield self.writes(best, width if left == 1 or (stable and confident and not forced) else 0)

            canvas = self.noise(width)
            for index in within_bound(entropies, decoding.entropy_bound):
                canvas[index] = drawn[index].token

    def noise(self, width: int) -> list[int]:
        """Uniformly random ids for the next pass: a hash of the seed, the pass and the position."""
        key, size = array("Q", (self.decoding.seed, self.state.passes)), self.decoding.vocab_size
        return [bits % size for bits in array("Q", shake_128(key.tobytes()).digest(8 * width))]
