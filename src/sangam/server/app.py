"""The routes."""

import asyncio
import time
from collections.abc import Collection
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sangam import __version__
from sangam.async_llm import AsyncLLM
from sangam.core.errors import RequestError, SangamError, UnavailableError
from sangam.protocol.bodies import SMALL_BYTES, parse_object
from sangam.protocol.formats import COUNTED_FORMATS, FORMATS, RESPONSES, count_tokens, start_answer
from sangam.protocol.likelihood import LIKELIHOOD, likelihood
from sangam.protocol.models import ModelCard, check_model, served_names
from sangam.protocol.responses_body import NOT_STORED
from sangam.protocol.tokens import detokenize, tokenize
from sangam.server.api_key import RequireApiKey
from sangam.server.disconnects import unless_disconnected
from sangam.server.http_io import EventStream, JsonResponse, completion_response, error_response, read_body
from sangam.server.openapi import describe_api
from sangam.server.playground import playground, playground_status
from sangam.server.records import CLIENT_LEFT
from sangam.server.root_path import route_of
from sangam.text.checks import quote
from sangam.validation.checked import adapter_of


def create_app(
    llm: AsyncLLM, model_name: str, api_key: str | None = None, guarded_otherwise: Collection[str] = ()
) -> FastAPI:
    """The caller starts and closes `llm`. Until it has started, requests get a 503."""
    # FastAPI's documentation pages load scripts from other sites.
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None)
    routes = _Routes(llm, model_name)
    for route, answer in FORMATS.items():
        adapter_of(answer.body_type)  # now, rather than during the first request
        app.add_route(route, partial(routes.generate, route), ["POST"])
    for route in COUNTED_FORMATS:
        app.add_route(route, partial(routes.count, route), ["POST"])
    for route in (f"{RESPONSES}/{{id:path}}", "/v1/conversations{id:path}"):
        app.add_route(route, _refuse_stored, ["GET", "POST", "DELETE"])
    app.add_route(LIKELIHOOD, routes.likelihood, ["POST"])
    app.add_route("/v1/models", routes.models, ["GET"])
    app.add_route("/v1/models/{model:path}", routes.model, ["GET"])
    app.add_route("/tokenize", routes.tokenize, ["POST"])
    app.add_route("/detokenize", routes.detokenize, ["POST"])
    app.add_route("/openapi.json", routes.openapi, ["GET"])
    app.add_route("/", playground, ["GET"])
    app.add_route("/playground/status", partial(playground_status, llm, model_name), ["GET"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/live", routes.live, ["GET"])
    app.add_route("/version", routes.version, ["GET"])
    app.add_route("/cluster", routes.cluster, ["GET"])
    for kind in (SangamError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _on_error)
    if api_key is not None:
        app.add_middleware(RequireApiKey, api_key=api_key, guarded_otherwise=guarded_otherwise)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException):  # the router's 404 and 405
        detail = f"{error.detail}: {request.method} {quote(request.scope['path'])}"
        error = HTTPException(error.status_code, detail, error.headers)
    request.state.error = error  # for the request log
    return error_response(error, route_of(request.scope))


async def _refuse_stored(request: Request) -> Response:
    raise RequestError(NOT_STORED, code="unsupported_parameter")


class _Routes:
    def __init__(self, llm: AsyncLLM, model_name: str) -> None:
        self._llm = llm
        self._model_name = model_name
        self._names = served_names(model_name, llm.settings)
        self._created = int(time.time())

    async def generate(self, route: str, request: Request) -> Response:
        raw = await read_body(request)
        large = len(raw) > SMALL_BYTES
        starting = start_answer(self._llm, self._model_name, route, await parse_object(raw), large)
        answer = await unless_disconnected(request.receive, starting)
        request.state.answer = answer  # for middleware, which reads it once the response has ended
        if answer.stream:
            return EventStream(
                answer.events(), answer.submission.cancel, answer.names_events, answer.ends_with_done
            )
        with answer:
            return await completion_response(await unless_disconnected(request.receive, answer.whole()))

    async def count(self, route: str, request: Request) -> Response:
        return JsonResponse(await count_tokens(self._llm, route, await self._read(request)))

    async def likelihood(self, request: Request) -> Response:
        scoring = likelihood(self._llm, self._model_name, await self._read(request))
        request.state.scored = scored = await unless_disconnected(request.receive, scoring)  # for middleware
        return JsonResponse(scored)

    async def models(self, request: Request) -> Response:
        return JsonResponse({"object": "list", "data": list(map(self._model_entry, self._names))})

    async def model(self, request: Request) -> Response:
        return JsonResponse(self._model_entry(check_model(request.path_params["model"], self._names)))

    async def tokenize(self, request: Request) -> Response:
        return JsonResponse(await tokenize(self._llm, await self._read(request)))

    async def detokenize(self, request: Request) -> Response:
        return JsonResponse(await detokenize(self._llm, await self._read(request)))

    async def openapi(self, request: Request) -> Response:
        description = await asyncio.to_thread(describe_api, *self._names)
        root = request.scope.get("root_path")
        return JsonResponse(description | {"servers": [{"url": root}]} if root else description)

    async def health(self, request: Request) -> Response:
        if not self._llm.healthy:
            raise UnavailableError("no worker is ready")
        return JsonResponse({"status": "ok"})

    async def live(self, request: Request) -> Response:
        return JsonResponse({"status": "ok"})

    async def version(self, request: Request) -> Response:
        return JsonResponse({"version": __version__})

    async def cluster(self, request: Request) -> Response:
        return JsonResponse(self._llm.status())

    async def _read(self, request: Request) -> dict[str, Any]:
        body = await parse_object(await read_body(request))
        check_model(body.get("model"), self._names)
        return body

    def _model_entry(self, name: str) -> ModelCard:
        card: ModelCard = {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "sangam",
            "max_model_len": self._llm.max_length,
            "vocab_size": self._llm.vocab_size,
        }
        if name != self._model_name:
            card["parent"] = self._model_name
        return card
