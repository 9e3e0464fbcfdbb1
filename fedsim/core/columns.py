"""Rows of text set in columns, for a terminal."""

from collections.abc import Collection, Sequence


def aligned(rows: Collection[Sequence[str]]) -> str:
    """Characters that do not print become spaces, so that a name cannot send escape codes."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in padded)
