"""Fills a gap of unknown length, by ordinary requests that share their steps.

A *probe* is one pass over a short context, in which a gap of one length is masked together with its anchors.
At a wrong length the model does not expect the anchors where they stand. The best few lengths are then
written in the whole context, and the likeliest filling wins.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple
from weakref import WeakValueDictionary

from sangam.cluster.generation import Generation, Update
from sangam.core.errors import UnavailableError
from sangam.core.request.decoding import Decoding, TokenScore
from sangam.core.request.state import RequestState
from sangam.core.timing import PARTS, Timings
from sangam.prepare.gap import Gap
from sangam.prepare.prompts import PromptEncoder
from sangam.prepare.request import PreparedChoice
from sangam.replies import Choice
from sangam.text.anchors import HEALING_COST, before_repeat, is_text, read_edge
from sangam.text.tokenizer import Tokenizer
from sangam.text.vocabulary import Vocabulary

# The last argument says that its request has been admitted, so that --max-pending does not refuse it.
Submit = Callable[[list[int], Decoding, bool], Generation]

_FIRST_PROBES = 10  # each later batch has twice as many
_FINALISTS = 5  # lengths that are written
_CHOICES_AT_ONCE = 5  # so that a large `n` does not flood the queue

# Scores are in nats, with a weight of 1 for an anchor's logprob. The rest was fitted to gaps in source code.
_MOST_BONUS = 1.0  # for all tokens together, or a model that is sure of any length would get the longest
# In a probe, which guesses each token blind to the others:
_GUESS_WEIGHT, _GUESS_BONUS, _PROBED_EMPTY_COST = 0.5, 0.15, 1.5
_MARGIN = 5.0  # a length that is further behind the best is not written
# In a filling. Whoever asks expects that something is missing, and mostly whole tokens within a line.
_TOKEN_WEIGHT, _TOKEN_BONUS = 4.0, 0.15
_EMPTY_COST, _HEALED_COST, _NEWLINE_COST = 2.0, 5.0, 3.0
_BARE_WEIGHT = 3.0  # of the anchors' logprob, where an empty gap has no token to be judged by


class _Candidate(NamedTuple):
    """One length of the gap, as its probe saw it."""

    left: list[int]  # the tokens that stand for the left anchor
    masks: int
    right: list[int]
    opening: list[TokenScore]  # what `left` has beyond the anchor, as tokens of the reply
    closing: list[TokenScore]  # the same for `right`
    fit: float  # the anchors' logprob
    ceiling: float  # the most that a longer gap may score: its own score, were its right anchor certain
    score: float


class _Written(NamedTuple):
    """One length of the gap, written out and cut before any repeat of the suffix."""

    tokens: list[TokenScore]
    commit_passes: list[int]
    score: float


class _Work:
    """Runs batches of requests, and adds up what they cost."""

    def __init__(self, submit: Submit) -> None:
        self._submit = submit
        self._running: list[Generation] = []
        self.passes = self.speculated = 0
        self.timings = Timings()

    def start(self, requests: Iterable[tuple[list[int], Decoding]], admitted: bool = True) -> None:
        try:
            for prompt, decoding in requests:
                self._running.append(self._submit(prompt, decoding, admitted or bool(self._running)))
        except BaseException:
            self.cancel()
            raise

    async def results(self) -> list[Update]:
        updates = []
        for generation in self._running:
            await generation.finished()
            updates += [update async for update in generation]
        done, self._running = self._running, []
        self.passes += sum(one.state.passes for one in done)
        self.speculated += sum(one.speculated_among(one.state.passes) for one in done)
        if done:
            self.add_time(max((one.timings for one in done), key=lambda each: sum(each.as_dict().values())))
        return updates

    def add_time(self, timings: Timings) -> None:
        self.timings = Timings(*(getattr(self.timings, part) + getattr(timings, part) for part in PARTS))

    def cancel(self, _: object = None) -> None:
        for generation in self._running:
            generation.cancel()


class _Prober:
    """Probes a gap's lengths, once for all of its choices. Making one starts the first probes."""

    def __init__(
        self,
        gap: Gap,
        decoding: Decoding,
        tokenizer: Tokenizer,
        start_of_text: list[int],
        submit: Submit,
        admitted: bool,
    ) -> None:
        self.gap, self.tokenizer, self.submit = gap, tokenizer, submit
        self._decoding, self._start_of_text = decoding, start_of_text
        self._banned = {*decoding.stop_ids, *(token for token, bias in decoding.logit_bias if bias < 0)}
        # Without a draw all choices are the same, so the first one's filling is kept for the rest.
        self.greedy = not (decoding.temperature or decoding.sampler or decoding.confidence == "random")
        self.greedy_filling: _Written | None = None
        self.turns = asyncio.Semaphore(1 if self.greedy else _CHOICES_AT_ONCE)
        self.work = _Work(submit)
        self.counted = False  # whether a choice has counted the probes' passes as its own
        # A width counts the anchors. Each may be healed, and so bring a token of the reply with it.
        anchors = len(gap.left) + len(gap.right)
        narrowest = max(decoding.min_tokens, 1)
        widths = range(narrowest, gap.longest + anchors + 1) if gap.longest else range(0)
        self.work.start(map(self._probe, widths[:_FIRST_PROBES]), admitted)
        self.finalists = asyncio.create_task(self._find_finalists(widths))
        self.finalists.add_done_callback(self.work.cancel)

    async def _find_finalists(self, widths: range) -> list[_Candidate]:
        candidates: list[_Candidate] = []
        count = _FIRST_PROBES
        while True:
            for update in await self.work.results():
                scores = update.scores or []
                healed = self._read(scores, lambda token: token not in self._banned)
                if candidate := healed or self._read(scores, lambda _: False):
                    candidates.append(candidate)
            best = max((candidate.score for candidate in candidates), default=0.0)
            widths, count = widths[count:], 2 * count
            # A longer gap has more to guess, so it cannot beat the ceiling of the longest so far.
            if not widths or all(candidate.ceiling < best + _MOST_BONUS for candidate in candidates[-2:]):
                break
            self.work.start(map(self._probe, widths[:count]))
        candidates.sort(key=lambda candidate: -candidate.score)
        return [candidate for candidate in candidates[:_FINALISTS] if candidate.score > best - _MARGIN]

    def _probe(self, width: int) -> tuple[list[int], Decoding]:
        prompt, decoding = self.gap.probe(self._decoding, width)
        return prompt or self._start_of_text, decoding

    def _read(self, scores: list[TokenScore], heals: Callable[[int], bool]) -> _Candidate | None:
        """None if the anchors do not fit into the probe, or the reply would be too long or too short."""
        gap, tokenizer = self.gap, self.tokenizer
        left = read_edge(tokenizer, gap.left, scores, heals)
        right = read_edge(tokenizer, gap.right, scores, heals, backwards=True, last=not gap.after)
        head, tail = (len(tokenizer.to_bytes(anchor, False)) for anchor in (gap.left, gap.right))
        masks, ending = len(scores) - len(left.tokens) - len(right.tokens), right.tokens
        opening = tokenizer.to_bytes(left.tokens, False)[head:]
        closing = tokenizer.to_bytes(right.tokens, False)[:-tail]
        if masks < 0:  # the gap lies within one token
            whole = tokenizer.to_bytes(left.tokens + right.tokens[1:], False)
            if masks < -1 or left.tokens[-1] != right.tokens[0] or len(whole) < head + tail:
                return None
            masks, ending, opening, closing = 0, right.tokens[1:], whole[head:-tail], b""
        first, last = self._scored(opening, left.logprob), self._scored(closing, right.logprob)
        if not self._decoding.min_tokens <= len(first) + masks + len(last) <= gap.longest:
            return None
        guesses = scores[len(left.tokens) :][:masks]
        guessed = sum(_GUESS_WEIGHT * guess.logprob + _GUESS_BONUS for guess in guesses)
        ceiling = left.logprob + min(guessed, _MOST_BONUS)
        score = ceiling + right.logprob - _PROBED_EMPTY_COST * (not (first or masks or last))
        if 2 * sum(guess.token_id in self._decoding.stop_ids for guess in guesses) > masks:
            ceiling = -math.inf  # the model mostly pads this gap, so it is long enough
        fit = left.logprob + right.logprob
        return _Candidate(left.tokens, masks, ending, first, last, fit, ceiling, score)

    def _scored(self, spelled: bytes, logprob: float) -> list[TokenScore]:
        """Part of a healed token, as tokens of its own. The first of them bears the whole `logprob`."""
        tokens = self.tokenizer.encode_continuation(spelled.decode(errors="ignore")) if spelled else []
        logprob += HEALING_COST  # which is part of the search, and not of the model's opinion
        return [TokenScore(token, 0.0 if place else logprob, []) for place, token in enumerate(tokens)]


