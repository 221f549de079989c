"""One random derivative of the solution, carried along so that the steps are short enough for gradients.

A solution at rest allows steps of any length, and its derivatives do not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch.graph import captured_edges
from ...solvers.equations.jacobians import Linearization, probes
from ...solvers.products import Product


class Sensitivity:
    """F's derivative along a direction of the state, and a fixed one of the tensors that F captures."""

    def __init__(self, function: Product, points: Tensor) -> None:
        self._captured: list[Any] = captured_edges(function(points), function(points))

    @property
    def captures_tensors(self) -> bool:
        return bool(self._captured)

    def at(self, function: Product, points: Tensor) -> Callable[[Tensor], Tensor]:
        """The derivative at `points`, as a function of the state's direction. It is 0 where F has none."""
        jvp = Linearization(function, points).jvp
        forcing = self._forcing(function, points) if self._captured else 0
        return lambda direction: (jvp(direction) + forcing).nan_to_num_(0.0, 0.0, 0.0)

    @torch.enable_grad()
    def _forcing(self, function: Product, points: Tensor) -> Tensor:
        cotangent = torch.zeros_like(points, requires_grad=True)
        grads = torch.autograd.grad(function(points), self._captured, cotangent, create_graph=True)
        flat = torch.cat([torch.real(grad.to_dense()).flatten().to(points) for grad in grads])
        if not flat.requires_grad:
            return torch.zeros_like(points)
        return torch.autograd.grad(flat, cotangent, probes(1, flat)[0, 0])[0]
