"""How a vocabulary spells text: as bytes (GPT-2's way), or as SentencePiece's pieces with byte fallback."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import tokenizers

_SPACE = "\u2581"  # SentencePiece's sign for a space
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")
_SPACE_STEP = {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}
_STRIP_STEP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
# The options that put a space before a text, with the values that turn them off.
_NO_PREFIX = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}


class Spelling(NamedTuple):
    """What a tokenizer's decoder does, in a form that works on one token at a time."""

    of_token: Callable[[str], bytes]
    of_added_token: Callable[[str], bytes]
    strips_space: bool  # decoding drops a whole text's first space, which encoding put there


def spelling_of(backend: tokenizers.Tokenizer) -> Spelling | None:
    """None if the tokenizer is of neither kind, and so cannot spell every text exactly."""
    decoder = _options_of(backend.decoder) or {"type": None}
    steps = [step for step in decoder.get("decoders", [decoder]) if step["type"] != "Fuse"]
    if [step["type"] for step in steps] == ["ByteLevel"]:
        return Spelling(_from_byte_alphabet, str.encode, strips_space=False)
    metaspaces = [step for step in steps if step["type"] == "Metaspace" and step["replacement"] == _SPACE]
    others = [step for step in steps if step not in (_SPACE_STEP, _STRIP_STEP, *metaspaces)]
    has_fallback = getattr(backend.model, "byte_fallback", False) and others == [{"type": "ByteFallback"}]
    if not (has_fallback and (metaspaces or _SPACE_STEP in steps)):
        return None
    strips = _STRIP_STEP in steps or any(step["prepend_scheme"] != "never" for step in metaspaces)
    return Spelling(_from_piece, _from_piece, strips)


def without_prefix_space(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A clone that shares the vocabulary, for text that follows other text and so gets no prefix."""
    steps = {name: _options_of(getattr(backend, name)) for name in ("normalizer", "pre_tokenizer")}
    steps = json.loads(
        json.dumps(steps), object_hook=lambda step: step | {k: v for k, v in _NO_PREFIX.items() if k in step}
    )
    clone = tokenizers.Tokenizer.from_str(json.dumps(steps | {"model": {"vocab": {}, "merges": []}}))
    clone.model = backend.model
    clone.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    return clone


def _options_of(step: Any) -> Any:
    """A part of the tokenizer, as tokenizer.json has it."""
    return None if step is None else json.loads(step.__getstate__())


def _from_piece(token: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace(_SPACE, " ").encode()


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()


def _from_byte_alphabet(token: str) -> bytes:
    in_alphabet = all(character in _BYTE_OF for character in token)
    return bytes(map(_BYTE_OF.__getitem__, token)) if in_alphabet else token.encode()
