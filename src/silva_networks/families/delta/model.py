"""Delta equilibria: z = σ(Wz + Ux), with Wz updated from the changes in z (Wang et al., 2024)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn, overload

import torch
from torch import Tensor, nn

from ..._torch.modes import largest
from ..._torch.sharding import check_local
from ...operators.gate import can_bypass, can_skip_steps
from ...operators.layer import (
    CONVOLUTIONS,
    Activation,
    check_inputs,
    initial_state,
    known_activation,
    layer_problem,
    pointwise,
)
from ...operators.linear import Dense, at_least_float32
from ...operators.shortcuts import with_linear_part_inverted
from ...solvers.checks import check_counts, check_number, check_shape
from ...solvers.config import SolverConfig
from ...solvers.problem import Iteration, Problem
from ...solvers.result import SolverResult
from ..base import EquilibriumModule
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
    """A delta model's `output`, `state` and `solver_result`, with what the cache did and cost.

    Attributes:
        delta_stats: One record for each use of the cache.
        mean_active_fraction: Their mean; 1 without the cache.
        exact_residual: ‖σ(Wz + Ux) − z‖₂ over the whole batch, without the cache. The solver's own
            residual is that of the cached map, if there was one.
        used_delta: Whether the solve used the cache.

    Examples:
        >>> model = SILVADeltaEquilibrium(3, 8, 2, delta_threshold=1e-3).eval()
        >>> result = model(torch.randn(5, 3), return_result=True)
        >>> result.used_delta, result.exact_residual < 0.1
        (True, True)
    """

    delta_stats: tuple[SILVADeltaOperatorStats, ...]
    mean_active_fraction: float
    exact_residual: float
    used_delta: bool


class SILVADeltaEquilibrium(EquilibriumModule):
    """z = σ(recurrent(z) + source(x)), followed by a readout. Nothing guarantees a solution.

    It trains on the full map and evaluates with the cache, unless `use_delta` says otherwise.
    Gradients are always those of the full map.

    Args:
        in_dim: Features, or channels, of the inputs.
        state_dim: Those of the state z.
        out_dim: Those of the output.
        recurrent: `nn.Linear` by default. With a convolution the default source and readout are
            pointwise convolutions.
        source: Maps the inputs to the state's shape. It is linear by default.
        activation: σ.
        readout: Maps the state to the output. It is linear by default.
        delta_threshold: A change of the state up to this size is held back until it has grown. With
            q = ‖W‖∞ < 1 and σ's slope at most 1, the state is within threshold·q/(1 − q) of the solution.
        config: How to solve, and how to differentiate.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> model = SILVADeltaEquilibrium(3, 8, 2, delta_threshold=1e-3)
        >>> model.eval()(torch.randn(5, 3)).shape
        torch.Size([5, 2])
    """

    _is_unconstrained = True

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
        super().__init__(config)
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        check_number("delta_threshold", delta_threshold, closed="low")
        if recurrent is None:
            recurrent = nn.Linear(state_dim, state_dim)
        self.in_dim = in_dim
        self.state_dim = state_dim
        self.out_dim = out_dim
        self.delta_operator = SILVADeltaOperator(recurrent, threshold=delta_threshold)
        space_axes = len(recurrent.kernel_size) if isinstance(recurrent, CONVOLUTIONS) else 0
        self.source = pointwise(in_dim, state_dim, space_axes) if source is None else source
        self.readout = pointwise(state_dim, out_dim, space_axes) if readout is None else readout
        self.activation = activation

    @property
    def recurrent(self) -> nn.Module:
        """W."""
        return self.delta_operator.operator

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "recurrent":  # Module would register a second copy, which nothing calls.
            self.delta_operator.operator = value
        else:
            super().__setattr__(name, value)

    def transition(self, z: Tensor, injection: Tensor) -> Tensor:
        """The full map, whose fixed point is the state, where `injection` is `source(inputs)`."""
        return self.activation(self.recurrent(z) + injection)

    @overload
    def forward(
        self,
        inputs: Tensor,
        *,
        z0: Tensor | None = None,
        use_delta: bool | None = None,
        return_result: Literal[False] = False,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        inputs: Tensor,
        *,
        z0: Tensor | None = None,
        use_delta: bool | None = None,
        return_result: Literal[True],
    ) -> SILVADeltaEquilibriumOutput: ...

    @overload
    def forward(
        self, inputs: Tensor, *, z0: Tensor | None = None, use_delta: bool | None = None, return_result: bool
    ) -> Tensor | SILVADeltaEquilibriumOutput: ...

    def forward(
        self,
        inputs: Tensor,
        *,
        z0: Tensor | None = None,
        use_delta: bool | None = None,
        return_result: bool = False,
    ) -> Tensor | SILVADeltaEquilibriumOutput:
        """Solves for the equilibrium of each sample, and reads it out.

        Args:
            inputs: Shaped (..., in_dim), or (batch, in_dim, *space) for a convolution.
            z0: Where to start, shaped like `source(inputs)`.
            use_delta: Whether to use the cache; by default, in evaluation mode. Under `torch.func`,
                export and autocast, and if `transition` is overridden, the full map is solved.
            return_result: Whether to return the state and the record of the solve too.

        Returns:
            `readout(z)`, or with `return_result` a `SILVADeltaEquilibriumOutput`.

        Raises:
            ValueError: A shape is wrong, or `use_delta` does not go with the `backward_mode`.
            ConvergenceError: The solve failed. The backward pass raises it likewise.
        """
        cached = self._uses_cache(use_delta)
        check_local(self.delta_operator)
        check_inputs(self.source, inputs)
        injection = self.source(inputs)
        problem = self._problem(injection, z0, invert=not cached and can_skip_steps(self.config))
        cache = DeltaCache(self.recurrent, self.delta_operator.threshold)
        result = self._solve_cached(problem, cache, injection) if cached else self.solve(problem)
        output = self.readout(result.z)
        if not return_result:
            return output
        with torch.no_grad():
            residual = largest(at_least_float32(problem.map(result.z, *problem.args) - result.z).norm())
        stats = tuple(cache.stats)
        active = sum(record.active_fraction for record in stats) / len(stats) if stats else 1.0
        return SILVADeltaEquilibriumOutput(output, result.z, result, stats, active, residual, cached)

    def _uses_cache(self, use_delta: bool | None) -> bool:
        mode = self.config.backward_mode
        needs_full_map = mode in ("shine", "reversible")
        if use_delta and needs_full_map:
            raise ValueError(
                f"With backward_mode={mode!r} the full map must be solved; pass use_delta=False."
            )
        if use_delta and mode == "unrolled" and self.training:
            raise ValueError(_NOT_UNROLLED)
        if use_delta is None:
            use_delta = not (self.training or needs_full_map)
        return bool(use_delta) and can_bypass(self.transition, SILVADeltaEquilibrium.transition)

    def _problem(self, injection: Tensor, z0: Tensor | None, invert: bool) -> Problem:
        recurrent: Any = self.recurrent
        batch_dims = int(injection.ndim > 1)
        own = can_bypass(self.transition, SILVADeltaEquilibrium.transition, traceable=True)
        if not (own and can_bypass(recurrent, nn.Linear, traceable=True)):
            return Problem(self.transition, initial_state(z0, injection), (injection,), batch_dims)
        check_shape("source(inputs)", injection, "...", recurrent.in_features)
        check_shape("recurrent.weight", recurrent.weight, *[recurrent.in_features] * 2)
        offset = injection if recurrent.bias is None else injection + recurrent.bias
        problem = layer_problem(Dense(recurrent.weight), self.activation, offset, z0, batch_dims)
        if invert and (known := known_activation(self.activation)):
            return with_linear_part_inverted(problem, recurrent.weight, known, z0 is not None)
        return problem

    def _solve_cached(self, full: Problem, cache: DeltaCache, injection: Tensor) -> SolverResult:
        activate = known.apply_ if (known := known_activation(self.activation)) else self.activation
        iteration = Iteration(lambda z: activate(cache(z) + injection), full.start, approximate=True)
        # The cache holds the whole batch, so the problem has no `args` from which samples could be dropped.
        problem = replace(
            full,
            map=lambda z: full.map(z, *full.args),
            args=(),
            linear=None,
            iteration=lambda: iteration,
            cost="cheap",
        )
        if self.config.backward_mode != "unrolled":
            return self.solve(problem)
        with torch.no_grad():
            result = self.solve(problem)
        result.z = _NoBackward.apply(result.z, injection, *self.recurrent.parameters())
        return result
