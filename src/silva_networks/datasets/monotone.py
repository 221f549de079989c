"""A monotone equilibrium with a known solution."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..solvers.checks import check_counts
from .exact import Sampler, contraction_limit


@dataclass(frozen=True)
class SILVAMonotoneOperatorBatch:
    """A monotone teacher's weights, inputs and answers.

    equilibrium = relu(equilibrium·recurrentᵀ + inputs·sourceᵀ + bias), and target = equilibrium·readoutᵀ.

    Attributes:
        inputs: Shape (samples, in_dim).
        target: Shape (samples, out_dim).
        equilibrium: Shape (samples, state_dim).
        recurrent: Shape (state_dim, state_dim).
        source: Shape (state_dim, in_dim).
        bias: Shape (state_dim,).
        readout: Shape (out_dim, state_dim).

    Examples:
        >>> data = make_monotone_operator_dataset()
        >>> bool((data.equilibrium @ data.readout.T - data.target).abs().max() < 1e-4)
        True
    """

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
    """Inputs and targets of a teacher that a monotone model of margin 1 can represent exactly.

    Args:
        samples: The number of samples.
        in_dim: Features of each input.
        state_dim: Channels of the teacher's state.
        out_dim: Columns of the target.
        seed: Fixes the draws. The global random state is not touched.

    Returns:
        A `SILVAMonotoneOperatorBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_monotone_operator_dataset(samples=8).target.shape
        torch.Size([8, 2])
    """
    check_counts(samples=samples, in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
    draw = Sampler(seed)
    a = draw.weight(state_dim, state_dim)
    b = draw.weight(state_dim, state_dim)
    recurrent = b - b.T - a.T @ a
    recurrent *= 0.6 / torch.linalg.matrix_norm(recurrent, 2)
    source = draw.weight(state_dim, in_dim)
    readout = draw.weight(out_dim, state_dim)
    bias = 0.1 * draw.normal(state_dim)
    inputs = draw.normal(samples, in_dim)
    injection = inputs @ source.T + bias
    state = contraction_limit(lambda z: torch.relu(z @ recurrent.T + injection), injection, 0.6)
    fields = (inputs, state @ readout.T, state, recurrent, source, bias, readout)
    return SILVAMonotoneOperatorBatch(*(value.float() for value in fields))
