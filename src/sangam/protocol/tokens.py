"""vLLM's /tokenize and /detokenize. They ignore fields that they do not know."""

import asyncio
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from pydantic import SkipValidation, StrictBool
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from sangam.async_llm import AsyncLLM
from sangam.core.errors import RequestError
from sangam.protocol.models import NamesModel
from sangam.validation.checked import checked, optional
from sangam.validation.prompts import ADD_SPECIAL_TOKENS, Chat

T = TypeVar("T", bound=NamesModel)


@checked
class TokenizeText(NamesModel):
    prompt: str
    add_special_tokens: StrictBool | None = optional(ADD_SPECIAL_TOKENS)


@checked
class TokenizeChat(Chat, NamesModel):
    """A conversation, and the fields that shape the prompt made of it."""


@checked
class Detokenize(NamesModel):
    tokens: SkipValidation[list[int]]  # `PromptEncoder` checks them


class Tokenized(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int


class Detokenized(TypedDict):
    prompt: str


async def tokenize(llm: AsyncLLM, body: Mapping[str, Any]) -> Tokenized:
    if (body.get("prompt") is None) == (body.get("messages") is None):
        raise RequestError("give either `prompt`, as text, or `messages`", "prompt")
    if body.get("messages") is None:
        text = _known(TokenizeText, body)
        adds = text.add_special_tokens is not False
        [tokens] = await llm.encoder.encode([text.prompt], add_special_tokens=adds)
    else:
        tokens = await llm.encoder.tokenize_chat(await asyncio.to_thread(_known, TokenizeChat, body))
    return {"tokens": tokens, "count": len(tokens), "max_model_len": llm.max_length}


async def detokenize(llm: AsyncLLM, body: Mapping[str, Any]) -> Detokenized:
    return {"prompt": await llm.encoder.decode(_known(Detokenize, body).tokens)}


def _known(kind: type[T], body: Mapping[str, Any]) -> T:
    return kind(**{item.name: body.get(item.name) for item in fields(kind)})
