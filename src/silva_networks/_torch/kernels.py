"""Matrix products and tanh for families and compiled steps, where PyTorch's usual kernels are slow.

PyTorch takes both from Intel's MKL. On an AMD processor with AVX-512, oneDNN, which PyTorch also
carries, and NumPy are quicker, and as accurate. oneDNN's product, and the tests for a
tracer or a dispatch mode that would not see these kernels, have only private names.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .modes import is_batched, is_transformed

ENABLED = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.cpu.get_capabilities().get("sse4a", False)  # Only AMD's processors have it.
)
# For each thread. A smaller product does not repay oneDNN's call, and its compiling for each new shape.
_LEAST_PRODUCT = 1 << 21
_LEAST_WIDTH = 16
_LONGEST_SUM = 16  # Times the width. MKL is quicker at a long sum into a small matrix.
_LEAST_STATE = 1 << 12
_MOST_THREADS = 8  # NumPy's tanh has one thread, which is worth about this many of PyTorch's.


def _may_gain(values: Tensor) -> bool:
    """Whether `values` are many, and nothing traces, transforms or casts what runs now."""
    if not ENABLED or torch.compiler.is_compiling() or torch._C._is_tracing():
        return False
    return values.numel() >= _LEAST_STATE and not (
        is_transformed() or torch.is_autocast_enabled("cpu") or torch._C._len_torch_dispatch_stack()
    )


def _is_plain(values: Any) -> bool:
    return (
        type(values) in (Tensor, nn.Parameter)
        and values.dtype is torch.float32
        and values.is_cpu
        and values.layout is torch.strided
        and not (values.is_nested or is_batched(values))
    )


def is_large_product(rows: int, inner: int, columns: int) -> bool:
    """Whether oneDNN is the quicker at a float32 product of these sizes."""
    return (
        ENABLED
        and rows * inner * columns >= _LEAST_PRODUCT * torch.get_num_threads()
        and min(inner, columns) >= _LEAST_WIDTH
        and inner <= _LONGEST_SUM * columns
    )


def _suits_onednn(z: Tensor, right: Tensor, offset: Any) -> bool:
    """Anything unusual is left to PyTorch, which also words the errors."""
    return (
        right.ndim == 2 <= z.ndim
        and is_large_product(z.shape[:-1].numel(), *right.shape)
        and _is_plain(z)
        and _is_plain(right)
        and z.shape[-1] == len(right)
        and (right.is_contiguous() or right.T.is_contiguous())
        and (offset is None or (_is_plain(offset) and _fits(offset, (*z.shape[:-1], right.shape[1]))))
        and torch._C._get_mkldnn_enabled()
    )


def _fits(offset: Tensor, shape: tuple[int, ...]) -> bool:
    return offset.shape in (shape, shape[-1:])


def _onednn(z: Tensor, right: Tensor, offset: Tensor | None) -> Tensor:
    bias = offset.contiguous() if offset is not None and offset.ndim == 1 else None
    result = torch.ops.mkldnn._linear_pointwise.default(z, right.T, bias, "none", [], "")
    return result if offset is None or bias is not None else result.add_(offset)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, right: Tensor, offset: Tensor | None) -> Tensor:
        ctx.save_for_backward(z)
        return _onednn(z, right, offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (z,) = ctx.saved_tensors
        _, for_right, for_offset = ctx.needs_input_grad
        right_grad = product(z.T, grad) if for_right else None
        return None, right_grad, grad if for_offset else None


def product(z: Tensor, right: Tensor, offset: Tensor | None = None) -> Tensor:
    """z @ right + offset. One that is differentiated in `z` stays PyTorch's own."""
    if _may_gain(z) and _suits_onednn(z, right, offset):
        if not torch.is_grad_enabled():
            return _onednn(z, right, offset)
        if z.ndim == 2 and not z.requires_grad:
            return _Product.apply(z, right, offset)
    if offset is None:
        return z @ right
    return torch.addmm(offset, z, right) if z.ndim == 2 else z @ right + offset


def _suits_numpy(values: Tensor) -> bool:
    return _is_plain(values) and values.is_contiguous() and torch.get_num_threads() <= _MOST_THREADS


def _numpy_tanh(values: Tensor, out: Tensor) -> Tensor:
    np.tanh(values.numpy(force=True), out=out.numpy(force=True))
    return out


def tanh(values: Tensor, in_place: bool = False) -> Tensor:
    if torch.is_grad_enabled() or not (_may_gain(values) and _suits_numpy(values)):
        return values.tanh_() if in_place else values.tanh()
    return _numpy_tanh(values, values if in_place else torch.empty_like(values))


def tanh_(values: Tensor) -> Tensor:
    return tanh(values, in_place=True)
