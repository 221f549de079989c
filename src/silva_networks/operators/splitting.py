"""Operator splitting for z = prox(W z + b) when I − W is strongly monotone.

With V = ((1 + α)I − αW)⁻¹ and the residual R(s) = W prox(s) + b − s of the pre-activation s,
forward-backward moves by αR and Peaceman-Rachford by 2αVR. Neither moves the fixed point, whatever
the prox and the step. The backward problem v = Wᵀ(prox′ v) + g has the same form, with v for s.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..solvers.problem import Iteration, Map, Problem
from .layer import RELU, Activation, known_activation, layer_problem
from .linear import LinearMap

SPLITTINGS = ("auto", "forward_backward", "peaceman_rachford")


@dataclass(frozen=True)
class MonotoneOperator:
    """W, ready for one forward pass.

    Attributes:
        margin: m > 0 with (I − W) + (I − W)ᵀ ⪰ 2mI.
        norm: ‖I − W‖₂, or a little more.
        reflection: For a step α, the map 2V − I.
        spread: ‖W − (1 − m)I‖₂ likewise, if known. It allows a longer forward-backward step.
        setup_steps: The cost of building the reflection, in applications of W.
    """

    weight: LinearMap
    margin: float
    norm: float
    reflection: Callable[[float], LinearMap]
    spread: float = math.inf
    setup_steps: float = 0.0

    def forward_backward(self) -> tuple[float, float]:
        """The step with the best proven contraction factor, and that factor."""
        ratio = self.margin / max(self.norm, self.margin)
        general = (ratio**2 / self.margin, math.sqrt(1 - ratio**2))
        return min(general, (1 / self.margin, self.spread / self.margin), key=lambda pair: pair[1])

    def choose(self, splitting: str) -> str:
        if splitting != "auto":
            return splitting
        steps = math.log(1e-4) / math.log(min(max(self.forward_backward()[1], 1e-4), 1 - 1e-12))
        return "forward_backward" if steps < 10 + self.setup_steps / 2 else "peaceman_rachford"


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
    if step_size is not None:
        alpha = step_size
    elif not reflecting:
        alpha = operator.forward_backward()[0]
    else:  # A general prox is its own scaled prox only at α = 1.
        alpha = 1 / math.sqrt(operator.margin * operator.norm) if relu else 1.0
    reflection: LinearMap | None = None

    def forward() -> Iteration:
        nonlocal reflection
        reflection = operator.reflection(alpha) if reflecting else None
        s = offset if z0 is None else weight.affine(problem.start, offset)
        if not relu:
            step = _relaxed(lambda s, b: weight.affine(prox(s), b), reflection, alpha)
            return Iteration(step, s, (offset,), lambda s, b: prox(s))
        start = torch.lerp(problem.start, s, alpha)
        if reflection is None:
            return Iteration(
                lambda z, b: torch.lerp(z, weight.affine(z, b), alpha).relu_(), start.relu(), (offset,)
            )
        reflect = reflection.affine  # For ReLU, 2·prox(u) − u is |u|.
        constant = alpha * reflect(offset, offset)
        return Iteration(lambda u, c: reflect(u.abs(), c), start, (constant,), lambda u, c: u.relu())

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
        sign = 2 * image.sign() - 1
        iteration = Iteration(
            lambda u, c, sign: transposed.affine(sign * u, c),
            alpha * g,
            (alpha * transposed.affine(g, g), sign),
            lambda u, c, sign: u * ((1 + 1 / alpha) / 2 + (1 - 1 / alpha) / 2 * sign),
        )
        return replace(backward, iteration=lambda: iteration, trusted=weight.trusted)

    return replace(problem, iteration=forward, adjoint=adjoint, gain=operator.norm)


def _relaxed(update: Map, reflection: LinearMap | None, alpha: float) -> Map:
    def step(s: Tensor, *args: Tensor) -> Tensor:
        residual = update(s, *args) - s
        move = residual if reflection is None else reflection.affine(residual, residual)
        return s.add(move, alpha=min(alpha, 1.0))

    return step
