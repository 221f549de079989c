"""Activations in the forms that are quickest to evaluate and to differentiate many times."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._torch.modes import is_transformed


def will_pass_again() -> bool:
    """Whether the backward pass that runs now retains its graph, as those of a backward solve do."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


class Gelu(nn.Module):
    """GELU, whose dear slope is computed once for all the passes of a backward solve."""

    def forward(self, x: Tensor) -> Tensor:
        plain = not x.requires_grad or is_transformed() or torch.compiler.is_compiling()
        return F.gelu(x) if plain else _Gelu.apply(x)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.slope = None
        return F.gelu(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        if torch.is_grad_enabled() or (ctx.slope is None and not will_pass_again()):
            return torch.ops.aten.gelu_backward(grad, x)
        if ctx.slope is None:
            ctx.slope = torch.ops.aten.gelu_backward(torch.ones_like(x), x)
        return grad * ctx.slope
