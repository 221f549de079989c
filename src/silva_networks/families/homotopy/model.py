"""Paths to an equilibrium: the residual flow, continuation in λ, and HomoODE (Ding et al., 2023)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn

from ..._torch.derivatives import after_backward
from ..._torch.modes import uncompiled
from ...operators.injected import InjectedTanh, preconditioned, transition_problem
from ...operators.layer import initial_state
from ...operators.stepping import freeze, raise_if_lost
from ...solvers.checks import check_choice, check_counts, check_number, check_shape
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ...solvers.products import Product
from ...solvers.result import ConvergenceError, SolverResult, register_as_pytree
from ..base import EquilibriumModule
from ..outputs import Lazy
from .integrators import FIXED_STEPS, STABILITY_LIMITS, integrate_adaptively

_STEP = 0.25  # Of the residual flow, when only one of steps and horizon is given.
_CONTINUATION_STEPS = 8
_LEARNED_TOL = 1e-3
_BLOW_UP = 1e6  # A flow has failed if its speed grows by this factor.
_START_RATE = 1e-3  # The paper moves the shared start by 0.02 every 20 updates.


@register_as_pytree
@dataclass
class SILVAHomotopyOutput:
    """A prediction, and the path that led to it.

    Attributes:
        output: The readout of the path's end, (batch, out_dim).
        state: That end, (batch, state_dim).
        terminal_residual: The largest ‖T(z) − z‖₂ of a sample at the end; ‖ż‖₂ on the learned path.
        velocity_norms: The same before each fixed step or after each continuation step. A direct
            solve gives its relative residuals.
        steps: The steps of the flow, the values of λ, or the iterations of a direct solve.
        horizon: The time at the end: 1 for continuation, and infinite for a direct solve.
        integrator: The name of the method that took those steps.
        trajectory: The states along the path, start and end included.
        solver_result: The last solve, if the path has any.

    Examples:
        >>> model = SILVAHomotopyEquilibrium(2, 8, 1, steps=4)
        >>> result = model(torch.randn(3, 2), return_result=True)
        >>> len(result.trajectory), result.horizon
        (5, 1.0)
    """

    output: Tensor
    state: Tensor
    terminal_residual: Lazy[float]
    velocity_norms: Lazy[list[float]]
    steps: int
    horizon: float
    integrator: str
    trajectory: list[Tensor]
    solver_result: SolverResult | None

    terminal_residual = Lazy()
    velocity_norms = Lazy()


class _Path(NamedTuple):
    states: list[Tensor]
    steps: int
    horizon: float
    integrator: str
    speeds: Tensor | None = None  # Of a flow: (states, batch).
    result: SolverResult | None = None


class SILVAHomotopyEquilibrium(EquilibriumModule):
    """Follows a path from a start shared by all samples, then reads the end out.

    Args:
        in_dim: Features of the condition x.
        state_dim: Features of the state z.
        out_dim: Features of the default readout.
        transition: T, called as `transition(state, condition)`; by default tanh(Wz + Ux + b).
        readout: Maps the path's end to the output; by default linear.
        steps: The number of fixed steps of a flow, or of values of λ (8). With neither `steps` nor
            `horizon` the residual flow is not followed, and its equilibrium is solved for directly.
            Without `steps` the learned path takes adaptive ones.
        horizon: The time at which a flow ends. The learned path's default is 1. If the residual
            flow has only one of `steps` and `horizon`, a step is 0.25 long.
        integrator: `rk4` or `euler`, for fixed steps.
        learnable_initial: Whether the start is trained; otherwise it is zero. A direct solve's
            result does not depend on the start, so there it is never a parameter.
        path: `residual` is ż = T(z) − z. `continuation` solves z = λT(z) + (1 − λ)z₀ as λ goes to 1.
            `learned` is ż = T(z), which need not come to rest.
        adjoint: Differentiate the learned path's adaptive steps in constant memory, to first order.
        config: The solver's options. Its `tol` is also that of the adaptive steps (1e-3).

    Raises:
        ValueError: A size is not positive, or an option does not apply to the path.

    Examples:
        >>> model = SILVAHomotopyEquilibrium(in_dim=2, state_dim=8, out_dim=1, path="continuation")
        >>> model(torch.randn(3, 2)).shape
        torch.Size([3, 1])
    """

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        out_dim: int,
        *,
        transition: nn.Module | None = None,
        readout: nn.Module | None = None,
        steps: int | None = None,
        horizon: float | None = None,
        integrator: str = "rk4",
        learnable_initial: bool = True,
        path: str = "residual",
        adjoint: bool = False,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__(config)
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim, steps=1 if steps is None else steps)
        check_number("horizon", 1 if horizon is None else horizon)
        check_choice("integrator", integrator, FIXED_STEPS)
        check_choice("path", path, ("residual", "continuation", "learned"))
        if path == "continuation" and horizon is not None:
            raise ValueError("Continuation always runs from λ = 0 to 1; leave out horizon.")
        if adjoint and (path != "learned" or steps is not None):
            raise ValueError("adjoint is for path='learned' with adaptive steps; leave out steps.")
        self.in_dim = in_dim
        self.state_dim = state_dim
        if transition is None:
            transition = InjectedTanh(in_dim, state_dim)
            nn.init.orthogonal_(transition.field.weight, gain=0.5)  # A contraction.
        self.transition = transition
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout
        self.steps = steps
        self.horizon = horizon
        self.integrator = integrator
        self.path = path
        self.learnable_initial = learnable_initial
        self.adjoint = adjoint
        # The learned path's start gets no gradient. In training it drifts toward where the paths end.
        trained = learnable_initial and path != "learned" and not self._is_direct()
        self.initial = (nn.Parameter if trained else nn.Buffer)(torch.zeros(state_dim))

    def residual_field(self, state: Tensor, condition: Tensor) -> Tensor:
        """The velocity of the residual flow.

        Args:
            state: z, of shape (batch, state_dim).
            condition: x, of shape (batch, in_dim).

        Returns:
            T(z; x) − z, which is zero at an equilibrium.
        """
        return self.transition(state, condition) - state

    @overload
    def forward(
        self, condition: Tensor, *, z0: Tensor | None = ..., return_result: Literal[False] = ...
    ) -> Tensor: ...
    @overload
    def forward(
        self, condition: Tensor, *, z0: Tensor | None = ..., return_result: Literal[True]
    ) -> SILVAHomotopyOutput: ...
    @uncompiled
    def forward(
        self, condition: Tensor, *, z0: Tensor | None = None, return_result: bool = False
    ) -> Tensor | SILVAHomotopyOutput:
        """Follows each sample's path.

        Args:
            condition: x, of shape (batch, in_dim).
            z0: A start in place of the shared one, (batch, state_dim).
            return_result: Whether to return the path too.

        Returns:
            (batch, out_dim), or a `SILVAHomotopyOutput`.

        Raises:
            ValueError: A shape is wrong.
            ConvergenceError: A solve failed, or the flow blew up.
        """
        check_shape("condition", condition, "batch", self.in_dim)
        shared = self.initial.to(condition).expand(len(condition), -1)
        start = shared.clone() if z0 is None else initial_state(z0, shared)
        problem = self._problem(start, condition, solved_once=self._is_direct() and not return_result)
        if self._is_direct():
            result = self.solve(preconditioned(problem, self.transition, z0 is not None, self.config))
            if not return_result:  # An exported solve has no record to read.
                return self.readout(result.z)
            path = _Path([start, result.z], result.iterations, math.inf, result.solver, result=result)
        elif self.path == "continuation":
            path = self._continue(problem)
        else:
            path = self._flow(problem)
        output = self.readout(path.states[-1])
        return self._describe(output, path, problem) if return_result else output

    def _is_direct(self) -> bool:
        return self.path == "residual" and self.steps is None and self.horizon is None

    def _problem(self, start: Tensor, condition: Tensor, solved_once: bool) -> Problem:
        """z = T(z), where T has one dropout mask and one update of statistics for the whole path."""
        if self.adjoint:  # It differentiates with respect to the transition's own parameters.
            problem = Problem(self.transition, start, (condition,), batch_dims=1)
        else:
            problem = transition_problem(self.transition, condition, start)
        if problem.trusted or solved_once:
            return problem
        frozen, has_effects = freeze(problem)
        if self.adjoint and has_effects:
            raise ValueError("The adjoint cannot replay dropout or running statistics; use adjoint=False.")
        return replace(problem, map=frozen)

    def _continue(self, problem: Problem) -> _Path:
        def blend(z: Tensor, weight: float, start: Tensor, *args: Tensor) -> Tensor:
            return torch.lerp(start, problem.map(z, *args).to(start), weight)

        steps = self.steps or _CONTINUATION_STEPS
        states = [problem.start]
        for step in range(1, steps + 1):
            guess = 2 * states[-1] - states[-2] if step > 1 else problem.start
            args = (step / steps, problem.start, *problem.args)
            try:
                result = self.solve(Problem(blend, guess, args, batch_dims=1, trusted=problem.trusted))
            except ConvergenceError as error:
                error.add_note(
                    f"The path was lost at λ = {step / steps:.3g}; it may turn back or have a pole."
                )
                raise
            states.append(result.z)
        return _Path(states, steps, 1.0, "continuation", result=result)

    def _flow(self, problem: Problem) -> _Path:
        learned = self.path == "learned"

        def velocity(z: Tensor) -> Tensor:
            fz = problem.map(z, *problem.args)
            return fz.to(z) if learned else fz - z

        horizon = self.horizon or (1.0 if learned else _STEP * (self.steps or 1))
        if learned and self.steps is None:
            tensors = (*self.transition.parameters(), *problem.args) if self.adjoint else None
            tol = self.config.tol or _LEARNED_TOL
            end, steps = integrate_adaptively(velocity, problem.start, horizon, tol, tensors)
            with torch.no_grad():
                speeds = velocity(end).norm(dim=1)[None]
            path = _Path([problem.start, end], steps, horizon, "dopri5", speeds)
        else:
            path = self._fixed_steps(velocity, problem.start, horizon)
        if learned and self.training and self.learnable_initial and len(problem.start):
            drift = _START_RATE * (path.states[-1].detach() - self.initial).clamp(-1, 1).mean(0)
            # Not sooner, because a checkpoint runs the path again and must find the same start.
            after_backward(path.states[-1], partial(self.initial.add_, drift))
        return path

    def _fixed_steps(self, velocity: Product, start: Tensor, horizon: float) -> _Path:
        steps = self.steps or math.ceil(horizon / _STEP)
        h = horizon / steps
        states = [start]
        velocities = []
        for _ in range(steps):
            velocities.append(velocity(states[-1]))
            states.append(FIXED_STEPS[self.integrator](velocity, states[-1], velocities[-1], h))
        with torch.no_grad():
            velocities.append(velocity(states[-1]))
            speeds = torch.stack(velocities).detach().norm(dim=2)
            limit = _BLOW_UP * (1 + speeds[0])
            if self.path == "residual" and None in (self.steps, self.horizon):
                # The step's length was not the user's choice. Where it is too long, allow no growth.
                stiffness = (velocities[-1] - velocities[-2]).norm(dim=1) / (states[-1] - states[-2]).norm(
                    dim=1
                )
                rounding = torch.finfo(start.dtype).eps ** 0.5 * states[-1].norm(dim=1)
                limit = torch.where(
                    h * stiffness > STABILITY_LIMITS[self.integrator], speeds[0] + rounding, limit
                )
        remedy = "The flow blew up. Check the inputs, take shorter steps, or leave out steps and horizon."
        raise_if_lost(speeds[-1], limit, states[-1], self.integrator, steps, remedy)
        return _Path(states, steps, horizon, self.integrator, speeds)

    @torch.no_grad()
    def _describe(self, output: Tensor, path: _Path, problem: Problem) -> SILVAHomotopyOutput:
        speeds = path.speeds
        if speeds is None:
            speeds = torch.stack([problem.map(z, *problem.args) - z for z in path.states[1:]]).norm(dim=2)
        worst = nn.functional.pad(speeds, (0, 1)).amax(1)  # The padding serves an empty batch.
        terminal: Any = partial(worst[-1].item)
        norms: Any = partial((worst if path.result else worst[:-1]).tolist)
        if path.result and self._is_direct():
            norms = path.result.residuals
        return SILVAHomotopyOutput(
            output,
            path.states[-1],
            terminal,
            norms,
            path.steps,
            path.horizon,
            path.integrator,
            path.states,
            path.result,
        )
