"""The command line. It parses and prints; `tasks` does the work."""

from __future__ import annotations

import gc
import inspect
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import Field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer
from rich.console import Console
from rich.table import Table

from .families.registry import FAMILIES
from .tasks.catalog import TASKS, TaskError
from .tasks.reports.results import recalls, verdict
from .tasks.run import folder, settings
from .tasks.run.values import FlagText, convert, settable_types
from .tasks.user.options import DataOptions

if TYPE_CHECKING:
    from .tasks.run.training import Progress

app = typer.Typer(
    help="Train deep equilibrium models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_METAVARS = {int: "N", float: "X", Path: "PATH"}
_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 30  # Between progress lines, when the output is not a terminal.


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)  # Paths stay text.


def _tell(line: str) -> None:
    _console(stderr=True).print(line, soft_wrap=True)


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except (TaskError, OSError) as error:
        _tell(f"Error: {error}")
        raise typer.Exit(1) from error


@contextmanager
def _importing() -> Iterator[None]:
    """Keep the garbage collector off the libraries' objects: it takes a quarter of start-up and exit."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _flags(described: Iterable[Field[Any]]) -> Callable[[Any], Any]:
    """Make a flag of each field. The command's `**flags` gets their text, for `convert` to check."""

    def parameter(field: Field[Any]) -> inspect.Parameter:
        kind = settable_types(settings.TYPES[field.name])[0]
        if get_origin(kind) is Annotated:
            kind = get_args(kind)[0]
        given: Any = {bool: bool, tuple: list[str]}.get(get_origin(kind) or kind, str)
        choices = f" One of: {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
        panel = "Own data" if "tasks" in field.metadata else None
        option = typer.Option(
            f"--{field.name.replace('_', '-')}",
            help=field.metadata["help"] + choices,
            metavar=_METAVARS.get(kind),
            rich_help_panel=panel,
        )
        annotation = Annotated[given | None, option]
        return inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )

    def decorate(command: Any) -> Any:
        *named, _ = inspect.signature(command, eval_str=True).parameters.values()
        command.__signature__ = inspect.Signature([*named, *map(parameter, described)])
        command.__annotations__ = {}
        return command

    return decorate


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: FlagText(v) if isinstance(v, str) else v for name, v in flags.items() if v is not None}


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


@app.command(context_settings={"ignore_unknown_options": True})
@_flags([*settings.RUN_FIELDS, *fields(DataOptions)])
def train(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="TASK", help=f"One of: {', '.join(TASKS)}.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder; by default a new one in runs.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of settings. Flags override it.")] = None,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Go on with a run that stopped: --resume RUN, or the same command."),
    ] = False,
    repeat: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Take the settings from another run's record.")
    ] = None,
    **flags: Any,
) -> None:
    """Train a model, test it, and write its weights, record and report.

    Every training, constructor and solver setting is a flag too:
    --epochs 5 --learning-rate 0.01 --batch-size 32 --state-dim 64 --tol 1e-4.
    """
    with _errors_as_messages():
        names, setting_flags = _read_words(words or [])
        if resume and out is None and names and names[-1].lower() not in TASKS:
            out = Path(names.pop())
        if len(names) > 1:
            raise TaskError(f"Expected one task; got {' and '.join(names)}. Write a setting as --name value.")
        if "task" in setting_flags:
            raise TaskError("The task is a word, not a flag. For classification or regression, use --kind.")
        in_file = settings.read_settings(config) if config else {}
        out_in_file = in_file.pop("out", None)
        out = out or out_in_file
        if resume and out is None:
            raise TaskError("Name the run to resume: silva train --resume RUN.")
        layers = in_file, _given(flags) | setting_flags | ({"task": names[0]} if names else {})
        with _importing():
            request = settings.plan(*layers, repeat=repeat, resume=out if resume else None)
            from .tasks.run.runs import run
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        out = out or Path("runs", f"{request.task}-{request.family}-{stamp}")
        with _showing_progress(out) as show:
            record = run(request, out, resume=resume, tell=_tell, show=show)
    if record is not None:
        _print_results(record, out)


def _read_words(words: list[str]) -> tuple[list[str], dict[str, FlagText]]:
    """The plain words, and the flags that name a setting. A flag with no value is true."""
    names = []
    flags = {}
    awaiting_value = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            flags[name] = FlagText(value if equals else "true")
            awaiting_value = None if equals else name
        elif awaiting_value:
            flags[awaiting_value] = FlagText(word)
            awaiting_value = None
        else:
            names.append(word)
    return names, flags


