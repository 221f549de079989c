"""Poisson mirror descent: x = x / (1 + τ·x·∇Ψ(x)), Ψ = KL(y, Ax) + R(x) (Daniele et al., 2025)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from ..._torch.modes import full_precision, uncompiled
from ...operators.gate import can_bypass, fast_paths_allowed
from ...operators.imaging import check_not_negative
from ...operators.layer import identity, initial_state
from ...operators.linear import at_least_float32
from ...solvers.checks import check_number, check_shape
from ...solvers.config import SolverConfig
from ...solvers.problem import Iteration, Problem
from ...solvers.result import SolverResult, register_as_pytree
from ..base import EquilibriumModule
from .mirror import ConjugateDescent, FixedStep, Operator, PoissonObjective


def _counts(observation: Tensor) -> Tensor:
    """The observation, checked, in at least single precision."""
    check_shape("observation", observation, "...")
    if observation.ndim < 2:
        raise ValueError(f"observation must have shape (batch, size, ...); got {tuple(observation.shape)}.")
    check_not_negative("observation", observation)
    if not observation.is_floating_point():
        return observation.to(torch.get_default_dtype())
    return at_least_float32(observation)


class SILVABurgMirrorTransition(nn.Module):
    """One mirror step in Burg's entropy, x ← x / (1 + τ·x·∇Ψ(x)), for Ψ = KL(y, Ax) + R(x).

    τ is halved, for each image, until Ψ falls.

    Args:
        forward_operator: A: linear, with no negative entry, and of any shape. By default the identity.
        adjoint_operator: Aᵀ.
        regularizer_gradient: ∇R, as a function of the image.
        step_size: The first τ to try; by default 1 / max(x·Aᵀ1).
        minimum: The least intensity; by default a rounding error of the mean one.
        maximum: The greatest intensity; by default there is none.
        minimum_denominator: Limits the factor by which one step can brighten a pixel.
        regularizer: R itself, with one value for each sample, in place of its gradient.

    Raises:
        ValueError: Only one of A and Aᵀ is given, both R and ∇R are, or a bound is not positive.

    Examples:
        >>> step = SILVABurgMirrorTransition(step_size=0.25)
        >>> step(torch.tensor([[1.0, 1.0]]), torch.tensor([[1.0, 3.0]]))
        tensor([[1., 2.]])
    """

    def __init__(
        self,
        *,
        forward_operator: Operator | None = None,
        adjoint_operator: Operator | None = None,
        regularizer_gradient: Operator | None = None,
        step_size: float | None = None,
        minimum: float | None = None,
        maximum: float | None = None,
        minimum_denominator: float = 0.25,
        regularizer: Operator | None = None,
    ) -> None:
        super().__init__()
        if (forward_operator is None) != (adjoint_operator is None):
            raise ValueError(
                "Give forward_operator and adjoint_operator together, even if they are the same."
            )
        if regularizer is not None and regularizer_gradient is not None:
            raise ValueError("Give either regularizer or regularizer_gradient, not both.")
        for name, value, low in (
            ("step_size", step_size, 0),
            ("minimum", minimum, 0),
            ("maximum", maximum, minimum),
        ):
            if value is not None:
                check_number(name, value, low or 0)
        check_number("minimum_denominator", minimum_denominator, 0, 1, closed="neither")
        self.forward_operator = identity if forward_operator is None else forward_operator
        self.adjoint_operator = identity if adjoint_operator is None else adjoint_operator
        self.regularizer = regularizer
        self.regularizer_gradient = regularizer_gradient
        self.step_size = step_size
        self.minimum = minimum
        self.maximum = maximum
        self.minimum_denominator = minimum_denominator

    @uncompiled
    def forward(self, state: Tensor, observation: Tensor) -> Tensor:
        """Takes the step.

        Args:
            state: x, positive, of shape (batch, ...).
            observation: The counts y, shaped like Ax.

        Returns:
            The next x.

        Raises:
            ValueError: A count is negative, or a shape is wrong.
        """
        with full_precision(state.device):
            objective = self._objective(observation, state)
            return objective.backtrack(state, partial(objective.burg_step, step_size=self.step_size))

    def data_gradient(self, state: Tensor, observation: Tensor) -> Tensor:
        """The gradient of KL(y, Ax).

        Args:
            state: x, of shape (batch, ...).
            observation: The counts y, shaped like Ax.

        Returns:
            Aᵀ(1 − y/Ax), shaped like x.
        """
        return self._objective(observation, state).data_term(state).gradient

    def _objective(self, observation: Tensor, state: Tensor | None = None) -> PoissonObjective:
        objective = PoissonObjective(
            _counts(observation),
            self.forward_operator,
            self.adjoint_operator,
            self.regularizer,
            self.regularizer_gradient,
            self.minimum,
            self.maximum,
            self.minimum_denominator,
        )
        if state is not None:
            check_shape("state", state, *objective.sensitivity.shape)
        return objective


@register_as_pytree
@dataclass
class SILVAPoissonMirrorOutput:
    """The result of `SILVAPoissonMirrorEquilibrium`.

    Attributes:
        output: The restored image x, (batch, ...).
        intensity: Its expected counts Ax, shaped like the observation.
        solver_result: The solve's record.

    Examples:
        >>> result = SILVAPoissonMirrorEquilibrium()(torch.tensor([[2.0, 5.0]]), return_result=True)
        >>> result.intensity.round()
        tensor([[2., 5.]])
    """

    output: Tensor
    intensity: Tensor
    solver_result: SolverResult


class SILVAPoissonMirrorEquilibrium(EquilibriumModule):
    """x = transition(x, y): the image at which mirror descent on the observation y comes to rest.

    With `solver="picard"` the solve repeats the transition itself. The default reaches the same
    resting points by better scaled steps, under the same rule that the objective must not rise.

    Args:
        transition: Called as `transition(state, observation)`; by default a
            `SILVABurgMirrorTransition` with no blur and no regulariser.
        initializer: The start, as a function of the observation; by default its back-projection.
        intensity_operator: Gives the result's `intensity`; by default the transition's A.
        config: The solver's options.

    Examples:
        >>> transition = SILVABurgMirrorTransition(regularizer_gradient=lambda x: x - 3)
        >>> SILVAPoissonMirrorEquilibrium(transition=transition)(torch.tensor([[3.0, 8.0]])).round()
        tensor([[3., 4.]])
    """

    def __init__(
        self,
        *,
        transition: nn.Module | None = None,
        initializer: Operator | None = None,
        intensity_operator: Operator | None = None,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__(config)
        self.transition: Any = SILVABurgMirrorTransition() if transition is None else transition
        self.initializer = initializer
        self.intensity_operator = intensity_operator

    @overload
    def forward(
        self, observation: Tensor, *, z0: Tensor | None = ..., return_result: Literal[False] = ...
    ) -> Tensor: ...
    @overload
    def forward(
        self, observation: Tensor, *, z0: Tensor | None = ..., return_result: Literal[True]
    ) -> SILVAPoissonMirrorOutput: ...
    def forward(
        self, observation: Tensor, *, z0: Tensor | None = None, return_result: bool = False
    ) -> Tensor | SILVAPoissonMirrorOutput:
        """Restores each image, in float32 at least.

        Args:
            observation: The counts y, of shape (batch, size, ...).
            z0: The start, shaped like the image, in place of `initializer`'s.
            return_result: Whether to return Ax and the solve's record too.

        Returns:
            The image x, or a `SILVAPoissonMirrorOutput`.

        Raises:
            ValueError: A count is negative, or a shape is wrong.
            ConvergenceError: The solve failed.
        """
        y = _counts(observation)
        # Half precision would lose the changes in Ψ by which a step is judged.
        with full_precision(y.device):
            result = self._solve(y, z0)
        if not return_result:
            return result.z
        intensity = self.intensity_operator
        if intensity is None:
            intensity = getattr(self.transition, "forward_operator", identity)
        return SILVAPoissonMirrorOutput(result.z, intensity(result.z), result)

    @uncompiled
    def _solve(self, y: Tensor, z0: Tensor | None) -> SolverResult:
        transition = self.transition
        if z0 is None and self.initializer is not None:
            z0 = self.initializer(y)
        if isinstance(transition, SILVABurgMirrorTransition):
            objective = transition._objective(y)
            start = objective.back_projection() if z0 is None else initial_state(z0, objective.sensitivity)
            problem = _mirror_problem(transition, objective, objective.interior(start), self.config)
        else:
            start = SILVABurgMirrorTransition()._objective(y).interior(y) if z0 is None else z0
            problem = Problem(transition, start, (y,), 1)
        return self.solve(problem, _descending(self.config))


def _descending(config: SolverConfig) -> SolverConfig:
    """Mixing iterates could raise the objective or leave its domain, so `auto` does not."""
    if config.solver == "auto" and config.backward_mode not in ("shine", "reversible"):
        config = replace(config, solver="picard")
    if config.backward_solver == "auto":  # The backward system is a scaled Hessian, often a stiff one.
        config = replace(config, backward_solver="gmres")
    return config


def _mirror_problem(
    transition: SILVABurgMirrorTransition, objective: PoissonObjective, start: Tensor, config: SolverConfig
) -> Problem:
    if config.solver == "picard" or not can_bypass(
        transition, SILVABurgMirrorTransition, recurse=False, traceable=True
    ):
        return Problem(transition, start, (objective.observation,), 1, cost="moderate")
    if config.backward_mode == "shine":
        return Problem(FixedStep(objective), start, (), 1, cost="moderate")
    searched = partial(objective.backtrack, step=objective.scaled_step)
    if config.solver != "auto" or config.follows_steps or config.alpha != 1 or not fast_paths_allowed():
        return Problem(searched, start, (), 1, cost="moderate")

    length = start.new_ones(len(start))
    if transition.step_size is not None:
        length = transition.step_size * (start * objective.sensitivity).detach().flatten(1).amax(1)
    descent = ConjugateDescent(objective, start.detach(), length)

    # Neither the solution nor its exact derivative depends on a step's length, so they need no search.
    def step(x: Tensor) -> Tensor:
        point = descent.take_point(x)
        if point is None and config.backward_mode != "implicit":
            return searched(x)
        return objective.scaled_step(point or objective.at(objective.project(x)))

    return Problem(step, start, (), 1, lambda: Iteration(descent, start.detach()), cost="moderate")
