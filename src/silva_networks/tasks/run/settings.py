"""From flags, a TOML file or a run's record to a checked `Request`, and back."""

from __future__ import annotations

import difflib
import hashlib
import json
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, get_type_hints

from ...families.registry import find_family
from ..catalog import TASKS, Request, Task, TaskError
from ..user.options import DataOptions
from . import folder
from .values import convert, settable_types

_SECTIONS = ("training", "model", "solver")
RUN_FIELDS = [field for field in fields(Request) if field.metadata]
TYPES = get_type_hints(Request, include_extras=True) | get_type_hints(DataOptions, include_extras=True)
_PATHS = [name for name, annotation in TYPES.items() if Path in settable_types(annotation)]


def make_request(
    task: str, family: str | None = None, data: Path | None = None, seed: int = 0, **settings: Any
) -> Request:
    """A checked request from Python. `settings` have the flags' names; `None` leaves one to the task."""
    given = {"task": task, "family": family, "data": data, "seed": seed, **settings}
    return request_of({name: value for name, value in given.items() if value is not None})


def read_settings(path: Path) -> dict[str, Any]:
    """A TOML file's settings. Its paths start from its own folder."""
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise TaskError(f"{path} is not a TOML file in UTF-8: {error}.") from error
    paths = settings.keys() & {*_PATHS, "out"}
    return settings | {name: path.parent / convert(name, settings[name], Path) for name in paths}


def plan(*layers: Mapping[str, Any], repeat: Path | None, resume: Path | None) -> Request:
    """The request that `layers` make, on top of the settings of the run to repeat or to resume."""
    repeated = (folder.read_started(repeat) or folder.read_record(repeat)) if repeat else None
    resumed = folder.read_started(resume) if resume else None
    if resume and not (resumed or repeated or any("task" in layer for layer in layers)):
        raise TaskError(
            f"{resume} holds no checkpoint. Give the run's whole command, with --out and --resume."
        )
    request = request_of(*(run["settings"] for run in (repeated, resumed) if run), *layers)
    if repeated:
        for name, digest in hash_data(request).items():
            if digest != repeated["data_sha256"].get(name) and not any(name in layer for layer in layers):
                raise TaskError(
                    f"{_paths(request)[name]} has changed since the run in {repeat}. To train on it all "
                    f"the same, name it with --{name}."
                )
    return request


def request_of(*layers: Mapping[str, Any], check_files: bool = True) -> Request:
    """A request, checked as far as it can be before its data is loaded.

    Args:
        *layers: Settings, of which a later layer overrides an earlier one. A setting may be inside its
            section's table, under a dotted name (`solver.tol`) or under its bare name.
        check_files: Whether the files that it names must exist.

    Raises:
        TaskError: If a name is unknown, a value has the wrong type or range, or a file is missing.
    """
    entries = [entry for layer in layers for entry in _entries(layer)]
    task = _find_task(dict(entries).get("task"))
    family = _listed_family(task, dict(entries).get("family"))
    options = [field.name for field in fields(DataOptions) if task.name in field.metadata["tasks"]]
    schema = {name: TYPES[name] for name in ("task", *(field.name for field in RUN_FIELDS), *options)}
    if any(name not in schema for name, _ in entries):
        schema |= _section_schema(family)
    values = {}
    for name, value in entries:
        name = _resolve(name, schema, f"{task.name} with {family}")
        values[name] = convert(name, value, schema[name])

    chosen: dict[str, Any] = {field.name: values[field.name] for field in RUN_FIELDS if field.name in values}
    chosen |= {section: _section(section, values) for section in _SECTIONS}
    chosen["family"] = family
    chosen["options"] = DataOptions(**{name: values[name] for name in options if name in values})
    request = Request(task.name, **chosen)
    if request.solver or request.preset:
        from .constructor import solver_config, solver_settings  # These load torch.

        if not solver_settings(family):
            raise TaskError(
                f"preset cannot be set for {task.name} with {family}, which has no solver settings."
            )
        solver_config(request)
    if check_files:
        _check_files(request, task)
    return request


def settings_of(request: Request) -> dict[str, Any]:
    """The request as JSON, in a form that `request_of` reads back."""
    defaults = vars(DataOptions())
    options = {name: value for name, value in vars(request.options).items() if value != defaults[name]}
    given = {name: value for name, value in vars(request).items() if name != "options" and value is not None}
    return json.loads(json.dumps(given | options, default=lambda path: str(path.absolute())))


