"""Where the table starts in a file's first rows, and what separates its cells."""

from __future__ import annotations

import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..catalog import TaskError
from .cells import fold, listed

SEPARATORS = {"tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "space": " "}

Rows = Sequence[Sequence[str]]


class Start(NamedTuple):
    """A table's first row: its index, its cells, and whether it is known to be the header."""

    row: int
    cells: Sequence[str]
    named: bool


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+−]?[.,]?\d( \d{3}|[\d.,])*([eE][-+]?\d+)?", cell))


def find_start(rows: Rows, wanted: Sequence[str]) -> Start | None:
    """The row with the `wanted` names, or else the first that is no title or comment."""
    filled = [sum(map(bool, row)) for row in rows]
    plain = [index for index, row in enumerate(rows) if filled[index] and not row[0].startswith(("#", "%"))]
    names = {fold(name) for name in wanted if not is_number(name)}  # A number may be among the data.
    headers = []
    for index, row in enumerate(rows if names and plain else ()):
        cells = row[1:] if row[:1] == ["#"] and len(row) > len(rows[plain[-1]]) else row  # As NumPy writes.
        found = len(names.intersection(map(fold, set(cells))))
        if found >= min(2, len(names)) and (index in plain or len(cells) == len(rows[plain[-1]])):
            headers.append((found, filled[index] + (not row[0]), -index, Start(index, cells, True)))
    if headers:
        return max(headers)[-1]
    half = statistics.median([filled[index] for index in plain] or [0]) / 2
    full = (i for i in plain if filled[i] > half or (len(rows[i]) >= 2 * half and is_number(rows[i][-1])))
    return next((Start(index, rows[index], False) for index in full), None)


def split_lines(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Each row's cells, and then one empty row."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    lines, copy = itertools.tee(itertools.chain(lines, ["\n"]))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    done = 0
    for row in reader:
        record = list(itertools.islice(copy, reader.line_num - done))
        if len(record) > 1:  # A stray quotation mark would swallow the rows below it.
            try:
                next(csv.reader(record, reader.dialect, strict=True))
            except csv.Error as error:
                raise csv.Error(f"a quotation mark in line {done + 1} is not closed") from error
        done = reader.line_num
        yield row


def find_separator(lines: Sequence[str], wanted: Sequence[str]) -> str:
    """The name of the separator that shows the wanted names, the most regular rows and the most numbers."""

    def rank(name: str) -> tuple[Any, int, int]:
        rows: list[Sequence[str]] = []
        with suppress(csv.Error):  # The last line may end inside quotation marks.
            for row in split_lines(lines, SEPARATORS[name]):
                rows.append([cell.strip() for cell in row])
        first, header, named = find_start(rows, wanted) or (0, [], False)
        below = list(filter(any, rows[first + 1 :])) or [header]
        regular = statistics.fmean(len(row) == len(header) for row in below)
        wide = len(header) > 1
        numbers = sum(map(is_number, below[0]))
        return (named and (wide or regular > 0.5), wide, round(regular * 4)), numbers, len(below[0]) - numbers

    ranks = {name: rank(name) for name in SEPARATORS}
    usual = max(ranks, key=lambda name: ranks[name][0])
    best = max(ranks, key=lambda name: ranks[name][:2])
    if best != usual and ranks[best][2] >= ranks[usual][2]:  # More numbers, but no fewer words.
        raise TaskError(f"The rows split evenly in two ways. Give --separator {usual} or {best}.")
    return best


def looks_like_header(row: Sequence[str], below: Rows) -> bool:
    """Whether the row has a word above a column of numbers, or only words that never recur below."""
    columns = (list(filter(None, cells)) for cells in itertools.zip_longest(row, *below) if cells[0])
    novel = [column for cell, *column in columns if not is_number(cell) and cell not in column]
    return len(novel) == sum(map(bool, row)) or any(cells and all(map(is_number, cells)) for cells in novel)


def has_header(row: Sequence[str], below: Rows, wanted: Sequence[str]) -> bool:
    """Whether a first row is the header, where the wanted names are numbers: years, or pandas's 0, 1, 2."""
    named = set(wanted).intersection(row)
    numbers = list(filter(is_number, row))
    positions = list(map(str, range(len(row) + 1)))
    counting = len(numbers) > 1 and numbers in (positions[: len(numbers)], positions[1 : len(numbers) + 1])
    if not (named and counting):
        return not named.issubset(positions) or looks_like_header(row, below)
    if "0" in named or len(row) > 8 or not all("".join(other).isdecimal() for other in below):
        return True
    raise TaskError(f"The first row, {listed(row)}, may be names or data. Give --header 1 or --no-header.")
