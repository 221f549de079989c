"""Paths to an equilibrium: the residual flow, continuation in λ, and HomoODE (Ding et al., 2023)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.modes import is_transformed, uncompiled
from ..operators.injected import InjectedTanh, solve_transition, transition_problem
from ..operators.layer import initial_state
from ..operators.stepping import freeze, raise_if_lost
from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from ..solvers.config import SolverConfig, resolve_config
from ..solvers.problem import Problem
from ..solvers.products import Product
from ..solvers.result import ConvergenceError, SolverResult, register_as_pytree
from ..solvers.solve import solve
from .outputs import Lazy

_STEP = 0.25  # Of the residual flow, when only one of steps and horizon is given.
_CONTINUATION_STEPS = 8
_LEARNED_TOL = 1e-3
_BLOW_UP = 1e6
_START_RATE = 1e-3  # The paper moves the shared start by 0.02 every 20 updates.


@register_as_pytree
@dataclass
class SILVAHomotopyOutput:
    """A prediction, and the path that led to it.

    Attributes:
        terminal_residual: The largest ‖T(z) − z‖₂ of a sample at the end; ‖ż‖₂ on the learned path.
        velocity_norms: The same before each fixed step or after each continuation step. A direct
            solve gives its relative residuals.
        trajectory: The states along the path, start and end included.
        solver_result: The last solve, if the path has any.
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


def _euler(velocity: Product, z: Tensor, first: Tensor, h: float) -> Tensor:
    return z.add(first, alpha=h)


def _rk4(velocity: Product, z: Tensor, first: Tensor, h: float) -> Tensor:
    second = velocity(z.add(first, alpha=h / 2))
    third = velocity(z.add(second, alpha=h / 2))
    fourth = velocity(z.add(third, alpha=h))
    return z.add((first + fourth).add(second + third, alpha=2), alpha=h / 6)


_INTEGRATORS = {"euler": _euler, "rk4": _rk4}


def _speeds(velocities: list[Tensor]) -> Tensor:
    """(velocities, batch)."""
    return torch.stack([velocity.detach().flatten(1).norm(dim=1) for velocity in velocities])


