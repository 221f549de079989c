"""Efficient infinite-depth graph networks: Z = γSᵀZ g(F) + X (Liu et al., 2021)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.modes import is_transformed, uncompiled
from ...operators.graph import Graph, SILVAGraph, check_features
from ...operators.layer import nonnegative
from ...operators.propagation import (
    LinearPropagation,
    SILVAGraphSpectrum,
    as_operator,
    check_spectrum,
    graph_spectrum,
    silva_normalized_gram,
)
from ...solvers.checks import check_choice, check_counts, check_number, check_shape
from ...solvers.config import SolverConfig, resolve_config
from ...solvers.solve import solve
from ..outputs import EquilibriumOutput, Lazy


@dataclass
class SILVAEfficientGraphOutput(EquilibriumOutput):
    """Adds the mode that ran, and the margin 1 − γρ(S)λ_max(g(F)), computed when read."""

    solve_mode: str
    denominator_margin: Lazy[Tensor]

    denominator_margin = Lazy()


class SILVAEfficientInfiniteGraphEquilibrium(nn.Module):
    """Z = γSᵀZ g(F) + source(X): the limit of infinitely many linear graph layers, then a readout.

    S is a dense, COO or CSR matrix, used as given; or an `edge_index`, which is normalised
    symmetrically with self-loops; or a `SILVAGraph` of either. A graph on which the layers have no
    limit is refused.

    Args:
        gamma: The share that each hop passes on, in [0, 1). A learned one is clamped to that range.
        solve_mode: `closed_form` diagonalises a symmetric S, `iterative` keeps it sparse, and `auto`
            takes the cheaper, or the closed form if `forward` is given a spectrum.
        gram_epsilon: The ε in g(F) = FᵀF / (‖FᵀF‖_F + ε).
    """

    gamma: Tensor

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        out_dim: int,
        *,
        gamma: float = 0.8,
        learnable_gamma: bool = False,
        source: nn.Module | None = None,
        readout: nn.Module | None = None,
        solve_mode: str = "auto",
        gram_epsilon: float = 1e-12,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__()
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        check_number("gamma", gamma, 0, 1, closed="low")
        check_number("gram_epsilon", gram_epsilon)
        check_choice("solve_mode", solve_mode, ("auto", "closed_form", "iterative"))
        self.in_dim, self.state_dim, self.out_dim = in_dim, state_dim, out_dim
        self.factor = nn.Parameter(nn.init.xavier_uniform_(torch.empty(state_dim, state_dim)))
        value = torch.tensor(float(gamma))
        self.gamma = nn.Parameter(value) if learnable_gamma else nn.Buffer(value)
        self.source = nn.Linear(in_dim, state_dim) if source is None else source
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout
        self.solve_mode, self.gram_epsilon, self.config = solve_mode, gram_epsilon, resolve_config(config)

    def channel_operator(self) -> Tensor:
        """g(F)."""
        return silva_normalized_gram(self.factor, self.gram_epsilon)

    @staticmethod
    def precompute_spectrum(graph_operator: Graph) -> SILVAGraphSpectrum:
        """The eigendecomposition of a symmetric graph, to pass to `forward` at every step."""
        graph = graph_operator if isinstance(graph_operator, SILVAGraph) else SILVAGraph(graph_operator)
        return graph_spectrum(as_operator(SILVAGraph.of(graph, graph.values.new_empty(graph.num_nodes, 0))))

    @uncompiled
    def forward(
        self,
        inputs: Tensor,
        graph_operator: Graph,
        *,
        spectrum: SILVAGraphSpectrum | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Any:
        check_features("inputs", inputs, self.source)
        injection = self.source(inputs)
        check_shape("source(inputs)", injection, "nodes", self.state_dim)
        graph = as_operator(SILVAGraph.of(graph_operator, injection))
        mode, config = self.solve_mode, self.config
        if is_transformed():  # The closed form is only a start for the solver, which can do without.
            mode, spectrum = "iterative", None
        elif spectrum is not None:
            spectrum = check_spectrum(spectrum, graph)
        elif mode == "closed_form":
            spectrum = graph_spectrum(graph)
        gamma = nonnegative(self.gamma).clamp_max(1 - torch.finfo(self.gamma.dtype).eps)
        equation = LinearPropagation(graph, gamma * self.channel_operator(), spectrum=spectrum)
        if mode == "auto":
            mode = "closed_form" if spectrum or equation.closed_form_is_cheaper(config) else "iterative"
        if mode == "closed_form" and config.follows_steps:  # There are no steps to follow.
            config = replace(config, backward_mode="implicit")
        result = solve(equation.problem(injection, z0, config, mode == "closed_form"), config)
        output = self.readout(result.z)
        if not return_result:
            return output
        margin: Any = partial(equation.margin)
        return SILVAEfficientGraphOutput(output, result.z, result, mode, margin)
