"""The presence, frequency and repetition penalties. They run on the device, which has the latest tokens."""

import numpy as np
import torch
from torch import Tensor

from sangam.core.request.passes import Pass
from sangam.core.request.state import MASKED
from sangam.core.step import NewSequence
from sangam.engine.packing import to_device
from sangam.engine.slots import SlotTables


def penalize(raw: Tensor, slots: SlotTables, seq: NewSequence, pass_: Pass, place: int) -> Tensor:
    """Penalize the tokens written so far, left or right. `raw` is for the candidates from `place` on."""
    decoding, device = seq.decoding, raw.device
    tokens = slots.tokens[seq.slot * slots.stride :][
        : pass_.keys if decoding.causal or decoding.grow_canvas else seq.length
    ]
    prompt, written = tokens[: len(seq.prompt)], tokens[len(seq.prompt) :]
    given = written[:0]
    if decoding.template:  # given text counts as prompt
        gaps = to_device(np.array(decoding.template) == MASKED, torch.bool, device)
        given, written = written.masked_fill(gaps, MASKED), written.masked_fill(~gaps, MASKED)

    def count(ids: Tensor) -> Tensor:
        return raw.new_zeros(1, raw.shape[1]).index_add_(1, ids.clamp(min=0), (ids >= 0).float()[None])

    first = max(pass_.candidates[0], 0) if pass_.query else len(written)
    counts, inputs = count(written[:first]), written[first:]
    if pass_.query and decoding.method != "denoise":  # whose inputs are noise
        # A row must not count the token that it is to judge, nor a causal row those after it.
        ahead = np.arange(first, first + len(inputs)) - np.c_[pass_.candidates[place : place + len(raw)]]
        seen = to_device(ahead < 0 if pass_.query.shifted else ahead != 0, torch.bool, device) & (inputs >= 0)
        counts = counts.repeat(len(raw), 1).index_add_(1, inputs.clamp(min=0), seen.float())
    anywhere = counts + count(torch.cat((prompt, given)))
    if decoding.stop_ids:  # they pad the canvas after a reply's end, so counting them would penalize ending
        stop_ids = to_device(decoding.stop_ids, torch.long, device)
        counts, anywhere = counts.index_fill_(1, stop_ids, 0), anywhere.index_fill_(1, stop_ids, 0)
    if (penalty := decoding.repetition_penalty) != 1:
        raw = torch.where(anywhere > 0, torch.where(raw > 0, raw / penalty, raw * penalty), raw)
    return raw - (decoding.frequency_penalty * counts + decoding.presence_penalty * (counts > 0))
