"""Non-Euclidean monotone equilibria: z = σ(Wz + Ux + b), contracting in a weighted ℓ∞ norm
(Jafarpour, Davydov, Proskurnikov and Bullo, 2021)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import largest
from ...operators.layer import Activation, check_inputs, is_plain
from ...operators.linear import FunctionMap, at_least_float32
from ...solvers.checks import check_counts, check_number, check_shape
from ...solvers.config import SolverConfig, resolve_config
from ...solvers.solve import solve
from ..outputs import EquilibriumOutput, Lazy
from .fast import Contraction, DenseContraction, weighted_measure


class SILVANonEuclideanDenseOperator(nn.Module):
    """W = γI + D⁻¹AD − diag(|A|1) with D = diag(exp d), so that μ∞(DWD⁻¹) ≤ γ = `one_sided_bound`."""

    def __init__(self, state_dim: int, *, one_sided_bound: float = 0.05) -> None:
        super().__init__()
        check_counts(state_dim=state_dim)
        check_number("one_sided_bound", one_sided_bound, -math.inf, 1, closed="neither")
        self.state_dim, self.one_sided_bound = state_dim, one_sided_bound
        # The rows of |A| sum to under a half at any width; larger sums would only damp the state.
        self.free_weight = nn.Parameter(torch.randn(state_dim, state_dim) * (0.5 / state_dim))
        self.log_metric = nn.Parameter(torch.zeros(state_dim))

    def metric_weights(self) -> Tensor:
        """D's diagonal."""
        return self.log_metric.exp()

    def matrix(self) -> Tensor:
        """W."""
        free, metric = self.free_weight, self.metric_weights()
        return free * torch.outer(1 / metric, metric) + torch.diag(self.one_sided_bound - free.abs().sum(1))

    def forward(self, state: Tensor) -> Tensor:
        check_shape("state", state, "...", self.state_dim)
        return F.linear(state, self.matrix())

    def weighted_matrix_measure(self) -> Tensor:
        """μ∞(DWD⁻¹). Under 1 means a unique solution."""
        return weighted_measure(self.matrix(), self.metric_weights())

    def diagonal_lower_bound(self) -> Tensor:
        """The least that a diagonal entry of the map's Jacobian can be."""
        return self.matrix().diagonal().min().clamp_max(0)

    def recommended_averaging(self) -> Tensor:
        """The largest averaging that provably contracts."""
        return 1 / (1 - self.diagonal_lower_bound())


@dataclass
class SILVANonEuclideanOutput(EquilibriumOutput):
    """Adds certificates of the weights used, each computed when read.

    Attributes:
        one_sided_lipschitz: μ∞(DWD⁻¹).
        averaging: The one given; otherwise the recommended, which is the least that a coordinate took.
        latent_input_lipschitz_bound: Bounds ‖D(z − z′)‖∞ / ‖x − x′‖∞. Infinite unless the source is
            `nn.Linear` or `nn.Identity`.
        certified_radius: For each prediction, no smaller change of the inputs in ℓ∞ alters its largest
            output (or the sign of a single one). Zero unless the readout is of those kinds too.
    """

    one_sided_lipschitz: Lazy[Tensor]
    averaging: Lazy[Tensor]
    latent_input_lipschitz_bound: Lazy[Tensor]
    certified_radius: Lazy[Tensor]

    one_sided_lipschitz = Lazy()
    averaging = Lazy()
    latent_input_lipschitz_bound = Lazy()
    certified_radius = Lazy()


