"""The sampler's Triton kernels. Each logit is read once, unless top-k, top-p or min-p truncates its row."""

import math

import triton
import triton.language as tl

from sangam.core.step import NOT_FINITE
from sangam.kernels.sampling.reference import LOWEST_CONFIDENCE
from sangam.kernels.sampling.tables import PassRule

_LOWEST = tl.constexpr(LOWEST_CONFIDENCE)
_NOT_FINITE = tl.constexpr(NOT_FINITE)
_LN_2 = tl.constexpr(math.log(2))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_RULE = tl.constexpr(len(PassRule._fields))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = bits.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    bits = (bits ^ (bits >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return bits ^ (bits >> 16)


@triton.jit
def _log2(x: tl.tensor) -> tl.tensor:
    """One instruction, within 2**-22. The library's exact logarithm would take most of a draw's time."""
    if _INTERPRETED:
        return tl.log2(x)
    else:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _gumbel(key_low: tl.tensor, key_high: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(tokens.to(tl.uint32) + _mix(position + key_low)) ^ _mix(position ^ key_high))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))  # of -log(1 - uniform)
    return -_LN_2 * _log2(tl.where(uniform < 2.0**-5, series, -_LN_2 * _log2(1 - uniform)))


@triton.jit
def _eligible(
    row: tl.tensor, tokens: tl.tensor, MASK_ID: tl.constexpr, TOKEN_LIMIT: tl.constexpr
) -> tl.tensor:
    values = tl.load(row + tokens, tokens < TOKEN_LIMIT, _LOWEST).to(tl.float32)
    return tl.where((values > _LOWEST) & (tokens != MASK_ID), values, _LOWEST)


