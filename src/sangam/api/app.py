"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sangam.api.completions import ChatWriter, CompletionWriter
from sangam.api.errors import UnknownModelError
from sangam.api.fields import Options, parse_options, parse_switch
from sangam.api.transport import (
    EventStream,
    JsonResponse,
    RequireApiKey,
    error_response,
    read_object,
    unless_disconnected,
)
from sangam.async_llm import AsyncLLM
from sangam.core.errors import OverloadedError, RequestError, SangamError, UnavailableError
from sangam.text.checks import quote
from sangam.text.prompts import split_prompts

MAX_CHOICES = 1024  # prompts times n, in one request
_CLIENT_CLOSED_REQUEST = 499  # nginx's code; nobody is left to read it


def create_app(llm: AsyncLLM, model_name: str, api_key: str | None = None) -> FastAPI:
    """The caller starts and closes `llm`. Until it has started, requests get a 503."""
    # FastAPI's documentation pages load scripts from other sites.
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None)
    routes = _Routes(llm, model_name)
    app.add_route("/v1/chat/completions", routes.chat_completions, ["POST"])
    app.add_route("/v1/completions", routes.completions, ["POST"])
    app.add_route("/v1/models", routes.models, ["GET"])
    app.add_route("/v1/models/{model:path}", routes.model, ["GET"])
    app.add_route("/tokenize", routes.tokenize, ["POST"])
    app.add_route("/detokenize", routes.detokenize, ["POST"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/cluster", routes.cluster, ["GET"])
    for kind in (SangamError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _on_error)
    if api_key is not None:
        app.add_middleware(RequireApiKey, api_key=api_key)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_CLOSED_REQUEST)
    if isinstance(error, HTTPException):
        detail = f"{error.detail}: {request.method} {quote(request.scope['path'])}"
        error = HTTPException(error.status_code, detail, error.headers)
    return error_response(error)


class _Routes:
    def __init__(self, llm: AsyncLLM, model_name: str) -> None:
        self._llm = llm
        self._model_name = model_name
        self._created = int(time.time())

    async def chat_completions(self, request: Request) -> Response:
        body = await self._read(request, required="messages")
        options = parse_options(body, "messages", self._llm.defaults)
        prompt_ids = await self._llm.encoder.encode_chat(body["messages"], self._llm.max_length)
        return await self._answer(request, [prompt_ids], "messages", options, ChatWriter)

    async def completions(self, request: Request) -> Response:
        body = await self._read(request, required="prompt")
        options = parse_options(body, "prompt", self._llm.defaults)
        prompts = split_prompts(body["prompt"])
        if not prompts:
            raise RequestError("the prompt is empty", "prompt")
        if (choices := len(prompts) * (options.params.n or 1)) > MAX_CHOICES:
            raise RequestError(
                f"the prompts and `n` ask for {choices} choices; the limit is {MAX_CHOICES}", "prompt"
            )
        encoded = await self._llm.encoder.encode(prompts, self._llm.max_length)
        return await self._answer(request, encoded, "prompt", options, CompletionWriter)

    async def models(self, request: Request) -> Response:
        return JsonResponse({"object": "list", "data": [self._model_entry()]})

    async def model(self, request: Request) -> Response:
        self._check_model(request.path_params["model"])
        return JsonResponse(self._model_entry())

    async def tokenize(self, request: Request) -> Response:
        body = await self._read(request)
        if "messages" in body and "prompt" not in body:
            add_prompt = parse_switch(body.get("add_generation_prompt", True), "add_generation_prompt")
            tokens = await self._llm.encoder.encode_chat(body["messages"], add_generation_prompt=add_prompt)
        elif "messages" not in body and isinstance(body.get("prompt"), str):
            [tokens] = await self._llm.encoder.encode([body["prompt"]])
        else:
            raise RequestError("give either `prompt`, as text, or `messages`", "prompt")
        return JsonResponse({"tokens": tokens, "count": len(tokens), "max_model_len": self._llm.max_length})

    async def detokenize(self, request: Request) -> Response:
        body = await self._read(request, required="tokens")
        return JsonResponse({"prompt": await self._llm.encoder.decode(body["tokens"])})

    async def health(self, request: Request) -> Response:
        if not self._llm.healthy:
            raise UnavailableError("no worker is ready")
        return JsonResponse({"status": "ok"})

    async def cluster(self, request: Request) -> Response:
        return JsonResponse(self._llm.status())

    async def _answer(
        self,
        request: Request,
        prompts: list[list[int]],
        prompt_param: str,
        options: Options,
        writer_class: type[CompletionWriter],
    ) -> Response:
        writer = writer_class(self._model_name, options, prompt_tokens=sum(map(len, prompts)))
        try:
            submission = self._llm.submit(prompts, options.params, prompt_param)
        except OverloadedError:
            n = options.params.n or 1
            self._require_admissible(len(prompts) * n, "n" if n > 1 else prompt_param)
            raise
        if options.stream:
            return EventStream(writer.chunks(submission), on_close=submission.cancel)
        with submission:
            return JsonResponse(
                writer.whole(await unless_disconnected(request.receive, submission.replies()))
            )

    def _require_admissible(self, choices: int, param: str) -> None:
        """Retrying is futile if the choices outnumber all seats, or overflowed a whole and idle cluster."""
        status, settings = self._llm.status(), self._llm.settings
        workers = status["workers"]
        whole = bool(workers) and all(worker["state"] == "ready" for worker in workers)
        idle = not (status["pending"] or status["active"])
        if (whole and idle) or choices > settings.max_pending + len(workers) * settings.max_num_seqs:
            raise RequestError(
                f"{choices} choices are more than this server can hold at once, on its workers and in its "
                f"queue of {settings.max_pending} (--max-pending): split the request",
                param,
                "too_many_choices",
            )

    async def _read(self, request: Request, required: str | None = None) -> dict[str, Any]:
        body = await read_object(request)
        self._check_model(body.get("model", ""))
        if required is not None and required not in body:
            raise RequestError(f"`{required}` is required", required)
        return body

    def _check_model(self, name: object) -> None:
        if not isinstance(name, str):
            raise RequestError(f"`model` must be a string, not {quote(name)}", "model")
        if name not in ("", self._model_name):
            raise UnknownModelError(
                f"the model {quote(name)} does not exist; this server has {self._model_name!r}", "model"
            )

    def _model_entry(self) -> dict[str, Any]:
        return {
            "id": self._model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "sangam",
            "max_model_len": self._llm.max_length,
            "vocab_size": self._llm.vocab_size,
        }