@contextmanager
def _showing_progress(out: Path) -> Iterator[Callable[[int, Progress], None]]:
    from rich import progress

    console = _console(stderr=True)
    text = progress.TextColumn("{task.description}", markup=False)
    bar = progress.Progress(progress.BarColumn(None), progress.TaskProgressColumn(), text, console=console)
    line = bar.add_task("")
    interval = _REDRAW_SECONDS if console.is_terminal else _LOG_SECONDS
    shown_at = time.monotonic()

    def show(split: int, state: Progress) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at < interval and state.step < state.steps:
            return
        shown_at = time.monotonic()
        status = _status(split, state)
        if console.is_terminal:
            bar.start()
            bar.update(line, completed=state.step, total=state.steps, description=status)
        else:
            _tell(f"step {state.step}/{state.steps} {status}")

    try:
        yield show
    except KeyboardInterrupt:
        if (out / folder.CHECKPOINT).exists():
            _tell(f"Stopped. {folder.how_to_resume(out)}")
        raise
    finally:
        if bar.live.is_started:
            bar.stop()


def _status(split: int, state: Progress) -> str:
    forward = state.recent.forward
    backward = state.recent.backward
    return (
        (f"split {split + 1} " if split else "")
        + f"loss {state.loss:.3g}"
        + ("" if state.score is None else f" {state.metric} {state.score:.4g}")
        + f" | steps {forward.mean_iterations:.0f}+{backward.mean_iterations:.0f}"
        + f" res {forward.max_residual:.0e} failed {forward.failed + backward.failed}"
    )


def _number(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def _print_results(record: Mapping[str, Any], out: Path) -> None:
    """Each metric, with the baselines' values of it below."""
    console = _console()
    shown = {name: _number(value) for name, value in record["metrics"].items() if "recall[" not in name}
    baselines = [name for name in shown if f"test_{name.partition('_test_')[2]}" in shown]
    for name in (name for name in shown if name not in baselines):
        console.print(f"{name}: {shown[name]}")
        for other in (other for other in baselines if other.endswith(f"_{name}")):
            console.print(f"  baseline, {other.removesuffix(f'_{name}')}: {shown[other]}")
    if found := [f"{label!r} {_number(value)}" for label, value in recalls(record).items()]:
        console.print(f"recall of each class: {', '.join(found)}")
    match verdict(record):
        case "worse than", baseline, score:
            metric = record["headline"]["metric"]
            console.print(
                f"The model is worse than the {baseline} baseline: {metric} {shown[metric]} "
                f"against {_number(score)}.",
                style="bold red",
                soft_wrap=True,
            )
    solves = sum(totals["solves"] for totals in record["solves"].values())
    console.print(f"{solves} solves, {record['failed_solves']} failed, {record['runtime_seconds']:.1f} s")
    console.print(f"Saved to {out}; see {out / folder.REPORT}", soft_wrap=True)


@app.command()
@_flags([field for field in fields(DataOptions) if field.metadata["predict"]])
def predict(
    run: Annotated[Path, typer.Argument(help="A finished run on your own data.")],
    file: Annotated[Path, typer.Argument(help="New inputs, in any format that training reads.")],
    out: Annotated[Path | None, typer.Option(help="The file to write; by default CSV is printed.")] = None,
    **flags: Any,
) -> None:
    """Apply a run's model to a file."""
    with _errors_as_messages():
        options = {name: convert(name, v, settings.TYPES[name]) for name, v in _given(flags).items()}
        with _importing():
            from .tasks.user.prediction import predict_file

        predict_file(run, file, out, DataOptions(**options), _tell)


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Finished runs.")],
    out: Annotated[Path | None, typer.Option(help="Also write a page, such as compare.html.")] = None,
) -> None:
    """Set runs side by side."""
    from .tasks.reports.compare import comparison_page, comparison_table

    with _errors_as_messages():
        records = {str(run): folder.read_record(run) for run in runs}
        if out is not None and (out.suffix.lower() != ".html" or out.name == folder.REPORT):
            raise TaskError(f"--out must end in .html, and not be a run's {folder.REPORT}; got {out}.")
        _console().print(comparison_table(records))
        if out is not None:
            folder.write_atomically(out, comparison_page(records).encode())
            _tell(f"Saved to {out}")
