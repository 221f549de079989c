"""The one table of tasks. It loads no task until one is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from annotated_types import Ge, Lt

from .user.options import DataOptions

if TYPE_CHECKING:
    from .run.experiment import Experiment


class TaskError(Exception):
    """The request cannot be met, for a reason that the user can fix."""


Count = Annotated[int, Ge(1)]


def _flag(text: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Request:
    """What the user asked for. The command line makes a flag of each field that has help.

    Attributes:
        family: Spelt as the task lists it.
        options: How to read the user's own files.
        model, solver, training: Only the settings that were given.
    """

    task: str
    family: str = _flag("The model family; see 'silva tasks'.", "")
    data: Path | None = _flag("The task's data; see 'silva tasks'.")
    seed: Annotated[int, Ge(0), Lt(2**32)] = _flag("Seeds the weights and the batches; by default 0.", 0)
    preset: Literal["training"] | None = _flag("Use SolverConfig.for_training() as the solver.")
    accelerator: Literal["cpu", "cuda", "mps", "auto"] = _flag("By default cpu.", "cpu")
    devices: Count | None = _flag("Processes on each node, which share every batch; by default 1.")
    nodes: Count | None = _flag("Machines that each run this command; by default 1.")
    threads: Count | None = _flag("In each process; by default PyTorch's choice.")
    checkpoint_every: Annotated[float, Ge(0)] | None = _flag(
        "Seconds; by default 2, or more if writing is slow."
    )
    options: DataOptions = DataOptions()
    model: Mapping[str, Any] = field(default_factory=dict)
    solver: Mapping[str, Any] = field(default_factory=dict)
    training: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """One entry of `TASKS`.

    Attributes:
        families: For each family that the task trains, the `module:function` in this package that yields
            one experiment per split. The first is the default.
        data: What `--data` names; empty if the task brings its own.
        reads: If `--data` is a folder, patterns for the files in it that the task reads.
        data_optional: Whether the task has embedded data to fall back on.
        file_or_folder: Whether `--data` may be a file although the task has `reads`.
    """

    name: str
    summary: str
    families: dict[str, str]
    data: str = ""
    reads: tuple[str, ...] = ()
    data_optional: bool = False
    file_or_folder: bool = False

    def load(self, family: str) -> Callable[[Request], Iterable[Experiment]]:
        """Import the function that builds this task's experiments for `family`."""
        module, name = self.families[family].split(":")
        return getattr(import_module(f".{module}", __package__), name)


def _all(location: str, families: str) -> dict[str, str]:
    return dict.fromkeys(families.split(), location)


_GRAPH_ROOT = "a PyTorch Geometric root folder"
_MNIST = ("a folder that holds MNIST/raw", ("MNIST/raw/*-ubyte*", "raw/*-ubyte*", "*-ubyte*"))
_NODE_FAMILIES = "eignn mgnni ignn mignn"

TASKS = {
    task.name: task
    for task in (
        Task("table", "one column of your table", _all("user.table:table", "mondeq nemon"), "a table's file"),
        Task(
            "nodes",
            "one column of your graph's nodes",
            _all("user.nodes:nodes", _NODE_FAMILIES),
            "a node table",
        ),
        Task(
            "graphs",
            "a class or a number for each of your graphs",
            _all("user.graphs:graphs", "eignn mgnni ignn"),
            "a folder in the TU format, or a node table",
            tuple(f"{raw}*{part}.txt" for raw in ("", "raw/") for part in ("A", "graph_*", "node_*")),
            file_or_folder=True,
        ),
        Task(
            "fields",
            "your fields on a grid",
            _all("user.fields:fields", "fno_deq"),
            "a .npz, .pt or .h5 file",
        ),
        Task(
            "digits",
            "8 × 8 digits, from scikit-learn",
            _all("builtin.images:digits", "mondeq silva_layer homoode"),
        ),
        Task(
            "mnist",
            "MNIST digits",
            {
                **_all("builtin.images:mnist", "mondeq silva_layer"),
                **_all("builtin.images_structured:mnist", "pcdeq nemon mondeq_conv"),
                **_all("builtin.images_multiscale:mnist", "mdeq_vision"),
            },
            *_MNIST,
        ),
        *(
            Task(
                name.lower(),
                f"node classes in {name.capitalize()}",
                _all("builtin.nodes:classify", _NODE_FAMILIES),
                _GRAPH_ROOT,
                (f"{name}/**/raw/*",),
            )
            for name in ("Cora", "CiteSeer", "texas", "wisconsin", "cornell", "chameleon")
        ),
        Task("chains", "a class carried along generated paths", _all("builtin.chains:chains", "eignn")),
        *(
            Task(
                name,
                f"graph classes in {name.upper()}, ten folds",
                _all("builtin.molecules:classify", "eignn mgnni ignn"),
                _GRAPH_ROOT,
                (f"{name.upper()}/raw/*",),
            )
            for name in ("mutag", "proteins")
        ),
        Task(
            "air-quality",
            "PM2.5 at hidden stations in Beijing",
            _all("builtin.air_quality:air_quality", "pgcn_deq"),
            "a folder that holds beijing_air",
            ("beijing_air/*.csv", "stations.csv", "PRSA_Data_*.csv"),
        ),
        Task(
            "darcy",
            "Darcy flow at 16² and 32²",
            _all("builtin.darcy:darcy", "fno_deq"),
            "a folder that holds darcy",
            ("darcy/darcy_*.pt",),
        ),
        Task(
            "text",
            "the next character",
            _all("builtin.text:text", "sequence_deq"),
            "a text file; by default Python's own help topics",
            data_optional=True,
        ),
        Task("distill", "a diffusion teacher's noise-to-image map", _all("builtin.distill:distill", "get")),
        Task("deblur", "photographs blurred and photon-limited", _all("builtin.deblur:deblur", "deq_md")),
        Task(
            "point-clouds",
            "MNIST digits as sets",
            _all("builtin.point_clouds:point_clouds", "ddeq"),
            *_MNIST,
        ),
        Task(
            "van-der-pol", "an oscillator, from its equation", _all("builtin.oscillator:oscillator", "pideq")
        ),
        Task(
            "power-network",
            "a stiff DAE's steps, from its equations",
            _all("builtin.power_network:power_network", "dae_pinn"),
        ),
    )
}
