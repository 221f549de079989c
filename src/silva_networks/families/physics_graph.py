"""Reaction, diffusion and advection on a graph, solved to equilibrium (after Rodrigo-Bonet, 2024).

Z = σ(S(X) + γr·R(Z) + γd·D(𝓛Z) − γa·A(∇Z)), where over the dⱼ edges i → j
(𝓛Z)ⱼ = Σ wᵢⱼ(Zᵢ − Zⱼ) / dⱼ and (∇Z)ⱼ = Σ vᵢⱼ(Zⱼ − Zᵢ) / dⱼ.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from .._torch.modes import uncompiled
from ..operators.edges import read_values, refuse
from ..operators.gate import can_bypass, current_weight, is_linear
from ..operators.graph import (
    Graph,
    Propagation,
    SILVAGraph,
    check_features,
    graph_problem,
    independent_graphs,
)
from ..operators.layer import Activation, initial_state
from ..operators.linear import Dense, Sum
from ..operators.pooling import POOLINGS, TASKS, pool
from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from ..solvers.config import SolverConfig
from ..solvers.problem import Problem
from .base import EquilibriumModule
from .outputs import EquilibriumOutput


def _transport_operators(
    edges: Graph, like: Tensor, edge_weight: Tensor | None, edge_velocity: Tensor | None
) -> tuple[SILVAGraph, SILVAGraph | None]:
    """𝓛, and ∇ if there is a velocity."""
    graph = SILVAGraph.of(edges, like, edge_weight)

    def mean_difference(values: Tensor) -> SILVAGraph:
        values = values / graph.in_degree().clamp_min(1).index_select(0, graph.ends[0])
        return graph.with_values(values, -graph.incoming(values))

    def diffusion() -> SILVAGraph:
        message = "edge_weight is a conductance and must not be negative; edge_velocity has a sign."
        refuse(graph.values < 0, message)
        return mean_difference(graph.values)

    laplacian = graph.derive("diffusion", diffusion)
    if edge_velocity is None:
        return laplacian, None
    if not graph.from_edges:
        raise ValueError("edge_velocity has one value for each column of an edge_index; got a matrix.")
    velocity = read_values("edge_velocity", edge_velocity, graph.num_edges).to(graph.values)
    gradient = graph.derive("advection", lambda: mean_difference(-graph.accumulate(velocity)), velocity)
    return laplacian, gradient


def graph_convection_diffusion(
    state: Tensor,
    edge_index: Graph,
    *,
    edge_weight: Tensor | None = None,
    edge_velocity: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The diffusion and advection fields of a state on a graph.

    Over the dⱼ edges i → j, (𝓛Z)ⱼ = Σ wᵢⱼ(Zᵢ − Zⱼ) / dⱼ and (∇Z)ⱼ = Σ vᵢⱼ(Zⱼ − Zᵢ) / dⱼ.

    Args:
        state: Z, of shape (nodes, channels).
        edge_index: Shape (2, edges), with the sources in row 0; or a matrix, or a `SILVAGraph`.
        edge_weight: Shape (edges,): the conductances w ≥ 0. By default 1.
        edge_velocity: Shape (edges,): the signed velocities v. By default 0.

    Returns:
        𝓛Z and ∇Z, each shaped like `state`.

    Raises:
        ValueError: A shape is wrong, a conductance is negative, or velocities come with a matrix.

    Examples:
        >>> state = torch.tensor([[1.0], [3.0]])
        >>> diffusion, _ = graph_convection_diffusion(state, torch.tensor([[0, 1], [1, 0]]))
        >>> diffusion.flatten()
        tensor([ 2., -2.])
    """
    check_features("state", state)
    laplacian, gradient = _transport_operators(edge_index, state, edge_weight, edge_velocity)
    return laplacian(state), torch.zeros_like(state) if gradient is None else gradient(state)


