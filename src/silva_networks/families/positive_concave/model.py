"""Positive-concave equilibria: z = σ(W₊z + x₊) (Gabor, Piotrowski and Cavalcante, 2024)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import is_transformed
from ...operators.convolution import Convolution, check_kernel_size
from ...operators.layer import (
    Activation,
    Elementwise,
    check_inputs,
    initial_state,
    is_plain,
    known_activation,
    layer_problem,
    nonnegative,
    pointwise,
)
from ...operators.linear import Dense, LinearMap
from ...operators.shortcuts import with_rank_one_start
from ...solvers.checks import check_choice, check_counts, check_number, check_shape
from ...solvers.config import SolverConfig, resolve_config
from ...solvers.problem import Problem
from ...solvers.solve import solve
from ..outputs import EquilibriumOutput, Lazy

_SPACE_AXES = {"linear": 0, "conv2d": 2}
_VARIANTS = {1: ("tanh", "softsign", "relu6"), 2: ("sigmoid",)}


def _positive_part(activation: Activation) -> Elementwise:
    """An odd activation has negative fixed points too, and an accelerated solver could settle on
    one. Without its negative half the map is the same on z ≥ 0 and has only the right one."""
    known = known_activation(activation)
    assert known is not None
    if activation in (F.relu6, torch.sigmoid):
        return known
    return Elementwise(lambda s: known.apply_(s.clamp_min_(0)), known.slope)


# Each activation with its upper bound.
_ACTIVATIONS = {
    "tanh": (_positive_part(torch.tanh), 1.0),
    "softsign": (_positive_part(F.softsign), 1.0),
    "relu6": (_positive_part(F.relu6), 6.0),
    "sigmoid": (_positive_part(torch.sigmoid), 1.0),
}


class SILVAPositiveConcaveTransition(nn.Module):
    """σ(W₊·state + injection), with W₊ a nonnegative matrix or convolution kernel.

    Args:
        operator: `linear`, or `conv2d` for states shaped (batch, state_dim, height, width).
        activation: `tanh`, `softsign`, `relu6` or `sigmoid`.
        weight_floor: Added to every weight.
        weight_parameterization: `softplus` of the raw weights; `projected`, their positive part; or
            `source_weight_norm`, its rows normalised and multiplied by a learned scale. With the last
            two, call `project_nonnegative_` after each optimiser step, or a weight that has turned
            negative gets no more gradient.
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
        check_choice("operator", operator, _SPACE_AXES)
        check_choice("activation", activation, _ACTIVATIONS)
        check_kernel_size(kernel_size)
        check_number("weight_floor", weight_floor, closed="low")
        parameterizations = ("softplus", "projected", "source_weight_norm")
        check_choice("weight_parameterization", weight_parameterization, parameterizations)
        if operator == "linear" and kernel_size != 3:
            raise ValueError(f"kernel_size={kernel_size} needs operator='conv2d'; got operator='linear'.")
        self.state_dim, self.operator, self.activation = state_dim, operator, activation
        self.kernel_size, self.weight_floor = kernel_size, weight_floor
        self.weight_parameterization = weight_parameterization
        weight = torch.empty(state_dim, state_dim, *[kernel_size] * _SPACE_AXES[operator])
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
        self._check("state", state)
        check_shape("injection", injection, *state.shape)
        activation, _ = _ACTIVATIONS[self.activation]
        return activation(_linear_map(self.positive_weight()).affine(state, injection))

    def _check(self, name: str, value: Tensor) -> None:
        if self.operator == "linear":
            check_shape(name, value, "...", self.state_dim)
        else:
            check_shape(name, value, "batch", self.state_dim, "height", "width")


def _row_norms(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.ndim)), keepdim=True)


def _linear_map(weight: Tensor) -> LinearMap:
    return Dense(weight) if weight.ndim == 2 else Convolution(weight)


@dataclass
class SILVAPositiveConcaveOutput(EquilibriumOutput):
    """Adds the least entry of the W₊ that was used, computed when read. It is NaN for a transition
    without `positive_weight()`."""

    minimum_weight: Lazy[Tensor]
    variant: int

    minimum_weight = Lazy()


