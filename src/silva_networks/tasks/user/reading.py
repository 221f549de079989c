"""Text files, Excel workbooks, Parquet files and data frames, each read into a `Table` of text."""

from __future__ import annotations

import csv
import functools
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..catalog import TaskError
from .cells import Column, Table, counted, fold, listed, trimmed
from .layout import (
    SEPARATORS,
    WHITESPACE,
    HeaderTest,
    Rows,
    Start,
    find_separator,
    find_start,
    looks_like_header,
    split_lines,
)
from .options import DataOptions

_HEAD = 100  # The rows in which the header is sought.
_EXCEL, _PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")
_OTHER_FORMATS = re.compile(r"\.(xls|xlsb|ods|numbers|jsonl?|gz|zip|np[yz]|pt|h5|pkl|feather)")
_TWO_WAYS = r"-?[1-9]\d{0,2}\.\d{3}"
_TOTALS = re.compile(r"(grand )?(totals?|sum|summe|gesamt|average|mean):?")


def read_table(
    source: Path | pd.DataFrame,
    options: DataOptions,
    wanted: Sequence[str],
    is_header: HeaderTest = looks_like_header,
) -> Table:
    """`wanted` names columns that mark the header. Where no row has them, `is_header` judges the first."""
    if isinstance(source, pd.DataFrame):
        return _from_frame("the data frame", source)
    if not isinstance(source, Path):
        raise TaskError(f"A table must be a path or a pandas data frame; got {type(source).__name__}.")
    if not source.is_file():
        raise TaskError(f"{source} {'is not a plain file' if source.exists() else 'does not exist'}.")
    suffix = source.suffix.lower()
    if _OTHER_FORMATS.fullmatch(suffix):
        raise TaskError(f"{source} is a {suffix} file; a table must be delimited text, .xlsx or .parquet.")
    if suffix in _EXCEL:
        return _read_excel(source, options.sheet, wanted, is_header)
    if suffix in _PARQUET:
        try:
            return _from_frame(str(source), pd.read_parquet(source))
        except (pa.ArrowException, OSError) as error:
            raise TaskError(f"{source} could not be read as a Parquet file: {error}") from error
    encoding = options.encoding or "utf-8-sig"
    try:
        return _read_text(source, encoding, wanted, is_header)
    except UnicodeError as error:
        raise TaskError(
            f"{source} is not {options.encoding or 'UTF-8'} text ({error}). Save it as UTF-8, or give "
            "--encoding: Excel on Windows writes cp1252, or utf-16 for 'Unicode text'."
        ) from error
    except csv.Error as error:
        raise TaskError(f"{source} could not be split into cells: {error}. Save it as .parquet.") from error
    except LookupError as error:
        raise TaskError(f"--encoding must name a text encoding, such as cp1252; got {encoding!r}.") from error