class SILVAGraphConvectionDiffusion(nn.Module):
    """Z ↦ σ(source(X) + γr·reaction(Z) + γd·diffusion(𝓛Z) − γa·advection(∇Z)).

    The four named parts are linear layers. 𝓛 and ∇ are those of `graph_convection_diffusion`.

    Args:
        in_dim: Features of each node.
        state_dim: Channels of the state.
        reaction_scale: γr.
        diffusion_scale: γd.
        advection_scale: γa.
        activation: σ.

    Raises:
        ValueError: A size is not positive, or a scale is not finite.

    Examples:
        >>> transition = SILVAGraphConvectionDiffusion(in_dim=3, state_dim=8)
        >>> transition(torch.zeros(10, 8), torch.randn(10, 3), torch.randint(10, (2, 30))).shape
        torch.Size([10, 8])
    """

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        *,
        reaction_scale: float = 0.05,
        diffusion_scale: float = 0.1,
        advection_scale: float = 0.1,
        activation: Activation = torch.tanh,
    ) -> None:
        super().__init__()
        check_counts(in_dim=in_dim, state_dim=state_dim)
        self.in_dim = in_dim
        self.state_dim = state_dim
        self.reaction_scale = reaction_scale
        self.diffusion_scale = diffusion_scale
        self.advection_scale = advection_scale
        self.activation = activation
        for name in ("reaction_scale", "diffusion_scale", "advection_scale"):
            check_number(name, getattr(self, name), -torch.inf)
        self.source = nn.Linear(in_dim, state_dim)
        self.reaction = nn.Linear(state_dim, state_dim, bias=False)
        self.diffusion = nn.Linear(state_dim, state_dim, bias=False)
        self.advection = nn.Linear(state_dim, state_dim, bias=False)

    def equation(
        self, z: Tensor, injection: Tensor, laplacian: SILVAGraph, gradient: SILVAGraph | None
    ) -> Tensor:
        """The map, given source(X), 𝓛, and ∇ if there is a velocity."""
        slope = torch.zeros_like(z) if gradient is None else gradient(z)
        return self.activation(
            injection
            + self.reaction_scale * self.reaction(z)
            + self.diffusion_scale * self.diffusion(laplacian(z))
            - self.advection_scale * self.advection(slope)
        )

    def forward(
        self,
        state: Tensor,
        source: Tensor,
        edge_index: Graph,
        *,
        edge_weight: Tensor | None = None,
        edge_velocity: Tensor | None = None,
    ) -> Tensor:
        """Applies the map once.

        Args:
            state: Z, of shape (nodes, state_dim).
            source: X, of shape (nodes, in_dim).
            edge_index: Shape (2, edges), with the sources in row 0; or a matrix, or a `SILVAGraph`.
            edge_weight: Shape (edges,): conductances. By default 1.
            edge_velocity: Shape (edges,): signed velocities. By default 0.

        Returns:
            The next state, shaped like `state`.
        """
        terms = self._prepare(source, edge_index, edge_weight, edge_velocity)
        check_shape("state", state, source.shape[0], self.state_dim)
        return self.equation(state, *terms)

    def _prepare(
        self, x: Tensor, edges: Graph, edge_weight: Tensor | None, edge_velocity: Tensor | None
    ) -> tuple[Tensor, SILVAGraph, SILVAGraph | None]:
        """The arguments of `equation` that are the same at every step."""
        check_features("x", x, self.source)
        injection = self.source(x)
        return injection, *_transport_operators(edges, injection, edge_weight, edge_velocity)

    def _problem(
        self, injection: Tensor, laplacian: SILVAGraph, gradient: SILVAGraph | None, z0: Tensor | None
    ) -> Problem:
        """The fast form: one linear map with the scales folded in, if the three layers are matrices."""
        layers = (self.reaction, self.diffusion, self.advection)
        if not all(is_linear(layer) and layer.bias is None for layer in layers):
            start = initial_state(z0, injection)
            return Problem(lambda z: self.equation(z, injection, laplacian, gradient), start)
        reaction = self.reaction_scale * current_weight(self.reaction)
        diffusion = self.diffusion_scale * current_weight(self.diffusion)
        advection = -self.advection_scale * current_weight(self.advection)
        terms = [Propagation(laplacian, Dense(diffusion))]
        if gradient is None:  # Data-parallel training needs every weight to get a gradient, if only zero.
            reaction = reaction + 0 * advection
        else:
            terms.append(Propagation(gradient, Dense(advection)))
        return graph_problem(Sum(Dense(reaction), *terms), self.activation, injection, z0)


