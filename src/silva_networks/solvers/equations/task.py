"""Equations g(z) = 0 as a task of the engine, which inspects g, reports failure and attaches the gradient."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._torch import pytree
from ..._torch.modes import autocast_dtype, full_precision, is_batched, outside_inference, unwrapped
from ..._torch.saving import unhooked
from ...gradients.implicit import attach_implicit
from ...gradients.inverse import Inverse
from ...gradients.jacobian import Jacobian
from ..config import SolverConfig
from ..problem import Problem
from ..products import Product
from ..recorder import active_recorders
from ..result import DIVERGED, NON_FINITE, SINGULAR, STALLED, SolveRecord, SolverResult, report_failure
from ..rounding import usual_noise
from ..state import State
from ..system import System
from ..task import Task
from .progress import Progress, Steps

_REMEDIES = {
    STALLED: "no step led nearer to a solution; check that one exists, start closer to it, or use float64",
    DIVERGED: "the iterates ended where the function is flat to rounding, as exp(-z) is on its way to "
    "infinity; check that a finite solution exists, add a bound or a penalty, or use float64",
    NON_FINITE: "the function or its gradient is NaN or infinite at the start; check the inputs, and start "
    "inside the function's domain",
    SINGULAR: "the equations are too ill-conditioned for their rounding, as on a fine grid; use float64",
}
_BACKWARD_REMEDIES = {
    STALLED: "the Jacobian at the solution is too nearly singular to solve with; use float64",
    NON_FINITE: "the Jacobian at the solution is NaN or infinite",
    SINGULAR: "the Jacobian is singular, so the solution is not unique or has no derivative, as at a double "
    "root; add a term that singles one out, such as a small multiple of the identity",
}


class LinearSolver(Protocol):
    """Solves with the Jacobian J of the equations at their solution, on ordinary rows."""

    is_singular: bool

    def estimate(self, rhs: Tensor, transposed: bool) -> Tensor:
        """About J⁻¹·rhs."""

    def terms(self, x: Tensor, rhs: Tensor) -> Tensor:
        """How large the terms of each equation of Jᵀx = rhs are."""

    def steps(
        self, jacobian: Jacobian, rhs: Tensor, transposed: bool, tol: float, progress: Progress
    ) -> Steps:
        """Leaves J⁻¹·rhs in `progress`."""


class EquationTask(Task):
    """One call of `solve_root`, `minimize` or `solve_qp`.

    Attributes:
        equations: On packed states. By default the problem's map gives them.
        solver: Once the search is over, gives the linear solver at the solution.
    """

    remedies = _REMEDIES
    solver: Callable[[], LinearSolver]

    def __init__(self, problem: Problem, config: SolverConfig) -> None:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise NotImplementedError("A line search branches on values, so it cannot be exported or traced.")
        for recorder in active_recorders():
            config = recorder._adjust(config)
        super().__init__(problem, _for_newton(config))
        self.evaluations = 0
        self.equations: Product | None = None
        self._finite = self.layout

    @classmethod
    @contextmanager
    def open(cls, problem: Problem, config: SolverConfig, verifies: bool = True) -> Iterator[EquationTask]:
        """Inspects the problem, outside autocast and inference mode: Newton's method needs full precision
        and Jacobians."""
        parts = [part for part in pytree.tree_leaves(problem.start) if isinstance(part, Tensor)]
        device = parts[0].device if parts else torch.device("cpu")
        casts = autocast_dtype(device)
        with ExitStack() as modes:
            if casts or torch.is_inference_mode_enabled():
                modes.enter_context(full_precision(device))
                modes.enter_context(outside_inference())
                start, args = pytree.tree_map_only(
                    Tensor, lambda x: _ordinary(x, casts), (problem.start, problem.args)
                )
                problem = replace(problem, start=start, args=args)
            task = cls(problem, config)
            task.inspect(verifies=verifies)
            task._finite = task.layout
            task._hold_infinities()
            yield task

    @property
    def function(self) -> Product:
        """The equations on packed states. An infinite entry is packed as zero, and stays there."""
        return self._padded(self.equations or self._own_equations(self.problem))

    def _own_equations(self, problem: Problem) -> Product:
        return lambda z: self._finite.pack(problem.map(self.layout.unpack(z), *problem.args))

    def _padded(self, equations: Product) -> Product:
        infinite = self.layout.infinite
        return equations if infinite is None else lambda z: torch.where(infinite != 0, z, equations(z))

    def set_batch_dims(self, batch_dims: int) -> None:
        """Sets `batch_dims` after `inspect`, for a problem whose first value tells it."""
        self.problem = replace(self.problem, batch_dims=batch_dims)
        eps = self.layout.eps
        self.layout = self._finite = self._layout_of(self.problem.start)
        self.layout.eps = eps
        self._hold_infinities()
        if self.transforms:
            self.transforms.rows = self.layout.rows

    @contextmanager
    def searching(self) -> Iterator[None]:
        """Where the methods run: on ordinary tensors, without autograd."""
        with self.transforms.beneath() if self.transforms else torch.no_grad(), unhooked():
            yield

    def lower(self, matrix: Tensor) -> Tensor:
        """A matrix with a row for each sample, as the methods see it."""
        if not self.transforms:
            return matrix.detach()
        with self.transforms.undifferentiated():
            return self.transforms.lower(matrix).detach()

    def on_samples(self, function: Product | None, rows: Tensor, z: Tensor) -> Product:
        """`function`, or else the equations, on some `rows` of the ordinary iterates `z`."""
        is_the_map = function is None and self.equations is None and self.layout.infinite is None
        if is_the_map and not self.transforms:
            can_shrink = not (self.freezer and self.freezer.has_effects)
            system = System(self.problem, self.layout, can_shrink=can_shrink)
        else:
            function = function or self.function
            lowered = self.transforms.lowered(function) if self.transforms else function
            system = System(Problem(lowered, z), self.layout.with_rows(len(z)), can_shrink=False)
        if len(rows) < len(z):
            system.restrict(rows.cpu().numpy(), z.nan_to_num(0.0))

        def counted(z: Tensor) -> Tensor:
            self.evaluations += 1
            return system.evaluate_quickly(z)

        return counted

    def follow_start_through(self, sums: list[tuple[Tensor, Tensor]]) -> None:
        """Lets the start act only through conserved `sums`: their weights, and the root's responses.
        The equations would cancel the rest of its effect too, but stiff ones only roughly."""
        if sums:
            start = self.layout.pack(self.given_start)
            change = start - start.detach()
            moves = (
                self.lifted(move) * (self.lifted(weights) * change).sum(1, True) for weights, move in sums
            )
            self.given_start = self.layout.unpack(sum(moves, start.detach()))

    def finish(
        self,
        record: SolveRecord,
        rows: Tensor,
        solver: Callable[[], LinearSolver],
        to_state: Product = lambda z: z,
        from_state: Product = lambda z: z,
    ) -> SolverResult:
        """Reports the search that ended at `rows`, and differentiates them. `to_state` turns the unknowns
        into the packed state that the caller gets, and `from_state` turns that back."""
        record.evaluations += self.evaluations + self._calls
        self._mark_unrepeatable(record)
        problem = self.problem
        equations = self.function
        with self.searching():
            shown = (self.transforms.lowered(to_state) if self.transforms else to_state)(rows)
        reported = copy.copy(self)
        reported.solver = solver
        if not self.transforms:
            shown = self.layout.unpack(shown)
            reported.problem = replace(
                problem, map=self._newton_map(equations, solver, to_state, from_state), args=()
            )
        with self.transforms.beneath() if self.transforms else nullcontext():
            result = reported.report(record, shown)
        if self.differentiates and rows.numel():
            with self.searching():
                inverse = _EquationInverse(self, result, solver())
            z = attach_implicit(self, rows, inverse)
        else:
            z = self.lifted(rows)
        result.z = self.layout.unpack(to_state(z), copy=True)
        result.aux = problem.aux(result.z, *problem.args) if problem.aux else None
        return result

    def _newton_map(
        self, equations: Product, solver: Callable[[], LinearSolver], to_state: Product, from_state: Product
    ) -> Callable[[State], State]:
        """The same problem as a fixed point, which is what `diagnose` examines."""

        def step(state: State) -> State:
            z = from_state(self.layout.pack(state))
            with self.searching():
                linear = solver()
            return self.layout.unpack(to_state(z - _Estimate.apply(equations(z), linear, False)))

        return step

    def _hold_infinities(self) -> None:
        start = self.layout.pack(self.problem.start)
        if unwrapped(start).isinf().any():
            self._finite = self._layout_of(self.problem.start)
            self.layout.pin(torch.where(start.isinf(), start, 0))


def _ordinary(tensor: Tensor, casts: object) -> Tensor:
    if casts and tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.float()
    return tensor.clone() if tensor.is_inference() else tensor


@lru_cache(maxsize=16)
def _for_newton(config: SolverConfig) -> SolverConfig:
    if config.solver not in ("auto", "newton") or config.backward_mode != "implicit" or config.kept_steps:
        raise ValueError(
            "Roots, minima and programs are solved by Newton's method and have the exact gradient, so the "
            "config must leave solver, backward_mode, indexing and n_states at their defaults; got "
            f"solver={config.solver!r} and backward_mode={config.backward_mode!r}."
        )
    return replace(config, solver="newton")


class _Estimate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rhs: Tensor, solver: LinearSolver, transposed: bool) -> Tensor:
        ctx.reverse = (solver, not transposed)
        return solver.estimate(rhs, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Estimate.apply(grad, *ctx.reverse), None, None


class _EquationInverse(Inverse):
    """M = −J⁻¹, for the correction z ← z + M·g(z)."""

    is_exact = True
    takes_residual = True

    def __init__(self, task: EquationTask, result: SolverResult, solver: LinearSolver) -> None:
        super().__init__(task, None, result)
        self._solver = solver
        self._recorders = active_recorders()
        self._records = result._backward
        self._has_failed = torch.as_tensor(result._codes != 0, device=task.layout.device)
        self._null_part: Tensor | float = 0.0
        self._solved: tuple[Tensor, Tensor] | None = None

    def apply_to_each(self, jacobian: Jacobian, stack: Tensor, transposed: bool) -> Tensor:
        # The factors are those of one batch, so right-hand sides cannot be stacked as more rows.
        jacobian.batchable = jacobian.batchable and len(stack) == 1
        return super().apply_to_each(jacobian, stack, transposed)

    def is_singular(self, jacobian: Jacobian) -> bool:
        return self._solver.is_singular

    def is_leftover(self, grad: Tensor) -> bool:
        solved = self._solved
        self._solved = None
        if solved is None or is_batched(grad):
            return False
        limit = max(self.criteria.tolerance, usual_noise(self._eps))
        return not ((grad.detach() - self._null_part).abs() > limit * self._solver.terms(*solved)).any()

    def _solve(self, jacobian: Jacobian, product: Product, rhs: Tensor, transposed: bool) -> Tensor:
        if not rhs.any():
            return torch.zeros_like(rhs)
        # A row that arrives non-finite leaves non-finite, as from any layer: loss scalers rely on that.
        scale = rhs.abs().amax(1, True)
        scale = scale.where(~scale.isfinite(), scale.nan_to_num(0.0, 0.0).max())
        progress = Progress(rhs, self.criteria.budget)
        steps = self._solver.steps(
            jacobian, (rhs / scale).nan_to_num_(0.0), transposed, self.criteria.tolerance, progress
        )
        record = progress.run(steps, "newton")
        is_idle = ~rhs.any(1)
        if not record.converged:  # A sample that failed forward has been reported already.
            record._codes[(self._has_failed | is_idle).cpu().numpy()] = 0
        self._records[:] = [record]
        for recorder in self._recorders:
            recorder._note_backward(record)
        report_failure(
            SolverResult(**vars(record), z=progress.z),
            "backward",
            self._config.on_failure,
            _BACKWARD_REMEDIES,
        )
        solution = (progress.z * -scale).masked_fill_(is_idle[:, None] & self._has_failed[:, None], 0)
        self._solved = (solution, rhs) if transposed else None
        if transposed and self._solver.is_singular:  # It passes on to the start.
            self._null_part = rhs + product(solution)
        return solution
