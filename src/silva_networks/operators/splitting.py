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

from .._torch.modes import is_exporting
from ..solvers.problem import Iteration, Map, Problem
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
            error cannot move the fixed point.
    """

    weight: LinearMap
    margin: float
    reflection: Callable[[float], LinearMap]
    like: Tensor
    setup_steps: float = 0.0
    exact: bool = True

    @cached_property
    def typical(self) -> Any:
        """K's root mean square singular value, estimated from one product.

        An export cannot read a number. It gets a tensor, or a guess where the steps need a number.
        """
        if is_exporting():
            return self._rest(self.weight, probe(self.like)).norm() if self.exact else 4 * self.margin
        return operator_gain(partial(self._rest, self.weight), self.like)

    @cached_property
    def spread(self) -> float:
        """‖K‖₂, or a little more."""
        forward = partial(self._rest, self.weight)
        transpose = partial(self._rest, self.weight.T)
        return _NORM_SAFETY * operator_norm(forward, transpose, self.like)

    def _rest(self, weight: LinearMap, z: Tensor) -> Tensor:
        """−K z."""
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
        """The splitting that runs when the user asks for `splitting`."""
        if is_exporting():  # Any step converges, so no norm need be read.
            return "peaceman_rachford"
        if splitting != "auto":
            return splitting
        # Forward-backward saves the set-up, which pays only if it contracts fast.
        worthwhile = 1e-5 ** (1 / (10 + self.setup_steps / 2))
        # The norm takes many products, and is seldom under one and a half times the typical gain.
        if 1.5 * self.typical < worthwhile * self.margin and self.forward_backward()[1] < worthwhile:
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
    """z = prox(W z + offset), to be solved by `splitting` (not `auto`) forward and backward."""
    problem = layer_problem(operator.weight, prox, offset, z0, batch_dims)
    steps = _Splitting(operator, prox, splitting == "peaceman_rachford", step_size)

    def adjoint(backward: Problem, fz: Tensor) -> Problem:
        return steps.backward(problem.adjoint(backward, fz) if problem.adjoint else backward, fz)

    return replace(
        problem,
        iteration=partial(steps.forward, offset, None if z0 is None else problem.start),
        adjoint=adjoint,
        cost="cheap" if operator.weight.trusted else None,
    )


class _Splitting:
    """The iterations of one forward pass and its backward pass, which share the reflection.

    Any prox is iterated in the pre-activation s. ReLU is its own scaled prox, so it is iterated in the
    splitting's usual variable u, where any step is allowed and costs one product.
    """

    def __init__(
        self, operator: MonotoneOperator, prox: Activation, reflects: bool, step_size: float | None
    ) -> None:
        self.operator = operator
        self.prox = prox
        self.reflects = reflects
        self.is_relu = known_activation(prox) is RELU
        self.reflection: LinearMap | None = None
        self.rate: float | None = None
        if step_size is not None:
            self.alpha = step_size
        elif not reflects:
            self.alpha = operator.forward_backward()[0]
        elif self.is_relu:
            self.alpha, self.rate = operator.peaceman_rachford()
        else:
            self.alpha = 1.0

    def forward(self, offset: Tensor, z0: Tensor | None) -> Iteration:
        affine = self.operator.weight.affine
        alpha = self.alpha
        reflection = self.reflection = self.operator.reflection(alpha) if self.reflects else None

        def update(s: Tensor, b: Tensor) -> Tensor:
            return affine(self.prox(s), b)

        s = offset if z0 is None else affine(z0, offset)
        if not self.is_relu:
            return Iteration(_relaxed(update, reflection, alpha), s, (offset,), lambda s, b: self.prox(s))
        start = alpha * s if z0 is None else torch.lerp(z0, s, alpha)
        if reflection is None:
            return Iteration(lambda z, b: torch.lerp(z, affine(z, b), alpha).relu_(), start.relu(), (offset,))
        if not self.operator.exact:
            move = partial(_reflect_residual, update, reflection, alpha)
            return Iteration(
                lambda u, b: move(u, F.leaky_relu(u, 1 / alpha), b), start, (offset,), lambda u, b: u.relu()
            )
        return Iteration(
            lambda u, c: reflection.affine(u.abs(), c),  # For ReLU, 2·prox(u) − u is |u|.
            start,
            (alpha * reflection.affine(offset, offset),),
            lambda u, c: u.relu(),
            self.rate if z0 is None else None,
        )

    def backward(self, backward: Problem, fz: Tensor) -> Problem:
        if self.reflects and self.reflection is None:  # The engine did not use the forward iteration.
            return backward
        transposed = self.reflection and self.reflection.T
        alpha = self.alpha
        g = backward.start
        # For ReLU, u = αv + (1 − α)·prox′ v, and the reflection of u is ±u.
        if not self.is_relu or transposed is None:
            iteration = Iteration(_relaxed(backward.map, transposed, alpha), g, backward.args)
        elif not self.operator.exact:
            move = partial(_reflect_residual, backward.map, transposed, alpha)
            scale = fz.sign().mul_(1 - 1 / alpha).add_(1 / alpha)
            iteration = Iteration(
                lambda u, scale, *args: move(u, scale * u, *args),
                g / scale,
                (scale, *backward.args),
                lambda u, scale, *args: scale * u,
            )
        else:
            iteration = Iteration(
                lambda u, c, sign: transposed.affine(sign * u, c),
                alpha * g,
                (alpha * transposed.affine(g, g), fz.sign().mul_(2).sub_(1)),
                lambda u, c, sign: torch.addcmul(u * (0.5 + 0.5 / alpha), u, sign, value=0.5 - 0.5 / alpha),
                self.rate,
            )
            backward = replace(backward, trusted=self.operator.weight.trusted)
        return replace(backward, iteration=lambda: iteration)


def _relaxed(update: Map, reflection: LinearMap | None, alpha: float) -> Map:
    """A step of the pre-activation: forward-backward's, or with a reflection Peaceman-Rachford's."""

    def step(s: Tensor, *args: Tensor) -> Tensor:
        residual = update(s, *args) - s
        move = residual if reflection is None else reflection.affine(residual, residual)
        return s.add(move, alpha=min(alpha, 1.0))

    return step


def _reflect_residual(
    update: Map, reflection: LinearMap, alpha: float, u: Tensor, s: Tensor, *args: Tensor
) -> Tensor:
    """Peaceman-Rachford's step of u, whose pre-activation is s, as a move along the residual."""
    residual = update(s, *args) - s
    return u.add(reflection.affine(residual, residual), alpha=alpha)
