"""The sampler in plain PyTorch."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from sangam.core.request.state import MASKED
from sangam.core.step import NOT_FINITE
from sangam.kernels.exact.reference import entropy
from sangam.kernels.sampling import noise
from sangam.kernels.sampling.commit_rule import commit_count
from sangam.kernels.sampling.tables import Candidates, PassCounts, PassRule

LOWEST_CONFIDENCE = -1e30  # stands in for minus infinity, so that a pass always makes progress
_SLAB_LOGITS = 2**20  # so many at a time stay in a CPU's cache


def floors(logits: Tensor, candidates: Candidates, mask_id: int, token_limit: int) -> Tensor:
    """For each row, the least logit that top-k, then top-p, then min-p let a draw take."""
    return torch.cat(
        [
            _floors(eligible_logits(logits[rows], mask_id, token_limit), count, rule)
            for rows, count, rule in _slabs(candidates, logits)
        ]
    )


def choose(
    logits: Tensor,
    candidates: Candidates,
    mask_id: int,
    token_limit: int,
    choice: Tensor,
    confidence: Tensor,
) -> None:
    """Pick a token for each row. Confidence comes from the whole softmax, before temperature.

    A row with a NaN or infinite logit gets a valid token, and NaN as its confidence.
    """
    for rows, count, rule in _slabs(candidates, logits):
        wide = logits[rows].float()
        log_probabilities = wide.log_softmax(-1)
        scores = eligible_logits(wide, mask_id, token_limit)
        if rule.temperature > 0:
            dropped = scores < _floors(scores, count, rule)[:, None]
            draws = noise.gumbel(count.key_low, count.key_high, candidates.position[rows], token_limit)
            scores = (scores + rule.temperature * draws).masked_fill_(dropped, -math.inf)
        chosen = _argmax(scores)
        if count.by_entropy:
            measure = -entropy(log_probabilities.exp())
        else:
            measure = log_probabilities.gather(1, chosen[:, None])[:, 0].exp()
        choice[rows] = chosen
        confidence[rows] = measure.nan_to_num(LOWEST_CONFIDENCE).where(_all_finite(wide), math.nan)


def cap_logits(logits: Tensor, cap: float) -> Tensor:
    """cap * tanh(logits / cap), in the same memory."""
    capped = finer_view(logits)
    at_once = _slab_rows(logits)
    for source, target in zip(logits.split(at_once), capped.split(at_once), strict=True):
        target.copy_((source.float() / cap).tanh_() * cap)
    return capped


def finer_view(logits: Tensor) -> Tensor:
    """Capped logits need little range, and near the cap bfloat16 would round distinct ones to the same."""
    return logits.view(torch.float16) if logits.dtype == torch.bfloat16 else logits


def summarize(
    logits: Tensor,
    candidates: Candidates,
    mask_id: int,
    token_limit: int,
    summary: Tensor,
    probabilities: Tensor | None,
) -> None:
    """Write each row's likeliest token, its probability and the entropy to the first columns of `summary`.

    With `probabilities`, which may be the logits' own memory, the softmax is taken after the pass's
    temperature, and is written there.
    """
    for rows, _, rule in _slabs(candidates, logits):
        temperature = 1.0 if probabilities is None else rule.temperature or 1.0
        scores = logits[rows].float()
        best = _argmax(eligible_logits(scores, mask_id, token_limit))[:, None]
        softmax = ((scores - scores.amax(-1, keepdim=True)) / temperature).softmax(-1)
        summary[rows, :3] = torch.cat((best.float(), softmax.gather(1, best), entropy(softmax)[:, None]), 1)
        if probabilities is not None:
            probabilities[rows] = softmax


def renoise(
    tokens: Tensor,
    candidates: Candidates,
    signal_rows: Tensor,
    choice: Tensor,
    summary: Tensor,
    vocab_size: int,
    canvas: int,
) -> None:
    """Write the next input of each denoising pass: its surest draws, and random ids between them.

    A draw is kept if the lesser entropies sum to at most the rule's `threshold`. A canvas's rows have
    consecutive `signal_rows` from a multiple of `canvas`, and other rows have negative ones.
    """
    for rows, count, rule in _passes(candidates):
        real = torch.arange(rows.start, rows.stop, device=tokens.device)[signal_rows[rows] >= 0]
        ranked, order = summary[real, 2].sort(stable=True)
        kept = order[ranked.cumsum(0) - ranked <= rule.threshold]
        ids = noise.uniform_tokens(count.key_low, count.key_high, candidates.position[real], vocab_size).int()
        ids[kept] = choice[real[kept]]
        tokens[candidates.token_index[real]] = ids


def commit(tokens: Tensor, candidates: Candidates, choice: Tensor, confidence: Tensor, out: Tensor) -> None:
    """Write each pass's most confident choices to `tokens` and `out`; the rest of `out` is MASKED.

    If a masked candidate's confidence is NaN, its pass commits nothing and has NOT_FINITE in all of `out`.
    """
    for counts, rule in zip(candidates.counts.tolist(), candidates.rules.tolist(), strict=True):
        count = PassCounts(*counts)
        if count.candidates == 0:
            continue
        rows = torch.arange(count.first, count.first + count.candidates, device=tokens.device)
        out[rows] = MASKED
        rows = rows[tokens[candidates.token_index[rows]] < 0]
        if confidence[rows].isnan().any():
            out[count.first : count.first + count.candidates] = NOT_FINITE
            continue
        ranked, order = confidence[rows].sort(descending=True, stable=True)
        rows = rows[order[: commit_count(ranked, count, PassRule(*rule))]]
        before = tokens[candidates.token_index[rows]]
        after = torch.where(before == MASKED, choice[rows], -2 - before)  # see `core.request.state.pinned`
        out[rows] = tokens[candidates.token_index[rows]] = after


def _passes(candidates: Candidates) -> Iterator[tuple[slice, PassCounts, PassRule]]:
    counts, rules = candidates.counts.tolist(), candidates.rules.tolist()
    passes, sizes = candidates.pass_index.unique_consecutive(return_counts=True)
    end = 0
    for index, size in zip(passes.tolist(), sizes.tolist(), strict=True):
        yield slice(end, end + size), PassCounts(*counts[index]), PassRule(*rules[index])
        end += size


def _slabs(candidates: Candidates, logits: Tensor) -> Iterator[tuple[slice, PassCounts, PassRule]]:
    """Each pass's rows, a few at a time."""
    at_once = _slab_rows(logits)
    for rows, count, rule in _passes(candidates):
        for start in range(rows.start, rows.stop, at_once):
            yield slice(start, min(start + at_once, rows.stop)), count, rule


