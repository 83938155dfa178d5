"""Launches the sampler's kernels."""

import torch
import triton
from torch import Tensor

from sangam.kernels.sampling import kernel
from sangam.kernels.sampling.reference import finer_view
from sangam.kernels.sampling.tables import Candidates

_VOCAB_CHUNK = 4096


def floors(logits: Tensor, candidates: Candidates, mask_id: int, token_limit: int) -> Tensor:
    rows, vocab = logits.shape
    out = torch.empty(rows, dtype=torch.float32, device=logits.device)
    kernel.find_floors[rows,](
        logits, candidates.pass_index, candidates.counts, candidates.rules, out,
        vocab, mask_id, token_limit, min(2 * _VOCAB_CHUNK, triton.next_power_of_2(vocab)),
        16 if logits.dtype == torch.bfloat16 else 32, num_warps=16,
    )  # fmt: skip
    return out


def choose(
    logits: Tensor,
    candidates: Candidates,
    mask_id: int,
    token_limit: int,
    choice: Tensor,
    confidence: Tensor,
) -> None:
    rows, vocab = logits.shape
    chunk = min(_VOCAB_CHUNK, triton.next_power_of_2(vocab))
    chunks = triton.cdiv(vocab, chunk)
    summaries = torch.empty(rows, chunks, 8, dtype=torch.float32, device=logits.device)
    row_floors = floors(logits, candidates, mask_id, token_limit)
    kernel.scan[rows, chunks](
        logits, row_floors, candidates.position, candidates.pass_index, candidates.counts, candidates.rules,
        summaries, vocab, mask_id, token_limit, chunk,
    )  # fmt: skip
    kernel.choose[rows,](
        logits, summaries, candidates.pass_index, candidates.counts, choice, confidence,
        vocab, chunks, triton.next_power_of_2(chunks), num_warps=1,
    )  # fmt: skip


def cap_logits(logits: Tensor, cap: float) -> Tensor:
    (rows, vocab), capped = logits.shape, finer_view(logits)
    chunk = min(_VOCAB_CHUNK, triton.next_power_of_2(vocab))
    kernel.cap_logits[rows, triton.cdiv(vocab, chunk)](logits, capped, cap, vocab, chunk)
    return capped


def summarize(
    logits: Tensor,
    candidates: Candidates,
    mask_id: int,
    token_limit: int,
    summary: Tensor,
    probabilities: Tensor | None,
) -> None:
    rows, vocab = logits.shape
    kernel.summarize[rows,](
        logits, candidates.pass_index, candidates.rules, summary, probabilities,
        vocab, mask_id, token_limit, min(_VOCAB_CHUNK, triton.next_power_of_2(vocab)), num_warps=16,
    )  # fmt: skip


def renoise(
    tokens: Tensor,
    candidates: Candidates,
    signal_rows: Tensor,
    choice: Tensor,
    summary: Tensor,
    vocab_size: int,
    canvas: int,
) -> None:
    kernel.renoise[len(signal_rows),](
        tokens, candidates.token_index, candidates.position, candidates.pass_index, candidates.counts,
        candidates.rules, signal_rows, choice, summary, len(signal_rows),
        vocab_size, canvas, triton.next_power_of_2(canvas), num_warps=1,
    )  # fmt: skip


def commit(tokens: Tensor, candidates: Candidates, choice: Tensor, confidence: Tensor, out: Tensor) -> None:
    kernel.commit[len(candidates.counts),](
        tokens, candidates.token_index, candidates.counts, candidates.rules, choice, confidence, out, 32
    )
