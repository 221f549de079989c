"""Further interior-point passes where the first stalls, and the proof that a program has no solution.

Each pass solves a nearby program that is free of one cause of stalling.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..result import CONVERGED, INFEASIBLE, STALLED, UNBOUNDED
from .interior import LOOSEST, InteriorPoint
from .kkt import FAINT, Program, Scaling, largest, times
from .progress import Steps

_INFEASIBLE = 1e-7  # The least relative violation that is not put down to rounding.
_NEAR = 1e-2  # The error up to which the largest multipliers can be trusted.
_MOST_ZOOMS = 8


class Passes:
    """Solves scaled programs. `progress` and `sides` are as for `InteriorPoint`.

    Args:
        slack: The share of its terms by which the rounding of the data may have moved a constraint.
    """

    def __init__(self, program: Program, tol: float, slack: float = 0.0, zooms: int = _MOST_ZOOMS) -> None:
        self._program = program
        self._tol = tol
        self._loosest = max(tol, LOOSEST)
        self._slack = slack
        self._zooms = zooms
        self._first = InteriorPoint(program, tol)
        self.progress = self._first.progress
        self.sides = self._first.sides

    def steps(self) -> Steps:
        progress = self.progress
        yield from self._first.steps()
        if self._slack > self._tol and len(rows := self._stalled(progress.errors > self._loosest)):
            yield from self._reconcile(rows)
        if len(rows := self._stalled(progress.errors > self._loosest)):
            yield from self._enlarge(rows)
        if self._zooms and len(rows := self._stalled(progress.errors < max(_NEAR, self._tol))):
            yield from self._zoom(rows)
        if len(rows := self._stalled(progress.errors <= self._loosest)):
            is_hidden = self._program.take(rows).hides_error(
                progress.z[rows], self.sides[rows], self._loosest, self._loosest
            )
            progress.finish(rows[~is_hidden])
        if len(rows := progress.rows_with(STALLED)):
            program = self._program.take(rows)
            progress.finish(rows[_is_unbounded(program)], UNBOUNDED)
            progress.finish(rows[_is_infeasible(program)], INFEASIBLE)
        if len(rows := self._doubtful_rows()):
            progress.finish(rows[_is_infeasible(self._program.take(rows))], INFEASIBLE)

    def _stalled(self, among: Tensor) -> Tensor:
        return (among & (self.progress.codes == STALLED)).nonzero()[:, 0]

    def _parts(self, unknowns: Tensor) -> tuple[Tensor, ...]:
        return unknowns.tensor_split([self._program.q.shape[1]], 1)

    def _doubtful_rows(self) -> Tensor:
        """Those solved only thanks to z's size. Far enough along a ray, any violation looks like rounding."""
        _, _, A, lower, upper = self._program
        values = times(A, self._parts(self.progress.z)[0])
        allowed = values.clamp(lower, upper)
        is_violated = ((values - allowed).abs() > (_INFEASIBLE + 2 * self._slack) * (1 + allowed.abs())).any(
            1
        )
        return (is_violated & (self.progress.codes == CONVERGED)).nonzero()[:, 0]

    def _reconcile(self, rows: Tensor) -> Steps:
        """Moves the bounds by the least that makes them consistent, if rounding explains that much."""
        program = self._program.take(rows)
        sizes = times(program.A.abs(), self._parts(self.progress.z[rows])[0].abs())
        # With these weights, constraints that contradict each other move by equal shares of their terms.
        z = self._parts(_least_shift(program, sizes.sqrt()))[0]
        kept = self._is_within_rounding(program, z).nonzero()[:, 0]
        if not len(kept):
            return
        program = program.take(kept)
        values = times(program.A, z[kept])
        shift = values - values.clamp(program.lower, program.upper)
        moved = program._replace(lower=program.lower + shift, upper=program.upper + shift)
        again = Passes(moved, self._tol)
        yield from again.steps()
        is_valid = self._is_within_rounding(program, self._parts(again.progress.z)[0])
        self._adopt(rows[kept], again, again.progress.z, again.sides, is_valid)

    def _is_within_rounding(self, program: Program, z: Tensor) -> Tensor:
        values = times(program.A, z)
        violation = (values - values.clamp(program.lower, program.upper)).abs()
        return (violation <= self._slack * times(program.A.abs(), z.abs()) + self._tol).all(1)

    def _enlarge(self, rows: Tensor) -> Steps:
        """Starts again, supposing that the solution is as large as the largest bound."""
        P, q, A, lower, upper = self._program.take(rows)
        size = largest(lower.nan_to_num(0, 0, 0), upper.nan_to_num(0, 0, 0))[:, None].clamp_min(1)
        price = largest(size * P.diagonal(dim1=1, dim2=2), q)[:, None].clamp_min(1)
        program = Program(P * (size / price)[:, None], q / price, A, lower / size, upper / size)
        again = InteriorPoint(program, self._tol)
        yield from again.steps()
        units = torch.cat((size.expand_as(q), price.expand_as(lower)), 1)
        self._adopt(
            rows, again, again.progress.z * units, again.sides, again.progress.errors <= self._loosest
        )

    def _zoom(self, rows: Tensor) -> Steps:
        """Makes equalities of the constraints with the largest multipliers, and takes their forces out of the
        cost. The rest of it is then solved at its own scale."""
        P, q, A, lower, upper = program = self._program.take(rows)
        z, dual = self._parts(self.progress.z[rows])
        is_fixed = program.is_held(z, dual) & (dual.abs() > FAINT * largest(dual, q)[:, None])
        if not is_fixed.any():
            return
        fixed = dual * is_fixed
        rest = q + times(A.mT, fixed)
        rounding = torch.finfo(q.dtype).eps * (q.abs() + times(A.abs().mT, fixed.abs()))
        bounds = (program.bound(fixed).where(is_fixed, bound) for bound in (lower, upper))
        zoomed = Program(P, rest * (rest.abs() > rounding), A, *bounds)
        scaling = Scaling.of(zoomed)
        again = Passes(scaling.apply(zoomed), self._tol, self._slack, self._zooms - 1)
        yield from again.steps()
        z, dual = self._parts(again.progress.z * scaling.unknowns)
        dual = dual + fixed
        is_valid = ((dual * fixed >= 0) | (lower == upper)).all(1) & (again.progress.codes == CONVERGED)
        self._adopt(rows, again, torch.cat((z, dual), 1), fixed.sign().where(is_fixed, again.sides), is_valid)

    def _adopt(
        self, rows: Tensor, again: Passes | InteriorPoint, unknowns: Tensor, sides: Tensor, is_valid: Tensor
    ) -> None:
        """Takes over the valid results of another pass. A ray of its program is one of ours too."""
        found = again.progress
        self.progress.evaluations += found.evaluations
        self.progress.finish(rows[found.codes == UNBOUNDED], UNBOUNDED)
        is_valid = is_valid & ((found.codes == CONVERGED) | (found.codes == STALLED))
        self.progress.note(rows[is_valid], unknowns[is_valid], found.errors[is_valid])
        self.progress.finish(rows[is_valid], found.codes[is_valid])
        self.sides[rows[is_valid]] = sides[is_valid]


