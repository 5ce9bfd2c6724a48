"""Prints a command's result as JSON or as a table."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from sendoff.core.text import escape_control_characters

COLUMN_SEPARATOR = "  "
MIN_PREVIEW_WIDTH = 10

_NON_PRINTABLE_ASCII = re.compile(r"[^\n -~]")


class Preview(str):
    """A table cell that may be truncated to fit the terminal."""


def print_json(value: object) -> None:
    """Print `value` as ASCII-only JSON, so that job data cannot emit terminal control codes."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
    print(_NON_PRINTABLE_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text))


def print_note(text: str) -> None:
    """Print a remark that is not part of the result to standard error."""
    print(f"sendoff: note: {text}", file=sys.stderr)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print one line per row. Only `Preview` cells are truncated, and markup is not interpreted."""
    rows = list(rows)
    lines = [headings, *([escape_control_characters(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    console = Console()
    if console.is_terminal:
        preview_indexes = [index for index, cell in enumerate(rows[0]) if isinstance(cell, Preview)]
        _shrink_columns(widths, preview_indexes, console.width)
    for line in lines:
        text = COLUMN_SEPARATOR.join(map(_format_cell, line, widths, rows[0], strict=True)).rstrip()
        if line is headings and console.is_terminal:
            console.print(Text(text, "bold"), soft_wrap=True)
        else:
            print(text)


def _shrink_columns(widths: list[int], indexes: list[int], max_width: int) -> None:
    while indexes and sum(widths) + len(COLUMN_SEPARATOR) * (len(widths) - 1) > max_width:
        widest_index = max(indexes, key=widths.__getitem__)
        if widths[widest_index] <= MIN_PREVIEW_WIDTH:
            return
        widths[widest_index] -= 1


def _format_cell(cell: str, width: int, first_row_value: object) -> str:
    if isinstance(first_row_value, int):
        return cell.rjust(width)
    text = Text(cell)
    text.truncate(width, overflow="ellipsis", pad=True)
    return text.plain
