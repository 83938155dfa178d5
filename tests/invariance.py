"""Runs the same rows through one operation in steps of many shapes, to see whether their bits change.

Each check asserts that the results are right, and returns the names of the steps in which they differed.
"""

import numpy as np
import torch

from sangam.kernels.attention.tables import AttentionWork, PagedKV, Span
from sangam.kernels.backend import Kernels
from sangam.kernels.exact.reference import entropy
from sangam.kernels.experts.tables import ExpertScratch
from sangam.kernels.fp8 import FP8, FP8Matrix
from sangam.kernels.matmul.epilogue import is_gated
from sangam.kernels.matmul.reference import finish
from sangam.kernels.sampling.reference import aligned
from sangam.kernels.sampling.tables import Candidates, PassCounts, PassRule

KEYS, FIRST_SCRATCH = 400, 512


def assert_near(actual, expected, tolerance=0.02):
    """Most rows must be, since a row may get another expert."""
    errors = (actual.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
    assert errors.quantile(0.9) < tolerance and actual.isfinite().all(), errors


def differing_counts(run, counts):
    """`run` takes a slice of the rows. All of them are the largest of `counts`."""
    whole, differing = run(slice(max(counts))), []
    for count in counts:
        rows = slice(start := min(3, max(counts) - count), start + count)
        if wrong := int((run(rows) != whole[rows]).sum()):
            differing.append(f"{count} rows ({wrong} numbers)")
    return differing


def check_product(kernels, like, weight, epilogue, counts, biased=False):
    """`like` has the model's dtype and device. `weight` is plain, in FP8 or packed."""
    outputs, inputs = weight.shape
    x = like.new_empty(max(counts), inputs).normal_()
    before = like.new_empty(len(x), outputs // (1 + is_gated(epilogue))).normal_()
    bias, scratch = like.new_empty(outputs).normal_() if biased else None, like.new_empty(len(x) * outputs)

    def run(rows):
        own, out = x[rows].clone(), before[rows].clone()
        if isinstance(weight, torch.Tensor):
            kernels.linear(own, weight, bias, scratch, out, epilogue)
        elif isinstance(weight, FP8Matrix):
            kernels.quantize(own, None, in_fp8 := FP8Matrix(own.to(FP8), own[:, 0].float().clone()))
            kernels.matmul_fp8(in_fp8, weight, bias, out, epilogue)
        else:
            kernels.matmul_packed(own, weight, bias, out, epilogue)
        return out

    plain = weight.float() if isinstance(weight, torch.Tensor) else weight.dequantize()
    finish(x[:40].float() @ plain.T + (bias if biased else 0), expected := before[:40].clone(), epilogue)
    assert_near(run(slice(40)), expected, 0.08 if isinstance(weight, FP8Matrix) else 0.02)
    return differing_counts(run, counts)


def check_experts(kernels, experts, counts):
    (_, hidden, width), gating = experts.down.shape, experts.gating
    x = experts.scorer.new_empty(max(counts), hidden).normal_()

    def run(rows, kernels=kernels):
        own = x[rows].clone()
        buffers = (own.new_empty(len(own) * gating.per_row, size) for size in (width, hidden))
        scratch, out = ExpertScratch.new(gating, len(own), x.device), torch.zeros_like(own)
        kernels.mix_experts(own, own, experts, scratch, *buffers, out, "add")
        return out

    assert_near(run(slice(8)), run(slice(8), Kernels()), 0.1 if isinstance(experts.down, FP8Matrix) else 0.03)
    return differing_counts(run, counts)


def check_sampler(kernels, like, vocab, counts):
    """With what logits processing adds in PyTorch. Logits in 16 bits have many ties."""
    logits = like.new_empty(max(counts), vocab).normal_()
    count = torch.tensor([PassCounts(0, 0, 1, 1, 5, 7, True, 50)], dtype=torch.int32, device=like.device)
    rule = torch.tensor([PassRule(0.9, 0, 1.0, 0.9, 9.0)], device=like.device)

    def run(rows):
        own, positions = logits[rows].clone(), torch.arange(max(counts), device=like.device)[rows].int()
        candidates = Candidates(positions, positions, torch.zeros_like(positions), count, rule)
        choice, confidence = positions.clone(), positions.float()
        kernels.choose(own, candidates, vocab - 1, vocab, choice, confidence)
        logprobs = aligned(own.float()).log_softmax(-1)
        return torch.column_stack((choice, confidence, entropy(logprobs.exp()), *logprobs.topk(20)))

    assert run(slice(max(counts))).isfinite().all()
    return differing_counts(run, counts)


def check_attention(attention, like, block=0, page_size=128, crowd=2):
    """One prefill, against its rows as decodes, chunks and branches. A `block` of 0 is full attention."""
    heads, kv_heads, head_size, _, window = attention.shape
    pages = (FIRST_SCRATCH + 256) // page_size
    table = torch.randperm(pages).int()[None].to(like.device)
    kv = PagedKV(like.new_empty(1, 2, pages, kv_heads, page_size, head_size).normal_(), table)
    queries = like.new_empty(KEYS, heads * head_size).normal_() * (
        head_size**-0.5 if attention.shape.scale else 1
    )

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=like.device)

    def run(pieces, limits=None, ranges=None, attention=attention):
        """Each piece is a range of positions, and becomes a span."""
        spans, positions = [], []
        for piece in pieces:
            spans.append(Span(len(positions), len(piece), 0, piece.stop if block else KEYS, block))
            positions += piece
        if block and limits is None:
            limits = ints([(position // block + 1) * block for position in positions])
        tiles = np.zeros(attention.table_size(len(positions), len(spans)), np.int32)
        attention.fill_table(spans, len(positions), tiles)
        own = queries[positions]
        attention.run(own, AttentionWork(spans, ints(tiles), limits, ranges), kv, 0, out := own.clone())
        return out, positions

    def places(keys):
        at = torch.tensor(keys, device=like.device)
        return 0, slice(None), table[0, at // page_size], slice(None), at % page_size

    whole = run([range(KEYS)])[0]
    assert_near(whole, run([range(KEYS)], attention=Kernels().attention_for(attention.shape))[0])
    results = {
        "a decode": run([range(360, 392)]),
        "a short decode": run([range(124, 132)]),
        "many decodes": run([range(360, 392), range(8, 12)] * crowd),
        "a chunk beside a decode": run([range(100, 300), range(380, 384)]),
    }
    for own in () if window else (range(4), range(116, 148), range(128, 132), range(396, 400)):
        # The second of two copies has the true keys, and crosses a page. The cached ones are stale.
        true, first = kv.pool[places(own)], FIRST_SCRATCH + 125
        kv.pool[places(range(first, first + len(own)))], kv.pool[places(own)] = true, -true
        copies = [(own.stop, start, start + len(own)) for start in (FIRST_SCRATCH, first) for _ in own]
        limits = ints([own.start] * len(copies))
        if not block or len(own) == block:
            out, positions = run([own, own], limits, ints(copies))
            results[f"a branch at {own.start}"] = out[len(own) :], positions[len(own) :]
        kv.pool[places(own)] = true
    if block and not window:  # as the block before a branch
        own = range(256, 256 + block)
        ranges = ints([(own.stop, FIRST_SCRATCH, FIRST_SCRATCH)] * block)
        results["a branch without scratch keys"] = run([own], ints([own.stop] * block), ranges)
    for out, positions in results.values():
        assert_near(out, whole[positions])
    return [name for name, (out, positions) in results.items() if not out.equal(whole[positions])]
