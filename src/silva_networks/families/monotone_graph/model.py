"""Monotone implicit graph networks: Z = σ(G Z Wᵀ + B(X)) (Baker et al., 2023)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import full_precision, uncompiled
from ..._torch.sharding import check_local
from ...operators.graph import Graph, SILVAGraph, check_features, graph_problem
from ...operators.layer import RELU, Activation, initial_state, is_plain, known_activation
from ...operators.linear import Dense, LowRank, at_least_float32
from ...operators.splitting import SPLITTINGS, monotone_problem
from ...solvers.checks import check_choice, check_counts, check_number, check_shape
from ...solvers.config import SolverConfig, resolve_config
from ...solvers.problem import Problem
from ...solvers.solve import solve
from ..outputs import EquilibriumOutput, Lazy
from .fast import GraphMonotoneOperator, half_laplacian


def _adjacency(edges: Graph, like: Tensor, edge_weight: Tensor | None) -> SILVAGraph:
    return SILVAGraph.of(edges, like, edge_weight).normalized("symmetric", self_loops=False)


def normalized_laplacian_field(state: Tensor, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
    """GZ = ½(I − D^-½ A D^-½)Z. D holds each node's incoming weight, or 1 where it has none."""
    check_features("state", state)
    return half_laplacian(_adjacency(edge_index, state, edge_weight))(state)


class SILVAMonotoneGraphTransition(nn.Module):
    """Z ↦ activation(G Z Wᵀ + source(X)), with W = (1 − m)I − CCᵀ + S − Sᵀ.

    Args:
        margin: m, in (0, 1].
        step_size: Take only this much of the step. The fixed point stays where it is.
        operator_rank: C has this many columns, and S is a product of two such factors.
        activation: The proximal map of a convex function, such as ReLU or tanh.
    """

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        *,
        margin: float = 0.1,
        step_size: float | None = None,
        operator_rank: int | None = None,
        activation: Activation = F.relu,
    ) -> None:
        super().__init__()
        check_counts(in_dim=in_dim, state_dim=state_dim)
        check_number("margin", margin, 0, 1)
        if step_size is not None:
            check_number("step_size", step_size)
        if operator_rank is not None:
            check_counts(operator_rank=operator_rank)
            check_number("operator_rank", operator_rank, 0, state_dim)
        self.in_dim, self.state_dim, self.operator_rank = in_dim, state_dim, operator_rank
        self.margin, self.step_size, self.activation = margin, step_size, activation
        self.source: nn.Module = nn.Linear(in_dim, state_dim)

        def factor(size: float) -> nn.Parameter:
            return nn.Parameter(
                size / math.sqrt(state_dim) * torch.randn(state_dim, operator_rank or state_dim)
            )

        self.c_factor = factor(0.3)
        if operator_rank is None:
            self.skew_factor = factor(0.05)
        else:
            self.skew_left, self.skew_right = factor(0.2), factor(0.2)

    def forward(
        self, state: Tensor, inputs: Tensor, edge_index: Graph, edge_weight: Tensor | None = None
    ) -> Tensor:
        injection, step = self._inject(inputs), self.step_size or 1.0
        check_shape("state", state, *injection.shape)
        total = (
            self.apply_channel_weight(normalized_laplacian_field(state, edge_index, edge_weight)) + injection
        )
        if known_activation(self.activation) is RELU:  # Only ReLU is its own prox at every step size.
            return self.activation(state + step * (total - state))
        return state + step * (self.activation(total) - state)

    def channel_weight(self) -> Tensor:
        """W."""
        c = self.c_factor
        with full_precision(c.device):  # Its rounding would cost the margin.
            skew = self.skew_factor if self.operator_rank is None else self.skew_left @ self.skew_right.T
            identity = torch.eye(self.state_dim, dtype=c.dtype, device=c.device)
            return (1 - self.margin) * identity - c @ c.T + (skew - skew.T)

    def apply_channel_weight(self, values: Tensor) -> Tensor:
        """values·Wᵀ, through the factors where that is cheaper than forming W."""
        check_shape("values", values, "...", self.state_dim)
        return self._channels()(values.reshape(-1, self.state_dim)).view(values.shape)

    def monotonicity_lower_bound(self) -> Tensor:
        """m, which bounds the certificate from below for any weights."""
        return self.c_factor.new_tensor(self.margin)

    def monotonicity_certificate(self) -> Tensor:
        """The least eigenvalue of the symmetric part of I − W. A model's result includes the graph."""
        if self.c_factor.shape[1] < self.state_dim:
            return self.monotonicity_lower_bound()
        return self.margin + torch.linalg.svdvals(at_least_float32(self.c_factor))[-1] ** 2

    def _inject(self, inputs: Tensor) -> Tensor:
        check_features("inputs", inputs, self.source)
        return self.source(inputs)

    def _channels(self) -> Dense | LowRank:
        if self.operator_rank is None or 6 * self.operator_rank >= self.state_dim:
            return Dense(self.channel_weight())
        c, left, right = self.c_factor, self.skew_left, self.skew_right
        return LowRank(1 - self.margin, torch.cat((-c, left, -right), 1), torch.cat((c, right, left), 1))

    def _operator(self, adjacency: SILVAGraph) -> GraphMonotoneOperator:
        channels = self._channels()
        core = channels.matrix.detach() if isinstance(channels, Dense) else channels.core()
        return GraphMonotoneOperator(adjacency, channels, core, self.margin, self.state_dim)


