"""Softmax attention that is fused, and still has derivatives of every order."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .._torch.derivatives import softmax_backward
from .._torch.modes import is_transformed

QUERY_CHUNK = 256


def explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """softmax(QKᵀ/√d)V as written, which stores the weights. Arguments as for `fused_attention`."""
    return _weights(query, key, mask, causal) @ value


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """PyTorch's fused attention on (batch, heads, tokens, width) tensors.

    `mask` is boolean, true where a query may see a key, with at least one key for each query. Give
    it or `causal`, not both.
    """
    compiling = torch.compiler.is_compiling()
    if is_transformed() and not compiling:  # The kernel has no forward or second derivative.
        return explicit_attention(query, key, value, mask, causal)
    output = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, is_causal=causal)
    if compiling or not output.requires_grad:
        return output
    return _WithHigherDerivatives.apply(output, query, key, value, mask, causal)


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Q, K and V as (batch, heads, tokens, width) views of a (batch, tokens, 3·dim) tensor."""
    return tuple(part.transpose(1, 2) for part in qkv.unflatten(-1, (3, heads, -1)).unbind(2))


def merge_heads(values: Tensor) -> Tensor:
    """(batch, heads, tokens, width) to (batch, tokens, heads·width)."""
    return values.transpose(1, 2).flatten(2)


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, first: int = 0) -> Tensor:
    """`first` is the position of the first query."""
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(first)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1)


class _WithHigherDerivatives(torch.autograd.Function):
    """Passes the fused kernel's output on. The kernel's backward cannot be differentiated, so with
    `create_graph=True` the gradient goes through the explicit formula instead."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.causal = causal
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return grad, None, None, None, None, None
        *inputs, mask = ctx.saved_tensors
        query, key, value = (part.to(grad.dtype) for part in inputs)
        return None, *_explicit_gradients(grad, query, key, value, mask, ctx.causal), None, None


def _explicit_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
) -> tuple[Tensor, ...]:
    """The gradients of Q, K and V. Many queries go a chunk at a time, and their weights are
    recomputed instead of stored."""

    def gradients(first: int) -> tuple[Tensor, ...]:
        rows = (..., slice(first, first + QUERY_CHUNK), slice(None))
        visible = mask if mask is None or mask.shape[-2] == 1 else mask[rows]
        weights = _weights(query[rows], key, visible, causal, first)
        scores = softmax_backward(grad[rows] @ value.mT, weights) * query.shape[-1] ** -0.5
        return scores @ key, scores.mT @ query[rows], weights.mT @ grad[rows]

    if query.shape[-2] <= QUERY_CHUNK:
        return gradients(0)
    query_grads = []
    key_grad = value_grad = grad.new_zeros(())
    for first in range(0, query.shape[-2], QUERY_CHUNK):
        parts = checkpoint(gradients, first, use_reentrant=False)
        query_grads.append(parts[0])
        key_grad = key_grad + parts[1]
        value_grad = value_grad + parts[2]
    return torch.cat(query_grads, -2), key_grad, value_grad
