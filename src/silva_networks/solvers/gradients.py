"""Gradients of a solution found without autograd.

At the solution, `z ← z + M(f(z) − z)` with M = (I − J)⁻¹ held constant leaves the value alone and
makes one more derivative order exact each time it is repeated. Autograd reaches whatever f
touched, so no parameter list is needed. A closure is evaluated here, in the forward pass, and
never during backward, when its tensors may have been rebound.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._torch.modes import full_precision
from .._torch.saving import Activations, is_saving_hooked
from .exits import Exits
from .inverse import Inverse
from .linearised import Linearised, OrderLimit
from .products import Chain, Evaluation, Product


def attach_phantom(function: Product, z: Tensor, steps: int, tau: float) -> Tensor:
    """`z`, with the gradient of a few damped steps from it."""
    z = z.detach()
    moved = damped_steps(function, z, steps, tau)
    return z + (moved - moved.detach())


def damped_steps(function: Product, z: Tensor, steps: int, tau: float) -> Tensor:
    for _ in range(steps):
        image = function(z)
        z = image if tau == 1 else torch.lerp(z, image, tau)
    return z


def attach_implicit(
    function: Product, z: Tensor, inverse: Inverse, order: int, known: Evaluation | None
) -> Tensor:
    """`z`, with derivatives that are exact to `order` if `inverse` is exact. `known` is a recorded
    evaluation at `z`, if there is one."""
    activations = Activations() if is_saving_hooked() else None
    with activations or nullcontext():
        known = known or Evaluation.of(function, z.detach().requires_grad_())
        if not known.uses_other_leaves():
            return z
        for _ in range(order - 1):
            point = _Correction.apply(known.point, known.image, inverse, 0, None, None)
            known = Evaluation.of(function, point)
    chain = Chain.trace(known) if inverse.adjoint is None and activations is None else None
    return _Correction.apply(known.point, known.image, inverse, order, chain, activations)


def attach_on_demand(function: Product, z: Tensor, inverse: Inverse, order: int, known: Evaluation) -> Tensor:
    """As `attach_implicit`, for a map that can be called during backward. The evaluations that only
    higher derivatives need are then put off until one is asked for."""
    if not known.uses_other_leaves():
        return z
    chain = Chain.trace(known) if inverse.adjoint is None else None
    return _OnDemand.apply(known.image, known.point, (function, inverse, order, chain, known.since))


class _Correction(Function):
    """point + M(image − point). `order` is nonzero for the last of the repetitions."""

    @staticmethod
    def forward(
        ctx: Any,
        point: Tensor,
        image: Tensor,
        inverse: Inverse,
        order: int,
        chain: Chain | None,
        activations: Activations | None,
    ) -> Tensor:
        ctx.save_for_backward(point, image, *(activations.take() if activations else ()))
        ctx.set_materialize_grads(False)
        ctx.inverse, ctx.order, ctx.chain, ctx.activations = inverse, order, chain, activations
        # The caller gets a copy, which it may change in place.
        return point.clone() if order else point.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        inverse, recording = ctx.inverse, torch.is_grad_enabled()
        inverse.higher_order |= recording
        # What reaches an earlier repetition is zero in value; only its derivatives matter.
        if not (ctx.order or inverse.higher_order):
            return (None,) * 6
        point, image, *saved = ctx.saved_tensors
        if saved:
            ctx.activations.give_back(saved)
        if grad is None:
            return (None,) * 6
        v = Linearised(inverse, point, image, ctx.chain).pull_back(grad)
        if recording and ctx.order:
            v = v + OrderLimit.apply(image, ctx.order - 1)
        return (grad - v if inverse.higher_order else None), v, None, None, None, None


class _OnDemand(Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, point: Tensor, parts: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(point, image)
        ctx.set_materialize_grads(False)
        ctx.parts = parts
        return point.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        (point, image), (function, inverse, order, chain, since) = ctx.saved_tensors, ctx.parts
        if not torch.is_grad_enabled():
            return Linearised(inverse, point, image, chain, function).pull_back(grad), None, None
        with full_precision(grad.device):
            again = Evaluation.of(function, point.detach().requires_grad_())
            exits = Exits(Evaluation(point, image, since), again)
            if not exits.fit:
                raise RuntimeError(
                    "A higher derivative calls the equilibrium's map again, and it has changed since the "
                    "forward pass. Give the layer a closure, such as lambda z, x: module(z, x), which is "
                    "never called again."
                )
            exits.pull_back(
                again._replace(image=attach_implicit(function, point, inverse, order, again)), grad
            )
        exits.deliver()
        return torch.zeros_like(grad), None, None
