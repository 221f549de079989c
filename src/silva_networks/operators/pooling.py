"""Pools nodes into graphs, for a batch of graphs stored as one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._torch.modes import is_exporting, largest, uncompiled
from ..solvers.checks import check_shape
from .edges import refuse
from .sparse import add_up

TASKS = ("node", "graph")
POOLINGS = ("mean", "sum", "max")


def check_batch(batch: Tensor | None, nodes: int) -> None:
    """`batch`, if given, must number each node's graph from 0."""
    if batch is None:
        return
    check_shape("batch", batch, nodes)
    if batch.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"batch must hold each node's graph as int32 or int64; got {batch.dtype}.")
    refuse(batch < 0, "batch must number the graphs from 0; got a negative number.")


@uncompiled
def pool(values: Tensor, batch: Tensor | None, pooling: str) -> Tensor:
    """One row a graph, from one row a node. Without `batch` there is one graph; an empty one gives 0."""
    graphs: Any = 1  # A symbol in an export.
    if batch is None or not batch.numel():
        batch = torch.zeros(values.shape[0], dtype=torch.int64, device=values.device)
    else:
        graphs = (batch.max().item() if is_exporting() else int(largest(batch))) + 1
    counts = add_up(torch.ones_like(batch), batch, graphs)[:, None]
    if pooling == "max":
        # Started from zeros, the reduction would share its gradient with them at a tie.
        lowest = values.new_full((graphs, values.shape[1]), -torch.inf)
        index = batch.long()[:, None].expand_as(values)
        return torch.where(counts > 0, lowest.scatter_reduce(0, index, values, "amax"), 0)
    total = add_up(values, batch.long(), graphs)
    return total if pooling == "sum" else total / counts.clamp_min(1)
