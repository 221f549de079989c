"""What `solve_qp` checks and tries, in which order, and the linear solve of its gradient."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from ...gradients.jacobian import Jacobian
from ..result import CONVERGED, INFEASIBLE, MAX_ITER, SINGULAR, STALLED, SolveRecord
from .kkt import Program, Scaling, Solve, largest, proximal_solver, refine, times
from .passes import Passes
from .progress import Progress, Steps
from .projection import Projection

# A bound beyond this mostly means none, as 1e20 does. As the solution's scale it would drown the others.
_FAR = 1e8
_ROUNDINGS = 4  # How many the data may have been through, as in a softmax.


class ProgramSearch:
    """Tries the active-set method if P is positive definite, and interior points on whatever is left.

    Args:
        eps: The precision of the operands as they were given, by which P may fall short of convex.
        constraint_eps: That of the coarsest of A and the bounds, by which they may contradict each other.

    Attributes:
        progress: Its `z` holds each solution beside its multipliers.
        sides: For each constraint 1 if its upper bound is active, −1 if its lower one is, and otherwise 0.
    """

    is_singular = False

    def __init__(
        self, program: Program, eps: float, constraint_eps: float, tol: float, budget: int | None
    ) -> None:
        _check_values(program)
        factor, failed = torch.linalg.cholesky_ex(program.P.mT)
        # Rounding often lets a singular P be factored, with a pivot that is tiny beside its diagonal entry.
        pivots = factor.diagonal(dim1=1, dim2=2).square() / program.P.diagonal(dim1=1, dim2=2)
        is_definite = not (failed.any() or (pivots < eps**0.5).any())
        if not is_definite:
            program, is_definite = _without_rounding(program, eps)
        self._projection = Projection(program, factor) if is_definite and not failed.any() else None
        self._program = program
        self._tol = tol
        self._slack = _ROUNDINGS * constraint_eps
        self.sides = torch.zeros_like(program.lower)
        self.progress = Progress(torch.cat((torch.zeros_like(program.q), self.sides), 1), budget)
        self._hard = self.sides.new_empty(0, dtype=torch.long)

    def run(self) -> SolveRecord:
        record = self.progress.run(self._search(), "active-set")
        if len(self._hard):
            record.solver = "interior-point"
        return record

    def _search(self) -> Steps:
        progress = self.progress
        if self._projection:
            yield from self._projection.steps(progress, self.sides, self._tol)
        _, _, _, lower, upper = self._program
        if not (upper - lower >= 0).all():
            progress.finish(
                ~(upper - lower >= -self._slack * lower.abs().minimum(upper.abs())).all(1), INFEASIBLE
            )
            self._program = self._program._replace(lower=lower.minimum(upper))
        self._hard = rows = progress.rows_with(MAX_ITER)
        if not len(rows):
            return
        program = Program(*(part.expand(len(rows), *part.shape[1:]) for part in self._program.take(rows)))
        limit = torch.full_like(program.q[:, :1], _FAR)
        yield from self._interior_steps(program, limit)
        if (needs_all := progress.codes[rows] == MAX_ITER).any():
            yield from self._interior_steps(program, limit.masked_fill(needs_all[:, None], torch.inf))

    def _interior_steps(self, program: Program, limit: Tensor) -> Steps:
        """Solves without the bounds beyond ±`limit`. A sample that turns out to need them stays open."""
        relaxed = program._replace(
            lower=program.lower.masked_fill(program.lower < -limit, -torch.inf),
            upper=program.upper.masked_fill(program.upper > limit, torch.inf),
        )
        self._scaling = Scaling.of(relaxed)
        method = Passes(self._scaling.apply(relaxed), self._tol, self._slack)
        for _ in method.steps():
            codes = method.progress.codes  # Another pass may yet solve those that have stalled.
            self._adopt(method, codes.masked_fill(codes == STALLED, MAX_ITER), program, relaxed)
            yield
        self._adopt(method, method.progress.codes, program, relaxed)
        self.progress.evaluations += method.progress.evaluations

    def _adopt(self, method: Passes, codes: Tensor, program: Program, relaxed: Program) -> None:
        rows = self._hard
        found = method.progress
        unknowns = found.z * self._scaling.unknowns
        self.progress.note(rows, unknowns, found.errors)
        codes = codes.masked_fill(_needs_bounds(program, relaxed, unknowns, codes), MAX_ITER)
        is_new = codes != self.progress.codes[rows]
        self.progress.finish(rows[is_new], codes[is_new])
        # An equality counts as the bound that its multiplier pushes against.
        dual = found.z[:, self._program.q.shape[1] :]
        self.sides[rows] = torch.where(dual < 0, -method.sides.abs(), method.sides)

    def estimate(self, rhs: Tensor, transposed: bool) -> Tensor:
        return self._solve(rhs)[0]

    def terms(self, x: Tensor, rhs: Tensor) -> Tensor:
        return torch.full_like(x[:, :1], torch.inf)  # No one else can use the unknowns of a trusted map.

    def steps(
        self, jacobian: Jacobian, rhs: Tensor, transposed: bool, tol: float, progress: Progress
    ) -> Steps:
        progress.z, progress.errors = self._solve(rhs)
        progress.finish(slice(None))
        # Where constraints repeat each other, changes of their bounds agree only to rounding too.
        progress.finish(~(progress.errors < max(1e-7, min(4 * self._slack, 1e-5))), SINGULAR)
        yield from ()

    def _solve(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        """With the symmetric Jacobian of the optimality conditions. Also returns the relative residuals."""
        variables = self._program.q.shape[1]
        a, b = rhs.tensor_split([variables], 1)
        solution = torch.cat(self._projection.solve(a, b), 1) if self._projection else torch.zeros_like(rhs)
        residuals = torch.zeros_like(rhs[:, 0])
        if len(rows := self._hard):
            scaling, program, proximal = self._face
            scaled = (rhs[rows] * scaling.unknowns * scaling.cost).tensor_split([variables], 1)
            *parts, residuals[rows] = refine(
                program, self.sides[rows] != 0, proximal, *scaled, *map(torch.zeros_like, scaled)
            )
            solution[rows] = torch.cat(parts, 1) * scaling.unknowns
        solution[:, variables:] += b * (self.sides == 0)
        return solution, residuals

    @cached_property
    def _face(self) -> tuple[Scaling, Program, Solve]:
        """What solves on the active constraints of the samples that needed interior points."""
        program = self._program.take(self._hard)
        scaling = self._scaling.by_curvature(program)
        scaled = scaling.apply(program)
        return scaling, scaled, proximal_solver(scaled, self.sides[self._hard] != 0)


def _needs_bounds(program: Program, relaxed: Program, unknowns: Tensor, codes: Tensor) -> Tensor:
    """The samples whose result on `relaxed` does not hold for `program`."""
    is_relaxed = ((relaxed.lower != program.lower) | (relaxed.upper != program.upper)).any(1)
    if not is_relaxed.any():
        return is_relaxed
    values = times(program.A, unknowns[:, : program.q.shape[1]])
    is_within = (values.clamp(program.lower, program.upper) == values.clamp(*relaxed[-2:])).all(1)
    return is_relaxed & (codes != INFEASIBLE) & ~(is_within & (codes == CONVERGED))


def _check_values(program: Program) -> None:
    P, q, A, lower, upper = program
    if (P.sum() + q.sum() + A.sum() + lower.clamp(0, 1).sum() + upper.clamp(0, 1).sum()).isfinite():
        return
    for name, part in program._asdict().items():
        is_bound = name in ("lower", "upper")
        if part.isnan().any() or (not is_bound and part.isinf().any()):
            raise ValueError(
                f"{name} has {'NaN' if is_bound else 'NaN or infinite'} entries. Only bounds may be infinite."
            )


def _without_rounding(program: Program, eps: float) -> tuple[Program, bool]:
    """The program without the curvature and the slope that rounding gave it along P's null vectors, and
    whether there are none."""
    P = program.P
    diagonal = P.diagonal(dim1=1, dim2=2).abs()
    sizes = torch.maximum(diagonal, eps**0.5 * P.abs().amax((1, 2))[:, None]).sqrt()
    sizes = sizes.where(sizes > 0, 1)
    units = sizes[:, :, None] * sizes[:, None]
    values = torch.linalg.eigvalsh(P / units)
    if len(samples := (values[:, 0] < -max(8 * eps, 1e-11) * values[:, -1].clamp_min(1)).nonzero()[:, 0]):
        raise ValueError(
            f"P must be positive semidefinite, but the program is not convex: sample {int(samples[0])} has "
            f"the eigenvalue {float(torch.linalg.eigvalsh(P[samples[0]])[0]):.3g}. Write P as M @ M.mT."
        )
    limit = max(eps, 1e-14) * values[:, -1:]
    is_null = values <= limit
    if not (is_null & (values.abs() > 1e-13)).any():
        return program, not is_null.any()
    values, vectors = torch.linalg.eigh(P / units)
    vectors = vectors * (values <= limit)[:, None]
    slope = times(vectors, times(vectors.mT, program.q / sizes))
    is_level = largest(slope) <= 16 * eps * largest(program.q / sizes)
    P = P - (vectors * values[:, None] @ vectors.mT) * units
    return program._replace(P=P, q=program.q - slope * sizes * is_level[:, None]), False
