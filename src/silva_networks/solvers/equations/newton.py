"""Damped Newton steps that depend on the scale of no equation and no unknown."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..products import Product
from ..result import MAX_ITER, NON_FINITE, STALLED
from ..stopping import StoppingCriteria
from .jacobians import DenseJacobian, Jacobian, Linearization, probes, ratio
from .matrix_free import KrylovJacobian
from .progress import Progress, Steps

DENSE_SIZE = 1024
_DENSE_ELEMENTS = 1 << 26
_CUTS = (2,) * 4 + (8,) * 36  # Of the step length, one after another.
_PATIENCE = 60  # Damped steps. One that is cut a thousandfold counts as eight.
_SLOWEST_REUSE = 0.6  # The contraction beyond which a Jacobian from elsewhere is of no use.

_Measure = Callable[[Linearization], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Options:
    """How far and by which linear algebra to solve.

    Attributes:
        tol: For each unknown's error, relative to its size unless `is_relative` is false.
        eps: The precision of the user's function.
        dense_size: The most unknowns of a sample for which matrices are formed.
        linear_budget: The most products of one matrix-free solve.
        linear_tol: The relative residual of a matrix-free Newton step.
        damping: The length from which each line search starts.
        is_local: Whether a root far from the start would be the wrong one.
        conserves: Whether matrix-free steps must keep conserved sums, at the price of their preconditioning.
    """

    tol: float
    is_relative: bool
    eps: float
    dense_size: int = DENSE_SIZE
    linear_budget: int | None = None
    linear_tol: float = 1e-3
    damping: float = 1.0
    is_local: bool = False
    conserves: bool = False

    @staticmethod
    def of(criteria: StoppingCriteria, **others: Any) -> Options:
        return Options(criteria.tolerance, criteria.relative, criteria.eps, **others)

    def is_dense(self, z: Tensor) -> bool:
        size = z.shape[1]
        return size <= self.dense_size and (size <= 64 or z.numel() * size <= _DENSE_ELEMENTS)

    def jacobian(self, point: Linearization, extent: Tensor) -> Jacobian:
        return (
            DenseJacobian(point.matrix)
            if self.is_dense(point.z)
            else KrylovJacobian(point, extent, self.linear_budget, self.conserves)
        )


class Newton:
    """One run of Newton's method on some `rows` of the batch, from the point `here`.

    A step is accepted if the next correction, by the same Jacobian, is the smaller one (Deuflhard's
    natural monotonicity). A Jacobian is kept for as long as that is quicker than making another.
    With `shares`, one Jacobian serves all rows, and those that it does not suit are left open.

    A row is noisy once a step has failed that is small enough for rounding to explain. It has travelled if
    it began far from the root.

    Attributes:
        moves: The latest step that changed each unknown, before any damping.
        keeps_sums: Whether the steps have left alone any sum that the equations conserve.
    """

    _step: Tensor
    _excess: Tensor

    def __init__(
        self,
        function: Product,
        here: Linearization,
        rows: Tensor,
        progress: Progress,
        options: Options,
        shares: bool = False,
    ) -> None:
        self.here = here
        self.rows = rows
        self.function = function
        self._progress = progress
        self._options = options
        self._shares = shares
        self.keeps_sums = True
        self.moves = torch.zeros_like(here.z)
        self._extent = here.z.abs()
        self._is_open = here.value.isfinite().all(1)
        self._is_noisy = torch.zeros_like(self._is_open)
        self._damped_steps = torch.zeros_like(rows)
        progress.finish(rows[~self._is_open], NON_FINITE)
        self._linearize()
        if shares:
            self._give_up(self._is_open & self._may_conserve())

    @property
    def has_own_jacobian(self) -> bool:
        """Whether `jacobian` is that of each row at `here`."""
        return self._is_fresh and not self._shares

    def steps(self, limit: int) -> Steps:
        self._measure()
        self._has_travelled = self._excess > 1e3
        for _ in range(limit):
            is_close = (self._excess <= 1) | self._is_noisy
            is_moving = self._is_open & ~is_close
            if self._progress.is_last_step or not is_moving.any():
                self._settle(self._is_open & is_close)
                is_moving = self._is_open
                if not is_moving.any():
                    return
                if not self._is_fresh and not self._progress.is_last_step:
                    self._linearize()
                    self._measure()
                # Towards a multiple root at zero the steps only shrink, so the rest of the way is one step.
                has_vanished = self.here.z.abs() < 8 * self._options.eps**2 * self._extent
                self._step = torch.where(has_vanished, -self.here.z, self._step)
            if self._progress.is_last_step:
                self._note(self._is_open, self.here.z)
            self._progress.errors[self.rows[is_moving]] = self._errors()[is_moving]
            yield
            self._advance(is_moving)
            self._measure()
        self._give_up(self._is_open)

    def _evaluate(self, z: Tensor) -> Linearization:
        return Linearization.at_trial(self.function, z)

    def _linearize(self) -> None:
        self._is_fresh = True
        if self._shares:
            self.jacobian: Jacobian = DenseJacobian(self.here.shared_matrix())
            self._give_up(self._is_open & ~self._resembles())
        else:
            self.jacobian = self._options.jacobian(self.here, self._extent)
        self._step = self._correction(self.here)
        self.keeps_sums &= self.jacobian.keeps_sums

    def _resembles(self) -> Tensor:
        """The rows whose own Jacobian acts on a random vector much as the shared one does."""
        transposed = self.jacobian.transposed()
        weights = probes(1, self.here.z)[0] / self.jacobian.terms(torch.ones_like(self.here.z[:1]))
        mismatch = self.here.vjp(weights.expand_as(self.here.z)) - transposed.times(weights)
        return (ratio(mismatch, transposed.terms(weights.abs())) < 0.5) & (not self.jacobian.is_singular)

    def _may_conserve(self) -> Tensor:
        """The rows whose own Jacobian all but cancels the sum of equations that the shared one is weakest in.
        The shared one mixes samples, so it is regular even if each of theirs is singular."""
        transposed = self.jacobian.transposed()
        units = self.jacobian.terms(torch.ones_like(self.here.z[:1]))
        weights = transposed.solve(probes(1, units)[0] * transposed.terms(1 / units), 0.0)
        left = weights - transposed.solve(self.here.vjp(weights.expand_as(self.here.z)), 0.0)
        return (left * units).norm(dim=1) > _SLOWEST_REUSE * (weights * units).norm()

    def _correction(self, point: Linearization) -> Tensor:
        return self.jacobian.solve(-point.value, self._options.linear_tol)

    def _measure(self) -> None:
        """Sets how much error each unknown may have, and each row's correction in those units."""
        tol = self._options.tol
        eps = self._options.eps
        magnitudes = self.here.z.abs()
        self._extent = torch.maximum(self._extent, magnitudes)
        self._scale = self.jacobian.scale(magnitudes)
        # No relative test is ever met on the way to zero, so the last term ends that journey.
        self._rounding = (2 * eps * self._scale).add_(self._extent, alpha=eps**2)
        self._allowed = self._rounding + (tol * magnitudes if self._options.is_relative else tol)
        self._excess = ratio(self._step, self._allowed)

    def _errors(self) -> Tensor:
        errors = self._excess * max(self._options.tol, self._options.eps)
        return errors.clamp_max(1) if self._options.is_relative else errors

    def _note(self, chosen: Tensor, z: Tensor) -> None:
        self._progress.note(self.rows[chosen], z[chosen], self._errors()[chosen])

    def _give_up(self, chosen: Tensor) -> None:
        if not chosen.any():
            return
        self._progress.z[self.rows[chosen]] = self.here.z[chosen]
        self._progress.finish(self.rows[chosen], MAX_ITER if self._shares else STALLED)
        self._is_open = self._is_open & ~chosen

    def _settle(self, is_close: Tensor) -> None:
        """Finishes the rows whose small correction does mean that a root is near."""
        is_root = is_close & self._is_confirmed(is_close)
        # The last correction is free, but a start that is a solution already comes back as it is.
        self._note(is_root, self.here.z + self._step if self._progress.has_moved else self.here.z)
        self._progress.finish(self.rows[is_root])
        self._is_open = self._is_open & ~is_root
        if self._is_open.any():
            has_no_step = (ratio(self._step, self._options.eps * self._scale) <= 0.5) | self._is_noisy
            self._give_up(self._is_open & is_close & has_no_step & self._is_fresh)
            self._is_noisy = torch.zeros_like(is_close)

    def _is_confirmed(self, is_close: Tensor) -> Tensor:
        """A correction is also small where the function is steep, or the Jacobian is stale or singular.
        So each equation must be met to rounding, or be near enough to linear, well beyond the root that
        the correction points at, for that root to exist."""
        z = self.here.z
        value = self.here.value.abs()
        is_met = value <= (4 * self.jacobian.terms(self._rounding) if self.has_own_jacobian else 0)
        if ((is_met.all(1) & self._has_travelled) | ~is_close).all():
            return is_close
        reach = torch.maximum(4 * self._allowed + 64 * self._rounding, 8 * self._step.abs())
        reach = torch.maximum(
            reach, 8 * ratio(self._step, self._scale).clamp_max(0.03)[:, None] * self._scale
        )
        moved = torch.where(is_close[:, None], z + reach.copysign(self._step), z)
        beyond = self._evaluate(moved).value
        # Right beside a pole the rounding of z explains any value too, but the values fall away from it.
        is_met &= self._has_travelled[:, None] | ~(beyond.abs() < value / 2)
        surprise = beyond - self.here.value - self.jacobian.times(moved - z)
        expected = self.jacobian.terms(reach)
        is_linear = (surprise.abs() <= 0.5 * expected) & (value <= 0.5 * expected)
        return (is_met | is_linear).all(1)

    def _advance(self, is_moving: Tensor) -> None:
        if self._is_fresh:
            self._give_up(is_moving & ~self._step.isfinite().all(1))
        is_moving = is_moving & self._is_open
        step = torch.where(is_moving[:, None], self._step * self._options.damping, 0)
        progress_at = self._progress_measure(step)
        trial = self._evaluate(self.here.z + step)
        correction, rate = progress_at(trial)
        is_own = self.has_own_jacobian
        is_refused = is_moving & ~(rate < 1 - self._options.damping * (0.1 if is_own else 1 - _SLOWEST_REUSE))
        if not is_refused.any():
            self._move(trial, correction)
            if not self._is_worth_keeping(rate, is_moving):
                self._linearize()
            return
        self._is_noisy = self._is_noisy | (is_refused & self._is_within_noise(is_own))
        is_failing = is_refused & ~self._is_noisy
        lengths = (is_moving & ~is_refused).to(step.dtype)
        found = self._backtrack(step, lengths, is_failing, progress_at) if self._is_fresh else None
        if found is None and lengths.any():
            trial = self._evaluate(torch.addcmul(self.here.z, lengths[:, None], step))
            found = trial, self._guess(trial)
        if found is not None:
            self._move(*found)
        if not self._is_fresh and (is_failing.any() or not self.jacobian.is_direct):
            self._linearize()

    def _move(self, point: Linearization, correction: Tensor) -> None:
        self.moves = torch.where(point.z == self.here.z, self.moves, self._step)
        self.here = point
        self._step = correction
        self._is_fresh = False

    def _guess(self, point: Linearization) -> Tensor:
        """The correction at a trial point, where that is cheap."""
        return self._correction(point) if self.jacobian.is_direct else self._step

    def _progress_measure(self, step: Tensor) -> _Measure:
        """For a trial point, its correction and by what factor it is nearer the root. What is already within
        its tolerance counts for nothing, so that the rounding of large unknowns cannot drown small ones."""
        jacobian = self.jacobian
        size = jacobian.scale(self.here.z.abs() + step.abs())
        if jacobian.is_direct:
            size = torch.maximum(size, jacobian.largest_unknown((step.abs() - self._allowed).clamp_min(0)))
            slack = self._allowed / 2 * (self._excess > 1)[:, None]
        else:  # Another solve would double the cost of a step, so the equations' values stand in.
            slack = jacobian.terms(self._rounding) / 8
            size = jacobian.terms(size) + jacobian.largest_term((self.here.value.abs() - slack).clamp_min(0))
        size = size.clamp_min(torch.finfo(size.dtype).tiny)

        def distance(point: Linearization, correction: Tensor) -> Tensor:
            gap = correction if jacobian.is_direct else point.value
            return torch.linalg.vector_norm((gap.abs() - slack).clamp_min_(0) / size, dim=1)

        before = distance(self.here, self._step)

        def measure(point: Linearization) -> tuple[Tensor, Tensor]:
            correction = self._guess(point)
            return correction, distance(point, correction) / before

        return measure

    def _is_worth_keeping(self, rate: Tensor, is_moving: Tensor) -> bool:
        """Whether the steps still to go at this rate cost less than a new Jacobian and its quicker steps."""
        if not self.jacobian.is_direct or self.jacobian.is_singular:
            return False
        samples, size = self.here.z.shape
        # In steps. A small Jacobian's backward passes are batched into about the cost of one.
        price = size / 16 if self._shares else min(size / 4, samples * size**2 / 4096)
        if price < 1:
            return False
        remaining = ratio(self._step, self._allowed).log() / -rate.log()
        is_slow = is_moving & ~((rate < _SLOWEST_REUSE) & (remaining < price + 2))
        return not is_slow.any() or not (is_slow & ~self._is_within_noise(False)).any()

    def _is_within_noise(self, is_own: bool) -> Tensor:
        """Whether a step is so small that the function's rounding would explain its failure."""
        eps = self._options.eps
        imbalance = ratio(self.here.value, self.jacobian.terms(self._rounding))
        is_harmless = ratio(self._step, eps**0.5 * self._scale + 16 * eps * self._extent.clamp_min(1)) <= 1
        if not is_own:
            return is_harmless & (imbalance <= 128)
        return is_harmless | ((imbalance <= 8) & (ratio(self._step, self._scale) <= 0.03))

    def _backtrack(
        self, step: Tensor, lengths: Tensor, is_failing: Tensor, progress_at: _Measure
    ) -> tuple[Linearization, Tensor] | None:
        """Writes the step lengths of the failing rows. Those that find none, or need short ones too often,
        give up. Returns the point at `lengths` and its correction, if the last trial was there."""
        found = None
        trying = 1.0
        for cut in _CUTS[:2] if self._shares else _CUTS:
            trying /= cut
            self._give_up(is_failing & (ratio(trying * step, self._rounding) <= 1))
            is_failing = is_failing & self._is_open
            if not is_failing.any():
                break
            trial = self._evaluate(self.here.z + lengths.masked_fill(is_failing, trying)[:, None] * step)
            correction, rate = progress_at(trial)
            is_accepted = is_failing & (rate <= 1)
            lengths.masked_fill_(is_accepted, trying)
            self._damped_steps += is_accepted * (
                _PATIENCE // 3 if self._shares else 8 if trying < 1e-3 else 1
            )
            is_failing = is_failing & ~is_accepted
            found = None if is_failing.any() else (trial, correction)
        self._give_up(self._is_open & (is_failing | (self._damped_steps > _PATIENCE)))
        return found
