"""The routes of --enable-admin-routes, which pause the server and change its weights."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from sangam.async_llm import AsyncLLM
from sangam.cluster.weights.admin import Admin, PauseMode
from sangam.cluster.weights.messages import Tag
from sangam.core.errors import RequestError
from sangam.protocol.admin import B, DiskBody, FinishBody, InitBody, StartBody, UpdateBody, read_admin_body
from sangam.protocol.bodies import parse_object
from sangam.protocol.errors import AuthenticationError
from sangam.server.api_key import has_key
from sangam.server.http_io import JsonResponse, read_body
from sangam.text.checks import quote

_Fields = dict[str, Any]
_Handler = Callable[[Admin, Request], Awaitable[_Fields]]
_BROWSER_HEADERS = ("origin", "sec-fetch-site")  # a page can neither drop nor forge them
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def add_admin_routes(app: FastAPI, llm: AsyncLLM, key: str | None) -> None:
    """Without a `key`, the server must listen on loopback alone."""
    for route, (method, handler) in ADMIN_ROUTES.items():
        app.add_route(route, partial(_serve, llm, key, handler), [method])


async def _serve(llm: AsyncLLM, key: str | None, handler: _Handler, request: Request) -> Response:
    if any(name in request.headers for name in _BROWSER_HEADERS):
        raise HTTPException(403, "A web page may not use an admin route")
    if key is None and any(name in request.headers for name in _PROXY_HEADERS):
        raise HTTPException(403, "Through a proxy, an admin route needs --admin-key")
    if key is not None and not has_key(request.scope, key):
        raise AuthenticationError("the admin key is missing or wrong: send 'Authorization: Bearer KEY'")
    return JsonResponse(await handler(llm.admin, request))


async def _fields(request: Request) -> _Fields:
    raw = await read_body(request)
    return await parse_object(raw) if raw.strip() else {}


async def _body(kind: type[B], request: Request) -> B:
    return read_admin_body(kind, await _fields(request))


async def _options(request: Request, *known: str) -> _Fields:
    """vLLM takes them in the query, and SGLang in the body. Either will do."""
    query = request.query_params
    options = {name: query.getlist(name) if name == "tags" else query[name] for name in query}
    options |= {name: value for name, value in (await _fields(request)).items() if value is not None}
    if unknown := options.keys() - known:
        raise RequestError(f"{quote(min(unknown))} is not supported", code="unsupported_parameter")
    return options


def _flag(options: _Fields, name: str, default: bool) -> bool:
    if (value := _BOOLEANS.get(str(options.get(name, default)).lower())) is None:
        raise RequestError(f"`{name}` must be true or false", name)
    return value


async def _pause(admin: Admin, request: Request) -> _Fields:
    options = await _options(request, "mode", "clear_cache", "wait_for_inflight_requests")
    mode = options.get("mode", "wait" if _flag(options, "wait_for_inflight_requests", False) else "abort")
    await admin.pause(cast(PauseMode, mode), _flag(options, "clear_cache", True))
    return {"status": "paused"}


async def _resume(admin: Admin, request: Request) -> _Fields:
    await admin.resume()
    return {"status": "resumed"}


async def _is_paused(admin: Admin, request: Request) -> _Fields:
    return {"is_paused": True, "reason": reason} if (reason := admin.why_paused) else {"is_paused": False}


async def _sleep(admin: Admin, request: Request) -> _Fields:
    options = await _options(request, "level", "mode")
    level = options.get("level", 1)
    level = int(level) if level in ("0", "1", "2") else level
    await admin.sleep(level, options.get("mode", "abort"))
    return {"status": "sleeping", "level": level}


async def _wake_up(admin: Admin, request: Request) -> _Fields:
    tags = (await _options(request, "tags")).get("tags")
    await admin.wake_up(cast(list[Tag] | None, tags))
    return {"status": "sleeping" if admin.is_sleeping else "awake", "tags": tags}


async def _is_sleeping(admin: Admin, request: Request) -> _Fields:
    return {"is_sleeping": admin.is_sleeping}


async def _reset_prefix_cache(admin: Admin, request: Request) -> _Fields:
    admin.reset_prefix_cache()
    return {"success": True}


async def _weight_info(admin: Admin, request: Request) -> _Fields:
    return {"weight_version": admin.ledger.version}


async def _from_disk(admin: Admin, request: Request) -> _Fields:
    body = await _body(DiskBody, request)
    version = await admin.update_from_folder(
        body.model_path, body.weight_version, body.abort_all_requests, body.keep_pause
    )
    return {"success": True, "message": "the weights have been updated", "weight_version": version}


async def _join(admin: Admin, request: Request) -> _Fields:
    await admin.join_trainer((await _body(InitBody, request)).rpc())
    return {"message": "the workers have joined the group"}


async def _start(admin: Admin, request: Request) -> _Fields:
    await _body(StartBody, request)
    await admin.start_broadcast()
    return {"message": "the update has started"}


async def _receive(admin: Admin, request: Request) -> _Fields:
    try:
        tensors = (await _body(UpdateBody, request)).tensors()
    except Exception:
        await admin.refuse_broadcast()
        raise
    await admin.receive_broadcast(tensors)
    return {"message": "the tensors have been received"}


async def _finish(admin: Admin, request: Request) -> _Fields:
    version = await admin.finish_broadcast((await _body(FinishBody, request)).weight_version)
    return {"message": "the update has finished", "weight_version": version} | await _is_paused(
        admin, request
    )


ADMIN_ROUTES: dict[str, tuple[str, _Handler]] = {
    "/pause": ("POST", _pause),
    "/resume": ("POST", _resume),
    "/is_paused": ("GET", _is_paused),
    "/sleep": ("POST", _sleep),
    "/wake_up": ("POST", _wake_up),
    "/is_sleeping": ("GET", _is_sleeping),
    "/reset_prefix_cache": ("POST", _reset_prefix_cache),
    "/weight_info": ("GET", _weight_info),
    "/update_weights_from_disk": ("POST", _from_disk),
    "/init_weight_transfer_engine": ("POST", _join),
    "/start_weight_update": ("POST", _start),
    "/update_weights": ("POST", _receive),
    "/finish_weight_update": ("POST", _finish),
}