def _read_text(path: Path, encoding: str, wanted: Sequence[str], is_header: HeaderTest) -> Table:
    with path.open(encoding=encoding) as stream:
        lines = [line.lstrip("\ufeff") for line in itertools.islice(stream, _HEAD)]
        separator = find_separator(lines, wanted)
        head = list(split_lines(lines, separator))
        if (start := find_start(head, wanted)) is None:
            raise TaskError(f"{path} is empty.")
        width = len(start.cells)
        stream.seek(0)
        try:
            frame = pd.read_csv(
                stream,
                sep=r"\s+" if separator == WHITESPACE else separator,
                skiprows=start.row,
                names=range(width + 1),  # One to spare, for a separator at the end of each row.
                dtype="string[pyarrow]",
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except pd.errors.ParserError as error:
            if line := re.search(r"fields in line (\d+)", str(error)):
                raise _uneven(path, int(line[1]), "more", width, separator) from error
            raise TaskError(f"{path} has a quotation mark that is never closed: {error}") from error
        *cells, spare = (trimmed(column) for _, column in frame.items())
        if (surplus := _filled(spare))[1:].any():
            raise _uneven(path, start.row + 2 + int(surplus[1:].argmax()), "more", width, separator)
        # pandas pads a short row, but a cell left out of its middle would have moved all the rest.
        needed = 1 + max(position for position, cell in enumerate(start.cells) if cell)
        if not _filled(cells[needed - 1]).all():
            stream.seek(0)
            last = int(_used(cells).nonzero()[0][-1])
            rows = enumerate(split_lines(stream, separator), 1)
            least = 1 if separator == WHITESPACE else 2  # With a separator, one cell is a note.
            count = last - 1 if _is_total(cells, last) else last
            for number, row in itertools.islice(rows, start.row + 1, start.row + 1 + count):
                if least <= len(row) < needed and any(row):
                    raise _uneven(path, number, "fewer", width, separator)
    table = _from_grid(str(path), cells, head, start, is_header, f", separated by {SEPARATORS[separator]}")
    table.separator = separator
    return table


def _uneven(path: Path, row: int, amount: str, width: int, separator: str) -> TaskError:
    return TaskError(
        f"Row {row} of {path} has {amount} cells than the {width} that the table starts with, split at "
        f"{SEPARATORS[separator]}. Name every column, put quotes around cells that hold the separator, "
        "and write NA where a value is missing."
    )


def _read_excel(path: Path, sheet: str | None, wanted: Sequence[str], is_header: HeaderTest) -> Table:
    options: dict[str, Any] = {"header": None, "dtype": object, "na_filter": False}
    try:
        with warnings.catch_warnings(action="ignore"), pd.ExcelFile(path, engine="openpyxl") as book:
            names = [name for name in book.sheet_names if sheet is None or fold(name) == fold(sheet)]
            if not names:
                raise TaskError(f"{path} has no sheet {sheet!r}; it has {listed(book.sheet_names, 20)}.")
            heads = {name: _rows(book.parse(name, nrows=_HEAD, **options)) for name in names}
            starts = {name: start for name, head in heads.items() if (start := find_start(head, wanted))}
            fitting = [name for name, start in starts.items() if start.named] or list(starts)
            if len(fitting) != 1:
                raise TaskError(
                    f"{path} has tables in the sheets {listed(fitting, 20)}. Choose one with --sheet; "
                    "an edge list's is the one with the columns source and target."
                    if fitting
                    else f"{path} is empty."
                )
            (name,) = fitting
            frame = book.parse(name, **options).iloc[starts[name].row :]
    except (TaskError, OSError):
        raise
    except Exception as error:  # The parsers fail in many ways, and all mean the same.
        raise TaskError(f"{path} could not be read as an Excel workbook: {error}") from error
    cells = [_as_text(column) for _, column in frame.items()]
    return _from_grid(str(path), cells, heads[name], starts[name], is_header, f", sheet {name!r}")


def _rows(frame: pd.DataFrame) -> Rows:
    return list(zip(*(_as_text(column).to_pylist() for _, column in frame.items()), strict=True))


def _as_text(column: pd.Series) -> Any:
    """Typed cells as text that can be read in only one way: 1.234 gains a zero."""
    if pd.api.types.is_timedelta64_dtype(column):
        column = column.dt.total_seconds()
    if pd.api.types.is_numeric_dtype(column):
        cells = pc.cast(pa.array(column, from_pandas=True), pa.large_string())
        return trimmed(pc.replace_substring_regex(cells, f"^({_TWO_WAYS})$", r"\10"))
    if not isinstance(column.dtype, pd.StringDtype):
        column = column.astype(object).map(_cell_text, na_action="ignore")
    return trimmed(column.astype("string[pyarrow]"))


def _cell_text(cell: Any) -> str:
    text = str(cell)
    return text + "0" if not isinstance(cell, str) and re.fullmatch(_TWO_WAYS, text) else text


def _filled(cells: Any) -> np.ndarray:
    return pc.binary_length(cells).to_numpy() > 0


def _used(cells: list[Any]) -> np.ndarray:
    return functools.reduce(np.logical_or, map(_filled, cells))


def _from_frame(source: str, frame: pd.DataFrame) -> Table:
    """Every row is kept, so that predictions line up with the frame."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    cells = [_as_text(column) for _, column in frame.items()]
    return _assemble(source, [str(name) for name in frame.columns], cells, 1 + np.arange(len(frame)), "")


def _from_grid(
    source: str, cells: list[Any], head: Rows, start: Start, is_header: HeaderTest, how: str
) -> Table:
    """`cells` begin with the table's first row. Empty rows and a last row of totals are dropped."""
    names, notes = start.cells, []
    if above := sum(map(any, head[: start.row])):
        notes.append(f"Skipped {counted(above, 'row')} above the table.")
    used = _used(cells)
    if start.named or is_header(names, [row for row in head[start.row + 1 :] if any(row)]):
        used[0] = False
    else:
        names = [str(position + 1) for position in range(len(cells))]
        notes.append("Found no header, so the columns are numbered from 1.")
    if used.sum() > 2 and _is_total(cells, last := int(used.nonzero()[0][-1])):
        used[last] = False
        notes.append(f"Skipped row {start.row + 1 + last}, which holds totals.")
    mask = pa.array(used)
    table = _assemble(source, names, (c.filter(mask) for c in cells), start.row + 1 + used.nonzero()[0], how)
    table.notes += notes
    return table


def _is_total(cells: list[Any], row: int) -> bool:
    """Whether the row opens with a word like "Total" that its column has nowhere above."""
    opening = next(column for column in cells if column[row].as_py())
    word = opening[row]
    return bool(_TOTALS.fullmatch(fold(word.as_py()))) and not pc.any(pc.equal(opening[:row], word)).as_py()


def _assemble(source: str, names: Sequence[str], cells: Iterable[Any], rows: np.ndarray, how: str) -> Table:
    """Drops columns that have neither a name nor a value, or that repeat another's name and values."""
    columns, kept = [], defaultdict[str, list[Any]](list)
    for name, column in zip(itertools.chain(names, itertools.repeat("")), cells, strict=False):
        name = " ".join(name.split())
        if (name or _filled(column).any()) and not any(map(column.equals, kept[name])):
            kept[name].append(column)
            columns.append(Column.of(name, column, source, rows))
    if not len(rows) or not columns:
        raise TaskError(f"{source} has no rows below its header.")
    note = f"Read {counted(len(rows), 'row')} of {counted(len(columns), 'column')} from {source}{how}."
    return Table(source, columns, notes=[note])
