"""Per-sample bookkeeping: who has converged, who is making progress, how far there is to go."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .result import CONVERGED, DIVERGED, MAX_ITER, NON_FINITE, STALLED, SolveRecord

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_TINY = 1e-300
PROGRESS = 0.8  # A residual must fall by this factor to count as progress.
_BLOW_UP = 1e12
_STEPS_AT_FLOOR = 10


@dataclass(frozen=True)
class StoppingCriteria:
    """When a solve is over. `eps` is the precision at which the map computes."""

    tol: float | None
    relative: bool
    budget: int | None
    eps: float
    gain: float = 1.0

    @property
    def default_tol(self) -> float:
        return 1e-10 if self.eps < 1e-10 else 1e-5

    @property
    def tolerance(self) -> float:
        return self.default_tol if self.tol is None else self.tol

    @property
    def floor(self) -> float:
        """A relative residual that meets any tolerance."""
        return self.eps * (2.0 if self.eps < 1e-6 else 0.25)

    @property
    def noise(self) -> float:
        """A relative residual that meets any tolerance once it has stopped falling."""
        if self.eps > 1e-6:
            return 2.0 * self.eps
        return self.eps * min(max(64.0, 8.0 * self.gain), 8192.0)


def residual_norms(z: Tensor, fz: Tensor) -> Floats:
    """Each row's ‖fz − z‖ and ‖fz‖, on the host: the loop's read from the device."""
    if fz.requires_grad:
        z, fz = z.detach(), fz.detach()
    norm, difference = torch.linalg.vector_norm, fz - z
    norms = torch.stack((norm(difference, dim=1), norm(fz, dim=1))).cpu().numpy().astype(np.float64)
    if not 1e-12 < norms[1].min() <= norms.max() < 1e18:
        # The squares may have left the dtype's range.
        scale = torch.maximum(fz.abs().amax(1), z.abs().amax(1))[:, None]
        scale = scale.clamp_min(torch.finfo(fz.dtype).tiny)
        scaled = torch.stack((norm(difference / scale, dim=1), norm(fz / scale, dim=1), scale[:, 0]))
        norms = scaled.cpu().numpy().astype(np.float64)
        norms = norms[:2] * norms[2]
    return norms


class Monitor:
    """Follows every sample of a solve. Rows that have left the batch keep their last values.

    Attributes:
        rows: The samples that are still in the batch.
        open: Samples that have neither converged nor failed for good.
        blown: Open samples whose current iterate is useless.
        remaining: Steps that the slowest sample needs at its present rate.
    """

    def __init__(self, norms: Floats, goal: StoppingCriteria) -> None:
        count = norms.shape[1]
        self.goal = goal
        self._tol = goal.tolerance
        self._relative_tol = max(self._tol, goal.floor) if goal.relative else goal.default_tol
        self.rows = np.arange(count)
        self.open: Mask = np.isfinite(norms[0])
        self.blown = self._tried_zero = np.zeros(count, dtype=bool)
        self.codes = np.where(self.open, MAX_ITER, NON_FINITE)
        self.steps = np.zeros(count, dtype=np.int64)
        self.residuals = np.full(count, np.nan)
        self.history: list[float] = []
        self.checked_at: list[int] = []
        self.remaining = math.inf
        self.progress_at = 0
        self._norms = norms
        self._first_size = norms[1].copy()
        self._peak = self._mark = self._level = norms[0].copy()
        self._best = np.full(count, np.inf)
        self._best_relative = self._best.copy()
        self._best_at = self.steps.copy()
        self._cause = np.full(count, STALLED)

    def observe(self, norms: Floats, step: int, latest: bool = False) -> Mask:
        """Take in a check. Returns the rows whose iterate is their best so far (or `latest`)."""
        if norms.shape == self._norms.shape:
            self._norms = norms
        else:
            self._norms[:, self.rows] = norms
        gap, size = self._norms
        level = np.maximum(gap, 0.5 * self.goal.eps * size)
        # z = z + 1 has a tiny relative residual once z is huge. So a state that grew far beyond
        # its start is measured against the residual's peak, which a real solve leaves behind.
        self._peak = np.fmax(self._peak, gap)
        cap = np.maximum(4 * self._first_size, self._peak / math.sqrt(self._relative_tol))
        gap = np.where(size > cap, level, gap)
        relative = gap / (np.minimum(size, cap) + _TINY)
        if self.goal.relative:
            residual, excess = relative, relative / self._relative_tol
        else:
            residual, excess = gap, np.minimum(gap / (self._tol + _TINY), relative / self.goal.floor)
        met = excess <= 1
        better = met | (self.open & (np.isfinite(level) if latest else level < self._best))
        np.copyto(self._best, level, where=better)
        np.copyto(self._best_relative, relative, where=better)
        np.copyto(self.residuals, residual, where=better)
        self._best_at[better] = self.steps[self.open] = step
        if self.goal.noise > self._relative_tol or not self.goal.relative:
            resting = step - self._best_at >= _STEPS_AT_FLOOR
            met |= resting & (self._best_relative <= self.goal.noise)
        self.codes[met] = CONVERGED
        self.open &= ~met
        self.history.append(float(self.residuals.max() if latest else residual.max()))
        self.checked_at.append(step)
        if len(self.checked_at) > 1 and self.open.any():
            self._follow(level, excess, step)
        elif step and (worst := relative.max()) < 1:  # After a head start, from a residual of about 1.
            self.remaining = float(step * np.log(excess.max()) / -np.log(worst))
        return better[self.rows]

    def _follow(self, level: Floats, excess: Floats, step: int) -> None:
        self.blown = self.open & ~(level < _BLOW_UP * self._best)
        if self.blown.any():
            grew = self._peak > 1e3 * self._best
            self._cause[self.blown & (self._cause == STALLED)] = NON_FINITE
            self._cause[self.blown & (grew | np.isinf(level))] = DIVERGED
        progressed = self.open & (level < PROGRESS * self._mark)
        if progressed.any():
            self._mark = np.where(progressed, level, self._mark)
            self.progress_at = step
        slowest = (np.log(self._level / level) / np.log(excess))[self.open].min()
        self.remaining = (step - self.checked_at[-2]) / slowest if slowest > 0 else math.inf
        self._level = level

    def vanishing(self) -> Mask | None:
        """Rows that have shrunk to rounding level, each once. No relative test passes on the way
        to a zero solution, so the loop restarts them from zero itself."""
        found = self.open & (self._norms[1] < self.goal.floor * self._first_size) & ~self._tried_zero
        if not found.any():
            return None
        self._tried_zero = self._tried_zero | found
        return found[self.rows]

    def restart(self) -> None:
        """The loop goes back to the best iterates."""
        self._peak = self._level = self._best.copy()
        self.remaining = math.inf

    def record(self, solver: str, steps: int, evaluations: int) -> SolveRecord:
        course = (self.history, self.checked_at, self.codes, self.steps, self.residuals)
        return SolveRecord(solver, steps, evaluations, *course)

    def give_up(self, on: Mask) -> None:
        self.codes[on] = self._cause[on]
