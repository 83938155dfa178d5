"""The sampling options that the fused sampler lacks: bias, penalties, grammars, logprobs and more.

They run in PyTorch after its `choose` and before its `commit`, and overwrite the chosen tokens and their
confidences. Only the passes that ask for them pay, and only an operator's own sampler waits for the device.
"""

import logging
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sangam.core.request.decoding import Decoding, TokenScore
from sangam.core.request.passes import Pass, Query
from sangam.core.step import NOT_FINITE, NewSequence, Picks, Prediction, Step
from sangam.engine.grammar import GrammarMatcher
from sangam.engine.packing import to_device, to_host
from sangam.engine.penalties import penalize
from sangam.engine.samplers import OpenBlock, Sampler, SamplerError, cause_of, run_sampler
from sangam.engine.scoring import ScoredPass
from sangam.engine.slots import SlotTables
from sangam.kernels.backend import Kernels
from sangam.kernels.exact.reference import entropy
from sangam.kernels.sampling import noise
from sangam.kernels.sampling.reference import LOWEST_CONFIDENCE, aligned, eligible_logits
from sangam.kernels.sampling.tables import Candidates
from sangam.text.grammar import Grammars

logger = logging.getLogger(__name__)

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_ROWS = 64  # processed at a time, so that the float32 copies of their logits fit in the reserved memory


def _chooses_anew(pass_: Pass, decoding: Decoding, offset: int) -> bool:
    """Whether the fused sampler's token or confidence must be computed again for this canvas offset."""
    query = pass_.query
    restricted = bool(query.allowed or query.banned) if query else decoding.grammar is not None
    return restricted or decoding.edits_logits(offset)


def needs_processing(pass_: Pass, decoding: Decoding) -> bool:
    offsets = pass_.candidates
    return bool(offsets) and (decoding.watches_logits or _chooses_anew(pass_, decoding, offsets[0]))


class LogitsProcessor:
    """Finds the passes of a step that need processing, and keeps each slot's grammar matcher."""

    def __init__(
        self, kernels: Kernels, slots: SlotTables, mask_id: int, token_limit: int, grammars: Grammars
    ) -> None:
        self.kernels, self.slots = kernels, slots
        self.mask_id, self.token_limit = mask_id, token_limit
        self.samplers: dict[str, Sampler] = {}  # those of --sampler-file
        self._grammars = grammars
        self._matchers: dict[int, GrammarMatcher | None] = {}

    def prepare(self, step: Step) -> list["ProcessedPass | ScoredPass"]:
        for seq in step.new_sequences:
            grammar = (
                seq.decoding.grammar if seq.decoding.method == "unmask" else None
            )  # others keep their own
            matcher = None if grammar is None else GrammarMatcher(seq, self._grammars.matcher(grammar))
            self._matchers[seq.slot] = matcher
        processed, first = list[ProcessedPass | ScoredPass](), 0
        for slot, pass_ in step.passes.items():
            seq = self.slots.sequences[slot]
            if seq.decoding.scoring and pass_.candidates:
                processed.append(ScoredPass(seq, first, self.token_limit))
            elif needs_processing(pass_, seq.decoding):
                if (matcher := self._matchers[slot]) is not None:
                    matcher.look_ahead(pass_)
                kind = ProcessedPass if seq.decoding.sampler is None else _SampledPass
                processed.append(kind(self, seq, pass_, first, matcher))
            first += len(pass_.candidates)
        return processed


class _Scores(NamedTuple):
    logprob: Tensor  # of the choice
    best_logprob: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


