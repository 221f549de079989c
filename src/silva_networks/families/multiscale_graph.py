"""Multiscale implicit graph networks: Zₘ = γ(Sᵀ)ᵐZₘ g(Fₘ) + X, fused over m (Liu et al., 2022)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.modes import uncompiled
from ..operators.graph import Graph, SILVAGraph, check_features
from ..operators.propagation import LinearPropagation, as_operator, check_scales, silva_normalized_gram
from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from ..solvers.config import SolverConfig, resolve_config
from ..solvers.result import SolverResult, register_as_pytree
from ..solvers.solve import solve
from .outputs import Lazy


@register_as_pytree
@dataclass
class SILVAMultiscaleGraphOutput:
    """A prediction, with each scale's equilibrium and solve.

    Attributes:
        state: The fusion of `scale_states`, by `attention_weights`, which is (nodes, scales).
        margins: Each scale's 1 − γρ(S)ᵐλ_max(g(Fₘ)), computed when read.
    """

    output: Tensor
    state: Tensor
    scale_states: tuple[Tensor, ...]
    solver_results: tuple[SolverResult, ...]
    attention_weights: Tensor
    scales: tuple[int, ...]
    margins: Lazy[Tensor]

    margins = Lazy()


def _margins(equations: Sequence[LinearPropagation]) -> Tensor:
    return torch.stack([equation.margin() for equation in equations])


class SILVAMultiscaleGraphImplicitNetwork(nn.Module):
    """One linear graph equilibrium for each hop count in `scales`, fused at each node, then a readout.

    S is a dense, COO or CSR matrix, used as given; or an `edge_index`, which is normalised
    symmetrically with self-loops; or a `SILVAGraph` of either. A graph on which a scale does not
    converge is refused.

    Args:
        gamma: The share that each step passes on, in [0, 1).
        graph_source: An injection that sees the graph, in place of `source`. It is called with the
            `inputs` and `graph_operator` that `forward` was given.
        fusion: `attention` weighs the scales by softmaxₘ(qᵀtanh(Wₐzₘ + bₐ)); `mean` weighs them equally.
        attention_dim: The size of q; by default `state_dim`.
        gram_epsilon: The ε in g(F) = FᵀF / (‖FᵀF‖_F + ε).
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
        super().__init__()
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
        self.in_dim, self.state_dim, self.out_dim = in_dim, state_dim, out_dim
        self.gamma, self.fusion, self.gram_epsilon = float(gamma), fusion, gram_epsilon
        self.factors = nn.ParameterList(
            nn.init.xavier_uniform_(torch.empty(state_dim, state_dim)) for _ in self.scales
        )
        self.source: Any = nn.Linear(in_dim, state_dim) if source is graph_source is None else source
        self.graph_source = graph_source
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout
        if fusion == "attention":
            self.attention_projection = nn.Linear(state_dim, width)
            self.attention_query = nn.Parameter(torch.randn(width) / math.sqrt(width))
        self.config = resolve_config(config)

    @uncompiled
    def forward(
        self,
        inputs: Tensor,
        graph_operator: Graph,
        *,
        initial_states: Sequence[Tensor | None] | None = None,
        return_result: bool = False,
    ) -> Any:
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
        equations = [
            LinearPropagation(graph, self.gamma * silva_normalized_gram(factor, self.gram_epsilon), hops)
            for factor, hops in zip(self.factors, self.scales, strict=True)
        ]
        results = tuple(
            solve(equation.problem(injection, z0, self.config, closed=False), self.config)
            for equation, z0 in zip(equations, starts, strict=True)
        )
        states = tuple(result.z for result in results)
        weights = self._weights(states)
        state = weights[:, :1] * states[0]
        for index in range(1, len(states)):
            state = state.addcmul(weights[:, index, None], states[index])
        output = self.readout(state)
        if not return_result:
            return output
        margins: Any = partial(_margins, equations)
        return SILVAMultiscaleGraphOutput(output, state, states, results, weights, self.scales, margins)

    def _weights(self, states: Sequence[Tensor]) -> Tensor:
        if self.fusion == "mean":
            return states[0].new_full((states[0].shape[0], len(states)), 1 / len(states))
        scores = [self.attention_projection(state).tanh() @ self.attention_query for state in states]
        return torch.stack(scores).softmax(0).T  # A softmax along a short last axis is far slower.

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """`silva-networks` also stores the weights of the parts that these options leave unused."""
        unused = {"source.": self.graph_source is not None, "attention_": self.fusion == "mean"}
        names = tuple(prefix + name for name, absent in unused.items() if absent)
        for key in [key for key in state_dict if key.startswith(names)]:
            del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *args)