class SILVAPositiveConcaveEquilibrium(nn.Module):
    """z = σ(W₊z + x₊), which has one positive solution however large W₊ is, followed by a readout.

    Args:
        variant: 1 injects x₊ = softplus(source(x), β=5) into `tanh` (the default), `softsign` or
            `relu6`. 2 injects ReLU(source(x)) into `sigmoid`.
        operator: `linear`, or `conv2d` for images; the default source and readout are then 1 × 1
            convolutions.
        transition: Called as `transition(state, injection)` in place of the default, which
            `activation`, `kernel_size` and `weight_parameterization` describe.
    """

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        out_dim: int,
        *,
        variant: int = 1,
        operator: str = "linear",
        activation: str | None = None,
        kernel_size: int = 3,
        weight_parameterization: str = "softplus",
        transition: nn.Module | None = None,
        source: nn.Module | None = None,
        readout: nn.Module | None = None,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__()
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        check_choice("variant", variant, _VARIANTS)
        check_choice("operator", operator, _SPACE_AXES)
        if transition is None:
            transition = SILVAPositiveConcaveTransition(
                state_dim,
                operator=operator,
                activation=_VARIANTS[variant][0] if activation is None else activation,
                kernel_size=kernel_size,
                weight_parameterization=weight_parameterization,
            )
        for name, value, default in (
            ("activation", activation, None),
            ("kernel_size", kernel_size, 3),
            ("weight_parameterization", weight_parameterization, "softplus"),
        ):
            if value not in (default, getattr(transition, name, default)):
                raise ValueError(f"{name} belongs to the default transition; set it on your own instead.")
        if isinstance(transition, SILVAPositiveConcaveTransition):
            check_choice(f"The activation of variant {variant}", transition.activation, _VARIANTS[variant])
            if operator != "linear":
                check_choice("The transition's operator", transition.operator, (operator,))
            operator = transition.operator
        self.in_dim, self.state_dim, self.out_dim, self.variant = in_dim, state_dim, out_dim, variant
        self.transition: Any = transition
        self.source = pointwise(in_dim, state_dim, _SPACE_AXES[operator]) if source is None else source
        self.readout = pointwise(state_dim, out_dim, _SPACE_AXES[operator]) if readout is None else readout
        self.config = resolve_config(config)

    def project_nonnegative_(self) -> None:
        """Call it after each optimiser step if the weights are `projected` or `source_weight_norm`."""
        if not hasattr(self.transition, "project_nonnegative_"):
            raise TypeError(f"The transition, {type(self.transition).__name__}, has no project_nonnegative_.")
        self.transition.project_nonnegative_()

    def forward(self, inputs: Tensor, *, z0: Tensor | None = None, return_result: bool = False) -> Any:
        check_inputs(self.source, inputs)
        injection = F.softplus(self.source(inputs), 5) if self.variant == 1 else self.source(inputs).relu()
        transition, batch_dims = self.transition, int(injection.ndim > 1)
        if is_plain(transition, SILVAPositiveConcaveTransition):
            transition._check("source(inputs)", injection)
            weight = transition.positive_weight()
            problem = self._problem(weight, injection, z0, batch_dims)
        else:
            weight = getattr(transition, "positive_weight", lambda: injection.new_tensor(math.nan))()
            problem = Problem(transition, initial_state(z0, injection), (injection,), batch_dims)
        result = solve(problem, self.config)
        output = self.readout(result.z)
        if not return_result:
            return output
        minimum: Any = partial(torch.min, weight.detach().clone())
        return SILVAPositiveConcaveOutput(output, result.z, result, minimum, self.variant)

    def _problem(self, weight: Tensor, injection: Tensor, z0: Tensor | None, batch_dims: int) -> Problem:
        """It starts from above. Near zero the map may be expanding, which points an accelerator the
        wrong way, and zero itself is a spurious fixed point once softplus underflows."""
        activation, ceiling = _ACTIVATIONS[self.transition.activation]
        problem = layer_problem(_linear_map(weight), activation, injection, z0, batch_dims)
        if z0 is None and weight.ndim == 2 and not (self.config.follows_steps or is_transformed()):
            return with_rank_one_start(problem, weight, activation, ceiling)
        if z0 is None or self.config.solver not in ("auto", "picard"):
            return replace(problem, start=problem.start.masked_fill(problem.start <= 0, ceiling))
        return problem
