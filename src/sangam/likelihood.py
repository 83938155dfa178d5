"""Scores texts: runs their passes in the cluster, and sums up the log-probabilities."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, cast

from sangam.cluster.cluster import Cluster, Ticket
from sangam.core.errors import OverloadedError, RequestError, RequestTimeoutError
from sangam.core.request.decoding import TokenScore
from sangam.core.routing.rounds import Siblings
from sangam.core.settings import Settings
from sangam.params import SamplingParams
from sangam.prepare.decoding import Limits
from sangam.prepare.prompts import PromptEncoder, split_prompts
from sangam.prepare.request import PreparedChoice
from sangam.prepare.scoring import LikelihoodParams, ScoredText, encode_pair, prepare_scoring
from sangam.replies import gather_or_cancel

_AT_ONCE = 128  # samples of one text
_QUICK_POSITIONS = 4096  # more are drawn in a thread


@dataclass(frozen=True, kw_only=True, slots=True)
class Likelihood:
    """The score of a continuation after a prompt."""

    logprob: float  # in nats: the sum of `token_logprobs`, or else an estimate of a lower bound
    token_logprobs: list[float] | None  # in the order of `masked`, or a causal model's for every token
    is_greedy: bool | None  # whether each of those tokens was the likeliest; None for an estimate
    prompt_token_ids: list[int]
    continuation_token_ids: list[int]
    forward_passes: int = field(compare=False)
    cached_tokens: int = field(compare=False)  # found in the prefix cache, summed over the passes
    weight_version: str = field(compare=False)


@dataclass
class _Cost:
    passes: int = 0
    cached_tokens: int = 0


class Scorer:
    """Samples wait here, and fill at most half of the queue, so that other requests still find room in it."""

    def __init__(
        self,
        cluster: Cluster,
        encoder: PromptEncoder,
        limits: Limits,
        defaults: SamplingParams,
        settings: Settings,
    ) -> None:
        self._cluster, self._encoder, self._limits, self._defaults = cluster, encoder, limits, defaults
        self._max_pending, self._timeout = settings.max_pending, settings.request_timeout
        self._share = asyncio.Semaphore(max(settings.max_pending // 2, 1))
        self._admitted = 0

    def require_room(self) -> None:
        waiting = max(self._admitted, cast(int, self._cluster.status()["pending"]))
        if waiting >= self._max_pending:
            raise OverloadedError(f"{waiting} requests are already waiting (--max-pending)")

    async def score(self, prompt: object, continuation: object, params: LikelihoodParams) -> Likelihood:
        """Score one text, for a caller who would rather be refused than wait for room in the queue."""
        self.require_room()
        async with self._as_request():
            return await self._likelihood(await self._prepare(prompt, continuation, params))

    async def score_each(self, prompts: object, continuations: object, options: dict[str, Any]) -> Any:
        """`AsyncLLM.likelihood`. Every text is checked before any is scored."""
        masked = options.pop("masked", None)
        given: dict[str, Any] = {"prompt": prompts, "continuation": continuations, "masked": masked}
        lists: dict[str, list[Any]] = {
            name: split_prompts(value) for name, value in given.items() if _is_several(value)
        }
        if len(counts := {len(each) for each in lists.values()}) > 1:
            raise RequestError(f"the lists in `{'` and `'.join(lists)}` must have one length", "continuation")
        texts = []
        for index in range(max(counts, default=1)):
            prompt, continuation, masked = (
                lists[name][index] if name in lists else given[name] for name in given
            )
            texts.append(
                await self._prepare(prompt, continuation, LikelihoodParams(masked=masked, **options))
            )
        at_once = asyncio.Semaphore(self._max_pending // _AT_ONCE + 1)  # an estimate's maskings take memory

        async def in_turn(text: ScoredText) -> Likelihood:
            async with at_once if text.estimated else nullcontext():
                return await self._likelihood(text)

        results = await gather_or_cancel(map(in_turn, texts))
        return results if lists else results[0]

    async def prompt_scores(self, choice: PreparedChoice) -> list[TokenScore]:
        """For `echo` with `logprobs`: a causal model's scores of all but the first of the prompt's tokens."""
        first, *rest = choice.prompt_ids
        if not rest:
            return []
        given = choice.params
        params = LikelihoodParams(model=given.model, priority=given.priority, cache_salt=given.cache_salt)
        text = prepare_scoring([first], rest, params, self._limits, given.logprobs or 0)
        async with nullcontext() if choice.decoding.max_tokens else self._as_request():
            return await self._token_scores(text, _Cost())

    @asynccontextmanager
    async def _as_request(self) -> AsyncIterator[None]:
        """Counts towards --max-pending and has a --request-timeout, as a generation does by itself."""
        self._admitted += 1
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            raise RequestTimeoutError(
                f"the request took more than {self._timeout:g} s (--request-timeout)"
            ) from None
        finally:
            self._admitted -= 1

    async def _prepare(self, prompt: object, continuation: object, params: LikelihoodParams) -> ScoredText:
        params = params.with_defaults(self._defaults)
        adds_start = params.add_special_tokens is not False
        ids = await encode_pair(self._encoder, prompt, continuation, self._limits.max_length, adds_start)
        return prepare_scoring(*ids, params, self._limits)

    async def _likelihood(self, text: ScoredText) -> Likelihood:
        usage, length = _Cost(), len(text.continuation)
        token_logprobs, is_greedy = None, None
        async with self._cluster.admin.gate.held_open():
            weight_version = self._cluster.admin.ledger.version
            if text.estimated:
                logprob = await self._estimate(text, usage)
            else:
                scores = await self._token_scores(text, usage)
                by_offset = dict(zip(sorted(text.params.masked or range(length)), scores, strict=True))
                token_logprobs = [by_offset[offset].logprob for offset in text.params.masked or by_offset]
                logprob = math.fsum(token_logprobs)
                is_greedy = all(score.logprob >= score.top[0][1] for score in scores)
        return Likelihood(
            logprob=logprob,
            token_logprobs=token_logprobs,
            is_greedy=is_greedy,
            prompt_token_ids=text.prompt,
            continuation_token_ids=text.continuation,
            forward_passes=usage.passes,
            cached_tokens=usage.cached_tokens,
            weight_version=weight_version,
        )

    async def _token_scores(self, text: ScoredText, usage: _Cost) -> list[TokenScore]:
        """Those of a text that needs no estimate, from left to right."""
        [offsets] = text.maskings()
        return await self._run(text, offsets, Siblings(), usage)

    async def _estimate(self, text: ScoredText, usage: _Cost) -> float:
        length, siblings = len(text.continuation), Siblings()
        quick = length * (text.params.samples or _AT_ONCE) <= _QUICK_POSITIONS
        maskings = text.maskings() if quick else await asyncio.to_thread(text.maskings)
        left, terms = iter(maskings.items()), []

        async def take_samples() -> None:
            for offsets, count in left:
                scores = await self._run(text, offsets, siblings, usage)
                terms.append(count * length / len(offsets) * math.fsum(score.logprob for score in scores))

        await gather_or_cancel(take_samples() for _ in range(min(len(maskings), _AT_ONCE)))
        return math.fsum(terms) / maskings.total()  # the sum is exact, so the samples' order does not matter

    async def _run(
        self, text: ScoredText, offsets: Sequence[int], siblings: Siblings, usage: _Cost
    ) -> list[TokenScore]:
        scores: list[TokenScore] = []
        async with self._share:
            for prompt, decoding in text.passes(offsets):
                generation = self._cluster.submit(prompt, decoding, Ticket(siblings, admitted=True))
                try:
                    await generation.finished()
                finally:
                    generation.cancel()
                [update] = [update async for update in generation]
                assert update.scores is not None and decoding.scoring is not None
                scores += [update.scores[offset] for offset in decoding.scoring.offsets]
                usage.passes += 1
                usage.cached_tokens += generation.cached_tokens
        return scores


def _is_several(value: Any) -> bool:
    """Whether it is a list of texts or of lists, and not one text or one list of numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return isinstance(value, list | tuple) and bool(value) and not isinstance(value[0], Integral | float)
