"""Physics-informed equilibria: y(t) = C z(t), z = f(z, t), ż = (I − J)⁻¹∂f/∂t (Pacheco et al., 2024)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from .._torch.modes import autocast_dtype, full_precision, uncompiled
from .._torch.sharding import check_local
from ..gradients.losses import jacobian_regularization
from ..operators.gate import can_bypass, fast_paths_allowed
from ..operators.injected import InjectedTanh, linear_field, preconditioned, transition_problem
from ..operators.layer import initial_state
from ..operators.linear import at_least_float32
from ..operators.stepping import couples_rows, refuse_export
from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from ..solvers.config import SolverConfig
from ..solvers.problem import Problem
from ..solvers.products import pushforward
from ..solvers.result import register_as_pytree
from .base import EquilibriumModule
from .outputs import EquilibriumOutput

_MODES = ("auto", "dense", "matrix_free")


@dataclass
class SILVAPhysicsInformedOutput(EquilibriumOutput):
    """The result of `SILVAPhysicsInformedEquilibrium`.

    Attributes:
        output: The trajectory at the given times, (points, output_dim).
        state: Their equilibria, (points, state_dim).
        solver_result: The solve's record.

    Examples:
        >>> SILVAPhysicsInformedEquilibrium(8, 1)(torch.rand(5, 1), return_result=True).state.shape
        torch.Size([5, 8])
    """


@register_as_pytree
@dataclass
class SILVAPhysicsLoss:
    """The terms of `SILVAPhysicsInformedEquilibrium.physics_loss`.

    Attributes:
        total: initial + physics_weight·residual + jacobian_weight·jacobian.
        initial: The mean squared error of the initial condition.
        residual: The mean squared error of ẏ = dynamics(t, y).
        jacobian: The transition's Jacobian penalty, or zero if its weight is zero.
        prediction: y at the given times, (points, output_dim).
        time_derivative: ẏ there, of the same shape.

    Examples:
        >>> model = SILVAPhysicsInformedEquilibrium(8, 1)
        >>> loss = model.physics_loss(
        ...     torch.rand(5, 1), lambda t, y: -y, initial_time=0.0, initial_state=torch.ones(1)
        ... )
        >>> bool(loss.total == loss.initial + loss.residual)
        True
    """

    total: Tensor
    initial: Tensor
    residual: Tensor
    jacobian: Tensor
    prediction: Tensor
    time_derivative: Tensor


class SILVAPhysicsInformedEquilibrium(EquilibriumModule):
    """A trajectory that is the readout of an equilibrium at each time.

    Args:
        state_dim: Features of the state z.
        output_dim: Features of the trajectory y.
        time_dim: Columns of `times`. Derivatives are along the first; others may hold parameters.
        hidden_dim: Gives the default transition's field a hidden layer of this width.
        state_scale: s in the default transition, tanh(source(t) + s·field(z)).
        transition: f, called as `transition(state, times)`. It must act on each row alone.
        readout: Maps z to y; by default linear.
        derivative_mode: `dense` solves with each point's Jacobian, `matrix_free` iterates on Jacobian
            products, and `auto` chooses by size.
        dense_derivative_threshold: The largest `state_dim` for which `auto` is dense.
        derivative_max_iter: A budget for the matrix-free solve; by default it has none.
        derivative_tol: That solve's tolerance; by default `config`'s.
        config: The solver's options.

    Raises:
        ValueError: A size is not positive, or the mode is unknown.

    Examples:
        >>> model = SILVAPhysicsInformedEquilibrium(state_dim=8, output_dim=2)
        >>> times = torch.rand(5, 1)
        >>> state = model(times, return_result=True).state
        >>> model.implicit_time_derivative(times, state).shape
        torch.Size([5, 2])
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
        super().__init__(config)
        check_counts(state_dim=state_dim, output_dim=output_dim, time_dim=time_dim)
        check_counts(0, dense_derivative_threshold=dense_derivative_threshold)
        check_counts(hidden_dim=1 if hidden_dim is None else hidden_dim)
        check_number("state_scale", state_scale, closed="low")
        check_choice("derivative_mode", derivative_mode, _MODES)
        self.state_dim = state_dim
        self.output_dim = output_dim
        self.time_dim = time_dim
        self.transition: Any = (
            InjectedTanh(time_dim, state_dim, hidden_dim, state_scale) if transition is None else transition
        )
        self.readout: Any = nn.Linear(state_dim, output_dim) if readout is None else readout
        self.derivative_mode = derivative_mode
        self.dense_derivative_threshold = dense_derivative_threshold
        tol = self.config.tol if derivative_tol is None else derivative_tol
        self.derivative_config = SolverConfig(
            max_iter=derivative_max_iter,
            tol=tol,
            on_failure=self.config.on_failure,
            derivative_order=self.config.derivative_order,
        )

    @overload
    def forward(
        self, times: Tensor, *, z0: Tensor | None = ..., return_result: Literal[False] = ...
    ) -> Tensor: ...
    @overload
    def forward(
        self, times: Tensor, *, z0: Tensor | None = ..., return_result: Literal[True]
    ) -> SILVAPhysicsInformedOutput: ...
    @uncompiled
    def forward(
        self, times: Tensor, *, z0: Tensor | None = None, return_result: bool = False
    ) -> Tensor | SILVAPhysicsInformedOutput:
        """Solves z = transition(z, t) at each time, and reads it out.

        Args:
            times: (points, time_dim).
            z0: The solve's start, (points, state_dim); by default zero.
            return_result: Whether to return the state and the solve's record too.

        Returns:
            (points, output_dim), or a `SILVAPhysicsInformedOutput`.

        Raises:
            ValueError: A shape is wrong.
            ConvergenceError: The solve failed.
        """
        check_shape("times", times, "points", self.time_dim)
        start = initial_state(z0, times.new_zeros(len(times), self.state_dim))
        problem = transition_problem(self.transition, times, start)
        result = self.solve(preconditioned(problem, self.transition, z0 is not None, self.config))
        output = self.readout(result.z)
        return SILVAPhysicsInformedOutput(output, result.z, result) if return_result else output

    @uncompiled
    def implicit_time_derivative(self, times: Tensor, state: Tensor, *, mode: str | None = None) -> Tensor:
        """dy/dt, from ż = (I − J)⁻¹∂f/∂t.

        Args:
            times: (points, time_dim).
            state: The `state` that `forward` gave for them. The result is differentiable with
                respect to it, as to `times` and the weights.
            mode: In place of `derivative_mode`, for this call.

        Returns:
            (points, output_dim).

        Raises:
            ValueError: A shape is wrong, or the transition has active dropout or batch statistics.
            ConvergenceError: The matrix-free solve failed.
        """
        check_shape("times", times, "points", self.time_dim)
        check_shape("state", state, len(times), self.state_dim)
        mode = mode or self.derivative_mode
        check_choice("mode", mode, _MODES)
        dense = mode == "dense" or (mode == "auto" and self.state_dim <= self.dense_derivative_threshold)
        if autocast_dtype(state.device):
            state = at_least_float32(state)
            times = at_least_float32(times)
        with full_precision(state.device):
            if dense or not fast_paths_allowed():  # `torch.func` cannot carry a linearisation into a solve.
                tangent = self._dense_tangent(times, state)
            else:
                tangent = self._iterated_tangent(times, state)
            if can_bypass(self.readout, nn.Linear, traceable=True):
                return tangent @ self.readout.weight.T
            check_local(self.readout)
            refuse_export("the time derivative of a readout that is not linear needs autograd.")
            return pushforward(self.readout, state)(tangent)

    def _linearize(self, times: Tensor, state: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """v ↦ Jv, and ∂f/∂t."""
        if (matrix := linear_field(self.transition)) is not None:
            slope = 1 - self.transition(state, times) ** 2
            return lambda v: slope * (v @ matrix.T), slope * self.transition.source.weight[:, 0]
        refuse_export("the time derivative of a transition without a linear field needs autograd.")
        if couples_rows(self.transition):
            raise ValueError(
                "The time derivative needs a transition that is one function of each row alone. Remove its "
                "dropout and batch statistics, or call eval() on it."
            )
        size = self.state_dim
        both = torch.cat((state, times), 1)
        push = pushforward(lambda both: self.transition(both[:, :size], both[:, size:]), both)
        along_time = torch.zeros_like(both)
        along_time[:, size] = 1
        return lambda v: push(nn.functional.pad(v, (0, self.time_dim))), push(along_time)

    def _dense_tangent(self, times: Tensor, state: Tensor) -> Tensor:
        size = self.state_dim
        count = len(times)
        identity = torch.eye(size, dtype=state.dtype, device=state.device)
        if linear_field(self.transition) is not None:
            product, forcing = self._linearize(times, state)
            columns = product(identity[:, None])
        else:  # A copy of the points for each column, so that one product gives them all.
            product, forcing = self._linearize(times.repeat(size, 1), state.repeat(size, 1))
            columns = product(identity.repeat_interleave(count, 0)).view(size, count, size)
        system = at_least_float32(identity - columns.permute(1, 2, 0))
        rhs = forcing[:count, :, None].to(system)
        # MPS lacks the kernel that the gradient of `solve` calls.
        tangent = torch.linalg.inv(system) @ rhs if system.is_mps else torch.linalg.solve(system, rhs)
        return tangent[..., 0].to(state)

    def _iterated_tangent(self, times: Tensor, state: Tensor) -> Tensor:
        product, forcing = self._linearize(times, state)
        problem = Problem(lambda v: product(v) + forcing, forcing, (), 1, linear=product, trusted=True)
        return self.solve(problem, self.derivative_config).z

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
        """The loss of the initial value problem ẏ = dynamics(t, y), y(initial_time) = initial_state.

        Its gradient is exact, including the dependence of ẏ on the equilibrium.

        Args:
            times: Where the equation is to hold, (points, time_dim).
            dynamics: Called as `dynamics(times, y)`; it returns ẏ, shaped like y.
            initial_time: A number, or (conditions, time_dim).
            initial_state: (output_dim,), or (conditions, output_dim).
            physics_weight: The weight of the equation's mean squared error.
            jacobian_weight: The weight of the transition's Jacobian penalty.
            jacobian_samples: Random directions that estimate that penalty.

        Returns:
            The total and its terms.

        Raises:
            ValueError: A shape is wrong, or a weight is negative.
            ConvergenceError: A solve failed.
        """
        check_shape("times", times, "points", self.time_dim)
        check_number("physics_weight", physics_weight, closed="low")
        check_number("jacobian_weight", jacobian_weight, closed="low")
        origin = torch.atleast_2d(torch.as_tensor(initial_time, dtype=times.dtype, device=times.device))
        wanted = torch.atleast_2d(torch.as_tensor(initial_state, dtype=times.dtype, device=times.device))
        check_shape("initial_time", origin, "points", self.time_dim)
        check_shape("initial_state", wanted, len(origin), self.output_dim)
        count = len(times)
        result = self(torch.cat((times, origin)), return_result=True)
        state = result.state[:count]
        prediction = result.output[:count]
        derivative = self.implicit_time_derivative(times, state)
        velocity = dynamics(times, prediction)
        check_shape("dynamics(times, output)", velocity, *prediction.shape)
        initial = (result.output[count:] - wanted).square().mean()
        residual = (derivative - velocity).square().mean()
        jacobian = initial.new_zeros(())
        if jacobian_weight:
            jacobian = jacobian_regularization(
                self.transition, state, args=(times,), samples=jacobian_samples
            )
        total = initial + physics_weight * residual + jacobian_weight * jacobian
        return SILVAPhysicsLoss(total, initial, residual, jacobian, prediction, derivative)
