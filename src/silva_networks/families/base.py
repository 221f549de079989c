"""The base class of every model that solves for an equilibrium."""

from __future__ import annotations

from torch import nn

from ..solvers.config import SolverConfig, resolve_config
from ..solvers.problem import Problem
from ..solvers.result import SolverResult
from ..solvers.solve import solve


class EquilibriumModule(nn.Module):
    """Holds a model's solver options, and solves the problems that the model states."""

    def __init__(self, config: SolverConfig | None) -> None:
        super().__init__()
        self.config = resolve_config(config)

    def solve(self, problem: Problem, config: SolverConfig | None = None) -> SolverResult:
        """Solves `problem` with the model's options, or with `config` for this call."""
        return solve(problem, config or self.config)
