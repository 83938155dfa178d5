"""ShareGPT's conversations, and OpenAI's `messages`, as the lengths of each one's first exchange."""

import math
import os
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from sangam.bench.formats.names import key
from sangam.bench.formats.records import Record
from sangam.bench.formats.rows import LineError, Row, Trace, shown, skip_note
from sangam.core.errors import ConfigError

_TURNS = ("conversations", "conversation", "messages", "items")
_ASKERS = ("human", "user")
_ANSWERERS = ("gpt", "assistant", "chatgpt", "bing", "bard", "bot", "model")
_BYSTANDERS = ("system", "developer", "tool", "function", "functioncall", "observation")
_BYTES_IN_A_TOKEN = 4


def is_conversation(record: dict[str, Any]) -> bool:
    return isinstance(_field(record, _TURNS), list)


def read_conversations(records: Iterable[Record], tokenizer: str | None, limit: int | None) -> Trace:
    """Stops after `limit` requests, because tokenizing the whole of ShareGPT takes minutes."""
    count = _estimate if tokenizer is None else _counter(tokenizer)
    rows, unanswered = [], []
    for number, (line, record) in enumerate(records, 1):
        try:
            exchange = _first_exchange(_field(record, _TURNS))
        except ConfigError as error:
            raise LineError(line, f"conversation {number}: {error}") from None
        if exchange is None:
            unanswered.append(line)
            continue
        prompt_tokens, output_tokens = (max(count(text), 1) for text in exchange)
        rows.append(Row(0.0, prompt_tokens, output_tokens))
        if len(rows) == limit:
            break
    notes = ["Each conversation gives one request: its first question and the reply."]
    if tokenizer is None:
        notes.append(f"Lengths are estimated at {_BYTES_IN_A_TOKEN} bytes a token; --tokenizer counts them.")
    notes += skip_note(unanswered, "no question in it has a reply")
    return Trace(rows, timed=False, skipped=len(unanswered), notes=notes)


def _first_exchange(turns: object) -> tuple[str, str] | None:
    """All that comes before the first reply to a question, and that reply."""
    if not isinstance(turns, list):
        raise ConfigError("it has no list of turns, such as `conversations`")
    before: list[str] = []
    asked = False
    for turn in turns:
        if not isinstance(turn, dict):
            raise ConfigError(f"a turn must be an object with `from` and `value`, not {shown(turn)}")
        named = _field(turn, ("from", "role"))
        speaker = key(named) if isinstance(named, str) else None
        if speaker not in _ASKERS + _ANSWERERS + _BYSTANDERS:
            raise ConfigError(f"a turn must be from human, gpt or system, not {shown(named)}")
        if not (text := _text(turn)).strip():
            continue
        if asked and speaker in _ANSWERERS:
            return "\n".join(before), text
        before.append(text)
        asked = asked or speaker in _ASKERS
    return None


def _text(turn: dict[str, Any]) -> str:
    content = _field(turn, ("value", "content", "text")) or ""
    if isinstance(content, list):
        content = "\n".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in content)
    if not isinstance(content, str):
        raise ConfigError(f"a turn's value must be text, not {shown(content)}")
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return unicodedata.normalize("NFC", content.encode(errors="replace").decode())


def _field(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    folded = {name.strip().lower(): value for name, value in record.items()}
    return next((folded[name] for name in names if name in folded), None)


def _estimate(text: str) -> int:
    return math.ceil(len(text.encode()) / _BYTES_IN_A_TOKEN)


def _counter(model: str) -> Callable[[str], int]:
    from sangam.core.settings import Settings
    from sangam.models.checkpoint import names_a_folder, open_checkpoint
    from sangam.text.tokenizer import Tokenizer

    try:
        folder = Path(path := os.path.expanduser(model))
        if not names_a_folder(path):
            folder = open_checkpoint(Settings(model=model, load_format="dummy"), warn=False).folder
        tokenizer = Tokenizer(folder)
    except ConfigError as error:
        raise ConfigError(f"--tokenizer: {error}") from None
    return lambda text: len(tokenizer.encode(text))
