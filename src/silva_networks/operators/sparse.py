"""Square sparse matrices: a pattern of entries, and products that are differentiable to any order."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch.modes import is_batched, is_transformed
from ..solvers.buffers import large_empty
from .memo import cached_tensors

ALL_ROWS = slice(None)

_BLOCK = 1 << 18  # A large product is computed this many elements at a time.
_DENSE_FILL = 0.25  # Above this share of entries, a dense matrix is about as small as a sparse one.


def row_blocks(z: Tensor) -> list[slice]:
    """The rows of a product with `z`, in blocks that stay in the cache and reuse their memory."""
    if (
        torch.is_grad_enabled()
        or is_transformed()
        or z.numel() < 4 * _BLOCK
        or is_batched(z)
        or not _suits_bags(z)
    ):
        return [ALL_ROWS]
    step = max(1, _BLOCK // z.shape[1])
    return [slice(first, first + step) for first in range(0, len(z), step)]


def by_blocks(z: Tensor, compute: Callable[[Tensor, slice], Tensor]) -> Tensor:
    """The matrix shaped like `z` whose rows are `compute(z, rows)`."""
    blocks = row_blocks(z)
    if len(blocks) == 1:
        return compute(z, ALL_ROWS)
    out = large_empty(*z.shape)
    z = z.contiguous()
    for rows in blocks:
        out[rows] = compute(z, rows)
    return out


def empty_like(z: Tensor) -> Tensor:
    """An uninitialised contiguous matrix, in huge pages if it is large."""
    return z.new_empty(z.shape) if len(row_blocks(z)) == 1 else large_empty(*z.shape)


def add_up(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """For each of `count` groups, the sum of its rows of `values`."""
    return values.new_zeros(count, *values.shape[1:]).index_add(0, groups, values)


def _needs_plain_ops(z: Tensor) -> bool:
    """Transforms and batched backward passes support neither sparse layouts nor custom functions."""
    return is_transformed() or is_batched(z)


def _suits_bags(z: Tensor) -> bool:
    """Whether `embedding_bag` has a kernel for `z` that prefetches rows, and so outruns `addmm`."""
    return z.is_cpu and z.dtype == torch.float32 and z.numel() > 0


def _sorted(keys: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """A stable sort of integers under 2^bits, and where each came from.

    NumPy sorts values alone with vector instructions, several times faster, so each carries its place.
    """
    shift = keys.shape[0].bit_length()
    if not keys.is_cpu or bits + shift > 64 or is_transformed():
        return keys.sort(stable=True)
    packed = keys.numpy().astype(np.uint64)
    packed <<= shift
    packed |= np.arange(len(packed), dtype=np.uint32)
    packed.sort()
    order = packed & (1 << shift) - 1
    packed >>= shift
    return torch.from_numpy(packed.view(np.int64)).to(keys.dtype), torch.from_numpy(order.view(np.int64))


class Pattern:
    """The positions of a square matrix's entries, sorted by row and then column, in int32."""

    def __init__(self, size: int, rows: Tensor, columns: Tensor) -> None:
        self.size = size
        self.rows = rows
        self.columns = columns

    @staticmethod
    def of(size: int, rows: Tensor, columns: Tensor) -> tuple[Pattern, Tensor, Tensor]:
        """The pattern of these positions and the diagonal, and the entry at which each of both lies."""
        # One integer holds a position's row and column. Smaller integers sort faster.
        shift = 31 if is_transformed() else max(size - 1, 0).bit_length()
        diagonal = torch.arange(size, device=rows.device) * ((1 << shift) + 1)
        keys = torch.cat((columns.long().add(rows, alpha=1 << shift), diagonal))
        if is_transformed():  # Sizes may not depend on values, so duplicates stay, as unused entries.
            ordered = keys.sort().values
            entries = torch.searchsorted(ordered, keys)
        else:
            ordered, order = _sorted(keys, 2 * shift)
            ordered, runs = ordered.unique_consecutive(return_inverse=True)
            entries = torch.empty_like(order, dtype=torch.int32).scatter_(0, order, runs.int())
        pattern = Pattern(size, (ordered >> shift).int(), ordered.int() & (1 << shift) - 1)
        return pattern, entries[: rows.shape[0]], entries[rows.shape[0] :]

    @cached_tensors
    def starts(self) -> Tensor:
        """The first entry of each row, and then the number of entries."""
        rows = torch.arange(self.size + 1, dtype=torch.int32, device=self.rows.device)
        return torch.searchsorted(self.rows, rows, out_int32=True)

    @cached_tensors
    def transpose(self) -> tuple[Pattern | None, Tensor]:
        """The transpose's pattern (None if it is this one), and where its entries lie in this one."""
        rows, order = _sorted(self.columns, self.size.bit_length())
        columns = self.rows.index_select(0, order)
        same = torch.equal(columns, self.columns) and torch.equal(rows, self.rows)
        return (None if same else Pattern(self.size, rows, columns)), order.int()

    def csr(self, values: Tensor) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            parts = (self.starts, self.columns, values, (self.size, self.size))
            return torch.sparse_csr_tensor(*parts, device=values.device, check_invariants=False)

    def dense(self, values: Tensor) -> Tensor:
        places = self.columns.long().add(self.rows, alpha=self.size)
        return add_up(values, places, self.size**2).view(self.size, self.size)

    def times(self, values: Tensor, z: Tensor, transposed: bool) -> Tensor:
        """The product in operations that every transform and device has."""
        # Gathering holds a row of z for each entry. In an export the comparison is symbolic, not True.
        if (self.rows.shape[0] > _DENSE_FILL * self.size**2) is True:
            return (self.dense(values).T if transposed else self.dense(values)) @ z
        sources = self.rows if transposed else self.columns
        destinations = self.columns if transposed else self.rows
        return add_up(values[:, None] * z.index_select(0, sources), destinations, z.shape[0])

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """This pattern's entries of left @ rightᵀ, without the rest of that product."""
        if _needs_plain_ops(left) or _needs_plain_ops(right) or left.is_mps:
            return (left.index_select(0, self.rows) * right.index_select(0, self.columns)).sum(1)
        return _Sample.apply(left, right, self)


