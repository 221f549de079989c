"""Where the table starts in a file's first rows, and what separates its cells."""

from __future__ import annotations

import csv
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from .cells import fold

WHITESPACE = " "
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", WHITESPACE: "spaces"}

Rows = Sequence[Sequence[str]]
HeaderTest = Callable[[Sequence[str], Rows], bool]


@dataclass(frozen=True)
class Start:
    """A table's first row.

    Attributes:
        row: Its index in the file.
        named: Whether it holds the wanted names, and so is the header.
        regular: The share of the rows below that have as many cells.
    """

    row: int
    cells: Sequence[str]
    named: bool
    regular: float


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?", cell) is not None


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _is_comment(row: Sequence[str]) -> bool:
    return bool(row) and row[0].startswith(("#", "%"))


def find_start(rows: Rows, wanted: Sequence[str]) -> Start | None:
    """The row with the `wanted` names, or else the first that is as full as most. None if all are empty."""
    used = [(index, row) for index, row in enumerate(rows) if any(row)]
    if not used:
        return None
    plain = [(index, row) for index, row in used if not _is_comment(row)] or used
    usual = statistics.median_high(_filled(row) for _, row in plain)
    width = statistics.median_high(len(row) for _, row in plain)
    # A small number may be a column's position, and would be found among the data.
    names = {fold(name) for name in wanted if not (name.isdecimal() and int(name) <= width)}
    best, named = (min(2, len(names)) or 1, 0), None
    for index, row in used:
        if _is_comment(row) and len(row) == width + 1 and len(row[0]) == 1:
            row = row[1:]  # NumPy writes "# a b c".
        if names and not (_is_comment(row) and len(row) != width):
            rank = (len(names.intersection(map(fold, set(row)))), _filled(row) + (not row[0]))
            if rank > best:
                best, named = rank, (index, row)
    index, row = named or plain[_first_unnamed(plain, usual)]
    below = [len(other) == len(row) for i, other in plain if i > index]
    return Start(index, row, named is not None, statistics.fmean(below or [1]))


def _first_unnamed(rows: Sequence[tuple[int, Sequence[str]]], usual: int) -> int:
    """Titles are emptier than the `usual` row, but so are rows of data with gaps."""
    first = next(i for i, (_, row) in enumerate(rows) if _filled(row) + (not row[0]) >= usual)
    full, *below = (row for _, row in rows[first:])
    if not looks_like_header(full, below):
        while first and _filled(above := rows[first - 1][1]) > 1 and not looks_like_header(above, below):
            first -= 1
    return first


def split_lines(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == WHITESPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ([cell.strip() for cell in row] for row in rows)


def find_separator(lines: Sequence[str], wanted: Sequence[str]) -> str:
    """The one that shows the wanted names and the most regular rows. `csv.Sniffer` knows no names, and
    takes decimal commas and titles for structure."""

    def rank(separator: str) -> tuple[bool, bool, float]:
        try:
            start = find_start(list(split_lines(lines, separator)), wanted)
        except csv.Error:  # A quote that this separator leaves open.
            start = None
        if start is None:
            return False, False, 0
        wide = len(start.cells) > 1
        return start.named and (wide or start.regular > 0.5), wide, round(start.regular * 4)

    return max(SEPARATORS, key=rank)


def looks_like_header(row: Sequence[str], below: Rows) -> bool:
    """Whether a first row that lacks the wanted names is unlike the rows below it."""
    numbers = [cell for cell in row if is_number(cell)]
    counting = any(numbers == [str(n + first) for n in range(len(numbers))] for first in (0, 1))
    if counting and len(numbers) >= max(2, len(row) - 1):  # As pandas names columns.
        return True
    columns = [[other[i] for other in below if i < len(other)] for i in range(len(row))]
    for cell, column in zip(row, columns, strict=True):
        if cell and not is_number(cell) and cell not in column and column and all(map(is_number, column)):
            return True
    return not numbers and not any(cell and cell in column for cell, column in zip(row, columns, strict=True))
