"""Paths to an equilibrium: the residual flow, continuation in λ, and HomoODE (Ding et al., 2023)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..operators.layer import initial_state
from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from ..solvers.config import SolverConfig, resolve_config
from ..solvers.freeze import Freezer
from ..solvers.problem import Problem
from ..solvers.result import ConvergenceError, SolverResult
from ..solvers.solve import solve
from ..solvers.state import Layout

Field = Callable[[Tensor], Tensor]

_STEP = 0.25  # Of the residual flow, when only one of steps and horizon is given.
_CONTINUATION_STEPS = 8
_LEARNED_TOL = 1e-3
_START_RATE = 1e-3  # The paper moves the shared start by 0.02 every 20 updates.


@dataclass
class SILVAHomotopyOutput:
    """Attributes:
    terminal_residual: The largest ‖T(z) − z‖₂ of a sample at the end; ‖ż‖₂ on the learned path.
    velocity_norms: The same before each fixed step or after each continuation step. A direct
        solve gives its relative residuals.
    trajectory: The states along the path, start and end included.
    solver_result: The last solve, if the path has any.
    """

    output: Tensor
    state: Tensor
    terminal_residual: float
    velocity_norms: list[float]
    steps: int
    horizon: float
    integrator: str
    trajectory: list[Tensor]
    solver_result: SolverResult | None


class _Transition(nn.Module):
    """tanh(Wz + Uc + b), a contraction as constructed."""

    def __init__(self, in_dim: int, state_dim: int) -> None:
        super().__init__()
        self.source, self.field = nn.Linear(in_dim, state_dim), nn.Linear(state_dim, state_dim, bias=False)
        nn.init.orthogonal_(self.field.weight, gain=0.5)

    def forward(self, state: Tensor, condition: Tensor) -> Tensor:
        return torch.tanh(self.field(state) + self.source(condition))


def _euler(velocity: Field, z: Tensor, first: Tensor, h: float) -> Tensor:
    return z.add(first, alpha=h)


def _rk4(velocity: Field, z: Tensor, first: Tensor, h: float) -> Tensor:
    second = velocity(z.add(first, alpha=h / 2))
    third = velocity(z.add(second, alpha=h / 2))
    fourth = velocity(z.add(third, alpha=h))
    return z.add((first + fourth).add(second + third, alpha=2), alpha=h / 6)


_INTEGRATORS = {"euler": _euler, "rk4": _rk4}


def _largest_norm(values: Tensor) -> Tensor:
    norms = values.detach().flatten(1).norm(dim=1)
    return norms.max() if len(norms) else norms.sum()


class SILVAHomotopyEquilibrium(nn.Module):
    """Follows a path from a start shared by all samples, then reads the end out.

    Args:
        path: `residual` is ż = T(z) − z. `continuation` solves z = λT(z) + (1 − λ)z₀ as λ goes to 1.
            `learned` is ż = transition(z), which need not come to rest.
        steps, horizon: With either, the residual flow takes fixed steps of `integrator`, and with
            neither it is solved for its equilibrium. The learned path runs to `horizon` (1), in
            adaptive steps unless `steps` is given. Continuation takes `steps` (8) values of λ.
        learnable_initial: Whether the start is trained; otherwise it is zero.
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
        self.transition = _Transition(in_dim, state_dim) if transition is None else transition
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout
        self.steps, self.horizon, self.integrator, self.path = steps, horizon, integrator, path
        self.learnable_initial, self.adjoint, self.config = learnable_initial, adjoint, resolve_config(config)
        # HomoODE's start gets no gradient: in training it drifts toward where the paths end.
        self.initial = (nn.Parameter if learnable_initial and path != "learned" else nn.Buffer)(
            torch.zeros(state_dim)
        )

    def residual_field(self, state: Tensor, condition: Tensor) -> Tensor:
        """T(z) − z."""
        return self.transition(state, condition) - state

    def forward(self, condition: Tensor, *, z0: Tensor | None = None, return_result: bool = False) -> Any:
        check_shape("condition", condition, "batch", self.in_dim)
        shared = self.initial.to(condition).expand(len(condition), -1)
        start = shared.clone() if z0 is None else initial_state(z0, shared)
        problem = Problem(self.transition, start, (condition,), 1)
        result, norms = None, list[float]()
        if self.path == "residual" and self.steps is None and self.horizon is None:
            result = solve(problem, self.config)
            states, norms = [start, result.z], result.residuals
            steps, horizon, integrator = result.iterations, math.inf, result.solver
        elif self.path == "continuation":
            steps, horizon, integrator = self.steps or _CONTINUATION_STEPS, 1.0, "continuation"
            states, result = self._continue(start, condition, steps)
        else:
            states, norms, steps, horizon, integrator = self._flow(problem)
        output = self.readout(states[-1])
        if not return_result:
            return output
        if result is None:
            terminal = norms.pop()
        else:
            with torch.no_grad():
                gaps = [float(_largest_norm(self.residual_field(z, condition))) for z in states[1:]]
            terminal, norms = gaps[-1], norms or gaps
        return SILVAHomotopyOutput(
            output, states[-1], terminal, norms, steps, horizon, integrator, states, result
        )

    def _continue(self, start: Tensor, condition: Tensor, steps: int) -> tuple[list[Tensor], SolverResult]:
        def blend(z: Tensor, condition: Tensor, start: Tensor, weight: float) -> Tensor:
            return torch.lerp(start, self.transition(z, condition), weight)

        states = [start]
        for step in range(1, steps + 1):
            guess = 2 * states[-1] - states[-2] if step > 1 else start
            try:
                result = solve(Problem(blend, guess, (condition, start, step / steps), 1), self.config)
            except ConvergenceError as error:
                error.add_note(
                    f"The path was lost at λ = {step / steps:.3g}; it may turn back or have a pole there."
                )
                raise
            states.append(result.z)
        return states, result

    def _flow(self, problem: Problem) -> tuple[list[Tensor], list[float], int, float, str]:
        """The states, the speed at each, and the steps, horizon and integrator that were used."""
        layout, learned = Layout(problem.start, 1), self.path == "learned"
        with torch.no_grad():
            freezer = Freezer(problem, layout)
        layout.check_image(problem.start, freezer.image)
        transition = freezer.wrap(self.transition)

        def velocity(z: Tensor) -> Tensor:
            image = transition(z, *problem.args)
            return image if learned else image - z

        horizon = self.horizon or (1.0 if learned else _STEP * (self.steps or 1))
        states, speeds = [problem.start], []
        if learned and self.steps is None:
            if self.adjoint and freezer.has_effects:
                raise ValueError(
                    "The adjoint cannot replay dropout or running statistics; use adjoint=False."
                )
            end, steps = self._adapt(velocity, problem, horizon)
            states, integrator = [*states, end], "dopri5"
        else:
            steps, integrator = self.steps or math.ceil(horizon / _STEP), self.integrator
            for _ in range(steps):
                first = velocity(states[-1])
                speeds.append(_largest_norm(first))
                states.append(_INTEGRATORS[integrator](velocity, states[-1], first, horizon / steps))
        with torch.no_grad():
            norms = torch.stack([*speeds, _largest_norm(velocity(states[-1]))]).tolist()
            if not norms[-1] <= 1e6 * (1 + norms[0]):
                raise RuntimeError(
                    f"The flow blew up: its speed went from {norms[0]:.3g} to {norms[-1]:.3g}. "
                    "Check the inputs, take "
                    "more steps, or leave out steps and horizon."
                )
            if learned and self.training and self.learnable_initial and len(states[-1]):
                self.initial += _START_RATE * (states[-1] - self.initial).clamp(-1, 1).mean(0)
        return states, norms, steps, horizon, integrator

    def _adapt(self, velocity: Field, problem: Problem, horizon: float) -> tuple[Tensor, int]:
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
