"""Averaging and sensitivity for z = σ(W z + b) when W's weighted ℓ∞ measure is under 1.

Such a W may have a large negative diagonal, which makes plain iteration overshoot. Averaging with
1/(1 − Wᵢᵢ) cancels it. σ's slopes lie between 0 and 1 throughout.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._torch.modes import is_exporting, largest
from ...operators.gate import can_bypass, runs_as_written
from ...operators.layer import RELU, Activation, known_activation, layer_problem
from ...operators.linear import Dense, FunctionMap, LinearMap, add_identity_, at_least_float32
from ...solvers.checks import check_shape
from ...solvers.problem import Iteration, Map, Problem
from .layers import SILVANonEuclideanDenseOperator, majorant, off_diagonal, weighted_measure


def prepare(operator: Any, injection: Tensor) -> Contraction:
    """The operator for one forward pass on states shaped like `injection`."""
    metric = operator.metric_weights()
    check_shape("source(inputs)", injection, "...", len(metric))
    if can_bypass(operator, SILVANonEuclideanDenseOperator, traceable=True):
        return DenseContraction(operator.matrix(), metric)
    if runs_as_written(operator):
        measure = torch.as_tensor(operator.weighted_matrix_measure())
    else:
        measure = metric.new_tensor(math.nan)
    if not is_exporting() and largest(measure) >= 1:
        raise ValueError(
            f"The operator's weighted matrix measure must be under 1; got {largest(measure):.3g}. "
            "Parameterise W so that its diagonal outweighs the rest of each row."
        )
    averaging = torch.as_tensor(operator.recommended_averaging()).detach()
    return Contraction(FunctionMap(operator, injection, False), metric.clone(), averaging, measure)


def _averaged(update: Map, alpha: float | Tensor) -> Map:
    return lambda z, *args: z + alpha * (update(z, *args) - z)


def on_its_iteration(problem: Problem) -> Problem:
    """The iteration as the problem's own map. SHINE needs Broyden's method on the map that is differentiated,
    and a large negative diagonal makes that slow on the plain one."""
    assert problem.iteration is not None
    iteration = problem.iteration()
    start = iteration.start.detach()
    return replace(problem, map=iteration.step, start=start, args=iteration.args, adjoint=None, linear=None)


class Contraction:
    """W, ready for one forward pass, known only through its products and its certificate.

    Attributes:
        metric: The diagonal of D.
        steps: An averaging that provably contracts: one number, or one a coordinate.
    """

    def __init__(self, weight: LinearMap, metric: Tensor, steps: Tensor, measure: Tensor | None) -> None:
        self.weight = weight
        self.metric = metric
        self.steps = steps
        self._measure = measure

    @property
    def is_certified(self) -> bool:
        if self._measure is None:
            return True
        return not is_exporting() and largest(self._measure) < 1

    def measure(self) -> Tensor:
        """μ∞(DWD⁻¹), or NaN if it is not known."""
        assert self._measure is not None
        return self._measure

    def weighted_response(self, forcing: Tensor) -> Tensor:
        """Bounds ‖DΔz‖∞ when |Δb| ≤ forcing."""
        return (self.metric * forcing).max() / (1 - self.measure().clamp(0, 1))

    def response(self, forcing: Tensor) -> Tensor:
        """Bounds each |Δzᵢ| when |Δb| ≤ forcing."""
        return self.weighted_response(forcing) / self.metric

    def problem(
        self, activation: Activation, offset: Tensor, z0: Tensor | None, averaging: float | None
    ) -> Problem:
        """The problem with its averaged iteration, forward and backward."""
        problem = layer_problem(self.weight, activation, offset, z0, int(offset.ndim > 1))

        def forward() -> Iteration:
            return Iteration(_averaged(problem.map, averaging or self.steps), problem.start, problem.args)

        def adjoint(backward: Problem, fz: Tensor) -> Problem:
            if problem.adjoint is not None:
                backward = problem.adjoint(backward, fz)
            iteration = Iteration(_averaged(backward.map, self.steps), backward.start, backward.args)
            return replace(backward, iteration=lambda: iteration)

        return replace(problem, iteration=forward, adjoint=adjoint, cost="cheap" if problem.trusted else None)


class DenseContraction(Contraction):
    """With W's entries at hand, each coordinate has its own step and its own bound."""

    def __init__(self, matrix: Tensor, metric: Tensor) -> None:
        self.matrix = matrix
        super().__init__(Dense(matrix), metric, 1 / (1 - matrix.detach().diagonal().clamp_max(0)), None)

    def measure(self) -> Tensor:
        return weighted_measure(self.matrix, self.metric)

    def response(self, forcing: Tensor) -> Tensor:
        # (1 − Wᵢᵢ)|Δzᵢ| ≤ Σⱼ|Wᵢⱼ||Δzⱼ| + |Δbᵢ| over j ≠ i, and that system's inverse is nonnegative.
        system = add_identity_(-majorant(at_least_float32(self.matrix)), 1)
        return torch.linalg.solve(system, forcing.to(system.dtype))

    def problem(
        self, activation: Activation, offset: Tensor, z0: Tensor | None, averaging: float | None
    ) -> Problem:
        """Where a coordinate's own equation can be solved, only W's off-diagonal part is iterated."""
        problem = super().problem(activation, offset, z0, averaging)
        known = known_activation(activation)
        if known is None or known.slope is None:
            return problem

        def forward() -> Iteration:
            scale = 1 / (1 - self.matrix.diagonal())
            rest = Dense(scale[:, None] * off_diagonal(self.matrix))
            scaled = scale * offset
            start = scaled.relu() if z0 is None else problem.start
            return Iteration(lambda z, b: rest.affine(z, b).relu_(), start, (scaled,))

        def adjoint(backward: Problem, fz: Tensor) -> Problem:
            assert problem.adjoint is not None
            backward = problem.adjoint(backward, fz)
            matrix = self.matrix.detach()
            rest = Dense(off_diagonal(matrix)).T
            g, slopes = backward.args
            scale = (1 - slopes * matrix.diagonal()).reciprocal_()  # v = scale·u.
            iteration = Iteration(
                lambda u, g, weights, scale: rest.affine(weights * u, g),
                g,
                (g, slopes * scale, scale),
                lambda u, g, weights, scale: scale * u,
            )
            return replace(backward, iteration=lambda: iteration)

        iteration = forward if known is RELU and averaging is None else problem.iteration
        return replace(problem, iteration=iteration, adjoint=adjoint)
