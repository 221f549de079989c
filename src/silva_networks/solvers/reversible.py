"""A short iteration that can be run backwards, and its exact gradient (McCallum et al., 2025).

From y = z = z₀, a step is y ← (1 − β)y + βf(z), then z ← (1 − β)z + βf(y). The backward pass
rebuilds the states from the last, so memory does not grow with the steps. It magnifies rounding
as it goes, so the states are float64, and it checks that it arrives at z₀.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._torch.modes import full_precision, is_batched
from .._torch.saving import unhooked
from .exits import Exits
from .products import Evaluation, Product


def iterate_reversibly(
    function: Product,
    start: Tensor,
    steps: int,
    beta: float,
    preserving: Callable[[], AbstractContextManager[object]],
) -> tuple[Tensor, Tensor]:
    """The last state and its image. The backward pass calls `function` inside `preserving()`."""
    older = newer = start.detach().double()
    for _ in range(2 * steps):
        point = newer.to(start.dtype)
        with unhooked():  # Recorded as the backward pass will record it, since kernels may depend on that.
            image = _record(function, point).image.detach() if torch.is_grad_enabled() else function(point)
        older, newer = newer, torch.lerp(older, image.double(), beta)
    z = newer.to(start.dtype, copy=True)
    if not torch.is_grad_enabled():
        return z, function(z)
    last = _record(function, z)
    if not (start.requires_grad or last.uses_other_leaves()):
        return z, last.image.detach()
    reversal = _Reversal(function, steps, beta, preserving, last.since)
    return _Reverse.apply(start, last.image, last.point, older, newer, reversal), last.image.detach()


def _record(function: Product, z: Tensor) -> Evaluation:
    with torch.enable_grad():
        return Evaluation.of(lambda z: function(z).clone(), z.detach().requires_grad_())


@dataclass
class _Reversal:
    function: Product
    steps: int
    beta: float
    preserving: Callable[[], AbstractContextManager[object]]
    since: int

    def run(
        self, grad: Tensor, start: Tensor, image: Tensor, point: Tensor, older: Tensor, newer: Tensor
    ) -> Tensor:
        """Sends on the gradients of what the map uses, and returns that of `start`."""
        with self.preserving(), full_precision(grad.device):
            exits = Exits(Evaluation(point, image, self.since), _record(self.function, point))
            if not exits.fit:
                raise RuntimeError(
                    "backward_mode='reversible' calls the map again during backward, and it is no longer "
                    "the same, as happens under functional_call. Use backward_mode='implicit'."
                )
            newer_grad, older_grad = grad, torch.zeros_like(grad)
            for _ in range(2 * self.steps):
                again = _record(self.function, older.to(image.dtype))
                through = exits.pull_back(again, self.beta * newer_grad)
                older, newer = (newer - self.beta * again.image.double()) / (1 - self.beta), older
                older_grad += 0 if through is None else through
                older_grad, newer_grad = (1 - self.beta) * newer_grad, older_grad
        exits.deliver()
        start_grad = older_grad + newer_grad
        # The drift is largest at the first steps, and matters as far as the gradient reaches them.
        drift = (older - start).norm() / torch.maximum(image.norm(), start.norm())
        error = (drift * start_grad.norm() / grad.norm()).nan_to_num(0.0) if drift.isfinite() else drift
        if image.any() and not error < torch.finfo(image.dtype).eps ** 0.4:
            raise RuntimeError(
                f"Rounding keeps {self.steps} reversible steps from being retraced: the start came back "
                f"with a relative error of {drift:.1e}. Lower max_iter or reversible_beta, or use float64."
            )
        return start_grad


class _Reverse(Function):
    @staticmethod
    def forward(
        ctx: Any,
        start: Tensor,
        image: Tensor,
        point: Tensor,
        older: Tensor,
        newer: Tensor,
        reversal: _Reversal,
    ) -> Tensor:
        ctx.save_for_backward(start, image, point, older, newer)
        ctx.reversal = reversal
        return newer.to(start.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or is_batched(grad):
            raise RuntimeError(
                "backward_mode='reversible' has first derivatives only, one at a time; use 'implicit'."
            )
        start_grad = ctx.reversal.run(grad, *ctx.saved_tensors) if grad.any() else grad
        return start_grad, torch.zeros_like(grad), None, None, None, None