def _slab_rows(logits: Tensor) -> int:
    """At least a row for each thread, since a softmax is spread over them by rows."""
    return max(_SLAB_LOGITS // logits.shape[1], torch.get_num_threads())


def _argmax(scores: Tensor) -> Tensor:
    """The first of equals wins. NumPy's is vectorized, and ten times as fast as PyTorch's."""
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def _all_finite(logits: Tensor) -> Tensor:
    """For each row. The extremes tell, and cost much less than a test of every logit."""
    return logits.amin(-1).isfinite() & logits.amax(-1).isfinite()


def aligned(logits: Tensor) -> Tensor:
    """Padded with impossible tokens, since a GPU's softmax orders its sum by the row's address."""
    spare = -logits.shape[1] % 8
    return functional.pad(logits, (0, spare), value=-math.inf) if spare else logits


def eligible_logits(logits: Tensor, mask_id: int, token_limit: int) -> Tensor:
    scores = logits[:, :token_limit].float().clamp(min=LOWEST_CONFIDENCE).nan_to_num_(LOWEST_CONFIDENCE)
    scores[:, mask_id : mask_id + 1] = -math.inf
    return scores


def _floors(scores: Tensor, count: PassCounts, rule: PassRule) -> Tensor:
    """`floors` for one pass. Tokens that tie with the last one kept are kept too."""
    floors = scores.new_full((len(scores), 1), LOWEST_CONFIDENCE)
    if rule.temperature == 0:
        return floors[:, 0]
    if 0 < count.top_k < scores.shape[1]:
        floors = floors.maximum(scores.topk(count.top_k).values[:, -1:])
    if rule.top_p < 1:
        ranked = scores.sort(descending=True).values
        mass = (((ranked - ranked[:, :1]) / rule.temperature).exp() * (ranked >= floors)).cumsum(1)
        floors = ranked.gather(1, (mass < rule.top_p * mass[:, -1:]).sum(1, keepdim=True))
    return floors[:, 0].maximum(scores.amax(1) - rule.reach)
