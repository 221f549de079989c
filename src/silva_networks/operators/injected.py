"""The default transition of the homotopy and physics-informed families."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.modes import is_transformed
from ..solvers.config import SolverConfig
from ..solvers.problem import Problem
from ..solvers.result import SolverResult
from ..solvers.solve import solve
from .layer import is_plain, known_activation, layer_problem
from .linear import Dense
from .shortcuts import with_linear_part_inverted


class InjectedTanh(nn.Module):
    """tanh(source(x) + scale·field(z)), where the field is linear or has one hidden layer."""

    def __init__(
        self, in_dim: int, state_dim: int, hidden_dim: int | None = None, scale: float = 1.0
    ) -> None:
        super().__init__()
        self.source, self.scale = nn.Linear(in_dim, state_dim), scale
        self.field: Any = (
            nn.Linear(state_dim, state_dim, bias=False)
            if hidden_dim is None
            else nn.Sequential(nn.Linear(state_dim, hidden_dim), nn.Tanh(), nn.Linear(hidden_dim, state_dim))
        )

    def forward(self, state: Tensor, inputs: Tensor) -> Tensor:
        return torch.tanh(self.source(inputs).add(self.field(state), alpha=self.scale))


def linear_field(transition: Any) -> Tensor | None:
    """A, if the transition is tanh(Az + Ux + b) and may be written out."""
    parts = (transition.source, transition.field) if is_plain(transition, InjectedTanh) else (None,)
    if not all(is_plain(part, nn.Linear) for part in parts) or transition.field.bias is not None:
        return None
    return transition.field.weight if transition.scale == 1 else transition.scale * transition.field.weight


def transition_problem(transition: Any, inputs: Tensor, start: Tensor) -> Problem:
    """z = transition(z, inputs), with the injection made once where the transition is ours."""
    if (matrix := linear_field(transition)) is None:
        return Problem(transition, start, (inputs,), 1)
    return replace(layer_problem(Dense(matrix), torch.tanh, transition.source(inputs), start, 1), start=start)


def solve_transition(transition: Any, problem: Problem, warm: bool, config: SolverConfig) -> SolverResult:
    """Solves the transition's `problem`. `warm` says that its start is the caller's guess."""
    matrix, tanh = linear_field(transition), known_activation(torch.tanh)
    if matrix is not None and tanh and not (config.follows_steps or is_transformed()):
        problem = with_linear_part_inverted(problem, matrix, tanh, warm)
    return solve(problem, config)
