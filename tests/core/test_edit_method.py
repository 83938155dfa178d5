"""LLaDA2.2's loop on scripted models, for the turns that the golden cases never take."""

from sangam.core.request.decoding import Decoding
from sangam.core.request.methods.choice import Methods
from sangam.core.request.state import MASKED, RequestState
from sangam.core.step import Picks, Prediction

DELETE, SPLIT = 90, 91


def decode(ranking, **fields):
    """`ranking(inputs, index)` lists a position's tokens, best first. Returns the state and the forwards."""
    decoding = Decoding(
        4, 4, 4, causal=True, method="edit", edit_tokens=(DELETE, SPLIT), threshold=0.5, **fields
    )
    state, forwards = RequestState.begin([0] * 4, decoding), 0
    method = Methods().begin(state)
    while state.finish_reason is None:
        query = method.next_pass(1).query
        ranked = (
            [token for token in ranking(query.tokens, index) if token not in query.banned.get(index, ())]
            for index in range(4)
        )
        picks, forwards = Picks([tokens[0] for tokens in ranked], [0.9] * 4), forwards + 1
        if writes := method.advance(Prediction(picks, picks, [])):
            state.commit(writes.offsets, writes.tokens, writes.final)
    return state, forwards


def test_a_cycle_is_left_by_choosing_again():
    def ranking(inputs, index):
        return [7] if index else {MASKED: [1], 1: [2], 2: [1, 3], 3: [3]}[inputs[0]]

    state, forwards = decode(ranking)
    assert (state.canvas, state.passes, forwards) == ([3, 7, 7, 7], 4, 5)


def test_edits_move_tokens_and_keep_the_length():
    script = {
        (MASKED,) * 4: [1, 2, 3, 4],
        (1, 2, 3, 4): [DELETE, 2, SPLIT, SPLIT],
        (2, MASKED, 3, MASKED): [2, 5, 3, 6],
        (2, 5, 3, 6): [2, 5, 3, 6],
    }
    state, forwards = decode(lambda inputs, index: [script[tuple(inputs)][index]])
    assert (state.canvas, forwards) == ([2, 5, 3, 6], 4)


def test_without_post_steps_the_pass_that_fills_the_block_may_not_edit():
    state, forwards = decode(lambda inputs, index: [SPLIT, DELETE, index], max_post_steps=0)
    assert (state.canvas, state.passes, forwards) == ([0, 1, 2, 3], 1, 2)
