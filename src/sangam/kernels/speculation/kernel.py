"""Drafting and verifying in Triton, with a program for each request and a lane for each position."""

import triton
import triton.language as tl

from sangam.core.request.branches import MAX_GUESSES, WIDEST_BLOCK
from sangam.core.step import NOT_FINITE
from sangam.kernels.sampling.kernel import count_to_commit
from sangam.kernels.sampling.tables import PassRule

_LANES = tl.constexpr(WIDEST_BLOCK)
_BRANCHES = tl.constexpr(MAX_GUESSES + 1)
_NOT_FINITE = tl.constexpr(NOT_FINITE)
_RULE = tl.constexpr(len(PassRule._fields))
# The fields of BranchRecord:
_SLOT, _FIRST_ROW, _WIDTH, _START, _END, _PART, _RESUME, _BEFORE = map(tl.constexpr, range(8))
_COPIES, _BEYOND, _FIRST_RULE, _RULES, _NUMBER, _FOLLOWS, _CHAIN, _ASSUMED = map(tl.constexpr, range(8, 16))


@triton.jit
def _locate(record: tl.tensor, own_tokens: tl.tensor, numbers: tl.tensor) -> tl.tuple:
    """The start of the first block that has masks, or else of the last, and the number of the next pass."""
    start, end, width = tl.load(record + _START), tl.load(record + _END), tl.load(record + _WIDTH)
    lanes = tl.arange(0, _LANES)
    masked = tl.load(own_tokens + start + lanes, start + lanes < end, 0) < 0
    here = start + tl.min(tl.where(masked, lanes, end - start - 1)) // width * width
    counted = tl.load(numbers + tl.load(record + _SLOT))
    return here, tl.where(tl.load(record + _FOLLOWS) != 0, counted, tl.load(record + _NUMBER))


@triton.jit
def _rule(record: tl.tensor, number: tl.tensor) -> tl.tensor:
    later = tl.minimum(number - tl.load(record + _NUMBER), tl.load(record + _RULES) - 1)
    return tl.load(record + _FIRST_RULE) + later


@triton.jit
def _outranks(confidence: tl.tensor) -> tl.tensor:
    """Whether the lane of each column goes before that of each row. Of equals, the left one does."""
    lanes, own, other = tl.arange(0, _LANES), confidence[:, None], confidence[None, :]
    return (other > own) | ((other == own) & (lanes[None, :] < lanes[:, None]))


