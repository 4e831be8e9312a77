"""Tables as text. No cell is cut to fit the terminal: a text form must paste back."""

from collections.abc import Container, Iterable, Sequence


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def aligned(
    columns: Iterable[tuple[str, Sequence[str]]], numbers: Container[str], totals: bool = False
) -> str:
    """`numbers` are the columns to right-align. With `totals`, a line precedes the last row."""
    padded = []
    for name, cells in columns:
        title, body = printable(name), list(map(printable, cells))
        width = max(map(len, [title, *body]))
        rule, pad = "-" * width if name else "", str.rjust if name in numbers else str.ljust
        if totals:
            body.insert(-1, rule)
        padded.append([pad(cell, width) for cell in (title, rule, *body)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
