"""From a table to examples: the target, the split, and the columns that are worth learning from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..catalog import TaskError
from ..reports.results import WARNING
from .cells import Column, Table, fold, listed, matches
from .checks import far_value_warnings, gaps_give_away, gives_away, is_copy, paired, unmatched_marks
from .features import Feature, fit_feature
from .kinds import ID_NAME, Parsed, as_categories, interpret, why_unfit
from .options import DataOptions
from .splits import (
    LEAST,
    RULES,
    Split,
    class_warnings,
    copy_warnings,
    divide,
    row_identities,
    split_by,
    time_trends,
)
from .target import Target, read_target
from .values import DATE, Reader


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
        table = self.reader.table
        habits = self.reader.habits | {"numbered": table.numbered}
        if table.numbered:  # Leaving out the target moves no other column only if it is the last.
            width = len(table.columns)
            habits["widths"] = [width, width - (table.columns[-1].name == self.target.name)]
        return {"target": asdict(self.target), "features": features, "habits": habits}


def wanted_names(options: DataOptions) -> list[str]:
    if options.target is None:
        raise TaskError("Give --target: the name of the column to predict.")
    return [options.target]


def make_examples(table: Table, options: DataOptions, ids: Column | None, linked: bool = False) -> Examples:
    """The examples of a table whose rows the column `ids` names.

    If the rows are `linked` as a graph's nodes, none is a copy of another, and training sees the features
    of those that have no target too.
    """
    reader = Reader(table, options)
    answers = table[wanted_names(options)[0]]
    parts = None if fold(options.split or "random") in RULES else table[options.split or ""]
    if answers in (*_named(table, options.drop), ids, parts):
        raise answers.error("is the target, so it cannot also be given to --drop, --id or --split.")
    exact = answers in _named(table, options.categorical)
    target, values, target_notes = read_target(reader, answers, exact)

    candidates, left_out = read_inputs(reader, {ids: "it names the rows"}, (answers, parts))

    split, rule, warnings = _split(reader, parts, values, bool(target.classes), candidates, ids, linked)
    if empty := [name for name, size in split.sizes().items() if not size]:
        raise answers.error(f"has too few values to split {rule}: none is left for the {empty[0]} set.")
    known = values[split.train]
    if known.min() == known.max():
        raise answers.error("has the same value in all training rows. Give another --split.")
    if target.classes:
        warnings += class_warnings(split, values, target.classes)
    else:
        target.mean = float(known.mean())
        target.scale = float(known.std())

    seen = np.setdiff1d(np.arange(len(table)), np.r_[split.validation, split.test]) if linked else split.train
    features, columns, input_notes = fit_inputs(
        reader, candidates, left_out, target, values, split.train, seen
    )
    notes = [*table.notes, *target_notes, *input_notes]
    notes += [split.note(rule), *warnings, *unmatched_marks(reader)]
    numbers = values
    if target.classes:  # Labels that are numbers may have a -999 among them too.
        numbers = np.where(np.isnan(values) | exact, np.nan, reader.readings(answers)[0][answers.codes])
    notes += far_value_warnings(columns, Parsed(answers, "number", numbers))
    return Examples(reader, target, values, split, rule, features, columns, dict(left_out), notes)


def _named(table: Table, names: Sequence[str]) -> set[Column]:
    return {table[name] for name in names}


def read_inputs(
    reader: Reader, reasons: dict[Column | None, str], skipped: Sequence[Column | None] = ()
) -> tuple[list[Parsed], defaultdict[str, list[str]]]:
    """The columns that may be inputs, and the others' names under the reason why they are not.

    Args:
        reasons: Columns to leave out, and why.
        skipped: Columns to leave out without a word.
    """
    table = reader.table
    exact = _named(table, reader.options.categorical)
    kept = _named(table, reader.options.keep)
    reasons = reasons | dict.fromkeys(_named(table, reader.options.drop), "as --drop asks")
    left_out = defaultdict[str, list[str]](list)
    candidates = []
    for column in sorted(table.columns, key=lambda column: fold(column.name)):
        if column in skipped:
            continue
        if not (reason := reasons.get(column, "")):
            parsed = (
                as_categories(reader, column, exact=True) if column in exact else interpret(reader, column)
            )
            if parsed.kind == "mixed":
                reason = parsed.remark
            elif column not in exact and column not in kept:
                reason = why_unfit(parsed)
        if reason:
            left_out[reason].append(column.name)
        else:
            table[column.name]  # A prediction must find it again, by a name that no other has.
            candidates.append(parsed)
    return candidates, left_out


def fit_inputs(
    reader: Reader,
    candidates: Sequence[Parsed],
    left_out: defaultdict[str, list[str]],
    target: Target,
    values: np.ndarray,
    train: np.ndarray,
    seen: np.ndarray,
) -> tuple[list[Feature], list[Parsed], list[str]]:
    """Features fitted on the rows `seen`, their columns, and notes for the user.

    Candidates that are constant, or copy the targets `values` in the rows `train`, are added to `left_out`.
    """
    kept = _named(reader.table, reader.options.keep)
    classifies = bool(target.classes)
    features = []
    columns = []
    leaks = []
    for parsed in candidates:
        pair = None if parsed.column in kept else paired(parsed, train, values)
        if _is_constant(parsed.values[seen]):
            blank = reader.blanks(parsed.column, words=True).all()
            left_out["empty" if blank else "the same in all training rows"].append(parsed.column.name)
        elif pair and is_copy(parsed.kind, *pair, classifies):
            left_out["a copy of the target (--keep overrides)"].append(parsed.column.name)
        elif (feature := fit_feature(parsed, seen)).kind == "category" and not feature.categories:
            left_out["too few of its values repeat"].append(parsed.column.name)
        else:
            features.append(feature)
            columns.append(parsed)
            by_gaps = parsed.column not in kept and gaps_give_away(parsed, train, values, classifies)
            if by_gaps or (pair and gives_away(parsed.kind, *pair, classifies)):
                leaks.append(parsed.column.name)

    notes = [f"Inputs, as {kind}: {listed(names, 20)}." for kind, names in _by_kind(features).items()]
    notes += [f"In {parsed.column.name!r}, {parsed.remark}." for parsed in columns if parsed.remark]
    notes += [f"Left out {listed(names)}: {reason}." for reason, names in left_out.items()]
    if leaks:
        notes.append(
            f"{WARNING}{listed(leaks)} alone all but fixes the target. Give --drop if it is derived from the "
            "target or not known in time, and --keep if it is a fair input."
        )
    return features, columns, notes


def _split(
    reader: Reader,
    parts: Column | None,
    values: np.ndarray,
    classifies: bool,
    inputs: Sequence[Parsed],
    ids: Column | None,
    linked: bool,
) -> tuple[Split, str, list[str]]:
    """The split, its rule in words, and warnings where it flatters the model."""
    rows = np.flatnonzero(~np.isnan(values))
    classes = values[rows] if classifies else np.zeros(len(rows))
    identities, telling = (np.arange(len(values)), False) if linked else row_identities(values, inputs)
    warnings = []
    if parts is not None:
        split, rule = split_by(parts, rows, classes)
        if matches(parts.texts, DATE).all():
            warnings.append(
                f"The dates of {parts.name!r} are drawn at random. To test on the future, sort the rows by "
                "them and give --split ordered."
            )
    elif fold(reader.options.split or "") == "ordered":
        columns = _readable_columns(reader)
        trends = time_trends(columns, rows)
        newest_first = trends.min() < -0.9 and trends.max() < 0.9
        split, rule = divide(rows[::-1] if newest_first else rows, True, classes, rows)
        if newest_first:
            rule = f"from the last row to the first, as {trends.idxmin()!r} runs backwards"
        elif (dates := [p.column.name for p in columns if p.kind == "date"]) and not trends.max() > 0.9:
            warnings.append(
                f"The rows are not in the order of {listed(dates)}. Sort them to test on the future."
            )
    else:
        split, rule = divide(rows, False, classes, identities[rows], telling)
        for column in reader.table.columns:
            if (column is ids or ID_NAME.fullmatch(column.name)) and LEAST <= len(column.texts) < 0.9 * len(
                values
            ):
                warnings.append(
                    f"Rows that share a {column.name!r} are in both training and test. To test on new ones, "
                    f"give --split {column.name!r}."
                )
    copies = copy_warnings(split, identities, "row") if telling else ()
    return split, rule, [*(WARNING + warning for warning in warnings), *copies]


def _readable_columns(reader: Reader) -> list[Parsed]:
    """Even a column that is no input shows which way time runs."""
    columns = []
    for column in reader.table.columns:
        with suppress(TaskError):
            columns.append(interpret(reader, column))
    return columns


def _by_kind(features: Sequence[Feature]) -> dict[str, list[str]]:
    plurals = {"number": "numbers", "date": "dates", "category": "categories"}
    groups = {plural: [f.name for f in features if f.kind == kind] for kind, plural in plurals.items()}
    return {plural: names for plural, names in groups.items() if names}


def _is_constant(values: np.ndarray) -> bool:
    return bool(np.isnan(values).all() or (values == values[0]).all())
