"""`GET /tokenizer_info`, by which lm-eval finds that it may use the server's tokenizer.

As in vLLM, it is off unless asked for. Once lm-eval sees it, its completions client can no longer apply
a chat template.
"""

from starlette.requests import Request
from starlette.responses import Response

from sangam.async_llm import AsyncLLM
from sangam.core.errors import RequestError
from sangam.server.http_io import JsonResponse


async def tokenizer_info(llm: AsyncLLM, request: Request) -> Response:
    if (tokenizer := llm.tokenizer) is None:
        raise RequestError("this model has dummy weights and no tokenizer")
    named = {"eos_token": None, **tokenizer.named_tokens}
    return JsonResponse(named | {"chat_template": tokenizer.chat_template})
