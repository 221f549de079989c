"""A run's page, from its record and what was seen of its model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import PureWindowsPath

from ...diagnostics import Diagnosis
from . import results
from .layout import BLUE, Chart, Sheet, heading, render, words
from .results import Record

_SPECTRA = 2


def learning_charts(record: Record) -> list[Chart]:
    from .drawing import curves

    metric = results.validated(record)
    kept = [split["best_epoch"] for split in record["splits"]]
    validation = zip(results.history(record, metric), kept, strict=True)
    return [
        Chart(
            "Training loss", curves([(BLUE, line, None) for line in results.history(record, "train_loss")])
        ),
        Chart(
            f"{heading(metric)} (○ kept)",
            curves([(BLUE, line, epoch) for line, epoch in validation]),
        ),
    ]


def solver_charts(record: Record, diagnosis: Diagnosis | None) -> list[Chart]:
    from ...diagnostics.plots import COLOURS, draw_eigenvalues, draw_histogram
    from .drawing import chart, curves

    findings = [finding for finding in diagnosis or () if len(finding.eigenvalues)][:_SPECTRA]
    spectra = [Chart(f"Eigenvalues: {f.name}", chart(partial(draw_eigenvalues, finding=f))) for f in findings]
    stepped = {name: colour for name, colour in COLOURS.items() if record["solves"][name]["iterations"]}
    if not stepped:  # Closed forms take no steps.
        return spectra
    lines = [
        (colour, line, None)
        for name, colour in stepped.items()
        for line in results.history(record, f"{name}_iterations")
    ]
    counts = {name: {int(k): n for k, n in record["solves"][name]["histogram"].items()} for name in stepped}
    return [
        Chart("Mean steps of a solve", curves(lines), stepped),
        Chart("Steps of all solves", chart(partial(draw_histogram, counts=counts, unit="solves"))),
        *spectra,
    ]


def run_page(
    record: Record,
    sheets: Sequence[Sheet],
    learning: Sequence[Chart],
    solver: Sequence[Chart],
    diagnosis: Diagnosis | None,
    omissions: Sequence[str],
) -> str:
    """The report's HTML. `omissions` say what could not be drawn."""
    sources = {"model": "test", "on validation": "validation"}
    sources |= {words(name): f"{name}_test" for name in results.baselines(record)}
    names = {
        metric: [f"{prefix}_{metric}" for prefix in sources.values()] for metric in results.tested(record)
    }
    recalls = results.recalls(record)
    tabled = {name for row in names.values() for name in row} | {f"test_recall[{label}]" for label in recalls}
    return render(
        "run.html",
        record=record,
        title=_title(record),
        warnings=[note for note in record["notes"] if note.startswith(results.WARNING)],
        recalls=recalls,
        own_data=_is_own(record),
        verdict=results.verdict(record),
        sources=list(sources),
        scores={metric: [results.score(record, name) for name in row] for metric, row in names.items()},
        further={name: results.score(record, name) for name in record["metrics"] if name not in tabled},
        sheets=sheets,
        learning=learning,
        solver=solver,
        diagnosis=diagnosis,
        omissions=omissions,
    )


def _title(record: Record) -> str:
    """The target and the file for a run on the user's data; else the task."""
    data = record["data"]
    target = data.get("target") or data.get("preprocessing", {}).get("outputs") if _is_own(record) else None
    if not target:
        return f"The {record['task']} task"
    file = PureWindowsPath(record["settings"]["data"]).name  # It takes both kinds of slash.
    return f"Predicting {target['name']} from {file}"


def _is_own(record: Record) -> bool:
    return record["task"] in ("table", "nodes", "graphs", "fields")
