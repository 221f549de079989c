"""Operator splitting for z = prox(W z + b) when I − W is strongly monotone.

With V = ((1 + α)I − αW)⁻¹ and the residual R(s) = W prox(s) + b − s of the pre-activation s,
forward-backward moves by αR and Peaceman-Rachford by 2αVR. Neither moves the fixed point, whatever
the prox and the step. The backward problem v = Wᵀ(prox′ v) + g has the same form, with v for s.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..solvers.problem import UNKNOWN_GAIN, Iteration, Map, Problem
from .layer import RELU, Activation, known_activation, layer_problem
from .linear import LinearMap, operator_gain, operator_norm, probe

SPLITTINGS = ("auto", "forward_backward", "peaceman_rachford")


_NORM_SAFETY = 1.1  # Power iteration approaches a norm from below.


@dataclass
class MonotoneOperator:
    """W, ready for one forward pass. Write I − W = mI + K; K's symmetric part is semidefinite.

    Attributes:
        margin: m > 0.
        reflection: For a step α, the map 2V − I.
        like: A tensor that W accepts, as small as it may be.
        setup_steps: The cost of building the reflection, in applications of W.
        exact: Whether the reflection is exact. If not, it is applied to residuals alone, where its
            error cannot move the fixed point; the state must then be one coupled system.
    """

    weight: LinearMap
    margin: float
    reflection: Callable[[float], LinearMap]
    like: Tensor
    setup_steps: float = 0.0
    exact: bool = True

    @cached_property
    def typical(self) -> Any:
        """K's root mean square singular value, from one probe. An export cannot read a number, so it
        gets a tensor, or a guess where its steps need a number."""
        if torch.compiler.is_exporting():
            return self._rest(self.weight, probe(self.like)).norm() if self.exact else 4 * self.margin
        return operator_gain(partial(self._rest, self.weight), self.like)

    @cached_property
    def spread(self) -> float:
        """‖K‖₂, or a little more."""
        forward, transpose = (partial(self._rest, weight) for weight in (self.weight, self.weight.T))
        return _NORM_SAFETY * operator_norm(forward, transpose, self.like)

    def _rest(self, weight: LinearMap, z: Tensor) -> Tensor:
        return weight(z).add(z, alpha=self.margin - 1)

    def forward_backward(self) -> tuple[float, float]:
        """The step with the best proven contraction factor, and that factor."""
        ratio = self.margin / (self.margin + self.spread)
        general = (ratio**2 / self.margin, math.sqrt(1 - ratio**2))
        return min(general, (1 / self.margin, self.spread / self.margin), key=lambda pair: pair[1])

    def peaceman_rachford(self) -> tuple[float, float]:
        """Every step converges, so this is one that is typically fast, and its typical factor."""
        root = (1 + 2 * self.typical / self.margin) ** 0.5
        return 1 / (self.margin * root), (root - 1) / (root + 1)

    def choose(self, splitting: str) -> str:
        if torch.compiler.is_exporting():  # Any step converges, so no norm need be read.
            return "peaceman_rachford"
        if splitting != "auto":
            return splitting
        # Forward-backward saves the set-up, which pays only if it contracts fast.
        worthwhile = 1e-5 ** (1 / (10 + self.setup_steps / 2))
        if self.typical < worthwhile * self.margin and self.forward_backward()[1] < worthwhile:
            return "forward_backward"
        return "peaceman_rachford"


def monotone_problem(
    operator: MonotoneOperator,
    prox: Activation,
    offset: Tensor,
    z0: Tensor | None,
    batch_dims: int,
    splitting: str,
    step_size: float | None,
) -> Problem:
    """The problem with its splitting (not `auto`), forward and backward."""
    weight = operator.weight
    problem = layer_problem(weight, prox, offset, z0, batch_dims)
    relu, reflecting = known_activation(prox) is RELU, splitting == "peaceman_rachford"
    alpha, rate = operator.peaceman_rachford() if reflecting else (operator.forward_backward()[0], None)
    if step_size is not None:
        alpha, rate = step_size, None
    elif reflecting and not relu:  # Only at α = 1 is a general prox its own scaled prox.
        alpha, rate = 1.0, None
    reflection: LinearMap | None = None

    def update(s: Tensor, b: Tensor) -> Tensor:
        return weight.affine(prox(s), b)

    def forward() -> Iteration:
        nonlocal reflection
        reflection = operator.reflection(alpha) if reflecting else None
        s = offset if z0 is None else weight.affine(problem.start, offset)
        if not relu:
            return Iteration(_relaxed(update, reflection, alpha), s, (offset,), lambda s, b: prox(s))
        start = alpha * s if z0 is None else torch.lerp(problem.start, s, alpha)
        if reflection is None:
            return Iteration(
                lambda z, b: torch.lerp(z, weight.affine(z, b), alpha).relu_(), start.relu(), (offset,)
            )
        if not operator.exact:
            step = _reflected(update, reflection, alpha, lambda u: F.leaky_relu(u, 1 / alpha))
            return Iteration(step, start, (offset,), lambda u, b: u.relu())
        reflect = reflection.affine  # For ReLU, 2·prox(u) − u is |u|.
        constant = alpha * reflect(offset, offset)
        return Iteration(
            lambda u, c: reflect(u.abs(), c),
            start,
            (constant,),
            lambda u, c: u.relu(),
            rate if z0 is None else None,
        )

    def adjoint(backward: Problem, image: Tensor) -> Problem:
        if problem.adjoint is not None:
            backward = problem.adjoint(backward, image)
        if reflecting and reflection is None:
            return backward
        transposed, g = reflection and reflection.T, backward.start
        if not relu or transposed is None:
            step = _relaxed(backward.map, transposed, alpha)
            return replace(backward, iteration=lambda: Iteration(step, g, backward.args))
        # Here u = αv + (1 − α)·prox′ v, and the reflection of u is ±u.
        if not operator.exact:
            scale = image.sign().mul_(1 - 1 / alpha).add_(1 / alpha)
            step = _reflected(backward.map, transposed, alpha, scale.mul)
            iteration = Iteration(step, g / scale, backward.args, lambda u, *_: scale * u)
            return replace(backward, iteration=lambda: iteration)
        sign = image.sign().mul_(2).sub_(1)
        iteration = Iteration(
            lambda u, c, sign: transposed.affine(sign * u, c),
            alpha * g,
            (alpha * transposed.affine(g, g), sign),
            lambda u, c, sign: torch.addcmul(u * ((1 + 1 / alpha) / 2), u, sign, value=(1 - 1 / alpha) / 2),
            rate,
        )
        return replace(backward, iteration=lambda: iteration, trusted=weight.trusted)

    gain = UNKNOWN_GAIN if torch.compiler.is_exporting() else operator.margin + 4 * operator.typical
    return replace(
        problem, iteration=forward, adjoint=adjoint, gain=gain, cost="cheap" if weight.trusted else None
    )


def _relaxed(update: Map, reflection: LinearMap | None, alpha: float) -> Map:
    def step(s: Tensor, *args: Tensor) -> Tensor:
        residual = update(s, *args) - s
        move = residual if reflection is None else reflection.affine(residual, residual)
        return s.add(move, alpha=min(alpha, 1.0))

    return step


def _reflected(update: Map, reflection: LinearMap, alpha: float, preactivation: Activation) -> Map:
    """Peaceman-Rachford in its own variable u, as a move along the residual."""

    def step(u: Tensor, *args: Tensor) -> Tensor:
        s = preactivation(u)
        residual = update(s, *args) - s
        return u.add(reflection.affine(residual, residual), alpha=alpha)

    return step
