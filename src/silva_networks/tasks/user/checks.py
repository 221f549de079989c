"""What would make a score or a prediction misleading: far values, leaks, and marks that match nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ..reports.results import WARNING
from .cells import counted, fold, listed
from .kinds import Parsed
from .values import Reader, as_numbers

_SAMPLED_ROWS = 5000


def far_values(values: np.ndarray, limits: tuple[float, float] = (0.5, 5)) -> np.ndarray:
    """Which values lie beyond a gap that is wide beside the range of the others.

    Measuring the gap spares a long tail. A mark such as -999 repeats, so a narrower gap gives it away:
    `limits` are the ratios of gap to range for a repeated value and for any other.
    """
    far = np.zeros(values.shape, bool)
    for signed in (values, -values):
        distinct, counts = np.unique(signed[np.isfinite(signed)], return_counts=True)
        if len(distinct) < 3:
            break
        quarter = len(distinct) // 4
        outer = np.arange(len(distinct) - max(quarter, 1), len(distinct))
        limit = np.where((counts[outer] >= 3) & (len(distinct) >= 20), *limits)
        inner = distinct[outer - 1]
        beyond = outer[distinct[outer] - inner > limit * (inner - distinct[quarter])]
        if len(beyond):
            far |= signed >= distinct[beyond[0]]
    return far


def far_value_warnings(inputs: Sequence[Parsed], target: Parsed | None = None) -> Iterator[str]:
    """One for each of the first few columns that have far values."""
    masks = {}
    for parsed in (target, *inputs):
        if parsed is None or parsed.kind == "category":
            continue
        far = far_values(parsed.values)
        if parsed.kind == "number" and not (parsed.values <= 0).any():  # Kilograms among grams.
            far |= far_values(np.log(parsed.values), limits=(3, 3))
        # Rare and scattered, they are a heavy tail and no mark. In an input they are softened enough.
        is_tail = parsed is not target and far.mean() < 1e-3 and len(np.unique(parsed.values[far])) > 1
        if far.any() and not is_tail:
            masks[parsed.column] = far
    affected = list(masks)
    for column in affected[:3]:
        far = masks[column]
        text = column.texts[np.bincount(column.codes[far]).argmax()].as_py()
        rows = column.rows[column.equals(text)]
        yield (
            f"{WARNING}{column.name!r} has {counted(far.sum(), 'value')} far from the rest, such as {text!r} "
            f"in row {rows[0]}. If it marks a missing value, give --missing {text!r}."
        )
    if affected[3:]:
        yield f"{WARNING}Values far from the rest are also in {listed(c.name for c in affected[3:])}."


def unmatched_marks(reader: Reader) -> Iterator[str]:
    """A warning for each `--missing` that no cell holds, as text or as a number."""
    for mark in reader.options.missing:
        if not any(
            pc.utf8_lower(column.texts).index(fold(mark)).as_py() >= 0
            or np.isin(reader.readings(column)[:2], as_numbers([mark])).any()
            for column in reader.table.columns
        ):
            yield f"{WARNING}--missing {mark!r} matches no cell."


def paired(parsed: Parsed, rows: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The column's values and the targets in those `rows` that have both. None if that is too little."""
    rows = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    present = _present(parsed, rows)
    pair = parsed.values[rows][present], targets[rows][present]
    return pair if present.mean() >= 0.5 and all(map(np.ptp, pair)) else None


def _present(parsed: Parsed, rows: np.ndarray) -> np.ndarray:
    values = parsed.values[rows]
    return values != parsed.categories.index("") if "" in parsed.categories else ~np.isnan(values)


def is_copy(kind: str, values: np.ndarray, targets: np.ndarray, classes: bool) -> bool:
    """Whether a column is the target under other labels, or in other units."""
    if classes:
        return _determines(values, targets) and _determines(targets, values)
    return kind == "number" and abs(np.corrcoef(values, targets)[0, 1]) > 1 - 1e-6


def gives_away(kind: str, values: np.ndarray, targets: np.ndarray, classes: bool) -> bool:
    """Whether a column alone all but fixes the target, as a rounded or binned copy does."""
    if kind == "category":
        rest = targets - pd.Series(targets).groupby(values).transform("mean")
        return len(values) > 3 * len(set(values)) and rest.var() <= (0 if classes else 0.05) * targets.var()
    if classes:  # Then each class has an interval of its own.
        changes = np.count_nonzero(np.diff(targets[values.argsort()]))
        return bool(changes < len(set(targets))) and _determines(values, targets)
    pair = pd.DataFrame({"value": values, "target": targets})
    return any(abs(pair.corr(method).iloc[0, 1]) > 0.99 for method in ("pearson", "spearman"))


def gaps_give_away(parsed: Parsed, rows: np.ndarray, targets: np.ndarray, classes: bool) -> bool:
    """Whether its empty cells all but fix the target, as in a date of discharge that only survivors have."""
    present = _present(parsed, rows)
    return not present.all() and gives_away("category", present, targets[rows], classes)


def _determines(keys: np.ndarray, values: np.ndarray) -> bool:
    _, first, positions = np.unique(keys, return_index=True, return_inverse=True)
    return bool((values == values[first][positions]).all())
