"""The trunk's tables that only DiffusionGemma reads: each row's mode and signal, and its sliding layers."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sangam.core.step import Step
from sangam.engine.packing import Array, PackedTables
from sangam.engine.slots import SlotTables
from sangam.kernels.backend import Kernels
from sangam.models.spec import ModelSpec
from sangam.models.transformer import TrunkRows, attention_shapes


class GemmaInputs:
    """A part of `TrunkInputs`, whose tables have room for `sizes`."""

    def __init__(self, size: int, spans: int, kernels: Kernels, slots: SlotTables, spec: ModelSpec) -> None:
        assert spec.block_length is not None
        self._size, self._slots, self._canvas = size, slots, spec.block_length
        self._window = kernels.attention_for(attention_shapes(spec)[1]) if spec.sliding else None
        self.sizes = dict.fromkeys(("is_open", "signal_row", "window_row"), size)
        self.sizes["window_tiles"] = self._window.table_size(size, spans) if self._window else 0

    def add_to(self, rows: TrunkRows, tables: PackedTables) -> TrunkRows:
        window = tables["window_row"], replace(rows.attention, tiles=tables["window_tiles"])
        return replace(rows, window=window, is_open=tables["is_open"], signal_row=tables["signal_row"])

    def fill(self, step: Step, rows: TrunkRows, host: Mapping[str, Array]) -> None:
        """The other tables, and the spans, must be filled first."""
        end = 0
        for slot, pass_ in step.passes.items():
            start, end = end, end + len(pass_.rows)
            if self._window:
                positions = slice(pass_.rows[0], pass_.rows[-1] + 1)
                host["window_row"][start:end] = self._slots.window_rows[slot][positions]
            if pass_.open_from is None or (count := pass_.rows[-1] + 1 - pass_.open_from) <= 0:
                continue
            # A canvas that was cut short, or that ran into the next slot's signals, would go unnoticed.
            assert count <= min(self._canvas, end - start) and pass_.open_from + count == pass_.keys
            host["is_open"][end - count : end] = 1
            if pass_.conditioned:
                host["signal_row"][end - count : end] = 1 + slot * self._canvas + np.arange(count)
        host["window_row"][end:] = -1
        if self._window:
            self._window.fill_table(rows.attention.spans, self._size, host["window_tiles"])
