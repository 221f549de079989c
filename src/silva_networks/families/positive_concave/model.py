"""Positive-concave equilibria: z = σ(W₊z + x₊) (Gabor, Piotrowski and Cavalcante, 2024)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...operators.gate import can_bypass, can_skip_steps, is_unmodified, runs_as_written
from ...operators.layer import check_inputs, initial_state, layer_problem, pointwise
from ...solvers.checks import check_choice, check_counts
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ..base import EquilibriumModule
from ..outputs import EquilibriumOutput
from .fast import with_rank_one_start
from .layers import ACTIVATIONS, SPACE_AXES, SILVAPositiveConcaveTransition, linear_map

_VARIANTS = {1: ("tanh", "softsign", "relu6"), 2: ("sigmoid",)}
_NEAR_ZERO = 1e-3


@dataclass
class SILVAPositiveConcaveOutput(EquilibriumOutput):
    """A positive-concave model's `output`, `state` and `solver_result`, with its certificate.

    Attributes:
        minimum_weight: The least entry of the W₊ that was used. It is NaN for a
            transition without `positive_weight()`, and if a hook or a subclass may have changed it.
        variant: The model's.

    Examples:
        >>> result = SILVAPositiveConcaveEquilibrium(3, 8, 2)(torch.randn(5, 3), return_result=True)
        >>> bool(result.minimum_weight > 0)
        True
    """

    minimum_weight: Tensor
    variant: int


class SILVAPositiveConcaveEquilibrium(EquilibriumModule):
    """z = σ(W₊z + x₊), which has one positive solution however large W₊ is, followed by a readout.

    Args:
        in_dim: Features, or channels, of the inputs.
        state_dim: Those of the state z.
        out_dim: Those of the output.
        variant: 1 injects x₊ = softplus(source(x), β=5), and 2 injects ReLU(source(x)).
        operator: `linear`, or `conv2d` for images; the default source and readout are then 1 × 1
            convolutions.
        activation: σ. For variant 1, `tanh` (the default), `softsign` or `relu6`; for 2, `sigmoid`.
        kernel_size: The side of the square kernel of `conv2d`. It must be odd.
        weight_parameterization: How W₊ is kept nonnegative; see `SILVAPositiveConcaveTransition`.
        transition: The map, called as `transition(state, injection)`. By default it is the
            `SILVAPositiveConcaveTransition` that the four arguments above describe.
        source: Maps the inputs to the state's shape. It is linear by default.
        readout: Maps the state to the output. It is linear by default.
        config: How to solve, and how to differentiate.

    Raises:
        ValueError: An argument is out of range, or disagrees with the given `transition`.

    Examples:
        >>> model = SILVAPositiveConcaveEquilibrium(3, 8, 2, variant=2, operator="conv2d")
        >>> model(torch.randn(1, 3, 6, 5)).shape
        torch.Size([1, 2, 6, 5])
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
        super().__init__(config)
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        check_choice("variant", variant, _VARIANTS)
        check_choice("operator", operator, SPACE_AXES)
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
        self.in_dim = in_dim
        self.state_dim = state_dim
        self.out_dim = out_dim
        self.variant = variant
        self.transition: Any = transition
        self.source = pointwise(in_dim, state_dim, SPACE_AXES[operator]) if source is None else source
        self.readout = pointwise(state_dim, out_dim, SPACE_AXES[operator]) if readout is None else readout

    def project_nonnegative_(self) -> None:
        """Call it after each optimiser step if the weights are `projected` or `source_weight_norm`."""
        if not hasattr(self.transition, "project_nonnegative_"):
            raise TypeError(f"The transition, {type(self.transition).__name__}, has no project_nonnegative_.")
        self.transition.project_nonnegative_()

    @overload
    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, return_result: Literal[False] = False
    ) -> Tensor: ...

    @overload
    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, return_result: Literal[True]
    ) -> SILVAPositiveConcaveOutput: ...

    @overload
    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, return_result: bool
    ) -> Tensor | SILVAPositiveConcaveOutput: ...

    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, return_result: bool = False
    ) -> Tensor | SILVAPositiveConcaveOutput:
        """Solves for the equilibrium of each sample, and reads it out.

        Args:
            inputs: Shaped (..., in_dim), or (batch, in_dim, height, width) for a convolution.
            z0: Where to start, shaped like `source(inputs)`. Entries under 0.001 start at σ's
                upper bound instead.
            return_result: Whether to return the state and the record of the solve too.

        Returns:
            `readout(z)`, or with `return_result` a `SILVAPositiveConcaveOutput`.

        Raises:
            ValueError: A shape is wrong.
            ConvergenceError: The solve failed. The backward pass raises it likewise.
        """
        check_inputs(self.source, inputs)
        injection = F.softplus(self.source(inputs), 5) if self.variant == 1 else self.source(inputs).relu()
        result = self.solve(self._problem(injection, z0))
        output = self.readout(result.z)
        if not return_result:
            return output
        return SILVAPositiveConcaveOutput(output, result.z, result, self._certificate(output), self.variant)

    def _problem(self, injection: Tensor, z0: Tensor | None) -> Problem:
        transition = self.transition
        batch_dims = int(injection.ndim > 1)
        is_ours = isinstance(transition, SILVAPositiveConcaveTransition)
        activation, ceiling = ACTIVATIONS[transition.activation if is_ours else "tanh"]
        # Start from above. Near zero the map may be expanding, which points an accelerator the wrong
        # way, and zero itself is a spurious fixed point once softplus underflows.
        start = initial_state(z0, injection)
        start = start.masked_fill(start < _NEAR_ZERO, ceiling)
        if not can_bypass(transition, SILVAPositiveConcaveTransition, traceable=True):
            return Problem(transition, start, (injection,), batch_dims)
        transition._check("source(inputs)", injection)
        weight = transition.positive_weight()
        problem = layer_problem(linear_map(weight), activation, injection, start, batch_dims)
        if z0 is None and weight.ndim == 2 and can_skip_steps(self.config):
            return with_rank_one_start(problem, weight, activation, ceiling)
        return problem

    @torch.no_grad()
    def _certificate(self, like: Tensor) -> Tensor:
        transition = self.transition
        if isinstance(transition, SILVAPositiveConcaveTransition):
            known = is_unmodified(transition, SILVAPositiveConcaveTransition)
        else:
            known = hasattr(transition, "positive_weight") and runs_as_written(transition)
        return transition.positive_weight().min() if known else like.new_tensor(math.nan)
