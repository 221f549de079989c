"""Softmax attention that is fused, and still has derivatives of every order."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..solvers.checks import check_choice, check_counts, check_shape

ATTENTION_MODES = ("auto", "sdpa", "chunked", "manual")
_DEFAULT_CHUNK = 256


def explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """softmax(QKᵀ/√d)V as written, which stores the weights. Arguments as for `fused_attention`."""
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ value


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """PyTorch's fused attention on (batch, heads, tokens, width) tensors.

    `mask` is boolean, true where a query may see a key, with at least one key for each query. Give
    it or `causal`, not both.
    """
    output = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, is_causal=causal)
    return _AnyOrder.apply(output, query, key, value, mask, causal) if output.requires_grad else output


class _AnyOrder(torch.autograd.Function):
    """The fused backward kernel has no derivative, so a backward pass that is itself recorded goes
    round it, through the explicit formula."""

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
        *given, mask = ctx.saved_tensors
        # Copies keep the three gradients apart when one tensor was given twice.
        query, key, value = inputs = [part.to(grad.dtype, copy=True).requires_grad_() for part in given]
        output = explicit_attention(query, key, value, mask, ctx.causal)
        return None, *torch.autograd.grad(output, inputs, grad, create_graph=True), None, None


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Q, K and V as (batch, heads, tokens, width) views of a (batch, tokens, 3·dim) tensor."""
    return tuple(part.transpose(1, 2) for part in qkv.unflatten(-1, (3, heads, -1)).unbind(2))


def merge_heads(values: Tensor) -> Tensor:
    return values.transpose(1, 2).flatten(2)


class SILVAInjectedSelfAttention(nn.Module):
    """Self-attention with (Q, K, V) = W·state + qkv_injection + class_injection.

    Args:
        attention_mode: `sdpa` is PyTorch's fused kernel, `manual` the explicit formula, and
            `chunked` the fused kernel on some queries at a time. `auto` is `chunked` if
            `query_chunk_size` is given and `sdpa` if not. All give the same values.
        query_chunk_size: Attend from this many queries at a time, in any mode; 256 for `chunked`.
    """

    def __init__(
        self, dim: int, heads: int = 4, *, attention_mode: str = "auto", query_chunk_size: int | None = None
    ) -> None:
        super().__init__()
        check_counts(dim=dim, heads=heads)
        check_choice("attention_mode", attention_mode, ATTENTION_MODES)
        if dim % heads:
            raise ValueError(f"The width must be a multiple of heads; got {dim} and {heads}.")
        if query_chunk_size is not None:
            check_counts(query_chunk_size=query_chunk_size)
        elif attention_mode == "chunked":
            query_chunk_size = _DEFAULT_CHUNK
        self.dim, self.heads = dim, heads
        self.attention_mode, self.query_chunk_size = attention_mode, query_chunk_size
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.output = nn.Linear(dim, dim)

    def forward(self, state: Tensor, qkv_injection: Tensor, class_injection: Tensor | None = None) -> Tensor:
        """`state` is (batch, tokens, dim); `class_injection` is one 3·dim vector a sample."""
        check_shape("state", state, "batch", "tokens", self.dim)
        check_shape("qkv_injection", qkv_injection, *state.shape[:2], 3 * self.dim)
        qkv = self.qkv(state) + qkv_injection
        if class_injection is not None:
            check_shape("class_injection", class_injection, len(state), 3 * self.dim)
            qkv = qkv + class_injection[:, None]
        return self.output(self.attend(qkv))

    def attend(self, qkv: Tensor) -> Tensor:
        """The heads' outputs side by side, before the output projection."""
        query, key, value = split_heads(qkv, self.heads)
        attention = explicit_attention if self.attention_mode == "manual" else fused_attention
        if self.query_chunk_size is None:
            return merge_heads(attention(query, key, value))
        chunks = query.split(self.query_chunk_size, 2)
        return torch.cat([merge_heads(attention(chunk, key, value)) for chunk in chunks], 1)
