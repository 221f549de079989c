"""Text files, Excel workbooks, Parquet files and data frames, each read into a `Table` of text."""

from __future__ import annotations

import csv
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..catalog import TaskError
from .cells import Column, Table, counted, fold, listed
from .layout import SEPARATORS, Rows, Start, find_separator, find_start, has_header, split_lines
from .options import DataOptions
from .rows import data_rows

_HEAD = 100  # The rows in which the header is sought.
_OTHER_FORMATS = r"\.(xls|xlsb|ods|numbers|jsonl?|gz|zip|np[yz]|pt|h5|pkl|feather)"
_TWO_WAYS = r"-?[1-9]\d{0,2}\.\d{3}"


def read_table(source: Any, options: DataOptions, wanted: Sequence[str], is_header: Any = None) -> Table:
    """From a path or a data frame. The header has the `wanted` names, or else `is_header(row, below)`."""
    if isinstance(source, pd.DataFrame):
        return _from_frame("the data frame", source)
    if not isinstance(source, Path):
        raise TaskError(f"A table must be a path or a pandas data frame; got {type(source).__name__}.")
    if not source.is_file():
        raise TaskError(f"{source} {'is not a plain file' if source.exists() else 'does not exist'}.")
    suffix = source.suffix.lower()
    if re.fullmatch(_OTHER_FORMATS, suffix):
        raise TaskError(f"{source} is a {suffix} file; a table must be delimited text, .xlsx or .parquet.")
    if suffix in (".parquet", ".pq"):
        try:
            return _from_frame(str(source), pd.read_parquet(source))
        except (pa.ArrowException, OSError) as error:
            raise TaskError(f"{source} could not be read as a Parquet file: {error}") from error
    build = partial(_from_rows, str(source), options, wanted, is_header or partial(has_header, wanted=wanted))
    if suffix in (".xlsx", ".xlsm"):
        sheet, rows = _read_sheet(source, options.sheet, wanted)
        return build(iter(rows), f", sheet {sheet!r}")
    try:
        with source.open(encoding=options.encoding or "utf-8-sig") as stream:
            head = [line.lstrip("\ufeff") for line in itertools.islice(stream, _HEAD)]
            name = options.separator or find_separator(head, wanted)
            separator = SEPARATORS.get(name.lower().removesuffix("s"), name.replace("\\t", "\t"))
            if len(separator) != 1 or separator in '"\r\n':
                raise TaskError(f"--separator must be one character or {listed(SEPARATORS)}; got {name!r}.")
            how = f", separated by {name}" + "s" * (name in SEPARATORS)
            return build(split_lines(itertools.chain(head, stream), separator), how, separator)
    except UnicodeError as error:
        raise TaskError(
            f"{source} is not {options.encoding or 'UTF-8'} text ({error}). Save it as UTF-8, or give "
            "--encoding: Excel on Windows writes cp1252, or utf-16 for 'Unicode text'."
        ) from error
    except csv.Error as error:
        raise TaskError(f"{source} could not be split into cells: {error}. Check its quotes.") from error
    except LookupError as error:
        raise TaskError(f"--encoding must name a text encoding, such as cp1252: {error}.") from error


def _read_sheet(path: Path, sheet: str | None, wanted: Sequence[str]) -> tuple[str, Rows]:
    """The name and the rows of the given sheet, or of the only one that has the wanted columns."""
    try:
        with warnings.catch_warnings(action="ignore"):
            frames = pd.read_excel(path, None, engine="openpyxl", header=None, dtype=object, na_filter=False)
    except Exception as error:  # The parsers fail in many ways, and all mean the same.
        raise TaskError(f"{path} could not be read as an Excel workbook: {error}") from error
    sheets = {name: frame.map(_cell_text).to_numpy().tolist() for name, frame in frames.items()}
    starts = {name: start for name, rows in sheets.items() if (start := find_start(rows[:_HEAD], wanted))}
    fitting = [name for name, start in starts.items() if start.named] or list(starts)
    if sheet is not None:
        fitting = [name for name in sheets if fold(name) == fold(sheet)]
    if len(fitting) != 1:
        raise TaskError(
            f"{path} has tables in the sheets {listed(starts, 20) or 'none'}. Choose one with --sheet; "
            "an edge list's is the one with the columns source and target."
        )
    return fitting[0], sheets[fitting[0]]


