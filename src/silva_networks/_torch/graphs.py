"""What converting a graph's sparse matrix needs of PyTorch's private parts."""

from __future__ import annotations

import torch
from torch import Tensor

from .modes import unwrapped


def stored_entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A COO matrix's indices and values. The public methods insist on coalescing, which sorts."""
    return matrix._indices(), matrix._values()


def to_coo(matrix: Tensor) -> Tensor:
    """A sparse matrix in COO layout, also under `torch.func`, which cannot wrap a CSR matrix."""
    if unwrapped(matrix) is not matrix:
        return matrix
    with torch._C._DisableFuncTorch():
        return matrix.to_sparse_coo()
