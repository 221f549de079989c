"""A batch of quadratic programs: its scaling, its optimality conditions and their linear systems."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

_SCALING_SWEEPS = 6
_FACTOR_ATTEMPTS = 6
# The weight that holds an active constraint is the inverse of this. Refinement removes its effect.
_REGULARIZATION = 1e-8
_REFINEMENTS = 12
_ROUNDING = 1e-15
FAINT = 1e-4

# From a and b to about the z and y of Pz + Aᵀy = a, with Az = b on the active rows and y = 0 on the others.
Solve = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def take(parts: Iterable[Tensor], rows: Tensor, samples: int) -> list[Tensor]:
    """Some rows of each part, but all of one that the batch shares."""
    return [part.index_select(0, rows) if part.shape[0] == samples else part for part in parts]


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    """Each sample's matrix times its vector. As rows, vectors take a kernel that is four times quicker."""
    count, rows, columns = matrix.shape
    if rows == columns == 1:
        return matrix[:, 0] * vector
    if count == 1:
        return vector @ matrix[0].T
    return torch.bmm(vector.unsqueeze(1), matrix.mT).squeeze(1)


def largest(*vectors: Tensor) -> Tensor:
    """Each sample's largest magnitude in any of `vectors`."""
    return (torch.cat(vectors, 1) if len(vectors) > 1 else vectors[0]).abs().amax(1)


def _reciprocal(values: Tensor) -> Tensor:
    return torch.where(values > 0, 1 / values, 1)


class Program(NamedTuple):
    """Minimise ½zᵀPz + qᵀz with lower ≤ Az ≤ upper. Every field has a leading batch axis, of one
    if P or A is shared."""

    P: Tensor
    q: Tensor
    A: Tensor
    lower: Tensor
    upper: Tensor

    def take(self, rows: Tensor) -> Program:
        return self if len(rows) == len(self.q) else Program(*take(self, rows, len(self.q)))

    def bound(self, side: Tensor) -> Tensor:
        """The upper bound where `side` is positive, the lower where it is negative, and otherwise zero."""
        return torch.where(side > 0, self.upper, torch.where(side < 0, self.lower, 0))

    def error(
        self,
        z: Tensor,
        dual: Tensor,
        variables: Tensor | float = 1,
        constraints: Tensor | float = 1,
        floor: float = 1e-6,
    ) -> Tensor:
        """The worst of infeasibility, the Lagrangian's gradient and the duality gap, each relative to the
        terms that it is made of. It is infinite if a multiplier pushes against an infinite bound.

        `variables` and `constraints` balance the program as `Scaling`'s do. A solution of zero has no size,
        so it is measured against `floor`.
        """
        values = times(self.A, z)
        forces = torch.stack((times(self.P, z), self.q, times(self.A.mT, dual))) * variables
        size = largest(z / variables, values * constraints) + floor
        strength = forces.abs().amax((0, 2)) + floor
        violation = largest((values - values.clamp(self.lower, self.upper)) * constraints) / size
        gradient = largest(forces.sum(0)) / strength
        gap = (
            largest(dual * (values - self.bound(dual)))
            / size
            / torch.maximum(strength, largest(dual / constraints))
        )
        return torch.stack((violation, gradient, gap)).amax(0).nan_to_num(torch.inf, torch.inf)

    def entrywise_error(self, z: Tensor, dual: Tensor) -> Tensor:
        """As `error`, for a scaled program, with each condition relative to its own terms. One whose terms
        are `FAINT` beside the largest is measured against that share of it."""
        values = times(self.A, z)
        sizes = times(self.A.abs(), z.abs())
        forces = times(self.P.abs(), z.abs()) + self.q.abs() + times(self.A.abs().mT, dual.abs())
        allowed = torch.where(dual == 0, values.clamp(self.lower, self.upper), self.bound(dual))
        gradient = times(self.P, z) + self.q + times(self.A.mT, dual)
        errors = (
            residual / (terms + FAINT * (largest(terms, whole)[:, None] + 1e-6))
            for residual, terms, whole in ((values - allowed, sizes, z), (gradient, forces, forces))
        )
        return largest(*errors).nan_to_num(torch.inf, torch.inf)

    def hides_error(
        self, unknowns: Tensor, sides: Tensor, tol: float, precision: float = 4 * _ROUNDING
    ) -> Tensor:
        """Whether a variable whose own cost is `FAINT` beside the largest force is out of balance, by more
        than `tol` of that cost and `precision` of the forces on it. `unknowns` is z beside its dual.

        Only the constraints in `sides` may hold it, since the gradient will be theirs.
        """
        z, dual = unknowns.tensor_split([self.q.shape[1]], 1)
        dual = dual * (self.is_held(z, dual) & (sides != 0))
        costs = self.q.abs() + times(self.P.abs(), z.abs().clamp_min(FAINT * largest(z)[:, None]))
        forces = costs + times(self.A.abs().mT, dual.abs())
        # A variable that costs nothing can pass on the force of any other.
        costs = costs.where(costs > 0, costs.where(costs > 0, torch.inf).amin(1, True))
        gradient = times(self.P, z) + self.q + times(self.A.mT, dual)
        is_faint = costs < FAINT * largest(forces)[:, None]
        return (is_faint & (gradient.abs() > tol * costs + precision * forces)).any(1)

    def is_held(self, z: Tensor, dual: Tensor) -> Tensor:
        """Which constraints of a scaled program are at the bound that their multiplier pushes against."""
        distance = (times(self.A, z) - self.bound(dual)).abs()
        return (dual != 0) & (distance <= 1e-7 * (1 + times(self.A.abs(), z.abs())))


