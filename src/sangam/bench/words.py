"""Text for a terminal."""

from collections.abc import Sequence

from sangam.text.terminal import printable

_LONGEST_EXCERPT = 300


def excerpt(text: str) -> str:
    """A server's words, which may be of any length."""
    return printable(text[:_LONGEST_EXCERPT])


def part_name(part: str) -> str:
    """`prefill_queue_s` as `prefill queue`."""
    return part.removesuffix("_s").replace("_", " ")


def labelled(lines: Sequence[tuple[str, str]]) -> str:
    width = max((len(label) for label, _ in lines), default=0) + 2
    return "\n".join(printable(f"{label:{width}}{text}") for label, text in lines)


def tabulated(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)
