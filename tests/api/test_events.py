"""How a stream's events are spelled."""

import asyncio
import json

from sangam.server.http_io import EventStream


def test_events_are_ascii_lines_whatever_their_text():
    events = [{"text": text, "logprob": -1e-7} for text in ('a"\n\r\x00', "猫\u2028🦉", "\ud800")]
    bodies = []

    async def produce():
        for event in events:
            yield event

    async def send(message):
        bodies.append(message.get("body", b""))

    asyncio.run(EventStream(produce(), lambda: None)({}, asyncio.Event().wait, send))
    *lines, done = b"".join(bodies).decode("ascii").splitlines()[::2]
    assert [json.loads(line.removeprefix("data: ")) for line in lines] == events
    assert done == "data: [DONE]"
