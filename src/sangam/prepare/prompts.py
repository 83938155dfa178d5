"""Turns prompts, chats and texts with gaps into token ids, without holding up the event loop."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import takewhile
from numbers import Integral
from typing import Any, TypeVar

from sangam.core.errors import RequestError
from sangam.core.request.state import MASKED
from sangam.prepare.chats import chat_options, turns_of, with_effort
from sangam.prepare.grammar.tools import ToolUse, plainly_shown, tool_use_of
from sangam.text.call_forms import JSON_CALLS, CallForm
from sangam.text.chat import Message
from sangam.text.checks import check_unicode, quote
from sangam.text.tokenizer import LONG_TEXT_CHARS, Tokenizer
from sangam.text.vocabulary import Vocabulary
from sangam.validation.prompts import Chat, Infill, ReasoningEffort

T = TypeVar("T")

MAX_TEXT_CHARS = 2**20  # bounds the memory of encoding, even where no context length does
MAX_DECODED_BYTES = 2**22  # one token id can spell a hundred
_CHARS_PER_MESSAGE = 64  # about what a template adds
_CHARS_PER_PART = 4  # take about as long to encode as a message or a part of one takes to join


def split_prompts(prompts: object) -> list[object]:
    """One prompt is text or a list of token ids; several are a list of those."""
    if hasattr(prompts, "tolist"):  # an array or a tensor
        prompts = prompts.tolist()
    if isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], Integral)):
        return list(prompts)
    return [prompts]


def _count_parts(chat: Chat) -> int:
    lists = (
        message.get(key) for message in chat.messages[:LONG_TEXT_CHARS] for key in ("content", "tool_calls")
    )
    return len(chat.messages) + sum(len(parts) for parts in lists if isinstance(parts, list))


def _characters_of(turn: Message) -> int:
    return len(turn.content) + sum(len(str(detail)) for detail in turn.details.values())


class PromptEncoder:
    """Encodes and decodes with the model's tokenizer, in a thread if the text is long.

    A method with `max_tokens` refuses, without encoding it, a text that is too long to fit in so many.
    """

    def __init__(self, vocabulary: Vocabulary, reasoning_effort: ReasoningEffort | None = None) -> None:
        """`reasoning_effort` is for chats that give none."""
        self._vocabulary, self._reasoning_effort = vocabulary, reasoning_effort
        # Few threads, because encoding takes a hundred times the memory of its text.
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="sangam-tokenizer")

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def encode(
        self,
        prompts: list[object],
        max_tokens: int | None = None,
        param: str = "prompt",
        add_special_tokens: bool = True,
    ) -> list[list[int]]:
        """Token ids are taken as they are: only text gets special tokens."""
        size = sum(len(prompt) for prompt in prompts if isinstance(prompt, str | list | tuple))
        return await self._run(
            size, lambda: [self._encode_one(one, max_tokens, param, add_special_tokens) for one in prompts]
        )

    async def encode_suffix(self, text: str, max_tokens: int, param: str = "suffix") -> list[int]:
        check_unicode(text, param)
        tokenizer = self._tokenizer_for(param, len(text), max_tokens)
        return await self._run(len(text), lambda: tokenizer.encode_continuation(text))

    def missing_special_tokens(self, token_ids: list[int]) -> tuple[list[int], list[int]]:
        return self._tokenizer_for("prompt").missing_special_tokens(token_ids)

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        start, end = self.missing_special_tokens(token_ids)
        return start + token_ids + end

    def call_form(self, tools: bool = True) -> CallForm:
        return self._tokenizer_for("messages").template_for(tools).call_form

    def tool_use_of(self, chat: Chat) -> ToolUse | None:
        """How a chat's prompt offers its tools, if nothing else constrains the reply."""
        return tool_use_of(chat, None, self.call_form(), self._vocabulary.thought_form)

    async def encode_chat(
        self, messages: Any, max_tokens: int | None = None, tool_use: ToolUse | None = None
    ) -> list[int]:
        """`messages` is a `Chat`, or a list of messages."""
        chat = messages if isinstance(messages, Chat) else Chat(messages=messages)
        options = chat_options(with_effort(chat, self._reasoning_effort), tool_use)
        spell_calls = self.call_form(tools=bool(options.tools)) is JSON_CALLS

        def join() -> tuple[list[Message], int]:
            turns = turns_of(chat.messages, spell_calls)
            return turns, sum(map(_characters_of, turns)) + options.user_characters()

        turns, characters = await self._run(_CHARS_PER_PART * _count_parts(chat), join)
        tokenizer = self._tokenizer_for("messages", characters, max_tokens)
        size = characters + _CHARS_PER_MESSAGE * len(turns)
        try:
            return await self._run(size, lambda: tokenizer.encode_chat(turns, options))
        except RequestError:
            if not options.tools:
                raise
        plain = replace(options, tools=list(map(plainly_shown, options.tools)))
        return await self._run(size, lambda: tokenizer.encode_chat(turns, plain))

    async def tokenize_chat(self, chat: Chat) -> list[int]:
        """A chat's whole prompt, with its tools and any added special tokens."""
        token_ids = await self.encode_chat(chat, None, await asyncio.to_thread(self.tool_use_of, chat))
        return self.with_special_tokens(token_ids) if chat.add_special_tokens else token_ids

    async def encode_infill(self, parts: Any, max_tokens: int, add_special_tokens: bool = True) -> list[int]:
        """Token ids with MASKED in the gaps. They start with a token, as the prompt cannot be empty."""
        parsed = Infill(infill=parts).infill
        texts = "".join(part for part in parsed if isinstance(part, str))
        check_unicode(texts, "infill")
        if sum(part for part in parsed if isinstance(part, int)) > max_tokens:
            raise RequestError(
                f"the gaps of `infill` exceed the maximum context length of {max_tokens} tokens",
                "infill",
                "context_length_exceeded",
            )
        tokenizer = self._tokenizer_for("infill", len(texts), max_tokens)

        def work() -> list[int]:
            ids: list[int] = []
            for part in parsed:
                encode = tokenizer.encode_continuation if ids else tokenizer.encode
                ids += encode(part) if isinstance(part, str) else [MASKED] * part
            if add_special_tokens:
                ids = tokenizer.missing_special_tokens(ids)[0] + ids
            return self.start_of_text() + ids if ids[0] == MASKED else ids

        return await self._run(len(texts), work)

    async def opening_of(self, parts: Sequence[object], skip_special: bool = True) -> str:
        """The text before an infill's first gap, as its reply shows it."""
        tokenizer = self._tokenizer_for("infill")
        text = "".join(map(str, takewhile(lambda part: isinstance(part, str), parts)))
        return await self._run(
            len(text), lambda: tokenizer.spell(tokenizer.encode_continuation(text), skip_special)
        )

    def start_of_text(self) -> list[int]:
        """Stands for the prompt of a text that begins with a gap."""
        tokenizer = self._tokenizer_for("prompt")
        start = tokenizer.encode_continuation(tokenizer.named_tokens.get("bos_token", ""))
        return start or list(self._vocabulary.stop_ids[:1])

    async def decode(self, token_ids: object, param: str = "tokens", room: int = MAX_DECODED_BYTES) -> str:
        """`room` is what the request's other prompts have left of the limit."""
        tokenizer = self._tokenizer_for("tokens")
        if not isinstance(token_ids, list | tuple):
            raise RequestError(f"`tokens` must be a list of token ids, not {quote(token_ids)}", "tokens")

        def work() -> str:
            checked = self._check_ids(token_ids, "tokens")
            if sum(len(tokenizer.to_bytes([one], False)) * n for one, n in Counter(checked).items()) > room:
                raise RequestError(f"`{param}` asks for more than {MAX_DECODED_BYTES} bytes of text", param)
            return tokenizer.decode(checked)

        return await self._run(len(token_ids), work)

    async def _run(self, size: int, work: Callable[[], T]) -> T:
        if size <= LONG_TEXT_CHARS:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def _encode_one(self, prompt: object, max_tokens: int | None, param: str, special: bool) -> list[int]:
        if isinstance(prompt, str):
            check_unicode(prompt, param)
            token_ids = self._tokenizer_for(param, len(prompt), max_tokens).encode(prompt)
            return self.with_special_tokens(token_ids) if special else token_ids
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, list | tuple):
            raise RequestError(f"`{param}` must be text or a list of token ids, not {quote(prompt)}", param)
        return self._check_ids(prompt, param)

    def _check_ids(self, token_ids: Sequence[Any], param: str) -> list[int]:
        size = self._vocabulary.size
        for token in token_ids:
            whole = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
            if not (whole and 0 <= token < size):
                raise RequestError(
                    f"`{param}` must hold token ids from 0 to {size - 1}, not {quote(token)}", param
                )
        return list(map(int, token_ids))

    def _tokenizer_for(self, param: str, characters: int = 0, max_tokens: int | None = None) -> Tokenizer:
        tokenizer = self._vocabulary.tokenizer
        if tokenizer is None:
            raise RequestError(
                "this model has dummy weights and no tokenizer, so it takes only prompts of token ids", param
            )
        if max_tokens is not None and characters > max_tokens * tokenizer.longest_token:
            raise RequestError(
                f"the prompt is too long: its {characters} characters cannot fit the maximum context "
                f"length of {max_tokens} tokens",
                param,
                "context_length_exceeded",
            )
        if characters > MAX_TEXT_CHARS:
            raise RequestError(f"`{param}` has {characters} characters; the limit is {MAX_TEXT_CHARS}", param)
        return tokenizer
