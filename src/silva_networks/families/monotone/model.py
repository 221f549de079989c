"""Monotone operator equilibria: z = prox(W z + U x + b) (Winston and Kolter, 2020)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.kernels import product
from ..._torch.modes import full_precision, is_transformed, largest, uncompiled
from ...operators.convolution import SILVAMonotoneConvOperator, prepare_monotone
from ...operators.layer import Activation, check_inputs, is_plain, pointwise
from ...operators.linear import Dense, FunctionMap, add_identity_, at_least_float32, definite_inverse
from ...operators.splitting import SPLITTINGS, MonotoneOperator, monotone_problem
from ...solvers.checks import check_choice, check_counts, check_number, check_shape
from ...solvers.config import SolverConfig, resolve_config
from ...solvers.result import SolverResult
from ...solvers.solve import solve
from ..outputs import EquilibriumOutput, Lazy


def _monotone(a: Tensor, b: Tensor, shift: float) -> Tensor:
    """B − Bᵀ − AᵀA + shift·I, in the weights' own precision: autocast's rounding would cost the margin."""
    with full_precision(a.device):
        return add_identity_(product(-a.T, a, b - b.T), shift)


class _Monotone(torch.autograd.Function):
    """Autograd would spend two matrix products on A's gradient."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, shift: float) -> Tensor:
        ctx.save_for_backward(a)
        return _monotone(a, b, shift)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (a,) = ctx.saved_tensors
        skew = grad - grad.T
        return product(a, skew.sub(grad, alpha=2)), skew, None


class SILVAMonotoneDenseOperator(nn.Module):
    """W = (1 − m)I − AᵀA + B − Bᵀ, so that the symmetric part of I − W is at least mI."""

    def __init__(self, state_dim: int, *, margin: float = 1.0) -> None:
        super().__init__()
        check_counts(state_dim=state_dim)
        check_number("margin", margin)
        self.state_dim, self.margin = state_dim, margin
        scale = 0.15 / math.sqrt(state_dim)
        self.a_factor = nn.Parameter(scale * torch.randn(state_dim, state_dim))
        self.skew_factor = nn.Parameter(scale * torch.randn(state_dim, state_dim))

    def matrix(self) -> Tensor:
        """W."""
        build = _monotone if is_transformed() else _Monotone.apply
        return build(self.a_factor, self.skew_factor, 1 - self.margin)

    def forward(self, state: Tensor) -> Tensor:
        check_shape("state", state, "...", self.state_dim)
        return F.linear(state, self.matrix())

    def resolvent(self, values: Tensor, step_size: float) -> Tensor:
        """((1 + α)I − αW)⁻¹ applied to each row of `values`."""
        check_shape("values", values, "...", self.state_dim)
        return F.linear(values, _resolvent(self.matrix(), step_size))

    def monotonicity_certificate(self) -> Tensor:
        """The least eigenvalue of the symmetric part of I − W. Positive means a unique solution."""
        return _certificate(self.matrix())


def _resolvent(matrix: Tensor, alpha: float) -> Tensor:
    return definite_inverse(add_identity_(-alpha * at_least_float32(matrix), 1 + alpha)).to(matrix.dtype)


def _certificate(matrix: Tensor) -> Tensor:
    wide = at_least_float32(matrix)
    return 1 - torch.linalg.eigvalsh(wide + wide.T)[-1] / 2


def _prepare_dense(matrix: Tensor, margin: float, rows: int) -> MonotoneOperator:
    def reflection(alpha: float) -> Dense:
        return Dense(add_identity_(2 * _resolvent(matrix, alpha), -1))

    return MonotoneOperator(
        Dense(matrix), margin, reflection, matrix.detach()[0], 2 * len(matrix) / max(rows, 16)
    )


def _prepare_module(operator: Any, margin: float, injection: Tensor) -> MonotoneOperator:
    """Any module with `forward`, `resolvent` and a certificate."""
    transposable = torch.is_grad_enabled()

    def reflection(alpha: float) -> FunctionMap:
        return FunctionMap(lambda u: 2 * operator.resolvent(u, alpha) - u, injection, transposable)

    return MonotoneOperator(FunctionMap(operator, injection, True), margin, reflection, injection)


