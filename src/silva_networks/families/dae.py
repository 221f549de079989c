"""One implicit Runge-Kutta step of ẏ = f(y, z), 0 = g(y, z), with ∂g/∂z invertible.

Yᵢ = y + h Σⱼ aᵢⱼ f(Yⱼ, Zⱼ) and 0 = g(Yᵢ, Zᵢ) for each stage, and likewise with b for the endpoint.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.modes import autocast_dtype, full_precision, is_transformed, outside_inference, uncompiled
from .._torch.sharding import is_distributed
from ..operators.linear import at_least_float32
from ..operators.roots import NewtonMap, dense_inverse, krylov_inverse
from ..operators.stepping import freeze, refuse_export
from ..operators.tableaus import Tableau, collocation_tableau
from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from ..solvers.config import SolverConfig
from ..solvers.problem import Problem
from ..solvers.products import Product, with_pullback
from ..solvers.result import ConvergenceError, SolverResult, register_as_pytree

Equation = Callable[..., Tensor]

_NEWTON_LIMIT = 50
_KRYLOV_LIMIT = 1000


@register_as_pytree
@dataclass
class SILVADAEOutput:
    """The endpoint, the stages as (batch, stages, width), and Newton's record. Its `residuals` are
    the relative sizes of the Newton step."""

    differential: Tensor
    algebraic: Tensor
    stage_differential: Tensor
    stage_algebraic: Tensor
    residuals: list[float]
    iterations: int
    converged: bool
    solver_result: SolverResult

    @property
    def residual(self) -> float:
        return self.solver_result.residual


class _Stages:
    """The equations of one step, on rows that hold each stage's (Y, Z) in turn."""

    def __init__(
        self, y: Tensor, width: int, h: Tensor, a: Tensor, times: Tensor | None, *equations: Equation
    ) -> None:
        self.y, self.times, self.equations = y[:, None], times, equations
        self.weights = h[:, None, None] * a
        self.shape, self.split = (len(y), len(a), width), y.shape[1]

    def _sample(self, point: Tensor, *time: Tensor) -> Tensor:
        parts = point[: self.split], point[self.split :]
        values = [equation(*time, *parts) for equation in self.equations]
        for name, value, part in zip(("dynamics", "constraint"), values, parts, strict=False):
            check_shape(f"{name}(y, z)", value, len(part))
        return torch.cat(values)

    def _evaluate(self, points: Tensor) -> Tensor:
        """f and g side by side, at points shaped (..., batch, stages, width)."""
        times = () if self.times is None else (self.times.expand(points.shape[:-1]).flatten(),)
        try:
            return torch.vmap(self._sample)(points.flatten(0, -2), *times).view(points.shape)
        except RuntimeError as error:
            error.add_note(
                "dynamics and constraint run under torch.vmap: "
                "use torch.stack and torch.where in them, not torch.tensor, item or if."
            )
            raise

    def residual(self, rows: Tensor, values: Tensor | None = None) -> Tensor:
        """`values` are f and g there, if known."""
        points, n = rows.view(self.shape), self.split
        values = self._evaluate(points) if values is None else values
        defects = torch.baddbmm(points[..., :n] - self.y, self.weights, values[..., :n], alpha=-1)
        return torch.cat((defects, values[..., n:]), 2).flatten(1)

    def with_jacobian(self, rows: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        _, stages, width = self.shape
        # A copy of the points for each equation, so that one backward pass gives every row.
        values, pull = with_pullback(self._evaluate, rows.view(self.shape).repeat(width, 1, 1, 1))

        def jacobian() -> Tensor:
            seeds, own, coupling = self._pattern
            local = pull(seeds.expand_as(values)).transpose(0, 1)  # (batch, equation, stage, unknown)
            matrix = torch.addcmul(own, coupling, local[:, None])
            return matrix.reshape(len(rows), stages * width, stages * width).detach()

        return self.residual(rows, values[0]), jacobian

    @cached_property
    def _pattern(self) -> tuple[Tensor, Tensor, Tensor]:
        """A seed for each equation; ∂R/∂(Y, Z) with f and g held; and ∂R/∂(f, g)."""
        _, stages, width = self.shape
        each_equation, each_stage = (
            torch.eye(size, dtype=self.y.dtype, device=self.y.device) for size in (width, stages)
        )
        differential = torch.arange(width, device=self.y.device)[:, None] < self.split
        own = each_stage[:, None, :, None] * (each_equation * differential)[:, None]
        coupling = torch.where(differential, -self.weights.detach()[:, :, None], each_stage[:, None])
        return each_equation[:, None, None], own, coupling[..., None]


class SILVAImplicitDAEStep(nn.Module):
    """An implicit Runge-Kutta step, backward Euler unless a tableau is given, solved by Newton.

    Gradients reach the state, the step, the time and whatever the equations capture.

    Args:
        max_iter: A budget of Newton steps, which warns when spent. Without one, failure raises.
        tol: For the Newton step relative to the unknowns: 1e-5 in float32, 1e-10 in float64.
        damping: The step length from which backtracking starts.
        ridge: Added to a dense Jacobian's diagonal only where it is singular.
        linear_solver: `dense`, `gmres`, or `auto`: dense up to `dense_linear_threshold` unknowns a stage.
        linear_max_iter, linear_tol: Of GMRES. By default it solves as far as `tol` needs.
    """

    def __init__(
        self,
        *,
        a: Any = None,
        b: Any = None,
        c: Any = None,
        max_iter: int | None = None,
        tol: float | None = None,
        damping: float = 1.0,
        ridge: float = 1e-6,
        linear_solver: str = "auto",
        dense_linear_threshold: int = 64,
        linear_max_iter: int | None = None,
        linear_tol: float | None = None,
    ) -> None:
        super().__init__()
        check_number("damping", damping, 0, 1)
        check_number("ridge", ridge, closed="low")
        check_choice("linear_solver", linear_solver, ("auto", "dense", "gmres"))
        check_counts(0, dense_linear_threshold=dense_linear_threshold)
        check_counts(linear_max_iter=1 if linear_max_iter is None else linear_max_iter)
        check_number("linear_tol", 0.5 if linear_tol is None else linear_tol, 0, 1)
        self.tableau = collocation_tableau("radau", 1) if a is b is c is None else Tableau.of(a, b, c)
        # Plain steps of Newton's map are Newton's method.
        limit = max_iter or round(_NEWTON_LIMIT / damping)
        self.config = SolverConfig("picard", limit, tol, on_failure=None if max_iter else "raise")
        self.damping, self.ridge, self.linear_solver = damping, ridge, linear_solver
        self.dense_linear_threshold = dense_linear_threshold
        self.linear_max_iter, self.linear_tol = linear_max_iter, linear_tol

    @classmethod
    def collocation(cls, kind: str, stages: int, **options: Any) -> SILVAImplicitDAEStep:
        """With the `radau` (IIA, order 2s − 1) or `gauss` (order 2s) tableau of this many stages."""
        return cls(**vars(collocation_tableau(kind, stages)), **options)

    @uncompiled
    @outside_inference()
    def forward(
        self,
        differential: Tensor,
        algebraic: Tensor,
        step_size: float | Tensor,
        dynamics: Equation,
        constraint: Equation | None,
        *,
        time: float | Tensor | None = None,
    ) -> SILVADAEOutput:
        """`algebraic` is only Newton's first guess; for an ODE it has no columns and `constraint` is None.

        The equations take one sample's 1-D y and z, after its scalar t if `time` is given. `step_size`
        and `time` are numbers, or tensors with one value a sample.
        """
        check_shape("differential", differential, "batch", "width")
        check_shape("algebraic", algebraic, len(differential), "width" if constraint else 0)
        refuse_export("Newton's line search branches on values.")
        if autocast_dtype(differential.device):
            differential = at_least_float32(differential)
        check_choice("The state's dtype", differential.dtype, (torch.float32, torch.float64))
        a, c = (part.to(differential) for part in self.tableau.with_endpoint)
        h = _per_sample("step_size", step_size, differential)
        times = None if time is None else _per_sample("time", time, differential)[:, None] + h[:, None] * c
        start = torch.cat((differential, algebraic.to(differential)), 1)
        stages = _Stages(differential, start.shape[1], h, a, times, dynamics, *filter(None, [constraint]))
        newton = NewtonMap(stages.residual, partial(self._linearise, stages), self.damping)
        start = start.repeat(1, len(a))
        try:
            with full_precision(start.device):
                if is_distributed():  # To refuse equations that communicate.
                    freeze(Problem(stages.residual, start))
                rows, result = newton.solve(start, self.config)
        except ConvergenceError as error:
            error.add_note(
                "Newton found no root. Take a smaller step, or a better guess of the algebraic state."
            )
            raise
        y, z = rows.view(stages.shape).tensor_split([stages.split], 2)
        count = len(self.tableau.b)
        record = result.residuals, result.iterations, result.converged, result
        return SILVADAEOutput(y[:, -1], z[:, -1], y[:, :count], z[:, :count], *record)

    @uncompiled
    def integrate(
        self,
        differential: Tensor,
        algebraic: Tensor,
        times: Tensor,
        dynamics: Equation,
        constraint: Equation | None,
        *,
        time_dependent: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """y and z as (times, batch, width), by one step for each interval. Both start as given."""
        check_shape("times", times, "points")
        ys, zs = [differential], [algebraic]
        for now, step_size in zip(times, times.diff(), strict=False):
            try:
                step = self(
                    ys[-1], zs[-1], step_size, dynamics, constraint, time=now if time_dependent else None
                )
            except ConvergenceError as error:
                error.add_note(f"The step that failed began at t = {now.item():.6g}.")
                raise
            ys.append(step.differential)
            zs.append(step.algebraic)
        return torch.stack(ys), torch.stack(zs)

    def _linearise(self, stages: _Stages, rows: Tensor) -> tuple[Tensor, Callable[[], Product]]:
        small = self.linear_solver == "auto" and stages.shape[2] <= self.dense_linear_threshold
        if small or self.linear_solver == "dense" or is_transformed():
            residual, jacobian = stages.with_jacobian(rows)
            return residual, lambda: dense_inverse(jacobian(), self.ridge)
        tol = self.linear_tol or (1e-10 if rows.dtype == torch.float64 else 1e-5)
        budget = self.linear_max_iter or _KRYLOV_LIMIT
        return stages.residual(rows), partial(krylov_inverse, stages.residual, rows, tol, budget)


def _per_sample(name: str, value: float | Tensor, like: Tensor) -> Tensor:
    values = torch.as_tensor(value, dtype=like.dtype, device=like.device).flatten()
    if len(values) not in (1, len(like)):
        raise ValueError(
            f"{name} must have one value, or one for each of {len(like)} samples; got {len(values)}."
        )
    return values.expand(len(like))
