"""Launches the kernels that draft and verify branches."""

from torch import Tensor

from sangam.kernels.attention.tables import PagedKV
from sangam.kernels.sampling.tables import Candidates
from sangam.kernels.speculation import kernel
from sangam.kernels.speculation.tables import BranchTables, Guessing


def draft(tokens: Tensor, kv: PagedKV, kept: Guessing, tables: BranchTables, sampler: Candidates) -> None:
    kernel.draft[len(tables.records),](
        tokens, kv.page_table, *kept, tables.records, tables.rank_sets, sampler.counts,
        tables.tokens, tables.position, tables.kv_row, tables.limits, tables.ranges, tables.rule,
        tokens.stride(0), kv.page_table.shape[1], kv.page_size, tables.first_scratch, num_warps=8,
    )  # fmt: skip


def verify(
    tokens: Tensor,
    kept: Guessing,
    tables: BranchTables,
    sampler: Candidates,
    choice: Tensor,
    confidence: Tensor,
    out: Tensor,
) -> None:
    kernel.verify[len(tables.records),](
        tokens, *kept, tables.records, tables.tokens, tables.rule, sampler.counts, sampler.rules,
        choice, confidence, out, tokens.stride(0), num_warps=8,
    )  # fmt: skip