def hash_data(request: Request) -> dict[str, str]:
    """The SHA-256 of each file that the request names; for a folder, of the files that the task reads."""
    return {name: _hash(path, TASKS[request.task].reads) for name, path in _paths(request).items()}


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """What would make two runs end differently. Each has the `settings` and `data_sha256` of a record."""
    was, now = (dict(_entries(run["settings"])) for run in (first, second))
    old_hashes = first["data_sha256"]
    new_hashes = second["data_sha256"]
    changes = [
        f"{name} was {was.get(name, 'not set')} and is now {now.get(name, 'not set')}"
        for name in sorted((was.keys() | now.keys()) - {*_PATHS, "checkpoint_every"})
        if was.get(name, ...) != now.get(name, ...)
    ]
    changed_files = [name for name in _PATHS if old_hashes.get(name) != new_hashes.get(name)]
    return changes + [f"the contents of --{name} differ" for name in changed_files]


def _section(section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name.split(".")[1]: value for name, value in values.items() if name.startswith(f"{section}.")}


def _entries(layer: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in layer.items():
        if isinstance(value, Mapping):
            yield from _entries({f"{name}.{inner}": item for inner, item in value.items()})
        else:
            yield name.replace("-", "_"), value


def _find_task(name: Any) -> Task:
    if name is None:
        raise TaskError(f"Name a task, as in 'silva train digits'. The tasks are: {', '.join(TASKS)}.")
    if (task := TASKS.get(str(name).lower())) is None:
        nearest = difflib.get_close_matches(str(name).lower(), TASKS, n=1, cutoff=0)[0]
        raise TaskError(f"Unknown task {name!r}; did you mean {nearest}? The tasks are: {', '.join(TASKS)}.")
    return task


def _listed_family(task: Task, family: Any) -> str:
    if family is None or str(family) in task.families:
        return str(family or next(iter(task.families)))
    for listed in task.families:
        try:
            if find_family(listed) is find_family(family):
                return listed
        except KeyError:  # Not a family at all, or a listed variant of one.
            continue
    raise TaskError(f"The task {task.name} trains the families {', '.join(task.families)}; got {family!r}.")


def _section_schema(family: str) -> dict[str, Any]:
    from .constructor import model_settings, solver_settings  # These load torch.
    from .experiment import TRAINING_SETTINGS

    tables = zip(_SECTIONS, (TRAINING_SETTINGS, model_settings(family), solver_settings(family)), strict=True)
    return {f"{section}.{name}": kind for section, table in tables for name, kind in table.items()}


def _resolve(name: str, schema: Mapping[str, Any], owner: str) -> str:
    """The setting's name in `schema`."""
    for full in (name, *(f"{section}.{name}" for section in _SECTIONS)):
        if full in schema and settable_types(schema[full]):
            return full
        if full in schema:
            raise TaskError(f"{full} cannot be set: the task and its data decide it.")
    if tasks := next((field.metadata["tasks"] for field in fields(DataOptions) if field.name == name), None):
        raise TaskError(f"{name} is not a setting of {owner}; it is for the tasks {', '.join(tasks)}.")
    settable = {full.split(".")[-1]: full for full in schema if settable_types(schema[full])}
    settable |= {flag: f"--{flag}" for flag in ("out", "config", "resume", "repeat")}
    settable["lr"] = settable["learning_rate"]
    nearest = difflib.get_close_matches(name.split(".")[-1].lower(), settable, n=1, cutoff=0)[0]
    raise TaskError(f"{name} is not a setting of {owner}; did you mean {settable[nearest]}?")


def _paths(request: Request) -> dict[str, Path]:
    given = vars(request) | vars(request.options)
    return {name: given[name] for name in _PATHS if given[name] is not None}


def _check_files(request: Request, task: Task) -> None:
    if request.data is None and task.data and not task.data_optional:
        raise TaskError(f"The task {task.name} needs --data: {task.data}.")
    if request.data is not None and not task.data:
        raise TaskError(f"The task {task.name} brings its own data; leave out --data.")
    for name, path in _paths(request).items():
        wanted = f"--{name} must be {task.data if name == 'data' else 'a file'}"
        if not path.exists():
            raise TaskError(f"{wanted}; {path} does not exist.")
        takes_folder = name == "data" and bool(task.reads)
        if takes_folder and path.is_dir():
            continue
        if takes_folder and not task.file_or_folder:
            raise TaskError(f"{wanted}; {path} is not a folder.")
        if not path.is_file():  # A pipe could be read only once.
            raise TaskError(f"{wanted}; {path} is not a plain file.")


def _hash(path: Path, patterns: tuple[str, ...] = ()) -> str:
    if path.is_dir():
        files = sorted(file for pattern in patterns for file in path.glob(pattern) if file.is_file())
        return hashlib.sha256("".join(map(_hash, files)).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
