"""Sums of the unknowns that the equations conserve, such as a total mass.

If l·g(z) = 0 for every z, one equation is redundant, and l·z = l·z0 takes its place. That makes the root an
ordinary one, so every method keeps the sum, and rounding cannot add up along the way.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..products import Product
from .jacobians import DenseJacobian, Linearization, equilibrate, nearby, rank_tolerance, ratio
from .kkt import times

_DENOMINATOR = 12


class ConservedSums:
    """For each sample, `weights` has a sum in the row of each equation that `is_redundant`."""

    def __init__(self, weights: Tensor, is_redundant: Tensor, start: Tensor, eps: float) -> None:
        self._weights = weights
        self._is_redundant = is_redundant
        self._start = start
        self._eps = eps

    @staticmethod
    def find(function: Product, start: Tensor, eps: float) -> ConservedSums | None:
        """A sum counts if it cancels the slopes and the values at two points beside the start."""
        points = [Linearization.at_trial(function, z) for z in nearby(start, 2)]
        terms = [times(point.matrix.abs(), point.z.abs()) + point.value.abs() for point in points]
        slopes = [point.matrix for point in points]
        samples = torch.cat((*slopes, *(point.value[:, :, None] for point in points)), 2).double()
        sizes = torch.cat((*slopes, *(part[:, :, None] for part in terms)), 2).double().abs()
        is_finite = sizes.isfinite().all(2, True).all(1, True)
        # Columns are scaled first, so that the rates of fast and slow processes leave the weights alone.
        columns, rows = equilibrate(sizes.where(is_finite, 0).mT, 8)
        scaled = samples.where(is_finite, 0) * rows[:, :, None] * columns[:, None]
        vectors, values, _ = torch.linalg.svd(scaled, full_matrices=False)
        tolerance = 2 * values[:, :1] * rank_tolerance(rows, columns[:, : start.shape[1]], eps)[:, None]
        is_null = (values <= tolerance) & is_finite[:, 0]
        if not is_null.any():
            return None
        gap = values.masked_fill(is_null, torch.inf).amin(1, True)
        error = tolerance / gap
        noise = error.clamp_max(eps**0.5)[:, :, None]
        basis = (vectors * is_null[:, None]).mT[:, -int(is_null.sum(1).max()) :]
        # The equations with the largest terms go, since rounding hides the slow processes in them. No sum
        # has another's largest unknown, whose rounding would drown a total of traces.
        _, is_redundant = _echelon(basis, rows * terms[0], noise)
        sums, is_pivot = _echelon(basis, rows * (start.abs() + eps**2 * points[0].z.abs()), noise)
        weights = torch.zeros_like(slopes[0])
        owners = is_pivot.nonzero()[:, 0]
        weights[is_redundant] = _simplified(sums[is_pivot] * rows[owners], error[owners]).to(weights.dtype)
        return ConservedSums(weights, is_redundant, start, eps)

    def imposed(self, function: Product, rows: Tensor) -> Product:
        """`function` of these `rows`, with the change in a sum for each redundant equation."""
        weights, is_redundant, start = self._weights[rows], self._is_redundant[rows], self._start[rows]
        return lambda z: torch.where(is_redundant, times(weights, z - start), function(z))

    def release_false(self, root: Linearization, tol: float) -> Tensor:
        """The rows in which an equation was redundant only near the start. They lose their sums."""
        jacobian = self.jacobian(root)
        size = jacobian.scale(root.z.abs()) + self._eps * self._start.abs()
        allowed = 64 * (tol + self._eps) * jacobian.terms(size)
        # What the other equations leave unmet is passed on to a redundant one.
        allowed = allowed + 64 * times(self._weights.abs(), root.value.abs() * ~self._is_redundant).sum(
            1, True
        )
        is_false = ratio(root.value.where(self._is_redundant, 0), allowed) > 1
        self._is_redundant = self._is_redundant & ~is_false[:, None]
        return is_false

    def jacobian(self, point: Linearization) -> ConservingJacobian:
        return ConservingJacobian(point.matrix, self._weights, self._is_redundant)


class ConservingJacobian(DenseJacobian):
    """A singular Jacobian, whose solutions change no conserved sum."""

    def __init__(self, matrix: Tensor, weights: Tensor, is_redundant: Tensor) -> None:
        super().__init__(matrix)
        self.is_singular = True
        self._regular = DenseJacobian(torch.where(is_redundant[:, :, None], weights, matrix))
        self._weights = weights
        self._is_redundant = is_redundant

    def responses(self) -> list[tuple[Tensor, Tensor]]:
        """The weights of each sum, and how the root moves with it. Empty unless the sums fix the root."""
        places = [] if self._regular.is_singular else self._is_redundant.any(0).nonzero()[:, 0].tolist()
        units = torch.diag_embed(self._is_redundant.to(self._weights.dtype))
        return [
            (self._weights[:, k], self._regular.solve(units[:, k]).nan_to_num(0.0, 0.0, 0.0)) for k in places
        ]

    def unreached(self, rhs: Tensor, left: Tensor) -> Tensor:
        if self._regular.is_singular or not self._is_transposed:
            return left
        return times(self._weights.mT, self._regular.transposed().solve(rhs) * self._is_redundant)

    def solve(self, rhs: Tensor, tol: float = 0.0) -> Tensor:
        if self._is_transposed:
            return self._regular.transposed().solve(rhs).masked_fill(self._is_redundant, 0)
        return self._regular.solve(rhs.masked_fill(self._is_redundant, 0))


def _simplified(sums: Tensor, error: Tensor) -> Tensor:
    """Weights mostly count atoms, so a sum that is within its relative `error` of simple ratios gets them."""
    sums = sums / sums.abs().amax(1, True)
    simple = (sums * _DENOMINATOR).round() / _DENOMINATOR
    is_simple = (sums - simple).abs() <= error.clamp_max(0.4 / _DENOMINATOR) * sums.abs()
    return simple.where(is_simple.all(1, True), sums)


def _echelon(basis: Tensor, priority: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan elimination of the rows of `basis`, on the sound pivots of highest `priority`. Returns
    each row in the place of its pivot, with zeros for what is only `noise`, and which places those are."""
    samples, count, size = basis.shape
    each = torch.arange(samples, device=basis.device)
    priority = priority.nan_to_num(0.0).clamp_min(torch.finfo(basis.dtype).tiny ** 0.5)
    is_left = basis.any(2)
    places = torch.zeros(samples, size, count, dtype=basis.dtype, device=basis.device)
    for _ in range(count):
        sizes = basis.abs() * is_left[:, :, None]
        scores = sizes * (sizes >= 0.02 * sizes.amax((1, 2), True)) * priority[:, None]
        index = scores.flatten(1).argmax(1)
        row, column = index // size, index % size
        is_open = is_left.any(1)
        pivot = (basis[each, row] / basis[each, row, column, None]).where(is_open[:, None], 0)
        basis = basis - basis[each, :, column, None] * pivot[:, None]
        basis[each, row] += pivot
        places[each, column, row] += is_open
        is_left[each, row] = False
    return places @ basis.where(basis.abs() > noise * basis.abs().amax(2, True), 0), places.any(2)
