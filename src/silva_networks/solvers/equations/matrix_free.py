"""A Jacobian that is too large for a matrix, and the Krylov solves with it."""

from __future__ import annotations

import torch
from torch import Tensor

from ..krylov import cycle_length, gmres_cycle
from ..products import Product
from .banded import banded_inverse
from .jacobians import Jacobian, Linearization, probes, ratio, reciprocal

_BASIS_ELEMENTS = 1 << 20  # Of a long GMRES cycle. Beyond it the basis is a fixed number of states.
_PROBES = 6
_MISSED = 0.01
_BANDED_SIZE = 200  # With fewer unknowns, no Krylov solve is long.


class KrylovJacobian(Jacobian):
    """J through its products alone, in memory that is linear in the number of unknowns.

    `extent` is the largest that each unknown has been, which gives units to one that is vanishing.
    With `conserves`, it does without the preconditioning that would change conserved sums.
    """

    is_direct = False

    def __init__(
        self, point: Linearization, extent: Tensor, budget: int | None = None, conserves: bool = False
    ) -> None:
        self._point = point
        self._preconditioners: dict[bool, Product] = {}
        self._seeks_band = point.z.shape[1] >= _BANDED_SIZE and not conserves
        self._probes = probes(_PROBES, point.z)
        self._budget = budget or min(20_000, 100 + 4 * point.z.shape[1])
        magnitudes = torch.maximum(point.z.abs(), extent / 100)
        typical = magnitudes.mean(1, True)
        self._columns = magnitudes.where(magnitudes > 0, typical.where(typical > 0, 1))
        for _ in range(2):
            self._rows = reciprocal(self.terms(self._columns))
            self._columns = reciprocal(self._terms(self._rows, True))
        # Scaling rows and columns inversely changes only the norm, so the steps keep conserved sums.
        products = self._rows * self._columns
        ones = torch.ones_like(products)
        is_even = products.amax(1) < 30 * products.amin(1)
        self._has_total = ratio(point.vjp(ones), self._terms(ones, True)) < 100 * torch.finfo(ones.dtype).eps
        is_similar = is_even | self._has_total | conserves
        self._rows = torch.where(is_similar[:, None], products.amin(1, True) / self._columns, self._rows)
        self.keeps_sums = bool(is_similar.all())

    def misses(self) -> Tensor:
        """The rows in which J cannot give a random right-hand side, as a singular one cannot."""
        left = self._probes[0].expand_as(self._rows)  # A lost direction leaves a norm of about 1.
        for _ in range(3):  # What only the rounding of a large solution leaves, the next solve removes.
            tol = _MISSED / 4 / float(left.norm(dim=1).nan_to_num(1.0).max())
            left = left - self.times(self.solve(left / self._rows, tol)) * self._rows
            if not (is_missed := left.norm(dim=1) > _MISSED).any():
                break
        return is_missed

    def may_hide_an_error(self, eps: float) -> Tensor:
        """The rows in which a small Newton step does not show that a root is near. Either the solve for the
        step failed, or the equations' rounding drowns a smooth error, as on a fine grid in float32."""
        z = self._point.z
        value = self._point.value
        left = (self.times(self.solve(value, 1e-3)) - value) * self._rows
        is_unsolved = left.norm(dim=1) > 0.1 * (value * self._rows).norm(dim=1)
        cancels = (self.times(z).abs() < 1e3 * eps * self.terms(z.abs())).to(z.dtype).mean(1) > 0.5
        is_drowned = cancels & ~self._has_total
        return is_unsolved | (is_drowned & self.misses() if is_drowned.any() else False)

    def solve(self, rhs: Tensor, tol: float) -> Tensor:
        before, after = (self._columns, self._rows) if self._is_transposed else (self._rows, self._columns)
        size = (rhs * before).abs().amax(1, True).clamp_min(torch.finfo(rhs.dtype).tiny)

        def product(v: Tensor) -> Tensor:
            return self.times(v * after) * before

        if self._is_transposed not in self._preconditioners:
            probe = self._probes[0].expand_as(rhs)
            banded = banded_inverse(product, probe) if self._seeks_band else None
            self.keeps_sums &= banded is None
            self._preconditioners[self._is_transposed] = banded or (lambda v: v)
        precondition = self._preconditioners[self._is_transposed]
        solution = _krylov(lambda v: product(precondition(v)), rhs * before / size, tol, self._budget)
        return precondition(solution) * size * after

    def _times(self, v: Tensor, transposed: bool) -> Tensor:
        return self._point.vjp(v) if transposed else self._point.jvp(v)

    def _terms(self, magnitudes: Tensor, transposed: bool) -> Tensor:
        responses = torch.stack([self._times(magnitudes * probe, transposed) for probe in self._probes])
        return responses.abs_().mean(0)


def _krylov(product: Product, rhs: Tensor, tol: float, budget: int) -> Tensor:
    """A short GMRES cycle ends the easy systems, BiCGSTAB those of most differential equations, and long
    cycles the rest."""
    target = tol * rhs.norm(dim=1)
    solution = torch.zeros_like(rhs)
    left = rhs
    for attempt in range(budget):
        before = left.norm(dim=1)
        if attempt == 1:
            move, taken = _bicgstab(product, left, budget, target)
        else:
            steps = min(
                budget, cycle_length(rhs), 20 if attempt == 0 else max(30, _BASIS_ELEMENTS // rhs.numel())
            )
            move, taken = gmres_cycle(lambda v: v - product(v), left, steps, target)
        budget -= taken
        trial = rhs - product(solution + move)
        is_better = (trial.norm(dim=1) < before)[:, None]
        solution = torch.where(is_better, solution + move, solution)
        left = torch.where(is_better, trial, left)
        after = left.norm(dim=1)
        if budget <= 0 or not ((after > 2 * target) & ((after < 0.9 * before) | (attempt < 2))).any():
            break
    return solution


def _bicgstab(product: Product, rhs: Tensor, budget: int, target: Tensor) -> tuple[Tensor, int]:
    """Van der Vorst's method. Returns each row's best iterate, and the number of products."""

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return torch.bmm(left[:, None], right[:, :, None])[:, 0]

    shadow = probes(1, rhs)[0] * rhs.abs().mean(1, True) + rhs
    solution = best = torch.zeros_like(rhs)
    residual = direction = rhs
    least = dot(rhs, rhs)
    overlap = dot(shadow, rhs)
    improved_at = 0
    for step in range(1, budget // 2 + 2):
        first = product(direction)
        alpha = overlap / dot(shadow, first)
        residual = torch.addcmul(residual, alpha, first, value=-1)
        second = product(residual)
        omega = (dot(second, residual) / dot(second, second)).nan_to_num_(0.0)
        solution = torch.addcmul(solution, alpha, direction).addcmul_(omega, residual)
        residual = residual.addcmul_(omega, second, value=-1)
        squares = dot(residual, residual)
        if (is_better := squares < least).any():
            best = solution if is_better.all() else torch.where(is_better, solution, best)
            least = torch.fmin(least, squares)
            improved_at = step
        is_open = (least > target[:, None] ** 2) & squares.isfinite()
        if not is_open.any() or step - improved_at > max(100, budget // 8):
            break
        previous = overlap
        overlap = dot(shadow, residual)
        direction = torch.addcmul(
            residual, overlap / previous * alpha / omega, direction.addcmul(omega, first, value=-1)
        )
    return best, 2 * step
