"""The map of a monotone graph network, and the operators that it is made of."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import full_precision
from ...operators.gate import can_bypass, current_weight, is_inherited
from ...operators.graph import Graph, SILVAGraph, check_features
from ...operators.layer import RELU, Activation, known_activation
from ...operators.linear import Dense, at_least_float32, with_cpu_fallback
from ...solvers.checks import check_counts, check_number, check_shape
from .fast import LowRank, half_laplacian, largest_symmetric_eigenvalue


def normalized_adjacency(edges: Graph, like: Tensor, edge_weight: Tensor | None) -> SILVAGraph:
    """Â = D^-½ A D^-½, with no self-loops added."""
    return SILVAGraph.of(edges, like, edge_weight).normalized("symmetric", self_loops=False)


def normalized_laplacian_field(state: Tensor, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
    """GZ = ½(I − D^-½ A D^-½)Z, where D holds each node's incoming weight, or 1 where it has none.

    Args:
        state: Z, of shape (nodes, channels).
        edge_index: Shape (2, edges), with the sources in row 0; or a matrix, or a `SILVAGraph`.
        edge_weight: Shape (edges,). By default 1.

    Returns:
        GZ, shaped like `state`.

    Raises:
        ValueError: A shape is wrong, or the graph is invalid.

    Examples:
        >>> state = torch.tensor([[1.0], [3.0]])
        >>> normalized_laplacian_field(state, torch.tensor([[0, 1], [1, 0]])).flatten()
        tensor([-1.,  1.])
    """
    check_features("state", state)
    return half_laplacian(normalized_adjacency(edge_index, state, edge_weight))(state)


class SILVAMonotoneGraphTransition(nn.Module):
    """Z ↦ activation(G Z Wᵀ + source(X)), with W = (1 − m)I − CCᵀ + S − Sᵀ.

    GZ is the `normalized_laplacian_field`, and `source` is a linear layer.

    Args:
        in_dim: Features of each node.
        state_dim: Channels of the state.
        margin: m, in (0, 1].
        step_size: Take only this much of the step. The fixed point stays where it is.
        operator_rank: C has this many columns, and S is a product of two such factors.
        activation: The proximal map of a convex function, such as ReLU or tanh.

    Raises:
        ValueError: An option is out of range.

    Examples:
        >>> transition = SILVAMonotoneGraphTransition(in_dim=3, state_dim=8, margin=0.5)
        >>> transition(torch.zeros(10, 8), torch.randn(10, 3), torch.randint(10, (2, 30))).shape
        torch.Size([10, 8])
        >>> bool(transition.monotonicity_certificate() >= 0.5)
        True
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
        self.in_dim = in_dim
        self.state_dim = state_dim
        self.operator_rank = operator_rank
        self.margin = margin
        self.step_size = step_size
        self.activation = activation
        self.source: nn.Module = nn.Linear(in_dim, state_dim)

        def factor(size: float) -> nn.Parameter:
            values = torch.randn(state_dim, operator_rank or state_dim)
            return nn.Parameter(size / math.sqrt(state_dim) * values)

        self.c_factor = factor(0.3)
        if operator_rank is None:
            self.skew_factor = factor(0.05)
        else:
            self.skew_left = factor(0.2)
            self.skew_right = factor(0.2)

    def forward(
        self, state: Tensor, inputs: Tensor, edge_index: Graph, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Applies the map once, or `step_size` of it.

        Args:
            state: Z, of shape (nodes, state_dim).
            inputs: X, of shape (nodes, in_dim).
            edge_index: Shape (2, edges), with the sources in row 0; or a matrix, or a `SILVAGraph`.
            edge_weight: Shape (edges,). By default 1.

        Returns:
            The next state, shaped like `state`.
        """
        injection = self._inject(inputs)
        check_shape("state", state, *injection.shape)
        field = normalized_laplacian_field(state, edge_index, edge_weight)
        total = self.apply_channel_weight(field) + injection
        step = self.step_size or 1.0
        if known_activation(self.activation) is RELU:  # Only ReLU is its own prox at every step size.
            return self.activation(state + step * (total - state))
        return state + step * (self.activation(total) - state)

    def channel_weight(self) -> Tensor:
        """W, of shape (state_dim, state_dim)."""
        c = self.c_factor
        with full_precision(c.device):  # Autocast's rounding would cost the margin.
            skew = self.skew_factor if self.operator_rank is None else self.skew_left @ self.skew_right.T
            identity = torch.eye(self.state_dim, dtype=c.dtype, device=c.device)
            return (1 - self.margin) * identity - c @ c.T + (skew - skew.T)

    def apply_channel_weight(self, values: Tensor) -> Tensor:
        """values·Wᵀ along the last axis, through the factors where that is cheaper than forming W."""
        check_shape("values", values, "...", self.state_dim)
        return self._channels()(values.reshape(-1, self.state_dim)).view(values.shape)

    def monotonicity_lower_bound(self) -> Tensor:
        """m, which bounds the certificate from below for any weights.

        For a subclass that overrides `channel_weight`, it is the certificate itself.
        """
        if not is_inherited(self.channel_weight, SILVAMonotoneGraphTransition.channel_weight):
            return self.monotonicity_certificate()
        return self.c_factor.new_tensor(self.margin)

    def monotonicity_certificate(self) -> Tensor:
        """The least eigenvalue of the symmetric part of I − W. A model's result also includes the graph."""
        c = at_least_float32(current_weight(self, "c_factor"))
        if not is_inherited(self.channel_weight, SILVAMonotoneGraphTransition.channel_weight):
            return 1 - largest_symmetric_eigenvalue(at_least_float32(self.channel_weight()))
        if c.shape[1] < self.state_dim:
            return self.monotonicity_lower_bound()
        return self.margin + with_cpu_fallback(torch.linalg.svdvals, c)[-1] ** 2

    def _inject(self, inputs: Tensor) -> Tensor:
        check_features("inputs", inputs, self.source)
        return self.source(inputs)

    def _channels(self) -> Dense | LowRank:
        """W as a linear map. Its factors have 3·rank columns, and each is applied twice."""
        is_thin = self.operator_rank is not None and 6 * self.operator_rank < self.state_dim
        own_weight = SILVAMonotoneGraphTransition.channel_weight
        if not (is_thin and can_bypass(self.channel_weight, own_weight, traceable=True)):
            return Dense(self.channel_weight())
        left = torch.cat((-self.c_factor, self.skew_left, -self.skew_right), 1)
        right = torch.cat((self.c_factor, self.skew_right, self.skew_left), 1)
        return LowRank(1 - self.margin, left, right)
