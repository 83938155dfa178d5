"""Checks a request's API key."""

import hashlib
import hmac
import os
from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from sangam.protocol.errors import AuthenticationError
from sangam.server.http_io import error_response
from sangam.server.root_path import route_of

_OPEN_ROUTES = ("/health", "/live", "/")


class RequireApiKey:
    """Guards every path but the probes of load balancers, and the playground, which asks for the key."""

    def __init__(self, app: ASGIApp, api_key: str, guarded_otherwise: Collection[str] = ()) -> None:
        self._app, self._key, self._open = app, api_key, {*_OPEN_ROUTES, *guarded_otherwise}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or route_of(scope) in self._open or has_key(scope, self._key):
            await self._app(scope, receive, send)
        else:
            error = AuthenticationError("the API key is missing or wrong: send 'Authorization: Bearer KEY'")
            scope.setdefault("state", {})["error"] = error  # for the request log
            await error_response(error, route_of(scope))(scope, receive, send)


def has_key(scope: Scope, key: str) -> bool:
    headers = dict(scope["headers"])
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    sent = (bearer if scheme.lower() == b"bearer" else None, headers.get(b"x-api-key"))
    # Comparing digests takes the same time whatever the key's length.
    digests = (hashlib.sha256(one.strip()).digest() for one in sent if one is not None)
    return any(hmac.compare_digest(digest, hashlib.sha256(os.fsencode(key)).digest()) for digest in digests)
