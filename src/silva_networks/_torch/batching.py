"""`torch.vmap` without its handling of pytrees, which takes longer than a small function's operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor
from torch._C import _functorch
from torch._functorch.vmap import lazy_load_decompositions


def map_rows(function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> list[Tensor]:
    """`torch.vmap(function)(*inputs)`, for a function that returns a list of tensors."""
    lazy_load_decompositions()
    count = inputs[0].shape[0]
    level = _functorch._vmap_increment_nesting(count, "error")
    try:
        outputs = function(*(_functorch._add_batch_dim(tensor, 0, level) for tensor in inputs))
        return [_functorch._remove_batch_dim(output, level, count, 0) for output in outputs]
    finally:
        _functorch._vmap_decrement_nesting()
