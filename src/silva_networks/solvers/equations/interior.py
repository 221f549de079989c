"""Quadratic programs by Mehrotra's predictor-corrector, finished by solving on the active constraints.

The interior-point steps only have to show which constraints are active. The polish then gives the
solution to rounding, so it is tried early, and the samples that it solves leave the batch.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..result import MAX_ITER, STALLED
from .kkt import FAINT, NormalEquations, Program, proximal_solver, refine, times
from .progress import Progress, Steps

_FIRST_POLISH = 1e-4  # The error at which the active set is first guessed.
_POLISH_ROUNDS = 4
_PATIENCE = 30
_MOST_STEPS = 300
_TO_BOUNDARY = 0.995
LOOSEST = 1e-9  # The error that will do once no step lessens it.


class _Iterate(NamedTuple):
    """`slack` and `price` (the multiplier) are (batch, sides, constraints), and `free_price` is that of
    the equalities. A step has the same fields."""

    z: Tensor
    free_price: Tensor
    slack: Tensor
    price: Tensor


class _Barrier:
    """Interior-point steps on the inequalities sign · Az + slack = limit."""

    def __init__(self, program: Program, sides: Tensor) -> None:
        self.program = program
        self.sides = sides
        self.sign = (2.0 * sides - 1).to(program.q)[:, None]
        self.is_equality = program.lower == program.upper
        limits = torch.stack((-program.lower, program.upper), 1)[:, sides]
        is_used = limits.isfinite() & ~self.is_equality[:, None]
        self._used = is_used.to(limits.dtype)
        self._count = self._used.sum((1, 2)).clamp_min(1)
        self._limits = limits.where(is_used, 0)
        self._equality = self.is_equality.to(limits.dtype)
        self._targets = program.lower.where(self.is_equality, 0)

    def start(self) -> _Iterate:
        """The minimum with a penalty for the bounds, and slacks and prices that are well centred."""
        _, q, A, lower, upper = self.program
        weights = self._used.amax(1) + 1e3 * self._equality
        nearest = torch.zeros_like(lower).clamp(lower, upper)
        z = NormalEquations(self.program, weights, 1e-6).solve(times(A.mT, weights * nearest) - q)
        room = (self._limits - self.sign * times(A, z)[:, None]) * self._used
        margin = (-1.5 * room.amin((1, 2), True)).clamp_min(0.3)
        slack = torch.maximum(room, margin)
        return _Iterate(z, torch.zeros_like(lower), slack, self._used * margin**2 / slack)

    def dual(self, point: _Iterate) -> Tensor:
        return point.free_price + (self.sign * point.price).sum(1)

    def active_sides(self, point: _Iterate) -> Tensor:
        """1 where the upper bound seems to hold with equality, −1 for the lower one, and otherwise 0."""
        return (self.sign * (point.price > point.slack)).sum(1).where(~self.is_equality, 1)

    def step(self, point: _Iterate) -> _Iterate:
        P, q, A, *_ = self.program
        z, _, slack, price = point
        values = times(A, z)
        gradient = times(P, z) + q + times(A.mT, self.dual(point))
        excess = self.sign * values[:, None] + slack - self._limits
        products = slack * price
        gap = products.sum((1, 2)) / self._count
        regularization = (1e-4 * gap).clamp(1e-11, 1e-7)[:, None]
        softness = self._used / torch.addcmul(slack, price, regularization[:, None])
        weights = price * softness
        stiffness = self._equality / regularization
        pull = stiffness * (values - self._targets)
        normal = NormalEquations(self.program, weights.sum(1) + stiffness, regularization / 100)

        def direction(surplus: Tensor) -> _Iterate:
            """Newton's step that lowers each slack · price by `surplus`."""
            push = weights * excess - softness * surplus
            dz = -normal.solve(gradient + times(A.mT, (self.sign * push).sum(1) + pull))
            change = times(A, dz)
            signed = self.sign * change[:, None]
            dprice = torch.addcmul(push, weights, signed)
            dslack = (regularization[:, None] * dprice - excess - signed) * self._used
            return _Iterate(dz, torch.addcmul(pull, stiffness, change), dslack, dprice)

        guess = direction(products)
        length = self._longest(point, guess).clamp_max(1)
        reached = (slack.addcmul(length, guess.slack) * price.addcmul(length, guess.price)).sum((1, 2))
        target = gap * (reached / self._count / gap).nan_to_num(0.0).clamp(1e-3, 1) ** 3
        move = direction(products + guess.slack * guess.price - target[:, None, None])
        length = (_TO_BOUNDARY * self._longest(point, move)).clamp_max(1)
        lengths = (length[:, 0], length[:, 0], length, length)
        return _Iterate(*map(torch.addcmul, point, lengths, move))

    def _longest(self, point: _Iterate, move: _Iterate) -> Tensor:
        """The step length at which a slack or a price reaches zero."""
        rates = torch.minimum(move.slack / point.slack, move.price / point.price.clamp_min(1e-300))
        return -1 / rates.amin((1, 2), True).clamp_max(-1e-300)


