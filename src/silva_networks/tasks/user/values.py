"""What a table's cells mean: numbers, dates or categories, however they were spelt."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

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
_EXPONENT = r"([eE][-+]?\d+)?"
_NUMBER = (
    rf"^(?P<before>[-+(]?) ?(?P<prefix>{_CURRENCY})? ?(?P<sign>[-+(]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.])?(?:[eE][-+]?\d+)?)"
    r"(?P<after>[-)]?) ?(?P<suffix>[%‰°\p{Sc}\pL][\pL°/. ]{0,15}[23]?)?(?P<end>\)?)$"
)
# For the decimal point and the decimal comma: the digits that each explains, and its separators of thousands.
_DIGITS = (
    (
        rf"(\d+\.?\d*|\.\d+){_EXPONENT}|([1-9]\d{{0,2}}([,' ]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})(\.\d*)?",
        "[,' ]",
    ),
    (rf"\d*,?\d+{_EXPONENT}|[1-9]\d{{0,2}}([.' ]\d{{3}})+(,\d+)?", "[.' ]"),
)
_FLAGS = {"decimal": "--decimal point or comma", "dates": "--dates day-first or month-first"}
_ORDERS = {
    "day-first": r"(1[3-9]|2\d|3[01])[-/]\d\d?[-/](\d{4}|\d\d)\b.*",
    "month-first": r"\d\d?[-/](1[3-9]|2\d|3[01])[-/](\d{4}|\d\d)\b.*",
}
_YEAR_LAST = r"^(\d\d?)[-/](\d\d?)[-/](\d{4}|\d\d)\b"
_DOTTED = r"^(\d\d?)\. ?(\d\d?)\. ?(\d{4})\b|^(\d\d)\.(\d\d)\.(\d\d)\b"
_MONTH = r"(?i:(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?)"
_CLOCK = r"([01]\d|2[0-3])\.([0-5]\d)\.([0-5]\d)"
_TIME = rf"(\d\d?:\d\d(:\d\d(\.\d+)?)?|{_CLOCK}) ?(?i:[ap]m)?"
DATE = (
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}-(0\d|1[0-2])|{_YEAR_LAST}|{_DOTTED}"
    rf"|(\pL+, )?(\d\d?[-. ]+{_MONTH}[-, ]+\d{{2,4}}|{_MONTH} (\d\d?,? )?\d{{4}}))"
    rf"(,?[T ]+{_TIME} ?(Z|UTC|GMT|[-+]\d\d:?\d\d)?)?|{_TIME}"
)


def spelling(text: str) -> str:
    """A name as written, except that 12.0 is 12: programs write whole numbers both ways."""
    if re.fullmatch(r"\d\.\d{3,}e\+\d\d", text) and float(text).is_integer():  # As numpy.savetxt does.
        return str(int(float(text)))
    return re.sub(r"^(-?\d+)(?:\.0+|,00?)$", r"\1", unicodedata.normalize("NFC", text))


class Numbers(NamedTuple):
    """A value for each of a column's texts, NaN at gaps and where the text is `odd`; and their unit."""

    values: np.ndarray
    odd: np.ndarray
    unit: str = ""


