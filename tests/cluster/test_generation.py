"""What a request's caller learns of its passes."""

import asyncio

import pytest

from sangam.cluster.generation import Generation
from sangam.core.messages import Passed
from sangam.core.request.decoding import Decoding
from sangam.core.request.state import RequestState


@pytest.mark.parametrize("method", ["edit", "denoise"])
def test_a_stop_string_counts_the_passes_up_to_its_block_however_far_the_worker_has_gone(method):
    state = RequestState.begin([1, 1], Decoding(6, 6, block_length=2, causal=True, method=method))
    generation = Generation(state, lambda: None)
    for final in (0, 0, 2, 0, 2, 0):
        passed = Passed(0, 0, list(state.block_offsets), [7, 7], left=False, final=final)
        state.commit(passed.offsets, passed.tokens, final)
        generation.advance(passed)

    async def first_update():
        return await anext(aiter(generation))

    assert len(asyncio.run(first_update()).token_ids) == 4
    assert [generation.passes_until(unused) for unused in range(4)] == [5, 5, 3, 3]
