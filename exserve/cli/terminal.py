"""Printing. Whatever a user, a server or a model wrote reaches the terminal as plain text."""

import io
import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

Part = str | tuple[str, str]
"""Text, or text and its style."""

# Control codes, marks that reverse the direction of what follows, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNLIMITED_WIDTH = 10_000

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def printable(text: str, keep: str = "") -> str:
    """The text, with each character that a terminal would obey spelt out, but those in `keep`."""
    return _UNSAFE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def styled(*parts: Part) -> Text:
    pairs = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((printable(text), style) for text, style in pairs))


def note(*parts: Part, on: Console = stdout) -> None:
    """Print one line, never wrapped."""
    on.print(styled(*parts), soft_wrap=True)


def complain(error: object) -> None:
    note(("exserve: ", "bold red"), " ".join(str(error).split()), on=stderr)


def write(prose: str, style: str = "none", on: Console = stdout) -> None:
    """Print a piece of a longer text, with its tabs and line breaks as they are."""
    text = printable(prose.replace("\r", ""), keep="\t\n")
    on.print(Segments([Segment(text, Style.parse(style))]), soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Part]], num_labels: int = 0) -> None:
    """The first `num_labels` columns hold words, and the rest numbers. Nothing is ever cut."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index < num_labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(styled, row))
    options = (
        stdout.options if stdout.is_terminal else stdout.options.update_width(_UNLIMITED_WIDTH)
    )
    stdout.print(Segments(stdout.render(table, options)), soft_wrap=True)


def tolerate_any_text() -> None:
    """A locale that lacks a character, or input that is not in it, must not end a command."""
    for stream, errors in (sys.stdin, "replace"), (sys.stdout, "backslashreplace"):
        if isinstance(stream, io.TextIOWrapper) and stream.errors != errors:
            stream.reconfigure(errors=errors)


def size(num_bytes: float) -> str:
    return (
        f"{num_bytes / 2**30:,.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:,.0f} MiB"
    )
