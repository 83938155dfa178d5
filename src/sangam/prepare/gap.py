"""Prepares a gap whose length the server chooses: the text around it, and the requests that `fim` runs."""

from dataclasses import dataclass, replace

from sangam.core.errors import RequestError
from sangam.core.request.decoding import Decoding
from sangam.core.request.state import MASKED
from sangam.params import SamplingParams
from sangam.prepare.decoding import DEFAULT_BLOCK_LENGTH, Limits
from sangam.prepare.prompts import MAX_TEXT_CHARS, PromptEncoder

LONGEST_GAP = 64  # tokens, unless `min_tokens` asks for more
CONTEXT = 1024  # tokens of prompt and suffix together, unless `truncate_prompt_tokens` is given
_SUFFIX_SHARE = 4  # of a context that is too small for both sides, the suffix gets a quarter
_LEAST_ROOM = 3  # for a start token and the two anchors
_CHARS_PER_TOKEN = 16  # far above any real text's mean, so that text cut by this still fills the context
_PROBE_BEFORE, _PROBE_AFTER = 96, 32  # tokens of context
_ALTERNATIVES = 20  # among which a probe looks for an anchor


@dataclass(frozen=True, eq=False)
class Gap:
    """The tokens around a gap, in the order of the text. The choices of one prompt share it.

    The *anchors*, `left` and `right`, are the tokens that touch the gap. Each is a list of one or none.
    """

    start: list[int]  # special tokens, which no cut removes
    before: list[int]
    left: list[int]
    right: list[int]
    after: list[int]
    suffix: str
    longest: int  # the most tokens that may fill it
    truncated: bool  # some of the client's text was left out

    @property
    def searched(self) -> bool:
        """Without a suffix there is no length to find, and the prompt is continued as any other."""
        return bool(self.right) or self.longest == 0

    @property
    def suffix_ids(self) -> list[int]:
        return self.right + self.after

    def probe(self, decoding: Decoding, width: int) -> tuple[list[int], Decoding]:
        """A request of one pass over a short context, with `width` masks for the gap and its anchors."""
        template = (*[MASKED] * width, *self.after[:_PROBE_AFTER])
        return self.start + self.before[-_PROBE_BEFORE:], Decoding(
            gen_length=len(template),
            max_tokens=width,
            block_length=width,
            template=template,
            cache="none",
            steps=1,
            logprobs=_ALTERNATIVES,
            priority=decoding.priority,
            adapter=decoding.adapter,
        )

    def filling(
        self, decoding: Decoding, left: list[int], masks: int, right: list[int], min_tokens: int
    ) -> tuple[list[int], Decoding]:
        """A request that fills so many masks in the whole context. `left` and `right` replace the anchors."""
        template = (*[MASKED] * masks, *right, *self.after)
        return self.start + self.before + left, replace(
            decoding,
            gen_length=len(template),
            max_tokens=masks,
            template=template,
            min_tokens=min_tokens,
            wanted_stop_ids=decoding.stop_ids,  # an empty gap is no fault, to be tried again
            logprobs=decoding.logprobs or 0,
        )


def bounded(params: SamplingParams, limits: Limits) -> SamplingParams:
    """`params` with every length that they give folded into `max_tokens`, which leaves room for a context."""
    fewest = params.min_tokens or 0
    bounds = (params.max_completion_tokens or params.max_tokens, params.gen_length)
    longest = min(max(min(LONGEST_GAP, limits.max_length // 2), fewest), *filter(None, bounds), 2**17)
    return replace(params, max_tokens=longest, max_completion_tokens=None, gen_length=None)


async def gaps_of(
    prompts: list[object], params: SamplingParams, encoder: PromptEncoder, limits: Limits, dry: bool
) -> list[Gap]:
    """The gap between each prompt and the suffix of `params`, which are `bounded`."""
    suffix, kept, longest = params.suffix or "", params.truncate_prompt_tokens, params.max_tokens or 0
    canvas = longest
    if not suffix:  # then the canvas is rounded up to whole blocks
        canvas += params.block_length or limits.causal_block or DEFAULT_BLOCK_LENGTH
        canvas = min(canvas, max(longest, limits.max_length * 3 // 4))
    room = min(limits.max_length - canvas, CONTEXT + (kept or 0))
    if room < _LEAST_ROOM:
        raise RequestError(
            f"a gap of {longest} tokens leaves no room for the text around it within the maximum context "
            f"length of {limits.max_length} tokens",
            "min_tokens" if params.min_tokens else "max_tokens",
            "context_length_exceeded",
        )
    chars = min(room * _CHARS_PER_TOKEN, MAX_TEXT_CHARS)
    texts = [prompt[-chars:] if isinstance(prompt, str) else prompt for prompt in prompts]
    encoded = await encoder.encode(texts, add_special_tokens=False)
    suffix_ids = await encoder.encode_suffix(suffix[:chars], chars) if suffix and not dry else []
    gaps = []
    for prompt, prompt_ids in zip(prompts, encoded, strict=True):
        adds = isinstance(prompt, str) and params.add_special_tokens is not False
        start = encoder.missing_special_tokens([])[0] if adds else []
        if prompt_ids[: len(start)] == start:
            prompt_ids = prompt_ids[len(start) :]
        free = room - max(len(start), 1)  # a text that begins with a mask gets a start token
        wanted = min(len(prompt_ids), kept or free)
        after = suffix_ids[: max(free - wanted, free // _SUFFIX_SHARE, 1)]
        before = prompt_ids[-max(min(wanted, free - len(after)), 1) :]
        cut = len(before) < len(prompt_ids) or len(after) < len(suffix_ids)
        cut = cut or len(suffix) > chars or (isinstance(prompt, str) and len(prompt) > chars)
        start = start if start or before else encoder.start_of_text()
        anchored = before[:-1], before[-1:], after[:1], after[1:]
        gaps.append(Gap(start, *anchored, suffix[:chars], 0 if dry else longest, cut))
    return gaps
