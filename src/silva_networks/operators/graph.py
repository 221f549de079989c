"""The one graph operator: P with P[destination, source] = weight, so that PZ gathers incoming messages."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace
from operator import attrgetter, methodcaller
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._torch.modes import full_precision, largest, uncompiled
from ..solvers.checks import check_choice, check_shape
from ..solvers.problem import Problem
from .edges import read_edges, read_values
from .layer import Activation, layer_problem
from .linear import LinearMap, probe
from .memo import Memo, converted
from .memory import check_fits
from .pooling import check_batch
from .radius import perron_bound
from .sparse import Kernel, Pattern, add_up, by_blocks, row_blocks

Derived = TypeVar("Derived")

NORMALIZATIONS = ("symmetric", "row", "none")

_POWER_STEPS = 12


class _Recipe(NamedTuple):
    """How to rebuild a graph from the current values of its learned weights."""

    weights: Tensor
    edges: SILVAGraph | None  # None if `weights` is a whole matrix.
    steps: tuple[Callable[[SILVAGraph], SILVAGraph], ...] = ()  # Normalisations and reversals since.


class SILVAGraph(LinearMap):
    """A graph, validated and converted once. Every graph model takes one in place of its tensors.

    `graph(z)` is PZ: at each node, the weighted sum of the rows of `z` along its incoming edges.
    Duplicate edges add up. Memory is linear in the nodes and edges.

    Weights that are an `nn.Parameter` or require a gradient are read again at each use, also by the
    graphs that `normalized`, `T` and `to` return, and receive gradients. Other weights are copied.

    Args:
        graph: An int32 or int64 `edge_index` of shape (2, edges), with the sources in row 0. Or a
            dense, COO or CSR matrix whose entry [i, j] is the weight of the edge from i to j.
        num_nodes: Needed only if the last nodes of an `edge_index` have no edge.
        edge_weight: Shape (edges,): a weight for each column of an `edge_index`. By default 1.

    Attributes:
        num_nodes: The number of nodes.
        from_edges: Whether it is an edge list, and not a matrix or a normalised graph.

    Raises:
        ValueError: A shape is wrong, an index is out of range, or a weight is not finite.

    Examples:
        >>> graph = SILVAGraph(torch.tensor([[0, 1], [2, 2]]), edge_weight=torch.tensor([1.0, 3.0]))
        >>> graph(torch.ones(3, 1)).flatten()
        tensor([0., 0., 4.])
    """

    _recipe: _Recipe | None

    @uncompiled
    def __init__(
        self, graph: Tensor, num_nodes: int | None = None, edge_weight: Tensor | None = None
    ) -> None:
        self._read(graph, num_nodes, edge_weight)
        weights = edge_weight if self.from_edges else graph
        if weights is not None and (weights.requires_grad or isinstance(weights, nn.Parameter)):
            self._set(self._values.detach())
            self._recipe = _Recipe(weights, self.with_values(self._counts) if self.from_edges else None)

    def _read(self, graph: Tensor, num_nodes: int | None, edge_weight: Tensor | None) -> SILVAGraph:
        self._transposed = False
        with torch.inference_mode(False):
            self.from_edges, self.num_nodes, edges, weights = read_edges(graph, num_nodes, edge_weight)
            self.pattern, self._entries, self._diagonal = Pattern.of(self.num_nodes, edges[1], edges[0])
            self._counts = self.accumulate(torch.ones_like(self._entries, dtype=torch.float32))
            self._set(self._counts if weights is None else self.accumulate(weights))
        return self

    def _set(self, values: Tensor) -> None:
        self._values = values
        self._kernel = Kernel(self.pattern, values)
        self._derived = Memo()
        self._radius: float | None = None
        self._recipe = None

    @staticmethod
    @uncompiled
    def of(graph: Tensor | SILVAGraph, like: Tensor, edge_weight: Tensor | None = None) -> SILVAGraph:
        """Any form of a graph with its weights as they are now, for one pass over the features `like`."""
        nodes = like.shape[0]
        if not isinstance(graph, SILVAGraph):
            graph = _convert(graph, nodes)
        if nodes != graph.num_nodes:
            raise ValueError(
                f"The graph has {graph.num_nodes} nodes but the features have {nodes} rows. "
                "If its last nodes have no edge, build it with num_nodes."
            )
        graph = graph._current() if edge_weight is None else graph._weighted(edge_weight)
        return graph._cast_for(like)

    def _current(self) -> SILVAGraph:
        """This graph with its learned weights, if it has any, fixed at their current values."""
        if (recipe := self._recipe) is None:
            return self
        if recipe.edges is None:
            graph = _convert(recipe.weights, self.num_nodes).to(self._values.device)
        else:
            graph = recipe.edges._weighted(recipe.weights)
        for step in recipe.steps:
            graph = step(graph)
        return graph

    def _then(self, recipe: _Recipe, step: Callable[[SILVAGraph], SILVAGraph]) -> SILVAGraph:
        """`step(self)` for a learned graph. The result follows the learned weights too."""
        graph = step(self.with_values(self._values))
        graph._recipe = recipe._replace(steps=(*recipe.steps, step))
        return graph

    def _weighted(self, edge_weight: Tensor) -> SILVAGraph:
        if not self.from_edges:
            raise ValueError("edge_weight goes with an edge_index; this graph has its own weights.")
        weights = read_values("edge_weight", edge_weight, self.num_edges).to(self._values.device)
        return self.derive("weighted", lambda: self.with_values(self.accumulate(weights)), weights)

    def _cast_for(self, like: Tensor) -> SILVAGraph:
        if like.device != self._values.device:
            raise ValueError(
                f"The graph is on {self._values.device} but the features are on {like.device}. "
                "Move it with .to(device)."
            )
        dtype = torch.promote_types(like.dtype, torch.float32)  # Sparse products have no half precision.
        if dtype == self._values.dtype:
            return self
        return self.derive(dtype, lambda: self.with_values(self._values.to(dtype)))

    @uncompiled
    def __call__(self, z: Tensor) -> Tensor:
        """PZ, for `z` of shape (nodes, channels)."""
        if z.ndim != 2 or z.shape[0] != self.num_nodes:
            check_shape("The state", z, self.num_nodes, "channels")
        if z.dtype == self._values.dtype and self._recipe is None:
            return self._kernel.multiply(self._values, z, self._transposed)
        graph = self._current()._cast_for(z)
        return graph(z.to(graph._values.dtype)).to(z.dtype)

    @property
    def num_edges(self) -> int:
        """The number of edges as they were given, with duplicates."""
        return self._entries.shape[0]

    @property
    def T(self) -> SILVAGraph:
        """The graph with its edges reversed."""
        if self._recipe is not None:
            return self._then(self._recipe, attrgetter("T"))
        other = copy.copy(self)
        other._transposed = not self._transposed
        return other

    def to(self, device: torch.device | str) -> SILVAGraph:
        """The same graph on `device`."""

        def move() -> SILVAGraph:
            other = copy.copy(self)
            pattern = self.pattern
            other.pattern = Pattern(pattern.size, pattern.rows.to(device), pattern.columns.to(device))
            for name in ("_entries", "_diagonal", "_counts"):
                setattr(other, name, getattr(self, name).to(device))
            other._set(self._values.to(device))
            other._radius = self._radius
            if (recipe := self._recipe) is not None:
                other._recipe = recipe._replace(edges=recipe.edges and recipe.edges.to(device))
            return other

        target = torch.empty(0, device=device).device
        return self if target == self._values.device else self.derive(target, move)

    @uncompiled
    def normalized(self, normalization: str = "symmetric", self_loops: bool = True) -> SILVAGraph:
        """The graph scaled by D, which holds each node's incoming absolute weight, or 1 where that is 0.

        Args:
            normalization: `symmetric` for D^-½ P D^-½, `row` for D⁻¹P, or `none` for P with no loops added.
            self_loops: Whether to first give a loop of weight 1 to each node that has none.
        """
        check_choice("normalization", normalization, NORMALIZATIONS)
        if normalization == "none":
            return self
        if self._recipe is not None:
            return self._then(self._recipe, methodcaller("normalized", normalization, self_loops))
        return self.derive((normalization, self_loops), lambda: self._normalize(normalization, self_loops))

    def _normalize(self, normalization: str, self_loops: bool) -> SILVAGraph:
        values = self._values
        destinations, sources = self.ends
        if self_loops:
            missing = values.index_select(0, self._diagonal) == 0
            values = values.index_add(0, self._diagonal, missing.to(values.dtype))
        degree = self.incoming(values.abs())
        degree = torch.where(degree > 0, degree, 1)
        if normalization == "row":
            values = values / degree.index_select(0, destinations)
        else:
            root = degree.rsqrt()
            values = values * (root.index_select(0, destinations) * root.index_select(0, sources))
        graph = self.with_values(values)
        graph._radius = 1.0
        graph.from_edges = False
        return graph

    def in_degree(self) -> Tensor:
        """How many edges reach each node: duplicates count, and the zeros of a matrix do not."""
        graph = self._current()
        return graph.incoming(graph._counts if graph.from_edges else (graph._values != 0).float())

    def to_dense(self) -> Tensor:
        """P, which is the transpose of the adjacency matrix. Raises `MemoryError` if it cannot fit."""
        graph = self._current()
        size = self.num_nodes**2 * graph._values.element_size()
        check_fits(f"A dense matrix of {self.num_nodes} nodes", size, self._values.device, "Keep it sparse.")
        matrix = graph.pattern.dense(graph._values)
        return matrix.T if self._transposed else matrix

    def is_symmetric(self) -> bool:
        """Whether every edge has a reverse of the same weight, to rounding."""
        graph = self._current()
        return graph.num_nodes == 0 or graph.derive("symmetric", lambda: not largest(graph.directed_nodes()))

    @torch.no_grad()
    def directed_nodes(self) -> Tensor:
        """Shape (nodes,): whether each node has an edge that lacks a reverse of the same weight."""
        # Comparing P and Pᵀ on a random vector needs no search for each edge's reverse.
        graph = self._current()
        values = graph._values
        x = probe(values[graph._diagonal, None])
        rounding = 8 * torch.finfo(values.dtype).eps * graph.with_values(values.abs())(x.abs())
        with full_precision(x.device):
            return ((graph(x) - graph.T(x)).abs() > rounding)[:, 0]

    def radius_bound(self, batch: Tensor | None = None, steps: int = _POWER_STEPS) -> Tensor:
        """A differentiable upper bound on the spectral radius of |P|, and so of P.

        Args:
            batch: Shape (nodes,): each node's graph. With it, each node gets its own graph's bound.
            steps: More of them tighten the bound.
        """
        graph = self._current()
        if graph._radius is not None or graph.num_nodes == 0:
            return graph._values.new_full(() if batch is None else batch.shape, graph._radius or 0.0)
        return graph.derive(("radius", steps), lambda: graph._bound(batch, steps), batch).clone()

    def norm_bound(self, steps: int = _POWER_STEPS) -> Tensor:
        """An upper bound on ‖P‖₂. More `steps` tighten it."""
        graph = self._current()
        if graph.is_symmetric():
            return graph.radius_bound(steps=steps)
        return graph._bound(None, steps, gram=True).sqrt()

    def _bound(self, batch: Tensor | None, steps: int, gram: bool = False) -> Tensor:
        """Bounds the radius of |P|, or with `gram` that of |P|ᵀ|P|, in float64."""
        device = "cpu" if self._values.is_mps else self._values.device  # MPS has no float64.
        graph = self.to(device)
        absolute = graph.derive("absolute", lambda: graph.with_values(graph._values.abs().double()))
        multiply = (lambda x: absolute.T(absolute(x))) if gram else absolute
        counts = graph.incoming((graph._values != 0).double())
        bound = perron_bound(multiply, counts, None if batch is None else batch.to(device), steps)
        return bound.to(self._values.dtype).to(self._values.device)

    # The rest is for building operators from a graph that `of` has returned.

    @property
    def values(self) -> Tensor:
        """P's entries, at the positions `ends`, which always include the diagonal."""
        return self._current()._values

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        """Each entry's destination and source."""
        pattern = self.pattern
        return (pattern.columns, pattern.rows) if self._transposed else (pattern.rows, pattern.columns)

    @property
    def kernel(self) -> Kernel:
        """For products without autograd, in the graph's own dtype."""
        kernel = self._current()._kernel
        return kernel.transpose if self._transposed else kernel

    def accumulate(self, per_edge: Tensor) -> Tensor:
        """Turns one number for each edge, in the order given, into one for each entry."""
        return add_up(per_edge, self._entries, self.pattern.rows.shape[0])

    def incoming(self, values: Tensor) -> Tensor:
        """Each node's sum of `values` over its incoming entries."""
        return add_up(values, self.ends[0], self.num_nodes)

    def sample(self, receivers: Tensor, senders: Tensor) -> Tensor:
        """For each entry, its destination's row of `receivers` times its source's row of `senders`."""
        pair = (senders, receivers) if self._transposed else (receivers, senders)
        return self.pattern.sample(*(rows.to(self._values.dtype) for rows in pair))

    def with_values(self, values: Tensor, diagonal: Tensor | float | None = None) -> SILVAGraph:
        """The matrix with these entries at the same positions, and `diagonal` added."""
        if diagonal is not None:
            diagonal = torch.as_tensor(diagonal, dtype=values.dtype, device=values.device)
            values = values.index_add(0, self._diagonal, diagonal.expand(self.num_nodes))
        other = copy.copy(self)
        other._set(values)
        return other

    def derive(self, key: Hashable, build: Callable[[], Derived], *inputs: object) -> Derived:
        """`build()`, cached under `key` while the weights are constant and `inputs` stay the same."""
        if self._values.requires_grad:
            return build()
        return self._derived.recall((key, self._transposed), build, *inputs)


