"""Parts of autograd that have no public names: its backward kernels, and the end of a backward pass.

A hand-written backward pass calls each kernel in place of the several operations of its formula.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .modes import is_transformed


def softmax_backward(grad: Tensor, weights: Tensor) -> Tensor:
    """The gradient of the scores, where `weights = scores.softmax(-1)` has the gradient `grad`."""
    return torch._softmax_backward_data(grad, weights, -1, weights.dtype)


def gelu_backward(grad: Tensor, inputs: Tensor) -> Tensor:
    """The gradient of `inputs`, where `F.gelu(inputs)` has the gradient `grad`."""
    return torch.ops.aten.gelu_backward.default(grad, inputs)


def layer_norm_with_pullback(norm: nn.LayerNorm) -> Callable[[Tensor], tuple[Tensor, Callable[..., Tensor]]]:
    """A function that returns `norm(x)`, and the map from its gradient to that of `x`."""
    shape = norm.normalized_shape
    weight = norm.weight
    bias = norm.bias
    eps = norm.eps
    backward = torch.ops.aten.native_layer_norm_backward.default

    def normalize(x: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        output, mean, scale = torch.native_layer_norm(x, shape, weight, bias, eps)
        only_input = (True, False, False)
        return output, lambda grad: backward(grad, x, shape, mean, scale, weight, None, only_input)[0]

    return normalize


def after_backward(output: Tensor, callback: Callable[[], object]) -> None:
    """Runs `callback` once, when the first backward pass through `output` has ended.

    Nothing happens under `torch.func`, which allows no side effects.
    """
    if is_transformed() or not output.requires_grad:
        return
    pending: list[Callable[[], Any]] = [callback]

    def queue(_grad: Tensor) -> None:
        if pending:
            torch.autograd.Variable._execution_engine.queue_callback(pending.pop())

    output.register_hook(queue)