def _solve_auxiliary(program: Program) -> Tensor:
    """The solution of a program that always has one, or NaN if it was not found."""
    method = InteriorPoint(program, 1e-10)
    method.progress.run(method.steps(), "")
    return method.progress.z[:, : program.q.shape[1]].where(method.progress.errors[:, None] < 1e-6, torch.nan)


def _least_shift(program: Program, weights: Tensor) -> Tensor:
    """A z beside the shortest t with lower ≤ Az + weights · t ≤ upper."""
    _, q, A, lower, upper = program
    is_shift = torch.cat((torch.zeros_like(q), torch.ones_like(lower)), 1)
    shifted = torch.cat((A, torch.diag_embed(weights)), 2)
    return _solve_auxiliary(Program(torch.diag_embed(is_shift), 0 * is_shift, shifted, lower, upper))


def _is_infeasible(program: Program) -> Tensor:
    """Whether the least shift of the bounds that admits some z is more than rounding."""
    solution = _least_shift(program, torch.ones_like(program.lower))
    return largest(solution[:, program.q.shape[1] :]) > _INFEASIBLE * (1 + largest(solution))


def _is_unbounded(program: Program) -> Tensor:
    """Whether the cost falls along some direction that P does not curve and no bound stops."""
    P, q, A, lower, upper = program
    flat = P / torch.linalg.vector_norm(P, dim=2, keepdim=True).clamp_min(1e-300)
    cone = (torch.cat((bound.where(bound.isinf(), 0), 0 * q), 1) for bound in (lower, upper))
    slope = q / largest(q)[:, None].clamp_min(1e-300)
    direction = _solve_auxiliary(
        Program(torch.diag_embed(torch.ones_like(q)), slope, torch.cat((A, flat), 1), *cone)
    )
    return largest(direction) > 1e-5
