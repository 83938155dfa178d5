"""Turns a step's passes into the tables that the model and the sampler read."""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch

from sangam.core.request.decoding import Decoding
from sangam.core.request.passes import Pass
from sangam.core.request.rules import Commit
from sangam.core.request.state import MASKED, first_canvas
from sangam.core.step import Step
from sangam.engine.gemma_inputs import GemmaInputs
from sangam.engine.packing import Array, PackedTables
from sangam.engine.slots import SlotTables
from sangam.kernels.attention.tables import AttentionWork, Span
from sangam.kernels.backend import Kernels
from sangam.kernels.lora.tables import AdapterTiles
from sangam.kernels.sampling import noise
from sangam.kernels.sampling.tables import Candidates, PassCounts, PassRule
from sangam.models.spec import ModelSpec
from sangam.models.transformer import TrunkRows

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class TrunkInputs:
    """The inputs of the model's trunk: the rows of all passes, packed end to end and padded to `size`."""

    def __init__(
        self, size: int, passes: int, kernels: Kernels, slots: SlotTables, spec: ModelSpec, adapters: int = 0
    ) -> None:
        """`adapters` is how many are loaded, or 0 for steps that use none."""
        self._size, self._kernels, self._slots = size, kernels, slots
        self._routing_block = spec.routing_block
        sizes = dict.fromkeys(("token_index", "position", "kv_row"), size)
        sizes["adapters"] = adapters and AdapterTiles.table_size(size, adapters)
        self._gemma = GemmaInputs(size, 2 * passes, kernels, slots, spec) if spec.gemma else None
        sizes |= self._gemma.sizes if self._gemma else {}
        tables, attention = _with_attention(sizes, size, 2 * passes, kernels, slots, spec)
        self._tables = tables
        tiles = AdapterTiles(tables["adapters"]) if adapters else None
        self.rows = TrunkRows(tables["token_index"], tables["position"], tables["kv_row"], attention, tiles)
        if self._gemma:
            self.rows = self._gemma.add_to(self.rows, tables)

    def fill(self, step: Step) -> None:
        slots, spans, limited = self._slots, self.rows.attention.spans, self.rows.attention.limits is not None
        spans.clear()
        adapters = []  # of each span
        with self._tables.fill() as host:
            end = 0
            for slot, pass_ in step.passes.items():
                seq = slots.sequences[slot]
                rows, decoding = pass_.rows, seq.decoding
                start, end = end, end + len(rows)
                if self._routing_block > 1 and decoding.causal:  # warm-up's made-up passes are not causal
                    assert rows[0] % self._routing_block == len(rows) % self._routing_block == 0
                index = slice(rows.start, rows.stop) if isinstance(rows, range) else np.array(rows)
                host["kv_row"][start:end] = slots.kv_rows[slot][index]
                positions, token_index = host["position"][start:end], host["token_index"][start:end]
                positions[:] = slots.positions[index]
                # The rows before `middle` follow the model's causal mask, and the others see every key.
                middle = end - (pass_.keys - (pass_.open_from or pass_.keys)) if decoding.causal else start
                if start < middle:
                    host["limits"][start:middle] = block = decoding.attention_block
                    spans.append(Span(start, middle - start, slot, rows[middle - start - 1] + 1, block))
                    adapters.append(decoding.adapter)
                if middle < end:
                    spans.append(Span(middle, end - middle, slot, pass_.keys))
                    adapters.append(adapter_of(pass_, decoding))
                    if limited:
                        host["limits"][middle:end] = pass_.keys
                if decoding.suffix_window is not None and rows[-1] == pass_.keys - 1:
                    positions[-1] = seq.length - 1  # see `keys_in_block`
                np.add(positions, slot % slots.count * slots.stride, token_index)
                if slot >= slots.count:  # a twin
                    token_index[slots.hidden[slot][positions]] = slots.always_masked
                if pass_.rebuilds:
                    first = np.array(seq.prompt + first_canvas(decoding))
                    token_index[first[positions] == MASKED] = slots.always_masked
            host["kv_row"][end:] = -1
            if limited:  # so far each row has the size of its block, and it sees up to that block's end
                host["limits"][:end] *= host["position"][:end] // host["limits"][:end] + 1
            if self._gemma:
                self._gemma.fill(step, self.rows, host)
            if self.rows.adapters is not None:
                fill_adapters(adapters, spans, self._size, host["adapters"])
            self._kernels.fill_attention_table(spans, self._size, host["tiles"])