class Kernel:
    """A pattern with constant values, ready to multiply by them and by their transpose."""

    def __init__(self, pattern: Pattern, values: Tensor) -> None:
        self.pattern = pattern
        self.values = values.detach()

    @cached_tensors
    def transpose(self) -> Kernel:
        pattern, order = self.pattern.transpose
        return Kernel(pattern or self.pattern, self.values.index_select(0, order))

    def multiply(self, values: Tensor, z: Tensor, transposed: bool) -> Tensor:
        """The matrix times z. `values` are the kernel's own, with their autograd history."""
        if _needs_plain_ops(z):
            return self.pattern.times(values, z, transposed)
        if torch.is_grad_enabled():
            return _Product.apply(values, z, self, transposed)
        return by_blocks(z, (self.transpose if transposed else self).times)

    def times(self, z: Tensor, rows: slice) -> Tensor:
        """One of the `row_blocks` of the product, without autograd."""
        if _suits_bags(z):
            return self._sum_bags(z.detach().contiguous(), rows)
        if z.is_mps:  # It has no CSR layout.
            return self.pattern.times(self.values, z, False).to(z.dtype)
        out = z.new_empty(z.shape)  # With `out`, autocast leaves the product alone.
        return torch.addmm(out, self.pattern.csr(self.values), z, beta=0, out=out)

    def _sum_bags(self, z: Tensor, rows: slice) -> Tensor:
        starts = self.pattern.starts
        columns = self.pattern.columns
        values = self.values
        if rows is not ALL_ROWS:
            starts = starts[rows.start : rows.stop + 1]
            entries = slice(int(starts[0]), int(starts[-1]))
            starts = starts - entries.start
            columns = columns[entries]
            values = values[entries]
        # `F.embedding_bag` takes as long over its checks as this does over a small graph.
        return torch.embedding_bag(z, columns, starts, per_sample_weights=values, include_last_offset=True)[0]


class _Product(torch.autograd.Function):
    """Autograd's own sparse product transposes at every call, and has no second derivative."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, z: Tensor, kernel: Kernel, transposed: bool) -> Tensor:
        ctx.save_for_backward(values, z if ctx.needs_input_grad[0] else None)
        ctx.set_materialize_grads(False)  # A product that the loss does not use then costs nothing.
        ctx.kernel = kernel
        ctx.transposed = transposed
        return kernel.multiply(values, z, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        values, z = ctx.saved_tensors
        pair = (z, grad) if ctx.transposed else (grad, z)
        return (
            ctx.kernel.pattern.sample(*pair) if ctx.needs_input_grad[0] else None,
            ctx.kernel.multiply(values, grad, not ctx.transposed) if ctx.needs_input_grad[1] else None,
            None,
            None,
        )


class _Sample(torch.autograd.Function):
    """`Pattern.sample` in memory linear in the entries, with derivatives of every order."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, pattern: Pattern) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.pattern = pattern
        zeros = pattern.csr(left.new_zeros(len(pattern.rows)))
        return torch.sparse.sampled_addmm(zeros, left.contiguous(), right.contiguous().T).values().clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        kernel = Kernel(ctx.pattern, grad.contiguous())
        return (
            kernel.multiply(grad, right, False) if ctx.needs_input_grad[0] else None,
            kernel.multiply(grad, left, True) if ctx.needs_input_grad[1] else None,
            None,
        )
