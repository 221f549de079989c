"""The one graph operator: P with P[destination, source] = weight, so that PZ gathers incoming messages."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._torch.modes import full_precision, largest, uncompiled
from ..solvers.checks import check_choice, check_shape
from ..solvers.config import SolverConfig
from ..solvers.problem import Problem
from .edges import matrix_entries, read_edges, read_values
from .layer import Activation, layer_problem
from .linear import LinearMap, probe
from .memo import Memo, converted
from .memory import check_fits
from .pooling import pool
from .sparse import Kernel, Pattern, add_up, by_blocks, row_blocks

Derived = TypeVar("Derived")

NORMALIZATIONS = ("symmetric", "row", "none")

_POWER_STEPS = 12


class SILVAGraph(LinearMap):
    """A graph, validated and converted once. Every graph model takes one in place of its tensors.

    `graph(z)` sums, at each node, the weighted rows of `z` along its incoming edges. Duplicate edges
    add up. Gradients reach the weights; memory is linear in nodes and edges.

    Args:
        graph: An int32 or int64 `edge_index` of shape (2, edges), sources in row 0; or a dense, COO
            or CSR matrix whose entry [i, j] is the weight of the edge from i to j.
        num_nodes: Needed only if the last nodes of an `edge_index` have no edge.
        edge_weight: One weight for each column of an `edge_index`. Weights that require a gradient
            are read again at each forward pass; others are copied now.

    Attributes:
        from_edges: Whether it was given as an edge list.
        values: P's entries, at the positions of `pattern`, which always include the diagonal.
    """

    @uncompiled
    def __init__(
        self, graph: Tensor, num_nodes: int | None = None, edge_weight: Tensor | None = None
    ) -> None:
        self._transposed = False
        with torch.inference_mode(False):
            self.from_edges, self.num_nodes, edges, weights = read_edges(graph, num_nodes, edge_weight)
            self.pattern, self._slots, self._diagonal = Pattern.of(self.num_nodes, edges[1], edges[0])
            self._counts = self.accumulate(torch.ones_like(self._slots, dtype=torch.float32))
            self._set(self._counts if weights is None else self.accumulate(weights))
        given = edge_weight if self.from_edges else graph
        self._learned = given if given is not None and given.requires_grad else None

    @staticmethod
    @uncompiled
    def of(graph: Tensor | SILVAGraph, like: Tensor, edge_weight: Tensor | None = None) -> SILVAGraph:
        """Any accepted form, for one forward pass on the node features `like`."""
        nodes = like.shape[0]
        if not isinstance(graph, SILVAGraph):
            graph = converted(graph, partial(SILVAGraph, graph, nodes), nodes)
        if nodes != graph.num_nodes:
            raise ValueError(
                f"The graph has {graph.num_nodes} nodes but the features have {nodes} rows. "
                "If its last nodes have no edge, build it with num_nodes."
            )
        given = graph._learned if edge_weight is None else edge_weight
        return (graph if given is None else graph._weighted(given))._for(like)

    def _weighted(self, given: Tensor) -> SILVAGraph:
        """The same edges, with weights read from an `edge_weight` or from the matrix being learned."""
        if self.from_edges:
            weights = read_values("edge_weight", given, self.num_edges)
        elif given is self._learned:
            weights = matrix_entries(given)[1]
        else:
            raise ValueError("edge_weight goes with an edge_index; this graph has its own weights.")
        weights = weights.to(self.values.device)
        return self.derive("weighted", lambda: self.with_values(self.accumulate(weights)), weights)

    @property
    def num_edges(self) -> int:
        return self._slots.shape[0]

    def _set(self, values: Tensor) -> None:
        self.values, self._kernel, self._derived = values, Kernel(self.pattern, values), Memo()
        self._radius: float | None = None
        self._learned = None

    def to(self, device: torch.device | str) -> SILVAGraph:
        """The same graph on `device`."""

        def moved() -> SILVAGraph:
            other, pattern = copy.copy(self), self.pattern
            other.pattern = Pattern(pattern.size, pattern.rows.to(device), pattern.columns.to(device))
            for name in ("_slots", "_diagonal", "_counts"):
                setattr(other, name, getattr(self, name).to(device))
            other._set(self.values.to(device))
            other._radius, other._learned = self._radius, self._learned
            return other

        target = torch.empty(0, device=device).device
        return self if target == self.values.device else self.derive(target, moved)

    def _for(self, like: Tensor) -> SILVAGraph:
        if like.device != self.values.device:
            raise ValueError(
                f"The graph is on {self.values.device} but the features are on {like.device}. "
                "Move it with .to(device)."
            )
        dtype = torch.promote_types(like.dtype, torch.float32)  # Sparse products have no half precision.
        if dtype == self.values.dtype:
            return self
        return self.derive(dtype, lambda: self.with_values(self.values.to(dtype)))

    def accumulate(self, per_edge: Tensor) -> Tensor:
        """Values for `with_values` from one number an edge, in the order given."""
        return add_up(per_edge, self._slots, self.pattern.rows.shape[0])

    def with_values(self, values: Tensor, diagonal: Tensor | float | None = None) -> SILVAGraph:
        """The matrix with these entries, and `diagonal` added, on the same pattern."""
        if diagonal is not None:
            diagonal = torch.as_tensor(diagonal, dtype=values.dtype, device=values.device)
            values = values.index_add(0, self._diagonal, diagonal.expand(self.num_nodes))
        other = copy.copy(self)
        other._set(values)
        return other

    def derive(self, key: Hashable, build: Callable[[], Derived], *given: object) -> Derived:
        """`build()`, which is kept under `key` while the weights are constant and `given` is the same."""
        if self.values.requires_grad:
            return build()
        return self._derived.recall((key, self._transposed), build, *given)

    @uncompiled
    def normalized(self, normalization: str = "symmetric", self_loops: bool = True) -> SILVAGraph:
        """D^-½ P D^-½ (`symmetric`), D⁻¹P (`row`) or P itself (`none`, which adds no loops).

        D holds each node's incoming absolute weight, or 1 where that is 0. `self_loops` first gives a
        loop of weight 1 to each node that has none.
        """
        check_choice("normalization", normalization, NORMALIZATIONS)
        if normalization == "none":
            return self
        return self.derive((normalization, self_loops), lambda: self._normalize(normalization, self_loops))

    def _normalize(self, normalization: str, self_loops: bool) -> SILVAGraph:
        values, (rows, columns) = self.values, self.ends
        if self_loops:
            missing = values.index_select(0, self._diagonal) == 0
            values = values.index_add(0, self._diagonal, missing.to(values.dtype))
        degree = self.incoming(values.abs())
        degree = torch.where(degree > 0, degree, 1)
        if normalization == "row":
            values = values / degree.index_select(0, rows)
        else:
            root = degree.rsqrt()
            values = values * (root.index_select(0, rows) * root.index_select(0, columns))
        graph = self.with_values(values)
        graph._radius, graph.from_edges = 1.0, False
        return graph

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        """Each entry's destination and source."""
        rows, columns = self.pattern.rows, self.pattern.columns
        return (columns, rows) if self._transposed else (rows, columns)

    def incoming(self, values: Tensor) -> Tensor:
        """Each node's sum over its incoming entries."""
        return add_up(values, self.ends[0], self.num_nodes)

    def sample(self, receivers: Tensor, senders: Tensor) -> Tensor:
        """For each entry, its destination's row of `receivers` times its source's row of `senders`."""
        pair = (senders, receivers) if self._transposed else (receivers, senders)
        return self.pattern.sample(*(rows.to(self.values.dtype) for rows in pair))

    def in_degree(self) -> Tensor:
        """How many edges reach each node: duplicates count, and the zeros of a matrix do not."""
        return self.incoming(self._counts if self.from_edges else (self.values != 0).float())

    @uncompiled
    def __call__(self, z: Tensor) -> Tensor:
        if z.ndim != 2 or z.shape[0] != self.num_nodes:
            check_shape("The state", z, self.num_nodes, "channels")
        if z.dtype == self.values.dtype:
            return self._kernel.multiply(self.values, z, self._transposed)
        graph = self._for(z)
        return graph(z.to(graph.values.dtype)).to(z.dtype)

    @property
    def kernel(self) -> Kernel:
        """For products without autograd, in the graph's own dtype."""
        return self._kernel.transpose if self._transposed else self._kernel

    @property
    def T(self) -> SILVAGraph:
        """The graph with its edges reversed."""
        other = copy.copy(self)
        other._transposed = not self._transposed
        return other

    def to_dense(self) -> Tensor:
        """P, so the transpose of the adjacency matrix. It has num_nodes² entries."""
        size = self.num_nodes**2 * self.values.element_size()
        check_fits(f"A dense matrix of {self.num_nodes} nodes", size, self.values.device, "Keep it sparse.")
        matrix = self.pattern.dense(self.values)
        return matrix.T if self._transposed else matrix

    def is_symmetric(self) -> bool:
        """Whether every edge has a reverse of the same weight, to rounding."""
        return self.num_nodes == 0 or self.derive("symmetric", self._equals_transpose)

    @torch.no_grad()
    def _equals_transpose(self) -> bool:
        """P and Pᵀ agree on a random vector. This needs no search for each edge's reverse."""
        values, x = self.values, probe(self.values[self._diagonal, None])
        rounding = 8 * torch.finfo(values.dtype).eps * self.with_values(values.abs())(x.abs())
        with full_precision(x.device):
            return largest((self(x) - self.T(x)).abs() - rounding) <= 0

    def radius_bound(self, batch: Tensor | None = None, steps: int = _POWER_STEPS) -> Tensor:
        """An upper bound on the spectral radius of |P|, and so of P; more `steps` tighten it.

        With `batch`, each node gets the bound of its own graph. It is differentiable.
        """
        if self._radius is not None or self.num_nodes == 0:
            return self.values.new_full(() if batch is None else batch.shape, self._radius or 0.0)
        bound = self.derive(("radius", steps), lambda: self._perron(self._absolute(), batch, steps), batch)
        return bound.clone()

    def norm_bound(self, steps: int = _POWER_STEPS) -> Tensor:
        """An upper bound on ‖P‖₂."""
        if self.is_symmetric():
            return self.radius_bound(steps=steps)
        absolute = self._absolute()
        return self._perron(lambda x: absolute.T(absolute(x)), None, steps).sqrt()

    def _absolute(self) -> SILVAGraph:
        return self.derive("absolute", lambda: self.with_values(self.values.abs().double()))

    def _perron(self, product: Callable[[Tensor], Tensor], batch: Tensor | None, steps: int) -> Tensor:
        """Collatz and Wielandt: max(Mx / x) bounds the radius of a nonnegative M for any positive x."""

        def peak(x: Tensor) -> Tensor:
            if batch is None:
                return torch.stack([column.amax() for column in x.T])[None]
            return pool(x, batch, "max").index_select(0, batch)

        # These starts are exact for row and for symmetric normalisations of unweighted graphs.
        counts = self.incoming((self.values != 0).double())
        x = torch.stack((torch.ones_like(counts), counts.clamp_min(1).sqrt()), 1)
        image = product(x)
        bound = peak(image / x)
        for _ in range(steps):  # Averaging with x keeps it positive, and settles bipartite graphs.
            x = (image / bound.clamp_min(1e-30) + x / 2).clamp_min(1e-100) / 1.5
            image = product(x)
            bound = peak(image / x)
        bound = bound.amin(1).to(self.values.dtype)
        return bound[0] if batch is None else bound