class HeadInputs:
    """The inputs of the model's head and the sampler: a row for each candidate, padded to `size`."""

    def __init__(
        self, size: int, passes: int, kernels: Kernels, slots: SlotTables, spec: ModelSpec, adapters: int = 0
    ) -> None:
        self._size, self._kernels, self._slots, self._shifted = size, kernels, slots, spec.shifted
        sizes = dict.fromkeys(("trunk_row", "token_index", "position", "pass_index"), size)
        self.canvas = spec.block_length or 0 if spec.method == "denoise" else 0
        sizes["signal_row"] = size if self.canvas else 0
        sizes["counts"] = passes * len(PassCounts._fields)
        sizes["rules"] = passes * len(PassRule._fields)
        sizes["adapters"] = adapters and AdapterTiles.table_size(size, adapters)
        tables, self.attention = _with_attention(sizes, size, passes, kernels, slots, spec)
        self._tables = tables
        self.trunk_rows = tables["trunk_row"]
        self.signal_rows = tables["signal_row"]  # where self-conditioning keeps each row's soft embedding
        self.adapters = AdapterTiles(tables["adapters"]) if adapters else None
        self.candidates = Candidates(
            tables["token_index"],
            tables["position"],
            tables["pass_index"],
            tables["counts"].view(passes, -1),
            tables["rules"].view(torch.float32).view(passes, -1),
        )

    def fill(self, step: Step) -> None:
        spans = self.attention.spans
        spans.clear()
        offsets: list[int] = []
        trunk_rows: list[int] = []
        counts: list[int] = []
        rules: list[float] = []
        origins = []
        trunk_start = 0
        for index, (slot, pass_) in enumerate(step.passes.items()):
            seq, commit = self._slots.sequences[slot], pass_.commit
            decoding, prompt_length, size = seq.decoding, len(seq.prompt), len(pass_.candidates)
            spans.append(Span(len(offsets), size, slot, pass_.keys))
            temperature, draw, shifted, committable = decoding.temperature, pass_.number, self._shifted, size
            if query := pass_.query:
                temperature, draw, shifted, committable = query.temperature, query.draw, query.shifted, 0
            elif decoding.scoring:
                shifted, committable = decoding.scoring.shifted, 0
            elif slot >= self._slots.count:  # a twin
                committable = 0
            sampler_row(counts, rules, len(offsets), committable, decoding, commit, temperature, draw)
            offsets += pass_.candidates
            # A shifted model predicts each position from the row before it.
            trunk_rows += _row_indices(pass_.candidates, prompt_length - shifted, pass_.rows, trunk_start)
            block = decoding.attention_block if decoding.causal and not pass_.open_from else pass_.keys
            origins.append((index, slot, prompt_length, block, shifted, adapter_of(pass_, decoding)))
            trunk_start += len(pass_.rows)

        for_each_row = np.repeat(np.array(origins), [span.rows for span in spans], axis=0)
        indices, row_slots, prompt_lengths, blocks, shifts, _ = for_each_row.T
        positions = prompt_lengths + offsets
        real = len(offsets)
        with self._tables.fill() as host:
            host["position"][:real] = positions
            host["pass_index"][:real] = indices
            host["token_index"][:real] = row_slots % self._slots.count * self._slots.stride + positions
            host["trunk_row"][:real] = trunk_rows
            if self.attention.limits is not None:
                host["limits"][:real] = ((positions - shifts) // blocks + 1) * blocks
            if self.canvas:
                firsts = np.array([span.first_row for span in spans])[indices]
                asks = np.array([pass_.query is not None for pass_ in step.passes.values()])[indices]
                host["signal_row"][:real] = np.where(
                    asks, row_slots * self.canvas + np.arange(real) - firsts, -1
                )
                host["signal_row"][real:] = -1
            fill_sampler(counts, rules, host)
            if self.adapters is not None:
                fill_adapters([origin[-1] for origin in origins], spans, self._size, host["adapters"])
            self._kernels.fill_attention_table(spans, self._size, host["tiles"])


def sampler_row(
    counts: list[int],
    rules: list[float],
    first: int,
    candidates: int,
    decoding: Decoding,
    commit: Commit,
    temperature: float,
    draw: int,
) -> None:
    """Append one pass's PassCounts to `counts`, and its PassRule to `rules`."""
    draws = temperature > 0 or commit.most > commit.fewest
    key = noise.pass_key(decoding.seed, draw) if draws else (0, 0)
    by_entropy = decoding.confidence == "entropy"
    counts += PassCounts(first, candidates, commit.fewest, commit.most, *key, by_entropy, decoding.top_k)
    reach = -temperature * math.log(decoding.min_p) if decoding.min_p else math.inf
    rules += PassRule(commit.threshold, commit.factor, temperature, decoding.top_p, reach)


def fill_sampler(counts: list[int], rules: list[float], host: dict[str, Array]) -> None:
    host["counts"][: len(counts)] = counts
    host["rules"].view(np.float32)[: len(rules)] = np.minimum(rules, _FLOAT32_MAX)


def _with_attention(
    sizes: dict[str, int], rows: int, passes: int, kernels: Kernels, slots: SlotTables, spec: ModelSpec
) -> tuple[PackedTables, AttentionWork]:
    causal = spec.causal_block is not None
    sizes = sizes | {"limits": rows * causal, "tiles": kernels.attention_table_size(rows, passes)}
    tables = PackedTables(sizes, slots.tokens.device)
    return tables, AttentionWork([], tables["tiles"], tables["limits"] if causal else None)


def adapter_of(pass_: Pass, decoding: Decoding) -> int:
    """The adapter of the rows that predict the pass's candidates."""
    return pass_.query.adapter if pass_.query else decoding.adapter


def fill_adapters(adapters: Sequence[int], spans: Sequence[Span], size: int, table: Array) -> None:
    """Group the rows by their spans' adapters. Padding counts as the base model's."""
    rows = [span.rows for span in spans]
    AdapterTiles.fill(np.repeat(np.array([*adapters, 0], np.int32), [*rows, size - sum(rows)]), table)


def _row_indices(offsets: list[int], origin: int, rows: Sequence[int], first: int) -> list[int]:
    """The trunk row of each position `origin + offset`, for a pass whose `rows` are packed from `first` on.

    A position before all of `rows` gets the first.
    """
    if isinstance(rows, range):
        shift = first + origin - rows.start
        return [offset + shift if offset + shift > first else first for offset in offsets]
    return [first + bisect_left(rows, origin + offset) for offset in offsets]
