"""From nodes to graphs, for a batch of graphs stored as one."""

from __future__ import annotations

import torch
from torch import Tensor

from ..solvers.checks import check_shape

TASKS = ("node", "graph")
POOLINGS = ("mean", "sum", "max")


def check_batch(batch: Tensor | None, nodes: int) -> None:
    if batch is None:
        return
    check_shape("batch", batch, nodes)
    if batch.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"batch must hold each node's graph as int32 or int64; got {batch.dtype}.")
    if nodes and batch.min() < 0:
        raise ValueError(f"batch must number the graphs from 0; got {int(batch.min())}.")


def pool(values: Tensor, batch: Tensor | None, pooling: str) -> Tensor:
    """One row a graph, from one row a node. Without `batch` there is one graph; an empty one gives 0."""
    if batch is None:
        batch = values.new_zeros(len(values), dtype=torch.int64)
    counts = torch.bincount(batch, minlength=1)
    pooled = values.new_zeros(len(counts), values.shape[1])
    if pooling == "max":
        # Started from zeros, the reduction would share its gradient with them at a tie.
        index, lowest = batch.long()[:, None].expand_as(values), pooled - torch.inf
        return torch.where(counts[:, None] > 0, lowest.scatter_reduce(0, index, values, "amax"), pooled)
    pooled = pooled.index_add(0, batch.long(), values)
    return pooled if pooling == "sum" else pooled / counts.clamp_min(1)[:, None]
