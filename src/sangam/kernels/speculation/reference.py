"""Drafting and verifying in plain PyTorch. `core.request.branches` describes a request's rows."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from sangam.core.request.branches import MAX_GUESSES, WIDEST_BLOCK
from sangam.core.request.state import MASKED, pinned
from sangam.core.step import NOT_FINITE
from sangam.kernels.attention.tables import PagedKV
from sangam.kernels.sampling.commit_rule import commit_count
from sangam.kernels.sampling.tables import Candidates, PassCounts, PassRule
from sangam.kernels.speculation.tables import RANK_SETS, BranchRecord, BranchTables, Guessing


def draft(tokens: Tensor, kv: PagedKV, kept: Guessing, tables: BranchTables, sampler: Candidates) -> None:
    """Fill the tables of each request's rows. `tokens` is [slots, positions]."""
    for record, here, number in _requests(tokens, kept, tables):
        width, row = record.width, record.first_row
        block = tokens[record.slot, here : here + width].tolist()
        places = torch.arange(here, here + width) % WIDEST_BLOCK
        choices, confidences = (table[record.slot, places].tolist() for table in kept[1:])
        masks = [lane for lane in range(width) if block[lane] < 0]
        masks.sort(key=lambda lane: (lane // record.part, -confidences[lane]))
        # Where a rule commits several tokens a pass, a rank stands for that many.
        rules = [_rule(record, number + later) for later in range(MAX_GUESSES + 1)]
        edges = list(accumulate(max(PassCounts(*one).fewest, 1) for one in sampler.counts[rules].tolist()))
        ranks = {lane: min(bisect_right(edges, place), MAX_GUESSES) for place, lane in enumerate(masks)}

        # For each block of rows: its tokens, start and limit, where its KV goes, and the passes before it.
        blocks: list[tuple[list[int], int, int, str, int]] = []
        if record.before:
            earlier = tokens[record.slot, max(here - width, 0) :][:width].tolist()
            stale = len(masks) == width and here > 0
            blocks.append((earlier, max(here - width, 0), max(here, 1), "pages" if stale else "nowhere", 0))
        for bits in RANK_SETS[record.chain][: record.copies]:
            guess = _filled(block, choices, [lane for lane in masks if bits >> ranks[lane] & 1])
            blocks.append((guess, here, here, "scratch", bits.bit_count()))
        if record.beyond:
            passes = max(ranks.values(), default=0) + 1
            blocks.append((_filled(block, choices, masks), here, here + width, "pages", passes))
            following = min(here + width, record.end - width)
            ids = tokens[record.slot, following : following + width].tolist()
            blocks.append((ids, following, here + width, "scratch", passes))

        for ids, start, limit, home, passes in blocks:
            rows, own = slice(row, row + width), tables.first_scratch + row
            keys = torch.arange(width, device=tokens.device) + (own if home == "scratch" else start)
            kv_rows = kv.page_table[record.slot, keys // kv.page_size] * kv.page_size + keys % kv.page_size
            tables.tokens[rows], tables.position[rows] = torch.tensor(ids), torch.arange(start, start + width)
            tables.kv_row[rows] = -1 if home == "nowhere" else kv_rows
            tables.limits[rows], tables.rule[rows] = limit, _rule(record, number + passes)
            tables.ranges[rows] = torch.tensor([record.resume, own, own + width * (home == "scratch")])
            row += width


def verify(
    tokens: Tensor,
    kept: Guessing,
    tables: BranchTables,
    sampler: Candidates,
    choice: Tensor,
    confidence: Tensor,
    out: Tensor,
) -> None:
    """Run each request's passes for as long as some branch had the very tokens that the next pass needs.

    From a request's first row on, `out` gets a row for each position of its block, and of the next if it
    has `beyond`: the position, the token, which of these passes committed it or -1, and how many passes
    there were. That count is NOT_FINITE if the first could not commit.
    """
    for record, here, number in _requests(tokens, kept, tables):
        width, span = record.width, record.width * (1 + record.beyond)
        window = tokens[record.slot, here : min(here + span, record.end)]
        places = torch.arange(here, here + span, device=tokens.device)
        first = record.first_row + width * record.before
        branches = [slice(row, row + width) for row in range(first, first + width * record.copies, width)]
        if record.beyond:
            branches.append(slice(branches[-1].stop, branches[-1].stop + span))
            _keep(kept, record.slot, places, choice[branches[-1]], confidence[branches[-1]])
        result = out[record.first_row :][:span]
        result[:, 0], result[:, 1:], passes = places, -1, 0
        while passes < len(branches) and len(masks := (window < 0).nonzero()[:, 0]):
            rule = _rule(record, number + passes)
            counts, floats = (
                PassCounts(*sampler.counts[rule].tolist()),
                PassRule(*sampler.rules[rule].tolist()),
            )
            masks = masks[masks // record.part == masks[0] // record.part]
            usable = [rows for rows in branches if (masks[0] >= width) == (rows.stop - rows.start > width)]
            if record.assumed_passes:
                usable = usable[min(passes, len(usable) - 1) :] if passes < record.assumed_passes else []
            else:
                usable = [
                    rows
                    for rows in usable
                    if tables.tokens[rows].equal(window[: rows.stop - rows.start])
                    and (floats.temperature == 0 or tables.rule[rows.start] == rule)
                ]
            if not usable:
                break
            chosen, measure = choice[usable[0]], confidence[usable[0]]
            if measure[masks].isnan().any():
                passes = passes or NOT_FINITE  # a later pass fails in the next forward, as its first
                break
            ranked, order = measure[masks].sort(descending=True, stable=True)
            won = masks[order[: commit_count(ranked, counts, floats)]]
            window[won] = result[won, 1] = torch.where(window[won] == MASKED, chosen[won], -2 - window[won])
            result[won, 2] = passes
            _keep(kept, record.slot, places[: len(chosen)], chosen, measure)
            passes += 1
        result[:, 3], kept.numbers[record.slot] = passes, number + max(passes, 0)


def _requests(
    tokens: Tensor, kept: Guessing, tables: BranchTables
) -> Iterator[tuple[BranchRecord, int, int]]:
    """Each record, with the start of its first block that has masks, or else its last, and its next pass."""
    for record in map(BranchRecord._make, tables.records.tolist()):
        if record.width:
            ahead = tokens[record.slot, record.start : record.end].tolist()
            first = next((lane for lane, token in enumerate(ahead) if token < 0), len(ahead) - 1)
            number = int(kept.numbers[record.slot]) if record.follows else record.number
            yield record, record.start + first // record.width * record.width, number


def _rule(record: BranchRecord, number: int) -> int:
    return record.first_rule + min(number - record.number, record.rules - 1)


def _filled(block: list[int], choices: list[int], lanes: list[int]) -> list[int]:
    filled = block.copy()
    for lane in lanes:
        filled[lane] = choices[lane] if block[lane] == MASKED else pinned(block[lane])
    return filled


def _keep(kept: Guessing, slot: int, positions: Tensor, choice: Tensor, confidence: Tensor) -> None:
    kept.choices[slot, positions % WIDEST_BLOCK] = choice
    kept.confidences[slot, positions % WIDEST_BLOCK] = confidence
