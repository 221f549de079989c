"""Tensor, tuple and dict states as one real matrix with a row for each independent sample."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._torch import pytree
from .checks import check_shape

State = Any  # A tensor, or a tuple, list or dict of tensors.
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]

_FEW_VARIABLES = 8  # A sample this small is usually a list of quantities, each in its own unit.
_FEW_ENTRIES = 1 << 13  # Copying so few costs less than a call.
_SAFE_NORMS = (1e-12, 1e18)  # Outside this range, the squares in a float32 norm lose digits or overflow.


class Layout:
    """Packs states shaped like `state` into a (rows, size) matrix of at least float32.

    A row is cut into blocks, and the solver judges each block at its own scale. Each part of the
    state is a block, and so is each row or node of a part that the map couples.

    Args:
        batch_dims: Leading axes that hold independent samples.
        sample_index: The sample of each index of the first axis, where several belong together.
        opaque: The map is a user's, so nothing is known about the scales within a sample.

    Attributes:
        eps: The coarsest precision among the parts.
        block_eps: The precision of each block.
        infinite: Packed values of the entries that stay infinite, and zero elsewhere. The matrix
            holds zeros in their place.
    """

    def __init__(
        self, state: State, batch_dims: int, sample_index: Tensor | None = None, opaque: bool = False
    ) -> None:
        self._tree: Any = None
        parts = [state]
        if not isinstance(state, Tensor):
            parts, self._tree = pytree.tree_flatten(state)
        batch_dims = batch_dims if sample_index is None else 1
        _check_parts(state, parts, batch_dims)
        self._is_tuple = type(state) is tuple and all(isinstance(part, Tensor) for part in state)
        self._shapes = [tuple(part.shape) for part in parts]  # An export's loop cannot capture a Size.
        self._dtypes = [part.dtype for part in parts]
        self._sizes = [math.prod(part.shape[batch_dims:]) * (1 + part.is_complex()) for part in parts]
        opaque = opaque and sample_index is None
        self._blocks = [_count_blocks(shape[batch_dims:], batch_dims, opaque) for shape in self._shapes]
        self.batch_dims = batch_dims
        self.rows = math.prod(parts[0].shape[:batch_dims])
        self.size = sum(self._sizes)
        self.sample_index = None if sample_index is None else _checked_index(sample_index, self.rows)
        self.device = parts[0].device
        self.set_precision(self._dtypes)
        self.dtype = torch.float64 if min(self._part_eps) < 1e-10 else torch.float32
        self.infinite: Tensor | None = None
        self.is_matrix = self._tree is None and (batch_dims, state.ndim, state.dtype) == (1, 2, self.dtype)

    def set_precision(self, dtypes: Sequence[torch.dtype]) -> None:
        """Says in which dtype the map returns each part."""
        self._part_eps = [torch.finfo(dtype).eps for dtype in dtypes]
        self.eps = max(self._part_eps)

    def set_eps(self, eps: float) -> None:
        """Gives every part this precision."""
        self._part_eps = [eps] * len(self._part_eps)
        self.eps = eps

    @property
    def block_eps(self) -> Any:
        return self.eps if min(self._part_eps) == self.eps else np.repeat(self._part_eps, self._blocks)

    def pin(self, infinite: Tensor) -> None:
        """From now on, the entries at which the packed `infinite` is not zero must keep that value."""
        self.infinite = infinite
        self.is_matrix = False

    def packed(self) -> Layout:
        """The same blocks, for a map that takes and returns packed states."""
        layout = copy.copy(self)
        layout.is_matrix = True
        return layout

    def coupled(self, state: State) -> Layout:
        """The layout of `state` as one system."""
        layout = Layout(state, 0, opaque=True)
        layout.set_eps(self.eps)
        if self.infinite is not None:
            packed = layout.pack(state)
            layout.infinite = torch.where(packed.isinf(), packed, 0)
        return layout

    def with_rows(self, rows: int) -> Layout:
        """`packed`, for several copies of the batch that are stacked into `rows` rows."""
        layout = self.packed()
        layout.rows = rows
        if self.sample_index is not None and self.rows:
            copies = torch.arange(rows // self.rows, device=self.device)[:, None]
            layout.sample_index = (self.sample_index + copies * (self.sample_index.max() + 1)).flatten()
        return layout

    def parts(self, state: State) -> list[Tensor]:
        if self._is_tuple and type(state) is tuple:  # Quicker than the general tree.
            return list(state)
        return [state] if self._tree is None else self._tree.flatten_up_to(state)

    def join(self, parts: Sequence[Tensor]) -> State:
        if self._is_tuple:
            return tuple(parts)
        return parts[0] if self._tree is None else pytree.tree_unflatten(parts, self._tree)

    def check_output(self, state: State, output: State) -> None:
        """The map must return what it was given: the same structure and shapes."""
        try:
            shapes = [getattr(part, "shape", None) for part in self.parts(output)]
        except ValueError:
            shapes = []
        if shapes != self._shapes:
            raise ValueError(
                f"The map must return a state shaped like its input, {_describe(state)}; got "
                f"{_describe(output)}. Give z0 the shape of the solution, and pass has_aux=True if "
                "the map returns (z, aux)."
            )

    def pack(self, state: State) -> Tensor:
        if self.is_matrix:
            return state if state.dtype == self.dtype else state.to(self.dtype)
        pieces = [
            self._flatten(part, size, dtype)
            for part, size, dtype in zip(self.parts(state), self._sizes, self._dtypes, strict=True)
        ]
        matrix = pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
        if self.infinite is not None:
            gone_finite = (self.infinite != 0) & (matrix != self.infinite)
            matrix = matrix.masked_fill(self.infinite != 0, 0).masked_fill(gone_finite, math.nan)
        return matrix if matrix.dtype == self.dtype else matrix.to(self.dtype)

    def unpack(self, matrix: Tensor, copy: bool = False) -> State:
        """The state. With `copy`, its parts share no memory, so that each may be changed in place."""
        if self.is_matrix:
            return matrix
        if self.infinite is not None:
            matrix = torch.where(self.infinite != 0, self.infinite, matrix)
        if self._tree is None:
            return self._unflatten(matrix, self._shapes[0], self._dtypes[0])
        # The map may call `view` on a part, so each is made contiguous.
        pieces = [
            piece.clone(memory_format=torch.contiguous_format) if copy else piece.contiguous()
            for piece in matrix.split_with_sizes(self._sizes, 1)
        ]
        return self.join(list(map(self._unflatten, pieces, self._shapes, self._dtypes)))

    def on_rows(self, function: Callable[..., State], args: tuple[Any, ...]) -> Callable[[Tensor], Tensor]:
        """`function(state, *args)` from packed states to packed states."""
        return lambda rows: self.pack(function(self.unpack(rows), *args))

    def block_norms(self, *matrices: Tensor) -> Floats:
        """The norm of each block of each matrix, on the host, shaped (matrices, rows, blocks)."""
        if self._blocks != [1]:
            norms = to_host(torch.stack([self._reduce_blocks(matrix, _norm) for matrix in matrices]))
        elif matrices[0].numel() < _FEW_ENTRIES:
            norms = to_host(torch.linalg.vector_norm(torch.stack(matrices), dim=2, keepdim=True))
        else:
            norms = to_host(torch.stack([torch.linalg.vector_norm(m, dim=1, keepdim=True) for m in matrices]))
        if _SAFE_NORMS[0] < norms[0].min() and norms.max() < _SAFE_NORMS[1]:
            return norms
        return to_host(torch.stack([self._reduce_blocks(matrix, _scaled_norm) for matrix in matrices]))

    def norms_in_graph(self, matrix: Tensor) -> Tensor:
        """The norm of each block, as a tensor."""
        return self._reduce_blocks(matrix, _norm)

    def expand_blocks(self, values: NDArray[Any]) -> Tensor:
        """Values for each block, as a tensor that broadcasts against a packed state."""
        on_device = torch.as_tensor(values, dtype=self.dtype, device=self.device)
        if values.shape[1] == 1:
            return on_device
        widths = [size // blocks for size, blocks in zip(self._sizes, self._blocks, strict=True)]
        pieces = zip(on_device.split(self._blocks, 1), widths, strict=True)
        return torch.cat([piece.repeat_interleave(width, 1) for piece, width in pieces], 1)

    def _reduce_blocks(self, matrix: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        if self._tree is None:
            return reduce(matrix.unflatten(1, (self._blocks[0], -1)))
        pieces = zip(matrix.split_with_sizes(self._sizes, 1), self._blocks, strict=True)
        return torch.cat([reduce(piece.unflatten(1, (blocks, -1))) for piece, blocks in pieces if blocks], 1)

    def _flatten(self, part: Tensor, size: int, dtype: torch.dtype) -> Tensor:
        rows = part.shape[0] if self.batch_dims == 1 else self.rows
        if dtype.is_complex:
            part = torch.view_as_real(part.to(dtype).resolve_conj())
        return part.reshape(rows, size)

    def _unflatten(self, piece: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.batch_dims == 1:  # Finished rows may have left.
            shape = (piece.shape[0], *shape[1:])
        if dtype.is_complex:
            return torch.complex(*piece.reshape(*shape, 2).unbind(-1)).to(dtype)
        part = piece.reshape(shape)
        return part if dtype == self.dtype else part.to(dtype)


def to_host(values: Tensor) -> Floats:
    return values.detach().cpu().numpy().astype(np.float64)


def _norm(blocks: Tensor) -> Tensor:
    return torch.linalg.vector_norm(blocks, dim=2)


def _scaled_norm(blocks: Tensor) -> Tensor:
    scale = blocks.abs().amax(2).clamp_min(torch.finfo(blocks.dtype).tiny)
    return torch.where(scale.isinf(), scale, _norm(blocks / scale[..., None]) * scale)


def _count_blocks(shape: tuple[int, ...], batch_dims: int, opaque: bool) -> int:
    """Into how many blocks one sample's part of this shape is cut."""
    if torch.compiler.is_exporting() and not all(type(size) is int for size in shape):
        return 1  # A loop cannot capture a symbolic count.
    entries = math.prod(shape)
    if entries == 0 or (opaque and entries <= _FEW_VARIABLES):
        return entries
    has_rows = len(shape) > 0 if batch_dims == 0 else opaque and len(shape) == 2
    return shape[0] if has_rows else 1


