"""Memory for states so large that each would get fresh pages, which cost as much as a step."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._torch.modes import is_transformed

_LARGE_BYTES = 1 << 25  # From this size the C allocator maps fresh pages for every tensor.
_SPARE_BUFFERS = 4

# By size, the buffers whose tensors have been freed. They are kept only while another of that size is in use.
_spare: weakref.WeakValueDictionary[int, deque[NDArray[Any]]] = weakref.WeakValueDictionary()


def is_large(z: Tensor) -> bool:
    """Whether a result shaped like the matrix `z` should be written into `large_empty`."""
    if torch.compiler.is_compiling() or z.nbytes < _LARGE_BYTES or is_transformed():
        return False
    return z.ndim == 2 and z.is_cpu and z.dtype == torch.float32 and not torch.is_grad_enabled()


def large_empty(rows: int, columns: int) -> Tensor:
    """An uninitialised float32 matrix in reused memory, or else in huge pages, which NumPy asks for."""
    size = rows * columns
    spare = _spare.setdefault(size, deque(maxlen=_SPARE_BUFFERS))
    try:
        buffer = spare.pop()
    except IndexError:
        buffer = np.empty(size + 16, np.float32)
    skip = -buffer.ctypes.data % 64 // 4  # A row that starts on a cache line is gathered in fewer reads.
    matrix = buffer[skip : skip + size].reshape(rows, columns)
    weakref.finalize(matrix, spare.append, buffer)  # The tensor's storage holds the only reference.
    return torch.from_numpy(matrix)


def difference(left: Tensor, right: Tensor) -> Tensor:
    """left − right, for two packed states."""
    return torch.sub(left, right, out=large_empty(*left.shape)) if is_large(left) else left - right
