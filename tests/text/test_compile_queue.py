"""The queue of new grammars, before they reach a compiler."""

import asyncio
import threading

import pytest
from servers import PATIENCE_S

from sangam.core.errors import OverloadedError
from sangam.prepare.grammar.compile_queue import THREADS, CompileQueue, source_key


def test_new_schemas_are_bounded_while_they_are_built_and_hold_up_no_known_one():
    queue, go, most_waiting = CompileQueue(None), threading.Event(), 64

    def build(title, work):
        return queue.build(source_key({"title": title}), work, most_waiting)

    async def flood():
        queue.remember(source_key({"title": "known"}))
        slow = [build(n, lambda: go.wait(PATIENCE_S)) for n in range(THREADS + most_waiting)]
        leaving, *staying = map(asyncio.create_task, slow)
        await asyncio.sleep(0)
        assert await build("known", go.is_set) is False
        with pytest.raises(OverloadedError):
            await build("one more", go.is_set)
        leaving.cancel()
        await asyncio.wait([leaving])
        assert queue.requests == len(staying)
        go.set()
        assert all(await asyncio.gather(*staying))

    asyncio.run(flood())
    queue.close()
