"""Which examples train, which choose the epoch, and which test."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..catalog import TaskError
from .cells import Column, fold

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


def divide(rows: np.ndarray, ordered: bool, classes: np.ndarray, identities: np.ndarray) -> tuple[Split, str]:
    """The split of `rows`, and its rule in words. The other arrays have one entry for each row.

    Args:
        classes: Each is shared out evenly, and has at least one row in training.
        identities: Equal for rows that are copies of each other. These stay together, or the test would
            ask for what training saw; unless copies are so common that they are the nature of the data.
    """
    if len(rows) < LEAST:
        raise TaskError(f"Training needs at least {LEAST} examples with a target; got {len(rows)}.")
    if ordered:
        held = round(_HELD_OUT * len(rows))
        return Split(*np.split(rows, [len(rows) - 2 * held, len(rows) - held])), "in the file's order"
    _, first, groups = np.unique(identities, return_index=True, return_inverse=True)
    leaders, rule = first[groups], "at random"
    if len(first) < max(2 * LEAST, len(rows) / 10):
        first = leaders = np.arange(len(rows))
    elif len(first) < len(rows):
        rule += f", keeping {len(rows) - len(first):,} repeated examples with their first copies"
    first, parts = np.sort(first), np.empty(len(rows), int)
    parts[first] = _deal(classes[first], (1, 2))
    return Split(*(rows[parts[leaders] == part] for part in range(3))), rule


def _deal(classes: np.ndarray, held_out: tuple[int, ...]) -> np.ndarray:
    """Each example's part. The seed is fixed, so that all runs on one file have the same split."""
    order = np.random.default_rng(0).permutation(len(classes))
    order = order[np.argsort(classes[order], kind="stable")]
    spare = order[1:][classes[order[1:]] == classes[order[:-1]]]  # All but the first of each class.
    count = min(max(1, round(_HELD_OUT * len(classes))) * len(held_out), len(spare))
    parts = np.zeros(len(classes), int)
    evenly = np.linspace(0, len(spare), 2 * count + 1)[1::2].astype(int)
    parts[spare[evenly]] = np.resize(held_out, count)
    return parts


def split_by(column: Column, rows: np.ndarray, classes: np.ndarray) -> tuple[Split, str]:
    """As the column says. Rows where it is empty take no part."""
    named = np.array([_PARTS.get(fold(text), -2 if text else -1) for text in column.texts.to_pylist()])
    if (named == -2).any():
        raise column.error(
            f"must say train, validation, test or nothing; it has {column.example(named == -2)}."
        )
    parts, rule = named[column.codes[rows]], f"as column {column.name!r} says"
    training = parts == 0
    if training.any() and not (parts == 1).any():
        parts[training] = _deal(classes[training], (1,))
        rule += ", with validation drawn from its training rows"
    return Split(*(rows[parts == part] for part in range(3))), rule
