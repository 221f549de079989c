"""What a table's cells mean: numbers, dates or categories, however they were spelt."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .cells import Column, Table, fold, matches
from .options import DataOptions

_BLANKS = ["", "?", "n/a", "n.a.", "nan", "nat", "<na>", "null", "\\n"]
_BLANKS += ["#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"]
# These mark a gap among numbers or dates, but may be categories: North America, or no garage.
GAP_WORDS = ("na", "none", "nil", "missing", "unknown", "-", "--", "–", "—", ".")

_CURRENCY = r"[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL|zł|Rp|(?:kr|Rs|Fr)\.?"
_NUMBER = (
    rf"^(?P<before>[-+(]?) ?(?P<prefix>{_CURRENCY})? ?(?P<sign>[-+(]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.])?)(?P<exponent>[eE][-+]?\d+)?"
    r"(?P<after>[-)]?) ?(?P<suffix>[%‰°\p{Sc}\pL][\pL°/. ]{0,15}[23]?)?(?P<end>\)?)$"
)
# For each decimal mark: the digits that it explains, and the separators of thousands that go with it.
_DIGITS = {
    "point": (r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?", "[,' ]"),
    "comma": (r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d*)?", "[.' ]"),
}

_YEAR_LAST = r"^(\d\d?)[-/](\d\d?)[-/](\d{4}|\d\d)\b"
_DOTTED = r"^(\d\d?)\. ?(\d\d?)\. ?(\d{4})\b|^(\d\d)\.(\d\d)\.(\d\d)\b"
_MONTH = r"(?i:(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?)"
_TIME = r"\d\d?:\d\d(:\d\d(\.\d+)?)? ?(?i:[ap]m)?"
_DATE = (
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}-(0\d|1[0-2])|{_YEAR_LAST}|{_DOTTED}"
    rf"|(\pL+, )?(\d\d?[-. ]+{_MONTH}[-, ]+\d{{2,4}}|{_MONTH} (\d\d?,? )?\d{{4}}))"
    rf"(,?[T ]+{_TIME} ?(Z|UTC|GMT|[-+]\d\d:?\d\d)?)?|{_TIME}"
)


def spelling(text: str) -> str:
    """A name as written, except that 12.0 is 12: programs write whole numbers both ways."""
    if re.fullmatch(r"\d\.\d{3,}e\+\d\d", text) and float(text).is_integer():  # As numpy.savetxt does.
        return str(int(float(text)))
    return re.sub(r"^(-?\d+)(?:\.0+|,00?)$", r"\1", unicodedata.normalize("NFC", text))


@dataclass
class Numbers:
    """One value for each of a column's texts. It is NaN at gaps, and where the text is `odd`.

    Attributes:
        unit: The sign or word that stands beside the numbers.
    """

    values: np.ndarray
    odd: np.ndarray
    unit: str = ""


class Reader:
    """Reads a table's columns. What one column shows of the file's conventions settles the others.

    Args:
        habits: Another reader's `habits`, for what this table leaves open.
    """

    def __init__(self, table: Table, options: DataOptions, habits: dict[str, Any] | None = None) -> None:
        self.table, self.options = table, options
        self.habits: dict[str, Any] = {"separator": table.separator, "missing": list(options.missing)}
        self._earlier = dict(habits or {})
        if self._earlier.get("separator") != table.separator:
            self._earlier.pop("decimal", None)
        marks = [*options.missing, *self._earlier.get("missing", ())]
        self._marks = [fold(mark) + zeros for mark in marks for zeros in ("", ".0", ",0", ".00", ",00")]

    def blanks(self, column: Column, words: bool = False) -> np.ndarray:
        """Which texts mark a missing value; with `words`, also those that might be a category."""
        marks = pa.array([*_BLANKS, *self._marks, *(GAP_WORDS if words else ())], pa.large_string())
        return pc.is_in(pc.utf8_lower(column.texts), marks).to_numpy(zero_copy_only=False)

    def categories(self, column: Column, exact: bool) -> list[str]:
        """Each text's category, or "" if it is missing. Unless `exact`, case and a full stop do not count."""
        texts = column.texts.to_pylist()
        if exact:
            return ["" if fold(text) in self._marks else spelling(text) for text in texts]
        blanks = self.blanks(column)
        folded = (spelling(fold(text).removesuffix(".") or text) for text in texts)
        return ["" if blank else category for category, blank in zip(folded, blanks, strict=True)]

    def numeric(self, column: Column) -> np.ndarray:
        """Which texts have the form of a number, under either decimal mark."""
        return ~self.blanks(column, words=True) & _NumberParts(column.texts).valid

    def numbers(self, column: Column) -> Numbers:
        gaps, parts = self.blanks(column, words=True), _NumberParts(column.texts)
        valid = parts.valid & ~gaps
        values = parts.values(valid, self._decimal(column, parts, valid))
        odd, unit = ~gaps & ~np.isfinite(values), ""
        if parts.units is not None and valid.any():
            unit = pd.Series(column.counts()[valid]).groupby(parts.units[valid]).sum().idxmax()
            currencies = sorted({u for u in set(parts.units[valid]) if matches(pa.array([u]), _CURRENCY)[0]})
            if currencies and unit in ("", *currencies):  # Sums of money often go without their sign.
                unit = unit or currencies[0]
                valid = valid & (parts.units != "")
            odd |= valid & (parts.units != unit)
        return Numbers(np.where(odd, np.nan, values), odd, unit)

    def _decimal(self, column: Column, parts: _NumberParts, valid: np.ndarray) -> str:
        point, comma = parts.only("point") & valid, parts.only("comma") & valid
        if point.any() and comma.any():
            raise column.error(
                f"has both {column.example(point)} and {column.example(comma)}. Write its numbers with one "
                "decimal mark, or give --categorical or --drop."
            )
        if point.any() or comma.any():
            mark = "point" if point.any() else "comma"
        elif not (open_ := parts.two_ways() & valid).any():
            return "point"
        elif given := self.options.decimal or self._shown_decimal or self._earlier.get("decimal"):
            mark = given
        elif self.table.separator == ";" or matches(column.texts.filter(open_), ".*,.*").any():
            raise column.error(
                f"has {column.example(open_)}, whose mark may set off decimals or thousands. "
                "Give the decimal mark: --decimal point or --decimal comma."
            )
        else:
            mark = "point"
        self.habits["decimal"] = mark
        return mark

    @cached_property
    def _shown_decimal(self) -> str | None:
        """The decimal mark, if the table's number columns show one and only one."""
        shown = set()
        for column in self.table.columns:
            gaps, parts = self.blanks(column, words=True), _NumberParts(column.texts)
            if (parts.valid | gaps).all():
                shown |= {mark for mark in _DIGITS if (parts.only(mark) & ~gaps).any()}
        return shown.pop() if len(shown) == 1 else None

    def dated(self, column: Column) -> np.ndarray:
        """Which texts have the form of a date or a time of day."""
        return matches(column.texts, _DATE)

    def dates(self, column: Column) -> Numbers:
        """Days since 1970."""
        dated = self.dated(column)
        texts = column.texts.filter(dated)
        day_first = self._order(column) == "day-first"
        for pattern, year_first in (
            (_YEAR_LAST, r"\3-\2-\1" if day_first else r"\3-\1-\2"),
            (_DOTTED, r"\3\6-\2\5-\1\4"),
            (r"^([0-6]\d-\d\d?-)", r"20\1"),
            (r"^([7-9]\d-\d\d?-)", r"19\1"),
            (r"^(\d\d?:)", r"1970-01-01 \1"),
        ):
            texts = pc.replace_substring_regex(texts, pattern, year_first)
        stamps = pd.to_datetime(texts.to_pandas(), format="mixed", utc=True, errors="coerce")
        values = np.full(len(dated), np.nan)
        values[dated] = (stamps - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
        return Numbers(values, np.isnan(values) & ~self.blanks(column, words=True))

    def _order(self, column: Column) -> str | None:
        if not (open_ := matches(column.texts, _YEAR_LAST + ".*")).any():
            return None
        shown = _date_orders(column)
        if len(shown) > 1:
            first, second = (column.example(chosen) for chosen in shown.values())
            raise column.error(f"has both {first} and {second}. Write its dates in one order.")
        others = {order for other in self.table.columns for order in _date_orders(other)}
        order = next(iter(shown), None) or self.options.dates or (others.pop() if len(others) == 1 else None)
        if not (order := order or self._earlier.get("dates")):
            raise column.error(
                f"has {column.example(open_)}, and no date that tells days from months. "
                "Give --dates day-first or --dates month-first."
            )
        self.habits["dates"] = order
        return order


def _date_orders(column: Column) -> dict[str, np.ndarray]:
    """For each order that some of the column's texts can only be in, those texts."""
    late, any_, year = r"(1[3-9]|2\d|3[01])[-/]", r"\d\d?[-/]", r"(\d{4}|\d\d)\b.*"
    patterns = {"day-first": late + any_ + year, "month-first": any_ + late + year}
    return {order: hits for order, p in patterns.items() if (hits := matches(column.texts, p)).any()}


class _NumberParts:
    """Texts taken apart into sign, digits and unit. Plain numbers, the usual case, skip most of this."""

    def __init__(self, texts: Any) -> None:
        self.units: np.ndarray | None = None
        self.digits, self.exponents, self.negative = texts, None, np.zeros(len(texts), bool)
        plain = matches(texts, r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
        if not matches(texts.filter(~plain), r"(?s).*\pN.*").any():
            self.valid = plain
            comma = np.zeros_like(plain)
            comma[plain] = matches(texts.filter(plain), r"[-+]?(\d+|[1-9]\d{0,2}\.\d{3})")
            self.fits = {"point": plain, "comma": comma}
            return
        texts = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKC"), "[−–]", "-")
        found = pc.extract_regex(pc.replace_substring(texts, "’", "'"), _NUMBER)
        part = {field.name: pc.struct_field(found, field.name).fill_null("") for field in found.type}
        signs = _joined(part["before"], part["sign"], part["after"], part["end"])
        self.digits, self.exponents = part["digits"], part["exponent"]
        self.negative = matches(signs, r"-|\(\)")
        self.units = _joined(part["prefix"], part["suffix"]).to_numpy(zero_copy_only=False)
        formed = matches(self.digits, ".+") & matches(signs, r"[-+]?|\(\)")
        self.fits = {mark: formed & matches(self.digits, pattern) for mark, (pattern, _) in _DIGITS.items()}
        self.valid = self.fits["point"] | self.fits["comma"]

    def only(self, mark: str) -> np.ndarray:
        """Which texts are numbers under this decimal mark alone."""
        return self.fits[mark] & ~self.fits["comma" if mark == "point" else "point"]

    def two_ways(self) -> np.ndarray:
        """Which are another number under each mark."""
        return self.fits["point"] & self.fits["comma"] & matches(self.digits, ".*[.,].*")

    def values(self, valid: np.ndarray, mark: str) -> np.ndarray:
        digits = self.digits
        if self.exponents is not None or mark == "comma":
            digits = pc.replace_substring(pc.replace_substring_regex(digits, _DIGITS[mark][1], ""), ",", ".")
        if self.exponents is not None:
            digits = _joined(digits, self.exponents)
        values = np.full(len(valid), np.nan)
        values[valid] = pc.cast(digits.filter(valid), pa.float64()).to_numpy()
        return np.where(self.negative, -values, values)


def _joined(*parts: Any) -> Any:
    return pc.binary_join_element_wise(*parts, pa.scalar("", parts[0].type))
