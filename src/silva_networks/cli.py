"""The command line. It parses and prints; `tasks` does the work."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from rich import progress
from rich.console import Console
from rich.table import Table

from .families.registry import FAMILIES
from .tasks.catalog import TASKS, Request, TaskError, make_request

if TYPE_CHECKING:
    from .tasks.training import Progress

app = typer.Typer(
    help="Train deep equilibrium models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)  # Paths stay text.


@app.command()
def families() -> None:
    """List the model families."""
    table = Table(box=None, pad_edge=False)
    table.add_column("Key and aliases", no_wrap=True)
    table.add_column("Equation and guarantee")
    for family in FAMILIES:
        names = "\n  ".join((family.key, *family.aliases))
        table.add_row(
            names, f"{family.equation}\n{family.guarantee or 'no guarantee: converges or raises'}\n"
        )
    _console().print(table)


@app.command()
def tasks() -> None:
    """List the tasks, with the families that each trains (the first is its default)."""
    table = Table("Task", "What", "Families", "--data", box=None, pad_edge=False)
    for task in TASKS.values():
        table.add_row(task.name, task.summary, ", ".join(task.families), task.data or "none")
    _console().print(table)


@app.command()
def train(
    task: Annotated[str, typer.Argument(help=f"One of: {', '.join(TASKS)}.")],
    data: Annotated[Path | None, typer.Option(help="The task's data; see 'silva tasks'.")] = None,
    family: Annotated[str | None, typer.Option(help="The model family; see 'silva tasks'.")] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder; by default a new one in runs.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the weights and the batches.")] = 0,
    epochs: Annotated[int | None, typer.Option(min=1, help="In place of the task's own number.")] = None,
) -> None:
    """Train a model, test it, and write its weights and record."""
    try:
        request = make_request(task, family, data, seed, epochs)
        out = out or Path("runs", f"{request.task}-{request.family}-{time.strftime('%Y%m%d-%H%M%S')}")
        record = _run(request, out)
    except (TaskError, OSError) as error:
        _fail(error)
    console = _console()
    for name, value in record["metrics"].items():
        console.print(f"{name}: {value:.4g}")
    solves = sum(totals["solves"] for totals in record["solves"].values())
    console.print(f"{solves} solves, {record['failed_solves']} failed, {record['runtime_seconds']:.1f} s")
    console.print(f"Saved to {out}", soft_wrap=True)


def _run(request: Request, out: Path) -> dict[str, Any]:
    from .solvers.result import ConvergenceError
    from .tasks.runs import run

    console, text = _console(stderr=True), progress.TextColumn("{task.description}", markup=False)
    bar = progress.Progress(progress.BarColumn(None), progress.TaskProgressColumn(), text, console=console)
    line, logged = bar.add_task("loading", total=None), time.monotonic()

    def show(state: Progress) -> None:
        nonlocal logged
        bar.update(line, completed=state.step, total=state.steps, description=_status(state))
        if not console.is_terminal and time.monotonic() - logged > 30:  # A log file gets no live bar.
            console.print(f"step {state.step}/{state.steps} {_status(state)}", soft_wrap=True)
            logged = time.monotonic()

    try:
        with bar:
            return run(request, out, show)
    except ConvergenceError as error:
        _fail(error)


def _status(state: Progress) -> str:
    forward, backward = state.health.forward, state.health.backward
    return (
        (f"split {state.split + 1} " if state.split else "")
        + f"loss {state.loss:.3f}"
        + ("" if state.score is None else f" {state.metric} {state.score:.4g}")
        + f" | steps {forward.mean_iterations:.0f}+{backward.mean_iterations:.0f}"
        + f" res {forward.max_residual:.0e} failed {forward.failed + backward.failed}"
    )


def _fail(error: Exception) -> NoReturn:
    _console(stderr=True).print(f"Error: {error}", soft_wrap=True)
    raise typer.Exit(1)
