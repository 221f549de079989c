"""Monotone operator equilibria: z = prox(W z + U x + b) (Winston and Kolter, 2020)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, overload

from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import uncompiled
from ...operators.gate import can_bypass, is_unmodified, keeps_equation
from ...operators.layer import Activation, check_inputs, has_unit_slopes, initial_state, pointwise
from ...operators.linear import spectral_norm
from ...operators.splitting import SPLITTINGS, monotone_problem
from ...solvers.checks import check_choice, check_counts, check_number
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ...solvers.result import SolverResult
from ..base import EquilibriumModule
from ..outputs import EquilibriumOutput, Lazy
from .fast import certificate_of, prepare
from .layers import SILVAMonotoneConvOperator, SILVAMonotoneDenseOperator


@dataclass
class SILVAMonotoneOperatorOutput(EquilibriumOutput):
    """A monotone model's `output`, `state` and `solver_result`, with its certificate.

    Attributes:
        monotonicity_certificate: The operator's, for the weights of the forward pass, computed when
            read. It is NaN if a hook or a subclass may have changed the equation.
        splitting: The one that ran; `none` if `transition` is overridden.

    Examples:
        >>> result = SILVAMonotoneOperatorEquilibrium(3, 8, 2)(torch.randn(5, 3), return_result=True)
        >>> bool(result.monotonicity_certificate > 0)
        True
    """

    monotonicity_certificate: Lazy[Tensor]
    splitting: str

    monotonicity_certificate = Lazy()


class SILVAMonotoneOperatorEquilibrium(EquilibriumModule):
    """z = prox(W z + source(x)), which has one solution for any weights, followed by a readout.

    Args:
        in_dim: Features, or channels, of the inputs.
        state_dim: Those of the state z.
        out_dim: Those of the output.
        operator: W: a linear module with `forward(state)`, `resolvent(values, step_size)` and
            `monotonicity_certificate()`. It is dense by default. With a `SILVAMonotoneConvOperator`
            the default source and readout are 1 × 1 convolutions.
        source: Maps the inputs to the state's shape. It is linear by default.
        prox: The proximal map of any convex function: ReLU, tanh, soft thresholding, a projection.
        readout: Maps the state to the output. It is linear by default.
        splitting: `forward_backward`, `peaceman_rachford`, or `auto` for the cheaper.
        step_size: The splitting's step, derived from the current weights unless given. It changes
            the speed and never the solution.
        margin: The default operator's strong monotonicity.
        config: How to solve, and how to differentiate.

    Raises:
        ValueError: An argument is out of range.
        TypeError: `operator` lacks a method.

    Examples:
        >>> model = SILVAMonotoneOperatorEquilibrium(3, 8, 2, margin=0.5)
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
        prox: Activation = F.relu,
        readout: nn.Module | None = None,
        splitting: str = "auto",
        step_size: float | None = None,
        margin: float = 1.0,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__(config)
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        check_choice("splitting", splitting, SPLITTINGS)
        if step_size is not None:
            check_number("step_size", step_size)
        if operator is None:
            operator = SILVAMonotoneDenseOperator(state_dim, margin=margin)
        elif margin not in (1.0, getattr(operator, "margin", None)):
            raise ValueError("margin belongs to the default operator; set it on your own operator instead.")
        if missing := [m for m in ("resolvent", "monotonicity_certificate") if not hasattr(operator, m)]:
            raise TypeError(f"operator must have the methods {missing}; {type(operator).__name__} does not.")
        self.in_dim = in_dim
        self.state_dim = state_dim
        self.out_dim = out_dim
        self.operator: Any = operator
        space_axes = 2 if isinstance(operator, SILVAMonotoneConvOperator) else 0
        self.source = pointwise(in_dim, state_dim, space_axes) if source is None else source
        self.readout = pointwise(state_dim, out_dim, space_axes) if readout is None else readout
        self.prox = prox
        self.splitting = splitting
        self.step_size = step_size

    def transition(self, z: Tensor, injection: Tensor) -> Tensor:
        """The map whose fixed point is the state, where `injection` is `source(inputs)`."""
        return self.prox(self.operator(z) + injection)

    @overload
    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, return_result: Literal[False] = False
    ) -> Tensor: ...

    @overload
    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, return_result: Literal[True]
    ) -> SILVAMonotoneOperatorOutput: ...

    @overload
    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, return_result: bool
    ) -> Tensor | SILVAMonotoneOperatorOutput: ...

    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, return_result: bool = False
    ) -> Tensor | SILVAMonotoneOperatorOutput:
        """Solves for the equilibrium of each sample, and reads it out.

        Args:
            inputs: Shaped (..., in_dim), or (batch, in_dim, height, width) for a convolution.
            z0: Where to start, shaped like `source(inputs)`.
            return_result: Whether to return the state and the record of the solve too.

        Returns:
            `readout(z)`, or with `return_result` a `SILVAMonotoneOperatorOutput`.

        Raises:
            ValueError: A shape is wrong.
            ConvergenceError: The solve failed. The backward pass raises it likewise.
        """
        check_inputs(self.source, inputs)
        result, certificate, splitting = self._solve(self.source(inputs), z0)
        output = self.readout(result.z)
        if not return_result:
            return output
        return SILVAMonotoneOperatorOutput(output, result.z, result, certificate, splitting)

    @uncompiled
    def _solve(self, injection: Tensor, z0: Tensor | None) -> tuple[SolverResult, Any, str]:
        batch_dims = int(injection.ndim > 1)
        if not can_bypass(self.transition, SILVAMonotoneOperatorEquilibrium.transition, traceable=True):
            problem = Problem(self.transition, initial_state(z0, injection), (injection,), batch_dims)
            return self.solve(problem), injection.new_tensor(math.nan), "none"
        operator, certificate = prepare(self.operator, injection)
        splitting = operator.choose(self.splitting)
        problem = monotone_problem(operator, self.prox, injection, z0, batch_dims, splitting, self.step_size)
        return self.solve(problem), certificate, splitting

    def lipschitz_bound(self) -> Tensor:
        """A bound on ‖output(x) − output(x′)‖₂ / ‖x − x′‖₂: ‖readout‖·‖source‖ / certificate.

        Raises:
            TypeError: The bound might not hold: a part has hooks, is pruned or parametrised or is of
                another class, or `prox` is no proximal map.
        """
        weights = [self._weight(name) for name in ("source", "readout")]
        row = next(self.parameters(), Tensor()).new_empty(self.state_dim)
        certificate = certificate_of(self.operator, row)
        if certificate.isnan() or not keeps_equation(self, SILVAMonotoneOperatorEquilibrium):
            raise TypeError("The bound needs a model and an operator that no hook or subclass has changed.")
        if not has_unit_slopes(self.prox, row, elementwise=False):
            raise TypeError(f"The bound needs a proximal map, with slopes from 0 to 1; got {self.prox}.")
        gain = math.prod(spectral_norm(weight) for weight in weights if weight is not None)
        return gain / certificate.clamp_min(0)

    def _weight(self, name: str) -> Tensor | None:
        """The matrix of the source or the readout; None for the identity."""
        part = getattr(self, name)
        if not (is_unmodified(part, nn.Linear) or is_unmodified(part, nn.Identity)):
            raise TypeError(
                f"The bound needs a Linear or Identity {name}, with no hook, pruning or parametrisation; "
                f"got {type(part).__name__}."
            )
        return getattr(part, "weight", None)
