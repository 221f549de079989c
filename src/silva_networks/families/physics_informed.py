"""Physics-informed equilibria: y(t) = C z(t), z = f(z, t), ż = (I − J)⁻¹∂f/∂t (Pacheco et al., 2024)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.modes import autocast_dtype, full_precision, is_transformed, uncompiled
from .._torch.sharding import check_local
from ..operators.injected import InjectedTanh, linear_field, solve_transition, transition_problem
from ..operators.layer import initial_state, is_plain
from ..operators.linear import at_least_float32
from ..operators.stepping import couples_rows, refuse_export
from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from ..solvers.config import SolverConfig, resolve_config
from ..solvers.losses import jacobian_regularization
from ..solvers.problem import Problem
from ..solvers.products import pushforward
from ..solvers.result import register_as_pytree
from ..solvers.solve import solve
from .outputs import EquilibriumOutput

_MODES = ("auto", "dense", "matrix_free")


@dataclass
class SILVAPhysicsInformedOutput(EquilibriumOutput):
    """The trajectory's values at the given times, and their latent states."""


@register_as_pytree
@dataclass
class SILVAPhysicsLoss:
    """total = initial + physics_weight·residual + jacobian_weight·jacobian. The last is computed
    only if its weight is positive, and is zero otherwise."""

    total: Tensor
    initial: Tensor
    residual: Tensor
    jacobian: Tensor
    prediction: Tensor
    time_derivative: Tensor


