"""Reads the true tokens' log-probabilities from the logits of a pass that scores a text."""

import math

import torch
from torch import Tensor

from sangam.core.request.decoding import TokenScore
from sangam.core.step import NOT_FINITE, NewSequence, Prediction
from sangam.engine.packing import to_device, to_host
from sangam.kernels.sampling.reference import aligned
from sangam.kernels.sampling.tables import Candidates

_ROWS = 64  # at a time, so that the float32 copies of their logits fit in the reserved memory


class ScoredPass:
    """Stands in for a `ProcessedPass`. Its candidates are the step's from index `first` on."""

    def __init__(self, seq: NewSequence, first: int, token_limit: int) -> None:
        assert seq.decoding.scoring is not None
        self._slot, self._first, self._tokens = seq.slot, first, seq.decoding.scoring.tokens
        self._alternatives, self._token_limit = min(seq.decoding.logprobs or 0, token_limit), token_limit
        self._parts: list[tuple[Tensor, ...]] = []  # on the host, and valid once the step has run

    def revise(
        self, logits: Tensor, start: int, candidates: Candidates, choice: Tensor, confidence: Tensor
    ) -> None:
        """`logits` are those of some of the step's candidates, from index `start` on."""
        first = self._first
        end = min(first + len(self._tokens), start + len(logits))
        for low in range(max(first, start), end, _ROWS):
            high = min(low + _ROWS, end)
            logprobs = aligned(logits[low - start : high - start]).log_softmax(-1, dtype=torch.float32)
            tokens = to_device(self._tokens[low - first : high - first], torch.long, logits.device)
            own = logprobs.gather(1, tokens[:, None])[:, 0]
            own.masked_fill_(confidence[low:high].isnan(), math.nan)  # the sampler's verdict on the logits
            top = logprobs[:, : self._token_limit].topk(self._alternatives)
            self._parts.append(tuple(map(to_host, (own, top.indices, top.values))))

    def finish(
        self,
        tokens: list[int],
        scores: dict[int, list[TokenScore]],
        failures: dict[int, str],
        predictions: dict[int, Prediction],
    ) -> None:
        """Report the true tokens as committed, with their scores."""
        logprobs, top_ids, top_logprobs = (
            torch.cat(part).tolist() for part in zip(*self._parts, strict=True)
        )
        if not math.isfinite(sum(logprobs)):
            tokens[self._first] = NOT_FINITE
            return
        tokens[self._first : self._first + len(logprobs)] = self._tokens
        tops = [list(zip(*top, strict=True)) for top in zip(top_ids, top_logprobs, strict=True)]
        scores[self._slot] = list(map(TokenScore, self._tokens, logprobs, tops))