@triton.jit
def _mass_from(
    row: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    MASK_ID: tl.constexpr,
    TOKEN_LIMIT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The unnormalized probability of the logits at or above `floor`; with a `scale` of 0, their count."""
    mass = tl.zeros([CHUNK], tl.float32)
    for start in range(0, TOKEN_LIMIT, CHUNK):
        values = _eligible(row, start + tl.arange(0, CHUNK), MASK_ID, TOKEN_LIMIT)
        mass += tl.where(values >= floor, tl.exp((values - peak) * scale), 0.0)
    return tl.sum(mass)


@triton.jit
def _float_of(rank: tl.tensor) -> tl.tensor:
    """The float32 at that place, from 0 to 2**32 - 1, among all of them in ascending order."""
    bits = tl.where(rank >= 2**31, rank - 2**31, 2**31 - 1 - rank).to(tl.int32)
    size = bits.to(tl.float32, bitcast=True)
    return tl.where(rank >= 2**31, size, -size)


@triton.jit
def _highest_floor(
    row: tl.tensor,
    wanted: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    MASK_ID: tl.constexpr,
    TOKEN_LIMIT: tl.constexpr,
    CHUNK: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps the `wanted` mass. Finding it bit by bit needs no sort."""
    rank = tl.zeros((), tl.int64)
    bit = tl.full((), 2**31, tl.int64)
    for _ in range(BITS):
        mass = _mass_from(row, _float_of(rank + bit), peak, scale, MASK_ID, TOKEN_LIMIT, CHUNK)
        rank = tl.where(mass >= wanted, rank + bit, rank)
        bit = bit >> 1
    floor = _float_of(rank)
    return tl.where(floor > _LOWEST, floor, _LOWEST)


@triton.jit
def find_floors(
    logits: tl.tensor,
    pass_index: tl.tensor,
    counts: tl.tensor,
    rules: tl.tensor,
    floors: tl.tensor,
    VOCAB: tl.constexpr,
    MASK_ID: tl.constexpr,
    TOKEN_LIMIT: tl.constexpr,
    CHUNK: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """The least logit that each row may draw. BITS leading bits of a float32 tell two logits apart."""
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB
    own = tl.load(pass_index + tl.program_id(0))
    top_k = tl.load(counts + own * 8 + 7)
    temperature = tl.load(rules + own * _RULE + 2)
    top_p = tl.load(rules + own * _RULE + 3)
    reach = tl.load(rules + own * _RULE + 4)
    floor = tl.full((), _LOWEST, tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (-reach > _LOWEST)):
        peaks = tl.full([CHUNK], _LOWEST, tl.float32)
        for start in range(0, TOKEN_LIMIT, CHUNK):
            peaks = tl.maximum(peaks, _eligible(row, start + tl.arange(0, CHUNK), MASK_ID, TOKEN_LIMIT))
        peak = tl.max(peaks)
        if top_k > 0:
            flat = tl.zeros((), tl.float32)
            floor = _highest_floor(row, top_k.to(tl.float32), peak, flat, MASK_ID, TOKEN_LIMIT, CHUNK, BITS)
        if top_p < 1:
            scale = 1 / temperature
            # The best token weighs 1, and is always kept.
            wanted = tl.maximum(top_p * _mass_from(row, floor, peak, scale, MASK_ID, TOKEN_LIMIT, CHUNK), 0.5)
            floor = _highest_floor(row, wanted, peak, scale, MASK_ID, TOKEN_LIMIT, CHUNK, BITS)
        floor = tl.maximum(floor, peak - reach)
    tl.store(floors + tl.program_id(0), floor)


@triton.jit
def scan(
    logits: tl.tensor,
    floors: tl.tensor,
    positions: tl.tensor,
    pass_index: tl.tensor,
    counts: tl.tensor,
    rules: tl.tensor,
    summaries: tl.tensor,
    VOCAB: tl.constexpr,
    MASK_ID: tl.constexpr,
    TOKEN_LIMIT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Reduce a chunk of a row to its softmax sums and best token. The grid is (rows, chunks).

    A logit that is not finite makes the first sum NaN, and through it the row's confidence.
    """
    row = tl.program_id(0)
    tokens = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    row_logits = logits + row.to(tl.int64) * VOCAB
    values = tl.load(row_logits + tokens, tokens < VOCAB, 0.0).to(tl.float32)
    finite = tl.abs(values) < float("inf")
    values = tl.where((tokens < VOCAB) & (values > _LOWEST), values, _LOWEST)
    own = tl.load(pass_index + row)
    temperature = tl.load(rules + own * _RULE + 2)
    scores = values
    if temperature > 0:
        key_low, key_high = tl.load(counts + own * 8 + 4), tl.load(counts + own * 8 + 5)
        scores = values + temperature * _gumbel(key_low, key_high, tl.load(positions + row), tokens)
        scores = tl.where(values >= tl.load(floors + row), scores, -float("inf"))
    scores = tl.where((tokens < TOKEN_LIMIT) & (tokens != MASK_ID), scores, -float("inf"))
    best_score = tl.max(scores)
    best = tl.min(tl.where(scores == best_score, tokens, VOCAB - 1))

    peak = tl.max(values)
    weights = tl.exp(values - peak)
    summary = summaries + (row * tl.num_programs(1) + tl.program_id(1)) * 8
    tl.store(summary, peak)
    tl.store(summary + 1, tl.sum(tl.where(finite, weights, float("nan"))))
    tl.store(summary + 2, tl.sum(weights * (values - peak)))
    tl.store(summary + 3, best_score)
    tl.store(summary + 4, best.to(tl.float32))


@triton.jit
def choose(
    logits: tl.tensor,
    summaries: tl.tensor,
    pass_index: tl.tensor,
    counts: tl.tensor,
    choice: tl.tensor,
    confidence: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Combine a row's summaries from `scan` into its token and its confidence."""
    row = tl.program_id(0)
    chunks = tl.arange(0, BLOCK)
    exists = chunks < CHUNKS
    summary = summaries + (row * CHUNKS + chunks) * 8
    peaks = tl.load(summary, exists, _LOWEST)
    totals = tl.load(summary + 1, exists, 0.0)
    scores = tl.load(summary + 3, exists, -float("inf"))
    token = tl.min(tl.where(scores == tl.max(scores), tl.load(summary + 4, exists, VOCAB - 1), VOCAB - 1))
    token = token.to(tl.int32)

    peak = tl.max(peaks)
    scales = tl.exp(peaks - peak)
    total = tl.sum(totals * scales)
    if tl.load(counts + tl.load(pass_index + row) * 8 + 6) != 0:
        moments = tl.load(summary + 2, exists, 0.0) + totals * (peaks - peak)
        measure = tl.sum(moments * scales) / total - tl.log(total)
    else:
        measure = tl.exp(tl.load(logits + row.to(tl.int64) * VOCAB + token).to(tl.float32) - peak) / total
    tl.store(choice + row, token)
    measure = tl.where(measure > _LOWEST, measure, _LOWEST)
    tl.store(confidence + row, tl.where(total < float("inf"), measure, float("nan")))


@triton.jit
def cap_logits(
    logits: tl.tensor, out: tl.tensor, CAP: tl.constexpr, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """The grid is (rows, chunks)."""
    tokens = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    places = tl.program_id(0).to(tl.int64) * VOCAB + tokens
    values = tl.load(logits + places, tokens < VOCAB).to(tl.float32)
    tl.store(out + places, CAP - 2 * CAP / (tl.exp(values * (2 / CAP)) + 1), tokens < VOCAB)


@triton.jit
def summarize(
    logits: tl.tensor,
    pass_index: tl.tensor,
    rules: tl.tensor,
    summary: tl.tensor,
    probabilities: tl.tensor,
    VOCAB: tl.constexpr,
    MASK_ID: tl.constexpr,
    TOKEN_LIMIT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A row for each program. Each lane keeps running softmax sums, as in FlashAttention."""
    row = tl.program_id(0).to(tl.int64)
    scale = 1.0
    if probabilities is not None:
        temperature = tl.load(rules + tl.load(pass_index + row) * _RULE + 2)
        scale = tl.where(temperature > 0, 1 / temperature, 1.0)
    peaks, bests = tl.full([CHUNK], _LOWEST, tl.float32), tl.full([CHUNK], _LOWEST, tl.float32)
    totals, moments = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    best_tokens = tl.zeros([CHUNK], tl.int32)
    for start in tl.range(0, VOCAB, CHUNK, num_stages=3):
        tokens = start + tl.arange(0, CHUNK)
        values = tl.load(logits + row * VOCAB + tokens, tokens < VOCAB, 0.0).to(tl.float32)
        values = tl.where(tokens < VOCAB, values, _LOWEST)
        better = (values > bests) & (tokens < TOKEN_LIMIT) & (tokens != MASK_ID)
        bests, best_tokens = tl.where(better, values, bests), tl.where(better, tokens, best_tokens)
        # Of the old peak and the new value, the larger weighs 1.
        gap = tl.maximum(-tl.abs(values - peaks) * scale, _LOWEST)
        weight, rises = tl.exp(gap), values > peaks
        moments = tl.where(rises, (moments + totals * gap) * weight, moments + gap * weight)
        totals = tl.where(rises, totals * weight + 1, totals + weight)
        peaks = tl.maximum(peaks, values)

    peak, best = tl.max(peaks), tl.max(bests)
    gaps = tl.maximum((peaks - peak) * scale, _LOWEST)
    total = tl.sum(totals * tl.exp(gaps))
    tl.store(summary + row * 4, tl.min(tl.where(bests == best, best_tokens, VOCAB - 1)).to(tl.float32))
    tl.store(summary + row * 4 + 1, tl.exp((best - peak) * scale) / total)
    tl.store(summary + row * 4 + 2, tl.log(total) - tl.sum((moments + totals * gaps) * tl.exp(gaps)) / total)
    if probabilities is not None:
        for start in tl.range(0, VOCAB, CHUNK, num_stages=3):
            tokens = start + tl.arange(0, CHUNK)
            values = tl.load(logits + row * VOCAB + tokens, tokens < VOCAB, 0.0).to(tl.float32)
            weights = tl.exp((values - peak) * scale) * (1 / total)
            tl.store(probabilities + row * VOCAB + tokens, weights, tokens < VOCAB)


@triton.jit(do_not_specialize=["height"])
def renoise(
    tokens: tl.tensor,
    token_index: tl.tensor,
    positions: tl.tensor,
    pass_index: tl.tensor,
    counts: tl.tensor,
    rules: tl.tensor,
    signal_rows: tl.tensor,
    choice: tl.tensor,
    summary: tl.tensor,
    height: tl.tensor,
    VOCAB: tl.constexpr,
    CANVAS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row for each program. It sums the lesser entropies of its canvas, which needs no sort."""
    row = tl.program_id(0)
    signal_row = tl.load(signal_rows + row)
    if signal_row < 0:
        return
    own = tl.load(pass_index + row)
    others = row - signal_row % CANVAS + tl.arange(0, BLOCK)
    inside = tl.load(pass_index + others, others < height, -1) == own
    inside &= tl.load(signal_rows + others, inside, -1) >= 0
    entropy, entropies = tl.load(summary + row * 4 + 2), tl.load(summary + others * 4 + 2, inside, 0.0)
    before = (entropies < entropy) | ((entropies == entropy) & (others < row))
    kept = tl.sum(tl.where(before, entropies, 0.0)) <= tl.load(rules + own * _RULE)
    key_low, key_high = tl.load(counts + own * 8 + 4), tl.load(counts + own * 8 + 5)
    random = _mix(_mix(tl.load(positions + row) + key_high) ^ key_low.to(tl.uint32)) % VOCAB
    tl.store(tokens + tl.load(token_index + row), tl.where(kept, tl.load(choice + row), random.to(tl.int32)))


@triton.jit
def _open_confidence(
    tokens: tl.tensor, token_index: tl.tensor, confidence: tl.tensor, rows: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """The confidence of candidates that are still masked, and -inf for the rest."""
    is_open = tl.load(tokens + tl.load(token_index + rows, rows < end, 0), rows < end, 0) < 0
    return tl.load(confidence + rows, is_open, -float("inf"))


@triton.jit
def count_to_commit(
    count: tl.tensor, factor: tl.tensor, masks: tl.tensor, confident: tl.tensor, first_failing: tl.tensor
) -> tl.tensor:
    """Of a pass's `masks`, `confident` reach its threshold, and `first_failing` is first below its bar."""
    fewest = tl.load(count + 2)
    spread = (tl.load(count + 3) - fewest + 1).to(tl.uint32)
    drawn = fewest + (_mix(tl.load(count + 4) ^ tl.load(count + 5)) % spread).to(tl.int32)
    by_factor = tl.where(first_failing < masks, first_failing - 1, masks)
    return tl.minimum(tl.where(factor > 0, by_factor, tl.maximum(drawn, confident)), masks)


@triton.jit
def commit(
    tokens: tl.tensor,
    token_index: tl.tensor,
    counts: tl.tensor,
    rules: tl.tensor,
    choice: tl.tensor,
    confidence: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`commit_rule` in Triton, a pass for each program. Until the end, `out` holds the candidates' ranks."""
    count = counts + tl.program_id(0) * 8
    first = tl.load(count)
    end = first + tl.load(count + 1)
    threshold = tl.load(rules + tl.program_id(0) * _RULE)
    factor = tl.load(rules + tl.program_id(0) * _RULE + 1)

    masks = 0
    confident = 0
    broken = 0
    first_failing = 2**30
    for start in range(first, end, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        own = _open_confidence(tokens, token_index, confidence, rows, end)
        place = tl.full([BLOCK], 1, tl.int32)
        for other_start in range(first, end, BLOCK):
            others = other_start + tl.arange(0, BLOCK)
            other = _open_confidence(tokens, token_index, confidence, others, end)[None, :]
            ahead = (other > own[:, None]) | ((other == own[:, None]) & (others[None, :] < rows[:, None]))
            place += tl.sum(ahead.to(tl.int32), 1)
        is_open = own > -float("inf")
        masks += tl.sum(is_open.to(tl.int32))
        broken += tl.sum(tl.where(own < float("inf"), 0, 1))
        confident += tl.sum((is_open & (own >= threshold)).to(tl.int32))
        fails = is_open & (place > 1) & (own < 1 - factor / (place + 1))
        first_failing = tl.minimum(first_failing, tl.min(tl.where(fails, place, 2**30)))
        tl.store(out + rows, place, rows < end)

    chosen = count_to_commit(count, factor, masks, confident, first_failing)

    tl.debug_barrier()
    for start in range(first, end, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        inside = rows < end
        wins = inside & (tl.load(out + rows, inside, 0) <= tl.where(broken > 0, 0, chosen))
        index = tl.load(token_index + rows, inside, 0)
        before = tl.load(tokens + index, wins, -1)
        after = tl.where(before == -1, tl.load(choice + rows, wins, -1), -2 - before)
        tl.debug_barrier()  # several threads may hold the same element
        tl.store(tokens + index, after, wins)
        tl.store(out + rows, tl.where(broken > 0, _NOT_FINITE, after), inside)
