"""A table as it was written: columns of text, found by name, whose cells know their row."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..catalog import TaskError


def fold(text: str) -> str:
    """What is the same in all spellings of a name: no letter case, and single spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def listed(names: Iterable[str], limit: int = 8) -> str:
    """Names for a message, cut short if they are many or long."""
    names = list(names)
    shown = ", ".join(repr(name if len(name) <= 40 else name[:39] + "…") for name in names[:limit])
    return shown + (f" and {len(names) - limit} more" if len(names) > limit else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def matches(texts: Any, pattern: str) -> np.ndarray:
    """Which of the texts the pattern matches whole."""
    if not len(texts):  # Compiling the pattern is the main cost in a wide table.
        return np.zeros(0, bool)
    return pc.match_substring_regex(texts, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


@dataclass
class Column:
    """Each distinct text is held, and later parsed, once.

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
        encoded = cells.dictionary_encode()
        return Column(name, encoded.dictionary, encoded.indices.to_numpy(), source, rows)

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.texts))

    def cells(self) -> np.ndarray:
        return self.texts.to_numpy(zero_copy_only=False)[self.codes]

    def example(self, chosen: np.ndarray) -> str:
        """The first of the `chosen` texts, and where it stands."""
        index = int(chosen.argmax())
        return f"{listed([self.texts[index].as_py()])} in row {self.rows[(self.codes == index).argmax()]}"

    def error(self, problem: str) -> TaskError:
        return TaskError(f"Column {self.name!r} of {self.source} {problem}")


@dataclass
class Table:
    """Columns of equal length.

    Attributes:
        separator: Between the cells of a text file; empty for other sources.
        notes: What was done to read it, for the user.
    """

    source: str
    columns: list[Column]
    separator: str = ""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._spellings: dict[str, list[Column]] = {}
        for column in self.columns:
            self._spellings.setdefault(fold(column.name), []).append(column)

    def __len__(self) -> int:
        return len(self.columns[0].codes)

    def find(self, name: str) -> Column | None:
        """The column of this name, in any letter case."""
        similar = self._spellings.get(fold(name), [])
        found = [column for column in similar if column.name == name] or similar
        if len(found) > 1:
            raise TaskError(
                f"{self.source} has {len(found)} different columns named {name!r}. Give each its own name."
            )
        return found[0] if found else None

    def __getitem__(self, name: str) -> Column:
        if (column := self.find(name)) is not None:
            return column
        names = [column.name for column in self.columns]
        nearest = difflib.get_close_matches(fold(name), self._spellings, n=1)
        hint = f"; did you mean {self._spellings[nearest[0]][0].name!r}?" if nearest else "."
        raise TaskError(f"{self.source} has no column {name!r}{hint} Its columns are {listed(names, 20)}.")


def trimmed(cells: Any) -> Any:
    """A pandas column of text as one Arrow array, without the spaces around each cell."""
    array = pa.array(cells, pa.large_string(), from_pandas=True)
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return pc.utf8_trim(array.fill_null(""), " \t\r\n\0\xa0\u2009\u200b\u202f\u3000\ufeff")
