"""Whether a column holds numbers, dates or categories, or nothing that a model can learn from."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from .cells import Column, listed, matches
from .values import DATE, Numbers, Reader

_FEW = 10  # Numbers and words with no more values than this, as 2, 3 and "4+", are categories.
_NUMBERLIKE = r"(\PL{1,3}|\D{1,8} )?\d[\d\PL]*(\pL\D{0,3})?|\D{1,3}\d+[.,]\d+"
ID_NAME = re.compile(r"(?i:(.*[\W_])?u{0,2}id|id[\W_].*|index|idx|unnamed: \d+)|.*[a-z](Id|ID)")
_TIMES = "t|(date)?time(stamp)?|date|step|period|second|minute|hour|day|week|month|year"
TIME_NAME = re.compile(rf"(?i)(^|[\W_])({_TIMES})s?$")


@dataclass
class Parsed:
    """A column's meaning.

    Attributes:
        kind: `number`, `date`, `category`, or `mixed` for many numbers among many words.
        values: For each row its number, its date in days, or its position in `categories`.
        remark: What the user should know about this reading.
    """

    column: Column
    kind: str
    values: np.ndarray
    unit: str = ""
    categories: list[str] = field(default_factory=list)
    exact: bool = False
    remark: str = ""


def as_categories(reader: Reader, column: Column, exact: bool) -> Parsed:
    codes, categories = pd.factorize(np.array(reader.categories(column, exact), object))
    parsed = Parsed(column, "category", codes[column.codes], categories=list(categories), exact=exact)
    merged = pd.Series(codes).duplicated().to_numpy() & (categories[codes] != "")
    if merged.any() and not exact:
        same = column.texts.filter(codes == codes[merged.argmax()]).to_pylist()
        parsed.remark = f"spellings such as {listed(same)} are one category; --categorical keeps them apart"
    return parsed


def as_quantities(column: Column, kind: str, numbers: Numbers, remedies: str = "") -> Parsed:
    if numbers.odd.any():
        beside = f" in {numbers.unit}" if numbers.unit else ""
        raise column.error(
            f"should hold {kind}s{beside} but has {column.example(numbers.odd)}. Correct it, or give "
            f"--missing TEXT if it marks a missing value{remedies}."
        )
    return Parsed(column, kind, numbers.values[column.codes], numbers.unit)


def interpret(reader: Reader, column: Column) -> Parsed:
    """A column of mostly numbers or dates is read as such, or refused at its first odd cell."""
    counts = column.counts()
    present = ~reader.blanks(column, words=True)
    remedies = ", --categorical COLUMN if these are categories, or --drop COLUMN"

    def is_majority(chosen: np.ndarray) -> bool:
        shares = (weights[chosen].sum() / max(weights[present].sum(), 1) for weights in (counts, present))
        return max(shares) >= 0.5

    if not is_majority(reader.numeric(column)):
        if is_majority(matches(column.texts, DATE) & present):
            return as_quantities(column, "date", reader.dates(column), remedies)
        parsed = as_categories(reader, column, exact=False)
        if is_majority(numberlike := matches(column.texts, _NUMBERLIKE)):
            parsed.remark = f"texts such as {column.example(numberlike)} are read as categories, not numbers"
        return parsed
    numbers = reader.numbers(column)
    odd = numbers.odd
    if odd.any() and present.sum() <= _FEW and counts[odd].min() > 1:
        parsed = as_categories(reader, column, exact=False)
        parsed.remark = f"read as categories, because of {column.example(odd)}"
        return parsed
    if odd.sum() > max(_FEW, present.sum() / 5):
        remark = f"numbers are mixed with text or other units, such as {column.example(odd)}"
        return Parsed(column, "mixed", column.codes, remark=remark)
    return as_quantities(column, "number", numbers, remedies)


def why_unfit(parsed: Parsed) -> str:
    """Why the column names its rows rather than describes them; empty if it does not."""
    column = parsed.column
    values = parsed.values
    if not column.name:
        return "it has no name, like a row index"
    distinct = len(parsed.categories)
    if distinct > max(_FEW, len(values) / 2):
        wordy = sum(text.count(" ") for text in parsed.categories) >= 3 * distinct
        return "free text" if wordy else "names or ids: few of its values repeat"
    if parsed.kind == "number" and len(column.texts) > len(values) / 2 and (values == values.round()).all():
        if ID_NAME.fullmatch(column.name):
            return "an id, by its name and values"
        consecutive = len(values) >= _FEW and (np.diff(np.sort(values)) == 1).all()
        if consecutive and not TIME_NAME.search(column.name):
            parsed.remark = (
                "each whole number of a range occurs once; if they only name the rows, give --drop"
            )
            return "it counts the rows (--keep overrides)" if values.min() in (0, 1) else ""
    return ""
