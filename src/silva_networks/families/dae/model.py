"""One implicit Runge-Kutta step of ẏ = f(y, z), 0 = g(y, z), with ∂g/∂z invertible.

Yᵢ = y + h Σⱼ aᵢⱼ f(Yⱼ, Zⱼ) and 0 = g(Yᵢ, Zᵢ) for each stage, and likewise with b for the endpoint.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.modes import autocast_dtype, outside_inference, uncompiled
from ..._torch.sharding import is_distributed
from ...operators.linear import at_least_float32
from ...operators.stepping import refuse_export
from ...solvers.checks import check_choice, check_counts, check_number, check_shape
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ...solvers.result import ConvergenceError, SolverResult, register_as_pytree
from ...solvers.roots import find_root
from .controlled import System
from .equations import Equation, evaluate
from .tableaus import Tableau, collocation_tableau


@register_as_pytree
@dataclass
class SILVADAEOutput:
    """One step of `SILVAImplicitDAEStep`.

    Attributes:
        differential: y at the end of the step, (batch, differential width).
        algebraic: z there, (batch, algebraic width).
        stage_differential: Each stage's Y, (batch, stages, differential width).
        stage_algebraic: Each stage's Z, (batch, stages, algebraic width).
        residuals: The worst unknown's estimated relative error before each Newton step, and at the end.
        iterations: Newton steps taken for the slowest sample.
        converged: Whether every sample did.
        solver_result: The solve's full record.

    Examples:
        >>> step = SILVAImplicitDAEStep()(torch.ones(4, 2), torch.zeros(4, 0), 0.1, lambda y, z: -y, None)
        >>> step.converged, step.stage_differential.shape
        (True, torch.Size([4, 1, 2]))
    """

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
        """The last of `residuals`."""
        return self.solver_result.residual


class SILVAImplicitDAEStep(nn.Module):
    """An implicit Runge-Kutta step of ẏ = f(y, z), 0 = g(y, z), whose stages are one root for each sample.

    Gradients reach the state, the step size, the time and whatever the equations capture.

    Args:
        a: The tableau's matrix, (stages, stages), as a list or tensor. Without one, the step is backward
            Euler. The tableau stays in float64 whatever the module is cast to.
        b: Its weights, (stages,).
        c: Its nodes, (stages,). By default the row sums of `a`.
        max_iter: A budget of Newton steps, which warns when spent. Without one, failure raises.
        tol: For each unknown's relative error: 1e-5 in float32, 1e-10 in float64.
        damping: The fraction of each Newton step from which the line search starts.
        ridge: Has no effect. A singular Jacobian gets a generalised inverse.
        linear_solver: `dense`, `gmres` (matrix-free), or `auto`, which goes by `dense_linear_threshold`.
        dense_linear_threshold: The most unknowns a stage for which `auto` forms the Jacobian.
        linear_max_iter: The most Jacobian products of one matrix-free solve.
        linear_tol: The relative residual of a matrix-free Newton step. It does not limit the accuracy.

    Raises:
        ValueError: An option is out of range, or the tableau is not consistent.

    Examples:
        >>> step = SILVAImplicitDAEStep()  # ẏ = z, 0 = z + y
        >>> step(torch.ones(1, 1), torch.zeros(1, 1), 0.25, lambda y, z: z, lambda y, z: z + y).differential
        tensor([[0.8000]])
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
        check_choice("linear_solver", linear_solver, ("auto", "dense", "gmres"))
        check_counts(0, dense_linear_threshold=dense_linear_threshold)
        check_counts(linear_max_iter=1 if linear_max_iter is None else linear_max_iter)
        check_number("linear_tol", 0.5 if linear_tol is None else linear_tol, 0, 1)
        self.tableau = collocation_tableau("radau", 1) if a is b is c is None else Tableau.of(a, b, c)
        self.config = SolverConfig(max_iter=max_iter, tol=tol)
        self.damping = damping
        self.ridge = ridge
        self.linear_solver = linear_solver
        self.dense_linear_threshold = dense_linear_threshold
        self.linear_max_iter = linear_max_iter
        self.linear_tol = linear_tol

    @classmethod
    def collocation(cls, kind: str, stages: int, **options: Any) -> SILVAImplicitDAEStep:
        """A step with a collocation tableau of any size.

        Args:
            kind: `radau` (IIA: order 2s − 1, damps stiff modes) or `gauss` (order 2s, does not).
            stages: How many, s.
            **options: The constructor's other arguments.

        Returns:
            The step.

        Examples:
            >>> SILVAImplicitDAEStep.collocation("radau", 2).tableau.b
            tensor([0.7500, 0.2500], dtype=torch.float64)
        """
        return cls(**vars(collocation_tableau(kind, stages)), **options)

    @staticmethod
    def stage_equations(
        equations: list[Equation], stages: Tensor, y: Tensor, weights: Tensor, times: Tensor | None
    ) -> Tensor:
        """Yᵢ − y − h Σⱼ aᵢⱼ f(Yⱼ, Zⱼ) beside g(Yᵢ, Zᵢ), which are zero at the solution.

        Args:
            equations: f, and g if there is one.
            stages: Each stage's Y beside its Z, (batch, stages, width).
            y: The state before the step, (batch, differential width).
            weights: h · a, (batch, stages, stages).
            times: Each stage's time, (batch, stages), if the equations take it.

        Returns:
            A tensor shaped like `stages`.
        """
        split = y.shape[1]
        points = stages.flatten(0, 1)
        values = evaluate(equations, split, points, None if times is None else times.flatten())
        values = values.view(stages.shape)
        defects = torch.baddbmm(stages[..., :split] - y[:, None], weights, values[..., :split], alpha=-1)
        return torch.cat((defects, values[..., split:]), 2)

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
        """Takes one step.

        The equations are written for one sample's 1-D tensors, and run under `torch.vmap`.

        Args:
            differential: y, (batch, differential width).
            algebraic: A first guess of z, which picks the branch, (batch, algebraic width). For an ODE it has
                no columns.
            step_size: h: a number, or a tensor with one value for each sample.
            dynamics: `dynamics(y, z)` gives ẏ.
            constraint: `constraint(y, z)` gives g, shaped like z. None for an ODE.
            time: t before the step, given like `step_size`. The equations then take it first: `(t, y, z)`.

        Returns:
            The state after the step, the stages, and Newton's record.

        Raises:
            ConvergenceError: Newton's method found no root near the guess.
        """
        y = _checked_state(differential, algebraic, constraint)
        h = _per_sample("step_size", step_size, y)
        now = None if time is None else _per_sample("time", time, y)
        guess = torch.cat((y, algebraic.to(y)), 1)[:, None]
        equations = [dynamics, constraint] if constraint else [dynamics]
        result = self._solve(equations, self.tableau, y, guess, now, h)
        ys, zs = result.z.tensor_split([y.shape[1]], 2)
        count = len(self.tableau.b)
        record = result.residuals, result.iterations, result.converged, result
        return SILVADAEOutput(ys[:, -1], zs[:, -1], ys[:, :count], zs[:, :count], *record)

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
        rtol: float | None = None,
        atol: float | Tensor | None = None,
        max_steps: int = 10_000,
    ) -> tuple[Tensor, Tensor]:
        """The solution at `times`.

        With `rtol`, each sample chooses its own steps, so that each step's estimated error in every unknown
        is within `atol + rtol * |unknown|`. They are Radau IIA's, with at least three stages. Without `rtol`
        there is one step for each interval of `times`, and no error control.

        Args:
            differential: y at the first time, (batch, differential width).
            algebraic: z there, or a guess of it, (batch, algebraic width).
            times: Rising or falling, (points,). The first is the start.
            dynamics: As for `forward`.
            constraint: As for `forward`.
            time_dependent: The equations take `(t, y, z)`.
            rtol: The relative tolerance, which turns error control on.
            atol: The absolute tolerance: a number, or one for each unknown of y and then z. By default
                `rtol / 1000`.
            max_steps: The most steps that a sample may try between two of the `times`.

        Returns:
            y and z, each (points, batch, width). The first z is the one that was given, or with `rtol` the
            one near it that meets the constraint.

        Raises:
            ValueError: A shape or a tolerance is wrong, or the tableau has no error estimate.
            ConvergenceError: A step failed, the step size underflowed, or `max_steps` ran out. The message
                says at which time.

        Examples:
            >>> step = SILVAImplicitDAEStep.collocation("radau", 3)
            >>> start, times = (torch.ones(1, 1), torch.zeros(1, 0)), torch.tensor([0.0, 1.0])
            >>> y, _ = step.integrate(*start, times, lambda y, z: y, None, rtol=1e-5)
            >>> y[-1]
            tensor([[2.7183]])
        """
        check_shape("times", times, "points")
        if rtol is not None:
            y = _checked_state(differential, algebraic, constraint)
            equations = [dynamics, constraint] if constraint else [dynamics]
            system = System(
                equations, y.shape[1], time_dependent, self.tableau.for_error_control(), self._solve
            )
            states = system.integrate(torch.cat((y, algebraic.to(y)), 1), times, rtol, atol, max_steps)
            return states[..., : y.shape[1]].clone(), states[..., y.shape[1] :].clone()
        if atol is not None:
            raise ValueError("atol belongs to error control, which rtol turns on; give rtol too.")
        ys = [differential]
        zs = [algebraic]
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

    def _solve(
        self,
        equations: list[Equation],
        tableau: Tableau,
        y: Tensor,
        guess: Tensor,
        now: Tensor | None,
        h: Tensor,
        config: SolverConfig | None = None,
    ) -> SolverResult:
        """The stages, from a `guess` of them all or of one. `now` and `h` are columns."""
        a, c = (part.to(y) for part in tableau.with_endpoint)
        start = guess.detach().expand(-1, len(a), -1).clone()
        args = (y, h.to(y)[:, :, None] * a, None if now is None else (now + h * c).to(y))
        # vmap already refuses equations with side effects. Inspection also refuses those that communicate.
        problem = Problem(
            partial(self.stage_equations, equations), start, args, 1, trusted=not is_distributed()
        )
        _, stages, width = start.shape
        widest = {"auto": self.dense_linear_threshold, "dense": width, "gmres": 0}[self.linear_solver]
        try:
            return find_root(
                problem,
                config or self.config,
                verifies=False,
                dense_size=stages * widest,
                linear_budget=self.linear_max_iter,
                linear_tol=self.linear_tol or 1e-3,
                damping=self.damping,
                is_local=True,  # A distant root would be on another branch.
            )
        except ConvergenceError as error:
            error.add_note(
                "Newton found no root. Take a smaller step, or a better guess of the algebraic state."
            )
            raise


def _checked_state(differential: Tensor, algebraic: Tensor, constraint: Equation | None) -> Tensor:
    """y, in the dtype of the solve."""
    check_shape("differential", differential, "batch", "width")
    check_shape("algebraic", algebraic, len(differential), "width" if constraint else 0)
    refuse_export("Newton's line search branches on values.")
    y = at_least_float32(differential) if autocast_dtype(differential.device) else differential
    check_choice("The state's dtype", y.dtype, (torch.float32, torch.float64))
    return y


def _per_sample(name: str, value: float | Tensor, like: Tensor) -> Tensor:
    """A column with one value for each sample."""
    values = torch.as_tensor(value, dtype=like.dtype, device=like.device).reshape(-1, 1)
    if len(values) not in (1, len(like)):
        raise ValueError(
            f"{name} must have one value, or one for each of {len(like)} samples; got {len(values)}."
        )
    return values.expand(len(like), 1)
