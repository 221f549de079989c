"""The one table of tasks. It loads no task until one is asked for."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from ..families.registry import find_family

if TYPE_CHECKING:
    from .experiment import Experiment


class TaskError(Exception):
    """The request cannot be met, for a reason that the user can mend."""


@dataclass(frozen=True)
class Request:
    """What the user asked for. `family` is as the task lists it."""

    task: str
    family: str
    data: Path | None
    seed: int
    epochs: int | None


@dataclass(frozen=True)
class Task:
    """Attributes:
    families: For each that the task trains, the `module:function` in this package that yields one
        experiment a split. The first is the default.
    data: What `--data` names; empty if the task brings its own.
    data_optional: Whether the task has embedded data to fall back on.
    """

    name: str
    summary: str
    families: dict[str, str]
    data: str = ""
    data_optional: bool = False

    def load(self, family: str) -> Callable[[Request], Iterable[Experiment]]:
        module, name = self.families[family].split(":")
        return getattr(import_module(f".{module}", __package__), name)


def _all(location: str, families: str) -> dict[str, str]:
    return dict.fromkeys(families.split(), location)


_GRAPH_ROOT = "a PyTorch Geometric root folder"
_NODE_FAMILIES = "eignn mgnni ignn mignn"

TASKS = {
    task.name: task
    for task in (
        Task(
            "digits", "8 × 8 digits, from scikit-learn", _all("images:digits", "mondeq silva_layer homoode")
        ),
        Task(
            "mnist",
            "MNIST digits",
            {
                **_all("images:mnist", "mondeq silva_layer"),
                **_all("images_structured:mnist", "pcdeq nemon mondeq_conv"),
                **_all("images_multiscale:mnist", "mdeq_vision"),
            },
            "a folder that holds MNIST/raw",
        ),
        *(
            Task(
                name,
                f"node classes in {name.capitalize()}",
                _all("nodes:classify", _NODE_FAMILIES),
                _GRAPH_ROOT,
            )
            for name in ("cora", "citeseer", "texas", "wisconsin", "cornell", "chameleon")
        ),
        Task("chains", "a class carried along generated paths", _all("chains:chains", "eignn")),
        *(
            Task(
                name,
                f"graph classes in {name.upper()}, ten folds",
                _all("molecules:classify", "eignn mgnni ignn"),
                _GRAPH_ROOT,
            )
            for name in ("mutag", "proteins")
        ),
        Task(
            "air-quality",
            "PM2.5 at hidden stations in Beijing",
            _all("air_quality:air_quality", "pgcn_deq"),
            "a folder that holds beijing_air",
        ),
        Task(
            "darcy", "Darcy flow at 16² and 32²", _all("darcy:darcy", "fno_deq"), "a folder that holds darcy"
        ),
        Task(
            "text",
            "the next character",
            _all("text:text", "sequence_deq"),
            "a text file; by default Python's own help topics",
            data_optional=True,
        ),
        Task("distill", "a diffusion teacher's noise-to-image map", _all("distill:distill", "get")),
        Task("deblur", "photographs blurred and photon-limited", _all("deblur:deblur", "deq_md")),
        Task(
            "point-clouds",
            "MNIST digits as sets",
            _all("point_clouds:point_clouds", "ddeq"),
            "a folder that holds MNIST/raw",
        ),
        Task("van-der-pol", "an oscillator, from its equation", _all("oscillator:oscillator", "pideq")),
        Task(
            "power-network",
            "a stiff DAE's steps, from its equations",
            _all("power_network:power_network", "dae_pinn"),
        ),
    )
}


def make_request(
    name: str, family: str | None = None, data: Path | None = None, seed: int = 0, epochs: int | None = None
) -> Request:
    """Check all that can be checked before anything heavy is loaded."""
    task = TASKS.get(name.lower())
    if task is None:
        nearest = difflib.get_close_matches(name.lower(), TASKS, n=1, cutoff=0)[0]
        raise TaskError(f"Unknown task {name!r}; did you mean {nearest}? The tasks are: {', '.join(TASKS)}.")
    if data is None and task.data and not task.data_optional:
        raise TaskError(f"The task {task.name} needs --data: {task.data}.")
    if data is not None and not task.data:
        raise TaskError(f"The task {task.name} brings its own data; leave out --data.")
    if data is not None and not data.exists():
        raise TaskError(f"--data must be {task.data}; {data} does not exist.")
    return Request(task.name, _listed_family(task, family), data, seed, epochs)


def _listed_family(task: Task, family: str | None) -> str:
    if family is None or family in task.families:
        return family or next(iter(task.families))
    for listed in task.families:
        try:
            if find_family(listed) is find_family(family):
                return listed
        except KeyError:  # Not a family at all, or a listed variant of one.
            continue
    raise TaskError(f"The task {task.name} trains the families {', '.join(task.families)}; got {family!r}.")