Graph = Tensor | SILVAGraph


def check_features(name: str, x: Tensor, source: object = None) -> None:
    """One row a node, as wide as `source` needs if that is linear."""
    check_shape(name, x, "nodes", source.in_features if isinstance(source, nn.Linear) else "features")


class Propagation(LinearMap):
    """Z ↦ PᵐZWᵀ: `hops` products with a graph along the nodes, and a linear map along the channels."""

    def __init__(self, graph: SILVAGraph, channels: LinearMap, hops: int = 1) -> None:
        self.graph, self.channels, self.hops, self.trusted = graph, channels, hops, channels.trusted

    def __call__(self, z: Tensor) -> Tensor:
        return self._spread(self.channels(z), self.hops)

    def affine(self, z: Tensor, offset: Tensor) -> Tensor:
        if not self.trusted:
            return self(z) + offset
        # With P first, W's gradient needs no graph product, and a block is finished while in the cache.
        if len(row_blocks(z)) == 1:
            return self.channels.affine(self._spread(z, self.hops), offset)
        z, product = self._spread(z, self.hops - 1), self.graph._for(z).kernel.times
        return by_blocks(z, lambda z, rows: self.channels.affine(product(z, rows), offset[rows]))

    def _spread(self, z: Tensor, hops: int) -> Tensor:
        for _ in range(hops):
            z = self.graph(z)
        return z

    @property
    def T(self) -> Propagation:
        return Propagation(self.graph.T, self.channels.T, self.hops)


def graph_problem(
    weight: LinearMap, activation: Activation, offset: Tensor, z0: Tensor | None, config: SolverConfig
) -> Problem:
    """Z = activation(weight(Z) + offset) as one system, whose steps are too cheap to need a history."""
    if z0 is None and config.max_iter is None and not config.indexing:  # Else steps are counted from zero.
        z0 = activation(offset.detach().clone())
    return replace(layer_problem(weight, activation, offset, z0, 0), cost="cheap")
