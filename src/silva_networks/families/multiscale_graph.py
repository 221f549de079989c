"""Multiscale implicit graph networks: Zₘ = γ(Sᵀ)ᵐZₘ g(Fₘ) + X, fused over m (Liu et al., 2022)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from .._torch.modes import uncompiled
from ..operators.gate import can_bypass, current_weight, is_inherited
from ..operators.graph import Graph, SILVAGraph, check_features, independent_graphs
from ..operators.layer import initial_state
from ..operators.propagation import LinearPropagation, as_operator, check_scales, silva_normalized_gram
from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from ..solvers.config import SolverConfig
from ..solvers.problem import Problem
from ..solvers.result import SolverResult, register_as_pytree
from .base import EquilibriumModule
from .outputs import Lazy


@register_as_pytree
@dataclass
class SILVAMultiscaleGraphOutput:
    """What `SILVAMultiscaleGraphImplicitNetwork` returns with `return_result=True`.

    Attributes:
        output: The prediction, of shape (nodes, out_dim).
        state: The sum of `scale_states`, weighted by `attention_weights`.
        scale_states: Each scale's equilibrium, of shape (nodes, state_dim).
        solver_results: How each scale's solve went.
        attention_weights: Shape (nodes, scales). Each row adds up to 1.
        scales: The hop counts.
        margins: Each scale's 1 − γρ(S)ᵐλ_max(g(Fₘ)), computed when read. None if a subclass
            overrides `equation`.

    Examples:
        >>> model = SILVAMultiscaleGraphImplicitNetwork(3, 8, 2, scales=(1, 2, 4))
        >>> result = model(torch.randn(10, 3), torch.randint(10, (2, 30)), return_result=True)
        >>> result.attention_weights.shape
        torch.Size([10, 3])
    """

    output: Tensor
    state: Tensor
    scale_states: tuple[Tensor, ...]
    solver_results: tuple[SolverResult, ...]
    attention_weights: Tensor
    scales: tuple[int, ...]
    margins: Lazy[Tensor | None]

    margins = Lazy()


class SILVAMultiscaleGraphImplicitNetwork(EquilibriumModule):
    """One linear graph equilibrium for each hop count in `scales`, fused at each node, then a readout.

    Scale m solves Zₘ = γ(Sᵀ)ᵐZₘ g(Fₘ) + source(X), where g is `silva_normalized_gram`. On a
    normalised graph each converges for any weights. A graph on which one may not is refused.

    Args:
        in_dim: Features of each node.
        state_dim: Channels of each scale's state.
        out_dim: Channels of the prediction.
        scales: Distinct hop counts m.
        gamma: The share that each step passes on, in [0, 1).
        source: From the features to the injection. By default linear.
        graph_source: An injection that sees the graph, in place of `source`. It is called with the
            `inputs` and `graph_operator` that `forward` was given.
        readout: From the fused state to the prediction. By default linear.
        fusion: `attention` weighs the scales by softmaxₘ(qᵀtanh(Wₐzₘ + bₐ)); `mean` weighs them equally.
        attention_dim: The size of q. By default `state_dim`.
        gram_epsilon: The ε in g(F) = FᵀF / (‖FᵀF‖_F + ε).
        config: How to solve and differentiate.

    Raises:
        ValueError: An option is invalid, or two options conflict.

    Examples:
        >>> model = SILVAMultiscaleGraphImplicitNetwork(in_dim=3, state_dim=16, out_dim=2)
        >>> model(torch.randn(10, 3), torch.randint(10, (2, 30))).shape
        torch.Size([10, 2])
    """

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        out_dim: int,
        *,
        scales: Sequence[int] = (1, 2),
        gamma: float = 0.8,
        source: nn.Module | None = None,
        graph_source: Callable[[Tensor, Any], Tensor] | None = None,
        readout: nn.Module | None = None,
        fusion: str = "attention",
        attention_dim: int | None = None,
        gram_epsilon: float = 1e-12,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__(config)
        width = state_dim if attention_dim is None else attention_dim
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim, attention_dim=width)
        check_number("gamma", gamma, 0, 1, closed="low")
        check_number("gram_epsilon", gram_epsilon)
        check_choice("fusion", fusion, ("attention", "mean"))
        self.scales = check_scales(scales)
        if source is not None and graph_source is not None:
            raise ValueError("graph_source takes the place of source; give one of them, not both.")
        if fusion == "mean" and attention_dim is not None:
            raise ValueError("attention_dim belongs to fusion='attention'; leave it out with fusion='mean'.")
        self.in_dim = in_dim
        self.state_dim = state_dim
        self.out_dim = out_dim
        self.gamma = float(gamma)
        self.fusion = fusion
        self.gram_epsilon = gram_epsilon
        self.factors = nn.ParameterList(
            nn.init.xavier_uniform_(torch.empty(state_dim, state_dim)) for _ in self.scales
        )
        self.source: Any = nn.Linear(in_dim, state_dim) if source is graph_source is None else source
        self.graph_source = graph_source
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout
        if fusion == "attention":
            self.attention_projection = nn.Linear(state_dim, width)
            self.attention_query = nn.Parameter(torch.randn(width) / math.sqrt(width))
        self.register_load_state_dict_pre_hook(_skip_unused_weights)

    def equation(
        self, z: Tensor, injection: Tensor, graph: SILVAGraph, channels: Tensor, hops: int
    ) -> Tensor:
        """One scale's map, given source(X), the graph (which applies Sᵀ), and γ·g(Fₘ) as `channels`."""
        for _ in range(hops):
            z = graph(z)
        return z @ channels + injection

    @overload
    def forward(
        self,
        inputs: Tensor,
        graph_operator: Graph,
        *,
        batch: Tensor | None = ...,
        initial_states: Sequence[Tensor | None] | None = ...,
        return_result: Literal[False] = ...,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        inputs: Tensor,
        graph_operator: Graph,
        *,
        batch: Tensor | None = ...,
        initial_states: Sequence[Tensor | None] | None = ...,
        return_result: Literal[True],
    ) -> SILVAMultiscaleGraphOutput: ...

    @uncompiled
    def forward(
        self,
        inputs: Tensor,
        graph_operator: Graph,
        *,
        batch: Tensor | None = None,
        initial_states: Sequence[Tensor | None] | None = None,
        return_result: bool = False,
    ) -> Tensor | SILVAMultiscaleGraphOutput:
        """Solves each scale, fuses the states and reads out the prediction.

        Args:
            inputs: Shape (nodes, in_dim).
            graph_operator: S: a dense, COO or CSR matrix, used as given; or an `edge_index`, which is
                normalised symmetrically with self-loops; or a `SILVAGraph` of either.
            batch: Shape (nodes,): each node's graph. Each graph then converges and is reported on its own.
            initial_states: For each scale, None or a start of shape (nodes, state_dim).
            return_result: Whether to return the states, the solves and the margins too.

        Returns:
            Shape (nodes, out_dim), or a `SILVAMultiscaleGraphOutput`.

        Raises:
            ValueError: An input has the wrong shape, or a margin is not positive.
            ConvergenceError: A solve failed.
        """
        starts = [None] * len(self.scales) if initial_states is None else initial_states
        if len(starts) != len(self.scales):
            raise ValueError(f"initial_states must hold {len(self.scales)} states; got {len(starts)}.")
        check_features("inputs", inputs, self.source)
        if self.graph_source is not None:
            injection = self.graph_source(inputs, graph_operator)
        else:
            injection = self.source(inputs)
        check_shape("The source's output", injection, "nodes", self.state_dim)
        graph = as_operator(SILVAGraph.of(graph_operator, injection))
        graphs = independent_graphs(batch, graph, injection)
        problems, propagations = zip(
            *(self._problem(index, injection, graph, z0) for index, z0 in enumerate(starts)), strict=True
        )
        results = tuple(self.solve(replace(problem, sample_index=graphs)) for problem in problems)
        states = tuple(result.z for result in results)
        weights = self._weights(states)
        state = weights[:, :1] * states[0]
        for index in range(1, len(states)):
            state = state.addcmul(weights[:, index, None], states[index])
        output = self.readout(state)
        if not return_result:
            return output
        margins: Any = partial(_margins, propagations) if all(propagations) else None
        return SILVAMultiscaleGraphOutput(output, state, states, results, weights, self.scales, margins)

    def _problem(
        self, index: int, injection: Tensor, graph: SILVAGraph, z0: Tensor | None
    ) -> tuple[Problem, LinearPropagation | None]:
        """One scale's problem, and its checked equation unless that is overridden."""
        factor = current_weight(self.factors, str(index))  # A list is never called, so its hooks never run.
        channels = self.gamma * silva_normalized_gram(factor, self.gram_epsilon)
        hops = self.scales[index]
        own_equation = SILVAMultiscaleGraphImplicitNetwork.equation
        propagation = None
        if is_inherited(self.equation, own_equation):
            propagation = LinearPropagation(graph, channels, hops)
            if can_bypass(self.equation, own_equation, traceable=True):
                return propagation.problem(injection, z0, self.config), propagation
        start = initial_state(z0, injection)
        return Problem(lambda z: self.equation(z, injection, graph, channels, hops), start), propagation

    def _weights(self, states: Sequence[Tensor]) -> Tensor:
        if self.fusion == "mean":
            return states[0].new_full((states[0].shape[0], len(states)), 1 / len(states))
        scores = [self.attention_projection(state).tanh() @ self.attention_query for state in states]
        return torch.stack(scores).softmax(0).T  # A softmax along a short last axis is far slower.


def _margins(propagations: Sequence[LinearPropagation]) -> Tensor:
    return torch.stack([propagation.margin() for propagation in propagations])


def _skip_unused_weights(model: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Checkpoints of `silva-networks` also hold the weights of parts that the options leave unused."""
    unused = {"source.": model.graph_source is not None, "attention_": model.fusion == "mean"}
    names = tuple(prefix + name for name, absent in unused.items() if absent)
    for key in [key for key in state_dict if key.startswith(names)]:
        del state_dict[key]