class InteriorPoint:
    """Solves scaled programs. `progress.z` holds each solution beside its multipliers.

    A sample stalls if it is not solved, and also if only its large forces are in balance.

    Attributes:
        sides: For each constraint 1 if its upper bound is active, −1 if its lower one is, and otherwise 0.
    """

    def __init__(self, program: Program, tol: float) -> None:
        self._program = program
        self._tol = tol
        self.progress = Progress(torch.zeros_like(torch.cat((program.q, program.lower), 1)), None)
        self.sides = torch.zeros_like(program.lower)

    def steps(self) -> Steps:
        progress = self.progress
        rows = progress.rows_with(MAX_ITER)
        has_lower = (self._program.lower.isfinite() & (self._program.lower < self._program.upper)).any()
        barrier = _Barrier(self._program, torch.tensor([0, 1] if has_lower else [1], device=rows.device))
        point = barrier.start()
        polish_at = torch.full_like(progress.errors, _FIRST_POLISH)
        record = torch.full_like(polish_at, torch.inf)
        waited = torch.zeros_like(rows)
        for left in reversed(range(_MOST_STEPS)):
            dual = barrier.dual(point)
            sides = barrier.active_sides(point)
            errors = barrier.program.error(point.z, dual)
            self._offer(rows, point.z, dual, sides, errors / FAINT)
            waited = torch.where(errors < 0.9 * record, 0, waited + 1)
            record = torch.where(waited == 0, errors, record)
            is_stuck = (waited > _PATIENCE) | ~point.z.isfinite().all(1) | (left == 0)
            is_ripe = (errors < polish_at) | is_stuck
            if is_ripe.float().mean() >= 0.75 or is_stuck.any():
                self._polish(rows, barrier.program, point.z, dual, sides)
                polish_at = torch.minimum(polish_at, errors / 100)
                best = progress.errors[rows]
                is_solved = best <= torch.where(is_stuck, max(self._tol, LOOSEST), self._tol)
                progress.finish(rows[is_stuck | is_solved], STALLED)
                is_hidden = barrier.program.hides_error(
                    progress.z[rows], self.sides[rows], max(self._tol, LOOSEST)
                )
                progress.finish(rows[is_solved & ~is_hidden])
                staying = (~is_solved & ~is_stuck).nonzero()[:, 0]
                if not len(staying):
                    return
                barrier = _Barrier(barrier.program.take(staying), barrier.sides)
                point = _Iterate(*(part[staying] for part in point))
                rows, polish_at, record, waited = (
                    part[staying] for part in (rows, polish_at, record, waited)
                )
            yield
            point = barrier.step(point)

    def _polish(self, rows: Tensor, program: Program, z: Tensor, dual: Tensor, sides: Tensor) -> None:
        """Solves with the guessed constraints as equalities, and corrects the guess a few times."""
        for _ in range(_POLISH_ROUNDS):
            solve = proximal_solver(program, sides != 0)
            z, dual, _ = refine(program, sides != 0, solve, -program.q, program.bound(sides), z, dual)
            is_released = (sides * dual < 0) & (program.lower < program.upper)
            dual = dual.masked_fill(is_released, 0)
            errors = program.entrywise_error(z, dual)
            self._offer(rows, z, dual, sides, errors)
            values = times(program.A, z)
            violated = (values - values.clamp(program.lower, program.upper)).sign()
            guess = torch.where(sides == 0, violated, sides.masked_fill(is_released, 0))
            staying = ((errors > 1e-12) & (guess != sides).any(1)).nonzero()[:, 0]
            if not len(staying):
                return
            program = program.take(staying)
            rows, z, dual, sides = (part[staying] for part in (rows, z, dual, guess))

    def _offer(self, rows: Tensor, z: Tensor, dual: Tensor, sides: Tensor, errors: Tensor) -> None:
        """Keeps the candidates that are their sample's best so far."""
        self.progress.evaluations += 1
        better = (errors < self.progress.errors[rows]).nonzero()[:, 0]
        self.progress.note(rows[better], torch.cat((z, dual), 1)[better], errors[better])
        self.sides[rows[better]] = sides[better]
