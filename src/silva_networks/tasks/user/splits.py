"""Which examples train, which choose the epoch, and which test."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..catalog import TaskError
from ..reports.results import WARNING
from .cells import Column, counted, fold, listed
from .kinds import TIME_NAME, Parsed
from .values import spelling

LEAST = 10
RULES = ("random", "ordered")

_HELD_OUT = 0.15  # For validation, and again for the test.
_PARTS = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}


class Split(NamedTuple):
    """Positions of examples, ascending."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    def sizes(self) -> dict[str, int]:
        return {name: len(rows) for name, rows in self._asdict().items()}

    def note(self, rule: str) -> str:
        sizes = " / ".join(f"{len(rows):,}" for rows in self)
        return f"Split {sizes} for training, validation and test, {rule}."


def divide(
    rows: np.ndarray, ordered: bool, classes: np.ndarray, identities: np.ndarray, telling: bool = False
) -> tuple[Split, str]:
    """The split of `rows`, and its rule in words. The other arrays have one entry for each row.

    Args:
        classes: Each is shared out evenly, and has at least one row in training.
        identities: Equal for rows that are copies of each other. These stay together, or the test would
            ask for what training saw; unless copies are so common that they are the nature of the data.
        telling: Whether rows are too varied to be equal by chance, so that even common copies stay together.
    """
    if len(rows) < LEAST:
        raise TaskError(f"Training needs at least {LEAST} examples with a target; got {len(rows)}.")
    if ordered:
        held = round(_HELD_OUT * len(rows))
        parts = np.split(rows, [len(rows) - 2 * held, len(rows) - held])
        return Split(*map(np.sort, parts)), "in the file's order"
    distinct = len(np.unique(identities))
    if distinct == len(rows) or distinct < (3 if telling else max(2 * LEAST, len(rows) / 10)):
        return divide_groups(rows, classes, rows), "at random"
    rule = f"at random, keeping each repeated example ({len(rows) - distinct:,} in all) with its first copy"
    return divide_groups(rows, classes, identities), rule


def divide_groups(rows: np.ndarray, classes: np.ndarray, groups: np.ndarray) -> Split:
    """A random split that keeps each group whole. A group counts for the class of its first row."""
    positions, _ = pd.factorize(groups, use_na_sentinel=False)
    _, first, sizes = np.unique(positions, return_index=True, return_counts=True)
    parts = _draw_parts(classes[first], (1, 2), large=sizes > 2 * _HELD_OUT * len(rows))
    return Split(*(rows[parts[positions] == part] for part in range(3)))


def _draw_parts(
    classes: np.ndarray, held_out: tuple[int, ...], large: np.ndarray | None = None
) -> np.ndarray:
    """Each example's part. The seed is fixed, so that all runs on one file have the same split."""
    order = np.random.default_rng(0).permutation(len(classes))
    if large is not None:  # The first of a class trains. Holding out most of the rows would starve training.
        order = order[np.argsort(~large[order], kind="stable")]
    order = order[np.argsort(classes[order], kind="stable")]
    spare = order[1:][classes[order[1:]] == classes[order[:-1]]]  # All but the first of each class.
    count = min(max(1, round(_HELD_OUT * len(classes))) * len(held_out), len(spare))
    parts = np.zeros(len(classes), int)
    evenly = np.linspace(0, len(spare), 2 * count + 1)[1::2].astype(int)
    parts[spare[evenly]] = np.resize(held_out, count)
    return parts


def split_by(column: Column, rows: np.ndarray, classes: np.ndarray) -> tuple[Split, str]:
    """By a column of parts, where an empty cell leaves its row out; or by a column of groups."""
    texts = [spelling(fold(text)) for text in column.texts.to_pylist()]
    named = np.array([_PARTS.get(text, -2 if text else -1) for text in texts])
    if (named < 0).all():
        groups = pd.factorize(np.array(texts, object))[0][column.codes[rows]]
        if (empty := column.equals("")[rows]).any():
            raise column.error(f"must name a group in every row; row {column.rows[rows][empty][0]} is empty.")
        if (count := len(set(groups))) < 3:
            raise column.error(
                f"must say train, validation or test, or name at least 3 groups; it has {listed(texts)}."
            )
        rule = f"keeping together each of the {count:,} groups of {column.name!r}"
        return divide_groups(rows, classes, groups), rule
    if (named == -2).any():
        raise column.error(
            f"must say train, validation, test or nothing; it has {column.example(named == -2)}."
        )
    parts = named[column.codes[rows]]
    rule = f"as column {column.name!r} says"
    training = parts == 0
    if training.any() and not (parts == 1).any():
        parts[training] = _draw_parts(classes[training], (1,))
        rule += ", with validation drawn from its training rows"
    return Split(*(rows[parts == part] for part in range(3))), rule


def copy_warnings(split: Split, identities: np.ndarray, noun: str, tolerated: float = 0.0) -> Iterator[str]:
    """A warning if more than the `tolerated` share of the test examples have a copy in training."""
    copies = np.isin(identities[split.test], identities[split.train]).sum()
    if copies > tolerated * len(split.test):
        yield f"{WARNING}The test set has {counted(copies, noun)} that training has too. Remove the repeats."


def class_warnings(split: Split, values: np.ndarray, labels: Sequence[str]) -> Iterator[str]:
    """A warning if the training or the test set has one class, or lacks those of a tenth of the examples."""
    counts = np.array([np.bincount(values[rows].astype(int), minlength=len(labels)) for rows in split])
    for name, own in (("training", counts[0]), ("test", counts[2])):
        absent = own == 0
        if np.count_nonzero(own) == 1 or counts[:, absent].sum() > counts.sum() / 10:
            yield (
                f"{WARNING}The {name} set has no example of {listed(np.compress(absent, labels).tolist())}, "
                "so the score may mislead. Add examples, or give another --split."
            )


def time_trends(columns: Sequence[Parsed], rows: np.ndarray) -> pd.Series:
    """For each column of times, its rank correlation with the `rows`: 1 if it rises, and -1 if it falls."""
    times = {
        parsed.column.name: parsed.values[rows]
        for parsed in columns
        if parsed.kind == "date" or (parsed.kind == "number" and TIME_NAME.search(parsed.column.name))
    }
    return pd.DataFrame(times).rank().assign(**{"": np.arange(len(rows))}).corr()[""].drop("").dropna()


def row_identities(targets: np.ndarray, columns: Sequence[Parsed]) -> tuple[np.ndarray, bool]:
    """A hash of each row, and whether rows are too varied to share one by chance.

    Copies of a row may differ in a date or in a column of few values, such as the export that they came
    from. Those columns are ignored where the others are enough to tell the rows apart.
    """
    varied = [parsed for parsed in columns if parsed.kind != "date" and len(parsed.column.texts) > LEAST]
    sizes = [len(np.unique(targets)), *(len(parsed.column.texts) for parsed in varied)]
    telling = np.log(sizes).sum() > 2.5 * np.log(len(targets))
    return row_hashes(targets, varied if telling else columns), telling


def row_hashes(targets: np.ndarray, columns: Sequence[Parsed]) -> np.ndarray:
    hashes = pd.util.hash_array(targets + 0.0)
    for parsed in columns:
        hashes = pd.util.hash_array(hashes, categorize=False) ^ pd.util.hash_array(parsed.values + 0.0)
    return hashes