class Reader:
    """Reads a table's columns. What one column shows of the file's conventions settles the others.

    Args:
        habits: Another reader's `habits`, for what this table leaves open.
    """

    def __init__(self, table: Table, options: DataOptions, habits: dict[str, Any] | None = None) -> None:
        self.table = table
        self.options = options
        self.earlier = dict(habits or {})
        if self.earlier.get("separator") != table.separator:
            self.earlier.pop("decimal", None)
        marks = [*options.missing, *self.earlier.get("missing", ())]
        numbers = [*as_numbers(options.missing), *self.earlier.get("sentinels", ())]
        self.habits: dict[str, Any] = {"separator": table.separator, "missing": marks, "sentinels": numbers}
        self._marks = [fold(mark) + zeros for mark in marks for zeros in ("", ".0", ",0", ".00", ",00")]
        self.readings = cache(lambda column: parse_numbers(column.texts))
        self._all_shown = cache(lambda shown: {form for column in table.columns for form in shown(column)})

    def blanks(self, column: Column, words: bool = False) -> np.ndarray:
        """Which texts mark a missing value; with `words`, also those that might be a category."""
        marks = pa.array([*_BLANKS, *self._marks, *(GAP_WORDS if words else ())], pa.large_string())
        return np.array(pc.is_in(pc.utf8_lower(column.texts), marks))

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
        return ~self.blanks(column, words=True) & ~np.isnan(np.fmax(*self.readings(column)[:2]))

    def numbers(self, column: Column) -> Numbers:
        values, with_comma, units = self.readings(column)
        if (unclear := self.numeric(column) & (values != with_comma)).any():
            doubtful = self.table.separator == ";" or matches(column.texts.filter(unclear), ".*,.*").any()
            if self._convention("decimal", column, self._decimal_marks, unclear & doubtful) == "comma":
                values = with_comma
        gaps = self.blanks(column, words=True) | np.isin(values, self.habits["sentinels"])
        valid = ~gaps & np.isfinite(values)
        unit = ""
        if units is not None and valid.any():
            unit = pd.Series(column.counts()[valid]).groupby(units[valid]).sum().idxmax()
            money = valid & matches(pa.array(units), _CURRENCY)
            if money.any() and unit in ("", *units[money]):  # Sums of money often go without their sign.
                unit = unit or units[money][0]
                units = np.where(units == "", unit, units)
            valid &= units == unit
        return Numbers(np.where(valid, values, np.nan), ~gaps & ~valid, unit)

    def _decimal_marks(self, column: Column) -> dict[str, np.ndarray]:
        """For each mark, the texts that can only have it. A column of mostly words shows none."""
        numeric = self.numeric(column)
        with_point, with_comma, _ = self.readings(column)
        numeric &= 2 * numeric.sum() >= (~self.blanks(column, words=True)).sum()
        return _found({"point": numeric & np.isnan(with_comma), "comma": numeric & np.isnan(with_point)})

    def _convention(self, option: str, column: Column, shown: Callable[..., Any], doubts: np.ndarray) -> Any:
        """As the column shows, the option says, the other columns show, or an earlier table had it."""
        own = shown(column)
        if len(own) > 1:
            both = " and ".join(map(column.example, own.values()))
            raise column.error(f"has both {both}. Write it in one way, or give --categorical or --drop.")
        choice = next(iter(own), getattr(self.options, option))
        if not choice and len(self._all_shown(shown)) == 1:
            (choice,) = self._all_shown(shown)
        choice = choice or self.earlier.get(option)
        if not choice and doubts.any():
            raise column.error(f"has the ambiguous {column.example(doubts)}. Give {_FLAGS[option]}.")
        self.habits[option] = choice or "point"
        return choice

    def dates(self, column: Column) -> Numbers:
        """Days since 1970."""
        gaps = self.blanks(column, words=True)
        dated = matches(column.texts, DATE) & ~gaps
        texts = column.texts.filter(dated)
        unclear = matches(column.texts, _YEAR_LAST + ".*")
        day_first = unclear.any() and self._convention("dates", column, _date_orders, unclear) == "day-first"
        clock = f"clock {column.name}"  # 10.10.10 is a time among texts like 18.00.00.
        days = matches(texts, r"(0[1-9]|[12]\d)\.(0[1-9]|1[0-2])\.\d\d")
        if clock in self.earlier or (matches(texts, _CLOCK).all() and 2 * days.sum() < len(days)):
            self.habits[clock] = True
            texts = pc.replace_substring_regex(texts, "^" + _CLOCK, r"\1:\2:\3")
        for pattern, standard in (
            (_YEAR_LAST, r"\3-\2-\1" if day_first else r"\3-\1-\2"),
            (_DOTTED, r"\3\6-\2\5-\1\4"),
            (rf"([T ]){_CLOCK}", r"\1\2:\3:\4"),
            (r"^([0-6]\d-\d\d?-)", r"20\1"),
            (r"^([7-9]\d-\d\d?-)", r"19\1"),
            (r"^(\d\d?:)", r"1970-01-01 \1"),
        ):
            texts = pc.replace_substring_regex(texts, pattern, standard)
        stamps = pd.to_datetime(texts.to_pandas(), format="mixed", utc=True, errors="coerce")
        values = np.full(len(dated), np.nan)
        values[dated] = (stamps.to_numpy("datetime64[us]") - np.datetime64("1970")) / np.timedelta64(1, "D")
        return Numbers(values, np.isnan(values) & ~gaps)


def _found(masks: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: mask for name, mask in masks.items() if mask.any()}


def _date_orders(column: Column) -> dict[str, np.ndarray]:
    """For each order of day and month, the texts that can only be in it."""
    return _found({order: matches(column.texts, pattern) for order, pattern in _ORDERS.items()})


def as_numbers(marks: Sequence[str]) -> list[float]:
    numbers = pd.to_numeric([mark.replace(",", ".") for mark in marks], errors="coerce")
    return numbers[np.isfinite(numbers)].tolist()


def parse_numbers(texts: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The values with a decimal point and with a decimal comma, NaN for no number; and any units."""
    signs = np.ones(len(texts))
    units = None  # Plain numbers, the usual case, skip the slow search for signs and units.
    if matches(texts.filter(~matches(texts, rf"[-+]?[\d.,]+{_EXPONENT}")), r"(?s).*\pN.*").any():
        texts = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFKC"), "[−–]", "-")
        found = pc.extract_regex(pc.replace_substring(texts, "’", "'"), _NUMBER)
        marks = _joined(found, "before", "sign", "after", "end")
        signs = np.select([matches(marks, r"\+?"), matches(marks, r"-|\(\)")], [1, -1], np.nan)
        units = np.array(_joined(found, "prefix", "suffix"))
        texts = _joined(found, "digits")
    values = np.full((2, len(texts)), np.nan)
    for reading, (digits, thousands) in zip(values, _DIGITS, strict=True):
        fits = matches(texts, f"[-+]?({digits})")
        plain = pc.replace_substring(pc.replace_substring_regex(texts.filter(fits), thousands, ""), ",", ".")
        reading[fits] = signs[fits] * np.array(plain.cast("float64"))
    return values[0], values[1], units


def _joined(found: Any, *groups: str) -> Any:
    parts = [pc.struct_field(found, group).fill_null("") for group in groups]
    return pc.binary_join_element_wise(*parts, pa.scalar("", parts[0].type))
