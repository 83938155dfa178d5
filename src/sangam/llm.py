"""`LLM`: the blocking face of `AsyncLLM`."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar, overload

from sangam.async_llm import AsyncLLM, Conversation, ParamsForEach, Prompt
from sangam.cluster.weights.admin import PauseMode
from sangam.cluster.weights.messages import Tag
from sangam.cluster.weights.named_tensors import NewWeights, by_name
from sangam.core.errors import UnavailableError
from sangam.likelihood import Likelihood
from sangam.params import SamplingParams
from sangam.replies import Reply
from sangam.text.tokenizer import Tokenizer

T = TypeVar("T")


class LLM:
    """Starts the workers and returns once they can answer. It takes the arguments of `AsyncLLM`.

    The workers stop on `close`, at the end of a `with` block, or when the object or the program goes.
    """

    def __init__(self, model: str | os.PathLike[str] = "demo", **options: Any) -> None:
        self._llm = AsyncLLM(model, **options)
        self._llm.load()  # on the caller's thread, where Ctrl-C can interrupt a download
        self._loop = LoopThread(self._llm.close)
        self._finalizer = weakref.finalize(self, self._loop.close)
        try:
            self._loop.call(self._llm.start)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, prompts: Prompt | Sequence[Prompt], params: ParamsForEach = None) -> list[Reply]:
        """Continue raw prompts, of text or token ids. `params` is one for all, or one for each."""
        return self._loop.call(self._llm.generate, prompts, params)

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: ParamsForEach = None,
        **options: Any,
    ) -> list[Reply]:
        """Answer one conversation or a list of them. `options`, such as `tools`, are `AsyncLLM.chat`'s."""
        return self._loop.call(partial(self._llm.chat, **options), conversations, params)

    def encode_chat(self, conversation: Conversation, **options: Any) -> list[int]:
        """The prompt's token ids, as `chat` makes them with these `options`."""
        return self._loop.call(partial(self._llm.encode_chat, **options), conversation)

    def infill(self, parts: Sequence[str | int], params: SamplingParams | None = None) -> list[Reply]:
        """Fill the gaps in one text, given as in ["Dear", 4, ", thanks for", 16, "."]."""
        return self._loop.call(self._llm.infill, parts, params)

    @overload
    def likelihood(self, prompt: Prompt, continuation: Prompt, **options: Any) -> Likelihood: ...

    @overload
    def likelihood(
        self, prompt: Prompt | Sequence[Prompt], continuation: Sequence[Prompt], **options: Any
    ) -> list[Likelihood]: ...

    def likelihood(self, prompt: Any, continuation: Any, **options: Any) -> Any:
        """Score a continuation after a prompt, or lists of them. `options` are `AsyncLLM.likelihood`'s."""
        return self._loop.call(partial(self._llm.likelihood, **options), prompt, continuation)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None for dummy weights that came without one."""
        return self._llm.tokenizer

    @property
    def weight_version(self) -> str:
        return self._llm.weight_version

    def update_weights(self, weights: NewWeights, weight_version: str | int | None = None) -> str:
        """Serve those of a folder, or tensors by name, once the running requests end. Returns the version."""
        # A generator runs here, since it may gather shards on this thread's device.
        given = weights if isinstance(weights, str | os.PathLike) else by_name(weights)
        return self._loop.call(self._llm.update_weights, given, weight_version)

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Give the GPU's memory back. Level 1 keeps the weights on the host, and level 2 drops them."""
        self._loop.call(self._llm.sleep, level, mode)

    def wake_up(self, tags: list[Tag] | None = None) -> None:
        """Take the memory again: all of it, or only that of "weights" or "kv_cache"."""
        self._loop.call(self._llm.wake_up, tags)

    def close(self) -> None:
        self._finalizer()


class LoopThread:
    """An event loop of our own, since the caller may have none or, in a notebook, a busy one."""

    def __init__(self, clean_up: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._stopped = False
        self._reason = "the model has been closed"
        self._calls: set[Future[Any]] = set()
        self._lock = threading.Lock()  # no call may reach the loop after the order to stop
        self._owner = os.getpid()
        self._thread = threading.Thread(target=self._run, args=(clean_up,), name="sangam-loop", daemon=True)
        self._thread.start()

    def call(self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> T:
        with self.started(function, *arguments) as future:
            return future.result()

    @contextmanager
    def started(
        self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: object
    ) -> Iterator[Future[T]]:
        if os.getpid() != self._owner:
            raise UnavailableError("an LLM cannot be used in a forked process: make one there")
        with self._lock:
            if self._stopped:
                raise UnavailableError(self._reason)
            future = asyncio.run_coroutine_threadsafe(function(*arguments), self._loop)
            self._calls.add(future)
        try:
            yield future
        except CancelledError:
            raise UnavailableError(self._reason) from None
        finally:
            future.cancel()  # after Ctrl-C, the requests must not run on
            self._calls.discard(future)

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked child inherits the exit hook, but not the workers
            return
        with self._lock:
            if not self._stopped:
                self._stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)
        if threading.current_thread() is not self._thread:  # the garbage collector runs on any thread
            self._thread.join()

    def _run(self, clean_up: Callable[[], Coroutine[Any, Any, None]]) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.run(self._stopping.wait())
            except BaseException as error:
                with self._lock:
                    self._stopped, self._reason = True, f"the model's event loop has died: {error!r}"
                for future in self._calls.copy():  # the loop may be past answering them
                    future.cancel()
                raise
            finally:
                runner.run(clean_up())
