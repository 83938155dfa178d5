"""Hypothesis strategies for small requests and small workers."""

from dataclasses import replace

from core.fake_model import VOCABULARY
from hypothesis import strategies as st

from sangam.core.request.decoding import Decoding
from sangam.core.request.policies import POLICIES
from sangam.core.request.state import MASKED
from sangam.core.scheduling.capacity import Capacity

MAX_LENGTH = 24

prompts = st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=8)


@st.composite
def decodings(draw):
    block_length = draw(st.sampled_from([4, 8, 2, 1]))
    gen_length = block_length * draw(st.integers(1, min(4, 16 // block_length)))
    template = ()
    if draw(st.integers(0, 3)) == 0:
        template = (MASKED, *draw(st.lists(st.sampled_from([MASKED, 5, 5]), max_size=15)))
        gen_length = len(template)
    return Decoding(
        template=template,
        priority=draw(st.sampled_from([0, 0, -1, 7])),
        refresh_interval=draw(st.integers(1, 4)),
        opening_refreshes=draw(st.integers(1, 2)),
        gen_length=gen_length,
        max_tokens=gen_length - draw(st.integers(0, gen_length - 1)),
        block_length=block_length,
        cache=draw(st.sampled_from(list(POLICIES))),
        suffix_window=draw(st.none() | st.integers(0, 6)),
        reuse_prompt=draw(st.booleans()),
        steps=draw(st.none() | st.integers(1, 20)),
        schedule=draw(st.sampled_from(["even", "time"])),
        stop_ids=draw(st.sampled_from([(), (0,)])),
        causal=not template and draw(st.integers(0, 2)) == 0,
        grow_canvas=not template and draw(st.integers(0, 2)) == 0,
        sub_block=draw(st.sampled_from([None, None, 2])),
        cache_salt=draw(st.sampled_from(["", "", None])),
    )


def fitted(prompt, decoding):
    """A block-causal canvas ends on a block's edge, so it depends on the prompt."""
    if not decoding.causal:
        window = None if decoding.grow_canvas else decoding.suffix_window
        return replace(decoding, sub_block=None, suffix_window=window)
    lead = len(prompt) % decoding.block_length
    gen_length = decoding.gen_length - lead
    return replace(
        decoding,
        lead=lead,
        gen_length=gen_length,
        max_tokens=min(decoding.max_tokens, gen_length),
        sub_block=decoding.sub_block if decoding.steps is None else None,
        suffix_window=None,
        reuse_prompt=False,
        grow_canvas=False,
    )


@st.composite
def capacities(draw):
    """Every request fits the empty pool, but few fit together."""
    return Capacity(
        pages=MAX_LENGTH // 4 + draw(st.sampled_from([0, 3, 8, 30])),
        page_size=4,
        slots=draw(st.sampled_from([4, 2, 1])),
        token_budget=draw(st.sampled_from([16, 1, 5, 64])),
        max_length=MAX_LENGTH,
        chunked=draw(st.booleans()),
    )
