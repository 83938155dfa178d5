"""When the front process counts as behind, and which of a stream's updates it then holds back."""

import asyncio
from unittest import mock

from sangam.cluster.generation import Generation
from sangam.cluster.pacer import Pacer
from sangam.core.messages import Passed
from sangam.core.request.decoding import Decoding
from sangam.core.request.state import RequestState


def readings(*phases):
    """Whether it is behind after each phase, of so many milliseconds at such a share of a core."""
    pacer, cpu, now, behind = Pacer(), 5.0, 1000.0, []
    for milliseconds, share in phases:
        for _ in range(milliseconds):
            cpu, now = cpu + share / 1000, now + 1 / 1000
            pacer.observe(cpu, now)
        behind.append(pacer.behind)
    return behind


def test_it_is_behind_under_a_lasting_load_only():
    assert readings((2000, 0.7), (50, 1), (100, 0.1), (2000, 1), (50, 0.1)) == [False] * 3 + [True, False]


class Stream:
    """Six tokens, one for each pass, in a process that is behind."""

    def __init__(self):
        self.pacer, self.state = Pacer(), RequestState.begin([1], Decoding(6, 6, block_length=2))
        self.pacer.behind = True
        self.generation = Generation(self.state, lambda: None, pacer=self.pacer)
        self.updates = []
        self.reading = asyncio.create_task(self._read())

    async def _read(self):
        async for update in self.generation:
            self.updates.append((update.token_ids, update.commit_passes))

    async def run_pass(self):
        passed = Passed(0, 0, [self.state.settled], [10 + self.state.settled], left=False)
        self.state.commit(passed.offsets, passed.tokens)
        if self.generation.advance(passed):
            self.generation.end(None)
        await asyncio.sleep(0)


def test_the_first_and_last_updates_are_never_held():
    async def run():
        stream = Stream()
        for _ in range(6):
            await stream.run_pass()
        assert stream.reading.done()
        return stream.updates

    with mock.patch("sangam.cluster.generation.HOLD_S", 3600):
        assert asyncio.run(run()) == [([10], [0]), ([11, 12, 13, 14, 15], [1, 2, 3, 4, 5])]


def test_a_held_update_comes_without_another_pass_and_outlasts_a_replay():
    async def run():
        stream = Stream()
        for _ in range(3):
            await stream.run_pass()
        stream.state.rewind()
        while len(stream.updates) < 2:
            await asyncio.sleep(0.01)
        stream.pacer.behind = False
        for _ in range(4):
            await stream.run_pass()
        return stream.updates

    assert asyncio.run(run()) == [([10], [0]), ([11, 12], [1, 2]), ([13], [3]), ([14], [4]), ([15], [5])]
