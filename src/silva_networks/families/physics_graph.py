"""Reaction, diffusion and advection on a graph, solved to equilibrium (after Rodrigo-Bonet, 2024).

Z = σ(S(X) + γr·R(Z) + γd·D(𝓛Z) − γa·A(∇Z)), where over the dⱼ edges i → j
(𝓛Z)ⱼ = Σ wᵢⱼ(Zᵢ − Zⱼ) / dⱼ and (∇Z)ⱼ = Σ vᵢⱼ(Zⱼ − Zᵢ) / dⱼ.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .._torch.modes import uncompiled
from ..operators.edges import read_values, refuse
from ..operators.graph import Graph, Propagation, SILVAGraph, check_features, graph_problem
from ..operators.layer import Activation, initial_state, is_plain
from ..operators.linear import Dense, Sum
from ..operators.pooling import POOLINGS, TASKS, check_batch, pool
from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from ..solvers.config import SolverConfig, resolve_config
from ..solvers.problem import Problem
from ..solvers.solve import solve
from .outputs import EquilibriumOutput


def _transport(
    edges: Graph, like: Tensor, edge_weight: Tensor | None, edge_velocity: Tensor | None
) -> tuple[SILVAGraph, SILVAGraph | None]:
    """𝓛, and ∇ if there is a velocity."""
    graph = SILVAGraph.of(edges, like, edge_weight)

    def differences(values: Tensor) -> SILVAGraph:
        values = values / graph.in_degree().clamp_min(1).index_select(0, graph.ends[0])
        return graph.with_values(values, -graph.incoming(values))

    def diffusion() -> SILVAGraph:
        refuse(
            graph.values < 0,
            "edge_weight is a conductance and must not be negative; edge_velocity has a sign.",
        )
        return differences(graph.values)

    laplacian = graph.derive("diffusion", diffusion)
    if edge_velocity is None:
        return laplacian, None
    if not graph.from_edges:
        raise ValueError("edge_velocity has one value for each column of an edge_index; got a matrix.")
    velocity = read_values("edge_velocity", edge_velocity, graph.num_edges).to(graph.values)
    return laplacian, graph.derive("advection", lambda: differences(-graph.accumulate(velocity)), velocity)


def graph_convection_diffusion(
    state: Tensor,
    edge_index: Graph,
    *,
    edge_weight: Tensor | None = None,
    edge_velocity: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The diffusion field 𝓛Z and the advection field ∇Z. Weights default to 1 and velocities to 0."""
    check_features("state", state)
    laplacian, gradient = _transport(edge_index, state, edge_weight, edge_velocity)
    return laplacian(state), torch.zeros_like(state) if gradient is None else gradient(state)


def _is_matrix(module: nn.Linear) -> bool:
    """Whether its `weight`, stored or parametrised, says all that it does."""
    kind = type_before_parametrizations(module)
    return kind is nn.Linear and is_plain(module, type(module)) and module.bias is None


class SILVAGraphConvectionDiffusion(nn.Module):
    """One application of the map, with a learned map of the channels for each physical term."""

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
        self.reaction_scale, self.diffusion_scale = reaction_scale, diffusion_scale
        self.advection_scale, self.activation = advection_scale, activation
        for name in ("reaction_scale", "diffusion_scale", "advection_scale"):
            check_number(name, getattr(self, name), -torch.inf)
        self.in_dim, self.state_dim = in_dim, state_dim
        self.source = nn.Linear(in_dim, state_dim)
        self.reaction = nn.Linear(state_dim, state_dim, bias=False)
        self.diffusion = nn.Linear(state_dim, state_dim, bias=False)
        self.advection = nn.Linear(state_dim, state_dim, bias=False)

    def forward(
        self,
        state: Tensor,
        source: Tensor,
        edge_index: Graph,
        *,
        edge_weight: Tensor | None = None,
        edge_velocity: Tensor | None = None,
    ) -> Tensor:
        check_features("source", source, self.source)
        check_shape("state", state, source.shape[0], self.state_dim)
        problem = self._problem(source, edge_index, edge_weight, edge_velocity, state, resolve_config(None))
        return problem.map(state, *problem.args)

    def _problem(
        self,
        x: Tensor,
        edges: Graph,
        edge_weight: Tensor | None,
        edge_velocity: Tensor | None,
        z0: Tensor | None,
        config: SolverConfig,
    ) -> Problem:
        injection = self.source(x)
        laplacian, gradient = _transport(edges, injection, edge_weight, edge_velocity)
        maps = (self.reaction, self.diffusion, self.advection)
        scales = (self.reaction_scale, self.diffusion_scale, -self.advection_scale)
        if all(map(_is_matrix, maps)):
            reaction, diffusion, advection = (s * m.weight for s, m in zip(scales, maps, strict=True))
            if gradient is None:  # A zero gradient, not none: data-parallel training needs one.
                reaction = reaction + 0 * advection
            flow = [] if gradient is None else [Propagation(gradient, Dense(advection))]
            weight = Sum(Dense(reaction), Propagation(laplacian, Dense(diffusion)), *flow)
            return graph_problem(weight, self.activation, injection, z0, config)

        def transition(z: Tensor) -> Tensor:
            fields = (z, laplacian(z), torch.zeros_like(z) if gradient is None else gradient(z))
            terms = (s * module(field) for s, module, field in zip(scales, maps, fields, strict=True))
            return self.activation(sum(terms, injection))

        return Problem(transition, initial_state(z0, injection))


@dataclass
class SILVAPhysicsGraphOutput(EquilibriumOutput):
    """`state` has one row a node for either task."""


class SILVAPhysicsGuidedGraphDEQ(nn.Module):
    """The fixed point of a `SILVAGraphConvectionDiffusion`, followed by a readout.

    Args:
        task: `node`, or `graph` to pool each graph's nodes before the readout.
        transition: Any module called as `transition(state, x, edge_index, edge_weight=, edge_velocity=)`.
    """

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
        super().__init__()
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        check_choice("task", task, TASKS)
        check_choice("pooling", pooling, POOLINGS)
        self.in_dim, self.state_dim, self.out_dim = in_dim, state_dim, out_dim
        self.task, self.pooling = task, pooling
        self.transition_module: Any = (
            SILVAGraphConvectionDiffusion(in_dim, state_dim) if transition is None else transition
        )
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout
        self.config = resolve_config(config)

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
    ) -> Any:
        module = self.transition_module
        plain = is_plain(module, SILVAGraphConvectionDiffusion)
        check_features("x", x, module.source if plain else None)
        check_batch(batch, x.shape[0])
        if plain:
            problem = module._problem(x, edge_index, edge_weight, edge_velocity, z0, self.config)
        else:
            problem = Problem(
                lambda z: module(z, x, edge_index, edge_weight=edge_weight, edge_velocity=edge_velocity),
                initial_state(z0, x.new_empty(x.shape[0], self.state_dim)),
            )
        result = solve(problem, self.config)
        output = self.readout(result.z if self.task == "node" else pool(result.z, batch, self.pooling))
        return SILVAPhysicsGraphOutput(output, result.z, result) if return_result else output
