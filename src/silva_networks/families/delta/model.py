"""Delta equilibria: z = σ(Wz + Ux), with Wz updated from the changes in z (Wang et al., 2024)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._torch.modes import is_transformed, largest
from ..._torch.sharding import check_local
from ...operators.layer import (
    CONVOLUTIONS,
    Activation,
    check_inputs,
    initial_state,
    is_plain,
    known_activation,
    layer_problem,
    pointwise,
)
from ...operators.linear import Dense
from ...operators.shortcuts import with_linear_part_inverted
from ...solvers.checks import check_counts, check_number, check_shape
from ...solvers.config import SolverConfig, resolve_config
from ...solvers.problem import Iteration, Problem
from ...solvers.solve import solve
from ..outputs import EquilibriumOutput
from .cache import DeltaCache, SILVADeltaOperator, SILVADeltaOperatorStats

_NOT_UNROLLED = (
    "The delta cache changes from step to step, so its solve cannot be unrolled. Use "
    "backward_mode='implicit' or 'phantom', or pass use_delta=False."
)


class _NoBackward(torch.autograd.Function):
    """`z`, whose gradient is refused. A missing gradient would be a silently wrong one."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, *_parents: Tensor) -> Tensor:
        return z.clone()

    @staticmethod
    def backward(ctx: Any, _grad: Tensor) -> NoReturn:
        raise RuntimeError(_NOT_UNROLLED)


@dataclass
class SILVADeltaEquilibriumOutput(EquilibriumOutput):
    """Adds what the cache did, and what it cost in accuracy.

    Attributes:
        delta_stats: One record for each use of the cache.
        mean_active_fraction: Their mean; 1 without the cache.
        exact_residual: ‖σ(Wz + Ux) − z‖₂ over the whole batch, without the cache. The solver's own
            residual is that of the cached map, if there was one.
    """

    delta_stats: tuple[SILVADeltaOperatorStats, ...]
    mean_active_fraction: float
    exact_residual: float
    used_delta: bool


class SILVADeltaEquilibrium(nn.Module):
    """z = σ(recurrent(z) + source(x)), followed by a readout. Nothing guarantees a solution.

    It trains on the full map and evaluates with the cache, unless `use_delta` says otherwise.
    Gradients are always those of the full map.

    Args:
        recurrent: `nn.Linear` by default. With a convolution the default source and readout are
            pointwise convolutions.
        delta_threshold: A change of the state up to this size is held back until it has grown. With
            q = ‖W‖∞ < 1 and σ's slope at most 1, the state is within threshold·q/(1 − q) of the solution.
    """

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        out_dim: int,
        *,
        recurrent: nn.Module | None = None,
        source: nn.Module | None = None,
        activation: Activation = torch.tanh,
        readout: nn.Module | None = None,
        delta_threshold: float = 0.0,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__()
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        check_number("delta_threshold", delta_threshold, closed="low")
        if recurrent is None:
            recurrent = nn.Linear(state_dim, state_dim)
        self.in_dim, self.state_dim, self.out_dim = in_dim, state_dim, out_dim
        self.delta_operator = SILVADeltaOperator(recurrent, threshold=delta_threshold)
        space_axes = len(recurrent.kernel_size) if isinstance(recurrent, CONVOLUTIONS) else 0
        self.source = pointwise(in_dim, state_dim, space_axes) if source is None else source
        self.readout = pointwise(state_dim, out_dim, space_axes) if readout is None else readout
        self.activation, self.config = activation, resolve_config(config)

    @property
    def recurrent(self) -> nn.Module:
        return self.delta_operator.operator

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "recurrent":  # Module would register a second copy, which nothing calls.
            self.delta_operator.operator = value
        else:
            super().__setattr__(name, value)

    def forward(
        self,
        inputs: Tensor,
        *,
        z0: Tensor | None = None,
        use_delta: bool | None = None,
        return_result: bool = False,
    ) -> Any:
        mode, transformed = self.config.backward_mode, is_transformed()
        needs_full_map = transformed or mode in ("shine", "reversible")
        if use_delta is None:
            use_delta = not self.training and not needs_full_map
        if use_delta and mode == "unrolled" and self.training:
            raise ValueError(_NOT_UNROLLED)
        if use_delta and needs_full_map:
            reason = "torch.func and torch.export" if transformed else f"backward_mode={mode!r}"
            raise ValueError(f"With {reason} the full map must be solved; pass use_delta=False.")
        check_local(self.delta_operator)
        check_inputs(self.source, inputs)
        injection = self.source(inputs)
        problem = self._problem(
            injection, z0, shortcut=not (use_delta or transformed or self.config.follows_steps)
        )
        cache = DeltaCache(self.recurrent, self.delta_operator.threshold)
        refuse_backward = use_delta and mode == "unrolled"
        with torch.set_grad_enabled(torch.is_grad_enabled() and not refuse_backward):
            result = solve(self._cached(problem, cache, injection) if use_delta else problem, self.config)
        if refuse_backward:
            result.z = _NoBackward.apply(result.z, injection, *self.recurrent.parameters())
        output = self.readout(result.z)
        if not return_result:
            return output
        with torch.no_grad():
            exact = largest((problem.map(result.z, *problem.args) - result.z).double().norm())
        stats = tuple(cache.stats)
        active = sum(record.active_fraction for record in stats) / len(stats) if stats else 1.0
        return SILVADeltaEquilibriumOutput(output, result.z, result, stats, active, exact, bool(use_delta))

    def _problem(self, injection: Tensor, z0: Tensor | None, shortcut: bool) -> Problem:
        recurrent: Any = self.recurrent
        activation, batch_dims = self.activation, int(injection.ndim > 1)
        if is_plain(recurrent, nn.Linear):
            check_shape("source(inputs)", injection, "...", recurrent.in_features)
            check_shape("recurrent.weight", recurrent.weight, *[recurrent.in_features] * 2)
            offset = injection if recurrent.bias is None else injection + recurrent.bias
            problem = layer_problem(Dense(recurrent.weight), activation, offset, z0, batch_dims)
            if shortcut and (known := known_activation(activation)):
                return with_linear_part_inverted(problem, recurrent.weight, known, z0 is not None)
            return problem
        start = initial_state(z0, injection)
        return Problem(lambda z, b: activation(recurrent(z) + b), start, (injection,), batch_dims)

    def _cached(self, problem: Problem, cache: DeltaCache, injection: Tensor) -> Problem:
        """The cache holds the whole batch, so the problem has no `args` that the solver could cut."""
        activate = known.apply_ if (known := known_activation(self.activation)) else self.activation
        iteration = Iteration(lambda z: activate(cache(z) + injection), problem.start, approximate=True)
        return replace(
            problem,
            map=lambda z: problem.map(z, *problem.args),
            args=(),
            linear=None,
            iteration=lambda: iteration,
            cost="cheap",
        )
