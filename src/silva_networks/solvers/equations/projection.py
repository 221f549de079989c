"""Strictly convex programs by a primal-dual active-set method, which takes a few cheap steps or fails.

With P = LLᵀ and x = Lᵀz, a program is the projection of a point on the polyhedron lower ≤ Bx ≤ upper.
Each step projects on the guessed constraints alone, and guesses again. Where many constraints compete,
steps of Douglas-Rachford splitting (ADMM) make the first guess.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import NamedTuple

import torch
from torch import Tensor

from .kkt import Program, take, times
from .progress import Progress, Steps

# For each round: the splitting steps that make its first guess, the most guesses, and whether each changes
# only one constraint.
_ROUNDS = ((0, 10, False), (40, 1, False), (30, 24, True))
_CROWDED = 0.6  # Violated constraints for each variable, beyond which an unaided guess seldom settles.
_PENALTY = 8.0
_RELAXATION = 1.8
_FEW = 12
_RIDGE = 1e-13  # For constraints that repeat each other.
_WORTH_CUTTING = 1 << 15  # Elements of B below which finished samples may as well stay in the batch.


class Projection:
    """`factor` is P's Cholesky factor. It and A may each be shared by the batch."""

    def __init__(self, program: Program, factor: Tensor) -> None:
        self._program = program
        self._factor = factor
        normals = torch.linalg.solve_triangular(factor, program.A.mT, upper=False).mT
        lengths = torch.linalg.vector_norm(normals, dim=2)
        self._units = torch.where(lengths > 0, 1 / lengths, 1)
        self._normals = (normals * self._units[:, :, None]).contiguous()

    def steps(self, progress: Progress, sides: Tensor, tol: float) -> Steps:
        """Finishes the samples that it solves, and writes their active `sides`."""
        program = self._program
        point = -self._whiten(program.q)
        values = times(self._normals, point)
        bounds = (program.lower * self._units, program.upper * self._units)
        rows = torch.arange(len(point), device=point.device)
        urgency = torch.zeros_like(values).masked_fill_(program.lower == program.upper, torch.inf)
        batch = _Batch(rows, self._normals, *bounds, point, values, urgency, values.clamp(*bounds))
        x = point.clone()
        y = torch.zeros_like(values)
        face = None
        is_crowded = (values != batch.iterate).count_nonzero() > _CROWDED * point.numel()
        for warm_up, most, is_careful in _ROUNDS[1 if is_crowded else 0 :]:
            if progress.is_last_step or not len(batch.rows):
                break
            batch, pushed = batch.split(warm_up) if warm_up else (batch, values)
            batch, face = yield from _settle(batch, pushed, most, is_careful, (x, y, sides), progress)
        is_whole = face is not None and face.is_active.shape == sides.shape
        self._face = face if face and is_whole else _Face(self._normals, sides.abs())
        self._judge(progress, x, y, tol)

    def _judge(self, progress: Progress, x: Tensor, y: Tensor, tol: float) -> None:
        program = self._program
        z = self._unwhiten(x)
        dual = y * self._units
        sizes = program.P.diagonal(dim1=1, dim2=2).rsqrt()
        lengths = torch.linalg.vector_norm(program.A * sizes[:, None], dim=2)
        errors = program.error(z, dual, sizes, torch.where(lengths > 0, 1 / lengths, 1), floor=1e-300)
        progress.z = torch.cat((z, dual), 1)
        progress.errors = errors
        progress.evaluations += 1
        # Anything short of rounding means that P is too nearly singular for this method.
        progress.finish((errors <= min(tol, 1e-11)) & self._face.is_regular)

    def solve(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The z and y of Pz + Aᵀy = a, with Az = b on the constraints that were found to be active."""
        point = self._whiten(a)
        x, y = self._face.project(point, times(self._normals, point) - b * self._units)
        return self._unwhiten(x), y * self._units

    def _whiten(self, v: Tensor) -> Tensor:
        return _solve_triangular(self._factor, v, upper=False)

    def _unwhiten(self, x: Tensor) -> Tensor:
        return _solve_triangular(self._factor.mT, x, upper=True)


def _solve_triangular(matrix: Tensor, v: Tensor, upper: bool) -> Tensor:
    columns = v.T[None] if len(matrix) == 1 else v[:, :, None]
    return torch.linalg.solve_triangular(matrix, columns, upper=upper).mT.reshape(v.shape)


class _Batch(NamedTuple):
    """The `rows` that are still open. Each projects `point`, at which the constraints have `values`.

    Attributes:
        urgency: Infinite for an equality, and otherwise zero.
        iterate: That of the splitting method.
    """

    rows: Tensor
    normals: Tensor
    lower: Tensor
    upper: Tensor
    point: Tensor
    values: Tensor
    urgency: Tensor
    iterate: Tensor

    def bounds(self, sides: Tensor) -> Tensor:
        return torch.where(sides < 0, self.lower, self.upper)

    def guess(self, pushed: Tensor) -> tuple[Tensor, Tensor]:
        """From the constraints' values plus their multipliers, how active each seems, and on which side."""
        excess = pushed - pushed.clamp(self.lower, self.upper)
        return excess.abs().add_(self.urgency), excess.add_(self.urgency).sign_()

    def pivot(self, dual: Tensor, sides: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Lawson and Hanson's step, which cannot cycle. `dual` moves towards the face's multipliers `y`, and
        the first to reach zero leaves. If none does, the constraint that `x` violates most enters."""
        is_wrong = sides * y + self.urgency < 0
        length, first = torch.where(is_wrong, dual / (dual - y), 1).min(1, True)
        values = times(self.normals, x)
        excess = (values - values.clamp(self.lower, self.upper)) * (sides == 0)
        worst = excess.abs().argmax(1, True)
        entered = sides.scatter_add(1, worst, excess.gather(1, worst).sign())
        sides = torch.where(is_wrong.any(1, True), sides.scatter(1, first, 0), entered)
        return dual.lerp(y, length) * sides.abs(), sides

    def split(self, steps: int) -> tuple[_Batch, Tensor]:
        """Takes splitting steps, and returns what `guess` needs. That is only a guess, so float32 will do."""
        normals = self.normals.float()
        gram = normals.mT @ normals
        gram.diagonal(dim1=1, dim2=2).add_(1 / _PENALTY)
        factor = torch.linalg.cholesky_ex(gram.mT)[0]
        basis = torch.linalg.solve_triangular(factor, normals.mT, upper=False).contiguous()
        transposed = basis.mT.contiguous()
        pull = _solve_triangular(factor, self.point.float() / _PENALTY, upper=False)
        lower, upper, pull, iterate = (
            part.float().reshape(len(basis), -1, part.shape[1])
            for part in (self.lower, self.upper, pull, self.iterate)
        )
        for _ in range(steps):
            feasible = iterate.clamp(lower, upper)
            inner = torch.baddbmm(pull, iterate.lerp(feasible, 2), transposed)
            iterate = iterate.add(torch.bmm(inner, basis).sub_(feasible), alpha=_RELAXATION)
        iterate = iterate.flatten(0, 1).double().nan_to_num_(0.0)
        return self._replace(iterate=iterate), iterate.clamp(self.lower, self.upper).lerp_(iterate, _PENALTY)


def _settle(
    batch: _Batch, pushed: Tensor, most: int, is_careful: bool, found: tuple[Tensor, ...], progress: Progress
) -> Generator[None, None, tuple[_Batch, _Face]]:
    """Guesses until a guess repeats itself, and writes the point, the multipliers and the sides into `found`.
    Returns the rows that are still open, and the last face."""
    scores, guess = batch.guess(pushed)
    dual = pushed - pushed.clamp(batch.lower, batch.upper)
    for left in reversed(range(most)):
        yield
        face = _Face(batch.normals, scores, spare=is_careful)
        used = guess * face.is_active
        x, y = face.project(batch.point, batch.values - batch.bounds(used))
        if is_careful:
            dual, guess = batch.pivot(dual * face.is_active, used, x, y)
            scores = guess.abs()
        else:
            scores, guess = batch.guess(times(batch.normals, x) + y)
        is_over = not left or torch.equal(guess, used) or progress.is_last_step
        if not is_over and batch.normals.numel() <= _WORTH_CUTTING:
            continue
        staying = (guess != used).any(1).nonzero()[:, 0]
        if is_over or 4 * len(staying) <= 3 * len(x):
            for whole, part in zip(found, (x, y, used), strict=True):
                whole.index_copy_(0, batch.rows, part)
            *parts, scores, guess, dual = take((*batch, scores, guess, dual), staying, len(x))
            batch = _Batch(*parts)
        if is_over:
            break
    return batch, face


class _Face:
    """The constraints with a positive score, or as many of the highest as there are variables, or with
    `spare` one more."""

    def __init__(self, normals: Tensor, scores: Tensor, spare: bool = False) -> None:
        shared, constraints, variables = normals.shape
        self._index = None
        self._is_used = self.is_active = scores > 0
        if constraints > min(variables, _FEW):  # Then it pays to leave the others out of the matrices.
            count = min(variables + spare, max(1, int(scores.count_nonzero(1).max())))
            scores, self._index = scores.topk(count, sorted=False)
            self._is_used = scores > 0
            self.is_active = torch.zeros_like(self.is_active).scatter_(1, self._index, self._is_used)
            offsets = torch.arange(0, shared * constraints, constraints, device=scores.device)[:, None]
            normals = normals.flatten(0, 1).index_select(0, (self._index + offsets).flatten())
            normals = normals.view(-1, count, variables)
        self._normals = normals * self._is_used.unsqueeze(2).to(normals.dtype)
        gram = torch.bmm(self._normals, self._normals.mT)
        gram.diagonal(dim1=1, dim2=2).fill_(1 + _RIDGE)
        self._factor = torch.linalg.cholesky_ex(gram.mT)[0]

    @property
    def is_regular(self) -> Tensor:
        """Whether the constraints are clearly independent."""
        return self._factor.diagonal(dim1=1, dim2=2).amin(1) > 1e-4

    def project(self, point: Tensor, excess: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest point of the face and the multipliers, given by how much `point` exceeds each bound."""
        chosen = excess if self._index is None else excess.gather(1, self._index)
        y = torch.cholesky_solve(chosen.where(self._is_used, 0).unsqueeze(2), self._factor).squeeze(2)
        x = point - times(self._normals.mT, y)
        return x, y if self._index is None else torch.zeros_like(excess).scatter_(1, self._index, y)
