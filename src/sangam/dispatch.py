"""Prepares requests and starts their choices in the cluster, within the limits of its queue."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from sangam.cluster.cluster import Ticket
from sangam.cluster.generation import Generation
from sangam.core.errors import OverloadedError, RequestError, RequestTimeoutError
from sangam.core.request.decoding import Decoding
from sangam.core.request.state import RequestState
from sangam.core.routing.rounds import Siblings
from sangam.core.settings import Settings
from sangam.likelihood import Scorer
from sangam.loading import LoadedModel
from sangam.prepare.decoding import Limits
from sangam.prepare.defaults import Defaults
from sangam.prepare.preparer import Preparer
from sangam.prepare.request import GenerationRequest, PreparedChoice
from sangam.replies import Choice, Reply, Submission, gather_or_cancel


class Dispatcher:
    """It is made once the workers are up, since they set the `limits`."""

    def __init__(self, model: LoadedModel, settings: Settings, defaults: Defaults, limits: Limits) -> None:
        self._model, self._settings, self._admin = model, settings, model.cluster.admin
        self.scorer = Scorer(model.cluster, model.encoder, limits, defaults.alone, settings)
        self.preparer = Preparer(
            model.vocabulary, model.encoder, model.grammars, defaults, limits, settings.max_pending
        )
        self._slots = asyncio.Semaphore(settings.max_pending)

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = self._model.cluster.status()
        status["pending"] += self.preparer.compile_queue.requests
        return status

    async def begin(self, requests: Sequence[GenerationRequest]) -> Submission:
        """Start every choice of the requests, or none of them."""
        ticket = Ticket(Siblings(), arrived=time.monotonic())
        choices = await self._prepare(requests, at_once=True)
        await self._admin.gate.enter()
        submission = Submission()
        try:
            for index, prepared in enumerate(choices):
                submission.choices.append(self._start_choice(index, prepared, ticket))
        except BaseException as error:
            submission.cancel()
            if isinstance(error, OverloadedError):
                first, several = requests[0], (choices[0].params.n or 1) > 1
                self._require_admissible(len(choices), first.names.get("n", "n") if several else first.form)
            raise
        return submission

    async def answer_all(self, requests: Sequence[GenerationRequest]) -> list[Reply]:
        """Every choice's whole reply. A long list waits here rather than overflowing the queue."""
        siblings, next_in_line = Siblings(), asyncio.Lock()

        async def answer(index: int, prepared: PreparedChoice) -> Reply:
            async with next_in_line:  # so that calls take turns
                await self._slots.acquire()
            with ExitStack() as stack:
                stack.callback(self._slots.release)
                await self._admin.gate.enter(admitted=True)
                choice = self._start_choice(
                    index, prepared, Ticket(siblings, time.monotonic(), admitted=True)
                )
                stack.callback(choice.cancel)
                return await choice.whole()

        choices = await self._prepare(requests, at_once=False)
        return await gather_or_cancel(answer(index, prepared) for index, prepared in enumerate(choices))

    async def _prepare(self, requests: Sequence[GenerationRequest], at_once: bool) -> list[PreparedChoice]:
        choices, timeout = [], self._settings.request_timeout
        try:
            for request in requests:
                async with asyncio.timeout(timeout):
                    choices += await self.preparer.prepare(request, at_once)
        except TimeoutError:
            raise RequestTimeoutError(
                f"the request took more than {timeout:g} s (--request-timeout) before it could start"
            ) from None
        return choices

    def _start_choice(self, index: int, prepared: PreparedChoice, ticket: Ticket) -> Choice:
        model, params = self._model, prepared.params
        if prepared.gap and prepared.gap.searched:

            def submit(prompt: list[int], decoding: Decoding, admitted: bool) -> Generation:
                return model.cluster.submit(prompt, decoding, ticket._replace(admitted=admitted))

            choice = model.filler.start(index, prepared, submit, ticket.admitted)
            self._admin.gate.hold_open_until(choice.generation.finished())
        else:
            choice = Choice(index, prepared, self._generate(prepared, ticket), model.vocabulary)
            if params.echo and params.logprobs is not None:
                choice.prompt_scores = asyncio.create_task(self.scorer.prompt_scores(prepared))
                self._admin.gate.hold_open_until(choice.prompt_scores)
        choice.weight_version = self._admin.ledger.version
        return choice

    def _generate(self, prepared: PreparedChoice, ticket: Ticket) -> Generation:
        prompt, decoding, params = prepared.prompt_ids, prepared.decoding, prepared.params
        if not decoding.max_tokens:  # only the echo is wanted
            self.scorer.require_room()
            generation = Generation(RequestState.begin(prompt, decoding), cancel=lambda: None)
            generation.state.finish_reason = "length"
            generation.end(None)
            return generation
        paced, drafts = not params.stop, bool(params.diffusing)  # a stop string seen late wastes passes
        return self._model.cluster.submit(prompt, decoding, ticket, drafts=drafts, paced=paced)

    def _require_admissible(self, choices: int, param: str) -> None:
        """Retrying is futile if the choices outnumber all slots, or overflowed a whole and idle cluster."""
        status, settings = self.status(), self._settings
        workers = status["workers"]
        whole = bool(workers) and all(worker["state"] == "ready" for worker in workers)
        idle = not (status["pending"] or status["active"])
        if (whole and idle) or choices > settings.max_pending + len(workers) * settings.max_num_seqs:
            raise RequestError(
                f"{choices} choices are more than this server can hold at once, on its workers and in its "
                f"queue of {settings.max_pending} (--max-pending): split the request",
                param,
                "too_many_choices",
            ) from None
