"""A table as it was written: columns of text, found by name, whose cells know their row."""

from __future__ import annotations

import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ..catalog import TaskError

_PADDING = " \t\r\n\0\xa0\u2009\u200b\u202f\u3000\ufeff"


def fold(text: str) -> str:
    """The text in lower case and with single spaces, for comparing names."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def listed(names: Iterable[Any], limit: int = 8) -> str:
    """Names for a message, cut short if they are many or long."""
    names = list(names)
    shown = ", ".join(repr(name if len(str(name)) <= 40 else name[:39] + "…") for name in names[:limit])
    return shown + (f" and {len(names) - limit} more" if len(names) > limit else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def matches(texts: Any, pattern: str) -> np.ndarray:
    """Which of the texts the pattern matches whole."""
    if not len(texts):  # Compiling the pattern is the main cost in a wide table.
        return np.zeros(0, bool)
    return np.array(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


@dataclass(eq=False)
class Column:
    """A column of text. Each distinct text is stored, and later parsed, once.

    Attributes:
        texts: An Arrow array of the distinct cells, in order of first appearance.
        codes: For each row, its cell's position in `texts`.
        rows: For each row, its number in the file.
    """

    name: str
    texts: Any
    codes: np.ndarray
    source: str
    rows: np.ndarray

    @staticmethod
    def of(name: str, cells: Any, source: str, rows: np.ndarray) -> Column:
        encoded = pc.utf8_trim(cells.fill_null(""), _PADDING).dictionary_encode()
        return Column(" ".join(name.split()), encoded.dictionary, encoded.indices.to_numpy(), source, rows)

    def select(self, mask: np.ndarray) -> Column:
        return Column.of(self.name, self.texts.take(self.codes[mask]), self.source, self.rows[mask])

    def equals(self, text: str) -> np.ndarray:
        return self.codes == self.texts.index(text).as_py()

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.texts))

    def cells(self) -> np.ndarray:
        return np.array(self.texts)[self.codes]

    def example(self, chosen: np.ndarray) -> str:
        """The first of the `chosen` texts, and where it stands."""
        first = chosen[self.codes].argmax()
        return f"{listed([self.cells()[first]])} in row {self.rows[first]}"

    def error(self, problem: str) -> TaskError:
        return TaskError(f"Column {self.name!r} of {self.source} {problem}")


@dataclass
class Table:
    """Columns of equal length.

    Attributes:
        separator: Between the cells of a text file; empty for other sources.
        numbered: Whether it had no header, so that its columns are named 1, 2, 3.
        notes: What was done to read it, for the user.
    """

    source: str
    columns: list[Column]
    separator: str = ""
    numbered: bool = False
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._spellings = defaultdict(list)
        for column in self.columns:
            self._spellings[fold(column.name)].append(column)

    def __len__(self) -> int:
        return len(self.columns[0].codes)

    def find(self, name: str) -> Column | None:
        """The column of this name, in any letter case."""
        similar = self._spellings[fold(name)]
        found = [column for column in similar if column.name == name] or similar
        if len(found) > 1:
            raise TaskError(f"{self.source} has {len(found)} different columns named {name!r}. Rename one.")
        return found[0] if found else None

    def __getitem__(self, name: str) -> Column:
        if (column := self.find(name)) is not None:
            return column
        names = [column.name for column in self.columns]
        nearest = difflib.get_close_matches(name, names, n=1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else "."
        raise TaskError(
            f"{self.source} has no column {name!r}{hint} Its columns are {listed(names, 20)}. If that is not "
            "its header, give --header ROW, --no-header or --separator."
        )
