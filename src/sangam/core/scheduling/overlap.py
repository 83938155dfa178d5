"""Decides what to schedule while a step is still in flight, so that the device need not wait for the host."""

from collections.abc import Collection

from sangam.core.request.policies import is_refresh
from sangam.core.scheduling.capacity import USUAL_BLOCK
from sangam.core.scheduling.sequence import WorkerSequence, outlasts_pass
from sangam.core.scheduling.speculation import Speculator

# With about this many decodes, leaving the device idle between two steps costs more than the extra step
# that a request needs when it skips one. A wide block skips one step among many, so it counts twice.
ENOUGH_DECODES = 24
# A request with a grammar would skip every other step, which pays only if it lets so many others go on.
OTHERS_PER_GRAMMAR = 3


def wants_decode(seq: WorkerSequence, speculator: Speculator) -> bool:
    """Whether to decode it in the next step. With a pass in flight this is a guess, and may waste one."""
    if not seq.awaited:
        return True
    state = seq.state
    if seq.method is not None:
        return seq.method.pass_ahead() is not None
    if state.decoding.grammar is not None:
        return False  # its next pass needs the tokens that the grammar accepts, on the host
    if seq.awaited[0].branches or seq.request in speculator.planned:
        return speculator.can_follow(seq)
    expected = seq.pace if state.decoding.steps is None else seq.awaited[0].commit.fewest
    return outlasts_pass(len(state.masked_offsets()), expected) and not is_refresh(state, state.passes + 1)


def is_worth_going_ahead(running: Collection[WorkerSequence], speculator: Speculator, most_rows: int) -> bool:
    """Whether to schedule the requests that are ready, while the others skip a step.

    It is usually better to wait for the result. But among many block-causal requests some block is always
    ending, and a request with a grammar is never ready.
    """
    ready = [seq for seq in running if wants_decode(seq, speculator)]
    if not (waiting := len(running) - len(ready)):
        return True
    if waiting * OTHERS_PER_GRAMMAR <= len(ready) and waiting == sum(map(_awaits_grammar, running)):
        return True
    causal = [seq for seq in ready if seq.prefix is not None]
    wide = sum(seq.method is None and seq.state.decoding.block_length >= USUAL_BLOCK for seq in causal)
    return (
        len(causal) + wide >= ENOUGH_DECODES or sum(seq.footprint.decode_rows for seq in causal) >= most_rows
    )


def _awaits_grammar(seq: WorkerSequence) -> bool:
    return bool(seq.awaited) and seq.state.decoding.grammar is not None
