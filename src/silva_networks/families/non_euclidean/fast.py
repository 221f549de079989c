"""Averaging and sensitivity for z = σ(W z + b) when W's weighted ℓ∞ measure is under 1.

Such a W may have a large negative diagonal, which makes plain iteration overshoot. Averaging with
1/(1 − Wᵢᵢ) cancels it. σ's slopes lie between 0 and 1 throughout.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..._torch.modes import largest
from ...operators.layer import RELU, Activation, known_activation, layer_problem
from ...operators.linear import Dense, LinearMap, add_identity_, at_least_float32
from ...solvers.problem import UNKNOWN_GAIN, Iteration, Map, Problem


def _majorant(matrix: Tensor) -> Tensor:
    """The diagonal with its sign, and the rest in absolute value."""
    return _off_diagonal(matrix).abs() + matrix.diagonal().diag()


def _off_diagonal(matrix: Tensor) -> Tensor:
    return matrix - matrix.diagonal().diag()


def weighted_measure(matrix: Tensor, metric: Tensor) -> Tensor:
    """μ∞(DWD⁻¹) for D = diag(metric)."""
    return (metric * (_majorant(matrix) / metric).sum(1)).max()


def _averaged(update: Map, alpha: float | Tensor) -> Map:
    return lambda z, *args: z + alpha * (update(z, *args) - z)


class Contraction:
    """W, ready for one forward pass, known only through its products and its certificate.

    Attributes:
        metric: The diagonal of D.
        steps: An averaging that provably contracts: one number, or one a coordinate.
    """

    def __init__(self, weight: LinearMap, metric: Tensor, steps: Tensor, measure: Tensor | None) -> None:
        self.weight, self.metric, self.steps, self._measure = weight, metric, steps, measure

    def measure(self) -> Tensor:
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

        def adjoint(backward: Problem, image: Tensor) -> Problem:
            if problem.adjoint is not None:
                backward = problem.adjoint(backward, image)
            iteration = Iteration(_averaged(backward.map, self.steps), backward.start, backward.args)
            return replace(backward, iteration=lambda: iteration)

        gain = UNKNOWN_GAIN if torch.compiler.is_exporting() else 2 * largest(1 / self.steps)
        return replace(
            problem, iteration=forward, adjoint=adjoint, gain=gain, cost="cheap" if problem.trusted else None
        )


class DenseContraction(Contraction):
    """With W's entries at hand, each coordinate has its own step and its own bound."""

    def __init__(self, matrix: Tensor, metric: Tensor) -> None:
        self.matrix = matrix
        super().__init__(Dense(matrix), metric, 1 / (1 - matrix.detach().diagonal().clamp_max(0)), None)

    def measure(self) -> Tensor:
        return weighted_measure(self.matrix, self.metric)

    def response(self, forcing: Tensor) -> Tensor:
        # (1 − Wᵢᵢ)|Δzᵢ| ≤ Σⱼ|Wᵢⱼ||Δzⱼ| + |Δbᵢ| over j ≠ i, and that system's inverse is nonnegative.
        system = add_identity_(-_majorant(at_least_float32(self.matrix)), 1)
        return torch.linalg.solve(system, forcing.to(system.dtype))

    def problem(
        self, activation: Activation, offset: Tensor, z0: Tensor | None, averaging: float | None
    ) -> Problem:
        """Where a coordinate's own equation can be solved, only W's off-diagonal part is iterated."""
        problem, known = super().problem(activation, offset, z0, averaging), known_activation(activation)
        if known is None or (slope := known.slope) is None:
            return problem

        def forward() -> Iteration:
            scale = 1 / (1 - self.matrix.diagonal())
            rest, scaled = Dense(scale[:, None] * _off_diagonal(self.matrix)), scale * offset
            start = scaled.relu() if z0 is None else problem.start
            return Iteration(lambda z, b: rest.affine(z, b).relu_(), start, (scaled,))

        def adjoint(backward: Problem, image: Tensor) -> Problem:
            assert problem.adjoint is not None
            backward, matrix = problem.adjoint(backward, image), self.matrix.detach()
            rest, g, slopes = Dense(_off_diagonal(matrix)).T, backward.start, slope(image)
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
