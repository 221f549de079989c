"""The exact inverse of the Jacobian at a solution, from one that the search left behind."""

from __future__ import annotations

import torch
from torch import Tensor

from ...gradients.jacobian import Jacobian as Recorded
from ...gradients.null_space import reaches_no_parameter
from ..krylov import cycle_length, gmres_cycle
from ..products import Evaluation, Product
from ..result import CONVERGED, NON_FINITE, SINGULAR, STALLED
from .degeneracy import Drift
from .jacobians import Jacobian, nearby, ratio
from .progress import Progress, Steps

_MOST_ROUNDS = 60


class Refinement:
    """Solves with the Jacobian at the solution `z` of `equations`, starting from the search's `jacobian`."""

    def __init__(
        self, equations: Product, z: Tensor, jacobian: Jacobian, eps: float, drift: Drift | None
    ) -> None:
        self._drift = drift
        self._jacobians = {False: jacobian, True: jacobian.transposed()}
        self._eps = eps
        self.is_singular = jacobian.is_singular
        if self.is_singular:
            self._nearby = Evaluation.of(equations, nearby(z, 1)[0], tracked=True)

    def estimate(self, rhs: Tensor, transposed: bool) -> Tensor:
        return self._jacobians[transposed].solve(rhs, self._eps**0.5)

    def terms(self, x: Tensor, rhs: Tensor) -> Tensor:
        terms = self._jacobians[True].terms(x.abs()) + rhs.abs()
        is_entrywise = self._jacobians[True].is_direct and not self.is_singular
        return terms if is_entrywise else self._jacobians[True].largest_term(terms)

    def steps(
        self, jacobian: Recorded, rhs: Tensor, transposed: bool, tol: float, progress: Progress
    ) -> Steps:
        product = jacobian.product(transposed)
        estimate = self._jacobians[transposed]
        yield from _refine(product, estimate, rhs, tol, self._eps, progress)
        if self._drift:
            is_multiple = self._drift.undermines(progress.z, estimate, transposed)
            progress.finish(is_multiple | ~progress.z.isfinite().all(1), SINGULAR)
        if not self.is_singular:
            return
        # What a singular Jacobian leaves unsolved must be the gradient of a conserved sum.
        left = estimate.unreached(rhs, rhs - product(progress.z))
        terms = estimate.terms(progress.z.abs()) + rhs.abs()
        is_left = ratio(left, estimate.largest_term(terms)) > max(self._eps**0.6, 10 * tol)
        if is_left.any() and not (transposed and self._is_conserved(left * is_left[:, None])):
            progress.finish(is_left & (progress.codes == CONVERGED), SINGULAR)

    def _is_conserved(self, weights: Tensor) -> bool:
        """Whether this sum of the equations is zero away from the solution too, for any parameters."""
        terms = weights * self._nearby.output.detach()
        if (terms.sum(1).abs() > self._eps**0.4 * terms.abs().sum(1)).any():
            return False
        return reaches_no_parameter(Recorded(*self._nearby), weights, self._eps**0.4)


def _refine(
    product: Product, jacobian: Jacobian, rhs: Tensor, tol: float, eps: float, progress: Progress
) -> Steps:
    """Solves `product(x) = rhs` by iterative refinement with `jacobian`, which may be stale, shared or
    inexact. Each entry of x is judged at its own scale for as long as that makes progress."""
    rows = torch.arange(len(rhs), device=rhs.device)
    x = jacobian.solve(rhs, tol)
    previous = torch.full_like(progress.errors, torch.inf)
    is_open = torch.ones_like(rows, dtype=torch.bool)
    accelerates = False
    for _ in range(_MOST_ROUNDS):
        progress.evaluations += 1
        left = rhs - product(x)
        move = jacobian.solve(left, 0.03)
        if jacobian.is_direct and not accelerates and float((errors := ratio(move, x.abs())).max()) <= tol:
            progress.z = x + move  # The usual end, which needs none of the finer tests.
            progress.errors = errors
            progress.finish(slice(None))
            return
        terms = jacobian.terms(x.abs()) + rhs.abs()
        scale = jacobian.scale(x.abs() + move.abs())
        errors = ratio(move, scale)
        is_explained = ratio(left, terms) <= 4 * eps
        if jacobian.is_direct:
            is_solved = errors <= tol
        else:  # A solve that has stalled also gives a small move.
            is_solved = (errors <= tol) & (ratio(left, terms) <= 10 * tol)
        if jacobian.is_singular:  # The part of rhs that J can give may be all rounding.
            is_solved |= ratio(jacobian.times(move), jacobian.largest_term(terms)) <= tol
        is_slow = errors > previous / 3
        is_rounding = ratio(left, jacobian.largest_term(terms)) <= 16 * eps
        if accelerates and is_slow.any():  # Products may round more coarsely than their dtype, as in TF32.
            noise = (product(x * 0.7) / 0.7 + left - rhs).abs()
            is_rounding |= (ratio(left, jacobian.largest_term(noise)) <= 8) & (errors <= 0.01)
        is_open &= ~(is_solved | (is_slow & (is_explained | (accelerates & is_rounding))))
        progress.note(rows, x + move, errors)
        progress.finish(rows[~is_open])
        progress.finish(rows[is_open & ~errors.isfinite()], NON_FINITE)
        is_open &= errors.isfinite()
        if not is_open.any():
            return
        if accelerates and (errors > 0.9 * previous)[is_open].all():
            break
        yield
        accelerates |= bool((is_slow & is_open).any())
        if accelerates and jacobian.is_direct:
            move = _by_gmres(product, jacobian, move, scale.clamp_min(torch.finfo(x.dtype).tiny), tol)
        previous = errors
        x = x + move.where(is_open[:, None], 0)
    progress.finish(rows[is_open], STALLED)


def _by_gmres(product: Product, jacobian: Jacobian, move: Tensor, scale: Tensor, tol: float) -> Tensor:
    def error_map(v: Tensor) -> Tensor:
        return v - jacobian.solve(product(v * scale), 0.0) / scale

    rhs = move / scale
    return (
        scale
        * gmres_cycle(error_map, rhs, min(50, cycle_length(rhs)), torch.full_like(rhs[:, 0], tol / 2))[0]
    )
