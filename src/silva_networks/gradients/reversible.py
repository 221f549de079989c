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

from .._torch.graph import GradientRouter, leaves_of
from .._torch.modes import full_precision, is_batched
from .._torch.saving import unhooked
from ..solvers.products import Evaluation, Product


def iterate_reversibly(
    function: Product,
    start: Tensor,
    steps: int,
    beta: float,
    preserving: Callable[[], AbstractContextManager[object]],
) -> tuple[Tensor, Tensor]:
    """The last state, and the map's value there. The backward pass calls `function` inside `preserving()`."""
    older = newer = start.detach().to(torch.float32 if start.is_mps else torch.float64)  # MPS has no float64.
    for _ in range(2 * steps):
        point = newer.to(start.dtype)
        with unhooked():  # Recorded as the backward pass will record it, since kernels may depend on that.
            output = _record(function, point).output.detach() if torch.is_grad_enabled() else function(point)
        following = torch.lerp(older, output.to(older.dtype), beta)
        older = newer
        newer = following
    z = newer.to(start.dtype, copy=True)
    if not torch.is_grad_enabled():
        return z, function(z)
    last = _record(function, z)
    if not (start.requires_grad or next(leaves_of(last.output, last.point), None) is not None):
        return z, last.output.detach()
    reversal = _Reversal(function, steps, beta, preserving)
    return _Reverse.apply(start, last.output, last.point, older, newer, reversal), last.output.detach()


def _record(function: Product, z: Tensor) -> Evaluation:
    return Evaluation.of(lambda z: function(z).clone(), z, tracked=True)


@dataclass
class _Reversal:
    function: Product
    steps: int
    beta: float
    preserving: Callable[[], AbstractContextManager[object]]

    def run(
        self, grad: Tensor, start: Tensor, output: Tensor, point: Tensor, older: Tensor, newer: Tensor
    ) -> Tensor:
        """Sends on the gradients of what the map uses, and returns that of `start`."""
        with self.preserving(), full_precision(grad.device):
            router = GradientRouter(Evaluation(point, output), _record(self.function, point))
            if not router.is_same_map:
                raise RuntimeError(
                    "backward_mode='reversible' calls the map again during backward, and it is no longer "
                    "the same, as happens under functional_call. Use backward_mode='implicit'."
                )
            newer_grad = grad
            older_grad = torch.zeros_like(grad)
            for _ in range(2 * self.steps):
                again = _record(self.function, older.to(output.dtype))
                through = router.pull_back(again, self.beta * newer_grad)
                earlier = (newer - self.beta * again.output.to(newer.dtype)) / (1 - self.beta)
                earlier_grad = (1 - self.beta) * newer_grad
                newer = older
                newer_grad = older_grad if through is None else older_grad + through
                older = earlier
                older_grad = earlier_grad
        router.deliver()
        start_grad = older_grad + newer_grad
        # The drift is largest at the first steps, and matters as far as the gradient reaches them.
        drift = (older - start).norm() / torch.maximum(output.norm(), start.norm())
        error = (drift * start_grad.norm() / grad.norm()).nan_to_num(0.0) if drift.isfinite() else drift
        if output.any() and not error < torch.finfo(output.dtype).eps ** 0.4:
            raise RuntimeError(
                f"Rounding keeps {self.steps} reversible steps from being retraced: the start came back "
                f"with a relative error of {drift:.1e}. Lower max_iter or reversible_beta, or use float64. "
                "On a GPU the map must also repeat exactly: see torch.use_deterministic_algorithms."
            )
        return start_grad


class _Reverse(Function):
    @staticmethod
    def forward(
        ctx: Any,
        start: Tensor,
        output: Tensor,
        point: Tensor,
        older: Tensor,
        newer: Tensor,
        reversal: _Reversal,
    ) -> Tensor:
        ctx.save_for_backward(start, output, point, older, newer)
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
