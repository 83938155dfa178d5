"""Compiles grammars for a model's vocabulary. The front process checks them, and each worker follows them."""

import contextlib
import threading
from collections.abc import Callable

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from sangam.core.errors import RequestError
from sangam.core.request.state import RequestState
from sangam.text.grammar_position import GrammarPosition
from sangam.text.lru import LRUCache, grammar_size
from sangam.text.tokenizer import Tokenizer
from sangam.text.trial import cause_of
from sangam.text.vocabulary import Vocabulary

_KEPT_CHARS = 2**22  # of compiled grammars, which can take 250 bytes for each


class Grammars:
    """A thread-safe cache of compiled grammars. Compiling can take a second, but lets other threads run."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        """`vocabulary` is called by `prepare`, or for the first grammar."""
        self._vocabulary = vocabulary
        self._tokens: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled: LRUCache[str, LLMatcher] = LRUCache(_KEPT_CHARS, grammar_size)

    def compile(self, grammar: str) -> LLMatcher:
        with self._lock:
            compiled = self._compiled.get(grammar)
        if compiled is None:
            compiled = LLMatcher(self._indexed(), LLMatcher.grammar_from_lark(grammar), log_level=0)
            with self._lock:
                self._compiled.add(grammar, compiled)
        return compiled

    def matcher(self, grammar: str) -> LLMatcher:
        """A matcher at the grammar's start. A faulty grammar gives one that accepts nothing."""
        compiled = self.compile(grammar)
        with self._lock:
            return compiled.deep_copy()

    def position_of(self, state: RequestState) -> GrammarPosition | None:
        """The place just after the request's final tokens, if it has a grammar."""
        if (grammar := state.decoding.grammar) is None:
            return None
        position = GrammarPosition(self.matcher(grammar), state.decoding.stop_ids)
        position.consume(state.canvas[: state.settled])
        return position

    def has_compiled(self, grammar: str) -> bool:
        with self._lock:
            return self._compiled.get(grammar) is not None

    def check(self, grammar: str, param: str) -> None:
        matcher = self.matcher(grammar)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"`{param}` cannot be enforced: {cause_of(matcher)}", param)

    def prepare(self) -> None:
        """Index the vocabulary now. That blocks every thread for a while, so do it before serving."""
        with contextlib.suppress(Exception):  # a model that allows no grammar can still do the rest
            self._indexed()

    def _indexed(self) -> LLTokenizer:
        with self._lock:
            if self._tokens is None:
                self._tokens = LLTokenizer(TokenizerWrapper(_GrammarTokens(self._vocabulary())))
            return self._tokens


class _GrammarTokens:
    """The vocabulary as llguidance reads it. No grammar matches a token that a reply's text leaves out."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        assert vocabulary.tokenizer is not None
        self._tokenizer: Tokenizer = vocabulary.tokenizer
        self.eos_token_id = vocabulary.stop_ids[0]
        spelled = [self._tokenizer.to_bytes([token], skip_special=True) for token in range(vocabulary.size)]
        unspoken = {vocabulary.mask_id, *vocabulary.stop_ids}
        self.special_token_ids = [
            token for token, text in enumerate(spelled) if not text or token in unspoken
        ]
        for token in self.special_token_ids:
            spelled[token] = b"<[%d]>" % token
        self.tokens = spelled
        self._single_bytes = {text[0]: token for token, text in enumerate(spelled) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        token_ids = self._tokenizer.encode_continuation(text.decode())
        if b"".join(self.tokens[token] for token in token_ids) == text:
            return token_ids
        return [self._single_bytes[byte] for byte in text]  # it was normalized, or spells a special token
