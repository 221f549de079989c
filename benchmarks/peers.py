"""The other libraries. They are installed apart, in `.peers`, and used through their public names."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

FOLDER = Path(__file__).resolve().parents[1] / ".peers"
TOL = 1e-5  # Our default, which the peers are given too.
BUDGET = 1000
_ALIAS = "peer_silva"


def load_peer(name):
    """A peer by its import name. `silva_networks` is ours too, so that one gets another."""
    if name != "silva_networks":
        if str(FOLDER) not in sys.path:
            sys.path.append(str(FOLDER))
        return importlib.import_module(name)
    if _ALIAS not in sys.modules:
        spec = importlib.util.spec_from_file_location(_ALIAS, FOLDER / name / "__init__.py")
        sys.modules[_ALIAS] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_ALIAS])
    return sys.modules[_ALIAS]


@dataclass(frozen=True)
class Setting:
    """One way to run `silva-networks`.

    Attributes:
        solver: None for a model that takes no `SolverConfig`.
        backward: The solver of the implicit gradient, or another gradient mode.
        options: For the model's constructor.
        layout: Of the graph operator.
    """

    solver: str | None = None
    backward: str = "unrolled"
    options: Mapping = field(default_factory=dict)
    layout: str | None = None
    tol: float = TOL

    def __str__(self):
        words = [f"{self.solver} + {self.backward}"] * bool(self.solver)
        words += [f"{key}={value}" for key, value in self.options.items()]
        words += [self.layout] * bool(self.layout)
        return ", ".join(words) or "its defaults"

    def config(self, batch_dims=1, budget=BUDGET, **options):
        if self.backward in ("picard", "anderson", "broyden", "gmres"):
            options |= {"backward_mode": "implicit", "backward_solver": self.backward}
        return load_peer("silva_networks").SolverConfig(
            solver=self.solver,
            max_iter=budget,
            backward_max_iter=min(budget, 200) if self.backward == "gmres" else budget,
            tol=self.tol,
            backward_tol=self.tol,
            stop_mode="relative",
            backward_stop_mode="relative",
            anderson_batch_dims=0 if self.solver == "broyden" else batch_dims,
            **{"backward_mode": self.backward, **options},
        )


class Counter:
    """Counts a map's evaluations, and the Jacobian products that autograd takes through them."""

    def __init__(self):
        self.work = 0

    def note(self, image):
        self.work += 1
        first = pytree.tree_leaves(image)[0]
        if isinstance(first, torch.Tensor) and first.requires_grad:
            first.register_hook(self._note_product)
        return image

    def _note_product(self, _):
        self.work += 1

    def wrap(self, function: Callable):
        return lambda *args, **keywords: self.note(function(*args, **keywords))
