"""Softmax attention that is fused, and still has derivatives of every order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .._torch.modes import is_transformed
from ..solvers.checks import check_choice, check_counts, check_shape
from .activations import will_pass_again

ATTENTION_MODES = ("auto", "sdpa", "chunked", "manual")
_CHUNK = 256
_LEAST_BLOCK = 32
_FEW_KEYS = 16  # Times a head's width. Up to here the weights take no more room than a few activations.


def explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """softmax(QKᵀ/√d)V as written, which stores the weights. Arguments as for `fused_attention`."""
    return _weights(query, key, mask, 0 if causal else None) @ value


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, first: int | None) -> Tensor:
    """`first` is the first query's position, if attention is causal."""
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if first is not None:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(first)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1)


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
    return _AnyOrder.apply(output, query, key, value, mask, causal)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    """Each token attends to the latest `window` tokens, itself included, or else to all so far."""
    batch, heads, length, width = query.shape
    if window is None or window >= length:
        return fused_attention(query, key, value, causal=True)
    # Each block of queries sees a stretch of keys, so that no mask is tokens × tokens.
    size = min(max(window, _LEAST_BLOCK), length)
    blocks = -(-length // size)
    queries = torch.arange(blocks * size, device=query.device).view(blocks, size, 1)
    keys = queries[:, :1] + torch.arange(1 - window, size, device=query.device)
    mask = (keys >= 0) & (keys <= queries) & (keys > queries - window)
    query, key, value = (
        part.flatten(0, 1).index_select(1, at.flatten().clamp(0, length - 1)).unflatten(1, (blocks, -1))
        for part, at in ((query, queries), (key, keys), (value, keys))
    )
    output = fused_attention(query, key, value, mask[None])
    return output.reshape(batch, heads, blocks * size, width)[:, :, :length]


class _AnyOrder(torch.autograd.Function):
    """The fused backward kernel has no derivative, so a backward pass that is itself recorded goes
    round it, through the explicit formula. On a CPU, so does one over few keys: a backward solve
    passes here many times, and the kernel would compute the weights afresh for each."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.causal, ctx.pullback = causal, None
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *given, mask = ctx.saved_tensors
        query, key, value = (part.to(grad.dtype) for part in given)
        if torch.is_grad_enabled():
            return None, *_recorded_gradients(grad, query, key, value, mask, ctx.causal), None, None
        if not (grad.is_cpu and grad.element_size() >= 4 and key.shape[-2] <= _FEW_KEYS * key.shape[-1]):
            return grad, None, None, None, None, None
        pullback = ctx.pullback or _pullback(query, key, value, mask, 0 if ctx.causal else None)
        ctx.pullback = pullback if will_pass_again() else None
        return None, *pullback(grad), None, None


def _pullback(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, first: int | None
) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """From the output's gradient to those of Q, K and V. Each product is transposed, to have tokens
    and not a head's narrow width along its rows, which is several times faster."""
    weights, scale = _weights(query, key, mask, first), query.shape[-1] ** -0.5
    query, key, value = (part.mT.contiguous() for part in (scale * query, scale * key, value))

    def pullback(grad: Tensor) -> tuple[Tensor, ...]:
        grad = grad.contiguous()
        scores = torch._softmax_backward_data(grad @ value, weights, -1, weights.dtype)
        return (key @ scores.mT).mT, (query @ scores).mT, (grad.mT @ weights).mT

    return pullback


def _recorded_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
) -> tuple[Tensor, ...]:
    """Many queries go a chunk at a time, and their weights are recomputed instead of stored."""

    def gradients(first: int) -> tuple[Tensor, ...]:
        rows = (..., slice(first, first + _CHUNK), slice(None))
        seen = mask if mask is None or mask.shape[-2] == 1 else mask[rows]
        return _pullback(query[rows], key, value, seen, first if causal else None)(grad[rows])

    if query.shape[-2] <= _CHUNK:
        return gradients(0)
    for_queries, for_keys, for_values = [], grad.new_zeros(()), grad.new_zeros(())
    for first in range(0, query.shape[-2], _CHUNK):
        parts = checkpoint(gradients, first, use_reentrant=False)
        for_queries.append(parts[0])
        for_keys, for_values = for_keys + parts[1], for_values + parts[2]
    return torch.cat(for_queries, -2), for_keys, for_values


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Q, K and V as (batch, heads, tokens, width) views of a (batch, tokens, 3·dim) tensor."""
    return tuple(part.transpose(1, 2) for part in qkv.unflatten(-1, (3, heads, -1)).unbind(2))


def merge_heads(values: Tensor) -> Tensor:
    return values.transpose(1, 2).flatten(2)


class Heads(NamedTuple):
    """Self-attention from packed Q, K and V to the heads' outputs side by side."""

    dim: int
    heads: int
    mode: str = "auto"
    chunk: int | None = None

    def checked(self) -> Heads:
        check_counts(dim=self.dim, heads=self.heads)
        check_choice("attention_mode", self.mode, ATTENTION_MODES)
        if self.dim % self.heads:
            raise ValueError(f"The width must be a multiple of heads; got {self.dim} and {self.heads}.")
        if self.chunk is not None:
            check_counts(query_chunk_size=self.chunk)
        return self

    def __call__(self, qkv: Tensor) -> Tensor:
        if qkv.shape[1] == 1:  # A lone token gets its own value.
            return qkv[..., 2 * self.dim :]
        query, key, value = split_heads(qkv, self.heads)
        attention = explicit_attention if self.mode == "manual" else fused_attention
        if self.chunk is None and self.mode != "chunked":
            return merge_heads(attention(query, key, value))
        chunks = query.split(self.chunk or _CHUNK, 2)
        return torch.cat([merge_heads(attention(chunk, key, value)) for chunk in chunks], 1)


class SILVAInjectedSelfAttention(nn.Module):
    """Self-attention with (Q, K, V) = W·state + qkv_injection + class_injection.

    Args:
        attention_mode: `auto` and `sdpa` use PyTorch's fused kernel, `chunked` gives it 256 queries
            at a time, and `manual` is the explicit formula. All give the same values.
        query_chunk_size: Attend from this many queries at a time, in any mode.
    """

    def __init__(
        self, dim: int, heads: int = 4, *, attention_mode: str = "auto", query_chunk_size: int | None = None
    ) -> None:
        super().__init__()
        Heads(dim, heads, attention_mode, query_chunk_size).checked()
        self.dim, self.heads = dim, heads
        self.attention_mode, self.query_chunk_size = attention_mode, query_chunk_size
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.output = nn.Linear(dim, dim)

    @property
    def attend(self) -> Heads:
        return Heads(self.dim, self.heads, self.attention_mode, self.query_chunk_size)

    def forward(self, state: Tensor, qkv_injection: Tensor, class_injection: Tensor | None = None) -> Tensor:
        """`state` is (batch, tokens, dim); `class_injection` is one 3·dim vector a sample."""
        check_shape("state", state, "batch", "tokens", self.dim)
        check_shape("qkv_injection", qkv_injection, *state.shape[:2], 3 * self.dim)
        qkv = self.qkv(state) + qkv_injection
        if class_injection is not None:
            check_shape("class_injection", class_injection, state.shape[0], 3 * self.dim)
            qkv = qkv + class_injection[:, None]
        return self.output(self.attend(qkv))
