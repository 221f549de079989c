"""Efficient infinite-depth graph networks: Z = γSᵀZ g(F) + X (Liu et al., 2021)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from ..._torch.modes import uncompiled
from ...operators.gate import can_bypass, can_skip_steps, is_inherited
from ...operators.graph import Graph, SILVAGraph, check_features, independent_graphs
from ...operators.layer import initial_state, nonnegative
from ...operators.propagation import LinearPropagation, as_operator, silva_normalized_gram
from ...solvers.checks import check_choice, check_counts, check_number, check_shape
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ..base import EquilibriumModule
from ..outputs import EquilibriumOutput, Lazy
from .fast import (
    SILVAGraphSpectrum,
    check_spectrum,
    closed_form_is_cheaper,
    graph_spectrum,
    solve_in_eigenbasis,
    spectral_radius,
)


@dataclass
class SILVAEfficientGraphOutput(EquilibriumOutput):
    """What `SILVAEfficientInfiniteGraphEquilibrium` returns with `return_result=True`.

    Attributes:
        output: The prediction, of shape (nodes, out_dim).
        state: The equilibrium Z, of shape (nodes, state_dim).
        solver_result: How the solve went.
        solve_mode: The mode that ran: `closed_form` or `iterative`.
        denominator_margin: 1 − γρ(S)λ_max(g(F)), computed when read. None if a subclass overrides
            `equation` or `channel_operator`.

    Examples:
        >>> model = SILVAEfficientInfiniteGraphEquilibrium(3, 8, 2, solve_mode="iterative")
        >>> result = model(torch.randn(10, 3), torch.randint(10, (2, 30)), return_result=True)
        >>> result.solve_mode, bool(result.denominator_margin > 0)
        ('iterative', True)
    """

    solve_mode: str
    denominator_margin: Lazy[Tensor | None]

    denominator_margin = Lazy()


class SILVAEfficientInfiniteGraphEquilibrium(EquilibriumModule):
    """Z = γSᵀZ g(F) + source(X): the limit of infinitely many linear graph layers, then a readout.

    g(F) is `silva_normalized_gram` of the learned `factor`. On a normalised graph the limit exists
    for any weights. A graph on which it may not exist is refused.

    Args:
        in_dim: Features of each node.
        state_dim: Channels of the state.
        out_dim: Channels of the prediction.
        gamma: The share that each hop passes on, in [0, 1).
        learnable_gamma: Whether to learn it. It is then clamped to that range.
        source: From the features to the injection. By default linear.
        readout: From the state to the prediction. By default linear.
        solve_mode: `closed_form` diagonalises a symmetric S and takes no steps; `iterative` keeps S
            sparse. `auto` takes the closed form if `forward` is given a spectrum, or if it is the
            cheaper and `config` neither names a solver nor counts or unrolls the steps.
        gram_epsilon: The ε in g(F) = FᵀF / (‖FᵀF‖_F + ε).
        config: How to solve and differentiate.

    Raises:
        ValueError: An option is invalid.

    Examples:
        >>> model = SILVAEfficientInfiniteGraphEquilibrium(in_dim=3, state_dim=16, out_dim=2)
        >>> model(torch.randn(10, 3), torch.randint(10, (2, 30))).shape
        torch.Size([10, 2])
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
        super().__init__(config)
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        check_number("gamma", gamma, 0, 1, closed="low")
        check_number("gram_epsilon", gram_epsilon)
        check_choice("solve_mode", solve_mode, ("auto", "closed_form", "iterative"))
        self.in_dim = in_dim
        self.state_dim = state_dim
        self.out_dim = out_dim
        self.solve_mode = solve_mode
        self.gram_epsilon = gram_epsilon
        self.factor = nn.Parameter(nn.init.xavier_uniform_(torch.empty(state_dim, state_dim)))
        value = torch.tensor(float(gamma))
        self.gamma = nn.Parameter(value) if learnable_gamma else nn.Buffer(value)
        self.source = nn.Linear(in_dim, state_dim) if source is None else source
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout

    def equation(self, z: Tensor, injection: Tensor, graph: SILVAGraph, channels: Tensor) -> Tensor:
        """The map, given source(X), the graph (which applies Sᵀ), and γ·g(F) as `channels`."""
        return graph(z) @ channels + injection

    def channel_operator(self) -> Tensor:
        """g(F), of shape (state_dim, state_dim)."""
        return silva_normalized_gram(self.factor, self.gram_epsilon)

    @staticmethod
    def precompute_spectrum(graph_operator: Graph) -> SILVAGraphSpectrum:
        """The eigendecomposition of a symmetric graph, to pass to `forward` at every step.

        Raises:
            ValueError: The graph is directed.
            MemoryError: The eigenvectors would not fit.
        """
        graph = graph_operator if isinstance(graph_operator, SILVAGraph) else SILVAGraph(graph_operator)
        return graph_spectrum(as_operator(SILVAGraph.of(graph, graph.values.new_empty(graph.num_nodes, 0))))

    @overload
    def forward(
        self,
        inputs: Tensor,
        graph_operator: Graph,
        *,
        spectrum: SILVAGraphSpectrum | None = ...,
        batch: Tensor | None = ...,
        z0: Tensor | None = ...,
        return_result: Literal[False] = ...,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        inputs: Tensor,
        graph_operator: Graph,
        *,
        spectrum: SILVAGraphSpectrum | None = ...,
        batch: Tensor | None = ...,
        z0: Tensor | None = ...,
        return_result: Literal[True],
    ) -> SILVAEfficientGraphOutput: ...

    @uncompiled
    def forward(
        self,
        inputs: Tensor,
        graph_operator: Graph,
        *,
        spectrum: SILVAGraphSpectrum | None = None,
        batch: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Tensor | SILVAEfficientGraphOutput:
        """Solves for the nodes' states and reads out the prediction.

        Args:
            inputs: Shape (nodes, in_dim).
            graph_operator: S: a dense, COO or CSR matrix, used as given; or an `edge_index`, which is
                normalised symmetrically with self-loops; or a `SILVAGraph` of either.
            spectrum: The result of `precompute_spectrum` for this graph.
            batch: Shape (nodes,): each node's graph. Each graph then converges and is reported on its own.
            z0: Shape (nodes, state_dim): where to start.
            return_result: Whether to return the state, the solve and the margin too.

        Returns:
            Shape (nodes, out_dim), or a `SILVAEfficientGraphOutput`.

        Raises:
            ValueError: An input has the wrong shape, the margin is not positive, the spectrum is
                another graph's, or the closed form is asked of a directed graph.
            ConvergenceError: The solve failed.
        """
        check_features("inputs", inputs, self.source)
        injection = self.source(inputs)
        check_shape("source(inputs)", injection, "nodes", self.state_dim)
        graph = as_operator(SILVAGraph.of(graph_operator, injection))
        gamma = nonnegative(self.gamma).clamp_max(1 - torch.finfo(self.gamma.dtype).eps)
        channels = gamma * self.channel_operator()
        propagation, spectrum = self._prepare(graph, channels, spectrum)
        config = self.config
        if spectrum is not None and config.follows_steps:  # The closed form has no steps to follow.
            config = replace(config, backward_mode="implicit")
        if propagation is not None and can_bypass(self.equation, _Model.equation, traceable=True):
            closed_form = None if spectrum is None else partial(solve_in_eigenbasis, spectrum)
            problem = propagation.problem(injection, z0, config, closed_form)
        else:
            start = initial_state(z0, injection)
            problem = Problem(lambda z: self.equation(z, injection, graph, channels), start)
        graphs = independent_graphs(batch, graph, injection)
        result = self.solve(replace(problem, sample_index=graphs), config)
        output = self.readout(result.z)
        if not return_result:
            return output
        margin: Any = propagation and partial(propagation.margin)
        mode = "iterative" if spectrum is None else "closed_form"
        return SILVAEfficientGraphOutput(output, result.z, result, mode, margin)

    def _prepare(
        self, graph: SILVAGraph, channels: Tensor, spectrum: SILVAGraphSpectrum | None
    ) -> tuple[LinearPropagation | None, SILVAGraphSpectrum | None]:
        """The checked equation, unless it is overridden; and the spectrum, if the closed form is to run."""
        if not (
            is_inherited(self.equation, _Model.equation)
            and is_inherited(self.channel_operator, _Model.channel_operator)
        ):
            return None, None
        if not can_bypass(self.equation, _Model.equation):
            return LinearPropagation(graph, channels), None
        if spectrum is not None:
            spectrum = check_spectrum(spectrum, graph)
        elif self.solve_mode == "closed_form":
            spectrum = graph_spectrum(graph)
        radius = None if spectrum is None else spectral_radius(spectrum)
        propagation = LinearPropagation(graph, channels, radius=radius)
        may_choose = spectrum is None and self.solve_mode == "auto" and can_skip_steps(self.config)
        if may_choose and closed_form_is_cheaper(propagation, self.config.tol):
            spectrum = graph_spectrum(graph)
        return propagation, None if self.solve_mode == "iterative" else spectrum


_Model = SILVAEfficientInfiniteGraphEquilibrium