class SILVANonEuclideanEquilibrium(nn.Module):
    """z = σ(Wz + source(x)), which has one solution for any weights, followed by a readout.

    Args:
        operator: W: a linear module with `forward(state)`, `metric_weights()`,
            `weighted_matrix_measure()` and `recommended_averaging()`. The default is dense, with
            this `one_sided_bound`.
        activation: Elementwise, with slopes from 0 to 1.
        averaging: α in z ← (1 − α)z + ασ(Wz + source(x)). By default each coordinate takes the
            largest that is safe for it. It changes the speed and never the solution.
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
        super().__init__()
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
        self.in_dim, self.state_dim, self.out_dim = in_dim, state_dim, out_dim
        self.operator: Any = operator
        self.source = nn.Linear(in_dim, state_dim) if source is None else source
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout
        self.activation, self.averaging, self.config = activation, averaging, resolve_config(config)

    def forward(self, inputs: Tensor, *, z0: Tensor | None = None, return_result: bool = False) -> Any:
        check_inputs(self.source, inputs)
        injection = self.source(inputs)
        operator = self._prepare(injection)
        problem = operator.problem(self.activation, injection, z0, self.averaging)
        result = solve(problem, self.config)
        output = self.readout(result.z)
        if not return_result:
            return output
        with torch.no_grad():
            residual = problem.map(result.z, injection) - result.z
            reach, readout = self._reach(operator), _weight(self.readout, operator)
        certificates: list[Any] = [
            partial(operator.measure),
            partial(operator.steps.min) if self.averaging is None else residual.new_tensor(self.averaging),
            residual.new_tensor(math.inf) if reach is None else partial(operator.weighted_response, reach),
            partial(_radius, operator, reach, readout, output.detach().clone(), residual),
        ]
        return SILVANonEuclideanOutput(output, result.z, result, *certificates)

    def margin_sensitivity(self) -> Tensor:
        """Entry (i, j) bounds how far output i − output j moves for each unit that the inputs move in
        ℓ∞. It is differentiable: add ε times the label's row to the logits to train for radius ε."""
        operator = self._prepare(self.operator.metric_weights())
        reach, readout = self._reach(operator), _weight(self.readout, operator)
        if reach is None or readout is None:
            raise TypeError(
                "The bound needs a source and a readout that are nn.Linear or nn.Identity, without hooks; "
                f"got {type(self.source).__name__} and {type(self.readout).__name__}."
            )
        return _margin_bounds(readout, operator.response(reach))

    def _reach(self, operator: Contraction) -> Tensor | None:
        """How far each coordinate of the injection moves for a unit of the inputs in ℓ∞."""
        weight = _weight(self.source, operator)
        return None if weight is None else weight.abs().sum(1)

    def _prepare(self, injection: Tensor) -> Contraction:
        operator = self.operator
        metric = operator.metric_weights()
        check_shape("source(inputs)", injection, "...", len(metric))
        if is_plain(operator, SILVANonEuclideanDenseOperator):
            return DenseContraction(operator.matrix(), metric)
        measure = torch.as_tensor(operator.weighted_matrix_measure())
        if not torch.compiler.is_exporting() and not largest(measure) < 1:
            raise ValueError(
                f"The operator's weighted matrix measure must be under 1; got {largest(measure):.3g}. "
                "Parameterise W so that its diagonal outweighs the rest of each row."
            )
        averaging = torch.as_tensor(operator.recommended_averaging()).detach()
        return Contraction(FunctionMap(operator, injection, False), metric.clone(), averaging, measure)


def _weight(part: nn.Module, operator: Contraction) -> Tensor | None:
    """A copy of a source's or readout's matrix, if it is known to have one."""
    if is_plain(part, nn.Linear):
        return part.get_parameter("weight").clone()
    return torch.ones_like(operator.metric).diag() if is_plain(part, nn.Identity) else None


def _margin_bounds(readout: Tensor, change: Tensor) -> Tensor:
    """How far each difference of two outputs can move when |Δz| ≤ change."""
    rows = at_least_float32(readout * change)
    return torch.cdist(rows, rows, p=1)


def _radius(
    operator: Contraction, reach: Tensor | None, readout: Tensor | None, output: Tensor, residual: Tensor
) -> Tensor:
    if reach is None or readout is None:
        return residual.new_zeros(residual.shape[:-1])
    if len(readout) == 1:  # A sign is a contest with zero.
        readout, output = F.pad(readout, (0, 0, 0, 1)), F.pad(output, (0, 1))
    top, label = output.max(-1)
    # The solve stopped short of the solution, so the margins first lose what that could hide.
    error = (residual.abs() / operator.steps).amax(-1, keepdim=True)
    doubt = error * _margin_bounds(readout, operator.response(torch.ones_like(reach)))[label]
    radii = (top[..., None] - output - doubt) / _margin_bounds(readout, operator.response(reach))[label]
    radii = radii.nan_to_num(0, math.inf).scatter(-1, label[..., None], math.inf)
    return radii.amin(-1).clamp_min(0).to(output.dtype)
