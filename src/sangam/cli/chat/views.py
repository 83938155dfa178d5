"""Shows one reply: unmasking on a terminal, or as plain text anywhere else."""

import codecs
import math
import sys
import termios
import tty
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, NamedTuple, Self

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import Segment
from rich.text import Text

from sangam.cli.chat.backends import Event
from sangam.text.terminal import for_terminal

MASK = "░"
_LEVELS = ((0.5, "dark_orange3 underline"), (0.7, "dark_orange3"), (0.9, "dark_goldenrod"), (math.inf, ""))
_Token = dict[str, Any] | None  # as in the API's `draft`: None is a mask
_Run = tuple[str, str]  # text and its style
_MASK_RUN = (MASK, "dim")
_THOUGHT_STYLE = "dim italic"


def legend() -> Text:
    levels = (Text.styled(f"under {bound:.0%}", style) for bound, style in _LEVELS[:-1])
    return Text("  ").join([Text.styled(f"{MASK} is a mask. Probability when unmasked:", "dim"), *levels])


class PlainView:
    """Prints text once it is final. Reasoning goes to standard error, so a pipe gets the answer alone."""

    fields: ClassVar[dict[str, Any]] = {"diffusing": False}  # a server may have it on by default

    def __init__(self) -> None:
        self.text = ""
        self.finish_reason: str | None = None
        self._held = ""
        self._thinking = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_thought()
        if self.text or self.finish_reason:
            print(for_terminal(self._held), flush=True)

    def show(self, event: Event) -> None:
        for choice in event["choices"]:
            if reasoning := choice["delta"].get("reasoning"):
                self._thinking = True
                print(for_terminal(reasoning), end="", file=sys.stderr, flush=True)
            if new := choice["delta"].get("content") or "":
                self._end_thought()
            self.text += new
            self.finish_reason = choice["finish_reason"]
            pending = self._held + new
            self._held = "\r" if pending.endswith("\r") else ""  # it may be half of a line's end
            print(for_terminal(pending.removesuffix("\r")), end="", flush=True)

    def _end_thought(self) -> None:
        if self._thinking:
            print("\n", file=sys.stderr, flush=True)
        self._thinking = False


class _Frame(NamedTuple):
    """A reply after one pass. The texts hold the draft too, any token of which may yet change."""

    final: list[_Token]
    draft: list[_Token]
    text: str = ""
    reasoning: str = ""
    reasoning_tokens: int = 0


class LiveView:
    """Redraws the canvas as it fills, and leaves the reply behind as ordinary text."""

    fields: ClassVar[dict[str, Any]] = {
        "diffusing": True,
        "logprobs": True,
        "stream_options": {"include_usage": True},
    }

    def __init__(self, console: Console) -> None:
        self.finish_reason: str | None = None
        self._console = console
        self._live = Live(self, console=console, transient=True, refresh_per_second=20)
        self._frame = _Frame(
            [], [None]
        )  # one tuple, because the thread that draws must see it change at once
        self._usage: dict[str, int] | None = None

    @property
    def text(self) -> str:
        frame = self._frame
        runs = _draft_runs(frame.final[frame.reasoning_tokens :], frame.text)
        return frame.text if self.finish_reason else "".join(run for run, _ in runs)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(_without_echo())
            stack.enter_context(self._live)
            self._drawing = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._drawing.close()
        final, reasoning, thought = self._frame.final, self._frame.reasoning, self._frame.reasoning_tokens
        if not self.finish_reason:
            reasoning = "".join(run for run, _ in _draft_runs(final[:thought], reasoning))
        if reasoning:
            self._console.print(_styled([(reasoning + "\n", _THOUGHT_STYLE)]))
        if text := self.text:
            self._console.print(_styled(_exact_runs(final[thought:], text)))
        if self._usage:
            tokens, passes = self._usage["completion_tokens"], self._usage["forward_passes"]
            counts = f"tokens: {tokens}, passes: {passes}, tokens a pass: {tokens / max(passes, 1):.1f}"
            self._console.print(Text(for_terminal(counts), "dim"))

    def show(self, event: Event) -> None:
        self._usage = event.get("usage") or self._usage
        for choice in event["choices"]:
            before, delta = self._frame, choice["delta"]
            self._frame = _Frame(
                before.final + ((choice.get("logprobs") or {}).get("content") or []),
                choice.get("draft") or [],
                delta.get("content") or "",
                delta.get("reasoning") or "",
                choice.get("reasoning_tokens", 0),
            )
            self.finish_reason = choice["finish_reason"]
            if not (before.text or before.reasoning):  # the first frame must not wait for the timer
                self._live.refresh()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """As many lines as fit, around the first mask: what scrolls off could not be redrawn."""
        final, draft, text, reasoning, thought = self._frame
        tokens = final + draft
        runs = [(run, _THOUGHT_STYLE) for run, _ in _draft_runs(tokens[:thought], reasoning)]
        runs += [*[("\n\n", "")] * bool(runs and text), *_draft_runs(tokens[thought:], text)]
        lines = console.render_lines(_styled(runs), options, pad=False)
        rows = max(1, options.size.height - 2)
        masked = (row for row, line in enumerate(lines) if any(MASK in segment.text for segment in line))
        end = min(len(lines), max(rows, next(masked, len(lines)) + rows // 3 + 1))
        for line in lines[max(0, end - rows) : end]:
            yield from line
            yield Segment.line()


@contextmanager
def _without_echo() -> Iterator[None]:
    """Keys pressed during a reply would move the cursor from under the drawing."""
    if not sys.stdin.isatty():
        yield
        return
    usual = termios.tcgetattr(sys.stdin)
    quiet = usual.copy()
    quiet[tty.LFLAG] &= ~termios.ECHO
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


def _styled(runs: Iterable[_Run]) -> Text:
    """Made of parts, so that rich never reads the model's text as markup."""
    text = Text()
    held = ""
    for run, style in runs:
        run, held = (held + run).removesuffix("\r"), "\r" if run.endswith("\r") else ""
        text.append(for_terminal(run), style)
    return text.append(for_terminal(held))


def _runs(tokens: list[_Token]) -> Iterator[_Run]:
    """A character that spans tokens stays whole, and takes the lowest of their probabilities."""
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    logprob = 0.0
    for token in tokens:
        if token is None:
            utf8.reset()
            logprob = 0.0
            yield _MASK_RUN
            continue
        logprob = min(logprob, token["logprob"])
        if text := utf8.decode(bytes(token.get("bytes") or ())):
            yield text, next(style for bound, style in _LEVELS if math.exp(logprob) < bound)
            logprob = 0.0


def _draft_runs(tokens: list[_Token], text: str) -> Iterator[_Run]:
    """Special tokens are never in the server's text, and a character's stray tail waits for its head."""
    for run in _runs(tokens):
        if run is _MASK_RUN or run[0] in text:
            yield run[0].replace("\ufffd", ""), run[1]


def _exact_runs(tokens: list[_Token], text: str) -> Iterator[_Run]:
    """These spell exactly `text`, whichever tokens the server left out of it."""
    place = 0
    for run in _runs(tokens):
        if text.startswith(run[0], place):
            place += len(run[0])
            yield run
    yield text[place:], ""