class Scaling(NamedTuple):
    """z = variables · z̃, and the constraints and the cost are multiplied by the other two."""

    variables: Tensor
    constraints: Tensor
    cost: Tensor

    @staticmethod
    def of(program: Program) -> Scaling:
        """Balances the rows and columns of A against P's diagonal, then brings z and the cost near 1."""
        squares = program.A.square()
        diagonal = program.P.diagonal(dim1=1, dim2=2).abs()
        columns = torch.where((diagonal > 0).all(1, True), 1 / diagonal, 1)
        for _ in range(_SCALING_SWEEPS):
            rows = _reciprocal(times(squares, columns))
            weight = _reciprocal((columns * diagonal).mean(1, True))
            columns = _reciprocal(times(squares.mT, rows) + weight * diagonal)
            columns = columns / columns.log().mean(1, True).exp()
        variables = columns.sqrt()
        constraints = _reciprocal(times(squares, columns)).sqrt()
        curvature = (columns * diagonal).amax(1, True)
        slope = largest(variables * program.q)[:, None]
        size = _expected_size(constraints * program.lower, constraints * program.upper, slope / curvature)
        cost = _reciprocal(torch.maximum(curvature * size**2, slope * size))
        return Scaling(variables * size, constraints / size, cost)

    def by_curvature(self, program: Program) -> Scaling:
        """With P near 1, however large q is. The matrix of the optimality conditions does not contain q."""
        curvature = (program.P.diagonal(dim1=1, dim2=2) * self.variables.square()).amax(1, True)
        return self._replace(cost=torch.where(curvature > 0, 1 / curvature, self.cost))

    def apply(self, program: Program) -> Program:
        variables, constraints, cost = self
        return Program(
            (program.P * (cost * variables)[:, :, None]).mul_(variables[:, None]),
            program.q * cost * variables,
            (program.A * constraints[:, :, None]).mul_(variables[:, None]),
            program.lower * constraints,
            program.upper * constraints,
        )

    @property
    def unknowns(self) -> Tensor:
        """What turns the scaled solution and multipliers, side by side, into the program's own."""
        return torch.cat((self.variables, self.constraints / self.cost), 1)


def _expected_size(lower: Tensor, upper: Tensor, unconstrained: Tensor) -> Tensor:
    """A guess at the solution's size: as far from zero as the cost pulls it and the bounds allow, and at
    least as far as they force it."""
    forced = torch.maximum(lower, -upper).clamp_min(0)
    bounds = torch.cat((lower, upper), 1).abs()
    typical = bounds.where((bounds > 0) & bounds.isfinite(), torch.nan).nanmedian(1, True).values
    pulled = torch.fmin(typical, unconstrained).nan_to_num(0.0, 0.0)
    size = torch.maximum(pulled, forced.square().mean(1, True).sqrt())
    return torch.where(size > 0, size, 1)


class NormalEquations:
    """Solves with P + shift·I + Aᵀ diag(weights) A, by Cholesky's factor."""

    def __init__(self, program: Program, weights: Tensor, shift: float | Tensor) -> None:
        matrix = torch.baddbmm(program.P, program.A.mT, program.A * weights[:, :, None])
        diagonal = matrix.diagonal(dim1=1, dim2=2)
        diagonal += shift
        self._factor, failed = torch.linalg.cholesky_ex(matrix.mT)
        for attempt in range(_FACTOR_ATTEMPTS):  # Rounding can make a nearly singular matrix indefinite.
            if not failed.any():
                break
            rows = failed.nonzero()[:, 0]
            diagonal[rows] *= 1 + 1e-15 * 30**attempt
            self._factor[rows], failed[rows] = torch.linalg.cholesky_ex(matrix[rows])

    def solve(self, rhs: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self._factor, rhs[:, :, None], upper=False)
        return torch.linalg.solve_triangular(self._factor.mT, half, upper=True)[:, :, 0]


def proximal_solver(program: Program, active: Tensor) -> Solve:
    """For a scaled program, however degenerate. Where z or y is not unique, it gives the least."""
    weights = active.to(program.q.dtype) / _REGULARIZATION
    normal = NormalEquations(program, weights, _REGULARIZATION / 100)

    def solve(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        z = normal.solve(a + times(program.A.mT, weights * b))
        return z, weights * (times(program.A, z) - b)

    return solve


def refine(
    program: Program, active: Tensor, solve: Solve, a: Tensor, b: Tensor, z: Tensor, y: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Improves `z` and `y` by `solve` for as long as that helps. Returns them with the relative residual."""
    P, _, A, *_ = program
    y = y * active
    size = largest(a, b * active).clamp_min(1e-300)
    previous: Tensor | float = torch.inf
    for left in reversed(range(_REFINEMENTS + 1)):
        gradient = a - times(P, z) - times(A.mT, y)
        violation = (b - times(A, z)) * active
        residual = largest(gradient, violation) / size
        if not left or not ((residual > _ROUNDING) & (residual < 0.7 * previous)).any():
            break
        previous = residual if left < _REFINEMENTS else torch.inf
        dz, dy = solve(gradient, violation)
        z = z + dz
        y = y + dy
    return z, y, residual
