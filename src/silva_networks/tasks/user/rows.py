"""Which rows below the header are data, and not notes, repeated headers, totals or averages."""

from __future__ import annotations

import re
import warnings

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ..catalog import TaskError
from .cells import Column, listed, matches
from .values import parse_numbers

_TOTAL = r"(?i)(grand )?(totals?|sum|summe|gesamt|average|mean):?"
_STATISTICS = ["mean", "median", "min", "max", "std", "count"]


def data_rows(columns: list[Column], lengths: np.ndarray, spaced: bool) -> tuple[np.ndarray, list[str]]:
    """A mask of the data rows, and notes. Each row was written with `lengths` cells, maybe `spaced` apart."""
    rows = columns[0].rows
    counts = np.sum([~column.equals("") for column in columns], 0)
    names = sum(column.equals(column.name) for column in columns if column.name[:1].isalpha())
    kept = names < counts  # Neither empty, nor the header again.
    lone = (counts == 1) & (2 * (counts > 1).sum() > kept.sum()) & (lengths != 2)
    for column in columns if lone.any() else ():  # A note is one cell that is unlike its column.
        unsplit = matches(column.texts, r"([^,;|\t]*[,;|\t]\S){3}.*")[column.codes]
        kept &= ~lone | column.equals("") | _resembles(column, column, ~lone) | unsplit
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Statistics of nothing are NaN.
        kept[kept] = ~_summaries([column.select(kept) for column in columns], counts[kept])
    short = kept & (lengths < max(place * bool(column.name) for place, column in enumerate(columns, 1)))
    for length in np.unique(lengths[short]):  # A cell left out of the middle moves the last one.
        own, *later = (_resembles(columns[length - 1], c, kept & ~short) for c in columns[length - 1 :])
        if (moved := short & (lengths == length) & (spaced | ~own & (np.any(later, 0) | lone))).any():
            raise TaskError(
                f"Row {rows[moved][0]} of {columns[0].source} has fewer cells than the first, and they do "
                "not fit its columns. Remove it, write NA where a value is missing, or give --separator."
            )
    notes = {"Skipped as totals, averages or notes": (counts > 0) & ~kept, "Ending in empty cells": short}
    return kept, [f"{note}: row {listed(rows[mask].tolist())}." for note, mask in notes.items() if mask.any()]


def _resembles(column: Column, other: Column, rows: np.ndarray) -> np.ndarray:
    """Which cells have a pattern of words, digits and punctuation that `other` has in these `rows`."""
    patterns, known = (
        pc.replace_substring_regex(pc.replace_substring_regex(texts, r"[^\d[:punct:]]+", "a"), r"\d+", "9")
        for texts in (column.texts, other.select(rows).texts)
    )
    return np.array(pc.is_in(patterns, known))[column.codes]


def _summaries(columns: list[Column], counts: np.ndarray) -> np.ndarray:
    """Which rows hold statistics of others in most of their numbers, or end the table with "Total"."""
    size = len(counts)
    found = np.zeros(size, bool)
    numbers = []
    for column in sorted(columns, key=lambda column: -len(column.texts))[:12]:
        values = max(parse_numbers(column.texts)[:2], key=lambda values: np.isfinite(values).sum())
        if np.isfinite(values).sum() > 5:  # Fewer would match by chance.
            numbers.append(values[column.codes])
    table = np.transpose(numbers)
    start = 0  # Of the rows since the last summary.
    # Subtotals come in small tables. In the first rows, 1 + 2 = 3 would pass for one.
    for row in (0, *range(4 if size < 3000 else size - 8, size)) if numbers else ():
        values = table[row]
        others = table[:row][~found[:row]] if row else table[1:]
        votes = sums = _is_sum(values, others) | _is_sum(values, table[start:row])
        if at_end := not 0 < row < size - 8:
            # Data often ties a minimum, so that counts only beside empty labels or below a summary.
            odd = found[row - 1] or (counts[row] < np.median(counts) and np.isfinite(values).all())
            expected = pd.DataFrame(others).agg(_STATISTICS[: None if odd else 1]).to_numpy()
            near = abs(values - expected) < 0.002 * np.nanstd(others, 0)
            votes = sums | near.any(0) & ((others == values).sum(0) < 2)  # A common value proves nothing.
        if 2 * votes.sum() > np.isfinite(values).sum() and (votes.sum() > 1 or at_end and sums.any()):
            found[row] = True
            start = row + 1
    if size > 2:
        opening = next(column for column in columns if not column.equals("")[-1])
        word = opening.cells()[-1]
        found[-1] |= bool(re.fullmatch(_TOTAL, word)) and opening.equals(word).sum() == 1
    return found


def _is_sum(values: np.ndarray, block: np.ndarray) -> np.ndarray:
    return (abs(np.nansum(block, 0) / values - 1) < 0.002) & ~(abs(block) >= abs(values)).any(0)
