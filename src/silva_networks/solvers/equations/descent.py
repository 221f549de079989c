"""Descent to the neighbourhood of a local minimum, by Newton steps that leave saddles.

With a proximal operator the unknown is u, and the point that it stands for is z = prox(u). A minimum is
then a root of ∇f(z) + (u − z) / step (Robinson's normal map), and f is only called at feasible points.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..products import Product
from ..result import DIVERGED, NON_FINITE, STALLED
from .curvature import Curvature, dense_curvature, krylov_curvature
from .faces import Face, Prox, preimage
from .jacobians import Linearization, probes, ratio
from .newton import Options
from .progress import Progress, Steps

_CUTS = (2,) * 3 + (4,) * 40  # Of the step length, one after another.
_PATIENCE = 16
_GROWTH = 3.0  # Not 2, which would land exactly on an inflection point such as that of z³.
_CORNER_STARTS = 8
_CORNER_STEPS = 24
_POLL_LENGTHS = (1.0, 0.1, 1e-2, 1e-3, 1e-4)


@dataclass(frozen=True)
class Objective:
    """f + h on rows, where h is known only through its proximal operator.

    Attributes:
        value: f, as one column.
        equations: The gradient of f, or with `prox` the normal map.
        step: The one that `equations` gives to `prox`.
    """

    value: Product
    equations: Product
    prox: Prox | None = None
    step: float = 1.0


class _Point(NamedTuple):
    """`u`, the point `z` that it stands for, and there f and its gradient."""

    u: Tensor
    z: Tensor
    value: Tensor
    gradient: Tensor

    def where(self, chosen: Tensor, other: _Point) -> _Point:
        """This point in the `chosen` rows, and `other` in the rest."""
        if chosen.all():
            return self
        return _Point(*(torch.where(chosen[:, None], *pair) for pair in zip(self, other, strict=True)))


class Descent:
    """Lowers the objective of some `rows` of the batch until Newton's step is short and no direction of
    negative curvature remains. Rows that get there stay open, for Newton's method to finish.

    Attributes:
        here: The equations at the latest iterate.
        outward: At a corner that holds a row against negative curvature, a least move out of the feasible
            set. Autograd then sees the corner as binding.
        is_cut_short: Whether the limit on the steps ended the descent.
    """

    def __init__(
        self, objective: Objective, start: Tensor, rows: Tensor, progress: Progress, options: Options
    ) -> None:
        self._objective = objective
        self._rows = rows
        self._progress = progress
        self._options = options
        self._point = self._evaluate(start)
        self._extent = self._point.z.abs()
        self.outward = torch.zeros_like(start)
        self.is_cut_short = False
        self._prox_step = objective.step
        self._is_open = (self._point.value + self._point.gradient).isfinite().all(1)
        progress.finish(rows[~self._is_open], NON_FINITE)

    def _near(self, z: Tensor) -> Tensor:
        """For each unknown, the length of step below which Newton's method needs no line search."""
        return self._options.eps ** (1 / 3) * (z.abs() + 1e-2 * self._extent)

    def is_far(self, u: Tensor, factor: float = 1.0) -> Tensor:
        """Whether `u` is beyond `factor` times what is near the iterate. The multipliers u − z are judged by
        the largest, since one near zero is no more exact than the others."""
        old = self._point
        prox = self._objective.prox
        z = u if prox is None else prox(u, self._objective.step)
        near = self._near(old.z)
        largest = self._options.eps ** (1 / 3) * (old.u - old.z).abs().amax(1, True)
        return (ratio(z - old.z, near) > factor) | (ratio(u - old.u, near + largest) > factor)

    def steps(self, limit: int) -> Steps:
        previous = torch.full_like(self._point.value[:, 0], torch.inf)
        idleness = torch.zeros_like(self._rows)
        for _ in range(limit):
            self.here = Linearization(self._objective.equations, self._point.u)
            curvature = self._curvature()
            length = ratio(curvature.step, self._near(self._point.z))
            is_resting = self._is_open & (length <= 1)
            # Slow convergence means that the curvature is vanishing, as it does at an inflection point.
            is_doubtful = curvature.is_flat | (length > previous / 10) | (self._objective.prox is not None)
            previous = length
            before = self._point
            has_moved, is_blocked = self._search(curvature, self._is_open & ~is_resting)
            # A constraint that has just blocked the step would be freed again, only to block the next.
            has_moved |= is_blocked | self._proximal_search(self._is_open & ~is_blocked, has_moved)
            has_moved |= self._release(self._is_open & ~has_moved)
            has_moved |= self._poll(curvature, self._is_open & ~has_moved & (is_doubtful | ~is_resting))
            # Steps that change neither f nor z visibly may be following rounding.
            is_visible = (self._point.value - before.value)[:, 0].abs() > self._noise(before)
            is_still = ratio(self._point.z - before.z, self._near(before.z)) <= 1
            idleness = torch.where(is_visible & ~is_still, 0, idleness + ~is_blocked * (1 + 3 * is_still))
            has_moved &= (idleness <= _PATIENCE) | curvature.is_saddle
            has_moved |= self._leave_saddle(curvature, self._is_open & ~has_moved & curvature.is_saddle)
            self._fail(
                has_moved & ~(self._point.z.abs().amax(1) < torch.finfo(length.dtype).max ** 0.45), DIVERGED
            )
            self._is_open &= has_moved
            self._progress.note(self._rows, before.u, length * self._options.eps ** (1 / 3))
            if not has_moved.any():
                return
            yield
            self._extent = torch.maximum(self._extent, self._point.z.abs())
        self.here = Linearization(self._objective.equations, self._point.u)
        self.is_cut_short = True
        self._fail(self._is_open, STALLED)

    def refuse_saddles(self) -> None:
        """The checks of `steps` alone, for a start that must be taken as it is."""
        self.here = Linearization(self._objective.equations, self._point.u)
        curvature = self._curvature()
        is_saddle = self._is_open & curvature.is_saddle
        has_moved = self._poll(curvature, is_saddle)
        self._fail(has_moved | self._leave_saddle(curvature, is_saddle & ~has_moved), STALLED)

    def _fail(self, chosen: Tensor, code: int) -> None:
        self._progress.finish(self._rows[chosen], code)
        self._is_open = self._is_open & ~chosen

    def _evaluate(self, u: Tensor) -> _Point:
        prox = self._objective.prox
        z = u if prox is None else prox(u, self._objective.step)
        point = Linearization.at_trial(self._objective.value, z)
        return _Point(u, z, point.value[:, :1], point.vjp(torch.ones_like(point.value)))

    def _curvature(self) -> Curvature:
        prox = self._objective.prox
        step = self._objective.step
        inward = self._inward()
        u = self._point.u + inward if inward.any() else self._point.u
        here = self.here if u is self._point.u else Linearization(self._objective.equations, u)
        projection = prox and Linearization(lambda u: prox(u, step), u)
        if self._options.is_dense(u):
            return dense_curvature(self._objective.equations, here, projection, step, self._options.eps)
        return krylov_curvature(here, projection, self._options.eps)

    def _inward(self) -> Tensor:
        """A least move inside each bound that u touches without pushing. On the bound itself autograd may
        give either slope, and that of the outside would hide the way off a maximum."""
        prox = self._objective.prox
        step = self._objective.step
        u = self._point.u
        if prox is None or not (is_free := u == self._point.z).any():
            return torch.zeros_like(u)
        finfo = torch.finfo(u.dtype)
        nudge = is_free * (finfo.eps * u.abs() + finfo.tiny)
        can_rise, can_fall = (prox(beside, step) != u for beside in (u + nudge, u - nudge))
        return nudge * (can_rise.int() - can_fall.int())

    def _noise(self, trial: _Point) -> Tensor:
        """How much of a change in the objective may be rounding."""
        old = self._point
        sensitivity = ((old.gradient * old.z).abs() * (trial.z != old.z)).sum(1)
        return 8 * self._options.eps * (old.value[:, 0].abs() + sensitivity)

    def _change(self, trial: _Point, trusts_slopes: Tensor | bool = True) -> Tensor:
        """By how much the objective is higher at `trial`. Where rounding hides that, the slopes tell."""
        old = self._point
        move = trial.z - old.z
        change = (trial.value - old.value)[:, 0]
        by_slopes = ((trial.gradient + old.gradient) * move).sum(1) / 2
        change = torch.where((change.abs() <= self._noise(trial)) & trusts_slopes, by_slopes, change)
        if self._objective.prox is not None:
            change = change + self._penalty_change(trial, move)
        return change.where(change.isfinite() & trial.gradient.isfinite().all(1), torch.inf)

    def _penalty_change(self, trial: _Point, move: Tensor) -> Tensor:
        """An upper bound on the change in h. The subgradient at the end gives one that is exact within a
        face. Across faces the slopes of Moreau's envelope give another, which is zero for a constraint."""
        prox = self._objective.prox
        assert prox is not None
        most, least = (((end.u - end.z) * move).sum(1) / self._objective.step for end in (trial, self._point))
        step = self._objective.step * self._options.eps**0.25
        points = [torch.add(self._point.z, move, alpha=k / 4) for k in range(1, 5)]
        slopes = torch.stack([z - prox(z, step) for z in points]) / step
        smoothing = step * slopes.square().sum(2).amax(0)
        noise = 4 * self._options.eps * (trial.z * move).abs().sum(1) / step
        integral = (slopes.mean(0) * move).sum(1)
        is_convex = least <= most + noise
        return torch.where(is_convex, torch.minimum(most, integral + smoothing + noise), integral)

    def _search(self, curvature: Curvature, is_searching: Tensor) -> tuple[Tensor, Tensor]:
        """Backtracks along Newton's step, or lengthens it while that pays. Returns the rows that moved, and
        those in which the step was cut short on another face of the proximal operator."""
        has_moved = torch.zeros_like(is_searching)
        refused = torch.zeros_like(curvature.step)
        best = self._point
        length = 1.0
        for cut in _CUTS:
            if not is_searching.any():
                break
            trial = self._evaluate(
                self._point.u + torch.where(is_searching[:, None], length * curvature.step, 0)
            )
            change = self._change(trial)
            is_accepted = is_searching & (change < 1e-4 * length * curvature.slope.clamp_max(0))
            if length == 1:  # A quadratic falls by half its slope. A fall well beyond that promises more.
                trial = self._lengthen(trial, change, is_accepted & (change < 0.55 * curvature.slope))
            best = trial.where(is_accepted, best)
            has_moved |= is_accepted
            is_searching = is_searching & ~is_accepted
            refused = torch.where(is_searching[:, None], length * curvature.step, refused)
            length /= cut
            is_searching &= ratio(length * curvature.step, self._options.eps * self._point.u.abs()) > 1
        is_blocked = torch.zeros_like(has_moved)
        if self._objective.prox is not None and refused.any():
            face = self._face()
            is_blocked = refused.any(1) & face.is_left(best.u - self._point.u)
            best, has_crossed = self._cross(face, refused * ~is_blocked[:, None], best)
            is_blocked |= has_crossed
        self._point = best
        return has_moved, is_blocked

    def _face(self) -> Face:
        prox = self._objective.prox
        assert prox is not None
        return Face(
            lambda u: prox(u, self._objective.step), self._point.u + self._inward(), self._options.eps
        )

    def _cross(self, face: Face, move: Tensor, best: _Point) -> tuple[_Point, Tensor]:
        """Follows `move` just over the edge of `face`, which backtracking would only ever approach. Returns
        that point where it is no worse than `best`, and those rows."""
        is_crossing = move.any(1) & face.is_left(move)
        if not is_crossing.any():
            return best, is_crossing
        trial = self._evaluate(self._point.u + face.exit(move * is_crossing[:, None]))
        is_crossing &= (trial.u != self._point.u).any(1)
        is_crossing &= self._change(trial) <= self._change(best) + self._noise(trial)
        return trial.where(is_crossing, best), is_crossing

    def _release(self, is_stuck: Tensor) -> Tensor:
        """Moves the multipliers towards the gradient until one frees its constraint. A proximal gradient step
        is too short for that where other unknowns are far stiffer. Returns the rows that moved."""
        if self._objective.prox is None or not is_stuck.any():
            return torch.zeros_like(is_stuck)
        face = self._face()
        move = -self._objective.step * self.here.value.where(is_stuck[:, None], 0)
        self._point, has_moved = self._cross(face, move - face.tangential(move), self._point)
        return has_moved

    def _lengthen(self, best: _Point, change: Tensor, is_growing: Tensor) -> _Point:
        for _ in range(4):
            if not is_growing.any():
                break
            trial = self._evaluate(
                torch.where(is_growing[:, None], self._point.u.lerp(best.u, _GROWTH), best.u)
            )
            longer = self._change(trial)
            is_growing = is_growing & (longer < change - self._noise(trial))
            best = trial.where(is_growing, best)
            change = longer
        return best

    def _proximal_search(self, is_searching: Tensor, has_moved: Tensor) -> Tensor:
        """A proximal gradient step, which is what frees a constraint or a zero. Returns the rows in which it
        changed u so much that Newton's step must be looked at again."""
        prox = self._objective.prox
        full_step = self._objective.step
        if prox is None or not is_searching.any():
            return torch.zeros_like(is_searching)
        old = best = self._point
        step = min(full_step, 4 * self._prox_step)
        for _ in range(len(_CUTS)):
            shifted = old.z - step * old.gradient
            z = prox(shifted, step)
            u = (
                shifted
                if step == full_step
                else preimage(prox, z, (old.z - z) / step - old.gradient, full_step)
            )
            trial = self._evaluate(torch.where(is_searching[:, None], u, old.u))
            is_accepted = is_searching & (self._change(trial) <= 0)
            best = trial.where(is_accepted, best)
            is_searching = (
                is_searching & ~is_accepted & (ratio(z - old.z, 4 * self._options.eps * old.z.abs()) > 1)
            )
            if not is_searching.any():
                break
            step /= 4
        self._prox_step = step
        self._point = best.where(has_moved | self.is_far(best.u), old)
        return (self._point.u != old.u).any(1)

    def _poll(self, curvature: Curvature, is_polling: Tensor, direction: Tensor | None = None) -> Tensor:
        """Looks for lower ground along `direction`, or the flattest one. Returns the rows that found some."""
        has_moved = torch.zeros_like(is_polling)
        if not is_polling.any():
            return has_moved
        best = self._point
        reach = self._extent.amax(1, True)
        direction = curvature.flattest() if direction is None else direction
        direction = (direction / direction.abs().amax(1, True)).nan_to_num(0.0) * reach.where(reach > 0, 1)
        for length in (sign * length for length in _POLL_LENGTHS for sign in (1, -1)):
            trial = self._evaluate(self._point.u + length * direction * is_polling[:, None])
            margin = torch.where(curvature.is_saddle, 0, self._noise(trial) + curvature.rounding(trial.z))
            is_lower = is_polling & (self._change(trial, curvature.is_saddle) < -margin)
            best = trial.where(is_lower, best)
            has_moved |= is_lower
            is_polling = is_polling & ~is_lower
            if not is_polling.any():
                break
        self._point = best
        return has_moved

    def _leave_saddle(self, curvature: Curvature, is_stuck: Tensor) -> Tensor:
        """For rows that the most negative curvature did not lead down. At a corner, as of xy on x, y ≥ 0, it
        may lead out of the feasible set, and then only the directions that stay inside count. Returns the
        rows that moved."""
        has_moved = torch.zeros_like(is_stuck)
        if not is_stuck.any():
            return has_moved
        is_corner = (
            is_stuck & self._is_blocked(curvature.flattest()) & self._is_blocked(-curvature.flattest())
        )
        self._fail(is_stuck & ~is_corner, STALLED)
        for direction in probes(_CORNER_STARTS, self._point.u):
            if (is_left := is_corner & ~has_moved).any():
                lowest = self._lowest_feasible(direction.expand_as(self._point.u))
                has_moved |= self._poll(
                    curvature._replace(is_saddle=torch.zeros_like(is_left)), is_left, lowest
                )
        self.outward = torch.where((is_corner & ~has_moved)[:, None], -self._inward(), self.outward)
        return has_moved

    def _feasible(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        """A short move of u along `direction`, and the move of z that it gives."""
        assert self._objective.prox is not None
        reach = self._extent.amax(1, True)
        length = self._options.eps ** (1 / 3) * reach.where(reach > 0, 1)
        move = (direction / direction.abs().amax(1, True)).nan_to_num(0.0) * length
        return move, self._objective.prox(self._point.u + move, self._objective.step) - self._point.z

    def _is_blocked(self, direction: Tensor) -> Tensor | bool:
        if self._objective.prox is None:
            return False
        move, allowed = self._feasible(direction)
        return ratio(allowed - move, move.abs().amax(1, True)) > 0.01

    def _lowest_feasible(self, direction: Tensor) -> Tensor:
        """Turns `direction` towards the feasible one of least curvature, by projected gradient steps."""
        old = self._point
        for _ in range(_CORNER_STEPS):
            move = self._feasible(direction)[1]
            bend = self._evaluate(old.u + move).gradient - old.gradient
            direction = move - (
                bend * move.norm(dim=1, keepdim=True) / (2 * bend.norm(dim=1, keepdim=True))
            ).nan_to_num(0.0)
        return self._feasible(direction)[1]
