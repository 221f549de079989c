"""Products Jᵀv with the Jacobian of one recorded evaluation."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch.graph import vector_jacobian_product
from .._torch.modes import is_transformed
from .._torch.saving import unhooked

Product = Callable[[Tensor], Tensor]
MODIFIED = "A weight was modified by an inplace operation between the forward and backward passes."


class Evaluation(NamedTuple):
    """A call of the map that autograd recorded."""

    point: Tensor
    output: Tensor

    @staticmethod
    def of(function: Product, z: Tensor, tracked: bool) -> Evaluation:
        """At a new leaf with the value of `z`, which is `tracked` if Jacobian products are wanted."""
        with torch.enable_grad():
            point = z.detach().requires_grad_(tracked)
            return Evaluation(point, function(point))


def pullback(output: Tensor, point: Tensor, create_graph: bool = False) -> Product:
    """v ↦ Jᵀv through autograd."""

    def product(v: Tensor) -> Tensor:
        if not (output.requires_grad and point.requires_grad):
            return torch.zeros_like(point)
        grad = vector_jacobian_product(output, point, v, create_graph)
        return torch.zeros_like(point) if grad is None else grad

    return product


def with_pullback(function: Product, point: Tensor) -> tuple[Tensor, Product]:
    """`function(point)` and v ↦ Jᵀv, which are differentiable if autograd is on."""
    if is_transformed():
        output, pull = torch.func.vjp(function, point)[:2]
        return output, lambda v: pull(v)[0]
    tracked = torch.is_grad_enabled()
    with torch.enable_grad(), nullcontext() if tracked else unhooked():
        # A copy, so that J leaves out any other use that the function makes of the point.
        point = (point.clone() if tracked else point.detach()).requires_grad_()
        output = function(point)
    return output, pullback(output, point, tracked)


def pushforward(function: Product, point: Tensor) -> Product:
    """v ↦ Jv for `function` at `point`. Jᵀw is linear in w, so its own pullback is J.

    If autograd is on both here and at the product, the product is differentiable.
    """
    if is_transformed():
        output, pull = with_pullback(function, point)
        return with_pullback(pull, torch.zeros_like(output))[1]
    tracked = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        output, pull = with_pullback(function, point if tracked else point.detach().clone())
        probe = torch.zeros_like(output, requires_grad=True)
        transposed = pull(probe)
    return lambda v: pullback(transposed, probe, tracked and torch.is_grad_enabled())(v)
