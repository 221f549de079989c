"""R(u) = 0 as the fixed point of Newton's map, u ↦ u − J⁻¹R(u), one system for each row.

The map's residual is the Newton step, which does not depend on how the equations are scaled. With
J⁻¹ held constant the map has the same solution as R for any parameters, so its implicit
derivatives are those of the root.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .._torch.modes import is_transformed
from ..solvers.config import SolverConfig
from ..solvers.krylov import cycle_length, gmres_cycle
from ..solvers.problem import Iteration, Problem
from ..solvers.products import Product, pushforward, with_pullback
from ..solvers.result import SolverResult
from ..solvers.solve import solve
from .linear import probe
from .stepping import any_of

# From u to R(u), and a function that prepares r ↦ J(u)⁻¹r.
Linearise = Callable[[Tensor], tuple[Tensor, Callable[[], Product]]]

_CUTS = (2,) * 4 + (8,) * 10
_PROBES, _ROUNDS = 4, 6


def dense_inverse(jacobian: Tensor, ridge: float) -> Product:
    """r ↦ J⁻¹r. Rows are equilibrated, and a singular matrix gets `ridge` on its diagonal."""
    scale = jacobian.abs().amax(2)
    scale = torch.where(scale > 0, scale, 1)
    matrix = jacobian / scale[..., None]
    factors, pivots, info = torch.linalg.lu_factor_ex(matrix)
    if any_of(singular := info != 0):
        shift = torch.diag_embed(ridge * singular[:, None].expand_as(scale).to(scale))
        factors, pivots, _ = torch.linalg.lu_factor_ex(matrix + shift)
    return lambda r: torch.linalg.lu_solve(factors, pivots, (r / scale)[..., None])[..., 0]


def krylov_inverse(residual: Product, u: Tensor, tol: float, budget: int) -> Product:
    """r ↦ J⁻¹r by GMRES on Jacobian products, with rows equilibrated by their response to probes."""
    forward, backward = pushforward(residual, u), with_pullback(residual, u)[1]
    probes = probe(u.new_empty(_PROBES, u.shape[1])) * (_PROBES * u.shape[1]) ** 0.5
    scale = torch.stack([forward(each.expand_as(u)) for each in probes]).abs().mean(0)
    scale = torch.where(scale > 0, scale, 1)
    products = (lambda v: forward(v) / scale, lambda v: backward(v / scale))
    return lambda r: _Krylov.apply(r / scale, products, tol, budget)


class _Krylov(torch.autograd.Function):
    """Solves with the first product; the second is its transpose."""

    @staticmethod
    def forward(ctx: Any, rhs: Tensor, products: tuple[Product, Product], tol: float, budget: int) -> Tensor:
        ctx.reverse = (products[::-1], tol, budget)
        solution, left, target = torch.zeros_like(rhs), rhs, tol * rhs.norm(dim=1)
        while budget > 0 and (left.norm(dim=1) > target).any():
            move, taken = gmres_cycle(
                lambda v: v - products[0](v), left, min(budget, cycle_length(rhs)), target
            )
            solution, budget, before = solution + move, budget - taken, left.norm(dim=1)
            left = rhs - products[0](solution)
            if not (left.norm(dim=1) < 0.9 * before).any():
                break
        # With what is left over, a solve that stagnates cannot pass for a small Newton step.
        return solution + left

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Krylov.apply(grad, *ctx.reverse), None, None, None


class _Point:
    """R at `u`, and Newton's move from there once it is asked for. Nothing here has a derivative."""

    @torch.no_grad()
    def __init__(self, linearise: Linearise, u: Tensor) -> None:
        self.u = u.detach()
        residual, self._invert = linearise(self.u)
        self.residual = residual.detach()

    @cached_property
    @torch.no_grad()
    def inverse(self) -> Product:
        return self._invert()

    @cached_property
    def move(self) -> Tensor:
        return -self.inverse(self.residual)


class NewtonMap:
    """One evaluation at each point serves the line search, the next step and the convergence check."""

    def __init__(self, residual: Product, linearise: Linearise, damping: float) -> None:
        self._residual, self._linearise, self._damping = residual, linearise, damping
        self._last: _Point | None = None

    def _at(self, u: Tensor) -> _Point:
        if is_transformed():
            return _Point(self._linearise, u)
        if self._last is None or not (u.is_set_to(self._last.u) or u.equal(self._last.u)):
            self._last = _Point(self._linearise, u)
        return self._last

    def __call__(self, u: Tensor) -> Tensor:
        if torch.is_grad_enabled() or is_transformed():
            return u - self._at(u).inverse(self._residual(u))
        return u + self._at(u).move

    def step(self, u: Tensor) -> Tensor:
        """Backtracks until the next Newton correction, by the same Jacobian, is the smaller one."""
        here = self._at(u)
        size = here.move.norm(dim=1, keepdim=True)
        moving = size > 64 * torch.finfo(u.dtype).eps * u.norm(dim=1, keepdim=True)
        length = torch.full_like(size, self._damping)
        for cut in _CUTS:
            trial = torch.addcmul(u, length, here.move)
            refused = moving & ~(here.inverse(self._at(trial).residual).norm(dim=1, keepdim=True) < size)
            if not any_of(refused):
                return trial
            length = torch.where(refused, length / cut, length)
        return torch.where(refused, u, trial)

    def solve(self, start: Tensor, config: SolverConfig) -> tuple[Tensor, SolverResult]:
        """The root and its record. The loop judges a row's unknowns together, so where one is far
        smaller than the rest it goes on while that one's own correction is still large."""
        eps = torch.finfo(start.dtype).eps
        for _ in range(_ROUNDS):
            # The expected rate makes the first check follow the few steps that Newton usually needs.
            iteration = partial(Iteration, self.step, start.detach(), rate=eps**0.25)
            result = solve(Problem(self, start, (), 1, iteration, trusted=True, cost="moderate"), config)
            if not result.converged:
                return result.z, result
            with torch.no_grad():
                correction = self._at(result.z).move
            start = result.z.detach() + correction
            if not any_of(correction.abs() > max(config.tol or 0, eps**0.5) * start.abs() + 8 * eps):
                break
        return result.z + correction, result  # The last correction squares the error.
