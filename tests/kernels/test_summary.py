"""The soft cap, and each row's argmax, entropy and probabilities."""

import pytest
import torch
from engines import FUSED_DEVICE as DEVICE
from fused_kernels import HALF, ON_GPU, fused, poisoned, randn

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
