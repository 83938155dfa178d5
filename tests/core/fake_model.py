"""A model made of hashes: each token depends on every id and every KV entry that its pass could see."""

import math

from sangam.core.request.state import MASKED, RequestState, first_canvas, pinned

VOCABULARY = 23


def attend_to_all(pass_, ids, kv, kv_rows, block):
    seen = (
        ids[position] if position in pass_.rows else kv[kv_rows[position]] for position in range(pass_.keys)
    )
    context = hash((tuple(seen), pass_.number))
    for position in pass_.rows:
        kv[kv_rows[position]] = hash((context, position))
    return context


def attend_by_blocks(pass_, ids, kv, kv_rows, block):
    """Every entry that the pass does not write must equal what a full forward would give."""
    assert pass_.keys % block == 0
    for position in range(pass_.keys):
        expected = hash((position, block, *ids[: (position // block + 1) * block]))
        if position in pass_.rows:
            kv[kv_rows[position]] = expected
        assert kv[kv_rows[position]] == expected
    return hash((pass_.number, *ids[: pass_.keys]))


def attend_by_window(pass_, ids, kv, kv_rows, block, window):
    """A sliding layer beside `attend_by_blocks`. It touches only the entries that the pass can see."""
    for position in range(max(pass_.rows[0] - window + 1, 0), pass_.keys):
        expected = hash((position, block, *ids[: (position // block + 1) * block]))
        assert kv_rows[position] >= 0
        if position in pass_.rows:
            kv[kv_rows[position]] = expected
        assert kv[kv_rows[position]] == expected


def run_pass(pass_, seq, tokens, kv, kv_rows):
    """Update `tokens` and `kv` as a device would, and return a token or -1 for each candidate."""
    prompt_length = len(seq.prompt)
    ids = seq.prompt + first_canvas(seq.decoding) if pass_.rebuilds else tokens
    attend = attend_by_blocks if seq.decoding.causal else attend_to_all
    context = attend(pass_, [max(token, MASKED) for token in ids], kv, kv_rows, seq.decoding.block_length)

    commit = pass_.commit
    by_confidence = commit.threshold < math.inf or commit.factor > 0
    count = commit.fewest + (context % 3 if by_confidence else 0)
    masked = [offset for offset in pass_.candidates if tokens[prompt_length + offset] < 0]
    chosen = sorted(masked, key=lambda offset: hash((offset, context)))[:count]
    for offset in chosen:
        token = hash((context, offset, 1)) % VOCABULARY
        # A real sampler obeys the pin, which would hide a wrong replay.
        assert tokens[prompt_length + offset] in (MASKED, pinned(token))
        tokens[prompt_length + offset] = token
    return [tokens[prompt_length + offset] if offset in chosen else -1 for offset in pass_.candidates]


def undisturbed(prompt, decoding, builder):
    """The final state of a request that runs alone, with no scheduler and no pages."""
    state = RequestState.begin(prompt, decoding)
    tokens, kv = prompt + state.canvas, {}
    while state.finish_reason is None:
        pass_ = builder.next_pass(state)
        if decoding.causal:
            pass_.rows = range(pass_.keys)
        result = run_pass(pass_, state, tokens, kv, range(state.length))
        offsets = [offset for offset, token in zip(pass_.candidates, result, strict=True) if token >= 0]
        state.commit(offsets, [token for token in result if token >= 0])
        state.restart_if_emptied()
        tokens = prompt + state.canvas
    return state
