"""`AsyncLLM`: a model and its workers, for asyncio. The server and `LLM` are both built on it."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import fields
from hashlib import sha256
from typing import Any, Self, cast, overload

from sangam.cluster.activity import Activity
from sangam.cluster.weights.admin import Admin, PauseMode
from sangam.cluster.weights.messages import Tag
from sangam.cluster.weights.named_tensors import NewWeights, by_name
from sangam.core.errors import ConfigError, RequestError, UnavailableError
from sangam.core.settings import Settings
from sangam.dispatch import Dispatcher
from sangam.likelihood import Likelihood, Scorer
from sangam.loading import LoadedModel
from sangam.params import SamplingParams, in_terms_of_flags
from sangam.prepare.defaults import Defaults
from sangam.prepare.prompts import PromptEncoder, split_prompts
from sangam.prepare.request import GenerationRequest
from sangam.replies import Reply, Submission
from sangam.text.checks import quote
from sangam.text.tokenizer import Tokenizer
from sangam.validation.prompts import Chat

logger = logging.getLogger(__name__)

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
ParamsForEach = SamplingParams | Sequence[SamplingParams] | None

_DEMO_MAX_DEFAULT_GEN_LENGTH = 256  # the longest canvas that it was trained on


class AsyncLLM:
    """Use it in `async with`, or call `start` and `close`.

    `options` are the flags of `sangam serve` with underscores: the fields of `Settings`, and those of
    `SamplingParams`, which become the defaults of every request.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = "demo",
        *,
        max_default_gen_length: int | None = None,
        **options: Any,
    ) -> None:
        name = os.fspath(model) if isinstance(model, os.PathLike) else model
        for key in ("tokenizer", "chat_template", "sampler_file"):
            if isinstance(options.get(key), os.PathLike):
                options[key] = os.fspath(options[key])
        self.settings = Settings(model=name, **_take_fields(options, Settings))
        try:
            self.defaults = SamplingParams(**_take_fields(options, SamplingParams))
            self._defaults = Defaults(self.defaults)
        except RequestError as error:
            raise ConfigError(in_terms_of_flags(error)) from None
        if options:
            raise ConfigError(f"there is no option named {quote(next(iter(options)))}")
        if max_default_gen_length is None and name == "demo":
            max_default_gen_length = _DEMO_MAX_DEFAULT_GEN_LENGTH
        if max_default_gen_length is not None and (
            type(max_default_gen_length) is not int or max_default_gen_length < 1
        ):
            raise ConfigError(
                f"--max-default-gen-length must be a positive integer, not {quote(max_default_gen_length)}"
            )
        self._max_default_gen_length = max_default_gen_length
        self.activity = Activity()
        self._loaded: LoadedModel | None = None
        self._dispatcher: Dispatcher | None = None  # made once the workers are up
        self._starting: asyncio.Task[None] | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def load(self) -> None:
        """Fetch the model and read its tokenizer. This blocks; `start` does it in a thread if need be."""
        if self._loaded is None:
            self._loaded = LoadedModel(self.settings, self.defaults.reasoning_effort, self.activity)

    async def start(self) -> None:
        """Return once the workers can answer."""
        if self._starting or self._closed:
            raise ConfigError("an AsyncLLM can be started only once")
        self._starting = asyncio.create_task(self._start())  # a task of its own, which `close` can cancel
        try:
            await self._starting
        except asyncio.CancelledError:
            if self._closed and not ((caller := asyncio.current_task()) and caller.cancelling()):
                raise UnavailableError("the model was closed while it started") from None
            raise

    async def _start(self) -> None:
        if self._loaded is None:
            await asyncio.to_thread(self.load)
        assert self._loaded is not None
        if self.settings.model == "demo":
            logger.warning(
                "demo is a toy model. It can only 'Tell a story about Mia the cat', 'Describe Leo the fox "
                "in JSON' and fill gaps in such text. For real replies, name a real model, such as "
                "GSAI-ML/LLaDA-8B-Instruct."
            )
        defaults = self._defaults.alone, self._max_default_gen_length
        self._loaded.usable_limits(*defaults)  # before the wait for the weights
        await self._loaded.cluster.start()
        try:
            limits = self._loaded.usable_limits(*defaults)  # the KV pool may have lowered them
        except ConfigError:
            await self._loaded.cluster.close()
            raise
        self._dispatcher = Dispatcher(self._loaded, self.settings, self._defaults, limits)

    async def close(self) -> None:
        """Fail the requests that are left and stop the workers."""
        was_closed, self._closed = self._closed, True
        if self._starting and not self._starting.done():
            if not was_closed:
                self._starting.cancel()
            await asyncio.wait([self._starting])
        if self._loaded and not was_closed:
            if self._dispatcher:
                self._dispatcher.preparer.close()
            self._loaded.encoder.close()
            await self._loaded.cluster.close()

    async def wait_for_failure(self) -> None:
        """Return only if a fault in this process has ended serving for good. The log has the cause."""
        await self._running.cluster.broken.wait()

    @property
    def healthy(self) -> bool:
        return self._dispatcher is not None and not self._closed and self._running.cluster.healthy

    @property
    def max_length(self) -> int:
        """The most tokens of prompt plus canvas that fit."""
        return self._running.cluster.required.max_length

    @property
    def vocab_size(self) -> int:
        return self._running.vocabulary.size

    @property
    def only_unmasks(self) -> bool:
        """Whether, by default, a token that a pass has written never changes."""
        return self._running.method.name == "unmask" and self.defaults.editing_threshold is None

    @property
    def encoder(self) -> PromptEncoder:
        return self._running.encoder

    @property
    def scorer(self) -> Scorer:
        return self._dispatching.scorer

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None for dummy weights that came without one."""
        return self._running.vocabulary.tokenizer

    @property
    def admin(self) -> Admin:
        return self._running.cluster.admin

    @property
    def weight_version(self) -> str:
        return self.admin.ledger.version

    async def update_weights(self, weights: NewWeights, weight_version: str | int | None = None) -> str:
        """Serve those of a folder, or tensors by name, once the running requests end. Returns the version."""
        if isinstance(weights, str | os.PathLike):
            return await self.admin.update_from_folder(weights, weight_version)
        return await self.admin.update_from_tensors(by_name(weights), weight_version)

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Give the GPU's memory back. Level 1 keeps the weights on the host, and level 2 drops them."""
        await self.admin.sleep(level, mode)

    async def wake_up(self, tags: list[Tag] | None = None) -> None:
        """Take the memory again: all of it, or only that of "weights" or "kv_cache"."""
        await self.admin.wake_up(tags)

    def status(self) -> dict[str, Any]:
        """The queue and the workers, as `GET /cluster` gives them."""
        if self._loaded is None:
            return {"pending": 0, "active": 0, "workers": []}
        cluster = self._loaded.cluster
        if self._dispatcher is None or cluster.required.first is None:
            return cluster.status()
        ledger, defaults = cluster.admin.ledger, (self.defaults.given(), self._max_default_gen_length)
        served = cluster.digest, cluster.required.first.fingerprint, ledger.stamp, defaults
        fingerprint = sha256(repr(served).encode()).hexdigest()[:32]
        return self._dispatcher.status() | {"weight_version": ledger.version, "fingerprint": fingerprint}

    async def generate(self, prompts: Prompt | Sequence[Prompt], params: ParamsForEach = None) -> list[Reply]:
        """Continue raw prompts, of text or token ids. `params` is one for all, or one for each."""
        each = split_prompts(prompts)
        if isinstance(params, Sequence):
            return await self._answer_all("prompt", [[prompt] for prompt in each], params)
        return await self._answer_all("prompt", [each], params)

    async def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: ParamsForEach = None,
        **options: Any,
    ) -> list[Reply]:
        """Answer one conversation or a list of them.

        `options` are as over HTTP: `tools`, `tool_choice`, `parallel_tool_calls`, `add_generation_prompt`,
        `continue_final_message`, `chat_template_kwargs`, `reasoning_effort` and `add_special_tokens`.
        """
        several = isinstance(conversations, list | tuple) and not any(
            isinstance(item, Mapping) for item in conversations[:1]
        )
        each: Sequence[Any] = conversations if several else [conversations]
        return await self._answer_all("messages", [Chat(messages=one, **options) for one in each], params)

    async def encode_chat(self, conversation: Conversation, **options: Any) -> list[int]:
        """The prompt's token ids, as `chat` makes them with these `options`."""
        return await self.encoder.tokenize_chat(Chat(messages=cast(Any, conversation), **options))

    async def infill(self, parts: Sequence[str | int], params: SamplingParams | None = None) -> list[Reply]:
        """Fill the gaps in one text, given as in ["Dear", 4, ", thanks for", 16, "."]."""
        return await self._answer_all("infill", [parts], params)

    @overload
    async def likelihood(self, prompt: Prompt, continuation: Prompt, **options: Any) -> Likelihood: ...

    @overload
    async def likelihood(
        self, prompt: Prompt | Sequence[Prompt], continuation: Sequence[Prompt], **options: Any
    ) -> list[Likelihood]: ...

    async def likelihood(self, prompt: Any, continuation: Any, **options: Any) -> Any:
        """Score a continuation after a prompt, each as text or token ids. A list of either gives a list.

        `options` are as over HTTP: `samples`, `masked` (one list, or one for each), `cfg_scale`, `seed`,
        `block_length`, `model`, `priority`, `cache_salt` and `add_special_tokens`.
        """
        return await self.scorer.score_each(prompt, continuation, options)

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Reply, None]:
        """Continue one raw prompt, piece by piece. Closing the stream cancels the request."""
        [fields] = _fields_for_each(params, 1)
        with await self.begin(GenerationRequest("prompt", [prompt], fields, stream=True)) as submission:
            async with aclosing(submission.pieces()) as pieces:
                async for piece in pieces:
                    yield piece

    async def stream_chat(
        self, messages: Conversation, params: SamplingParams | None = None, **options: Any
    ) -> AsyncGenerator[Reply, None]:
        """Answer one conversation, piece by piece. Closing the stream cancels the request."""
        chat, [fields] = Chat(messages=cast(Any, messages), **options), _fields_for_each(params, 1)
        with await self.begin(GenerationRequest("messages", chat, fields, stream=True)) as submission:
            async with aclosing(submission.pieces()) as pieces:
                async for piece in pieces:
                    yield piece

    async def submit(
        self, prompts: list[list[int]], params: SamplingParams | None, prompt_param: str = "prompt"
    ) -> Submission:
        """`begin`, for prompts that `encoder` made."""
        groups = [[prompt] for prompt in prompts] if isinstance(params, Sequence) else [prompts]
        each = zip(groups, _fields_for_each(params, len(groups)), strict=True)
        return await self.begin(
            *(GenerationRequest(prompt_param, *one, stream=True, encoded=True) for one in each)
        )

    async def begin(self, *requests: GenerationRequest) -> Submission:
        """Start every choice of the requests, or none of them."""
        return await self._dispatching.begin(requests)

    @property
    def _running(self) -> LoadedModel:
        if self._closed:
            raise UnavailableError("the model has been closed")
        if not self._starting:
            raise UnavailableError("the model has not been started: use `async with`, or await start()")
        if self._loaded is None or self._dispatcher is None:
            raise UnavailableError("the model is still loading")
        return self._loaded

    @property
    def _dispatching(self) -> Dispatcher:
        assert self._running and self._dispatcher is not None
        return self._dispatcher

    async def _answer_all(self, form: str, prompts: Sequence[object], params: ParamsForEach) -> list[Reply]:
        each = zip(prompts, _fields_for_each(params, len(prompts)), strict=True)
        return await self._dispatching.answer_all([GenerationRequest(form, *one) for one in each])


def _fields_for_each(params: ParamsForEach, count: int) -> list[dict[str, Any]]:
    each = params if isinstance(params, Sequence) else [params or SamplingParams()] * count
    if len(each) != count or not all(isinstance(item, SamplingParams) for item in each):
        raise RequestError(f"`params` must be a SamplingParams, or a list of {count}", "params")
    return [item.given() for item in each]


def _take_fields(options: dict[str, Any], kind: type[Settings | SamplingParams]) -> dict[str, Any]:
    return {item.name: options.pop(item.name) for item in fields(kind) if item.name in options}
