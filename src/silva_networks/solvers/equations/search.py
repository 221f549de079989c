"""What `solve_root` and `minimize` try, in which order. Each stage gets only the samples that are left."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from ..products import Product, with_pullback
from ..result import CONVERGED, DIVERGED, MAX_ITER, STALLED
from .descent import Descent, Objective
from .jacobians import DenseJacobian, Jacobian, Linearization, PiecewiseJacobian, probes, ratio, reciprocal
from .newton import Newton, Options
from .progress import Progress, Steps
from .refinement import Refinement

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
        self._equations = equations
        self._start = start
        self._options = options
        self._all = torch.arange(len(start), device=start.device)
        self._runs: list[Newton] = []

    def root(self) -> Steps:
        """Newton's method, then descent on the squared equations, then Newton from other starts."""
        progress = self.progress
        options = self._options
        start = self._start
        samples, size = start.shape
        if samples >= _SHARED_SAMPLES and size >= _SHARED_SIZE and options.is_dense(start[:1]):
            yield from self._newton(self._all, _RETRY_STEPS, shares=True)
        yield from self._newton(progress.rows_with(MAX_ITER), _MOST_STEPS)
        if len(rows := progress.rows_with(STALLED)):
            yield from self._retry(rows)

    def minimum(self, objective: Callable[[Tensor], Objective]) -> Steps:
        """Descent, and Newton's method for the last digits. If that moves far, descent looks again."""
        progress = self.progress
        for _ in range(_MINIMUM_ROUNDS):
            if not len(rows := progress.rows_with(MAX_ITER)):
                break
            descent = Descent(objective(rows), progress.z[rows], rows, progress, self._options)
            if progress.is_last_step:
                descent.refuse_saddles()
            else:
                yield from descent.steps(_MOST_STEPS)
            resting = progress.z.clone()
            left = progress.rows_with(MAX_ITER)
            yield from self._newton(left, 2 * _RETRY_STEPS, descent.here if len(left) == len(rows) else None)
            is_far = ratio(progress.z[rows] - resting[rows], 8 * descent.near(resting[rows])) > 1
            progress.finish(rows[is_far & (progress.codes[rows] == CONVERGED)], MAX_ITER)
        progress.finish(progress.rows_with(MAX_ITER), STALLED)

    def solver(self) -> Refinement:
        """For the gradient, from the Jacobians that the search ended with."""
        jacobian: Jacobian = PiecewiseJacobian([(run.rows, run.jacobian) for run in self._runs])
        if self._runs and len(self._runs[-1].rows) == len(self._all):
            jacobian = self._runs[-1].jacobian
        return Refinement(self._equations(self._all), self.progress.z, jacobian, self._options.eps)

    def _newton(
        self, rows: Tensor, limit: int, here: Linearization | None = None, shares: bool = False
    ) -> Steps:
        if len(rows):
            function = self._equations(rows)
            here = here or Linearization(function, self.progress.z[rows])
            self._runs.append(Newton(function, here, rows, self.progress, self._options, shares))
            yield from self._runs[-1].steps(limit)
            self._refuse_underflow(self._runs[-1], function)

    def _retry(self, rows: Tensor) -> Steps:
        """The sturdier stages. A sample that none of them solves keeps its first result."""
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
            yield from self._newton(rows, _RETRY_STEPS)
            # Where roots are not isolated, one from another start has lost the sums that z0 fixed.
            if isinstance(jacobian := self._runs[-1].jacobian, DenseJacobian):
                progress.finish(rows[jacobian.singular], STALLED)
            rows = rows[progress.codes[rows] != CONVERGED]
            if not len(rows):
                return
        is_left = progress.codes[first[0]] != CONVERGED
        progress.note(*(part[is_left] for part in first))
        progress.finish(rows, STALLED)

    def _squares(self, rows: Tensor) -> Objective:
        """The sum of the squared equations, each in units of its size at the start."""
        function = self._equations(rows)
        point = Linearization(function, self._start[rows])
        terms = self._options.jacobian(point, point.z.abs()).terms(point.z.abs()).nan_to_num(0.0, 0.0)
        weights = reciprocal(point.value.abs() + terms)

        def value(z: Tensor) -> Tensor:
            return (function(z) * weights).square().sum(1, True)

        return Objective(value, gradient_of(value))

    def _refuse_underflow(self, last: Newton, function: Product) -> None:
        """exp(−z) is zero in floating point, and has no root. Where an equation has gone flat at zero, the
        edge of that plateau shows whether it came there by underflow."""
        finfo = torch.finfo(last.here.value.dtype)
        if not (is_zero := last.here.value.abs() < finfo.tiny).any():
            return
        is_flat = is_zero & (last.jacobian.terms(torch.ones_like(last.here.z)) < finfo.tiny / finfo.eps)
        if not is_flat.any():
            return
        outside = self._start[last.rows]
        inside = last.here.z
        edge = function(outside).abs() * is_flat
        for _ in range(40 if edge.any() else 0):
            middle = (outside + inside) / 2
            values = function(middle).abs() * is_flat
            is_outside = ((values > 0) | (edge == 0)).all(1, True)
            outside = torch.where(is_outside, middle, outside)
            inside = torch.where(is_outside, inside, middle)
            edge = torch.where(is_outside, values, edge)
        is_lost = ((edge > 0) & (edge < finfo.tiny / finfo.eps)).any(1) & inside.any(1)
        self.progress.finish(last.rows[is_lost], DIVERGED)
