"""The soft cap, and each row's argmax, entropy and probabilities."""

import functools
import json

import pytest
import torch
from engines import FUSED_DEVICE as DEVICE
from fused_kernels import HALF, ON_GPU, fused, poisoned, randn
from method_engines import GEMMA, GOLDEN

from sangam.kernels.backend import Kernels
from sangam.kernels.sampling.tables import Candidates, PassCounts, PassRule

TEMPERATURES = (0.0001, 0.6, 50.0)
VOCAB = 262144 if ON_GPU else 4500
MASK, LIMIT = VOCAB - 20, VOCAB - 10
each_backend = pytest.mark.parametrize("backend", [Kernels, fused])


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_the_soft_cap(backend, dtype):
    logits = 40 * randn(3, VOCAB, dtype=dtype)
    logits[0, :2] = torch.tensor([6e4, -6e4])
    expected = 30 * (logits.double() / 30).tanh()
    capped = backend().cap_logits(logits, 30.0)
    torch.testing.assert_close(
        capped.double(), expected, atol=1e-5 if dtype == torch.float32 else 0.008, rtol=0
    )


@each_backend
@pytest.mark.parametrize("tempered", [False, True])
def test_the_summary(backend, tempered):
    passes = torch.arange(3, dtype=torch.int32, device=DEVICE).repeat_interleave(2)
    counts = torch.tensor([PassCounts(0, 0, 0, 0, 0, 0, 0)] * 3, dtype=torch.int32, device=DEVICE)
    rules = torch.tensor([PassRule(0, 0, heat) for heat in TEMPERATURES], device=DEVICE)
    logits = 4 * randn(6, VOCAB)
    logits[0, 5] = logits[0, 4200] = 25  # a tie goes to the lower id
    logits[2, MASK] = logits[3, LIMIT] = 26  # never the argmax, but they have probability
    logits[4, 100:] = -1e30  # banned
    scale = rules[passes, 2:3].double() if tempered else 1
    softmax = (logits.double() / scale).softmax(-1)
    best = logits[:, :LIMIT].index_fill(1, torch.tensor(MASK, device=DEVICE), -1e30).argmax(-1)

    summary, candidates = (
        poisoned(6, 4, dtype=torch.float32),
        Candidates(passes, passes, passes, counts, rules),
    )
    backend().summarize(logits, candidates, MASK, LIMIT, summary, logits if tempered else None)
    assert summary[:, 0].tolist() == best.tolist() and best[0] == 5
    expected = softmax.gather(1, best[:, None])[:, 0], torch.special.entr(softmax).sum(-1)
    torch.testing.assert_close(summary[:, 1:3].double(), torch.stack(expected, 1), atol=1e-5, rtol=1e-4)
    if tempered:
        torch.testing.assert_close(logits.double(), softmax, atol=1e-6, rtol=1e-4)


def test_renoising_keeps_the_golden_positions():
    first = json.loads((GOLDEN / GEMMA / "golden.json").read_text())["logits"]
    goldens = first, first["second_pass"], first["second_canvas"]
    ints = functools.partial(torch.tensor, dtype=torch.int32, device=DEVICE)
    # Three canvases in slots of 40 rows, and two rows of padding.
    signal_rows = ints([40 * slot + offset for slot in (2, 0, 1) for offset in range(32)] + [-1, -1])
    rows, passes = ints(range(98)), ints([row // 32 % 3 for row in range(98)])
    counts = ints([PassCounts(0, 0, 0, 0, -5 - index, 2**31 - 1, 0) for index in range(3)])
    candidates = Candidates(
        rows, rows, passes, counts, torch.tensor([PassRule(0.1, 0, 1)] * 3, device=DEVICE)
    )
    summary = torch.zeros(98, 4, device=DEVICE)
    summary[:96, 2] = torch.tensor([golden["entropy"] for golden in goldens]).flatten()
    tables = ints([-7] * 98), ints([-7] * 98)
    for kernels, tokens in zip((Kernels(), fused()), tables, strict=True):
        kernels.renoise(tokens, candidates, signal_rows, rows + 1000, summary, 1000, 40)
    assert tables[0].tolist() == tables[1].tolist()
    kept = [32 * index + offset for index, golden in enumerate(goldens) for offset in golden["accepted"]]
    assert (tables[0] == rows + 1000).nonzero()[:, 0].tolist() == kept
    assert tables[0][96:].tolist() == [-7, -7] and len(tables[0].unique()) > 85
