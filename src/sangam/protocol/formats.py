"""Lists the wire formats, and starts a request in any of them: from HTTP, a batch file or the terminal."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from sangam.async_llm import AsyncLLM
from sangam.core.errors import RequestError
from sangam.protocol.answer import Answer
from sangam.protocol.chat import ChatAnswer
from sangam.protocol.completions import CompletionAnswer
from sangam.protocol.errors import MESSAGES, is_anthropic
from sangam.protocol.fim import FimAnswer
from sangam.protocol.infill import InfillAnswer
from sangam.protocol.messages import MessagesAnswer
from sangam.protocol.messages_body import CountTokensBody
from sangam.protocol.models import check_model, served_names
from sangam.protocol.responses import ResponsesAnswer
from sangam.protocol.responses_body import ResponsesBody
from sangam.protocol.tokens import tokenize
from sangam.protocol.translation import TranslatedBody
from sangam.validation.foreign import unknown_fields

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
FORMATS: dict[str, type[Answer]] = {
    CHAT: ChatAnswer,
    COMPLETIONS: CompletionAnswer,
    RESPONSES: ResponsesAnswer,
    MESSAGES: MessagesAnswer,
    "/v1/fim/completions": FimAnswer,
    "/infill": InfillAnswer,
}
COUNTED_FORMATS: dict[str, type[TranslatedBody]] = {
    f"{RESPONSES}/input_tokens": ResponsesBody,
    f"{MESSAGES}/count_tokens": CountTokensBody,
}


class TokenCount(TypedDict):
    input_tokens: int
    object: NotRequired[str]  # in OpenAI's


async def start_answer(
    llm: AsyncLLM, model_name: str, route: str, fields: Mapping[str, Any], large: bool = False
) -> Answer:
    """A `large` body is validated in a thread. `errors.describe` gives the response to any error."""
    name = check_model(fields.get("model"), served_names(model_name, llm.settings))
    if fields.get("model") == model_name:
        fields = {**fields, "model": None}  # below here, only MODEL names the base
    kind = FORMATS[route]
    with unknown_fields(llm.settings.allow_unknown_fields):
        validate = partial(kind.body_type, **fields)
        body = await asyncio.to_thread(validate) if large else validate()
        request = body.request()
        try:
            return kind(body, await llm.begin(request), name, llm.tokenizer)
        except RequestError as error:
            raise body.reworded(error) from None


async def count_tokens(llm: AsyncLLM, route: str, fields: Mapping[str, Any]) -> TokenCount:
    """The length of the prompt that a request would have, even one that is too long to answer."""
    with unknown_fields(llm.settings.allow_unknown_fields):
        body = await asyncio.to_thread(partial(COUNTED_FORMATS[route], **fields))
        try:
            counted = await tokenize(llm, vars(body.chat))
        except RequestError as error:
            raise body.reworded(error) from None
    if is_anthropic(route):
        return {"input_tokens": counted["count"]}
    return {"input_tokens": counted["count"], "object": "response.input_tokens"}
