"""Tensor, tuple and dict states as one matrix with a row for each independent sample."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

State = Any  # A tensor, or a tuple, list or dict of tensors.


def _describe(state: State) -> str:
    return str(
        pytree.tree_map(
            lambda part: tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__,
            state,
        )
    )


class Layout:
    """Packs states shaped like `state` into a (samples, size) matrix of at least float32."""

    def __init__(self, state: State, batch_dims: int) -> None:
        self._tree: Any
        parts, self._tree = ([state], None) if isinstance(state, Tensor) else pytree.tree_flatten(state)
        if not parts or not all(isinstance(p, Tensor) and p.is_floating_point() for p in parts):
            got = [p.dtype if isinstance(p, Tensor) else type(p).__name__ for p in parts]
            raise TypeError(
                f"A state must be a real floating-point tensor, or a tuple or dict of them; got {got}."
            )
        batch = parts[0].shape[:batch_dims]
        if any(p.ndim < batch_dims or p.shape[:batch_dims] != batch for p in parts):
            raise ValueError(
                f"With anderson_batch_dims={batch_dims} every part of the state must start with the "
                f"same {batch_dims} axes; got shapes {_describe(state)}."
            )
        self._is_tuple = type(state) is tuple and all(isinstance(part, Tensor) for part in state)
        self.batch_dims = batch_dims
        self.samples = math.prod(batch)
        self.device = parts[0].device
        self._shapes = [tuple(p.shape) for p in parts]  # An export's loop cannot capture a Size.
        self._sizes = [math.prod(p.shape[batch_dims:]) for p in parts]
        self._dtypes = [p.dtype for p in parts]
        self.size = sum(self._sizes)
        self.dtype = torch.float64 if torch.float64 in self._dtypes else torch.float32
        self.eps = max(torch.finfo(dtype).eps for dtype in self._dtypes)
        self.is_matrix = self._tree is None and (batch_dims, state.ndim, state.dtype) == (1, 2, self.dtype)

    def parts(self, state: State) -> list[Tensor]:
        if self._is_tuple and type(state) is tuple:  # A tree's generality costs more than a small step.
            return list(state)
        return [state] if self._tree is None else self._tree.flatten_up_to(state)

    def join(self, parts: list[Tensor] | tuple[Tensor, ...]) -> State:
        if self._is_tuple:
            return tuple(parts)
        return parts[0] if self._tree is None else pytree.tree_unflatten(parts, self._tree)

    def check_output(self, state: State, image: State) -> None:
        """The map must return what it was given: the same structure and shapes."""
        try:
            shapes = [getattr(part, "shape", None) for part in self.parts(image)]
        except ValueError:
            shapes = []
        if shapes != self._shapes:
            raise ValueError(
                f"The map must return a state shaped like its input, {_describe(state)}; got "
                f"{_describe(image)}. Give z0 the shape of the solution."
            )

    def pack(self, state: State) -> Tensor:
        if self._tree is not None:
            rows = zip(self.parts(state), self._sizes, strict=True)
            state = torch.cat([part.reshape(self._rows(part), size) for part, size in rows], 1)
        elif not self.is_matrix:
            state = state.reshape(self._rows(state), self.size)
        return state if state.dtype == self.dtype else state.to(self.dtype)

    def unpack(self, matrix: Tensor) -> State:
        if self.is_matrix:
            return matrix
        pieces = (matrix,) if self._tree is None else matrix.split_with_sizes(self._sizes, 1)
        parts = []
        for piece, shape, dtype in zip(pieces, self._shapes, self._dtypes, strict=True):
            part = piece.reshape((piece.shape[0], *shape[1:]) if self.batch_dims == 1 else shape)
            if self._tree is not None:
                part = part.contiguous()  # The map may call view on it.
            parts.append(part if dtype == self.dtype else part.to(dtype))
        return self.join(parts)

    def on_rows(self, function: Callable[..., State], args: tuple[Any, ...]) -> Callable[[Tensor], Tensor]:
        """`function(state, *args)` from packed states to packed states."""
        return lambda rows: self.pack(function(self.unpack(rows), *args))

    def _rows(self, part: Tensor) -> int:
        return part.shape[0] if self.batch_dims == 1 else self.samples