@dataclass
class SILVAMonotoneGraphOutput(EquilibriumOutput):
    """The certificates are signed, include the graph, and are computed when read.

    Attributes:
        monotonicity_certificate: A lower bound on the symmetric part of I − G⊗W.
        weighted_certificate: The same with the nodes weighted, which suits directed graphs. If
            either is positive there is one solution.
        splitting: The one that ran. This and the above are None if a transition of yours ran.
    """

    monotonicity_certificate: Lazy[Tensor | None]
    weighted_certificate: Lazy[Tensor | None]
    splitting: str | None

    monotonicity_certificate = Lazy()
    weighted_certificate = Lazy()


class SILVAMonotoneGraphEquilibrium(nn.Module):
    """The fixed point of a `SILVAMonotoneGraphTransition`, followed by a readout.

    On an undirected graph there is one solution for any weights. On a directed graph that depends
    on the weights, and a problem that cannot be certified is refused.

    Args:
        step_size: The splitting's step, derived from the current weights unless given.
        transition: Any module called as `transition(state, inputs, edge_index, edge_weight)`.
        certificate: A function of no arguments that gives the certificate of your own transition.
        splitting: `forward_backward`, `peaceman_rachford`, or `auto` for the cheaper.
    """

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        out_dim: int,
        *,
        margin: float = 0.1,
        step_size: float | None = None,
        operator_rank: int | None = None,
        transition: nn.Module | None = None,
        readout: nn.Module | None = None,
        certificate: Callable[[], Tensor] | None = None,
        config: SolverConfig | None = None,
        splitting: str = "auto",
    ) -> None:
        super().__init__()
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        check_choice("splitting", splitting, SPLITTINGS)
        options: dict[str, Any] = {"margin": margin, "step_size": step_size, "operator_rank": operator_rank}
        if transition is None:
            transition = SILVAMonotoneGraphTransition(in_dim, state_dim, **options)
        for (name, value), default in zip(options.items(), (0.1, None, None), strict=True):
            if value not in (default, getattr(transition, name, None)):
                raise ValueError(f"{name} belongs to the default transition; set it on your own instead.")
        if splitting != "auto" and type(transition) is not SILVAMonotoneGraphTransition:
            raise ValueError("splitting needs a SILVAMonotoneGraphTransition; your own takes its own steps.")
        self.in_dim, self.state_dim, self.out_dim = in_dim, state_dim, out_dim
        self.transition: Any = transition
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout
        self.certificate, self.splitting = certificate, splitting
        self.config = resolve_config(config)

    @uncompiled
    def forward(
        self,
        inputs: Tensor,
        edge_index: Graph,
        *,
        edge_weight: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Any:
        transition = self.transition
        check_features("inputs", inputs)
        operator = splitting = None
        if isinstance(transition, SILVAMonotoneGraphTransition):
            check_local(transition)
            operator = transition._operator(_adjacency(edge_index, inputs, edge_weight))
            operator.check_well_posed()
        if operator is not None and is_plain(transition, SILVAMonotoneGraphTransition):
            problem, splitting = self._split(operator, transition._inject(inputs), z0)
        else:
            start = initial_state(z0, inputs.new_empty(inputs.shape[0], self.state_dim))
            problem = Problem(lambda z: transition(z, inputs, edge_index, edge_weight), start)
        result = solve(problem, self.config)
        output = self.readout(result.z)
        if not return_result:
            return output
        return SILVAMonotoneGraphOutput(output, result.z, result, *self._certificates(operator), splitting)

    def _certificates(self, operator: GraphMonotoneOperator | None) -> tuple[Any, Any]:
        if operator is None:
            own = self.certificate or getattr(self.transition, "monotonicity_certificate", None)
            return own and own(), None
        plain = self.certificate() if self.certificate else partial(operator.certificate)
        return plain, partial(operator.weighted_certificate)

    def _split(
        self, operator: GraphMonotoneOperator, injection: Tensor, z0: Tensor | None
    ) -> tuple[Problem, str]:
        prox = self.transition.activation
        splitting, step = operator.settle(self.splitting, self.transition.step_size, self.config)
        if splitting == "forward_backward" and step == 1:
            return graph_problem(operator.weight, prox, injection, z0, self.config), splitting
        return monotone_problem(operator, prox, injection, z0, 0, splitting, step), splitting
