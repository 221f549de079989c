"""Non-Euclidean monotone equilibria: z = σ(Wz + Ux + b), contracting in a weighted ℓ∞ norm
(Jafarpour, Davydov, Proskurnikov and Bullo, 2021)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...operators.gate import can_bypass, is_unmodified, keeps_equation
from ...operators.layer import Activation, check_inputs, has_unit_slopes, initial_state
from ...solvers.checks import check_counts, check_number
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ..base import EquilibriumModule
from ..outputs import EquilibriumOutput, Lazy
from .certificates import certified_radius, margin_bounds, weight_of
from .fast import Contraction, on_its_iteration, prepare
from .layers import SILVANonEuclideanDenseOperator


@dataclass
class SILVANonEuclideanOutput(EquilibriumOutput):
    """A non-Euclidean model's `output`, `state` and `solver_result`, with its certificates.

    Each describes the weights of the forward pass, and is computed when read. One that a hook, a
    subclass or the activation might make untrue certifies nothing: it is NaN, infinite or zero.

    Attributes:
        one_sided_lipschitz: μ∞(DWD⁻¹).
        averaging: The one given; otherwise the recommended, which is the least that a coordinate took.
        latent_input_lipschitz_bound: Bounds ‖D(z − z′)‖∞ / ‖x − x′‖∞. Infinite unless the source is
            `nn.Linear` or `nn.Identity`.
        certified_radius: For each prediction, no smaller change of the inputs in ℓ∞ alters its largest
            output (or the sign of a single one). Zero unless the readout is of those kinds too.

    Examples:
        >>> result = SILVANonEuclideanEquilibrium(3, 8, 2)(torch.randn(5, 3), return_result=True)
        >>> result.certified_radius.shape
        torch.Size([5])
    """

    one_sided_lipschitz: Lazy[Tensor]
    averaging: Lazy[Tensor]
    latent_input_lipschitz_bound: Lazy[Tensor]
    certified_radius: Lazy[Tensor]

    one_sided_lipschitz = Lazy()
    averaging = Lazy()
    latent_input_lipschitz_bound = Lazy()
    certified_radius = Lazy()


class SILVANonEuclideanEquilibrium(EquilibriumModule):
    """z = σ(Wz + source(x)), which has one solution for any weights, followed by a readout.

    Args:
        in_dim: Features, or channels, of the inputs.
        state_dim: Those of the state z.
        out_dim: Those of the output.
        operator: W: a linear module with `forward(state)`, `metric_weights()`,
            `weighted_matrix_measure()` and `recommended_averaging()`. It is dense by default.
        source: Maps the inputs to the state's shape. It is linear by default.
        activation: σ: elementwise, with slopes from 0 to 1.
        readout: Maps the state to the output. It is linear by default.
        one_sided_bound: The default operator's bound on its matrix measure, under 1.
        averaging: α in z ← (1 − α)z + ασ(Wz + source(x)). By default each coordinate takes the
            largest that is safe for it. It changes the speed and never the solution.
        config: How to solve, and how to differentiate.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `operator` lacks a method.

    Examples:
        >>> model = SILVANonEuclideanEquilibrium(3, 8, 2)
        >>> model(torch.randn(5, 3)).shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        out_dim: int,
        *,
        operator: nn.Module | None = None,
        source: nn.Module | None = None,
        activation: Activation = F.relu,
        readout: nn.Module | None = None,
        one_sided_bound: float = 0.05,
        averaging: float | None = None,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__(config)
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        if averaging is not None:
            check_number("averaging", averaging, 0, 1)
        if operator is None:
            operator = SILVANonEuclideanDenseOperator(state_dim, one_sided_bound=one_sided_bound)
        elif one_sided_bound not in (0.05, getattr(operator, "one_sided_bound", None)):
            raise ValueError("one_sided_bound belongs to the default operator; set it on your own instead.")
        methods = ("metric_weights", "weighted_matrix_measure", "recommended_averaging")
        if missing := [name for name in methods if not hasattr(operator, name)]:
            raise TypeError(f"operator must have the methods {missing}; {type(operator).__name__} does not.")
        self.in_dim = in_dim
        self.state_dim = state_dim
        self.out_dim = out_dim
        self.operator: Any = operator
        self.source = nn.Linear(in_dim, state_dim) if source is None else source
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout
        self.activation = activation
        self.averaging = averaging

    def transition(self, z: Tensor, injection: Tensor) -> Tensor:
        """The map whose fixed point is the state, where `injection` is `source(inputs)`."""
        return self.activation(self.operator(z) + injection)

    @overload
    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, return_result: Literal[False] = False
    ) -> Tensor: ...

    @overload
    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, return_result: Literal[True]
    ) -> SILVANonEuclideanOutput: ...

    @overload
    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, return_result: bool
    ) -> Tensor | SILVANonEuclideanOutput: ...

    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, return_result: bool = False
    ) -> Tensor | SILVANonEuclideanOutput:
        """Solves for the equilibrium of each sample, and reads it out.

        Args:
            inputs: Shaped (..., in_dim).
            z0: Where to start, shaped like `source(inputs)`.
            return_result: Whether to return the state and the record of the solve too.

        Returns:
            `readout(z)`, or with `return_result` a `SILVANonEuclideanOutput`.

        Raises:
            ValueError: A shape is wrong.
            ConvergenceError: The solve failed. The backward pass raises it likewise.
        """
        check_inputs(self.source, inputs)
        injection = self.source(inputs)
        operator = prepare(self.operator, injection)
        if can_bypass(self.transition, SILVANonEuclideanEquilibrium.transition, traceable=True):
            problem = operator.problem(self.activation, injection, z0, self.averaging)
        else:
            start = initial_state(z0, injection)
            problem = Problem(self.transition, start, (injection,), int(injection.ndim > 1))
        uses_shine = self.config.backward_mode == "shine" and problem.iteration is not None
        result = self.solve(on_its_iteration(problem) if uses_shine else problem)
        output = self.readout(result.z)
        if not return_result:
            return output
        with torch.no_grad():
            certificates = self._certificates(operator, output, problem.map(result.z, injection) - result.z)
        return SILVANonEuclideanOutput(output, result.z, result, *certificates)

    def margin_sensitivity(self) -> Tensor:
        """How far each difference of two outputs can move for each unit that the inputs move in ℓ∞.

        It is differentiable: add ε times the label's row to the logits to train for radius ε.

        Returns:
            A matrix shaped (out_dim, out_dim), whose entry (i, j) is for output i − output j.

        Raises:
            TypeError: The bound might not hold: a part has hooks, is pruned or parametrised or is of
                another class, or the activation has a slope outside 0 to 1.
        """
        operator = prepare(self.operator, self.operator.metric_weights())
        reach = self._reach(operator)
        readout = weight_of(self.readout, operator)
        if reach is None or readout is None or not keeps_equation(self, SILVANonEuclideanEquilibrium):
            raise TypeError(
                "The bound needs a source and a readout that are nn.Linear or nn.Identity, an activation "
                "with slopes from 0 to 1, and no part changed by a hook or a subclass; got "
                f"{type(self.source).__name__}, {type(self.readout).__name__} and {self.activation}."
            )
        return margin_bounds(readout, operator.response(reach))

    def _certificates(self, operator: Contraction, output: Tensor, residual: Tensor) -> list[Any]:
        """The further fields of the result. They hold copies, so an optimiser's step changes none."""
        reach = self._reach(operator)
        readout = weight_of(self.readout, operator)
        return [
            partial(operator.measure) if self._has_own_transition() else residual.new_tensor(math.nan),
            partial(operator.steps.min) if self.averaging is None else residual.new_tensor(self.averaging),
            residual.new_tensor(math.inf) if reach is None else partial(operator.weighted_response, reach),
            partial(certified_radius, operator, reach, readout, output.detach().clone(), residual),
        ]

    def _has_own_transition(self) -> bool:
        return is_unmodified(self.transition, SILVANonEuclideanEquilibrium.transition)

    def _reach(self, operator: Contraction) -> Tensor | None:
        """How far each coordinate of the injection moves for a unit of the inputs in ℓ∞.

        None if that is unknown, or says nothing about the state because the equation may have changed.
        """
        weight = weight_of(self.source, operator)
        bounded = operator.is_certified and has_unit_slopes(self.activation, operator.metric)
        return weight.abs().sum(1) if weight is not None and bounded and self._has_own_transition() else None
