"""The local and global branches that `SILVALayer` knows by name."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...operators.attention import fused_attention
from ...operators.gate import can_bypass
from ...operators.graph import Graph, Propagation, SILVAGraph, check_features
from ...operators.linear import Dense, FunctionMap, LinearMap
from ...operators.pooling import check_batch, pool
from ...solvers.checks import check_shape

Field = Callable[[Tensor], Tensor]


class Branch(nn.Module):
    """A weighted mean of the points' states, followed by a linear map of the channels."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.value = nn.Linear(dim, dim, bias=False)
        nn.init.orthogonal_(self.value.weight, gain=0.4)  # So that two branches together contract.

    def forward(
        self,
        state: Tensor,
        edge_index: Graph | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        return self.bind(state, edge_index, edge_attr, batch)(state)

    def bind(
        self, like: Tensor, edge_index: Graph | None, edge_attr: Tensor | None, batch: Tensor | None
    ) -> Field:
        """The branch on states shaped `like`, with all that does not depend on them done once."""
        raise NotImplementedError

    def _channels(self, like: Tensor) -> LinearMap:
        plain = can_bypass(self.value, nn.Linear, traceable=True) and self.value.bias is None
        return Dense(self.value.weight) if plain else FunctionMap(self.value, like, False)


class _Attention(Branch):
    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.query = nn.Linear(dim, dim, bias=False)
        self.key = nn.Linear(dim, dim, bias=False)


def _graph(like: Tensor, edge_index: Graph | None, edge_attr: Tensor | None) -> SILVAGraph:
    if edge_index is None:
        raise ValueError("A graph branch needs edge_index; call layer(x, edge_index).")
    check_features("source(x)", like)
    if edge_attr is not None and edge_attr.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"For a named branch, edge_attr must be one weight an edge; got shape {tuple(edge_attr.shape)}. "
            "Leave it out, or give a module of your own as the branch."
        )
    return SILVAGraph.of(edge_index, like, edge_attr)


def _check_points(like: Tensor, batch: Tensor | None) -> None:
    check_shape("source(x)", like, *(("...",) if batch is None else ()), "points", "channels")
    check_batch(batch, len(like))


class NeighbourMean(Branch):
    """The mean over each node's incoming edges, weighted by `edge_attr`."""

    def bind(
        self, like: Tensor, edge_index: Graph | None, edge_attr: Tensor | None, batch: Tensor | None
    ) -> Field:
        graph = _graph(like, edge_index, edge_attr).normalized("row", self_loops=False)
        return Propagation(graph, self._channels(like))


class NeighbourAttention(_Attention):
    """Dot-product attention over each node's incoming edges and itself. `edge_attr` weights the terms."""

    def bind(
        self, like: Tensor, edge_index: Graph | None, edge_attr: Tensor | None, batch: Tensor | None
    ) -> Field:
        graph = _graph(like, edge_index, edge_attr).normalized("row")
        receivers = graph.ends[0].long()
        absent = graph.values == 0

        def attend(z: Tensor) -> Tensor:
            scores = graph.sample(self.query(z) * z.shape[1] ** -0.5, self.key(z))
            scores = scores.masked_fill(absent, -torch.inf)
            top = scores.new_full((len(z),), -torch.inf).scatter_reduce(0, receivers, scores.detach(), "amax")
            weights = graph.values * (scores - top.index_select(0, receivers)).exp()
            return graph.with_values(weights).normalized("row", self_loops=False)(self.value(z))

        return attend


class GlobalMean(Branch):
    """The mean over each graph's nodes, or over the last axis but one."""

    def bind(
        self, like: Tensor, edge_index: Graph | None, edge_attr: Tensor | None, batch: Tensor | None
    ) -> Field:
        _check_points(like, batch)
        return _Mean(self._channels(like), batch)


class _Mean(LinearMap):
    def __init__(self, channels: LinearMap, batch: Tensor | None) -> None:
        self.channels = channels
        self.batch = batch
        self.trusted = channels.trusted

    def __call__(self, z: Tensor) -> Tensor:
        if self.batch is None:
            return self.channels(z.mean(-2, keepdim=True)).expand_as(z)
        return self.channels(pool(z, self.batch, "mean")).index_select(0, self.batch)

    @property
    def T(self) -> _Mean:
        return _Mean(self.channels.T, self.batch)


class GlobalAttention(_Attention):
    """Attention among each graph's nodes, or along the last axis but one. Its time is quadratic."""

    def bind(
        self, like: Tensor, edge_index: Graph | None, edge_attr: Tensor | None, batch: Tensor | None
    ) -> Field:
        _check_points(like, batch)
        if batch is None or not len(batch):
            return lambda z: self._attend(z.unsqueeze(0).flatten(0, -3), None).view(z.shape)
        # Graphs are padded to one size with copies of a node of their own, which are then masked.
        groups, counts = batch.unique(return_inverse=True, return_counts=True)[1:]
        order = groups.argsort(stable=True)
        places = torch.arange(int(counts.max()), device=batch.device)
        real = places < counts[:, None]
        members = order[(counts.cumsum(0) - counts)[:, None] + places * real].flatten()
        back = real.flatten().nonzero()[:, 0][order.argsort()]

        def attend(z: Tensor) -> Tensor:
            padded = z.index_select(0, members).unflatten(0, real.shape)
            return self._attend(padded, real[:, None, None]).flatten(0, 1).index_select(0, back)

        return attend

    def _attend(self, sets: Tensor, mask: Tensor | None) -> Tensor:
        z = sets[:, None]
        return fused_attention(self.query(z), self.key(z), self.value(z), mask)[:, 0]


NAMED_BRANCHES: dict[str, dict[str, type[Branch]]] = {
    "self_term": {},
    "local": {"graph": NeighbourMean, "graph_attention": NeighbourAttention},
    "global_term": {"mean": GlobalMean, "attention": GlobalAttention},
}
