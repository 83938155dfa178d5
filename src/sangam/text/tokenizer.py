"""A checkpoint's tokenizer: prompts and chats to token ids, and token ids to bytes."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers

from sangam.core.errors import ConfigError, RequestError
from sangam.models.files import read_optional_json
from sangam.models.spec import NO_MASK
from sangam.text import files
from sangam.text.calls import MARKERS
from sangam.text.chat import CHATML_TEMPLATE, CHATML_TOKENS, PLAIN_CHAT, ChatOptions, ChatTemplate, Message
from sangam.text.spelling import spelling_of, without_prefix_space

# Above this, encoding is worth another thread.
LONG_TEXT_CHARS = 2048


class Tokenizer:
    """A model's tokenizer with its chat templates. It is safe to use from several threads at once."""

    def __init__(
        self,
        folder: Path,
        mask_id: int = NO_MASK,
        variables: Mapping[str, object] | None = None,
        chat_template: str | None = None,
    ) -> None:
        """`chat_template` replaces the folder's own. `variables` go to it, unless a request sets them."""
        self._variables = dict(variables or {})
        config = read_optional_json(folder / "tokenizer_config.json")
        self._backend = files.read_backend(folder, config)
        if (spelling := spelling_of(self._backend)) is None:
            raise ConfigError(
                f"{folder / 'tokenizer.json'} is not a byte-level tokenizer, nor a BPE with byte fallback: "
                "Sangam reads only those"
            )
        self._spelling = spelling
        vocab: dict[str, int] = self._backend.get_vocab()
        if not vocab:
            raise ConfigError(f"the tokenizer in {folder} has no tokens")
        self.size = max(vocab.values()) + 1
        self.longest_token = max(map(len, vocab))  # in bytes, and so at least in characters
        self.named_tokens = files.read_named_tokens(folder, config)

        self._start_ids, self._end_ids = files.read_start_and_end(folder, config, self._backend)
        # These count as special whatever their flags, or a message could spell SDAR's mask.
        added = self._backend.get_added_tokens_decoder()
        for token_id in (*self._start_ids, *self._end_ids, *([mask_id] if mask_id in added else [])):
            self._backend.add_special_tokens([added.get(token_id) or self._backend.id_to_token(token_id)])
        added = dict(sorted(self._backend.get_added_tokens_decoder().items()))
        self._special = {token_id: token.content for token_id, token in added.items() if token.special}
        self._silent = {token_id: token for token_id, token in self._special.items() if token not in MARKERS}
        self._bytes = {token_id: spelling.of_added_token(token.content) for token_id, token in added.items()}
        # Clones, since switching one tokenizer's options to and fro would race.
        self._continuing_backend = without_prefix_space(self._backend)
        self._literal_backend = without_prefix_space(self._backend)
        self._literal_backend.encode_special_tokens = True
        # Stands in for a special token in a message. It survives normalizing, and cannot be guessed.
        self._marker = f"\ue000{secrets.randbits(64)}\ue000"

        source = chat_template or files.read_chat_template(folder, config)
        if source is None and all(token in vocab for token in CHATML_TOKENS):
            source = CHATML_TEMPLATE
        self.chat_template = source
        self._template = None if source is None else ChatTemplate(source, self.named_tokens)
        for_tools = None if chat_template else files.read_chat_template(folder, config, "tool_use")
        self._tool_template = ChatTemplate(for_tools, self.named_tokens) if for_tools else self._template

    def template_for(self, tools: bool) -> ChatTemplate:
        """The template of a chat that offers tools, or of one that does not."""
        if (template := self._tool_template if tools else self._template) is None:
            raise RequestError(
                "this model has no chat template: send a raw prompt, or serve it with --chat-template",
                "messages",
            )
        return template

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def encode(self, text: str) -> list[int]:
        """Encode a raw prompt, in which special tokens count as such. No token is added."""
        return _encode(self._backend, text)

    def encode_continuation(self, text: str) -> list[int]:
        """Like `encode`, for text that follows other text: SentencePiece's leading space is not added."""
        return _encode(self._continuing_backend, text)

    def missing_special_tokens(self, token_ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """What `add_special_tokens` puts before and after these tokens, unless it is there already."""
        start, end = self._start_ids, self._end_ids
        has_start, has_end = list(token_ids[: len(start)]) == start, list(token_ids[-len(end) :]) == end
        return [] if has_start else start.copy(), [] if has_end else end.copy()

    def encode_chat(self, messages: list[Message], options: ChatOptions = PLAIN_CHAT) -> list[int]:
        """Encode a chat. Only the template can write special tokens: in a message they stay text.

        The assistant's messages keep their MARKERS, as the model wrote them.
        """
        template = self.template_for(bool(options.tools))
        hidden = [
            Message(
                turn.role,
                self._hide(turn.content, self._silent if turn.role == "assistant" else self._special),
                self._hide_within(turn.details),
            )
            for turn in messages
        ]
        variables = self._variables | self._hide_within(options.variables)
        options = replace(options, tools=self._hide_within(options.tools), variables=variables)
        text = template.render(hidden, options, end_marker=f"{self._marker}end")
        token_ids = self.encode(text)
        if self._marker not in text:
            return token_ids
        restored: list[int] = []
        for special, run in groupby(token_ids, self._special.__contains__):
            if special:
                restored += run
            else:
                restored += _encode(self._literal_backend, self._restore_special_tokens(self.spell(run)))
        return restored

    def decode(self, token_ids: Iterable[int], skip_special: bool = False) -> str:
        """The whole text that the tokens encode: SentencePiece's leading space is dropped."""
        text = self.spell(token_ids, skip_special)
        return text.removeprefix(" ") if self._spelling.strips_space else text

    def spell(self, token_ids: Iterable[int], skip_special: bool = False) -> str:
        """What the tokens add to the text before them."""
        return self.to_bytes(token_ids, skip_special).decode(errors="replace")

    def to_bytes(self, token_ids: Iterable[int], skip_special: bool) -> bytes:
        """The UTF-8 that the tokens spell, which may end within a character. MARKERS are never skipped."""
        known, skipped = self._bytes, self._silent if skip_special else ()
        return b"".join([known.get(one) or self._token_bytes(one) for one in token_ids if one not in skipped])

    def _token_bytes(self, token_id: int) -> bytes:
        if token_id not in self._bytes:
            token: str = self._backend.id_to_token(token_id) or ""  # a model has more rows than tokens
            self._bytes[token_id] = self._spelling.of_token(token)
        return self._bytes[token_id]

    def _hide(self, text: str, tokens: Mapping[int, str]) -> str:
        for token_id, token in tokens.items():
            if token in text:
                text = text.replace(token, f"{self._marker}{token_id}\ue000")
        return text

    def _hide_within(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._hide_within(key): self._hide_within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide_within(item) for item in value]
        return self._hide(value, self._special) if isinstance(value, str) else value

    def _restore_special_tokens(self, text: str) -> str:
        return re.sub(f"{self._marker}([0-9]+)\ue000", lambda match: self._special[int(match[1])], text)


def _encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    if len(text) > LONG_TEXT_CHARS:  # only the batch call lets other threads run
        return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
    return list(backend.encode(text, add_special_tokens=False).ids)