class SILVAPhysicsInformedEquilibrium(nn.Module):
    """A trajectory that is the readout of an equilibrium at each time.

    Args:
        time_dim: Columns of `times`. Derivatives are along the first; others may hold parameters.
        derivative_mode: `dense` solves with each point's Jacobian, `matrix_free` iterates on Jacobian
            products, and `auto` is dense up to `dense_derivative_threshold` states.
        derivative_max_iter, derivative_tol: Of the matrix-free solve; by default it solves to the
            tolerance of `config`.
    """

    def __init__(
        self,
        state_dim: int,
        output_dim: int,
        *,
        time_dim: int = 1,
        hidden_dim: int | None = None,
        state_scale: float = 0.2,
        transition: nn.Module | None = None,
        readout: nn.Module | None = None,
        derivative_mode: str = "auto",
        dense_derivative_threshold: int = 64,
        derivative_max_iter: int | None = None,
        derivative_tol: float | None = None,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__()
        check_counts(state_dim=state_dim, output_dim=output_dim, time_dim=time_dim)
        check_counts(0, dense_derivative_threshold=dense_derivative_threshold)
        check_counts(hidden_dim=1 if hidden_dim is None else hidden_dim)
        check_number("state_scale", state_scale, closed="low")
        check_choice("derivative_mode", derivative_mode, _MODES)
        self.state_dim, self.output_dim, self.time_dim = state_dim, output_dim, time_dim
        self.transition: Any = (
            InjectedTanh(time_dim, state_dim, hidden_dim, state_scale) if transition is None else transition
        )
        self.readout: Any = nn.Linear(state_dim, output_dim) if readout is None else readout
        self.derivative_mode, self.dense_derivative_threshold = derivative_mode, dense_derivative_threshold
        self.config = resolve_config(config)
        tol = self.config.tol if derivative_tol is None else derivative_tol
        self.derivative_config = SolverConfig(
            max_iter=derivative_max_iter,
            tol=tol,
            on_failure=self.config.on_failure,
            derivative_order=self.config.derivative_order,
        )

    @uncompiled
    def forward(self, times: Tensor, *, z0: Tensor | None = None, return_result: bool = False) -> Any:
        check_shape("times", times, "points", self.time_dim)
        start = initial_state(z0, times.new_zeros(len(times), self.state_dim))
        problem = transition_problem(self.transition, times, start)
        result = solve_transition(self.transition, problem, z0 is not None, self.config)
        output = self.readout(result.z)
        return SILVAPhysicsInformedOutput(output, result.z, result) if return_result else output

    @uncompiled
    def implicit_time_derivative(self, times: Tensor, state: Tensor, *, mode: str | None = None) -> Tensor:
        """dy/dt at the equilibrium `state`. Pass the state that `forward` returned, not a detached
        copy: the gradient of the derivative goes through it."""
        check_shape("times", times, "points", self.time_dim)
        check_shape("state", state, len(times), self.state_dim)
        mode = mode or self.derivative_mode
        check_choice("mode", mode, _MODES)
        dense = mode == "dense" or (mode == "auto" and self.state_dim <= self.dense_derivative_threshold)
        dense = dense or is_transformed()  # A linearisation cannot be carried into a transformed solve.
        if autocast_dtype(state.device):
            state, times = at_least_float32(state), at_least_float32(times)
        with full_precision(state.device):
            tangent = self._dense_tangent(times, state) if dense else self._iterated_tangent(times, state)
            if is_plain(self.readout, nn.Linear):
                return tangent @ self.readout.weight.T
            check_local(self.readout)
            refuse_export("the time derivative of a readout that is not linear needs autograd.")
            return pushforward(self.readout, state)(tangent)

    def _linearise(self, times: Tensor, state: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """v ↦ Jv, and ∂f/∂t."""
        if (matrix := linear_field(self.transition)) is not None:
            slope = 1 - self.transition(state, times) ** 2
            return lambda v: slope * (v @ matrix.T), slope * self.transition.source.weight[:, 0]
        size, both = self.state_dim, torch.cat((state, times), 1)
        refuse_export("the time derivative of a transition without a linear field needs autograd.")
        if couples_rows(self.transition):
            raise ValueError(
                "The time derivative needs a transition that is one function of each row alone. Remove its "
                "dropout and batch statistics, or call eval() on it."
            )
        push = pushforward(lambda both: self.transition(both[:, :size], both[:, size:]), both)
        tick = times.new_zeros(len(times), size + self.time_dim)
        tick[:, size] = 1
        return lambda v: push(nn.functional.pad(v, (0, self.time_dim))), push(tick)

    def _dense_tangent(self, times: Tensor, state: Tensor) -> Tensor:
        size, count = self.state_dim, len(times)
        identity = torch.eye(size, dtype=state.dtype, device=state.device)
        if linear_field(self.transition) is not None:
            product, forcing = self._linearise(times, state)
            columns = product(identity[:, None])
        else:  # A copy of the points for each column, so that one product gives them all.
            product, forcing = self._linearise(times.repeat(size, 1), state.repeat(size, 1))
            columns = product(identity.repeat_interleave(count, 0)).view(size, count, size)
        system = at_least_float32(identity - columns.permute(1, 2, 0))
        return torch.linalg.solve(system, forcing[:count, :, None].to(system))[..., 0].to(state)

    def _iterated_tangent(self, times: Tensor, state: Tensor) -> Tensor:
        product, forcing = self._linearise(times, state)
        problem = Problem(lambda v: product(v) + forcing, forcing, (), 1, linear=product, trusted=True)
        return solve(problem, self.derivative_config).z

    @uncompiled
    def physics_loss(
        self,
        times: Tensor,
        dynamics: Callable[[Tensor, Tensor], Tensor],
        *,
        initial_time: Tensor | float,
        initial_state: Tensor,
        physics_weight: float = 1.0,
        jacobian_weight: float = 0.0,
        jacobian_samples: int = 1,
    ) -> SILVAPhysicsLoss:
        """The mean squared errors of y(initial_time) = initial_state and ẏ = dynamics(times, y), and
        the transition's Jacobian penalty. Its gradient is exact."""
        check_shape("times", times, "points", self.time_dim)
        check_number("physics_weight", physics_weight, closed="low")
        check_number("jacobian_weight", jacobian_weight, closed="low")
        origin, wanted = (
            torch.atleast_2d(torch.as_tensor(value).to(times)) for value in (initial_time, initial_state)
        )
        check_shape("initial_time", origin, "points", self.time_dim)
        check_shape("initial_state", wanted, len(origin), self.output_dim)
        result, count = self(torch.cat((times, origin)), return_result=True), len(times)
        state, prediction = result.state[:count], result.output[:count]
        derivative, velocity = self.implicit_time_derivative(times, state), dynamics(times, prediction)
        check_shape("dynamics(times, output)", velocity, *prediction.shape)
        initial, residual = (
            (result.output[count:] - wanted).square().mean(),
            (derivative - velocity).square().mean(),
        )
        jacobian = initial.new_zeros(())
        if jacobian_weight:
            jacobian = jacobian_regularization(
                self.transition, state, args=(times,), samples=jacobian_samples
            )
        total = initial + physics_weight * residual + jacobian_weight * jacobian
        return SILVAPhysicsLoss(total, initial, residual, jacobian, prediction, derivative)