def _cell_text(cell: Any) -> str:
    """A typed cell as text that can be read in only one way: the number 1.234 gains a zero."""
    text = str(cell).strip()
    return text + "0" if not isinstance(cell, str) and re.fullmatch(_TWO_WAYS, text) else text


def _from_frame(source: str, frame: pd.DataFrame) -> Table:
    """Every row is kept, so that predictions line up with the frame."""
    if set(frame.index.names) - {None, *frame.columns}:
        frame = frame.reset_index()
    columns = []
    for name, cells in frame.items():
        if pd.api.types.is_timedelta64_dtype(cells):
            cells = cells.dt.total_seconds()
        if pd.api.types.is_numeric_dtype(cells):
            texts = pc.replace_substring_regex(pa.array(cells).cast("large_string"), f"^{_TWO_WAYS}$", r"\00")
        else:
            texts = pa.array(np.where(cells.isna(), "", cells.astype(object).map(_cell_text)), "large_string")
        columns.append(Column.of(str(name), texts, source, 1 + np.arange(len(frame))))
    return _assemble(source, columns)


def _from_rows(
    source: str,
    options: DataOptions,
    wanted: Sequence[str],
    is_header: Callable[[Sequence[str], Rows], bool],
    rows: Iterator[Sequence[str]],
    how: str,
    separator: str = "",
) -> Table:
    head = [[cell.strip() for cell in row] for row in itertools.islice(rows, max(_HEAD, options.header or 0))]
    start = find_start(head, () if options.no_header else wanted)
    if start is None:
        raise TaskError(f"{source} is empty.")
    if options.header is not None:
        if options.no_header or not 0 < options.header <= len(head):
            raise TaskError(f"--header must be a row of {source}, from 1, and goes without --no-header.")
        start = Start(options.header - 1, head[options.header - 1], True)
    below = [row for row in head[start.row + 1 :] if any(row)]
    headed = not options.no_header and (start.named or is_header(start.cells, below))
    notes = [] if headed else ["Found no header, so the columns are numbered from 1."]
    if above := sum(map(any, head[: start.row])):
        notes.append(f"Skipped {counted(above, 'row')} above the table.")

    # Python's strings are large, so they go into Arrow a few rows at a time.
    body = itertools.chain(head[start.row + headed :], rows, [[]])
    chunks = iter(lambda: list(itertools.islice(body, 10_000)), [])
    grid = pa.concat_arrays([pa.array(chunk, pa.list_(pa.large_string())) for chunk in chunks])
    offsets = np.array(grid.offsets)
    lengths = np.diff(offsets)
    numbers = start.row + headed + 1 + np.arange(len(grid))
    names = start.cells if headed else [str(place + 1) for place in range(len(start.cells))]
    columns = []
    for place, name in enumerate([*names, "", "", ""]):  # Some to spare, for rows that are too long.
        cells = grid.values.take(pa.array(offsets[:-1] + place, mask=place >= lengths))
        columns.append(Column.of(name, cells, source, numbers))
    del grid
    kept, skipped = data_rows(columns, lengths, separator == " ")
    if (long := kept & ~np.all([column.equals("") for column in columns[-3:]], 0)).any():
        raise TaskError(
            f"Row {numbers[long][0]} of {source}{how}, has more cells than the table starts with. Name every "
            "column and put quotes around cells that hold the separator, or give --separator or --header."
        )
    table = _assemble(source, [column.select(kept) for column in columns], how)
    return Table(source, table.columns, separator, not headed, table.notes + notes + skipped)


def _assemble(source: str, columns: Sequence[Column], how: str = "") -> Table:
    """Drops columns that have neither a name nor a value, or that repeat another's name and values."""
    distinct = {(c.name, c.codes.tobytes(), bytes(c.texts.buffers()[-1])): c for c in columns}
    kept = [column for column in distinct.values() if column.name or not column.equals("").all()]
    if not kept or not len(kept[0].rows):
        raise TaskError(f"{source} has no rows below its header.")
    note = f"Read {counted(len(kept[0].rows), 'row')} of {counted(len(kept), 'column')} from {source}{how}."
    return Table(source, kept, notes=[note])
