"""Square sparse matrices: a pattern, products that are differentiable to any order, and nothing dense."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .linear import is_large, large_empty

T = TypeVar("T")

_BLOCK = 1 << 19  # Elements of a large product that are made at a time.
_DENSE_FILL = 0.25  # Above this share of entries, a dense product is faster and about as small.


def kept(method: Callable[[Any], T]) -> cached_property[T]:
    """A cached property that autograd can still use if it was first read in inference mode."""
    return cached_property(torch.inference_mode(False)(method))


def _sort(keys: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Int64 keys under `limit`, which are overwritten, in stable order; and that order."""
    shift = len(keys).bit_length()
    if not keys.is_cpu or limit << shift > 1 << 64:
        return tuple(keys.sort(stable=True))  # type: ignore[return-value]
    # With each key's position in its low bits, a vectorised sort of values does for an argsort.
    packed = keys.numpy().view(np.uint64)
    packed <<= np.uint64(shift)
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    order = packed & np.uint64((1 << shift) - 1)
    packed >>= np.uint64(shift)
    return keys, torch.from_numpy(order.view(np.int64))


class Pattern:
    """The positions of a square matrix's entries, by rows and then columns, in int32."""

    def __init__(self, size: int, rows: Tensor, columns: Tensor) -> None:
        self.size, self.rows, self.columns = size, rows, columns
        bounds = torch.arange(size + 1, dtype=torch.int32, device=rows.device)
        self.starts = torch.searchsorted(rows, bounds, out_int32=True)

    @staticmethod
    def of(size: int, rows: Tensor, columns: Tensor) -> tuple[Pattern, Tensor, Tensor]:
        """The given positions and the diagonal; the entry of each given one, and of the diagonal."""
        count, shift = len(rows), max(size - 1, 0).bit_length()
        keys = rows.new_empty(count + size, dtype=torch.int64)
        keys[:count].copy_(rows).mul_(1 << shift).add_(columns)
        torch.arange(size, out=keys[count:]).mul_((1 << shift) + 1)
        keys, order = _sort(keys, size << shift)
        keys, entries = keys.unique_consecutive(return_inverse=True)
        slots = torch.empty_like(order, dtype=torch.int32).scatter_(0, order, entries.int())
        pattern = Pattern(size, (keys >> shift).int(), (keys & ((1 << shift) - 1)).int())
        return pattern, slots[:count], slots[count:]

    @kept
    def mirror(self) -> tuple[Pattern | None, Tensor]:
        """The transpose's pattern, None if it is the same, and where its entries are in this one."""
        rows, order = _sort(self.columns.long(), self.size)
        return self._mirror(rows.int(), self.rows.index_select(0, order), order.int())

    def offer_mirror(self, rows: Tensor, columns: Tensor, order: Tensor) -> None:
        """Saves a sort if these are all the entries in the transpose's order, as a matrix's often are."""
        if len(rows) == len(self.rows) and (columns.add(rows, alpha=self.size).diff() > 0).all():
            self.mirror = self._mirror(rows.int(), columns.int(), order)

    def _mirror(self, rows: Tensor, columns: Tensor, order: Tensor) -> tuple[Pattern | None, Tensor]:
        same = torch.equal(columns, self.columns) and torch.equal(rows, self.rows)
        return (None if same else Pattern(self.size, rows, columns)), order

    def csr(self, values: Tensor) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            shape = (self.size, self.size)
            return torch.sparse_csr_tensor(self.starts, self.columns, values, shape, check_invariants=False)

    def dense(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.size, self.size).index_put((self.rows, self.columns), values)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """The entries of left @ rightᵀ, without the rest of that product."""
        return _Sample.apply(left, right, self)


class Kernel:
    """A pattern with constant values, ready to multiply by them and by their transpose."""

    def __init__(self, pattern: Pattern, values: Tensor) -> None:
        self.pattern, self.values = pattern, values.detach()

    @kept
    def dense(self) -> Tensor | None:
        full = len(self.values) > _DENSE_FILL * self.pattern.size**2
        return self.pattern.dense(self.values) if full else None

    @kept
    def transpose(self) -> Kernel:
        pattern, order = self.pattern.mirror
        return Kernel(pattern or self.pattern, self.values.index_select(0, order))

    @kept
    def is_symmetric(self) -> bool:
        pattern, values = self.pattern, self.values
        if self.transpose.pattern is pattern:
            mirrored, rounding = self.transpose.values, 8 * torch.finfo(values.dtype).eps
            return torch.equal(mirrored, values) or torch.allclose(mirrored, values, rounding, 0)
        if (present := values != 0).all():
            return False
        nonzero = Pattern(pattern.size, pattern.rows[present], pattern.columns[present])
        return Kernel(nonzero, values[present]).is_symmetric  # Stored zeros need no reverse.

    def multiply(self, values: Tensor, z: Tensor, offset: Tensor | None, transposed: bool) -> Tensor:
        """The matrix times z, plus offset. `values` are the kernel's own, with their history."""
        if torch.is_grad_enabled():
            return _Product.apply(values, z, offset, self, transposed)
        return (self.transpose if transposed else self)._times(z, offset)

    def _times(self, z: Tensor, offset: Tensor | None) -> Tensor:
        pattern, matrix = self.pattern, self.dense
        if matrix is not None or not (z.is_cpu and z.dtype == torch.float32 and z.numel()):
            out = z.new_empty(z.shape)  # With `out`, autocast leaves the product alone.
            torch.addmm(out, pattern.csr(self.values) if matrix is None else matrix, z, beta=0, out=out)
        elif is_large(z):
            return self._times_in_blocks(z.detach().contiguous(), offset)
        else:
            rows = (z.detach() if z.requires_grad else z).contiguous()
            out = _gather(rows, pattern.starts, pattern.columns, self.values)
        return out if offset is None else out.add_(offset)

    def _times_in_blocks(self, z: Tensor, offset: Tensor | None) -> Tensor:
        out, step = large_empty(*z.shape), max(1, _BLOCK // z.shape[1])
        for first in range(0, len(z), step):
            rows, starts = slice(first, first + step), self.pattern.starts[first : first + step + 1]
            entries = slice(int(starts[0]), int(starts[-1]))
            block = _gather(z, starts - starts[0], self.pattern.columns[entries], self.values[entries])
            torch.add(block, 0 if offset is None else offset[rows], out=out[rows])
        return out


def _gather(z: Tensor, starts: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """A CSR product by a kernel that prefetches rows: faster than `addmm` once z outgrows the cache."""
    return torch.embedding_bag(z, columns, starts, False, 0, False, values, True)[0]


class _Product(torch.autograd.Function):
    """Autograd's own sparse product transposes at every call, and has no second derivative."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, z: Tensor, offset: Tensor | None, kernel: Kernel, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(values, z if ctx.needs_input_grad[0] else None)
        ctx.set_materialize_grads(False)  # A first derivative leaves the solver's spare evaluation unused.
        ctx.kernel, ctx.transposed = kernel, transposed
        return kernel.multiply(values, z, offset, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None, None
        (values, z), needed = ctx.saved_tensors, ctx.needs_input_grad
        pair = (z, grad) if ctx.transposed else (grad, z)
        return (
            ctx.kernel.pattern.sample(*pair) if needed[0] else None,
            ctx.kernel.multiply(values, grad, None, not ctx.transposed) if needed[1] else None,
            grad if needed[2] else None,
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
            kernel.multiply(grad, right, None, False) if needed[0] else None,
            kernel.multiply(grad, left, None, True) if needed[1] else None,
            None,
        )
