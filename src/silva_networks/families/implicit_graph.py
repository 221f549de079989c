"""Implicit graph networks: Z = σ(P Z Wᵀ + B(X)) (Gu et al., 2020)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._torch.modes import uncompiled
from .._torch.sharding import check_local
from ..operators.gate import can_bypass, current_weight, is_inherited, is_linear
from ..operators.graph import (
    NORMALIZATIONS,
    Graph,
    Propagation,
    SILVAGraph,
    check_features,
    graph_problem,
    independent_graphs,
)
from ..operators.layer import Activation, has_unit_slopes, initial_state
from ..operators.linear import Dense, spectral_norm
from ..operators.pooling import POOLINGS, TASKS, pool
from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from ..solvers.config import SolverConfig
from ..solvers.problem import Problem
from .base import EquilibriumModule
from .outputs import EquilibriumOutput


@dataclass
class SILVAGraphEquilibriumOutput(EquilibriumOutput):
    """What `SILVAImplicitGraphNetwork` returns with `return_result=True`.

    Attributes:
        output: The prediction, with one row a node, or one a graph for `task="graph"`.
        state: The equilibrium Z, of shape (nodes, state_dim).
        solver_result: How the solve went.
        recurrent_scale: Shape (nodes,): the factor s ≤ 1 that W was given. None if it was not rescaled.
        contraction_certificate: 1 − s·ρ(|P|)·‖W‖₂ at the worst node; if it is positive there is one
            solution. None unless the map is the library's own, with an `nn.Linear` that has no
            subclass or hook (it may be pruned or parametrised) and an activation whose slopes lie
            between 0 and 1.

    Examples:
        >>> model = SILVAImplicitGraphNetwork(3, 8, 2)
        >>> result = model(torch.randn(10, 3), torch.randint(10, (2, 30)), return_result=True)
        >>> bool(result.contraction_certificate > 0)
        True
    """

    recurrent_scale: Tensor | None
    contraction_certificate: Tensor | None


class _Terms(NamedTuple):
    """The parts of the equation that are the same at every step."""

    injection: Tensor
    graph: SILVAGraph
    scale: Tensor | None = None  # One number, or one a node.
    weight: Tensor | None = None
    gain: Tensor | None = None  # ρ(|P|)·‖W‖₂, after scaling.


class SILVAImplicitGraphNetwork(EquilibriumModule):
    """Z = activation(s·P·state_projection(Z) + input_projection(X)), followed by a readout.

    There is one solution if s·ρ(|P|)·‖W‖₂ < 1 and the activation does not expand distances. Each
    forward pass chooses s ≤ 1 to ensure that, so nothing needs calling after the optimiser's step.

    Args:
        in_dim: Features of each node.
        state_dim: Channels of the state.
        out_dim: Channels of the prediction.
        task: `node`, or `graph` to pool each graph's nodes before the readout.
        pooling: `mean`, `sum` or `max`.
        normalization: P is the adjacency with self-loops, under a `symmetric` or `row`
            normalisation. With `none` it is the adjacency as given.
        activation: Applied to each node's channels.
        input_projection: B. By default linear.
        state_projection: W. By default linear, with no bias. Only an `nn.Linear`, or a subclass of
            it, is rescaled.
        transition_module: Replaces the whole map, as `module(z, x, edge_index, edge_weight)`.
        readout: From the state to the prediction. By default linear.
        config: How to solve and differentiate.
        max_gain: The limit on s·ρ(|P|)·‖W‖₂. Nearer 1, messages travel further and solves take longer.

    Raises:
        ValueError: An option is invalid, or `transition_module` comes with a projection.

    Examples:
        >>> model = SILVAImplicitGraphNetwork(in_dim=3, state_dim=16, out_dim=2)
        >>> model(torch.randn(10, 3), torch.randint(10, (2, 30))).shape
        torch.Size([10, 2])
    """

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        out_dim: int,
        *,
        task: str = "node",
        pooling: str = "mean",
        normalization: str = "symmetric",
        activation: Activation = torch.relu,
        input_projection: nn.Module | None = None,
        state_projection: nn.Module | None = None,
        transition_module: nn.Module | None = None,
        readout: nn.Module | None = None,
        config: SolverConfig | None = None,
        max_gain: float = 0.99,
    ) -> None:
        super().__init__(config)
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        check_choice("task", task, TASKS)
        check_choice("pooling", pooling, POOLINGS)
        check_choice("normalization", normalization, NORMALIZATIONS)
        check_number("max_gain", max_gain, 0, 1, closed="neither")
        if transition_module is None:
            if input_projection is None:
                input_projection = nn.Linear(in_dim, state_dim)
            if state_projection is None:
                state_projection = nn.Linear(state_dim, state_dim, bias=False)
        elif input_projection is not None or state_projection is not None:
            raise ValueError("transition_module replaces both projections; give it or them, not both.")
        self.in_dim = in_dim
        self.state_dim = state_dim
        self.out_dim = out_dim
        self.task = task
        self.pooling = pooling
        self.normalization = normalization
        self.activation = activation
        self.max_gain = max_gain
        self.input_projection: Any = input_projection
        self.state_projection: Any = state_projection
        self.transition_module = transition_module
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout

    def equation(self, z: Tensor, injection: Tensor, graph: SILVAGraph, scale: Tensor | None) -> Tensor:
        """The map, given B(X), the normalised graph P, and s as one number or one a node."""
        messages = graph(self.state_projection(z))
        if scale is not None:
            messages = scale[..., None].to(messages.dtype) * messages
        return self.activation(messages + injection)

    @overload
    def forward(
        self,
        x: Tensor,
        edge_index: Graph,
        *,
        edge_weight: Tensor | None = ...,
        batch: Tensor | None = ...,
        z0: Tensor | None = ...,
        return_result: Literal[False] = ...,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        x: Tensor,
        edge_index: Graph,
        *,
        edge_weight: Tensor | None = ...,
        batch: Tensor | None = ...,
        z0: Tensor | None = ...,
        return_result: Literal[True],
    ) -> SILVAGraphEquilibriumOutput: ...

    @uncompiled
    def forward(
        self,
        x: Tensor,
        edge_index: Graph,
        *,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Tensor | SILVAGraphEquilibriumOutput:
        """Solves for the nodes' states and reads out the prediction.

        Args:
            x: Shape (nodes, in_dim).
            edge_index: Shape (2, edges), with the sources in row 0; or a matrix, or a `SILVAGraph`.
            edge_weight: Shape (edges,). By default 1.
            batch: Shape (nodes,): each node's graph. Each graph then converges and is reported on its own.
            z0: Shape (nodes, state_dim): where to start.
            return_result: Whether to return the state, the solve and the certificate too.

        Returns:
            Shape (nodes, out_dim), or (graphs, out_dim) for `task="graph"`; or a
            `SILVAGraphEquilibriumOutput`.

        Raises:
            ValueError: An input has the wrong shape, or the graph is invalid.
            ConvergenceError: The solve failed.
        """
        check_features("x", x, self.input_projection)
        terms = None
        if self.transition_module is None and is_inherited(self.transition, _Network.transition):
            graph = SILVAGraph.of(edge_index, x, edge_weight)
            graphs = independent_graphs(batch, graph, x)
            terms = self._prepare(x, graph, graphs)
            problem = self._problem(terms, z0)
        else:
            graphs = independent_graphs(batch, edge_index, x)
            start = initial_state(z0, x.new_empty(x.shape[0], self.state_dim))
            problem = Problem(lambda z: self.transition(z, x, edge_index, edge_weight, batch), start)
        result = self.solve(replace(problem, sample_index=graphs))
        output = self.readout(result.z if self.task == "node" else pool(result.z, batch, self.pooling))
        if not return_result:
            return output
        return SILVAGraphEquilibriumOutput(output, result.z, result, *self._scale_and_certificate(terms))

    def transition(
        self,
        z: Tensor,
        x: Tensor,
        edge_index: Graph,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        """One application to the state `z` of the map that `forward` solves for these inputs."""
        check_features("x", x, self.input_projection)
        check_shape("z", z, x.shape[0], self.state_dim)
        if self.transition_module is not None:
            return self.transition_module(z, x, edge_index, edge_weight)
        graph = SILVAGraph.of(edge_index, x, edge_weight)
        terms = self._prepare(x, graph, independent_graphs(batch, graph, x))
        return self.equation(z, terms.injection, terms.graph, terms.scale)

    @torch.no_grad()
    def project_recurrent_norm(self, max_norm: float = 0.99) -> None:
        """Scales the stored W down to a 2-norm of at most `max_norm`. Training does not need this.

        Raises:
            TypeError: W is not a stored matrix, because it is pruned, for example.
        """
        check_number("max_norm", max_norm)
        weight = getattr(self.state_projection, "weight", None)
        if not isinstance(weight, nn.Parameter) or weight.ndim != 2:
            raise TypeError(
                "project_recurrent_norm needs a state_projection whose weight is a stored matrix."
            )
        weight.div_((spectral_norm(weight) / max_norm).clamp_min(1))

    def _prepare(self, x: Tensor, graph: SILVAGraph, graphs: Tensor | None) -> _Terms:
        injection = self.input_projection(x)
        check_shape("input_projection(x)", injection, x.shape[0], self.state_dim)
        graph = SILVAGraph.of(graph, injection).normalized(self.normalization)
        if not isinstance(self.state_projection, nn.Linear):
            return _Terms(injection, graph)
        weight = _matrix_of(self.state_projection)
        # Each graph of a batch has its own radius, so that none depends on the others.
        gain = graph.radius_bound(graphs if self.normalization == "none" else None) * spectral_norm(weight)
        scale = self.max_gain / gain.clamp_min(self.max_gain)
        return _Terms(injection, graph, scale, weight, scale * gain)

    def _problem(self, terms: _Terms, z0: Tensor | None) -> Problem:
        injection, graph, scale, weight, _ = terms
        is_matrix = is_linear(self.state_projection) and self.state_projection.bias is None
        if not (is_matrix and can_bypass(self.equation, _Network.equation, traceable=True)):
            return Problem(lambda z: self.equation(z, injection, graph, scale), initial_state(z0, injection))
        # The fast form folds s into W, or into the graph if it differs between nodes.
        assert scale is not None
        assert weight is not None
        if scale.ndim == 0:
            weight = scale * weight
        else:
            graph = graph.with_values(graph.values * scale.index_select(0, graph.ends[0]))
        return graph_problem(Propagation(graph, Dense(weight)), self.activation, injection, z0)

    def _scale_and_certificate(self, terms: _Terms | None) -> tuple[Tensor | None, Tensor | None]:
        if terms is None or terms.scale is None or terms.gain is None:
            return None, None
        scale = terms.scale.detach().expand(terms.injection.shape[0])
        is_own_map = is_linear(self.state_projection) and is_inherited(self.equation, _Network.equation)
        if not (is_own_map and has_unit_slopes(self.activation, terms.injection.new_empty(self.state_dim))):
            return scale, None
        return scale, 1 - F.pad(terms.gain.detach().flatten(), (0, 1)).amax()  # Padded, for no nodes.


_Network = SILVAImplicitGraphNetwork


def _matrix_of(projection: nn.Linear) -> Tensor:
    """W as it is now. A subclass, such as a LoRA layer, is measured by applying it to the identity."""
    check_local(projection)
    weight = current_weight(projection)
    if is_inherited(projection.forward, nn.Linear.forward):
        return weight
    basis = torch.eye(weight.shape[1] + 1, weight.shape[1], dtype=weight.dtype, device=weight.device)
    columns = projection.forward(basis)  # The last row of `basis` is zero, and gives the bias.
    return (columns[:-1] - columns[-1]).T
