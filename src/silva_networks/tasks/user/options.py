"""How to read the user's files. The command line makes a flag of each field, so this loads nothing heavy."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


def _option(tasks: str, text: str, default: Any = None, predict: bool = False) -> Any:
    """`tasks` take the option in `silva train`; `predict` says whether `silva predict` does too."""
    return field(default=default, metadata={"help": text, "tasks": tuple(tasks.split()), "predict": predict})


@dataclass(frozen=True)
class DataOptions:
    """`None` means that the file decides."""

    target: str | None = _option("table nodes graphs fields", "The column, or the array, to predict.")
    kind: Literal["classification", "regression"] | None = _option(
        "table nodes graphs", "In place of what the target's values suggest."
    )
    id: str | None = _option("table nodes graphs", "The column that names the rows or nodes.")
    drop: tuple[str, ...] = _option("table nodes graphs", "A column to leave out; may be repeated.", ())
    keep: tuple[str, ...] = _option(
        "table nodes graphs", "A column to use though it looks like an id or the target; may be repeated.", ()
    )
    categorical: tuple[str, ...] = _option(
        "table nodes graphs", "A column of categories, taken exactly as written; may be repeated.", ()
    )
    missing: tuple[str, ...] = _option(
        "table nodes graphs", "A further mark of a missing value, as -999; may be repeated.", (), True
    )
    split: str | None = _option(
        "table nodes graphs fields",
        "random (the default); ordered, to test on the latest rows; a column that says train, validation or "
        "test; or a column of groups, such as patients, that must each stay in one part.",
    )
    edges: Path | None = _option(
        "nodes graphs", "The edge list: source, target and an optional weight.", None, True
    )
    targets: Path | None = _option("graphs", "The table with a row for each graph, which has the target.")
    graph: str | None = _option("graphs", "The column that names each node's graph, in all tables.")
    directed: bool = _option("nodes graphs", "Pass messages only from source to target.", False)
    input: str | None = _option("fields", "The array of input fields.", None, True)
    channels: Literal["first", "last", "none"] | None = _option(
        "fields", "Where the arrays have their channel axis."
    )
    sheet: str | None = _option("table nodes graphs", "The sheet of an Excel workbook.", None, True)
    separator: str | None = _option(
        "table nodes graphs", "Between cells: comma, semicolon, tab, bar, space or one character.", None, True
    )
    header: int | None = _option(
        "table nodes graphs", "The row that holds the column names, from 1.", None, True
    )
    no_header: bool = _option(
        "table nodes graphs", "The first row is data; columns count from 1.", False, True
    )
    decimal: Literal["point", "comma"] | None = _option("table nodes graphs", "The decimal mark.", None, True)
    dates: Literal["day-first", "month-first"] | None = _option(
        "table nodes graphs", "How to read 01/02/2024.", None, True
    )
    encoding: str | None = _option(
        "table nodes graphs", "Of a text file that is not UTF-8, as cp1252.", None, True
    )
