"""The default blocks on one matrix of all tokens, where each sum goes into the product beside it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ..._torch.kernels import product, tanh_
from ...solvers.problem import Problem
from .layers import attend


def fused_problem(blocks: Iterable[Any], start: Tensor, injection: Tensor) -> Problem:
    """The problem of unmodified `blocks`, with the class's share already added to `injection`."""
    fused = [_FusedBlock(block) for block in blocks]

    def transition(state: Tensor, *injections: Tensor) -> Tensor:
        tokens = state.flatten(0, 1)
        for block, qkv in zip(fused, injections, strict=True):
            tokens = block(tokens, qkv)
        return tokens.view(state.shape)

    injections = tuple(part.contiguous() for part in injection.chunk(len(fused), 2))
    return Problem(transition, start, injections, batch_dims=1, trusted=True, cost="expensive")


class _FusedBlock:
    def __init__(self, block: Any) -> None:
        self._block = block
        attention = block.attention
        self._widen, _, self._narrow = block.feed_forward
        layers = (attention.qkv, attention.output, self._widen, self._narrow)
        self._weights = [layer.weight.T for layer in layers]

    def __call__(self, tokens: Tensor, injection: Tensor) -> Tensor:
        block = self._block
        attention = block.attention
        project, output, widen, narrow = self._weights
        qkv = product(block.attention_norm(tokens), project, injection.flatten(0, 1))
        options = (attention.heads, attention.attention_mode, attention.query_chunk_size)
        attended = attend(qkv.view(injection.shape), *options).flatten(0, 1)
        tokens = product(attended, output, attention.output.bias).add_(tokens)
        hidden = F.gelu(product(block.feed_forward_norm(tokens), widen, self._widen.bias))
        tokens = product(hidden, narrow, self._narrow.bias).add_(tokens)
        return tokens if block.state_scale is None else tanh_(tokens.mul_(block.state_scale))
