"""The column to predict: its classes or its scale, and predictions in its own terms."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .cells import Column, counted, listed, matches
from .kinds import Parsed, as_categories, as_quantities, interpret
from .values import Reader, spelling

_FEW_CLASSES = 20
_MAX_CLASSES = 1000


@dataclass
class Target:
    """A run stores these fields, so they keep their meaning.

    Attributes:
        classes: The labels, in the order of the model's outputs; none for regression.
        mean, scale: Turn the model's output into a number of the column.
    """

    name: str
    classes: list[str] = field(default_factory=list)
    mean: float = 0.0
    scale: float = 1.0

    @property
    def width(self) -> int:
        return len(self.classes) or 1

    def tensor(self, values: np.ndarray) -> Tensor:
        """What the model should give for these class positions or numbers."""
        if self.classes:
            return torch.from_numpy(values.astype(np.int64))
        return torch.from_numpy((values - self.mean) / self.scale).float()

    def values(self, outputs: Tensor) -> np.ndarray:
        """The class positions or numbers that the model's outputs stand for."""
        if self.classes:
            return outputs.argmax(1).numpy()
        return outputs[:, 0].double().numpy() * self.scale + self.mean

    def shown(self, values: np.ndarray) -> np.ndarray:
        return np.array(self.classes, object)[values.astype(int)] if self.classes else values

    def frame(self, outputs: Tensor) -> pd.DataFrame:
        columns = {"prediction": self.shown(self.values(outputs))}
        for label, probabilities in zip(self.classes, outputs.softmax(1).T, strict=False):
            columns[f"probability_{label}"] = probabilities.numpy()
        return pd.DataFrame(columns)


def read_target(reader: Reader, column: Column, exact: bool) -> tuple[Target, np.ndarray, list[str]]:
    """The target, each row's class position or number (NaN if it has none), and notes for the user."""
    kind = reader.options.kind
    if kind == "regression":
        parsed = as_quantities(column, "number", reader.numbers(column), ", or leave out --kind regression")
    else:
        parsed = as_categories(reader, column, exact=True) if exact else interpret(reader, column)
    if parsed.kind in ("date", "mixed"):
        raise column.error(
            f"cannot be the target: {parsed.remark or 'it holds dates'}. Give a column of numbers or of "
            "classes, or name this one in --categorical too."
        )
    notes = [f"In {column.name!r}, {parsed.remark}."] if parsed.remark else []
    values = parsed.values if parsed.kind == "number" else _ranks(parsed)
    known = ~np.isnan(values)
    distinct, first, positions = np.unique(values[known], return_index=True, return_inverse=True)
    if len(distinct) < 2:
        found = f"only the value {listed(column.cells()[known][:1])}" if len(distinct) else "no value"
        raise column.error(f"has {found}, so there is nothing to learn. Give another --target.")
    if not known.all():
        marks = listed(pd.unique(column.cells()[~known]), 3)
        notes.append(f"No target in {counted((~known).sum(), 'row')} ({marks}): neither learnt nor scored.")
    whole = (distinct == distinct.round()).all() and len(distinct) <= min(_FEW_CLASSES, known.sum() / 3)
    if parsed.kind == "number" and kind != "classification" and (kind or not (whole or len(distinct) == 2)):
        hint = "" if kind else " (--kind classification overrides)"
        notes.append(f"Regression of {column.name!r}, from {distinct[0]:g} to {distinct[-1]:g}{hint}.")
        return Target(column.name), values, notes
    if len(distinct) > min(_MAX_CLASSES, known.sum() / 2):
        raise column.error(
            f"has {len(distinct):,} classes in {known.sum():,} rows: "
            f"{listed(column.cells()[known][first], 3)}. Classification takes at most {_MAX_CLASSES:,}, with "
            "two rows each on average. Give another --target."
        )
    classes = _usual_spellings(column, known, positions)
    hint = " (--kind regression overrides)" if parsed.kind == "number" and not kind else ""
    notes.append(f"Classification of {column.name!r} into {listed(classes)}{hint}.")
    if rare := [label for label, count in zip(classes, np.bincount(positions), strict=True) if count < 3]:
        notes.append(f"Too rare to learn and test, with one or two rows: {listed(rare)}.")
    values = np.full(len(known), np.nan)
    values[known] = positions
    return Target(column.name, classes), values, notes


def _ranks(parsed: Parsed) -> np.ndarray:
    """Each row's class as its place in the alphabet; NaN where the target is missing."""
    column = parsed.column
    categories = np.array(parsed.categories, object)
    gaps = categories == ""
    if not parsed.exact and "na" in parsed.categories:
        if (code := matches(column.texts, "[A-Z]{2}") & ~matches(column.texts, "NA|NO|OK")).any():
            raise column.error(
                f"has 'NA' among codes such as {column.example(code)}. Give --missing NA if it marks a "
                f"missing value, or --categorical {column.name!r} if it is a class."
            )
        gaps |= categories == "na"
    return np.where(gaps, np.nan, categories.argsort().argsort())[parsed.values]


def _usual_spellings(column: Column, known: np.ndarray, positions: np.ndarray) -> list[str]:
    counts = pd.DataFrame({"class": positions, "text": column.codes[known]}).value_counts().sort_index()
    return [spelling(column.texts[text].as_py()) for _, text in counts.groupby("class").idxmax()]
