"""Columns as a model's inputs. What is fitted to them is stored as plain JSON."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..catalog import TaskError
from ..reports.results import WARNING
from .cells import counted, listed
from .checks import far_values, unmatched_marks
from .kinds import Parsed, as_categories, as_quantities
from .values import GAP_WORDS, Reader

_MAX_CATEGORIES = 10_000  # In one column. The rarest beyond that count as unseen.
_CYCLES = (1.0, 7.0, 365.25)  # In days.
_EMBEDDING = 8


@dataclass
class Feature:
    """One input column. A run stores these fields, so they keep their meaning.

    Attributes:
        kind: `number`, `date` or `category`.
        fill: Stands in for a missing value.
        mean, scale: Standardise it.
        flag: Whether a further input marks missing values.
        cycles: A date's periods in days, each of which adds a sine and a cosine.
        categories: Those that training saw often enough; all others share the code 0.
        exact: Whether their letter case counts.
        bounds: The least and the greatest value in training.
    """

    name: str
    kind: str
    unit: str = ""
    fill: float = 0.0
    mean: float = 0.0
    scale: float = 1.0
    flag: bool = False
    cycles: list[float] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    exact: bool = False
    bounds: list[float] = field(default_factory=list)

    @property
    def width(self) -> int:
        """How many numbers it gives."""
        return 0 if self.kind == "category" else 1 + self.flag + 2 * len(self.cycles)

    def shown(self, value: float) -> str:
        """A value of this column, for a message."""
        if self.kind == "number":
            return f"{value:g}"
        moment = str(np.datetime64(round(value * 86400), "s")).replace("T", " ")
        return moment.removeprefix("1970-01-01 ") if max(map(abs, self.bounds)) < 1 else moment[:10]

    def parse(self, reader: Reader) -> Parsed:
        """This column of a new table, read as it was in training."""
        column = reader.table[self.name]
        if self.kind == "category":
            return as_categories(reader, column, self.exact)
        read = reader.dates if self.kind == "date" else reader.numbers
        parsed = as_quantities(column, self.kind, read(column))
        units = {parsed.unit, self.unit}
        if len(units) > 1 and ("%" in units or "" not in units) and not np.isnan(parsed.values).all():
            now, then = (f"in {unit}" if unit else "without a unit" for unit in (parsed.unit, self.unit))
            raise column.error(f"has numbers {now}, but the run was trained on numbers {then}. Convert them.")
        return parsed

    def numbers(self, values: np.ndarray) -> list[np.ndarray]:
        gaps = np.isnan(values)
        standard = (np.where(gaps, self.fill, values) - self.mean) / self.scale
        parts = [4 * np.arcsinh(standard / 4)]  # Nearly unchanged, except that an outlier cannot swamp a row.
        for period in self.cycles:
            angle = 2 * np.pi * (values % period) / period
            parts += [np.where(gaps, 0, wave(angle)) for wave in (np.sin, np.cos)]
        return [*parts, gaps] if self.flag else parts

    def codes(self, parsed: Parsed) -> np.ndarray:
        known = {category: code for code, category in enumerate(self.categories, 1)}
        gaps = () if self.exact else ("", *GAP_WORDS)
        gap = next((known[word] for word in gaps if word in known), 0)
        lookup = [known.get(category, gap if category in gaps else 0) for category in parsed.categories]
        return np.array(lookup)[parsed.values]


def fit_feature(parsed: Parsed, rows: np.ndarray) -> Feature:
    """The column's preprocessing, fitted to these `rows` alone."""
    feature = Feature(parsed.column.name, parsed.kind, parsed.unit, exact=parsed.exact)
    values = parsed.values[rows]
    if parsed.kind == "category":
        counts = pd.Series(values).value_counts()
        common = counts[counts >= (2 if len(rows) < 1000 else 5)].index[:_MAX_CATEGORIES]
        feature.categories = [parsed.categories[code] for code in sorted(common)]
        return feature
    feature.flag = bool(np.isnan(values).any())
    values = values[~np.isnan(values)]
    feature.fill = float(np.median(values))
    feature.bounds = [float(values.min()), float(values.max())]
    values = values[~far_values(values)]  # One 9999-12-31 would squeeze all other dates together.
    if not np.isin(values, (0, 1)).all():  # Scaling would make a rare 1 an outlier.
        feature.mean = float(values.mean())
        feature.scale = float(values.std()) if np.ptp(values) else 1.0
    if parsed.kind == "date":
        feature.cycles = [days for days in _CYCLES if np.ptp(values) >= days and np.std(values % days) > 1e-6]
    return feature


