"""The Fourier block's fast path: layers that work in place, with their derivatives written out.

A solve takes only a handful of steps, so the evaluations that the gradient repeats at the solution
would be a good share of its cost. A layer therefore remembers its last one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ...operators.layer import Elementwise
from ...solvers.problem import Iteration, Map, Problem
from .layers import FourierLayer

_QUICK = 0.1  # A rate under this makes a solve a matter of a few steps.


@dataclass
class _Visit:
    """One evaluation of a layer."""

    v: Tensor
    g: Tensor
    coefficients: Tensor
    output: Tensor
    slope: Tensor | None = None


class _Layer:
    """A layer's weights for one pass. `local` and `bias` include the scale; `spectral` does not."""

    def __init__(
        self, layer: FourierLayer, scale: float, activation: Elementwise, inside: bool, g: Tensor
    ) -> None:
        self.basis, self.spectral = layer.spectral.prepare(g)
        self.local = (scale * layer.local.weight.T).to(g.dtype)
        self.bias = (scale * layer.local.bias).to(g.dtype)
        self.scale, self.activation, self.inside = scale, activation, inside
        self.last: _Visit | None = None

    @torch.no_grad()
    def gains(self) -> tuple[float, float]:
        """The factors by which the spectral and the pointwise part stretch a typical smooth field."""
        modes, channels, _ = self.spectral.shape
        spectral = float(torch.view_as_real(self.spectral).norm()) / math.sqrt(modes * channels)
        return self.scale * spectral, float(self.local.norm()) / math.sqrt(channels)

    def linear(self, v: Tensor, coefficients: Tensor, spectral: Tensor, local: Tensor) -> Tensor:
        rows = self.basis.synthesise(torch.bmm(coefficients, spectral)).reshape(-1, len(local)).to(v.dtype)
        add = rows.addmm if torch.is_grad_enabled() else rows.addmm_
        return add(v.reshape(rows.shape), local, beta=self.scale).view(v.shape)

    def visit(self, v: Tensor, g: Tensor) -> _Visit:
        if self.last is None or not (v.is_set_to(self.last.v) and g.is_set_to(self.last.g)):
            self.last = None
            coefficients = self.basis.analyse(v)
            field = self.linear(v, coefficients, self.spectral, self.local).add_(self.bias)
            activate = self.activation.apply_
            output = activate(field.add_(g)) if self.inside else activate(field).add_(g)
            self.last = _Visit(v.detach(), g.detach(), coefficients, output)
        return self.last

    def slope(self, output: Tensor, g: Tensor) -> Tensor:
        return (self.activation.slope or torch.ones_like)(output if self.inside else output - g)

    def slope_at(self, visit: _Visit) -> Tensor:
        if visit.slope is None:
            visit.slope = self.slope(visit.output, visit.g)
        return visit.slope

    @cached_property
    def transposed(self) -> tuple[Tensor, Tensor]:
        return self.spectral.detach().mH.contiguous(), self.local.detach().T


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: _Layer, v: Tensor, g: Tensor, spectral: Tensor, local: Tensor, _bias: Tensor
    ) -> Tensor:
        ctx.layer, ctx.visit = layer, layer.visit(v, g)
        output = ctx.visit.output.detach()
        ctx.save_for_backward(v, g, spectral, local, output)
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        layer, (v, g, spectral, local, output) = ctx.layer, ctx.saved_tensors
        if torch.is_grad_enabled():  # What was remembered has no graph, so it cannot serve.
            slope, coefficients = layer.slope(output, g), layer.basis.analyse(v)
            transposed = spectral.mH, local.T
        else:
            slope, coefficients = layer.slope_at(ctx.visit), ctx.visit.coefficients
            transposed = layer.transposed
        inner = slope * grad
        modes, rows = layer.basis.analyse(inner), inner.reshape(-1, len(local))
        return (
            None,
            layer.linear(inner, modes, *transposed) if ctx.needs_input_grad[1] else None,
            inner if layer.inside else grad,
            torch.bmm(coefficients.mH, modes * (layer.scale * layer.basis.squared_norms())),
            v.reshape(rows.shape).T @ rows,
            rows.sum(0),
        )


class _Block:
    """B and its transposed Jacobian, each with a step that may be refined."""

    def __init__(self, layers: list[_Layer]) -> None:
        self.layers = layers
        gains = [layer.gains() for layer in layers]
        self.rate = math.prod(spectral + local for spectral, local in gains)
        # With L the Jacobian's pointwise part, f(v) + L(f(v) − v) leaves only L² of it. That costs
        # a fraction of a step, and is worth a whole one while the spectral part is the smaller.
        refined = gains[0][0] + gains[0][1] ** 2
        self.refines = len(layers) == 1 and refined < self.rate / 2
        self.rate = refined if self.refines else self.rate

    def __call__(self, v: Tensor, g: Tensor) -> Tensor:
        for layer in self.layers:
            v = _Apply.apply(layer, v, g, layer.spectral, layer.local, layer.bias)
        return v

    def step(self, v: Tensor, g: Tensor) -> Tensor:
        image, layer = self(v, g), self.layers[0]
        if not self.refines:
            return image
        return ((image - v) @ layer.local).mul_(layer.slope_at(layer.visit(v, g))).add_(image)

    def product(self, v: Tensor, _rhs: Tensor, *slopes: Tensor) -> Tensor:
        """Jᵀv."""
        for layer, slope in zip(self.layers[::-1], slopes[::-1], strict=True):
            inner = slope * v
            v = layer.linear(inner, layer.basis.analyse(inner), *layer.transposed)
        return v

    def backward_map(self, v: Tensor, rhs: Tensor, *slopes: Tensor) -> Tensor:
        return self.product(v, rhs, *slopes).add_(rhs)

    def backward_step(self, v: Tensor, rhs: Tensor, *slopes: Tensor) -> Tensor:
        image, local = self.backward_map(v, rhs, *slopes), self.layers[0].transposed[1]
        if self.refines:
            image.view(-1, len(local)).addmm_((image - v).mul_(slopes[0]).view(-1, len(local)), local)
        return image

    def iteration(self, step: Map, start: Tensor, args: tuple[Tensor, ...], **options: Any) -> Any:
        """Where the weights promise a short solve, the rate saves steps. Elsewhere it is a poor guess."""
        quick = 0 < self.rate < _QUICK
        return partial(Iteration, step, start, args, rate=self.rate, **options) if quick else None

    def adjoint(self, backward: Problem, image: Tensor) -> Problem:
        visits: list[Any] = [layer.last for layer in self.layers]
        if not visits[-1].output.is_set_to(image):  # The last evaluation was not at the solution.
            return backward
        args = (backward.start, *(layer.slope_at(at) for layer, at in zip(self.layers, visits, strict=True)))
        # A refined step moves as far as the map's own, to within L, so it can be its own judge.
        iteration = self.iteration(self.backward_step, backward.start, args, approximate=True)
        return replace(backward, map=self.backward_map, args=args, linear=self.product, iteration=iteration)


def fused_problem(
    modules: Sequence[FourierLayer],
    scale: float,
    activation: Elementwise,
    inside: bool,
    g: Tensor,
    start: Tensor,
) -> Problem:
    """v = B(v, g) for a block of affine layers. Its `iteration` cannot be unrolled."""
    block = _Block([_Layer(module, scale, activation, inside, g) for module in modules])
    iteration = block.iteration(block.step, start, (g,))
    return Problem(block, start, (g,), 1, iteration, block.adjoint, trusted=True, cost="cheap")
