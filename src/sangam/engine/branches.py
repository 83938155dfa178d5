"""Runs a step's speculative passes, in a forward of their own: draft, trunk, head, sampler and verify.

The host lays out the rows, and the device decides what they hold. All of it is one CUDA graph.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sangam.core.request.branches import WIDEST_BLOCK, Branches
from sangam.core.request.rules import Commit
from sangam.core.step import NOT_FINITE, NewSequence, Step, Verified
from sangam.engine.graphs import Graphed
from sangam.engine.inputs import fill_adapters, fill_sampler, sampler_row
from sangam.engine.packing import PackedTables, to_device, to_host
from sangam.engine.slots import SlotTables
from sangam.kernels.attention.tables import AttentionWork, Span
from sangam.kernels.attention.tiling import MAX_NARROW_ROWS
from sangam.kernels.lora.tables import AdapterTiles
from sangam.kernels.sampling.tables import Candidates, PassCounts, PassRule
from sangam.kernels.speculation.tables import RANK_SETS, BranchRecord, BranchTables, Guessing
from sangam.models.transformer import Transformer, TrunkRows

_DRAFTED = ("tokens", "position", "kv_row", "limits", "rule")


class BranchInputs:
    """The inputs of a forward over the branches of up to `passes` requests, padded to `size` rows."""

    def __init__(
        self, size: int, passes: int, model: Transformer, slots: SlotTables, rank_sets: Tensor, adapters: int
    ) -> None:
        self._size, self._model, self._slots = size, model, slots
        rules = min(passes * 2 * len(RANK_SETS[0]), size + slots.scratch_rows)  # see `Speculator.next_pass`
        spans = size if model.kernels.deterministic else passes + size // MAX_NARROW_ROWS
        sizes = dict.fromkeys((*_DRAFTED, "token_index", "trunk_row"), size) | {
            "ranges": 3 * size,
            "records": passes * len(BranchRecord._fields),
            "counts": rules * len(PassCounts._fields),
            "rules": rules * len(PassRule._fields),
            "adapters": adapters and AdapterTiles.table_size(size, adapters),
            "tiles": model.kernels.attention_table_size(size, spans),
        }
        self.packed = tables = PackedTables(sizes, slots.tokens.device)
        self.tables = BranchTables(
            tables["records"].view(passes, -1),
            rank_sets,
            slots.first_scratch,
            ranges=tables["ranges"].view(size, 3),
            **{name: tables[name] for name in _DRAFTED},
        )
        attention = AttentionWork([], tables["tiles"], tables["limits"], self.tables.ranges)
        tiles = AdapterTiles(tables["adapters"]) if adapters else None
        self.rows = TrunkRows(tables["token_index"], tables["position"], tables["kv_row"], attention, tiles)
        self.trunk_rows = tables["trunk_row"]
        counts, floats = tables["counts"].view(rules, -1), tables["rules"].view(torch.float32).view(rules, -1)
        self.sampler = Candidates(tables["token_index"], tables["position"], tables["rule"], counts, floats)

    def fill(self, step: Step) -> None:
        spans = self.rows.attention.spans
        spans.clear()
        adapters: list[int] = []  # of each span
        records: list[int] = []
        counts: list[int] = []
        rules: list[float] = []
        with self.packed.fill() as host:
            host["token_index"][:] = host["trunk_row"][:] = np.arange(self._size)
            end = 0
            for slot, one in step.branches.items():
                decoding, start, end = self._slots.sequences[slot].decoding, end, end + one.rows
                part, resume = decoding.sub_block or one.width, one.keys if decoding.causal else one.end
                records += BranchRecord(
                    slot, start, one.width, one.start, one.end, part, resume, one.before, one.copies,
                    one.beyond, len(rules) // len(PassRule._fields), len(one.commits), one.number,
                    one.follows, one.commits[0].most > 1, one.assumed_passes,
                )  # fmt: skip
                for number, commit in enumerate(one.commits, one.number):
                    sampler_row(counts, rules, 0, 0, decoding, commit, decoding.temperature, number)
                # Only narrow tiles know of `ranges`. One that takes keys in order can serve only one block.
                together = one.width if self._model.kernels.deterministic else one.rows
                firsts = [
                    run + row
                    for run in range(start, end, together)
                    for row in range(0, together, MAX_NARROW_ROWS)
                ]
                for first, stop in pairwise([*firsts, end]):
                    spans.append(Span(first, stop - first, slot, one.keys))
                    adapters.append(decoding.adapter)
                if self._model.spec.shifted:  # no pass reads the prediction for a block's first position
                    host["trunk_row"][start:end].reshape(-1, one.width)[:, 1:] -= 1
            host["kv_row"][end:] = -1
            host["records"][: len(records)] = records
            fill_sampler(counts, rules, host)
            if self.rows.adapters is not None:
                fill_adapters(adapters, spans, self._size, host["adapters"])
            self._model.kernels.fill_attention_table(spans, self._size, host["tiles"])


class PendingBranches(NamedTuple):
    """A copy on the host of what `Kernels.verify` writes."""

    step: Step
    written: Tensor

    def read(self) -> dict[int, Verified | None]:
        """By slot. The step must have run."""
        written, results, row = self.written.tolist(), {}, 0
        for slot, branches in self.step.branches.items():
            count = written[row][3]
            passes: Verified = [([], []) for _ in range(count)]
            for position, token, index, _ in written[row : row + branches.width * (1 + branches.beyond)]:
                if index >= 0:
                    passes[index][0].append(position)
                    passes[index][1].append(token)
            results[slot] = None if count == NOT_FINITE else passes
            row += branches.rows
        return results


class BranchRunner:
    def __init__(self, model: Transformer, slots: SlotTables, token_limit: int) -> None:
        self._model, self._slots, self._token_limit = model, slots, token_limit
        self._tokens = slots.tokens[: slots.always_masked].view(-1, slots.stride)
        self._kept = Guessing.new(len(self._tokens), slots.tokens)
        self._owners: dict[int, NewSequence] = {}  # by slot, whose predictions are kept there
        self._choice, self._written = (slots.tokens.new_zeros(slots.scratch_rows, *row) for row in ((), (4,)))
        self._confidence = self._choice.float()
        self._rank_sets = slots.tokens.new_tensor(RANK_SETS)
        self._graphs = [self._new_graphs(adapters) for adapters in model.variants]

    def launch(self, step: Step) -> PendingBranches:
        self._claim(step.branches)
        rows = sum(branches.rows for branches in step.branches.values())
        adapted = any(self._slots.sequences[slot].decoding.adapter for slot in step.branches)
        self._graphs[-1 if adapted else 0].run(step, rows)
        return PendingBranches(step, to_host(self._written[:rows]))

    def keep_predictions(self, step: Step, choice: Tensor, confidence: Tensor) -> None:
        """Keep the sampler's outputs for the ordinary passes in `step.kept`, to make guesses of them."""
        self._claim(step.kept)
        places: list[int] = []
        rows: list[int] = []
        end = 0
        for slot, pass_ in step.passes.items():
            start, end = end, end + len(pass_.candidates)
            if slot in step.kept:
                origin = len(self._slots.sequences[slot].prompt)
                places += [slot * WIDEST_BLOCK + (origin + one) % WIDEST_BLOCK for one in pass_.candidates]
                rows += range(start, end)
        target, source = to_device([places, rows], torch.long, choice.device)
        self._kept.choices.view(-1)[target] = choice[source]
        self._kept.confidences.view(-1)[target] = confidence[source]

    def warm_up(self, sizes: Iterable[int], graphs: bool, example: Step) -> None:
        """Compile the kernels, and capture graphs of these sizes. `example` is a prefill of two rows."""
        step = Step({}, [], branches={0: Branches(1, 2, 1, 2, 0, [Commit()], copies=2)})
        for size in sizes:
            for part in self._graphs:
                self._slots.add(example.new_sequences)
                if graphs:
                    part.capture(size, min(size, len(self._tokens)), step)
                else:
                    part.run(step, size)
        self.keep_predictions(example._replace(kept=[0]), self._choice, self._confidence)

    def _claim(self, slots: Iterable[int]) -> None:
        """Forget what earlier requests predicted, or `speculated_passes` would tell of their tokens."""
        for slot in slots:
            if self._owners.get(slot) is not (seq := self._slots.sequences[slot]):
                self._owners[slot] = seq
                self._kept.choices[slot].zero_()
                self._kept.confidences[slot].zero_()

    def _new_graphs(self, adapters: int) -> Graphed[BranchInputs]:
        shared = self._model, self._slots, self._rank_sets, adapters
        return Graphed(lambda rows, passes: BranchInputs(rows, passes, *shared), self._forward)

    def _forward(self, inputs: BranchInputs) -> None:
        model, kv, rows, tables = self._model, self._slots.kv, inputs.rows, inputs.tables
        if model.has_vocabulary:
            model.kernels.draft(self._tokens, kv, self._kept, tables, inputs.sampler)
        if model.group is not None:  # only rank 0 has the tokens
            model.group.broadcast(inputs.packed.buffer)
        model.trunk(tables.tokens, rows, [kv])
        states = model.head(inputs.trunk_rows, rows.attention, kv, rows.adapters)
        if model.has_vocabulary:
            logits = model.logits(states, rows.adapters)
            outputs = self._choice[: len(states)], self._confidence[: len(states)]
            model.kernels.choose(logits, inputs.sampler, model.spec.mask_id, self._token_limit, *outputs)
            model.kernels.verify(self._tokens, self._kept, tables, inputs.sampler, *outputs, self._written)