@dataclass
class SILVAMonotoneOperatorOutput(EquilibriumOutput):
    """Adds the certificate of the weights used, computed when read, and the splitting that ran."""

    monotonicity_certificate: Lazy[Tensor]
    splitting: str

    monotonicity_certificate = Lazy()


class SILVAMonotoneOperatorEquilibrium(nn.Module):
    """z = prox(W z + source(x)), which has one solution for any weights, followed by a readout.

    Args:
        operator: W: a linear module with `forward(state)`, `resolvent(values, step_size)` and
            `monotonicity_certificate()`. The default is dense, with this `margin`. With a
            `SILVAMonotoneConvOperator` the default source and readout are 1 × 1 convolutions.
        prox: The proximal map of any convex function: ReLU, tanh, soft thresholding, a projection.
        splitting: `forward_backward`, `peaceman_rachford`, or `auto` for the cheaper.
        step_size: The splitting's step, derived from the current weights unless given. It changes
            the speed and never the solution.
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
        super().__init__()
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
        self.in_dim, self.state_dim, self.out_dim = in_dim, state_dim, out_dim
        self.operator: Any = operator
        space_axes = 2 if isinstance(operator, SILVAMonotoneConvOperator) else 0
        self.source = pointwise(in_dim, state_dim, space_axes) if source is None else source
        self.readout = pointwise(state_dim, out_dim, space_axes) if readout is None else readout
        self.prox, self.splitting, self.step_size = prox, splitting, step_size
        self.config = resolve_config(config)

    def forward(self, inputs: Tensor, *, z0: Tensor | None = None, return_result: bool = False) -> Any:
        check_inputs(self.source, inputs)
        result, certificate, splitting = self._solve(self.source(inputs), z0)
        output = self.readout(result.z)
        if not return_result:
            return output
        return SILVAMonotoneOperatorOutput(output, result.z, result, certificate, splitting)

    def lipschitz_bound(self) -> Tensor:
        """A bound on ‖output(x) − output(x′)‖₂ / ‖x − x′‖₂: ‖readout‖·‖source‖ / certificate."""
        bound: Tensor = 1 / self.operator.monotonicity_certificate().clamp_min(0)
        for name in ("source", "readout"):
            part = getattr(self, name)
            if isinstance(part, nn.Linear):
                bound = bound * torch.linalg.matrix_norm(at_least_float32(part.weight), 2)
            elif not isinstance(part, nn.Identity):
                raise TypeError(f"The bound needs a Linear or Identity {name}; got {type(part).__name__}.")
        return bound

    @uncompiled
    def _solve(self, injection: Tensor, z0: Tensor | None) -> tuple[SolverResult, Any, str]:
        operator, certificate = self._prepare(injection)
        splitting, batch_dims = operator.choose(self.splitting), int(injection.ndim > 1)
        problem = monotone_problem(operator, self.prox, injection, z0, batch_dims, splitting, self.step_size)
        return solve(problem, self.config), certificate, splitting

    def _prepare(self, injection: Tensor) -> tuple[MonotoneOperator, Any]:
        """The operator for this pass, and its certificate or the means to compute it."""
        operator = self.operator
        if is_plain(operator, SILVAMonotoneDenseOperator):
            check_shape("source(inputs)", injection, "...", operator.state_dim)
            matrix = operator.matrix()
            prepared = _prepare_dense(matrix, operator.margin, injection.numel() // len(matrix))
            return prepared, partial(_certificate, matrix.detach())
        if is_plain(operator, SILVAMonotoneConvOperator):
            return prepare_monotone(operator, injection)
        certificate = torch.as_tensor(operator.monotonicity_certificate()).detach()
        margin = 1.0 if torch.compiler.is_exporting() else -largest(-certificate)
        if not margin > 0:
            raise ValueError(
                f"The operator's monotonicity certificate must be positive; got {margin:.3g}. "
                "Parameterise W so that the symmetric part of I - W is positive definite."
            )
        return _prepare_module(operator, margin, injection), certificate