class ProcessedPass:
    """The logits processing of one pass, whose candidates are the step's from index `first` on."""

    def __init__(
        self,
        processor: LogitsProcessor,
        seq: NewSequence,
        pass_: Pass,
        first: int,
        matcher: GrammarMatcher | None,
    ) -> None:
        self._processor, self._seq, self._pass, self._matcher = processor, seq, pass_, matcher
        self._decoding = seq.decoding
        self._first, self._end = first, first + len(pass_.candidates)
        # Copies to the host, which are valid once the step has run:
        self._scores: list[_Scores] = []
        self._proposals: list[tuple[Tensor, ...]] = []
        self._inputs: list[Tensor] = []  # of a pass whose noise the device drew

    def revise(
        self, logits: Tensor, start: int, candidates: Candidates, choice: Tensor, confidence: Tensor
    ) -> None:
        """Overwrite this pass's rows of `choice` and `confidence`, which cover all the step's candidates.

        `logits` cover only some of them, from index `start` on.
        """
        end = min(self._end, start + len(logits))
        for low in range(max(self._first, start), end, _ROWS):
            high = min(low + _ROWS, end)
            own = logits[low - start : high - start]
            allowed = raw = own.to(torch.float32, copy=True)
            not_finite = confidence[low:high].isnan()  # the fused sampler's verdict on the raw logits
            offsets = self._pass.candidates[low - self._first : high - self._first]
            # Row by row, since a pass that was scheduled ahead has more candidates than one that was not.
            if count := sum(_chooses_anew(self._pass, self._decoding, offset) for offset in offsets):
                allowed, chosen, measure = self._choose(raw, candidates.rows(low, high), low - self._first)
                choice[low : low + count] = chosen[:count]
                confidence[low : low + count] = measure[:count].nan_to_num(LOWEST_CONFIDENCE)
                if self._pass.query:  # `Kernels.summarize` reads them next
                    own.copy_(allowed.clamp(min=max(torch.finfo(own.dtype).min, LOWEST_CONFIDENCE)))
            if self._decoding.stop_last and self._decoding.stop_ids:
                stops = (choice[low:high, None] == self._stop_ids(raw)).any(1)
                confidence[low:high].masked_fill_(stops, LOWEST_CONFIDENCE)
            confidence[low:high].masked_fill_(not_finite, math.nan)
            if self._decoding.logprobs is not None:
                self._scores.append(self._score(raw, allowed, choice[low:high], self._decoding.logprobs))
            if self._pass.conditioned and self._decoding.return_trajectory:
                self._inputs.append(to_host(self._processor.slots.tokens[candidates.token_index[low:high]]))
            if self._matcher is not None:
                proposal = choice[low:high], confidence[low:high], raw.argmax(-1)
                self._proposals.append(tuple(map(to_host, proposal)))

    def finish(
        self,
        tokens: list[int],
        scores: dict[int, list[TokenScore]],
        failures: dict[int, str],
        predictions: dict[int, Prediction],
    ) -> None:
        """Write this pass's part of the step's result, once the step has run."""
        seq, own = self._seq, slice(self._first, self._end)
        logprobs, best_logprobs, top_ids, top_logprobs = (
            [value for part in self._scores for value in part[column].tolist()] for column in range(4)
        )
        tops = [list(zip(*top, strict=True)) for top in zip(top_ids, top_logprobs, strict=True)]
        if self._pass.query:
            drawn, best, entropies, _ = predictions[seq.slot]
            if self._scores:
                drawn, best = _scored(drawn, logprobs, tops), _scored(best, best_logprobs, tops)
            inputs = [token for part in self._inputs for token in part.tolist()]
            predictions[seq.slot] = Prediction(drawn, best, entropies, inputs)
            return
        if tokens[self._first] == NOT_FINITE:
            return
        if (matcher := self._matcher) is not None:
            proposals = (torch.cat(part).tolist() for part in zip(*self._proposals, strict=True))
            tokens[own] = matcher.accept(self._pass, *proposals)
            # The device committed by its own rule, which the grammar has just overruled.
            low, high = self._pass.candidates[0], self._pass.candidates[-1] + 1
            self._processor.slots.write_tokens(seq.slot, len(seq.prompt) + low, matcher.canvas[low:high])
            if tokens[self._first] < 0:
                failures[seq.slot] = matcher.failure()
        if self._scores:
            rows = zip(tokens[own], logprobs, tops, strict=True)
            scores[seq.slot] = [TokenScore(*row) for row in rows if row[0] >= 0]

    def _choose(self, raw: Tensor, rows: Candidates, place: int) -> tuple[Tensor, Tensor, Tensor]:
        """The edited logits, the tokens and the confidences of this pass's candidates from index `place` on.

        Bias and penalties count towards confidence. `min_tokens` and a grammar only restrict the choice.
        """
        processor, decoding = self._processor, self._decoding
        edited = raw.clone()
        if decoding.penalizes:
            edited = penalize(raw, processor.slots, self._seq, self._pass, place)
        if decoding.logit_bias:
            ids, amounts = zip(*decoding.logit_bias, strict=True)
            edited[:, to_device(ids, torch.long, raw.device)] += to_device(amounts, raw.dtype, raw.device)
        allowed = edited.clone()
        early = sum(offset < decoding.min_tokens for offset in self._pass.candidates[place:])
        if early and decoding.stop_ids:
            allowed[:early].index_fill_(1, self._stop_ids(raw), -math.inf)
        if self._matcher is not None:
            self._matcher.restrict(allowed, place)
        if self._pass.query:
            _restrict(allowed, self._pass.candidates[place:], self._pass.query)

        # Fresh tensors are aligned, so Triton does not compile its kernels again.
        rows = Candidates(
            rows.token_index, rows.position.clone(), rows.pass_index.clone(), rows.counts, rows.rules
        )
        chosen, measure = rows.position.new_empty(len(raw)), raw.new_empty(len(raw))
        processor.kernels.choose(allowed, rows, processor.mask_id, processor.token_limit, chosen, measure)
        if decoding.tempered_confidence and decoding.temperature > 0:
            floors = processor.kernels.floors(allowed, rows, processor.mask_id, processor.token_limit)
            edited = edited.masked_fill(edited < floors[:, None], -math.inf) / decoding.temperature
        return allowed, chosen, self._confidence(aligned(edited).softmax(-1), chosen, place)

    def _confidence(self, probabilities: Tensor, chosen: Tensor, place: int) -> Tensor:
        decoding = self._decoding
        if decoding.confidence == "probability":
            return probabilities.gather(1, chosen.long()[:, None])[:, 0]
        if decoding.confidence == "entropy":
            return -entropy(probabilities)
        if decoding.confidence == "margin":
            best = probabilities.topk(2).values
            return best[:, 0] - best[:, 1]
        low, high = noise.pass_key(decoding.seed, self._pass.number)
        offsets = self._pass.candidates[place : place + len(chosen)]
        draws = [noise.mix(noise.mix(offset + high) ^ low) / 2**32 for offset in offsets]
        return to_device(draws, torch.float32, chosen.device)

    def _score(self, raw: Tensor, allowed: Tensor, choice: Tensor, alternatives: int) -> _Scores:
        logprobs = aligned(raw).log_softmax(-1).nan_to_num_(LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)
        top = logprobs[:, : self._processor.token_limit].topk(min(alternatives, self._processor.token_limit))
        eligible = eligible_logits(allowed, self._processor.mask_id, self._processor.token_limit)
        own = logprobs.gather(1, torch.stack((choice.long(), eligible.argmax(-1)), 1))
        return _Scores(*map(to_host, (*own.unbind(1), top.indices, top.values)))

    def _stop_ids(self, like: Tensor) -> Tensor:
        return to_device(self._decoding.stop_ids, torch.long, like.device)


