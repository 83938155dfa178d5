"""The page at `/`.

Its style and scripts are put inline, so it is one response that works under any path prefix and is the
only one that needs no API key. Its policy admits them by their hashes, and nothing else.
"""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from sangam.async_llm import AsyncLLM
from sangam.server.http_io import JsonResponse

# The demo is so sure of its story that the default rule unmasks a whole block in each pass.
_DEMO_STEPS = 64

_SCRIPTS = (
    "dom.js",
    "server.js",
    "tokens.js",
    "recording.js",
    "reply.js",
    "knobs.js",
    "workers.js",
    "examples.js",
    "status.js",
    "main.js",
)


async def playground(request: Request) -> Response:
    page, policy = _assemble()
    headers = {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
    return HTMLResponse(page, headers=headers)


async def playground_status(llm: AsyncLLM, model_name: str, request: Request) -> Response:
    """What the page polls: the workers, and how to show this model."""
    demo, defaults = llm.settings.model == "demo", llm.defaults
    has_rule = any(rule is not None for rule in (defaults.threshold, defaults.steps, defaults.factor))
    model = {"name": model_name, "slow": demo, "steps": _DEMO_STEPS if demo and not has_rule else None}
    return JsonResponse(llm.status() | {"model": model, "only_unmasks": llm.healthy and llm.only_unmasks})


@cache
def _assemble() -> tuple[str, str]:
    style, script = _read("style.css"), "\n".join(map(_read, _SCRIPTS))
    page = _read("index.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    return page, policy


def _read(name: str) -> str:
    return (files("sangam.server") / "static" / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
