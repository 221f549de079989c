"""The Jacobian of the map at a solution, known through its products."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..solvers.products import Evaluation, Product, pullback

if TYPE_CHECKING:
    from .null_space import Path


@dataclass
class Jacobian:
    """Of an evaluation that autograd recorded, on ordinary packed tensors.

    Attributes:
        function: Evaluates again, if a product is wanted and `point` was not tracked.
        batchable: Whether the evaluation's backward pass can run under `vmap`.
        path: How a user's map reached the solution.
        compiled: The same v ↦ Jᵀv, but quicker.
    """

    point: Tensor
    output: Tensor
    function: Product | None = None
    batchable: bool = False
    path: Path | None = None
    compiled: Product | None = None

    def product(self, transposed: bool) -> Product:
        """v ↦ Jᵀv or v ↦ Jv."""
        return (self.compiled or self._pull_back) if transposed else self._push_forward

    def _pull_back(self, v: Tensor) -> Tensor:
        return pullback(self._tracked.output, self._tracked.point)(v)

    @cached_property
    def _tracked(self) -> Evaluation:
        if self.function is None or self.point.requires_grad:
            return Evaluation(self.point, self.output)
        return Evaluation.of(self.function, self.point, tracked=True)

    @cached_property
    def _push_forward(self) -> Product:
        with torch.enable_grad():  # Jᵀw is linear in w, so its own pullback is J.
            probe = torch.zeros_like(self.output, requires_grad=True)
            return pullback(pullback(self._tracked.output, self._tracked.point, True)(probe), probe)
