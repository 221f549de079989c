"""Runs side by side, in a terminal and on a page. Both take the runs' records by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from . import results
from .layout import BLUE, Chart, entries, heading, number, printable, render, words
from .results import Record

_COLOURS = (
    BLUE,
    "#e08a1e",
    "#2f9e62",
    "#d03b2f",
    "#8661c1",
    "#17a2b8",
    "#8c564b",
    "#d667b4",
    "#555",
    "#a3a52b",
)
_RUNS_IN_A_TABLE = 4
_UNLIKE = "These runs differ in task, data, target or split, so their scores do not measure the same thing."


@dataclass
class _Row:
    name: str
    cells: list[str]
    best: tuple[int, ...] = ()


def comparison_table(records: Mapping[str, Record]) -> Group:
    """Tables of a few runs each, so that they fit a terminal. The best headline score is bold."""
    parts: list[Any] = []
    names = list(records)
    sections = _sections(list(records.values()))
    for first in range(0, len(names), _RUNS_IN_A_TABLE):
        runs = range(len(names))[first : first + _RUNS_IN_A_TABLE]
        table = Table(box=None, pad_edge=False)
        for title in ("", *(names[run] for run in runs)):
            table.add_column(Text(printable(title)), overflow="fold")
        for rows in sections.values():
            for row in (row for row in rows if any(row.cells[run] for run in runs)):
                cells = (Text(printable(row.cells[run]), "bold" if run in row.best else "") for run in runs)
                table.add_row(Text(printable(row.name)), *cells)
            table.add_row()
        parts.append(table)
    return Group(*parts, *([] if _are_alike(list(records.values())) else [Text(_UNLIKE)]))


def comparison_page(records: Mapping[str, Record]) -> str:
    """The same tables as HTML, with the learning curves overlaid."""
    from .drawing import curves

    runs = list(records.values())
    colours = dict(zip(records, cycle(_COLOURS), strict=False))
    charts = []
    for name in dict.fromkeys(("train_loss", *map(results.validated, runs), "forward_iterations")):
        having = {run: record for run, record in records.items() if name in record["splits"][0]["history"][0]}
        lines = [(colours[run], line, None) for run in having for line in results.history(having[run], name)]
        charts.append(Chart(heading(name), curves(lines), {run: colours[run] for run in having}))
    warning = "" if _are_alike(runs) else _UNLIKE
    return render("compare.html", colours=colours, sections=_sections(runs), charts=charts, warning=warning)


def _are_alike(runs: list[Record]) -> bool:
    marks = [
        (
            run["task"],
            run["data_sha256"],
            run["headline"]["metric"],
            run["settings"].get("target"),
            run["data"].get("split"),  # Its sizes and its rule.
        )
        for run in runs
    ]
    return all(mark == marks[0] for mark in marks)


def _sections(runs: list[Record]) -> dict[str, list[_Row]]:
    def row(name: str, cell: Callable[[Record], Any]) -> _Row:
        return _Row(name, [str(cell(run)) for run in runs])

    def steps(run: Record) -> str:
        if not run["solves"]["forward"]["solves"]:
            return "no solves"
        return " + ".join(f"{run['solves'][way]['mean_iterations']:.1f}" for way in ("forward", "backward"))

    headlines = [run["headline"]["metric"] for run in runs]
    metrics = [
        *headlines,
        *(f"{name}_{run['headline']['metric']}" for run in runs for name in run["headline"]["baselines"]),
        *map(results.validated, runs),
        *(f"test_{name}" for run in runs for name in results.tested(run)),
    ]
    scores = [
        _Row(words(name), [results.score(run, name) for run in runs]) for name in dict.fromkeys(metrics)
    ]
    values = [run["metrics"][headlines[0]] for run in runs] if _are_alike(runs) else []
    if len(known := {value for value in values if value is not None}) > 1:
        best = max(known) if runs[0]["headline"]["higher_is_better"] else min(known)
        scores[0].best = tuple(index for index, value in enumerate(values) if value == best)
    given = [dict(entries(run["settings"])) for run in runs]
    settings = [
        _Row(name, cells)
        for name in dict.fromkeys(name for one in given for name in one)
        if len(set(cells := [one.get(name, "not set") for one in given])) > 1 or name in ("task", "family")
    ]
    costs = [
        row("parameters", lambda run: number(run["parameters"])),
        row("steps, forward + backward", steps),
        row("failed solves", lambda run: run["failed_solves"]),
        row("seconds", lambda run: f"{run['runtime_seconds']:.1f}"),
    ]
    return {"Settings": settings, "Scores": scores, "Cost": costs}