class SILVAHomotopyEquilibrium(nn.Module):
    """Follows a path from a start shared by all samples, then reads the end out.

    Args:
        path: `residual` is ż = T(z) − z. `continuation` solves z = λT(z) + (1 − λ)z₀ as λ goes to 1.
            `learned` is ż = transition(z), which need not come to rest.
        steps, horizon: With either, the residual flow takes fixed steps of `integrator`, and with
            neither it is solved for its equilibrium. The learned path runs to `horizon` (1), in
            adaptive steps unless `steps` is given. Continuation takes `steps` (8) values of λ.
        learnable_initial: Whether the start is trained; otherwise it is zero. It is no parameter where
            the equilibrium is solved for, which does not depend on it.
        adjoint: Differentiate the learned path's adaptive steps in constant memory, to first order.
        config: For the solves. Its `tol` is also that of the adaptive steps (1e-3).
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
        super().__init__()
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim, steps=1 if steps is None else steps)
        check_number("horizon", 1 if horizon is None else horizon)
        check_choice("integrator", integrator, _INTEGRATORS)
        check_choice("path", path, ("residual", "continuation", "learned"))
        if path == "continuation" and horizon is not None:
            raise ValueError("Continuation always runs from λ = 0 to 1; leave out horizon.")
        if adjoint and (path != "learned" or steps is not None):
            raise ValueError("adjoint is for path='learned' with adaptive steps; leave out steps.")
        self.in_dim, self.state_dim = in_dim, state_dim
        if transition is None:
            transition = InjectedTanh(in_dim, state_dim)
            nn.init.orthogonal_(transition.field.weight, gain=0.5)  # A contraction.
        self.transition = transition
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout
        self.steps, self.horizon, self.integrator, self.path = steps, horizon, integrator, path
        self.learnable_initial, self.adjoint, self.config = learnable_initial, adjoint, resolve_config(config)
        # HomoODE's start gets no gradient either: in training it drifts toward where the paths end.
        trained = learnable_initial and path != "learned" and not self._is_direct()
        self.initial = (nn.Parameter if trained else nn.Buffer)(torch.zeros(state_dim))

    def _is_direct(self) -> bool:
        return self.path == "residual" and self.steps is None and self.horizon is None

    def residual_field(self, state: Tensor, condition: Tensor) -> Tensor:
        """T(z) − z."""
        return self.transition(state, condition) - state

    @uncompiled
    def forward(self, condition: Tensor, *, z0: Tensor | None = None, return_result: bool = False) -> Any:
        check_shape("condition", condition, "batch", self.in_dim)
        shared = self.initial.to(condition).expand(len(condition), -1)
        start = shared.clone() if z0 is None else initial_state(z0, shared)
        problem = self._problem(start, condition, solved_once=self._is_direct() and not return_result)
        result = None
        if self._is_direct():
            result = solve_transition(self.transition, problem, z0 is not None, self.config)
            if not return_result:
                return self.readout(result.z)
            states, course = [start, result.z], (result.iterations, math.inf, result.solver)
        elif self.path == "continuation":
            states, result = self._continue(problem)
            course = len(states) - 1, 1.0, "continuation"
        else:
            states, velocities, course = self._flow(problem, return_result)
        output = self.readout(states[-1])
        if not return_result:
            return output
        if result is not None:
            with torch.no_grad():
                velocities = [problem.map(z, *problem.args) - z for z in states[1:]]
        worst = nn.functional.pad(_speeds(velocities), (0, 1)).amax(1)  # A batch may be empty.
        terminal: Any = partial(worst[-1].item)
        norms: Any = partial((worst if result else worst[:-1]).tolist)
        if result and self._is_direct():
            norms = result.residuals
        return SILVAHomotopyOutput(output, states[-1], terminal, norms, *course, states, result)

    def _problem(self, start: Tensor, condition: Tensor, solved_once: bool) -> Problem:
        """z = T(z), where T has one dropout mask and one update of statistics for the whole path."""
        problem = Problem(self.transition, start, (condition,), 1)
        if not self.adjoint:  # That differentiates the transition's own parameters.
            problem = transition_problem(self.transition, condition, start)
        if problem.trusted or solved_once:
            return problem
        frozen, has_effects = freeze(problem)
        if self.adjoint and has_effects:
            raise ValueError("The adjoint cannot replay dropout or running statistics; use adjoint=False.")
        return replace(problem, map=frozen)

    def _continue(self, problem: Problem) -> tuple[list[Tensor], SolverResult]:
        def blend(z: Tensor, weight: float, start: Tensor, *args: Tensor) -> Tensor:
            return torch.lerp(start, problem.map(z, *args).to(start), weight)

        start, steps = problem.start, self.steps or _CONTINUATION_STEPS
        states = [start]
        for step in range(1, steps + 1):
            guess = 2 * states[-1] - states[-2] if step > 1 else start
            args = (step / steps, start, *problem.args)
            try:
                result = solve(Problem(blend, guess, args, 1, trusted=problem.trusted), self.config)
            except ConvergenceError as error:
                error.add_note(
                    f"The path was lost at λ = {step / steps:.3g}; it may turn back or have a pole."
                )
                raise
            states.append(result.z)
        return states, result

    def _flow(
        self, problem: Problem, every: bool
    ) -> tuple[list[Tensor], list[Tensor], tuple[int, float, str]]:
        """The states, the velocity at `every` one or only the first and last, and the steps, horizon and
        integrator that were used."""
        learned = self.path == "learned"

        def velocity(z: Tensor) -> Tensor:
            image = problem.map(z, *problem.args)
            return image.to(z) if learned else image - z

        horizon = self.horizon or (1.0 if learned else _STEP * (self.steps or 1))
        states, velocities = [problem.start], []
        if learned and self.steps is None:
            end, steps = self._adapt(velocity, problem, horizon)
            states, integrator = [*states, end], "dopri5"
        else:
            steps, integrator = self.steps or math.ceil(horizon / _STEP), self.integrator
            for step in range(steps):
                first = velocity(states[-1])
                states.append(_INTEGRATORS[integrator](velocity, states[-1], first, horizon / steps))
                if every or not step:
                    velocities.append(first.detach())
        with torch.no_grad():
            velocities.append(velocity(states[-1]))
        before, after = _speeds([velocities[0], velocities[-1]])
        remedy = "The flow blew up. Check the inputs, take more steps, or leave out steps and horizon."
        raise_if_lost(after, _BLOW_UP * (1 + before), states[-1], integrator, steps, remedy)
        if learned and self.training and self.learnable_initial:
            self._drift_after_backward(states[-1])
        return states, velocities, (steps, horizon, integrator)

    def _drift_after_backward(self, end: Tensor) -> None:
        """Not sooner, because a checkpoint runs the path again and must find the same start."""
        if is_transformed() or not (end.requires_grad and len(end)):
            return
        moves = [_START_RATE * (end.detach() - self.initial).clamp(-1, 1).mean(0)]

        def drift() -> None:
            if moves:
                self.initial.add_(moves.pop())

        end.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(drift))

    def _adapt(self, velocity: Product, problem: Problem, horizon: float) -> tuple[Tensor, int]:
        if is_transformed():
            raise NotImplementedError(
                "Adaptive steps cannot run under torch.func, forward-mode autograd or export; give steps."
            )
        try:
            import torchdiffeq
        except ImportError as error:
            raise ImportError(
                "Adaptive steps need torchdiffeq: pip install torchdiffeq, or give steps."
            ) from error
        accepted: list[None] = []

        def field(_time: Tensor, z: Tensor) -> Tensor:
            return velocity(z)

        field.callback_accept_step = lambda *_: accepted.append(None)  # type: ignore[attr-defined]
        tol, start = self.config.tol or _LEARNED_TOL, problem.start
        # The worst sample sets the step, so that none is less accurate in a batch than alone.
        options = {"norm": lambda error: error.square().mean(-1).max().sqrt()}
        settings: dict[str, Any] = {"rtol": tol, "atol": tol, "method": "dopri5", "options": options}
        if self.adjoint:
            tensors = (*self.transition.parameters(), *problem.args)
            settings |= {"adjoint_params": tensors, "adjoint_options": {}}
        integrate = torchdiffeq.odeint_adjoint if self.adjoint else torchdiffeq.odeint
        end = integrate(field, start, start.new_tensor([0.0, horizon]), **settings)[-1]
        if self.adjoint and end.requires_grad:
            end.register_hook(_first_order_only)
        return end, len(accepted)


def _first_order_only(_grad: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("The adjoint gives first derivatives only; use adjoint=False with create_graph.")