def encode(features: Sequence[Feature], columns: Sequence[Parsed], rows: int) -> tuple[Tensor, Tensor]:
    """The numbers and the category codes of `rows` rows. Any beyond the columns' own are all missing."""
    numbers = np.zeros((sum(feature.width for feature in features), rows), np.float32)
    codes = [np.zeros((0, rows), np.int32)]
    position = 0
    for feature, parsed in zip(features, columns, strict=True):
        beyond = (0, rows - len(parsed.values))
        if feature.kind == "category":
            codes.append(np.pad(feature.codes(parsed), beyond).astype(np.int32)[None])
        else:
            values = np.pad(parsed.values, beyond, constant_values=np.nan) if beyond[1] else parsed.values
            numbers[position : position + feature.width] = feature.numbers(values)
            position += feature.width
    return torch.from_numpy(numbers.T.copy()), torch.from_numpy(np.concatenate(codes).T.copy())


def parse_features(features: Sequence[Feature], reader: Reader, tell: Callable[[str], None]) -> list[Parsed]:
    """A trained run's columns in a new table, wherever they stand among others."""
    table = reader.table
    if absent := [feature.name for feature in features if table.find(feature.name) is None]:
        raise TaskError(
            f"{table.source} lacks {listed(absent)}, which the run was trained on; its columns are "
            f"{listed((column.name for column in table.columns), 20)}. To predict without a column, leave "
            "its cells empty."
        )
    if table.numbered and (widths := reader.earlier.get("widths")) and len(table.columns) not in widths:
        tell(
            f"{WARNING}{table.source} has {len(table.columns)} columns, and the training file had "
            f"{widths[0]}. Without a header they are found by position, so check that none has moved."
        )
    columns = [feature.parse(reader) for feature in features]
    for feature, parsed in zip(features, columns, strict=True):
        if feature.kind == "category" and (unseen := feature.codes(parsed) == 0).any():
            names = (parsed.categories[code] for code in np.unique(parsed.values[unseen]))
            count = counted(unseen.sum(), "row")
            tell(f"{feature.name!r} has, in {count}, rare or unseen categories: {listed(names, 3)}.")
        elif feature.kind != "category" and not feature.flag and (gaps := np.isnan(parsed.values).sum()):
            tell(f"{feature.name!r} is missing in {counted(gaps, 'row')}; its training median stands in.")
        if feature.bounds:
            _check_range(feature, parsed, tell)
    for warning in unmatched_marks(reader):
        tell(warning)
    return columns


def _check_range(feature: Feature, parsed: Parsed, tell: Callable[[str], None]) -> None:
    """Warns of values that lie beyond the training range by a quarter of its width."""
    low, high = feature.bounds
    outside = abs(parsed.values - (low + high) / 2) > 0.75 * (high - low)
    if outside.any():
        first = outside.argmax()
        tell(
            f"{WARNING}{feature.name!r} is far outside its training range, {feature.shown(low)} to "
            f"{feature.shown(high)}, in {counted(outside.sum(), 'row')}, such as "
            f"{parsed.column.cells()[first]!r} in row {parsed.column.rows[first]}. Check its unit, and do "
            "not trust these predictions."
        )


class Inputs(nn.Module):
    """A row's numbers beside a learnt vector for each of its categories. An unseen one's is zero."""

    def __init__(self, features: Sequence[Feature]) -> None:
        super().__init__()
        sizes = [len(feature.categories) for feature in features if feature.kind == "category"]
        self.embeddings = nn.ModuleList(nn.Embedding(size + 1, _EMBEDDING, padding_idx=0) for size in sizes)
        self.width = sum(feature.width for feature in features) + _EMBEDDING * len(sizes)
        with torch.no_grad():  # A rare category should start with little to say.
            for weight in self.parameters():
                weight.mul_(0.1)

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        vectors = [embedding(column) for embedding, column in zip(self.embeddings, codes.T, strict=True)]
        return torch.cat([numbers, *vectors], 1) if vectors else numbers
