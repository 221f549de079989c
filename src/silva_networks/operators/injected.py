"""The default transition of the homotopy and physics-informed families."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..solvers.config import SolverConfig
from ..solvers.problem import Problem
from .gate import can_bypass, can_skip_steps
from .layer import known_activation, layer_problem
from .linear import Dense
from .shortcuts import with_linear_part_inverted


class InjectedTanh(nn.Module):
    """tanh(source(x) + scale·field(z)), where the field is linear or has one hidden layer."""

    def __init__(
        self, in_dim: int, state_dim: int, hidden_dim: int | None = None, scale: float = 1.0
    ) -> None:
        super().__init__()
        self.source = nn.Linear(in_dim, state_dim)
        self.scale = scale
        self.field: Any = (
            nn.Linear(state_dim, state_dim, bias=False)
            if hidden_dim is None
            else nn.Sequential(nn.Linear(state_dim, hidden_dim), nn.Tanh(), nn.Linear(hidden_dim, state_dim))
        )

    def forward(self, state: Tensor, inputs: Tensor) -> Tensor:
        return torch.tanh(self.source(inputs).add(self.field(state), alpha=self.scale))


def linear_field(transition: Any) -> Tensor | None:
    """A, if the transition is tanh(Az + Ux + b) and may be written out."""
    linear = (
        can_bypass(transition, InjectedTanh, recurse=False, traceable=True)
        and can_bypass(transition.source, nn.Linear, traceable=True)
        and can_bypass(transition.field, nn.Linear, traceable=True)
    )
    if not linear or transition.field.bias is not None:
        return None
    return transition.field.weight if transition.scale == 1 else transition.scale * transition.field.weight


def transition_problem(transition: Any, inputs: Tensor, start: Tensor) -> Problem:
    """z = transition(z, inputs), where a linear transition's injection is computed once."""
    if (matrix := linear_field(transition)) is None:
        return Problem(transition, start, (inputs,), 1)
    return replace(layer_problem(Dense(matrix), torch.tanh, transition.source(inputs), start, 1), start=start)


def preconditioned(problem: Problem, transition: Any, warm: bool, config: SolverConfig) -> Problem:
    """A `transition_problem`, with faster steps if it has any. `warm` says that its start is the user's."""
    matrix = linear_field(transition)
    tanh = known_activation(torch.tanh)
    if matrix is None or tanh is None or not can_skip_steps(config):
        return problem
    return with_linear_part_inverted(problem, matrix, tanh, warm)
