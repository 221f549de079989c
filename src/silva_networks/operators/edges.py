"""Reads each form in which a graph may be given into a checked list of edges."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch.graphs import to_coo
from .._torch.modes import assert_in_graph, is_exporting, is_transformed, largest, unwrapped
from ..solvers.checks import check_counts, check_shape
from .linear import at_least_float32


def refuse(bad: Tensor, message: str) -> None:
    """Raise `ValueError` if any of `bad` is true. An exported program checks when it runs."""
    if is_exporting():
        assert_in_graph(~bad.any(), message)
    elif largest(bad.any()):
        raise ValueError(message)


def read_edges(
    graph: Tensor, num_nodes: int | None, edge_weight: Tensor | None
) -> tuple[bool, int, Tensor, Tensor | None]:
    """Whether `graph` is an edge list; the number of nodes; the edges; and their weights, if any."""
    if not isinstance(graph, Tensor):
        raise TypeError(
            f"The graph must be an edge_index, a square matrix or a SILVAGraph; got {type(graph).__name__}."
        )
    if num_nodes is not None and not isinstance(num_nodes, torch.SymInt):
        check_counts(0, num_nodes=num_nodes)
    has_indices = graph.layout == torch.strided and graph.dtype in (torch.int32, torch.int64)
    # Square integers are an adjacency matrix, except that 2 × 2 ones are two edges.
    if has_indices and not (graph.ndim == 2 and graph.shape[0] == graph.shape[1] != 2):
        num_nodes = _count_nodes(graph, num_nodes)
        weights = None if edge_weight is None else read_values("edge_weight", edge_weight, graph.shape[1])
        return True, num_nodes, graph, weights
    _check_matrix(graph, num_nodes, edge_weight)
    return False, len(graph), *_matrix_entries(graph)


def read_values(name: str, per_edge: Tensor, count: int) -> Tensor:
    """One finite number for each of `count` edges."""
    if isinstance(per_edge, Tensor) and per_edge.shape[1:] == (1,):
        per_edge = per_edge[:, 0]
    check_shape(name, per_edge, count)
    per_edge = at_least_float32(per_edge)
    refuse(~per_edge.detach().sum().isfinite(), f"{name} must be finite; got NaN or infinity.")
    return per_edge


def _count_nodes(edge_index: Tensor, num_nodes: int | None) -> int:
    check_shape("edge_index", edge_index, 2, "edges")
    if is_exporting() and num_nodes is not None:
        refuse((edge_index < 0) | (edge_index >= num_nodes), "edge_index must name nodes that exist.")
        return num_nodes
    low, high = map(int, unwrapped(edge_index).aminmax()) if edge_index.numel() else (0, -1)
    num_nodes = high + 1 if num_nodes is None else num_nodes
    if low < 0 or high >= num_nodes:
        raise ValueError(
            f"edge_index must name nodes from 0 to {num_nodes - 1}; got {low if low < 0 else high}."
        )
    if edge_index.shape[1] + num_nodes >= 2**31:
        raise ValueError("A graph must have fewer than 2³¹ nodes and edges together; split it up.")
    return num_nodes


def _check_matrix(matrix: Tensor, num_nodes: int | None, edge_weight: Tensor | None) -> None:
    size = matrix.shape[0] if num_nodes is None and matrix.ndim else num_nodes
    if matrix.shape != (size, size):
        raise ValueError(
            f"An adjacency matrix must have shape ({size}, {size}), and an edge_index must be int32 or "
            f"int64; got {tuple(matrix.shape)} of {matrix.dtype}."
        )
    if edge_weight is not None:
        raise ValueError("edge_weight goes with an edge_index; an adjacency matrix has its own weights.")


def _matrix_entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix's edges and weights. The zeros of a dense matrix count if they may need a derivative."""
    if matrix.layout != torch.strided:
        edges, weights = _sparse_entries(matrix)
    elif matrix.requires_grad or is_transformed():
        nodes = torch.arange(len(matrix), device=matrix.device)
        edges = torch.cartesian_prod(nodes, nodes).T
        weights = matrix.flatten()
    else:
        edges = matrix.nonzero().T
        weights = matrix[edges[0], edges[1]]
    return edges, read_values("The graph's entries", weights, edges.shape[1])


def _sparse_entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    if is_exporting():
        raise NotImplementedError("A sparse matrix cannot be exported; give SILVAGraph(matrix) in its place.")
    entries = to_coo(matrix).coalesce()
    return entries.indices(), entries.values()
