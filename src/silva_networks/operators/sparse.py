"""Square sparse matrices: a pattern, products that are differentiable to any order, and nothing dense."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch.modes import is_transformed
from .linear import large_empty
from .memo import kept

ALL_ROWS = slice(None)

_BLOCK = 1 << 18  # Elements of a large product that are made at a time.
_DENSE_FILL = 0.25  # Above this share of entries, a dense product is faster and about as small.


def row_blocks(z: Tensor) -> list[slice]:
    """The rows of a product with `z`, in pieces that stay in the cache and need no fresh pages."""
    if _needs_plain(z) or z.numel() < 4 * _BLOCK or torch.is_grad_enabled() or not _gathers(z):
        return [ALL_ROWS]
    step = max(1, _BLOCK // z.shape[1])
    return [slice(first, first + step) for first in range(0, len(z), step)]


def by_blocks(z: Tensor, make: Callable[[Tensor, slice], Tensor]) -> Tensor:
    """The matrix shaped like `z` whose rows are `make(z, rows)`."""
    if len(blocks := row_blocks(z)) == 1:
        return make(z, ALL_ROWS)
    out, z = large_empty(*z.shape), z.contiguous()
    for rows in blocks:
        out[rows] = make(z, rows)
    return out


def empty_like(z: Tensor) -> Tensor:
    return z.new_empty(z.shape) if len(row_blocks(z)) == 1 else large_empty(*z.shape)


def add_up(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """For each of `count` groups, the sum of its rows of `values`."""
    return values.new_zeros(count, *values.shape[1:]).index_add(0, groups, values)


def _needs_plain(z: Tensor) -> bool:
    """Whether only ordinary operations will do. A vectorised backward pass shows only in its tensors."""
    return is_transformed() or torch._C._functorch.is_legacy_batchedtensor(z)


def _gathers(z: Tensor) -> bool:
    """Whether `embedding_bag` has a kernel for `z` that prefetches rows, and so outruns `addmm`."""
    return z.is_cpu and z.dtype == torch.float32 and z.numel() > 0


def _sort(keys: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Int64 keys under `limit`, which are overwritten, in stable order; and that order."""
    shift = len(keys).bit_length()
    if not keys.is_cpu or limit << shift > 1 << 64:
        return tuple(keys.sort(stable=True))  # type: ignore[return-value]
    # With each key's position in its low bits, a vectorised sort of values does for an argsort.
    packed, order = keys.numpy().view(np.uint64), np.arange(len(keys), dtype=np.uint64)
    packed <<= np.uint64(shift)
    packed |= order
    packed.sort()
    np.bitwise_and(packed, np.uint64((1 << shift) - 1), out=order)
    packed >>= np.uint64(shift)
    return keys, torch.from_numpy(order.view(np.int64))


