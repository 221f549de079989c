"""M = (I − J)⁻¹ at one solution, as an operation that autograd and `torch.func` can transform."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import Function

from .._torch.modes import is_batched
from .inverse import Inverse
from .products import Chain, Product, pullback


@dataclass
class Linearised:
    """A recorded evaluation at the solution, on ordinary packed tensors.

    Attributes:
        function: Evaluates again, if a product is wanted and `point` was not tracked.
        batchable: Whether the evaluation's backward pass can run under `vmap`.
    """

    inverse: Inverse
    point: Tensor
    image: Tensor
    chain: Chain | None = None
    function: Product | None = None
    batchable: bool = False

    def __post_init__(self) -> None:
        if self.chain:
            self.chain.check_unchanged()

    def pull_back(self, grad: Tensor) -> Tensor:
        """Mᵀ·grad, in whatever mode the backward pass runs."""
        if is_batched(grad) or torch.is_grad_enabled():
            return multiply_by_inverse(grad, self.image.detach(), self, True)
        return self.solve(grad, transposed=True)

    def solve(self, rhs: Tensor, transposed: bool) -> Tensor:
        return self.inverse.apply(self._product(transposed), rhs, self.image, transposed)

    def solve_each(self, stack: Tensor, transposed: bool) -> Tensor:
        """For several right-hand sides along the first axis."""
        if len(stack) == 1 or not self.batchable:
            return torch.stack([self.solve(rhs, transposed) for rhs in stack])
        products = torch.vmap(self._product(transposed))

        def product(rows: Tensor) -> Tensor:
            return products(rows.reshape(stack.shape)).reshape(rows.shape)

        return self.inverse.apply(product, stack.flatten(0, 1), self.image, transposed).view(stack.shape)

    def _product(self, transposed: bool) -> Product:
        if not transposed:
            return self._pushforward
        return self.chain or (lambda v: pullback(*self._tracked)(v))

    @cached_property
    def _tracked(self) -> tuple[Tensor, Tensor]:
        if self.function is None or self.point.requires_grad:
            return self.image, self.point
        with torch.enable_grad():
            point = self.point.detach().requires_grad_()
            return self.function(point), point

    @cached_property
    def _pushforward(self) -> Product:
        with torch.enable_grad():  # Jᵀw is linear in w, so its own pullback is J.
            probe = torch.zeros_like(self.image, requires_grad=True)
            return pullback(pullback(*self._tracked, True)(probe), probe)


def multiply_by_inverse(
    rhs: Tensor, solution: Tensor, linearised: Linearised, transposed: bool, lanes: tuple[bool, ...] = ()
) -> Tensor:
    """M·rhs or Mᵀ·rhs, with M constant.

    Each `vmap` adds a leading axis to `rhs`, and an entry to `lanes`: true if the solution differs
    along that axis, which `solution` shows, and false if the axis holds more right-hand sides.
    """
    if not _functorch.is_legacy_batchedtensor(rhs):
        return _Multiply.apply(rhs, solution, linearised, transposed, lanes)
    # `is_grads_batched` and `vectorize=True` use an older vmap, which knows no rules.
    stack = torch._remove_batch_dim(rhs, 1, 1, 0)
    if _functorch.is_legacy_batchedtensor(stack):
        raise NotImplementedError("An equilibrium's gradient cannot be vectorized twice; use torch.func.")
    return torch._add_batch_dim(
        _Multiply.apply(stack, solution, linearised, transposed, (False, *lanes)), 0, 1
    )


class _Multiply(Function):
    @staticmethod
    def forward(
        rhs: Tensor, solution: Tensor, linearised: Linearised, transposed: bool, lanes: tuple[bool, ...]
    ) -> Tensor:
        if not rhs.any():
            return torch.zeros_like(rhs)
        extra = [axis for axis, is_lane in enumerate(lanes) if not is_lane]
        front = list(range(len(extra)))
        moved = rhs.detach().movedim(extra, front)
        stack = moved.reshape(math.prod(moved.shape[: len(extra)]), *linearised.point.shape)
        return linearised.solve_each(stack, transposed).view(moved.shape).movedim(front, extra).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, solution, ctx.linearised, ctx.transposed, ctx.lanes = inputs
        ctx.save_for_backward(solution)
        ctx.save_for_forward(solution)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        v = multiply_by_inverse(grad, ctx.saved_tensors[0], ctx.linearised, not ctx.transposed, ctx.lanes)
        return v, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: object) -> Tensor:
        return multiply_by_inverse(tangent, ctx.saved_tensors[0], ctx.linearised, ctx.transposed, ctx.lanes)

    @staticmethod
    def vmap(info: Any, axes: Any, rhs: Tensor, solution: Tensor, *rest: Any) -> tuple[Tensor, int]:
        linearised, transposed, lanes = rest
        rhs = rhs.expand(info.batch_size, *rhs.shape) if axes[0] is None else rhs.movedim(axes[0], 0)
        is_lane = axes[1] is not None
        solution = solution.movedim(axes[1], 0) if is_lane else solution
        return multiply_by_inverse(rhs, solution, linearised, transposed, (is_lane, *lanes)), 0


def refuse_order() -> None:
    raise RuntimeError(
        "This derivative of the equilibrium is of a higher order than the solve prepared "
        "for. Use backward_mode='implicit' and raise SolverConfig.derivative_order."
    )


class OrderLimit(Function):
    """Zero, which can be differentiated in reverse mode only `left` more times."""

    @staticmethod
    def forward(image: Tensor, left: int) -> Tensor:
        return torch.zeros_like(image)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.image, ctx.left = inputs

    @staticmethod
    def backward(ctx: Any, _grad: Tensor) -> tuple[Tensor | None, None]:
        if ctx.left == 0:
            refuse_order()
        return (OrderLimit.apply(ctx.image, ctx.left - 1) if torch.is_grad_enabled() else None), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return OrderLimit.apply(tangent, ctx.left)

    @staticmethod
    def vmap(info: Any, axes: Any, image: Tensor, left: int) -> tuple[Tensor, int]:
        return OrderLimit.apply(image, left), axes[0]
