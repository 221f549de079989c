"""Gradients of a solution found without autograd.

At the solution, `z ← z + M(f(z) − z)` with M = (I − J)⁻¹ held constant leaves the value alone and
makes one more derivative order exact each time it is repeated. Autograd reaches whatever f
touched, so no parameter list is needed. f is evaluated here, in the forward pass, and never
during backward, when a closure or `functional_call` may have rebound its tensors.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .inverse import Inverse
from .products import Chain, Evaluation, Product, pullback


def attach_phantom(function: Product, z: Tensor, steps: int, tau: float) -> Tensor:
    """`z`, with the gradient of a few damped steps from it."""
    moved = z = z.detach()
    for _ in range(steps):
        image = function(moved)
        moved = image if tau == 1 else torch.lerp(moved, image, tau)
    return z + (moved - moved.detach())


def attach_implicit(
    function: Product, z: Tensor, inverse: Inverse, order: int, known: Evaluation | None
) -> Tensor:
    """`z`, with derivatives that are exact to `order` if `inverse` is exact. `known` is a recorded
    evaluation, which is used if it was at `z`."""
    if known is None or not known.point.is_set_to(z):
        known = Evaluation.of(function, z.detach().requires_grad_())
    if not _reaches_other_leaf(known.image, known.point):
        return z
    for _ in range(order - 1):
        known = Evaluation.of(function, _Correction.apply(known.point, known.image, inverse, 0, None))
    chain = Chain.trace(known) if inverse.adjoint is None else None
    return _Correction.apply(known.point, known.image, inverse, order, chain)


def _reaches_other_leaf(output: Tensor, leaf: Tensor) -> bool:
    pending: list[Any] = [output.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if getattr(node, "variable", leaf) is not leaf:
                return True
            pending.extend(following for following, _ in node.next_functions)
    return output.is_leaf and output.requires_grad and output is not leaf


class _Correction(Function):
    """point + M(image − point). `order` is nonzero for the last of the repetitions."""

    @staticmethod
    def forward(
        ctx: Any, point: Tensor, image: Tensor, inverse: Inverse, order: int, chain: Chain | None
    ) -> Tensor:
        ctx.save_for_backward(point, image)
        ctx.set_materialize_grads(False)
        ctx.inverse, ctx.order, ctx.chain = inverse, order, chain
        # The caller gets a copy, which it may change in place.
        return point.clone() if order else point.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        inverse, recording = ctx.inverse, torch.is_grad_enabled()
        inverse.higher_order |= recording
        # What reaches an earlier repetition is zero in value; only its derivatives matter.
        if grad is None or not (ctx.order or inverse.higher_order):
            return None, None, None, None, None
        if torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._functorch.is_batchedtensor(grad):
            raise NotImplementedError(
                "An equilibrium's backward pass cannot be batched; use vectorize=False."
            )
        point, image = ctx.saved_tensors
        products = [ctx.chain or pullback(image, point)]
        if not recording:
            v = inverse.apply(products[0], grad, image, transposed=True)
        else:
            if grad.requires_grad:  # Jᵀw is linear in w, so its own pullback is J.
                probe = torch.zeros_like(image, requires_grad=True)
                products.append(pullback(pullback(image, point, True)(probe), probe))
            v = _Solve.apply(grad, inverse, products, image.detach(), True)
            if ctx.order:
                v = v + _OrderLimit.apply(image, ctx.order - 1)
        return (grad - v if inverse.higher_order else None), v, None, None, None


class _Solve(Function):
    """Multiplication by the constant M or Mᵀ. `products` holds Jᵀ, then J."""

    @staticmethod
    def forward(
        ctx: Any, rhs: Tensor, inverse: Inverse, products: list[Product], image: Tensor, transposed: bool
    ) -> Tensor:
        ctx.reverse = (inverse, products, image, not transposed)
        return inverse.apply(products[0 if transposed else 1], rhs, image, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Solve.apply(grad, *ctx.reverse), None, None, None, None


class _OrderLimit(Function):
    """Zero, which can be differentiated only `left` more times."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, left: int) -> Tensor:
        ctx.image, ctx.left = image, left
        return torch.zeros_like(image)

    @staticmethod
    def backward(ctx: Any, _grad: Tensor) -> tuple[Tensor | None, None]:
        if ctx.left == 0:
            raise RuntimeError(
                "This derivative of the equilibrium is of a higher order than the solve prepared "
                "for. Use backward_mode='implicit' and raise SolverConfig.derivative_order."
            )
        return (_OrderLimit.apply(ctx.image, ctx.left - 1) if torch.is_grad_enabled() else None), None
