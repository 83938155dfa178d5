"""Sends each grammar to a worker once. On the wire, commands carry a short key in place of its text."""

import itertools
from dataclasses import replace
from typing import TypeVar

from sangam.cluster.messages import NewGrammar
from sangam.core.messages import Decode, Fetch, Prefill
from sangam.text.lru import LRUCache, grammar_size

T = TypeVar("T")

MAX_KEPT_CHARS = 2**25  # on a worker: 64 of the largest grammars


class SentGrammars:
    """The front process's record of the grammars that one worker holds. It decides which are forgotten."""

    def __init__(self) -> None:
        self._keys: LRUCache[str, str] = LRUCache(MAX_KEPT_CHARS, grammar_size)
        self._numbers = itertools.count()

    def shorten(self, message: object) -> list[object]:
        """The messages to send in place of this one."""
        if not isinstance(message, Prefill | Fetch | Decode) or not (text := message.state.decoding.grammar):
            return [message]
        if (key := self._keys.get(text)) is not None:
            return [_with_grammar(message, key)]
        key = str(next(self._numbers))
        return [NewGrammar(key, text, forget=self._keys.add(text, key)), _with_grammar(message, key)]


class ReceivedGrammars:
    """A worker's one copy of each grammar, which all its requests share."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def add(self, new: NewGrammar) -> None:
        for key in new.forget:
            del self._texts[key]
        self._texts[new.key] = new.text

    def restore(self, command: T) -> T:
        if isinstance(command, Prefill | Fetch | Decode) and (key := command.state.decoding.grammar):
            command.state.decoding = replace(command.state.decoding, grammar=self._texts[key])
        return command


def _with_grammar(command: Prefill | Fetch | Decode, key: str) -> Prefill | Fetch | Decode:
    decoding = replace(command.state.decoding, grammar=key)
    return replace(command, state=replace(command.state, decoding=decoding))