@dataclass
class SILVAPhysicsGraphOutput(EquilibriumOutput):
    """What `SILVAPhysicsGuidedGraphDEQ` returns with `return_result=True`.

    Attributes:
        output: The prediction, with one row a node, or one a graph for `task="graph"`.
        state: The equilibrium Z, of shape (nodes, state_dim) for either task.
        solver_result: How the solve went.

    Examples:
        >>> model = SILVAPhysicsGuidedGraphDEQ(3, 8, 2, task="graph")
        >>> result = model(torch.randn(10, 3), torch.randint(10, (2, 30)), return_result=True)
        >>> result.output.shape, result.state.shape
        (torch.Size([1, 2]), torch.Size([10, 8]))
    """


class SILVAPhysicsGuidedGraphDEQ(EquilibriumModule):
    """The fixed point of a `SILVAGraphConvectionDiffusion`, followed by a readout.

    Args:
        in_dim: Features of each node.
        state_dim: Channels of the state.
        out_dim: Channels of the prediction.
        task: `node`, or `graph` to pool each graph's nodes before the readout.
        pooling: `mean`, `sum` or `max`.
        transition: Any module called as `transition(state, x, edge_index, edge_weight=, edge_velocity=)`.
            It is kept as `transition_module`.
        readout: From the state to the prediction. By default linear.
        config: How to solve and differentiate.

    Raises:
        ValueError: An option is invalid.

    Examples:
        >>> data = make_graph_transport_dataset(samples=2, nodes=5)
        >>> model = SILVAPhysicsGuidedGraphDEQ(in_dim=3, state_dim=8, out_dim=1)
        >>> model(data.x, data.edge_index, edge_velocity=data.edge_velocity, batch=data.batch).shape
        torch.Size([10, 1])
    """

    _is_unconstrained = True

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        out_dim: int,
        *,
        task: str = "node",
        pooling: str = "mean",
        transition: nn.Module | None = None,
        readout: nn.Module | None = None,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__(config)
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        check_choice("task", task, TASKS)
        check_choice("pooling", pooling, POOLINGS)
        self.in_dim = in_dim
        self.state_dim = state_dim
        self.out_dim = out_dim
        self.task = task
        self.pooling = pooling
        self.transition_module: Any = (
            SILVAGraphConvectionDiffusion(in_dim, state_dim) if transition is None else transition
        )
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout

    @overload
    def forward(
        self,
        x: Tensor,
        edge_index: Graph,
        *,
        edge_weight: Tensor | None = ...,
        edge_velocity: Tensor | None = ...,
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
        edge_velocity: Tensor | None = ...,
        batch: Tensor | None = ...,
        z0: Tensor | None = ...,
        return_result: Literal[True],
    ) -> SILVAPhysicsGraphOutput: ...

    @uncompiled
    def forward(
        self,
        x: Tensor,
        edge_index: Graph,
        *,
        edge_weight: Tensor | None = None,
        edge_velocity: Tensor | None = None,
        batch: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Tensor | SILVAPhysicsGraphOutput:
        """Solves for the nodes' states and reads out the prediction.

        Args:
            x: Shape (nodes, in_dim).
            edge_index: Shape (2, edges), with the sources in row 0; or a matrix, or a `SILVAGraph`.
            edge_weight: Shape (edges,): conductances. By default 1.
            edge_velocity: Shape (edges,): signed velocities. By default 0.
            batch: Shape (nodes,): each node's graph. Each graph then converges and is reported on its own.
            z0: Shape (nodes, state_dim): where to start.
            return_result: Whether to return the state and the solve too.

        Returns:
            Shape (nodes, out_dim), or (graphs, out_dim) for `task="graph"`; or a
            `SILVAPhysicsGraphOutput`.

        Raises:
            ValueError: An input has the wrong shape, or the graph is invalid.
            ConvergenceError: The solve failed. Nothing keeps this map contractive.
        """
        module = self.transition_module
        if can_bypass(module, SILVAGraphConvectionDiffusion, recurse=False, traceable=True):
            problem = module._problem(*module._prepare(x, edge_index, edge_weight, edge_velocity), z0)
        else:
            check_features("x", x)
            problem = Problem(
                lambda z: module(z, x, edge_index, edge_weight=edge_weight, edge_velocity=edge_velocity),
                initial_state(z0, x.new_empty(x.shape[0], self.state_dim)),
            )
        result = self.solve(replace(problem, sample_index=independent_graphs(batch, edge_index, x)))
        output = self.readout(result.z if self.task == "node" else pool(result.z, batch, self.pooling))
        return SILVAPhysicsGraphOutput(output, result.z, result) if return_result else output