class Filling(Generation):
    """One choice's filling of a gap. It comes as a single update, once the best is known."""

    def __init__(self, prepared: PreparedChoice, prober: _Prober) -> None:
        super().__init__(
            RequestState.begin(prepared.prompt_ids, prepared.decoding),
            self._cancel,
            bool(prepared.params.diffusing),
        )
        self._prober, self._work = prober, _Work(prober.submit)
        self._task = asyncio.create_task(self._fill())
        self._task.add_done_callback(self._task_ended)

    def speculated_among(self, passes: int) -> int:
        return self._work.speculated

    def _cancel(self, error: Exception | None = None) -> None:
        if not self._ended.is_set():
            self.end(error or UnavailableError("the request was cancelled"))
            self._task.cancel()
            self._prober.finalists.cancel()  # a request's choices are only ever cancelled together
            self._prober.work.cancel()
            self._work.cancel()

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        error = UnavailableError("the request was cancelled") if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            self._cancel(error)

    async def _fill(self) -> None:
        prober, work, state = self._prober, self._work, self.state
        finalists = await asyncio.shield(prober.finalists)
        work.add_time(prober.work.timings)
        if not prober.counted:
            prober.counted, work.passes = True, prober.work.passes
        async with prober.turns:
            best = prober.greedy_filling or await self._write_best(finalists)
            prober.greedy_filling = best if prober.greedy else None
        self._token_ids, self._commit_passes = [score.token_id for score in best.tokens], best.commit_passes
        self._final_after = [work.passes] * len(best.tokens)
        self._scores = dict(enumerate(best.tokens))
        self.timings, self.first_token_at = work.timings, time.monotonic()
        state.passes, state.final = work.passes, len(best.tokens)
        state.finish_reason = "stop" if len(best.tokens) < prober.gap.longest else "length"
        self.end(None)

    async def _write_best(self, finalists: list[_Candidate]) -> _Written:
        self._work.start(self._request(candidate) for candidate in finalists if candidate.masks)
        updates = iter(await self._work.results())
        written = [self._written(one, next(updates) if one.masks else None) for one in finalists]
        # A length may split a character. Nothing at all is better than that, unless `min_tokens` forbids it.
        whole = [one for one in written if is_text(b"".join(self._pieces(one.tokens)))]
        if whole or not self.state.decoding.min_tokens:
            written = whole
        return max(written, key=lambda one: one.score, default=_Written([], [], 0.0))

    def _pieces(self, tokens: list[TokenScore]) -> list[bytes]:
        return [self._prober.tokenizer.to_bytes([one.token_id], True) for one in tokens]

    def _request(self, candidate: _Candidate) -> tuple[list[int], Decoding]:
        gap, decoding = self._prober.gap, self.state.decoding
        missing = max(decoding.min_tokens - len(candidate.opening) - len(candidate.closing), 0)
        return gap.filling(decoding, candidate.left, candidate.masks, candidate.right, missing)

    def _written(self, candidate: _Candidate, update: Update | None) -> _Written:
        scores, passes = (update.scores or [], update.commit_passes) if update else ([], [])
        bias = dict(self.state.decoding.logit_bias)  # or a token that was asked for would lose as unlikely
        logprobs = (min(one.logprob + bias.get(one.token_id, 0.0), 0.0) for one in scores)
        score = candidate.fit + min(sum(_TOKEN_WEIGHT * one + _TOKEN_BONUS for one in logprobs), _MOST_BONUS)
        if update and update.finish_reason == "stop":
            scores, passes = scores[:-1], passes[:-1]
        tokens = [*candidate.opening, *scores, *candidate.closing]
        passes = [*[0] * len(candidate.opening), *passes, *[0] * len(candidate.closing)]
        pieces = self._pieces(tokens)
        count = before_repeat(pieces, self._prober.gap.suffix)
        text, healed = b"".join(pieces[:count]), bool(candidate.opening) + bool(candidate.closing)
        if not (update or text.strip()):
            score = _BARE_WEIGHT * candidate.fit
        score -= _EMPTY_COST * (not text.strip()) + _HEALED_COST * healed + _NEWLINE_COST * (b"\n" in text)
        return _Written(tokens[:count], passes[:count], score)


class _GapChoice(Choice):
    """A choice whose generation is a `Filling`, which ends without a stop token."""

    def _spoken(self, update: Update) -> list[int]:
        return update.token_ids


class Filler:
    """Starts the choices whose gap must be searched."""

    def __init__(self, vocabulary: Vocabulary, encoder: PromptEncoder) -> None:
        self._vocabulary, self._encoder = vocabulary, encoder
        self._probers: WeakValueDictionary[Gap, _Prober] = WeakValueDictionary()

    def start(self, index: int, prepared: PreparedChoice, submit: Submit, admitted: bool) -> Choice:
        gap, tokenizer = prepared.gap, self._vocabulary.tokenizer
        assert gap is not None
        start = self._encoder.start_of_text() or gap.left  # raises if the model has no tokenizer
        assert tokenizer is not None
        if (prober := self._probers.get(gap)) is None:
            prober = self._probers[gap] = _Prober(gap, prepared.decoding, tokenizer, start, submit, admitted)
        return _GapChoice(index, prepared, Filling(prepared, prober), self._vocabulary)
