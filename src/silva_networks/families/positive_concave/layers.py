"""The positive-concave map: a nonnegative matrix or kernel, and a concave, bounded activation."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...operators.convolution import Convolution, check_kernel_size
from ...operators.layer import Activation, Elementwise, known_activation, nonnegative
from ...operators.linear import Dense, LinearMap
from ...solvers.checks import check_choice, check_counts, check_number, check_shape

SPACE_AXES = {"linear": 0, "conv2d": 2}


def _positive_part(activation: Activation) -> Elementwise:
    """The activation without its negative half, which changes nothing on z ≥ 0.

    An odd activation has negative fixed points too, and an accelerated solver could settle on one.
    """
    known = known_activation(activation)
    assert known is not None
    if activation in (F.relu6, torch.sigmoid):
        return known
    return Elementwise(lambda s: known.apply_(s.clamp_min_(0)), known.slope)


# Each activation with its upper bound.
ACTIVATIONS = {
    "tanh": (_positive_part(torch.tanh), 1.0),
    "softsign": (_positive_part(F.softsign), 1.0),
    "relu6": (_positive_part(F.relu6), 6.0),
    "sigmoid": (_positive_part(torch.sigmoid), 1.0),
}


class SILVAPositiveConcaveTransition(nn.Module):
    """σ(W₊·state + injection), with W₊ a nonnegative matrix or convolution kernel.

    Args:
        state_dim: Features, or channels, of the state.
        operator: `linear`, or `conv2d` for states shaped (batch, state_dim, height, width).
        activation: `tanh`, `softsign`, `relu6` or `sigmoid`.
        kernel_size: The side of the square kernel of `conv2d`. It must be odd.
        weight_floor: Added to every weight.
        weight_parameterization: `softplus` of the raw weights; `projected`, their positive part; or
            `source_weight_norm`, its rows normalised and multiplied by a learned scale. With the last
            two, call `project_nonnegative_` after each optimiser step, or a weight that has turned
            negative gets no more gradient.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> transition = SILVAPositiveConcaveTransition(4, activation="softsign")
        >>> bool((transition(torch.rand(2, 4), torch.rand(2, 4)) > 0).all())
        True
    """

    def __init__(
        self,
        state_dim: int,
        *,
        operator: str = "linear",
        activation: str = "tanh",
        kernel_size: int = 3,
        weight_floor: float = 1e-8,
        weight_parameterization: str = "softplus",
    ) -> None:
        super().__init__()
        check_counts(state_dim=state_dim)
        check_choice("operator", operator, SPACE_AXES)
        check_choice("activation", activation, ACTIVATIONS)
        check_kernel_size(kernel_size)
        check_number("weight_floor", weight_floor, closed="low")
        parameterizations = ("softplus", "projected", "source_weight_norm")
        check_choice("weight_parameterization", weight_parameterization, parameterizations)
        if operator == "linear" and kernel_size != 3:
            raise ValueError(f"kernel_size={kernel_size} needs operator='conv2d'; got operator='linear'.")
        self.state_dim = state_dim
        self.operator = operator
        self.activation = activation
        self.kernel_size = kernel_size
        self.weight_floor = weight_floor
        self.weight_parameterization = weight_parameterization
        weight = torch.empty(state_dim, state_dim, *[kernel_size] * SPACE_AXES[operator])
        weight.uniform_(0.1, 0.9).div_(weight[0].numel())  # Rows sum to a half, so that σ is not saturated.
        self.raw_weight = nn.Parameter(
            weight.expm1().log() if weight_parameterization == "softplus" else weight
        )
        if weight_parameterization == "source_weight_norm":
            self.weight_scale = nn.Parameter(_row_norms(weight))

    def positive_weight(self) -> Tensor:
        """W₊, whatever the raw weights."""
        if self.weight_parameterization == "softplus":
            return F.softplus(self.raw_weight) + self.weight_floor
        weight = nonnegative(self.raw_weight)
        if self.weight_parameterization == "source_weight_norm":
            norms = _row_norms(weight).clamp_min(torch.finfo(weight.dtype).eps)
            weight = weight * (nonnegative(self.weight_scale) / norms)
        return weight + self.weight_floor

    @torch.no_grad()
    def project_nonnegative_(self) -> None:
        """Raise negative stored weights to zero. W₊ does not change; softplus needs no projection."""
        if self.weight_parameterization != "softplus":
            for parameter in self.parameters():
                parameter.clamp_min_(0)

    def forward(self, state: Tensor, injection: Tensor) -> Tensor:
        """One step. `injection` is nonnegative, and it and the result are shaped like `state`."""
        self._check("state", state)
        check_shape("injection", injection, *state.shape)
        activation, _ = ACTIVATIONS[self.activation]
        return activation(linear_map(self.positive_weight()).affine(state, injection))

    def _check(self, name: str, value: Tensor) -> None:
        if self.operator == "linear":
            check_shape(name, value, "...", self.state_dim)
        else:
            check_shape(name, value, "batch", self.state_dim, "height", "width")


def _row_norms(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.ndim)), keepdim=True)


def linear_map(weight: Tensor) -> LinearMap:
    return Dense(weight) if weight.ndim == 2 else Convolution(weight)
