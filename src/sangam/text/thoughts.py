"""How a model marks its reasoning (its *thought*), and how that is split from its answer."""

import re
from typing import Literal, NamedTuple


class ThoughtForm(NamedTuple):
    """The text around a thought. A tokenizer may spell a marker as one token or as several."""

    opening: str
    closing: str
    label: str = ""  # follows the opening
    gap: str = ""  # the line breaks between the closing and the answer
    reserved: bool = False  # the markers are never ordinary text, so they count anywhere in a reply
    switch: str | None = None  # what the prompt begins with if thinking is on


THINK_TAGS = ThoughtForm("<think>", "</think>", gap="\n\n")
GEMMA_CHANNEL = ThoughtForm("<|channel>", "<channel|>", label="thought", reserved=True, switch="<|think|>")

# By the names of --reasoning-parser, which are vLLM's and SGLang's.
PARSERS = {"gemma4": GEMMA_CHANNEL} | dict.fromkeys(
    ("think", "deepseek_r1", "qwen3", "nemotron_v3", "nemotron_3"), THINK_TAGS
)


class Split(NamedTuple):
    """A piece of a reply's text, in its two parts."""

    reasoning: str
    answer: str


class ThoughtReader:
    """Splits one reply in the same way however its pieces are cut.

    The markers, and the line breaks next to them, are in neither part. A shallow copy is independent.
    """

    def __init__(self, form: ThoughtForm, opened: bool) -> None:
        """`opened` says that the prompt ends with the thought's opening."""
        self.form = form
        self.anywhere = form.reserved  # or else only the reply's start may open a thought
        self.inside = opened
        self.tokens = 0  # those of thoughts, with their markers
        self._expected: Literal["opening", "label", "breaks", "gap"] | None = "opening"
        self._held = ""
        self._undecided = 0  # tokens that may turn out to spell an opening

    @property
    def at_start(self) -> bool:
        """Whether nothing has been read yet that rules out an opening."""
        return self._expected == "opening"

    def passes_over(self, spelled: bytes) -> bool:
        """Whether no part can begin or end within this text, so that it may be fed in one piece."""
        return self._expected is None and not (self._markers() and (b"<" in spelled or "<" in self._held))

    def feed(self, text: str, tokens: int = 1, last: bool = False) -> Split:
        """The text whose part is now certain. `text` is that of so many `tokens`."""
        if self._expected is None and not (self.inside or self.anywhere):
            return Split("", text)  # all the rest is the answer
        self._held += text
        self._undecided += tokens
        reasoning, answer, thought = "", "", self.inside
        while self._skip_expected(last):
            thought |= self.inside
            markers = self._markers() if "<" in self._held else ()
            found = re.search("|".join(map(re.escape, markers)), self._held) if markers else None
            end = found.start() if found else len(self._held) - (0 if last else _overlap(self._held, markers))
            certain = self._held[:end]
            if self.inside:
                certain = certain.rstrip("\n")
                reasoning += certain
            else:
                answer += certain
            if found is None:
                self._held = "" if last else self._held[len(certain) :]
                break
            self._held, self.inside = self._held[found.end() :], found[0] == self.form.opening
            self._expected = "label" if self.inside else "gap"
        if thought or self.inside:
            self.tokens, self._undecided = self.tokens + self._undecided, 0
        elif not self._held:
            self._undecided = 0
        return Split(reasoning, answer)

    def _markers(self) -> tuple[str, ...]:
        if self.anywhere:
            return self.form.opening, self.form.closing
        return (self.form.closing,) if self.inside else ()

    def _skip_expected(self, last: bool) -> bool:
        """Drop what goes with the last marker, or with the reply's start. False if it is too soon to tell."""
        form = self.form
        if self._expected == "opening":
            rest = self._held.lstrip(" \n")
            if rest.startswith(form.opening):
                self._held, self._expected, self.inside = rest.removeprefix(form.opening), "label", True
            elif form.opening.startswith(rest) and not last:
                return False
            else:
                self._expected = "breaks" if self.inside else None
        if self._expected == "label":
            if form.label.startswith(self._held):
                return False
            self._held, self._expected = self._held.removeprefix(form.label), "breaks"
        if self._expected == "breaks":
            self._held = self._held.lstrip("\n")
            if not self._held:
                return False
        if self._expected == "gap":
            if form.gap.startswith(self._held):
                return False
            self._held = self._held[: len(form.gap)].lstrip("\n") + self._held[len(form.gap) :]
        self._expected = None
        return True


def _overlap(text: str, markers: tuple[str, ...]) -> int:
    """How many of the text's last characters may be the start of a marker."""
    start = text.rfind("<")  # with which every marker begins, and which none has again
    return len(text) - start if start >= 0 and any(m.startswith(text[start:]) for m in markers) else 0
