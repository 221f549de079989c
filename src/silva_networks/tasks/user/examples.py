"""From a table to examples: the target, the split, and the columns that are worth learning from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..catalog import TaskError
from .cells import Column, Table, fold, listed
from .features import Feature, fit_feature
from .kinds import Parsed, as_categories, interpret, why_unfit
from .options import DataOptions
from .splits import RULES, Split, divide, split_by
from .target import Target, read_target
from .values import Reader


@dataclass
class Examples:
    """A table, ready to learn from.

    Attributes:
        values: Each row's class position or number; NaN if it has none.
        columns: What `features` were fitted to, one for each.
        left_out: For each reason, the columns' names.
    """

    reader: Reader
    target: Target
    values: np.ndarray
    split: Split
    rule: str
    features: list[Feature]
    columns: list[Parsed]
    left_out: dict[str, list[str]]
    notes: list[str]

    def description(self) -> dict[str, Any]:
        """For the run's record."""
        return {
            "source": self.reader.table.source,
            "target": asdict(self.target),
            "split": {**self.split.sizes(), "rule": self.rule},
            "preprocessing": {"columns": _by_kind(self.features), "left_out": self.left_out},
        }

    def stored(self) -> dict[str, Any]:
        """What a prediction needs."""
        features = [asdict(feature) for feature in self.features]
        return {"target": asdict(self.target), "features": features, "habits": self.reader.habits}


def wanted_names(options: DataOptions) -> list[str]:
    if options.target is None:
        raise TaskError("Give --target: the name of the column to predict.")
    return [options.target]


def make_examples(table: Table, options: DataOptions, ids: Column | None, linked: bool = False) -> Examples:
    """If the rows are `linked` as a graph's nodes, none is a copy of another, and training sees the
    features of those that have no target too."""
    reader, answers = Reader(table, options), table[wanted_names(options)[0]]
    exact, kept, dropped = (
        {id(table[name]) for name in names} for names in (options.categorical, options.keep, options.drop)
    )
    rule = fold(options.split or "random")
    parts = None if rule in RULES else table[options.split or ""]
    if id(answers) in dropped or answers is ids or answers is parts:
        raise answers.error("is the target, so it cannot also be given to --drop, --id or --split.")
    target, values, target_notes = read_target(reader, answers, id(answers) in exact)

    left_out, candidates = defaultdict[str, list[str]](list), []
    for column in sorted(table.columns, key=lambda column: fold(column.name)):
        if column is answers or column is parts:
            continue
        reason = "as --drop asks" if id(column) in dropped else "it names the rows" if column is ids else ""
        if not reason:
            chosen = id(column) in exact
            parsed = as_categories(reader, column, exact=True) if chosen else interpret(reader, column)
            reason = (
                parsed.remark
                if parsed.kind == "mixed"
                else ""
                if chosen or id(column) in kept
                else why_unfit(parsed)
            )
        if reason:
            left_out[reason].append(column.name)
        else:
            table[column.name]  # A prediction must find it again, by a name that no other has.
            candidates.append(parsed)

    rows = np.flatnonzero(~np.isnan(values))
    classes = values[rows] if target.classes else np.zeros(len(rows))
    if parts is not None:
        split, rule = split_by(parts, rows, classes)
    else:
        identities = (
            rows if linked else _identities([values, *(parsed.values for parsed in candidates)])[rows]
        )
        split, rule = divide(rows, rule == "ordered", classes, identities)
    if empty := [name for name, size in split.sizes().items() if not size]:
        raise answers.error(f"has too few values to split {rule}: none is left for the {empty[0]} set.")
    known = values[split.train]
    if known.min() == known.max():
        raise answers.error("has the same value in all training rows. Give another --split.")
    if not target.classes:
        target.mean, target.scale = float(known.mean()), float(known.std())

    seen = np.setdiff1d(np.arange(len(table)), np.r_[split.validation, split.test]) if linked else split.train
    features, columns = [], []
    for parsed in candidates:
        if _is_constant(parsed.values[seen]):
            blank = reader.blanks(parsed.column, words=True).all()
            left_out["empty" if blank else "the same in all training rows"].append(parsed.column.name)
        elif id(parsed.column) not in kept and _is_copy(parsed, split.train, known, target):
            left_out["a copy of the target (--keep overrides)"].append(parsed.column.name)
        elif (feature := fit_feature(parsed, seen)).kind == "category" and not feature.categories:
            left_out["too few of its values repeat"].append(parsed.column.name)
        else:
            features.append(feature)
            columns.append(parsed)

    notes = [*table.notes, *target_notes]
    notes += [f"Inputs, as {kind}: {listed(names, 20)}." for kind, names in _by_kind(features).items()]
    notes += [f"In {parsed.column.name!r}, {parsed.remark}." for parsed in columns if parsed.remark]
    notes += [f"Left out {listed(names)}: {reason}." for reason, names in left_out.items()]
    notes.append(split.note(rule))
    return Examples(reader, target, values, split, rule, features, columns, dict(left_out), notes)


def _by_kind(features: Sequence[Feature]) -> dict[str, list[str]]:
    plurals = {"number": "numbers", "date": "dates", "category": "categories"}
    groups = {plural: [f.name for f in features if f.kind == kind] for kind, plural in plurals.items()}
    return {plural: names for plural, names in groups.items() if names}


def _identities(columns: Sequence[np.ndarray]) -> np.ndarray:
    """A hash of each row."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for values in columns:
        hashes = pd.util.hash_array(hashes, categorize=False) ^ pd.util.hash_array(values + 0.0)
    return hashes


def _is_constant(values: np.ndarray) -> bool:
    return bool(np.isnan(values).all() or (values == values[0]).all())


def _is_copy(parsed: Parsed, rows: np.ndarray, known: np.ndarray, target: Target) -> bool:
    """Whether it is the target under other labels, or in other units."""
    values = parsed.values[rows]
    present = ~np.isnan(values)
    if parsed.kind == "category" and "" in parsed.categories:
        present = values != parsed.categories.index("")
    values, known = values[present], known[present]
    if present.mean() < 0.5 or _is_constant(values) or _is_constant(known):
        return False
    if not target.classes:
        return parsed.kind == "number" and abs(np.corrcoef(values, known)[0, 1]) > 1 - 1e-6
    labels, first, positions = np.unique(known, return_index=True, return_inverse=True)
    return bool((values == values[first][positions]).all()) and len(set(values[first])) == len(labels)
