"""A monotone equilibrium with a known solution."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..solvers.checks import check_counts
from .exact import Sampler, contraction_limit


@dataclass(frozen=True)
class SILVAMonotoneOperatorBatch:
    """equilibrium = relu(equilibrium·recurrentᵀ + inputs·sourceᵀ + bias); target = equilibrium·readoutᵀ."""

    inputs: Tensor
    target: Tensor
    equilibrium: Tensor
    recurrent: Tensor
    source: Tensor
    bias: Tensor
    readout: Tensor


def make_monotone_operator_dataset(
    *, samples: int = 48, in_dim: int = 4, state_dim: int = 6, out_dim: int = 2, seed: int = 81
) -> SILVAMonotoneOperatorBatch:
    """Inputs and targets of a teacher that a monotone model of margin 1 can represent exactly."""
    check_counts(samples=samples, in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
    draw = Sampler(seed)
    a, b = draw.weight(state_dim, state_dim), draw.weight(state_dim, state_dim)
    recurrent = b - b.T - a.T @ a
    recurrent *= 0.6 / torch.linalg.matrix_norm(recurrent, 2)
    source, readout = draw.weight(state_dim, in_dim), draw.weight(out_dim, state_dim)
    bias, inputs = 0.1 * draw.normal(state_dim), draw.normal(samples, in_dim)
    injection = inputs @ source.T + bias
    state = contraction_limit(lambda z: torch.relu(z @ recurrent.T + injection), injection, 0.6)
    fields = (inputs, state @ readout.T, state, recurrent, source, bias, readout)
    return SILVAMonotoneOperatorBatch(*(value.float() for value in fields))
