"""Implicit graph networks: Z = σ(P Z Wᵀ + B(X)) (Gu et al., 2020)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.modes import uncompiled
from ..operators.graph import NORMALIZATIONS, Graph, Propagation, SILVAGraph, check_features, graph_problem
from ..operators.layer import Activation, initial_state, is_plain
from ..operators.linear import Dense, spectral_norm
from ..operators.pooling import POOLINGS, TASKS, check_batch, pool
from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from ..solvers.config import SolverConfig, resolve_config
from ..solvers.problem import Problem
from ..solvers.solve import solve
from .outputs import EquilibriumOutput


@dataclass
class SILVAGraphEquilibriumOutput(EquilibriumOutput):
    """Adds, for each node, the factor s ≤ 1 that W was given, and the certificate 1 − s·ρ(|P|)·‖W‖₂
    at the worst node. Both are None if the map is not the library's own."""

    recurrent_scale: Tensor | None
    contraction_certificate: Tensor | None


class SILVAImplicitGraphNetwork(nn.Module):
    """Z = activation(P·state_projection(Z) + input_projection(X)), followed by a readout.

    There is one solution if ρ(|P|)·‖W‖₂ < 1 and the activation does not expand distances. Each
    forward pass scales W down as far as that needs, so no call is due after the optimiser's step.

    Args:
        task: `node`, or `graph` to pool each graph's nodes before the readout.
        normalization: P is the adjacency with self-loops, normalised `symmetric`ally or by `row`;
            or with `none` the adjacency as given.
        state_projection: W. Only an `nn.Linear` is rescaled.
        transition_module: Replaces the whole map, as `module(z, x, edge_index, edge_weight)`.
        max_gain: The limit on ρ(|P|)·‖W‖₂. Nearer 1, messages travel further and solves take longer.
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
        super().__init__()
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
        self.in_dim, self.state_dim, self.out_dim = in_dim, state_dim, out_dim
        self.task, self.pooling, self.normalization = task, pooling, normalization
        self.activation, self.max_gain = activation, max_gain
        self.input_projection: Any = input_projection
        self.state_projection: Any = state_projection
        self.transition_module = transition_module
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout
        self.config = resolve_config(config)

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
    ) -> Any:
        problem, scale, gain = self._problem(x, edge_index, edge_weight, batch, z0)
        result = solve(problem, self.config)
        output = self.readout(result.z if self.task == "node" else pool(result.z, batch, self.pooling))
        if not return_result:
            return output
        if scale is None or gain is None:
            return SILVAGraphEquilibriumOutput(output, result.z, result, None, None)
        scale, worst = scale.detach(), (scale * gain).detach().amax() if x.shape[0] else gain.new_zeros(())
        return SILVAGraphEquilibriumOutput(output, result.z, result, scale.expand(x.shape[0]), 1 - worst)

    def transition(
        self,
        z: Tensor,
        x: Tensor,
        edge_index: Graph,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        """One application of the map that `forward` solves."""
        problem = self._problem(x, edge_index, edge_weight, batch, z)[0]
        return problem.map(problem.start, *problem.args)

    @torch.no_grad()
    def project_recurrent_norm(self, max_norm: float = 0.99) -> None:
        """Scale the stored W down to a 2-norm of at most `max_norm`. Training does not need this."""
        check_number("max_norm", max_norm)
        weight = getattr(self.state_projection, "weight", None)
        if not isinstance(weight, nn.Parameter) or weight.ndim != 2:
            raise TypeError(
                "project_recurrent_norm needs a state_projection whose weight is a stored matrix."
            )
        weight.div_((spectral_norm(weight) / max_norm).clamp_min(1))

    def _problem(
        self, x: Tensor, edges: Graph, edge_weight: Tensor | None, batch: Tensor | None, z0: Tensor | None
    ) -> tuple[Problem, Tensor | None, Tensor | None]:
        """The problem, W's scale, and ρ(|P|)·‖W‖₂ before that scale."""
        check_features("x", x, self.input_projection)
        check_batch(batch, x.shape[0])
        if (module := self.transition_module) is not None:
            start = initial_state(z0, x.new_empty(x.shape[0], self.state_dim))
            return Problem(lambda z: module(z, x, edges, edge_weight), start), None, None
        injection, projection = self.input_projection(x), self.state_projection
        check_shape("input_projection(x)", injection, x.shape[0], self.state_dim)
        graph = SILVAGraph.of(edges, injection, edge_weight).normalized(self.normalization)
        scale = gain = None
        if isinstance(projection, nn.Linear):
            # Each graph of a batch has its own radius, so that none depends on the others.
            radius = graph.radius_bound(batch if self.normalization == "none" else None)
            gain = radius * spectral_norm(projection.weight)
            scale = self.max_gain / gain.clamp_min(self.max_gain)
        if scale is not None and is_plain(projection, nn.Linear) and projection.bias is None:
            weight = projection.weight
            if scale.ndim == 0:
                weight = scale * weight
            else:
                graph = graph.with_values(graph.values * scale.index_select(0, graph.ends[0]))
            recurrence = Propagation(graph, Dense(weight))
            return graph_problem(recurrence, self.activation, injection, z0, self.config), scale, gain

        def transition(z: Tensor) -> Tensor:
            messages = graph(projection(z))
            return self.activation(injection + (messages if scale is None else scale[..., None] * messages))

        return Problem(transition, initial_state(z0, injection)), scale, gain
