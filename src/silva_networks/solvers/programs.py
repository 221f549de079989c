"""`solve_qp`: batches of dense convex quadratic programs, with exact gradients."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from .._torch.modes import uncompiled
from .checks import check_shape, suggests_keywords
from .config import SolverConfig, resolve_config
from .equations.kkt import Program, times
from .equations.program_search import ProgramSearch
from .equations.task import EquationTask
from .problem import Problem
from .result import ConvergenceError, SolverResult, register_as_pytree

MAX_SIZE = 5000  # Variables plus constraints. The time grows with its cube.


@register_as_pytree
@dataclass(eq=False)
class QPResult(SolverResult):
    """A `SolverResult` with the multipliers of a quadratic program.

    Attributes:
        z: The minimiser, (..., variables).
        dual: The multipliers, (..., constraints), with Pz + q + Aᵀ·dual = 0. One is positive where the
            upper bound holds z back, and negative where the lower one does.

    Examples:
        >>> solve_qp(torch.eye(1), torch.zeros(1), torch.eye(1), 2.0, None).dual
        tensor([-2.])
    """

    dual: Tensor = field(default=None, repr=False)  # type: ignore[assignment]


@suggests_keywords
@uncompiled
def solve_qp(
    P: Tensor,
    q: Tensor,
    A: Tensor | None,
    lower: Tensor | float | None,
    upper: Tensor | float | None,
    config: SolverConfig | None = None,
) -> QPResult:
    """Minimises ½zᵀPz + qᵀz subject to lower ≤ Az ≤ upper, and differentiates through the solution.

    Leading axes are the batch, and broadcast, so any operand may be shared. The work is dense and in
    float64, for at most 5,000 variables and constraints together.

    Args:
        P: Positive semidefinite, (..., variables, variables). Only its symmetric part matters.
        q: (..., variables).
        A: (..., constraints, variables), or None for no constraints.
        lower: (..., constraints), a number, or None. Entries may be −∞.
        upper: Likewise. Entries may be +∞, or equal to `lower` for an equality.
        config: Its `tol`, `max_iter`, `on_failure` and `derivative_order` apply. `tol` bounds the relative
            error of the optimality conditions.

    Returns:
        `z` and `dual`, in the operands' dtype and differentiable with respect to all five, and the solve's
        record.

    Raises:
        ConvergenceError: A program is infeasible or unbounded, or was not solved. The backward pass raises
            it if the loss depends on a part of the solution that is not unique.
        ValueError: The shapes do not fit, an operand has NaN, P is not convex, or the program is too large.

    Examples:
        >>> q = torch.tensor([-1.0, -2.0], requires_grad=True)
        >>> result = solve_qp(torch.eye(2), q, torch.ones(1, 2), None, 1.0)  # With z₀ + z₁ ≤ 1.
        >>> result.z[1].backward()
        >>> result.dual.detach(), q.grad
        (tensor([1.]), tensor([ 0.5000, -0.5000]))
    """
    program, batch, dtype = _batched(P, q, A, lower, upper)
    variables = program.q.shape[1]
    constraints = 0 if A is None else A.shape[-2]
    sides = torch.zeros_like(program.lower)
    start = torch.zeros(len(sides), variables + sides.shape[1], dtype=sides.dtype, device=sides.device)
    problem = Problem(_optimality, start, (*program, sides), batch_dims=1, trusted=True)

    def shaped(result: SolverResult, rows: Tensor, batch: tuple[int, ...]) -> QPResult:
        z = rows[:, :variables].reshape(*batch, variables)
        dual = rows[:, variables : variables + constraints].reshape(*batch, constraints)
        z, dual = (part.to(q.device, dtype, copy=True) for part in (z, dual))
        return replace(QPResult(**vars(result), dual=dual), z=z)

    config = resolve_config(config)
    if config.anderson_batch_dims is not None:  # The programs of a batch are always independent.
        config = replace(config, anderson_batch_dims=None)
    with EquationTask.open(problem, config) as task:
        plain = Program(*(_lowered(task, part, len(start)) for part in program))
        with task.searching():
            search = ProgramSearch(
                plain,
                torch.finfo(dtype).eps,
                _coarsest_eps(A, lower, upper),
                task.config.tol or 1e-10,
                task.config.max_iter,
            )
            record = search.run()
        task.problem = replace(task.problem, args=(*task.problem.args[:-1], task.lifted(search.sides)))
        try:
            result = task.finish(record, search.progress.z, lambda: search)
        except ConvergenceError as error:
            error.result = shaped(
                error.result, search.progress.z, (len(search.sides),) if task.transforms else batch
            )
            raise
    return shaped(result, result.z, batch)


def _optimality(unknowns: Tensor, *operands: Tensor) -> Tensor:
    """The conditions that the solution and its multipliers meet, given the active side of each constraint."""
    program = Program(*operands[:-1])
    sides = operands[-1]
    z, dual = unknowns.split_with_sizes((program.q.shape[1], sides.shape[1]), 1)
    is_active = sides != 0
    gradient = times(program.P, z) + program.q + times(program.A.mT, dual * is_active)
    return torch.cat((gradient, torch.where(is_active, times(program.A, z) - program.bound(sides), dual)), 1)


def _coarsest_eps(*operands: Tensor | float | None) -> float:
    dtypes = {x.dtype for x in operands if isinstance(x, Tensor) and x.is_floating_point()}
    return max(torch.finfo(dtype).eps for dtype in dtypes | {torch.float64})


def _lowered(task: EquationTask, part: Tensor, samples: int) -> Tensor:
    if not task.transforms:
        return part.detach()
    return task.lower(part.expand(samples, *part.shape[1:]).flatten(1)).unflatten(1, part.shape[1:])


def _batched(
    P: Tensor, q: Tensor, A: Tensor | None, lower: Tensor | float | None, upper: Tensor | float | None
) -> tuple[Program, tuple[int, ...], torch.dtype]:
    """The operands in float64 with one batch axis, the shape of the batch, and the result's dtype."""
    check_shape("q", q, "...", "variables")
    variables = q.shape[-1]
    check_shape("P", P, "...", variables, variables)
    A = q.new_zeros(0, variables) if A is None else A
    check_shape("A", A, "...", "constraints", variables)
    constraints = A.shape[-2]
    if not variables or variables + constraints > MAX_SIZE:
        raise ValueError(
            f"solve_qp is dense: it takes at least one variable, and at most {MAX_SIZE} variables and "
            f"constraints together; got {variables} and {constraints}. For a larger program, use minimize."
        )
    dtype = reduce(torch.promote_types, (x.dtype for x in (P, q, A, lower, upper) if isinstance(x, Tensor)))
    if dtype.is_complex:
        raise TypeError(f"A quadratic program must be real; got {dtype}.")
    device = torch.device("cpu") if q.is_mps else q.device  # MPS has no float64.
    bounds = [
        _bound("lower", lower, -torch.inf, constraints, device),
        _bound("upper", upper, torch.inf, constraints, device),
    ]
    P, q, A = (part.to(device).double() for part in (P, q, A))
    shapes = [P.shape[:-2], q.shape[:-1], A.shape[:-2], bounds[0].shape[:-1], bounds[1].shape[:-1]]
    try:
        batch = np.broadcast_shapes(*shapes)
    except ValueError:
        got = ", ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"The batch shapes of P, q, A, lower and upper must broadcast; got {got}.") from None
    if not constraints:  # One that never binds saves a special case in every method.
        A = q.new_zeros(1, variables)
        bounds = [q.new_full((1,), -torch.inf), q.new_full((1,), torch.inf)]
    samples = math.prod(batch)

    def matrices(part: Tensor) -> Tensor:
        shape = part.shape[-2:]
        return (
            part.reshape(1, *shape)
            if part.shape[:-2].numel() == 1
            else part.expand(*batch, *shape).reshape(samples, *shape)
        )

    q, lower, upper = (part.expand(*batch, -1).reshape(samples, part.shape[-1]) for part in (q, *bounds))
    program = Program(matrices((P + P.mT) / 2), q, matrices(A), lower, upper)
    return program, batch, dtype if dtype.is_floating_point else torch.get_default_dtype()


def _bound(
    name: str, value: Tensor | float | None, default: float, constraints: int, device: torch.device
) -> Tensor:
    if value is None or isinstance(value, int | float):
        return torch.full(
            (constraints,), default if value is None else value, dtype=torch.float64, device=device
        )
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.expand(constraints)
    check_shape(name, value, "...", constraints)
    return value.to(device).double()
