"""The gradient of a solution that is not isolated, as where the map conserves a sum.

I − J is then singular, and the adjoint v = g + Jᵀv has no solution: each step adds the same w, the limit
of (Jᵀ)ᵏg. That w is the gradient of the start. The gradient of the iteration's limit with respect to
everything else is the one that the rest of g gives, on two conditions:

- w gives no parameter a gradient. Otherwise a change of that parameter destroys the solution.
- The iteration conserved w·z. Otherwise the limit depends on the way taken, which was not recorded.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from .._torch.graph import leaves_of
from ..solvers.config import SolverConfig
from ..solvers.loop import Outcome, iterate
from ..solvers.problem import Problem
from ..solvers.products import Product
from ..solvers.rounding import usual_noise
from ..solvers.state import Layout
from ..solvers.stopping import StoppingCriteria
from ..solvers.system import System
from .jacobian import Jacobian


class NullSpace:
    """The vectors that `product`, v ↦ Jᵀv, leaves unchanged."""

    def __init__(
        self,
        jacobian: Jacobian,
        product: Product,
        layout: Layout,
        config: SolverConfig,
        criteria: StoppingCriteria,
    ) -> None:
        self._jacobian = jacobian
        self._product = product
        self._layout = layout
        self._config = config
        self._criteria = replace(criteria, budget=None)
        self._slack = max(criteria.tolerance**0.6, usual_noise(layout.eps))  # For what should be zero.

    def exists(self) -> bool:
        """Whether any of a random vector survives the products."""
        criteria = StoppingCriteria(1e-5, False, None, self._layout.eps)
        limit = self._solve(self._product, _noise(self._jacobian.point), criteria).z
        return bool((limit.norm(dim=1) > 3e-4).any())

    def split(self, rhs: Tensor, scale: Tensor, start: Tensor) -> tuple[Tensor, Tensor, float] | None:
        """v and w with v + w = rhs + Jᵀv, and v's relative residual, if they give the limit's gradient.

        `rhs` is the incoming gradient over `scale`, and `start` is where the forward solve began.
        """
        limit = self._solve(self._product, rhs, self._criteria)
        w = limit.z
        if not limit.record.converged or not self._gives_gradient(w, rhs, scale, start):
            return None
        length = w.norm(dim=1, keepdim=True)
        direction = torch.where(length > 0, w / length, 0)

        def projected(v: Tensor) -> Tensor:
            return v - direction * (direction * v).sum(1, keepdim=True)

        rest = projected(rhs - w)
        v = self._solve(lambda v: projected(self._product(v)), rest, self._criteria, offset=rest).z
        # With several null vectors, rounding leaves a faint drift, so the residual alone must decide.
        residual = float(
            ((rest + projected(self._product(v)) - v).norm(dim=1) / rhs.norm(dim=1)).nan_to_num(0.0).max()
        )
        enough = max(self._criteria.tolerance, usual_noise(self._layout.eps))
        amplification = float((v.norm(dim=1) / rhs.norm(dim=1)).nan_to_num(0.0).max())
        return (v, w, residual) if residual <= enough * max(1, min(amplification, 100)) else None

    def _gives_gradient(self, w: Tensor, rhs: Tensor, scale: Tensor, start: Tensor) -> bool:
        length = w.norm(dim=1)
        is_faint = length <= 10 * self._criteria.tolerance * rhs.norm(dim=1)
        if self._jacobian.batchable:  # Beneath `torch.func`, the parameters cannot be reached.
            return bool(is_faint.all())
        # A gradient that is zero but for rounding, as that of a dual objective is, has a w of any share.
        is_rounding = (w * scale).abs().amax(1) <= usual_noise(self._layout.eps)
        moved = self._jacobian.point.detach() - start
        drift = (w * moved).sum(1).abs()
        allowed = self._slack * moved.norm(dim=1) + usual_noise(self._layout.eps) * start.norm(dim=1)
        is_conserved = drift <= allowed * length
        return bool((is_conserved | is_faint | is_rounding).all()) and reaches_no_parameter(
            self._jacobian, w, self._slack
        )

    def _solve(
        self, product: Product, start: Tensor, criteria: StoppingCriteria, offset: Tensor | float = 0.0
    ) -> Outcome:
        problem = Problem(lambda v: product(v) + offset, start, linear=product, trusted=True)
        return iterate(System(problem, self._layout.with_rows(len(start))), "auto", self._config, criteria)


def reaches_no_parameter(jacobian: Jacobian, w: Tensor, slack: float) -> bool:
    """Compares each leaf's gradient from the cotangent `w` with that from a random vector of its size."""
    point = jacobian.point
    output = jacobian.output
    leaves = list(leaves_of(output, point))
    if not leaves:
        return True
    reference = _noise(w) * w.norm(dim=1, keepdim=True) / w.shape[1] ** 0.5
    with point.register_hook(lambda grad: None if grad is None else torch.zeros_like(grad)):
        found, typical = (
            torch.autograd.grad(output, leaves, v, retain_graph=True, materialize_grads=True)
            for v in (w, reference)
        )
    return all(a.norm() <= slack * b.norm() for a, b in zip(found, typical, strict=True))


def _noise(like: Tensor) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(like)
