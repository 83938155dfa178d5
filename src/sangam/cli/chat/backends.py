"""The model that a chat or an evaluation talks to, in this process or on a server."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any

import aiohttp

from sangam.async_llm import AsyncLLM
from sangam.bench.client import Client
from sangam.bench.settings import BenchSettings
from sangam.core.errors import ConfigError, RequestError, SangamError, UnavailableError
from sangam.protocol.formats import CHAT, start_answer
from sangam.protocol.likelihood import LIKELIHOOD, likelihood
from sangam.protocol.tokens import detokenize, tokenize

Event = dict[str, Any]
Messages = list[dict[str, str]]


class LocalModel:
    def __init__(self, llm: AsyncLLM) -> None:
        llm.load()  # on the caller's thread, where Ctrl-C can interrupt a download
        self._llm, self.close = llm, llm.close

    async def start(self) -> None:
        await self._llm.start()
        self.name, self.max_length = self._llm.settings.model, self._llm.max_length

    async def count_tokens(self, messages: Messages) -> int:
        return len(await self._llm.encoder.encode_chat(messages))

    async def status(self) -> dict[str, Any]:
        return self._llm.status()

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        if path == LIKELIHOOD:
            return dict(await likelihood(self._llm, self.name, body))
        if path in ("/tokenize", "/detokenize"):
            return dict(await (tokenize if path == "/tokenize" else detokenize)(self._llm, body))
        with await start_answer(self._llm, self.name, path, body) as answer:
            whole = await answer.whole()
            assert isinstance(whole, dict)  # only /infill gives a list
            return whole

    async def stream(self, body: dict[str, Any], put: Callable[[Event], None]) -> None:
        with await start_answer(self._llm, self.name, CHAT, body) as answer:
            async with aclosing(answer.events()) as events:
                async for event in events:
                    put(event)


class RemoteModel:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._client = Client(BenchSettings(url=url, api_key=api_key))
        self._opened = AsyncExitStack()
        self.close = self._opened.aclose

    async def start(self) -> None:
        await self._opened.enter_async_context(self._client)
        if not (model := await self._client.find_model()).vocab_size:
            raise ConfigError(f"{self._client.url} is not a Sangam server")
        self.name, self.max_length = model.id, model.max_length

    async def count_tokens(self, messages: Messages) -> int:
        async with self._ask("/tokenize", {"messages": messages}) as response:
            return int((await response.json())["count"])

    async def status(self) -> dict[str, Any]:
        async with self._ask("/cluster") as response:
            return dict(await response.json())

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        async with self._ask(path, body) as response:
            return dict(await response.json())

    async def stream(self, body: dict[str, Any], put: Callable[[Event], None]) -> None:
        async with self._ask(CHAT, body) as response:
            unfinished = b""
            async for chunk in response.content.iter_any():  # an event can outgrow aiohttp's lines
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for data in (line[len("data:") :].strip() for line in lines if line.startswith(b"data:")):
                    if data == b"[DONE]":
                        return
                    if "error" in (event := json.loads(data)):
                        raise UnavailableError(event["error"]["message"])
                    put(event)
        raise UnavailableError(f"{self._client.url} closed the connection before the reply ended")

    @asynccontextmanager
    async def _ask(
        self, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url, session = self._client.url.removesuffix("/v1"), self._client.session
        send = session.get if body is None else session.post
        try:
            async with send(url + path, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise await _refusal(response)
                yield response
        except SangamError:
            raise
        except (aiohttp.ClientError, OSError) as error:
            raise UnavailableError(f"the connection to {url} failed: {error}") from None
        except (ValueError, TypeError, KeyError):
            raise UnavailableError(f"{url}{path} did not answer as a Sangam server does") from None


async def _refusal(response: aiohttp.ClientResponse) -> SangamError:
    try:
        error = json.loads(await response.read())["error"]
        return RequestError(error["message"], error["param"], error["code"])
    except (ValueError, TypeError, KeyError):
        return UnavailableError(f"the server answered with HTTP {response.status}")


Backend = LocalModel | RemoteModel