Graph = Tensor | SILVAGraph


def _convert(graph: Tensor, nodes: int) -> SILVAGraph:
    """The tensor's graph as it is now. Unlike the constructor's, it does not follow later changes."""
    return converted(graph, lambda: object.__new__(SILVAGraph)._read(graph, nodes, None), nodes)


def check_features(name: str, x: Tensor, source: object = None) -> None:
    """`x` must have one row a node, as wide as `source` needs if that is linear."""
    check_shape(name, x, "nodes", source.in_features if isinstance(source, nn.Linear) else "features")


def independent_graphs(batch: Tensor | None, graph: Graph, like: Tensor) -> Tensor | None:
    """The solver's `sample_index`: `batch`, or all zeros if an edge joins two of its graphs."""
    if batch is None:
        return None
    check_batch(batch, like.shape[0])
    operator = SILVAGraph.of(graph, like)

    def checked() -> Tensor:
        destinations, sources = (batch.index_select(0, end) for end in operator.ends)
        is_joined = ((destinations != sources) & (operator.values != 0)).any()
        return torch.where(is_joined, 0, batch.long())

    return operator.derive("batch", checked, batch)


class Propagation(LinearMap):
    """Z ↦ PᵐZWᵀ: `hops` products with a graph along the nodes, and a linear map along the channels."""

    def __init__(self, graph: SILVAGraph, channels: LinearMap, hops: int = 1) -> None:
        self.graph = graph
        self.channels = channels
        self.hops = hops
        self.trusted = channels.trusted

    def __call__(self, z: Tensor) -> Tensor:
        return self._spread(self.channels(z), self.hops)

    def affine(self, z: Tensor, offset: Tensor) -> Tensor:
        if not self.trusted:
            return self(z) + offset
        # With P first, W's gradient needs no graph product, and a block is finished while in the cache.
        if len(row_blocks(z)) == 1:
            return self.channels.affine(self._spread(z, self.hops), offset)
        z = self._spread(z, self.hops - 1)
        kernel = self.graph._cast_for(z).kernel
        return by_blocks(z, lambda z, rows: self.channels.affine(kernel.times(z, rows), offset[rows]))

    def _spread(self, z: Tensor, hops: int) -> Tensor:
        for _ in range(hops):
            z = self.graph(z)
        return z

    @property
    def T(self) -> Propagation:
        return Propagation(self.graph.T, self.channels.T, self.hops)


def graph_problem(weight: LinearMap, activation: Activation, offset: Tensor, z0: Tensor | None) -> Problem:
    """Z = activation(weight(Z) + offset), with its backward product written out."""
    return replace(layer_problem(weight, activation, offset, z0, 0), cost="cheap")
