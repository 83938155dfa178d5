"""The HTTP side of a benchmark: asks a server for its limits and sends it completions."""

import os
import resource
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

import aiohttp
import msgspec
import numpy as np

from sangam.bench.load import Request
from sangam.bench.outcome import Failure, Usage, too_long_for
from sangam.core.errors import ConfigError

_FIRST_CONTACT_TIMEOUT_S = 30
_OPEN_FILES = 65536
_LONGEST_MESSAGE = 300


class Model(msgspec.Struct):
    id: str
    max_model_len: int
    vocab_size: Annotated[int, msgspec.Meta(ge=2)]


class _ModelList(msgspec.Struct):
    data: Annotated[list[Model], msgspec.Meta(min_length=1)]


class _Completion(msgspec.Struct):
    usage: Usage


class _ErrorDetail(msgspec.Struct):
    message: str


class _ErrorReply(msgspec.Struct):
    error: _ErrorDetail


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    url: str
    model: Model
    prompts: np.random.Generator
    extra_body: Mapping[str, object]

    async def complete(self, request: Request) -> Usage | Failure:
        if request.length > self.model.max_model_len:
            return too_long_for(self.model.max_model_len)
        # The mask and the other special tokens lie at the top of a vocabulary.
        prompt = self.prompts.integers(self.model.vocab_size // 2, size=request.prompt_tokens)
        body = {
            "model": self.model.id,
            "prompt": prompt.tolist(),
            "max_tokens": request.max_tokens,
            "gen_length": request.gen_length,
            "ignore_eos": True,
            **self.extra_body,
        }
        try:
            async with self.session.post(
                f"{self.url}/v1/completions", data=msgspec.json.encode(body), allow_redirects=False
            ) as response:
                if response.status != 200:
                    return Failure(await _refusal(response))
                return msgspec.json.decode(await response.read(), type=_Completion).usage
        except (aiohttp.ClientError, OSError) as error:
            return Failure(f"connection failed: {_describe(error)}")
        except (msgspec.DecodeError, UnicodeError) as error:
            return Failure(f"malformed reply: {_describe(error)}")


@asynccontextmanager
async def connect(
    url: str, api_key: str | None, seed: int, extra_body: Mapping[str, object]
) -> AsyncIterator[Client]:
    url = _base_url(url)
    headers = {"Content-Type": "application/json"}
    if api_key:
        if not api_key.isprintable():
            raise ConfigError("--api-key contains a control character")
        headers["Authorization"] = f"Bearer {api_key}"
    _allow_many_sockets()
    # A cap or a time-out would hide the very queueing that is being measured. Connections are not
    # reused, because a server may close an idle one just as a request is written to it.
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None),
        headers=headers,
    ) as session:
        yield Client(session, url, await _fetch_model(session, url), np.random.default_rng(seed), extra_body)


async def _fetch_model(session: aiohttp.ClientSession, url: str) -> Model:
    timeout = aiohttp.ClientTimeout(total=_FIRST_CONTACT_TIMEOUT_S)
    try:
        async with session.get(f"{url}/v1/models", timeout=timeout, allow_redirects=False) as response:
            if response.status == 401:
                raise ConfigError(f"{url} needs its API key: give it with --api-key or SANGAM_API_KEY")
            if response.status != 200:
                raise ConfigError(f"{url}/v1/models answered {await _refusal(response)}")
            return msgspec.json.decode(await response.read(), type=_ModelList).data[0]
    except TimeoutError:
        raise ConfigError(f"{url} did not answer within {_FIRST_CONTACT_TIMEOUT_S} s") from None
    except (aiohttp.ClientError, OSError) as error:
        raise ConfigError(
            f"cannot reach {url}: {_describe(error)}; start `sangam serve`, or set --url"
        ) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"{url}/v1/models is not a Sangam model list: {_describe(error)}") from None


def _base_url(url: str) -> str:
    """Also takes `host:port`, and the `/v1` address that OpenAI clients are given."""
    if "@" in url:
        raise ConfigError("--url must not hold a user name or password; use --api-key")
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if url.isprintable() and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
    raise ConfigError(f"--url must look like http://HOST:PORT, not {url!r}")


def _allow_many_sockets() -> None:
    """Every request in flight holds a socket, and the usual limit is 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def _refusal(response: aiohttp.ClientResponse) -> str:
    try:
        message = msgspec.json.decode(await response.read(), type=_ErrorReply).error.message
    except (msgspec.DecodeError, UnicodeError):
        message = response.reason or "no reason given"
    return f"HTTP {response.status}: {printable(message)}"


def _describe(error: Exception) -> str:
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno)
    return printable(str(cause) or type(cause).__name__)


def printable(text: str) -> str:
    """A server's words as one short line that cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:_LONGEST_MESSAGE])
