"""Which rows below the header are data, and not notes, repeated headers, totals or averages."""

from __future__ import annotations

import re
import warnings
from functools import partial

import numpy as np
import pyarrow.compute as pc

from ..catalog import TaskError
from .cells import Column, listed
from .values import parse_numbers

_TOTAL = r"(?i)(grand )?(totals?|sum|summe|gesamt|average|mean):?"
_STATISTICS = np.nanmean, np.nanmedian, np.nanmin, np.nanmax, partial(np.nanstd, ddof=1)


def data_rows(columns: list[Column], lengths: np.ndarray, spaced: bool) -> tuple[np.ndarray, list[str]]:
    """A mask of the data rows, and notes. Each row was written with `lengths` cells, maybe `spaced` apart."""
    rows = columns[0].rows
    counts = sum(~column.equals("") for column in columns)
    used = counts > 0
    kept = used & (
        sum(column.equals(column.name) for column in columns if column.name[:1].isalpha()) < counts
    )
    lone = (counts == 1) & (2 * (counts > 1).sum() > used.sum()) & (lengths != 2)
    for column in columns if lone.any() else ():  # A note is one cell that is unlike its column.
        kept &= ~lone | column.equals("") | _resembles(column, column, ~lone)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Statistics of nothing are NaN.
        kept[kept] = ~_summaries([column.select(kept) for column in columns])

    named = max(place for place, column in enumerate(columns, 1) if column.name or place == 1)
    short = kept & (lengths < named)
    for length in np.unique(lengths[short]):  # A cell left out of the middle moves the last one.
        own, *later = (
            _resembles(columns[length - 1], other, kept & ~short) for other in columns[length - 1 :]
        )
        if (moved := short & (lengths == length) & (spaced | ~own & np.any(later, 0))).any():
            raise TaskError(
                f"Row {rows[moved][0]} of {columns[0].source} has fewer cells than the first, so its "
                "values may have moved. Write NA where a value is missing, or give --separator."
            )
    notes = {"Skipped as totals, averages or notes": used & ~kept, "Read as ending in empty cells": short}
    return kept, [f"{note}: row {listed(rows[mask].tolist())}." for note, mask in notes.items() if mask.any()]


def _resembles(column: Column, other: Column, rows: np.ndarray) -> np.ndarray:
    """Which cells have a pattern of words, digits and punctuation that `other` has in these `rows`."""
    patterns, known = (
        pc.replace_substring_regex(pc.replace_substring_regex(texts, r"[^\d[:punct:]]+", "a"), r"\d+", "9")
        for texts in (column.texts, other.select(rows).texts)
    )
    return np.array(pc.is_in(patterns, known))[column.codes]


def _summaries(columns: list[Column]) -> np.ndarray:
    """Which rows hold statistics of others in most of their numbers, or end the table with "Total"."""
    size = len(columns[0].rows)
    found = np.zeros(size, bool)
    numbers = []
    for column in sorted(columns, key=lambda column: -len(column.texts))[:12]:
        values = max(parse_numbers(column.texts)[:2], key=lambda values: np.isfinite(values).sum())
        if np.isfinite(values).sum() > 5:  # Fewer would match by chance.
            numbers.append(values[column.codes])
    table = np.transpose(numbers)
    start = 0  # Of the rows since the last summary.
    for row in range(len(table)):
        at_end = not 0 < row < size - 8
        if 0 < row < 4 or (size > 3000 and not at_end):  # 1 + 2 = 3; and subtotals come in small tables.
            continue
        values = table[row]
        others = table[:row][~found[:row]] if row else table[1:]
        sums = np.any([_is_sum(values, block) for block in (others, table[start:row])], 0)
        statistics = _STATISTICS[: at_end * (1 + 4 * found[row - 1])]
        near = [abs(values - statistic(others, 0)) < 0.002 * np.nanstd(others, 0) for statistic in statistics]
        votes = np.any([sums, *near], 0).sum()
        if 2 * votes > np.isfinite(values).sum() and (votes > 1 or at_end and sums.any()):
            found[row] = True
            start = row + 1
    if size > 2:
        opening = next(column for column in columns if not column.equals("")[-1])
        word = opening.cells()[-1]
        found[-1] |= bool(re.fullmatch(_TOTAL, word)) and opening.equals(word).sum() == 1
    return found


def _is_sum(values: np.ndarray, block: np.ndarray) -> np.ndarray:
    return (abs(np.nansum(block, 0) / values - 1) < 0.002) & ~(abs(block) >= abs(values)).any(0)
