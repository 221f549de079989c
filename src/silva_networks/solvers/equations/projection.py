"""Strictly convex programs by a primal-dual active-set method, which takes a few cheap steps or fails.

With P = LLᵀ and x = Lᵀz, a program is the projection of a point on the polyhedron lower ≤ Bx ≤ upper.
Each step projects on the guessed constraints alone, and guesses again.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .kkt import Program, take, times
from .progress import Progress, Steps

_MOST_STEPS = 16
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
        rows = torch.arange(len(program.q), device=sides.device)
        normals = self._normals
        lower = program.lower * self._units
        upper = program.upper * self._units
        point = -self._whiten(program.q)
        values = times(normals, point)
        urgency = torch.where(lower == upper, torch.inf, 0)
        x = point.clone()
        y = torch.zeros_like(lower)
        found = (x, y, sides)
        guess = torch.zeros_like(sides)
        pushed = values
        face = None
        for step in range(_MOST_STEPS + 1):
            excess = pushed - pushed.clamp(lower, upper)
            used = guess
            scores = excess.abs() + urgency
            guess = torch.where(excess < 0, -1.0, 1.0) * (scores > 0)
            is_settled = (guess == used).all(1)
            settled = int(is_settled.count_nonzero())
            # Guesses that hold more constraints than there are variables seldom settle.
            is_hopeless = step == 4 and bool((guess.count_nonzero(1) > normals.shape[2]).float().mean() > 0.5)
            is_over = settled == len(rows) or step == _MOST_STEPS or is_hopeless or progress.is_last_step
            if is_over or (4 * settled >= len(rows) and normals.numel() > _WORTH_CUTTING):
                for whole, part in zip(found, (x, y, used), strict=True):
                    whole[rows] = part.clone()
                if is_over:
                    break
                staying = (~is_settled).nonzero()[:, 0]
                parts = (rows, normals, lower, upper, point, values, urgency, scores, guess)
                rows, normals, lower, upper, point, values, urgency, scores, guess = take(
                    parts, staying, len(rows)
                )
            yield
            face = _Face(normals, scores)
            guess = guess * face.is_active
            x, y = face.project(point, values - torch.where(guess < 0, lower, upper))
            pushed = times(normals, x) + y
        self._face = face if face and len(rows) == len(sides) else _Face(self._normals, sides.abs())
        self._judge(progress, found[0], found[1], tol)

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


class _Face:
    """The constraints with a positive score, or as many of the highest as there are variables."""

    def __init__(self, normals: Tensor, scores: Tensor) -> None:
        shared, constraints, variables = normals.shape
        count = min(variables, max(1, int(scores.count_nonzero(1).max())))
        scores, self._index = scores.topk(count, sorted=False)
        self._is_used = scores > 0
        offsets = torch.arange(shared, device=scores.device)[:, None] * constraints
        chosen = normals.flatten(0, 1).index_select(0, (self._index + offsets).flatten())
        self._normals = chosen.view(-1, count, variables).mul_(self._is_used[:, :, None])
        gram = torch.bmm(self._normals, self._normals.mT)
        gram.diagonal(dim1=1, dim2=2).fill_(1 + _RIDGE)
        self._factor = torch.linalg.cholesky_ex(gram.mT)[0]
        self._zeros = scores.new_zeros(len(scores), constraints)

    @property
    def is_regular(self) -> Tensor:
        """Whether the constraints are clearly independent."""
        return self._factor.diagonal(dim1=1, dim2=2).amin(1) > 1e-4

    @property
    def is_active(self) -> Tensor:
        return self._zeros.scatter(1, self._index, self._is_used.to(self._zeros.dtype))

    def project(self, point: Tensor, excess: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest point of the face and the multipliers, given by how much `point` exceeds each bound."""
        rhs = excess.gather(1, self._index).where(self._is_used, 0)
        y = torch.cholesky_solve(rhs[:, :, None], self._factor).mT
        return point - torch.bmm(y, self._normals)[:, 0], self._zeros.scatter(1, self._index, y[:, 0])
