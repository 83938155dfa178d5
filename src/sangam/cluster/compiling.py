"""Holds a request's commands back while its grammar compiles, so that no other request waits for that."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable

from sangam.core.messages import Command, Decode, Fetch, Prefill, Release
from sangam.text.grammar import Grammars


class CompileFirst:
    """Passes commands on to the worker's loop once their grammars have compiled, each request's in order."""

    def __init__(self, grammars: Grammars, deliver: Callable[[Command], None]) -> None:
        self._grammars, self._deliver = grammars, deliver
        self._queue: queue.SimpleQueue[Prefill | Fetch | Decode | Release | Callable[[], None]] = (
            queue.SimpleQueue()
        )
        self._held: Counter[int] = Counter()  # commands, by request
        self._released: set[tuple[int, int]] = set()  # the request and attempt of each held `Release`
        self._lock = threading.Lock()
        self._began: float | None = None
        threading.Thread(target=self._run, name="sangam-grammar", daemon=True).start()

    @property
    def seconds(self) -> float:
        """How long the grammar in hand has taken so far."""
        began = self._began
        return 0.0 if began is None else time.monotonic() - began

    def put(self, command: Command) -> None:
        if isinstance(command, Prefill | Fetch | Decode | Release):
            grammar = _grammar_of(command)
            is_new = grammar is not None and not self._grammars.has_compiled(grammar)
            with self._lock:
                if is_new or command.request in self._held:
                    self._held[command.request] += 1
                    if isinstance(command, Release):
                        self._released.add((command.request, command.attempt))
                    self._queue.put(command)
                    return
        self._deliver(command)

    def after_held(self, action: Callable[[], None]) -> None:
        """Call `action` once every command so far has been passed on."""
        self._queue.put(action)

    def _run(self) -> None:
        while True:
            if callable(command := self._queue.get()):
                command()
                continue
            attempt = (command.request, command.attempt)
            if isinstance(command, Release):
                self._released.discard(attempt)
            if not (isinstance(command, Prefill) and attempt in self._released):  # or nobody wants it now
                if (grammar := _grammar_of(command)) is not None:
                    self._began = time.monotonic()
                    self._grammars.compile(grammar)
                    self._began = None
                self._deliver(command)
            with self._lock:
                self._held -= Counter([command.request])


def _grammar_of(command: Prefill | Fetch | Decode | Release) -> str | None:
    return None if isinstance(command, Release) else command.state.decoding.grammar
