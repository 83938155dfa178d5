"""`--root-path`: serving under a prefix, behind a proxy that strips it or one that does not."""

from collections.abc import Sequence

from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send


class UnderRootPath:
    """Gives every request the form that ASGI prescribes, in which `path` begins with `root_path`."""

    def __init__(self, app: ASGIApp, root_path: str, routes: Sequence[Route]) -> None:
        self._app, self._root, self._routes = app, root_path, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if self._has_prefix(path):
            path = path.removeprefix(self._root) or "/"
        scope["root_path"], scope["path"] = self._root, self._root + path
        await self._app(scope, receive, send)

    def _has_prefix(self, path: str) -> bool:
        """Under the root path /v1, the path /v1/models is a route whose prefix has been stripped."""
        return f"{path}/".startswith(f"{self._root}/") and not any(
            route.path_regex.match(path) for route in self._routes
        )


def route_of(scope: Scope) -> str:
    """A request's path, less the prefix under which a proxy serves it."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path