@triton.jit
def draft(
    tokens: tl.tensor,
    page_table: tl.tensor,
    numbers: tl.tensor,
    choices: tl.tensor,
    confidences: tl.tensor,
    records: tl.tensor,
    rank_sets: tl.tensor,
    counts: tl.tensor,
    row_tokens: tl.tensor,
    position: tl.tensor,
    kv_row: tl.tensor,
    limits: tl.tensor,
    ranges: tl.tensor,
    row_rule: tl.tensor,
    STRIDE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    FIRST_SCRATCH: tl.constexpr,
) -> None:
    record = records + tl.program_id(0) * 16
    width = tl.load(record + _WIDTH)
    if width > 0:
        slot, lanes, bits = tl.load(record + _SLOT), tl.arange(0, _LANES), tl.arange(0, _BRANCHES)
        own_tokens, inside = tokens + slot * STRIDE, lanes < width
        here, number = _locate(record, own_tokens, numbers)
        block = tl.load(own_tokens + here + lanes, inside, 0)
        kept = slot * _LANES + (here + lanes) % _LANES
        filled = tl.where(block == -1, tl.load(choices + kept), -2 - block)
        part, masked = lanes // tl.load(record + _PART), block < 0
        same_part = part[None, :] == part[:, None]
        ahead = (part[None, :] < part[:, None]) | (same_part & _outranks(tl.load(confidences + kept)))
        place = tl.sum((ahead & masked[None, :]).to(tl.int32), 1)
        edges = tl.cumsum(tl.maximum(tl.load(counts + _rule(record, number + bits) * 8 + 2), 1))
        rank = tl.minimum(tl.sum((edges[None, :] <= place[:, None]).to(tl.int32), 1), _BRANCHES - 1)
        passes_to_fill = tl.max(tl.where(masked, rank, 0)) + 1
        stale = (tl.sum(masked.to(tl.int32)) == width) & (here > 0)

        copies, before = tl.load(record + _COPIES), tl.load(record + _BEFORE)
        first_row, end = tl.load(record + _FIRST_ROW), tl.load(record + _END)
        own_sets, resume = rank_sets + tl.load(record + _CHAIN) * _BRANCHES, tl.load(record + _RESUME)
        for index in range(before + copies + 2 * tl.load(record + _BEYOND)):
            copy = index - before
            is_before, is_whole, is_next = copy < 0, copy == copies, copy > copies
            is_copy = (copy >= 0) & (copy < copies)
            rank_set = tl.load(own_sets + copy, is_copy, 0)
            start = tl.where(is_before, tl.maximum(here - width, 0), here)
            start = tl.where(is_next, tl.minimum(here + width, end - width), start)
            guessed = masked & (is_whole | (((rank_set >> rank) & 1) != 0))
            ids = tl.where(guessed, filled, tl.load(own_tokens + start + lanes, inside, 0))
            passes = tl.where(copy >= copies, passes_to_fill, tl.sum((rank_set >> bits) & 1))

            rows, in_scratch = first_row + index * width + lanes, is_copy | is_next
            keys = tl.where(in_scratch, FIRST_SCRATCH + rows, start + lanes)
            pool_rows = (
                tl.load(page_table + slot * TABLE_WIDTH + keys // PAGE, inside, 0) * PAGE + keys % PAGE
            )
            limit = tl.where(is_before, tl.maximum(here, 1), tl.where(is_copy, here, here + width))
            own = FIRST_SCRATCH + first_row + index * width
            tl.store(row_tokens + rows, ids, inside)
            tl.store(position + rows, start + lanes, inside)
            tl.store(kv_row + rows, tl.where((copy >= 0) | stale, pool_rows, -1), inside)
            tl.store(limits + rows, limit, inside)
            tl.store(row_rule + rows, _rule(record, number + passes), inside)
            tl.store(ranges + rows * 3, resume, inside)
            tl.store(ranges + rows * 3 + 1, own, inside)
            tl.store(ranges + rows * 3 + 2, tl.where(in_scratch, own + width, own), inside)


@triton.jit
def verify(
    tokens: tl.tensor,
    numbers: tl.tensor,
    choices: tl.tensor,
    confidences: tl.tensor,
    records: tl.tensor,
    row_tokens: tl.tensor,
    row_rule: tl.tensor,
    counts: tl.tensor,
    rules: tl.tensor,
    choice: tl.tensor,
    confidence: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
) -> None:
    record = records + tl.program_id(0) * 16
    width = tl.load(record + _WIDTH)
    if width > 0:
        slot, lanes, branch = tl.load(record + _SLOT), tl.arange(0, _LANES), tl.arange(0, _BRANCHES)
        copies, beyond = tl.load(record + _COPIES), tl.load(record + _BEYOND)
        own_tokens, span, assumed = tokens + slot * STRIDE, width * (1 + beyond), tl.load(record + _ASSUMED)
        here, number = _locate(record, own_tokens, numbers)
        exists = (lanes < span) & (here + lanes < tl.load(record + _END))
        window = tl.load(own_tokens + here + lanes, exists, 0)
        part = lanes // tl.load(record + _PART)

        first = tl.load(record + _FIRST_ROW) + width * tl.load(record + _BEFORE)
        widths = tl.where(branch < copies, width, tl.where(branch < copies + beyond, span, 0))
        covered = lanes[None, :] < widths[:, None]
        drafted = tl.load(row_tokens + first + branch[:, None] * width + lanes[None, :], covered, 0)
        drafted_rule = tl.load(row_rule + first + branch * width, widths > 0, 0)
        known = lanes < span * beyond
        kept_choice = tl.load(choice + first + copies * width + lanes, known, 0)
        kept_confidence = tl.load(confidence + first + copies * width + lanes, known, 0.0)

        written_in = tl.full([_LANES], -1, tl.int32)
        passes = 0
        failed = 0
        going = 1
        while going > 0:
            rule = _rule(record, number + passes)
            first_part = tl.min(tl.where(window < 0, part, _LANES))
            is_open = (window < 0) & (part == first_part)
            in_next = tl.sum((is_open & (lanes >= width)).to(tl.int32)) > 0
            equal = tl.sum((covered & (drafted != window[None, :])).to(tl.int32), 1) == 0
            same_draws = tl.where(tl.load(rules + rule * _RULE + 2) > 0, drafted_rule, rule) == rule
            assumed_right = (passes < assumed) & (branch >= tl.minimum(passes, copies - 1))
            usable = tl.where(assumed > 0, assumed_right, equal & same_draws)
            usable = usable & (widths > 0) & ((branch >= copies) == in_next)
            found = tl.min(tl.where(usable, branch, _BRANCHES))
            runs = (found < _BRANCHES) & (first_part < _LANES) & (passes < copies + beyond)

            reach = tl.where(runs, tl.where(in_next, span, width), 0)
            read = lanes < reach
            chosen = tl.load(choice + first + found * width + lanes, read, 0)
            measure = tl.load(confidence + first + found * width + lanes, read, 0.0)
            broken = tl.sum(tl.where(is_open, tl.where(measure < float("inf"), 0, 1), 0)) > 0
            failed = tl.where(broken & (passes == 0), 1, 0)
            going = tl.where(broken, 0, runs.to(tl.int32))

            place = tl.sum((_outranks(measure) & is_open[None, :]).to(tl.int32), 1) + 1
            threshold, factor = tl.load(rules + rule * _RULE), tl.load(rules + rule * _RULE + 1)
            confident = tl.sum((is_open & (measure >= threshold)).to(tl.int32))
            fails = is_open & (place > 1) & (measure < 1 - factor / (place + 1))
            first_failing, masks = tl.min(tl.where(fails, place, 2**30)), tl.sum(is_open.to(tl.int32))
            count = count_to_commit(counts + rule * 8, factor, masks, confident, first_failing)
            wins = is_open & (place <= count * going)
            window = tl.where(wins, tl.where(window == -1, chosen, -2 - window), window)
            written_in = tl.where(wins, passes, written_in)
            read = lanes < reach * going
            kept_choice = tl.where(read, chosen, kept_choice)
            kept_confidence = tl.where(read, measure, kept_confidence)
            known = known | read
            passes += going

        tl.debug_barrier()  # several threads may hold the same element
        tl.store(own_tokens + here + lanes, window, written_in >= 0)
        tl.store(numbers + slot, number + passes)
        tl.store(choices + slot * _LANES + (here + lanes) % _LANES, kept_choice, known)
        tl.store(confidences + slot * _LANES + (here + lanes) % _LANES, kept_confidence, known)
        result = out + (tl.load(record + _FIRST_ROW) + lanes) * 4
        tl.store(result, here + lanes, lanes < span)
        tl.store(result + 1, tl.where(written_in >= 0, window, -1), lanes < span)
        tl.store(result + 2, written_in, lanes < span)
        tl.store(result + 3, tl.where(failed > 0, _NOT_FINITE, passes), lanes < span)
