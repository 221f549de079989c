"""Caches of what is derived from a graph. They compare contents, so they cannot go stale."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._torch.graphs import stored_entries
from .._torch.modes import is_transformed

T = TypeVar("T")

_RECENT_TENSORS = 4  # Enough for training, validation and test graphs, and never a whole data set.
_DENSE_NODES = 2048  # A larger dense matrix is not worth a copy.
_memos = WeakIdKeyDictionary()


class cached_tensors(cached_property[T]):
    """A cached property that autograd can still use if it was first read in inference mode."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is not None and is_transformed():  # A transform's tensors must not outlive it.
            return self.func(instance)
        with torch.inference_mode(False):
            return super().__get__(instance, owner)


class Memo(dict[Hashable, Any]):
    """The last result for each key, with a copy of the inputs that it was built from."""

    def recall(self, key: Hashable, build: Callable[[], T], *inputs: object) -> T:
        """`build()`, or its last result if `inputs` need no gradient and have the same contents."""
        if is_transformed() or any(getattr(part, "requires_grad", False) for part in inputs):
            return build()
        entry = self.get(key)
        if entry is None or not all(map(_same, inputs, entry[1])):
            with torch.inference_mode(False):
                entry = build(), [part.clone() if isinstance(part, Tensor) else part for part in inputs]
            self[key] = entry
        return entry[0]


def converted(graph: Any, convert: Callable[[], T], nodes: int) -> T:
    """`convert()`, cached until the tensor `graph` changes or is freed, or a few others have come."""
    if is_transformed() or not isinstance(graph, Tensor) or graph.requires_grad:
        return convert()
    if graph.layout == torch.sparse_csr:
        contents: tuple[Tensor, ...] = (graph.crow_indices(), graph.col_indices(), graph.values())
    elif graph.is_sparse:
        contents = stored_entries(graph)
    elif graph.layout == torch.strided and graph.ndim == 2 and len(graph) <= _DENSE_NODES:
        contents = (graph,)
    else:
        return convert()
    memo = _memos.setdefault(graph, Memo())
    for reference in _memos.keyrefs()[:-_RECENT_TENSORS]:
        if (old := reference()) is not None:
            _memos.pop(old, None)
    return memo.recall("graph", convert, nodes, graph.shape, *contents)


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return (left.dtype, left.device) == (right.dtype, right.device) and torch.equal(left, right)
    return type(left) is type(right) and left == right
