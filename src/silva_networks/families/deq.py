"""Any module as an equilibrium layer (Bai, Kolter and Koltun, 2019)."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..solvers.config import SolverConfig, resolve_config
from ..solvers.problem import Map
from ..solvers.solve import solve_equilibrium
from ..solvers.state import State


class DEQLayer(nn.Module):
    """Solves `z = transition(z, *args)` from `z0` and differentiates through the solution.

    The batch is one coupled system unless `config.anderson_batch_dims` says otherwise.
    """

    def __init__(self, transition: Map, config: SolverConfig | None = None) -> None:
        super().__init__()
        if not callable(transition):
            raise TypeError(f"transition must be a module or function; got {type(transition).__name__}.")
        self.transition = transition
        self.config = resolve_config(config)

    def forward(self, z0: State, *args: Any, return_result: bool = False) -> Any:
        result = solve_equilibrium(self.transition, z0, self.config, args=args)
        return result if return_result else result.z
