"""Holds a request's commands back while its grammar compiles, so that no other request waits for that."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from sangam.core.messages import Command, Decode, Fetch, Prefill, Release


class CompileFirst:
    """Passes commands on. Those of one request keep their order."""

    def __init__(self, compile: Callable[[str], object], deliver: Callable[[Command], None]) -> None:
        self._compile, self._deliver = compile, deliver
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sangam-grammar")
        self._held: Counter[int] = Counter()  # commands, by request
        self._lock = threading.Lock()

    def put(self, command: Command) -> None:
        if isinstance(command, Prefill | Fetch | Decode | Release):
            grammar = None if isinstance(command, Release) else command.state.decoding.grammar
            with self._lock:
                if grammar is not None or command.request in self._held:
                    self._held[command.request] += 1
                    self._thread.submit(self._pass_on, command, command.request, grammar)
                    return
        self._deliver(command)

    def _pass_on(self, command: Command, request: int, grammar: str | None) -> None:
        try:
            if grammar is not None:
                self._compile(grammar)
        finally:
            self._deliver(command)
            with self._lock:
                self._held -= Counter([request])
