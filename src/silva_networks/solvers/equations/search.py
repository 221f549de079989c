"""What `solve_root` and `minimize` try, in which order. Each stage gets only the samples that are left."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..products import Product, with_pullback
from ..result import CONVERGED, DIVERGED, MAX_ITER, SINGULAR, STALLED
from .conservation import ConservedSums, ConservingJacobian
from .degeneracy import Drift, Suspect, is_doubtful
from .descent import Descent, Objective
from .jacobians import DenseJacobian, Jacobian, Linearization, PiecewiseJacobian, nearby, probes, reciprocal
from .matrix_free import KrylovJacobian
from .newton import Newton, Options
from .progress import Progress, Steps
from .refinement import Refinement
from .scalar import sign_change, simple_roots

_SHARED_SIZE = 16  # Below this many unknowns, or samples, each sample's own Jacobian is quicker.
_SHARED_SAMPLES = 3
_MOST_STEPS = 1000
_RETRY_STEPS = 100
_RESTART_SPREADS = (0.01, 1.0, -1.0, 4.0, -4.0)
_MINIMUM_ROUNDS = 3


def gradient_of(value: Product) -> Product:
    """The gradient of a function that gives one column. It is differentiable if autograd is on."""

    def gradient(z: Tensor) -> Tensor:
        values, pull = with_pullback(value, z)
        return pull(torch.ones_like(values))

    return gradient


class Search:
    """Solves `equations(rows)(z) = 0`, where `equations(rows)` is the function on those samples alone."""

    def __init__(
        self, equations: Callable[[Tensor], Product], start: Tensor, options: Options, budget: int | None
    ) -> None:
        self.progress = Progress(start, budget)
        self._given = equations
        self._sums: ConservedSums | None = None
        self._start = start
        self._options = options
        self._all = torch.arange(len(start), device=start.device)
        self._jacobians: list[tuple[Tensor, Jacobian]] = []
        self._suspects: list[tuple[Tensor, Suspect]] = []

    def root(self) -> Steps:
        """Newton's method, then descent on the squared equations, then Newton from other starts, which
        for one unknown include a change of sign."""
        progress = self.progress
        options = self._options
        start = self._start
        samples, size = start.shape
        if size == 1 and progress.budget is None and options.is_relative and options.damping == 1:
            slopes = yield from simple_roots(self._equations(self._all), progress, options)
            self._jacobians.append((self._all, DenseJacobian(slopes[:, None])))
            if not progress.codes.count_nonzero():
                return
        elif samples >= _SHARED_SAMPLES and size >= _SHARED_SIZE and options.is_dense(start[:1]):
            yield from self._newton(self._all, _RETRY_STEPS, shares=True)
        if not len(rows := progress.rows_with(MAX_ITER)):
            return
        run = self._begin(rows, progress.z[rows])
        if run.jacobian.may_be_singular:
            self._sums = ConservedSums.find(self._given(self._all), start, options.eps)
            run = self._begin(rows, start[rows]) if self._sums else run
        yield from self._follow(run, _MOST_STEPS)
        yield from self._retry(stalled := progress.rows_with(STALLED))
        if not (run.jacobian.is_direct or options.is_local) and (len(stalled) or not run.keeps_sums):
            yield from self._conserve_without_matrices()
        if not (run.jacobian.is_direct or options.is_local) and options.eps > 1e-10:
            self._refuse_imprecise_roots()
        if self._sums:
            is_false = self._sums.release_false(
                Linearization(self._given(self._all), progress.z), options.tol
            )
            yield from self._retry(self._all[is_false & (progress.codes == CONVERGED)])

    def minimum(
        self, objective: Callable[[Tensor], Objective], limit: int = _MOST_STEPS
    ) -> Generator[None, None, bool]:
        """Descent, and Newton's method for the last digits. If that moves far, descent looks again. Returns
        whether the `limit` on its steps cut a descent short."""
        is_cut_short = False
        progress = self.progress
        for _ in range(_MINIMUM_ROUNDS):
            if not len(rows := progress.rows_with(MAX_ITER)):
                break
            descent = Descent(objective(rows), progress.z[rows], rows, progress, self._options)
            if progress.is_last_step:
                descent.refuse_saddles()
            else:
                yield from descent.steps(limit)
            is_cut_short |= descent.is_cut_short
            left = progress.rows_with(MAX_ITER)
            yield from self._newton(left, 2 * _RETRY_STEPS, descent.here if len(left) == len(rows) else None)
            progress.z[rows] += descent.outward
            is_far = descent.is_far(progress.z[rows], 8)
            progress.finish(rows[is_far & (progress.codes[rows] == CONVERGED)], MAX_ITER)
        progress.finish(progress.rows_with(MAX_ITER), STALLED)
        return is_cut_short

    @cached_property
    def conserving(self) -> ConservingJacobian | None:
        """Once the search is over, the Jacobian at the root if the equations conserve any sums."""
        if self._sums is None:
            return None
        return self._sums.jacobian(Linearization(self._given(self._all), self.progress.z))

    def solver(self) -> Refinement:
        """For the gradient, from the Jacobians that the search ended with."""
        jacobian: Jacobian = PiecewiseJacobian(self._jacobians)
        if self._jacobians and len(self._jacobians[-1][0]) == len(self._all):
            jacobian = self._jacobians[-1][1]
        function = self._given(self._all)
        z = self.progress.z
        drift = None
        if self._suspects:
            uncertainty = torch.zeros_like(z)
            for rows, suspect in self._suspects:
                uncertainty[rows] = suspect.uncertainty()
            drift = Drift(function, z, uncertainty)
        return Refinement(function, z, self.conserving or jacobian, self._options.eps, drift)

    def _equations(self, rows: Tensor) -> Product:
        return self._sums.imposed(self._given(rows), rows) if self._sums else self._given(rows)

    def _begin(self, rows: Tensor, at: Tensor | Linearization, shares: bool = False) -> Newton:
        function = self._equations(rows)
        here = at if isinstance(at, Linearization) else Linearization(function, at)
        return Newton(function, here, rows, self.progress, self._options, shares)

    def _newton(
        self, rows: Tensor, limit: int, here: Linearization | None = None, shares: bool = False
    ) -> Steps:
        if len(rows):
            yield from self._follow(self._begin(rows, here or self.progress.z[rows], shares), limit)

    def _follow(self, run: Newton, limit: int) -> Steps:
        try:
            yield from run.steps(limit)
        except GeneratorExit:  # The budget is spent, but some rows may have finished.
            self._conclude(run)
            raise
        self._conclude(run)

    def _retry(self, rows: Tensor) -> Steps:
        """The sturdier stages. A sample that none of them solves keeps its first result."""
        if not len(rows):
            return
        progress = self.progress
        options = self._options
        first = (rows, progress.z[rows], progress.errors[rows])
        spreads = _RESTART_SPREADS if options.is_dense(self._start) and not options.is_local else (0.01,)
        for stage, spread in enumerate(spreads if options.is_local else (0.0, *spreads)):
            start = self._start[rows]
            progress.finish(rows, MAX_ITER)
            progress.z[rows] = start + spread * probes(2 + stage, start)[0] * start.abs().where(start != 0, 1)
            if not spread:
                with suppress(RuntimeError):  # The equations may have no second derivative.
                    yield from Descent(self._squares(rows), start, rows, progress, options).steps(
                        _RETRY_STEPS
                    )
                progress.finish(rows, MAX_ITER)
            known = len(self._jacobians)
            yield from self._newton(rows, _RETRY_STEPS)
            # Where roots are not isolated, one from another start has lost the sums that z0 fixed.
            for solved, jacobian in self._jacobians[known:]:
                if isinstance(jacobian, DenseJacobian):
                    progress.finish(solved[jacobian.singular], STALLED)
            rows = rows[progress.codes[rows] != CONVERGED]
            if not len(rows):
                return
        if self._start.shape[1] == 1 and not options.is_local:
            crossing = sign_change(self._equations(rows), self._start[rows])
            is_found = crossing[:, 0].isfinite()
            progress.z[rows[is_found]] = crossing[is_found]
            progress.finish(rows[is_found], MAX_ITER)
            yield from self._newton(rows[is_found], _RETRY_STEPS)
            rows = rows[progress.codes[rows] != CONVERGED]
        is_left = progress.codes[first[0]] != CONVERGED
        progress.note(*(part[is_left] for part in first))
        progress.finish(rows, STALLED)

    def _conserve_without_matrices(self) -> Steps:
        """Solves again where the equations are singular away from the root too, so may conserve sums. Those
        cannot be listed, but a plain Krylov step is made of values of the equations, and keeps them all."""
        point = Linearization.at_trial(self._given(self._all), nearby(self._start, 1)[0])
        rows = self._all[KrylovJacobian(point, point.z.abs(), self._options.linear_budget).misses()]
        if not len(rows):
            return
        self._options = replace(self._options, conserves=True)
        self.progress.z[rows] = self._start[rows]
        self.progress.finish(rows, MAX_ITER)
        yield from self._newton(rows, _MOST_STEPS)

    def _refuse_imprecise_roots(self) -> None:
        """Unlike a factorisation, a Krylov solve that is beyond its precision gives a small step."""
        if len(rows := self.progress.rows_with(CONVERGED)):
            point = Linearization(self._equations(rows), self.progress.z[rows])
            jacobian = KrylovJacobian(point, self._start[rows].abs(), conserves=self._options.conserves)
            self.progress.finish(rows[jacobian.may_hide_an_error(self._options.eps)], SINGULAR)

    def _squares(self, rows: Tensor) -> Objective:
        """The sum of the squared equations, each in units of its size at the start."""
        function = self._equations(rows)
        point = Linearization(function, self._start[rows])
        terms = self._options.jacobian(point, point.z.abs()).terms(point.z.abs()).nan_to_num(0.0, 0.0)
        weights = reciprocal(point.value.abs() + terms)

        def value(z: Tensor) -> Tensor:
            return (function(z) * weights).square().sum(1, True)

        return Objective(value, gradient_of(value))

    def _conclude(self, run: Newton) -> None:
        """Keeps the run's Jacobian, refuses its roots at infinity, and notes those that may be multiple."""
        self._jacobians.append((run.rows, run.jacobian))
        progress = self.progress
        function = run.function
        eps = self._options.eps
        is_root = progress.codes[run.rows] == CONVERGED
        if not is_root.any():
            return
        chosen = is_root & is_doubtful(function, run.here, run.jacobian, run.moves, eps)
        if not chosen.any():
            return
        rows = run.rows[chosen]
        if run.has_own_jacobian and chosen.all():
            suspect = Suspect(function, run.here, run.jacobian, eps)
        else:
            function = self._equations(rows)
            here = Linearization(function, run.here.z[chosen])
            suspect = Suspect(function, here, self._options.jacobian(here, self._start[rows].abs()), eps)
            self._jacobians.append((rows, suspect.jacobian))
        self._suspects.append((rows, suspect))
        lost = rows[suspect.is_asymptote(self._start[rows], run.moves[chosen])]
        progress.finish(lost, DIVERGED)
        progress.errors[lost] = torch.inf
