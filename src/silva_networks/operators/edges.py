"""From each form in which a graph may be given to a checked list of edges."""

from __future__ import annotations

import torch
from torch import Tensor

from ..solvers.checks import check_counts, check_shape


def read_edges(
    graph: Tensor, num_nodes: int | None, edge_weight: Tensor | None
) -> tuple[bool, int, Tensor, Tensor | None]:
    """Whether `graph` is an edge list; the number of nodes; the edges; and their weights, if any."""
    if not isinstance(graph, Tensor):
        raise TypeError(
            f"The graph must be an edge_index, a square matrix or a SILVAGraph; got {type(graph).__name__}."
        )
    if num_nodes is not None:
        check_counts(0, num_nodes=num_nodes)
    integers = graph.layout == torch.strided and graph.dtype in (torch.int32, torch.int64)
    if integers and not (graph.ndim == 2 and graph.shape[0] == graph.shape[1] != 2):
        return True, _count_nodes(graph, num_nodes), graph, edge_weight
    _check_matrix(graph, num_nodes, edge_weight)
    return False, len(graph), *matrix_entries(graph)


def _count_nodes(edge_index: Tensor, num_nodes: int | None) -> int:
    check_shape("edge_index", edge_index, 2, "edges")
    low, high = map(int, edge_index.aminmax()) if edge_index.numel() else (0, -1)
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


def matrix_entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix's edges and weights. The zeros of a dense matrix count if they are being learned."""
    if matrix.layout != torch.strided:
        entries = matrix.to_sparse_coo().coalesce()
        return entries.indices(), entries.values()
    edges = (torch.ones_like(matrix) if matrix.requires_grad else matrix).nonzero().T
    return edges, matrix[edges[0], edges[1]]