class _SampledPass(ProcessedPass):
    """A pass whose commits a sampler from --sampler-file chooses.

    The device commits them as it does any others, by a threshold that only they reach.
    """

    _parts: tuple[Tensor, ...] = ()  # of its logits, which can come in several calls
    _failure: str | None = None

    def revise(
        self, logits: Tensor, start: int, candidates: Candidates, choice: Tensor, confidence: Tensor
    ) -> None:
        low, high = max(self._first, start), min(self._end, start + len(logits))
        if low >= high or self._failure:
            return
        try:
            self._parts += (logits[low - start : high - start].clone(),)
            if high == self._end:
                own, raw, self._parts = slice(self._first, high), torch.cat(self._parts), ()
                self._sample(raw, candidates.rows(self._first, high), choice[own], confidence[own])
        except (Exception, SystemExit) as error:
            name, own_fault = self._decoding.sampler, isinstance(error, SamplerError)
            cause = str(error) if own_fault else f"raised {cause_of(error)}"
            self._failure, self._parts = f"the sampler {name!r} {cause}", ()
            logger.warning("A request failed: %s", self._failure, exc_info=not own_fault)

    def finish(
        self,
        tokens: list[int],
        scores: dict[int, list[TokenScore]],
        failures: dict[int, str],
        predictions: dict[int, Prediction],
    ) -> None:
        if self._failure:
            failures[self._seq.slot] = self._failure
        else:
            super().finish(tokens, scores, failures, predictions)

    def _sample(self, raw: Tensor, rows: Candidates, choice: Tensor, confidence: Tensor) -> None:
        processor, decoding, pass_ = self._processor, self._decoding, self._pass
        mask_id, prompt_length = processor.mask_id, len(self._seq.prompt)
        # A pass that was scheduled ahead has candidates that the one before it has committed.
        masked = processor.slots.tokens[rows.token_index] < 0
        if not masked.any() or confidence[masked].isnan().any():
            return
        allowed = torch.full(raw.shape, -math.inf, dtype=torch.float32, device=raw.device)
        parts = [slice(place, place + _ROWS) for place in range(0, len(raw), _ROWS)]
        for part in parts:
            edited, choice[part], _ = self._choose(
                raw[part].float(), rows.rows(part.start, part.stop), part.start
            )
            allowed[part, : processor.token_limit] = edited[:, : processor.token_limit]
        allowed[:, mask_id : mask_id + 1] = -math.inf
        seen = processor.slots.tokens[self._seq.slot * processor.slots.stride :][: pass_.keys].long()
        block = OpenBlock(
            logits=allowed[masked],
            offsets=(rows.position[masked] - prompt_length).long(),
            drawn=choice[masked].long(),
            prompt=seen[:prompt_length],
            canvas=seen.masked_fill(seen < 0, mask_id)[prompt_length:],
            span=decoding.offsets_of(decoding.blocks_until(pass_.candidates[0] + 1) - 1),
            step=pass_.block_pass,
            number=pass_.number,
            mask_id=mask_id,
            stop_ids=decoding.stop_ids,
            temperature=decoding.temperature,
        )
        writes = run_sampler(
            processor.samplers[decoding.sampler or ""], block, decoding, processor.token_limit
        )
        tokens = to_device([writes.get(offset, -1) for offset in pass_.candidates], choice.dtype, raw.device)
        choice.copy_(tokens.where(tokens >= 0, choice))
        confidence.copy_(tokens >= 0)
        if decoding.logprobs is not None:
            for part in parts:
                self._scores.append(
                    self._score(raw[part].float(), allowed[part], choice[part], decoding.logprobs)
                )


def _restrict(logits: Tensor, offsets: list[int], query: Query) -> None:
    """Mask out the tokens that the query rules out. `logits` are those of the first `offsets`."""
    for row, offset in zip(logits, offsets, strict=False):
        if mask := query.allowed.get(offset):
            bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(row), bitorder="little")
            row.masked_fill_(to_device(bits == 0, torch.bool, row.device), -math.inf)
        if banned := query.banned.get(offset):
            row.index_fill_(0, to_device(banned, torch.long, row.device), -math.inf)


def _scored(picks: Picks, logprobs: list[float], tops: list[list[tuple[int, float]]]) -> Picks:
    return picks._replace(scores=list(map(TokenScore, picks.tokens, logprobs, tops)))
