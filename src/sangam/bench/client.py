"""The HTTP side of a benchmark: finds out what a server takes, and sends it requests."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
import numpy as np

from sangam.bench.dialects import ROUTES, Dialect, other_dialects, read_reply, refusal, sangam_dialect
from sangam.bench.load import Request
from sangam.bench.outcome import Failure, Usage, too_long_for
from sangam.bench.settings import BenchSettings
from sangam.bench.streams import read_stream
from sangam.bench.words import excerpt
from sangam.cluster.limits import allow_many_sockets
from sangam.core.errors import ConfigError

_FIRST_CONTACT_TIMEOUT_S = 30
_LIMIT_NAMES = ("max_model_len", "context_length", "context_window", "max_context_length")
_LONGEST_REQUEST = 2**24  # for a server that states no limit, since the prompt must fit in our memory
_NO_SUCH_ROUTE = (404, 405)
_WRONG_FORM = (400, 415, 422, 501, *_NO_SUCH_ROUTE)
_NO_ENTRY = (401, 403)
_TIMED_OUT, _BUSY = 408, 429


class _ModelList(msgspec.Struct):
    data: list[dict[str, Any]]


@dataclass(frozen=True)
class Model:
    id: str
    max_length: int = _LONGEST_REQUEST
    vocab_size: int | None = None  # only Sangam gives it


class Client:
    """Use it inside `async with`, any number of times. `meet` comes before the first `complete`."""

    model: Model
    dialect: Dialect

    def __init__(self, settings: BenchSettings) -> None:
        self._settings = settings
        self.url, endpoint = _parse_url(settings.url)
        self._endpoint = settings.endpoint or endpoint
        self._headers = {"Content-Type": "application/json"}
        if settings.api_key:
            if not settings.api_key.isprintable():
                raise ConfigError("--api-key contains a control character")
            self._headers["Authorization"] = f"Bearer {settings.api_key}"
        # One stream for all runs of a sweep, so that none finds an earlier one's prompts in a cache.
        self._prompts = np.random.default_rng(settings.seed)
        self.notes: list[str] = []

    async def __aenter__(self) -> None:
        allow_many_sockets()
        # A cap would hide the very queueing that is being measured. Connections are not reused,
        # because a server may close an idle one just as a request is written to it.
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=self._settings.timeout, ceil_threshold=float("inf")),
            headers=self._headers,
        )

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def meet(self, probe: Request) -> None:
        """Learns the model, and tries `probe` on a server other than Sangam until it takes a form of it."""
        self.model = await self.find_model()
        if self.model.vocab_size:
            self.dialect = sangam_dialect(self._endpoint, self.model.vocab_size, self._settings.streams)
        else:
            self.dialect = await self._find_dialect(probe)
            self.notes.append(f"This server is not Sangam, and was sent {self.dialect}.")
        if self._settings.ttft_target and not self.dialect.stream:
            raise ConfigError(f"--ttft-target needs streams, and {self.url} refuses them")

    def fits(self, request: Request) -> bool:
        output = request.gen_length if self.model.vocab_size else request.max_tokens
        return request.prompt_tokens + output <= self.model.max_length

    async def complete(self, request: Request, dialect: Dialect | None = None) -> Usage | Failure:
        dialect = dialect or self.dialect
        if not self.fits(request):
            return too_long_for(self.model.max_length)
        body = {"model": self.model.id, **dialect.body(request, self._prompts), **self._settings.extra_body}
        content = msgspec.json.encode({name: value for name, value in body.items() if value is not None})
        try:
            async with self.session.post(
                self.url + ROUTES[dialect.endpoint], data=content, allow_redirects=False
            ) as response:
                if response.status == 200 and response.content_type == "text/event-stream":
                    is_sangam = self.model.vocab_size is not None
                    return await read_stream(response.content.iter_any(), request, is_sangam)
                return read_reply(response.status, response.reason, await response.read(), request)
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, TimeoutError) and self._settings.timeout:
                return Failure(f"timed out: no reply within {self._settings.timeout:g} s", status=_TIMED_OUT)
            return Failure(f"connection failed: {_describe(error)}")

    async def find_model(self) -> Model:
        wanted, listed = self._settings.model, await self._list_models()
        if isinstance(listed, str):
            if wanted is None:
                raise ConfigError(f"{self.url}/models {listed}; check --url, or name the model with --model")
            return Model(wanted)
        if wanted is None and len(listed) > 1:
            self.notes.append(f"The server lists {len(listed)} models, and --model did not choose one.")
        if wanted is not None and wanted not in listed:
            if any(model.vocab_size for model in listed.values()):
                raise ConfigError(f"--model: {self.url} has no {wanted!r}, only {excerpt(', '.join(listed))}")
            return Model(wanted)  # others answer to names that they do not list
        return listed[next(iter(listed)) if wanted is None else wanted]

    async def _list_models(self) -> dict[str, Model] | str:
        """By id, or else why there are none."""
        patience_s = min(self._settings.timeout or _FIRST_CONTACT_TIMEOUT_S, _FIRST_CONTACT_TIMEOUT_S)
        try:
            async with self.session.get(
                f"{self.url}/models", timeout=aiohttp.ClientTimeout(total=patience_s), allow_redirects=False
            ) as response:
                content = await response.read()
        except TimeoutError:
            raise ConfigError(f"{self.url} did not answer within {patience_s:g} s") from None
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            raise ConfigError(
                f"cannot reach {self.url}: {_describe(error)}; start `sangam serve`, or set --url"
            ) from None
        if response.status == 401:
            raise self._key_error()
        if response.status != 200:
            return f"answered {refusal(response.status, response.reason, content).cause}"
        try:
            entries = msgspec.json.decode(content, type=_ModelList).data
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return f"is not a list of models ({_describe(error)})"
        models = [_model(entry) for entry in entries if isinstance(entry.get("id"), str)]
        return {model.id: model for model in models} or "lists no models"

    async def _find_dialect(self, probe: Request) -> Dialect:
        """If every form fails, but not all for their form, the run goes ahead and counts its failures."""
        failures: dict[Dialect, Failure] = {}
        for dialect in other_dialects(self._endpoint, self._settings.streams):
            result = await self.complete(probe, dialect)
            if isinstance(result, Failure) and result.status not in _WRONG_FORM:
                result = await self.complete(probe, dialect)  # a passing fault must not cost us the best form
            if isinstance(result, Usage) or result.too_long or result.status in (_TIMED_OUT, _BUSY):
                return dialect
            if result.status in _NO_ENTRY:
                raise self._key_error(f" ({result.cause})")
            failures[dialect] = result
        for dialect, failure in failures.items():
            if failure.status not in _WRONG_FORM:
                return dialect
        # The plainest form comes last, and a route that exists has more to say than one that does not.
        telling = min(reversed(failures.values()), key=lambda failure: failure.status in _NO_SUCH_ROUTE)
        raise ConfigError(f"{self.url} refuses every form of request for {self.model.id!r}: {telling.cause}")

    def _key_error(self, detail: str = "") -> ConfigError:
        problem = "refuses this API key" if self._settings.api_key else "needs its API key"
        return ConfigError(f"{self.url} {problem}{detail}: give it with --api-key or SANGAM_API_KEY")


def _model(entry: Mapping[str, Any]) -> Model:
    sizes = {name: size for name, size in entry.items() if type(size) is int and 2 <= size < 2**31}
    limit = next((sizes[name] for name in _LIMIT_NAMES if name in sizes), _LONGEST_REQUEST)
    is_sangam = entry.get("owned_by", "sangam") == "sangam"
    return Model(entry["id"], min(limit, _LONGEST_REQUEST), sizes.get("vocab_size") if is_sangam else None)


def _parse_url(url: str) -> tuple[str, str | None]:
    """The API's root, and the endpoint if one is named. Takes `host:port`, a root or a route's address."""
    if "@" in url:
        raise ConfigError("--url must not hold a user name or password; use --api-key")
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if url.isprintable() and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/")
            endpoint = next((name for name, route in ROUTES.items() if path.endswith(route)), None)
            if endpoint:
                path = path.removesuffix(ROUTES[endpoint])
            elif not re.search(r"/v\d", path):
                path += "/v1"
            return f"{parts.scheme}://{parts.netloc}{path}", endpoint
    raise ConfigError(f"--url must look like http://HOST:PORT, not {url!r}")


def _describe(error: Exception) -> str:
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno)
    return excerpt(str(cause) or type(cause).__name__)