def _describe(state: State) -> str:
    return str(
        pytree.tree_map(lambda x: tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__, state)
    )


def _check_parts(state: State, parts: list[Any], batch_dims: int) -> None:
    if not parts or not all(
        isinstance(p, Tensor) and (p.is_floating_point() or p.is_complex()) for p in parts
    ):
        got = [part.dtype if isinstance(part, Tensor) else type(part).__name__ for part in parts]
        raise TypeError(
            f"A state must be a floating-point or complex tensor, or a tuple or dict of them; got {got}."
        )
    batch = parts[0].shape[:batch_dims]
    if any(part.ndim < batch_dims or part.shape[:batch_dims] != batch for part in parts):
        raise ValueError(
            f"With batch_dims (or anderson_batch_dims) of {batch_dims}, every part of the state must start "
            f"with the same {batch_dims} axes; got shapes {_describe(state)}. Pass batch_dims=0 to solve "
            "the state as one system."
        )


def _checked_index(sample_index: Tensor, rows: int) -> Tensor:
    check_shape("sample_index", sample_index, rows)
    if sample_index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"sample_index must hold integers; got {sample_index.dtype}.")
    if rows and sample_index.min() < 0:
        raise ValueError(f"sample_index must not be negative; got {int(sample_index.min())}.")
    return sample_index.long()