def _distinct(keys: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The distinct keys in order, and each key's place among them."""
    if is_transformed():  # Sizes may not depend on values, so repeats stay, and no key points to them.
        ordered = keys.sort().values
        return ordered, torch.searchsorted(ordered, keys)
    if not keys.is_cpu:
        return keys.unique(return_inverse=True)
    values, order = (part.numpy() for part in _sort(keys, limit))
    first, places = np.ones(len(keys), bool), np.empty(len(keys), np.int32)
    np.not_equal(values[1:], values[:-1], out=first[1:])
    places[order] = first.cumsum(dtype=np.int32) - 1
    return torch.from_numpy(values[first]), torch.from_numpy(places)


class Pattern:
    """The positions of a square matrix's entries, by rows and then columns, in int32."""

    def __init__(self, size: int, rows: Tensor, columns: Tensor) -> None:
        self.size, self.rows, self.columns = size, rows, columns
        self.is_full = (rows.shape[0] > _DENSE_FILL * size**2) is True  # Not if the sizes are symbols.

    @staticmethod
    def of(size: int, rows: Tensor, columns: Tensor) -> tuple[Pattern, Tensor, Tensor]:
        """The given positions and the diagonal; the entry of each given one, and of the diagonal."""
        shift = 31 if is_transformed() else max(size - 1, 0).bit_length()
        diagonal = torch.arange(size, device=rows.device) * ((1 << shift) + 1)
        keys = torch.cat((columns.long().add(rows, alpha=1 << shift), diagonal))
        keys, slots = _distinct(keys, size << shift)
        pattern = Pattern(size, (keys >> shift).int(), keys.int() & (1 << shift) - 1)
        return pattern, slots[: rows.shape[0]], slots[rows.shape[0] :]

    @kept
    def starts(self) -> Tensor:
        return torch._convert_indices_from_coo_to_csr(self.rows, self.size, out_int32=True)

    @kept
    def mirror(self) -> tuple[Pattern | None, Tensor]:
        """The transpose's pattern, None if it is the same, and where its entries are in this one."""
        rows, order = (part.int() for part in _sort(self.columns.long(), self.size))
        columns = self.rows.index_select(0, order)
        same = torch.equal(columns, self.columns) and torch.equal(rows, self.rows)
        return (None if same else Pattern(self.size, rows, columns)), order

    def csr(self, values: Tensor) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            parts = (self.starts, self.columns, values, (self.size, self.size))
            return torch.sparse_csr_tensor(*parts, device=values.device, check_invariants=False)

    def dense(self, values: Tensor) -> Tensor:
        places = self.columns.long().add(self.rows, alpha=self.size)
        return add_up(values, places, self.size**2).view(self.size, self.size)

    def times(self, values: Tensor, z: Tensor, transposed: bool) -> Tensor:
        """The product in operations that every transform knows. It holds a row of `z` for each entry."""
        if self.is_full:
            return (self.dense(values).T if transposed else self.dense(values)) @ z
        sources, destinations = (self.rows, self.columns) if transposed else (self.columns, self.rows)
        return add_up(values[:, None] * z.index_select(0, sources), destinations, z.shape[0])

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """The entries of left @ rightᵀ, without the rest of that product."""
        if _needs_plain(left) or _needs_plain(right):
            return (left.index_select(0, self.rows) * right.index_select(0, self.columns)).sum(1)
        return _Sample.apply(left, right, self)


class Kernel:
    """A pattern with constant values, ready to multiply by them and by their transpose."""

    def __init__(self, pattern: Pattern, values: Tensor) -> None:
        self.pattern, self.values = pattern, values.detach()

    @kept
    def dense(self) -> Tensor | None:
        return self.pattern.dense(self.values) if self.pattern.is_full else None

    @kept
    def transpose(self) -> Kernel:
        pattern, order = self.pattern.mirror
        return Kernel(pattern or self.pattern, self.values.index_select(0, order))

    def multiply(self, values: Tensor, z: Tensor, transposed: bool) -> Tensor:
        """The matrix times z. `values` are the kernel's own, with their history."""
        if _needs_plain(z):
            return self.pattern.times(values, z, transposed)
        if torch.is_grad_enabled():
            return _Product.apply(values, z, self, transposed)
        return by_blocks(z, (self.transpose if transposed else self).times)

    def times(self, z: Tensor, rows: slice) -> Tensor:
        """One of the `row_blocks` of the product, without autograd."""
        starts, columns, values = self.pattern.starts, self.pattern.columns, self.values
        if self.dense is not None or not _gathers(z):
            matrix = self.pattern.csr(values) if self.dense is None else self.dense[rows]
            out = z.new_empty(len(matrix), z.shape[1])  # With `out`, autocast leaves the product alone.
            return torch.addmm(out, matrix, z, beta=0, out=out)
        if rows is not ALL_ROWS:
            starts = starts[rows.start : rows.stop + 1]
            entries = slice(int(starts[0]), int(starts[-1]))
            starts, columns, values = starts - entries.start, columns[entries], values[entries]
        z = (z.detach() if z.requires_grad else z).contiguous()
        return torch.embedding_bag(z, columns, starts, False, 0, False, values, True)[0]


class _Product(torch.autograd.Function):
    """Autograd's own sparse product transposes at every call, and has no second derivative."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, z: Tensor, kernel: Kernel, transposed: bool) -> Tensor:
        ctx.save_for_backward(values, z if ctx.needs_input_grad[0] else None)
        ctx.set_materialize_grads(False)  # A first derivative leaves the solver's spare evaluation unused.
        ctx.kernel, ctx.transposed = kernel, transposed
        return kernel.multiply(values, z, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (values, z), needed = ctx.saved_tensors, ctx.needs_input_grad
        pair = (z, grad) if ctx.transposed else (grad, z)
        return (
            ctx.kernel.pattern.sample(*pair) if needed[0] else None,
            ctx.kernel.multiply(values, grad, not ctx.transposed) if needed[1] else None,
            None,
            None,
        )


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, pattern: Pattern) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.pattern = pattern
        zeros = pattern.csr(left.new_zeros(len(pattern.rows)))
        return torch.sparse.sampled_addmm(zeros, left.contiguous(), right.contiguous().T).values().clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), needed = ctx.saved_tensors, ctx.needs_input_grad
        kernel = Kernel(ctx.pattern, grad.contiguous())
        return (
            kernel.multiply(grad, right, False) if needed[0] else None,
            kernel.multiply(grad, left, True) if needed[1] else None,
            None,
        )
