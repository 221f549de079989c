"""Softmax attention that is fused, and still has derivatives of every order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..solvers.checks import check_choice, check_counts, check_shape

ATTENTION_MODES = ("auto", "sdpa", "chunked", "manual")
_DEFAULT_CHUNK = 256
_FEW_KEYS = 16  # Times a head's width. Up to here the weights take no more room than a few activations.


def explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """softmax(QKᵀ/√d)V as written, which stores the weights. Arguments as for `fused_attention`."""
    return _weights(query, key, mask, causal) @ value


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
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
    output = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, is_causal=causal)
    return _AnyOrder.apply(output, query, key, value, mask, causal) if output.requires_grad else output


class _AnyOrder(torch.autograd.Function):
    """The fused backward kernel has no derivative, so a backward pass that is itself recorded goes
    round it, through the explicit formula. On a CPU, so does one over few keys: a backward solve
    passes here many times, and the kernel would compute the weights afresh for each."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.causal, ctx.passes, ctx.pullback = causal, 0, None
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *given, mask = ctx.saved_tensors
        if not torch.is_grad_enabled():
            if not _is_short(grad, *given):
                return grad, None, None, None, None, None
            pullback = ctx.pullback or _pullback(*given, _weights(given[0], given[1], mask, ctx.causal))
            ctx.passes += 1
            if ctx.passes > 1:  # An ordinary layer is passed only once.
                ctx.pullback = pullback
            return None, *pullback(grad), None, None
        # Copies keep the three gradients apart when one tensor was given twice.
        query, key, value = inputs = [part.to(grad.dtype, copy=True).requires_grad_() for part in given]
        output = explicit_attention(query, key, value, mask, ctx.causal)
        return None, *torch.autograd.grad(output, inputs, grad, create_graph=True), None, None


def _is_short(grad: Tensor, query: Tensor, key: Tensor, value: Tensor) -> bool:
    alike = all(p.dtype == grad.dtype and p.shape[:-2] == grad.shape[:-2] for p in (query, key, value))
    return alike and grad.is_cpu and grad.element_size() >= 4 and key.shape[-2] <= _FEW_KEYS * key.shape[-1]


def _pullback(*tensors: Tensor) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """From Q, K, V and the weights. Each product is transposed, to have tokens and not a head's
    narrow width along its rows, which is several times faster."""
    query, key, value, weights = (part.detach() for part in tensors)
    scale = query.shape[-1] ** -0.5
    query, key, value = (part.mT.contiguous() for part in (scale * query, scale * key, value))

    def pullback(grad: Tensor) -> tuple[Tensor, ...]:
        grad = grad.contiguous()
        scores = torch._softmax_backward_data(grad @ value, weights, -1, weights.dtype)
        return (key @ scores.mT).mT, (query @ scores).mT, (grad.mT @ weights).mT

    return pullback


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Q, K and V as (batch, heads, tokens, width) views of a (batch, tokens, 3·dim) tensor."""
    return tuple(part.transpose(1, 2) for part in qkv.unflatten(-1, (3, heads, -1)).unbind(2))


def merge_heads(values: Tensor) -> Tensor:
    return values.transpose(1, 2).flatten(2)


@dataclass(frozen=True)
class Heads:
    """Self-attention from packed Q, K and V to the heads' outputs side by side."""

    dim: int
    count: int
    mode: str = "auto"
    chunk: int | None = None

    def __post_init__(self) -> None:
        check_counts(dim=self.dim, heads=self.count)
        check_choice("attention_mode", self.mode, ATTENTION_MODES)
        if self.dim % self.count:
            raise ValueError(f"The width must be a multiple of heads; got {self.dim} and {self.count}.")
        if self.chunk is not None:
            check_counts(query_chunk_size=self.chunk)

    def __call__(self, qkv: Tensor) -> Tensor:
        query, key, value = split_heads(qkv, self.count)
        attention = explicit_attention if self.mode == "manual" else fused_attention
        if self.chunk is None and self.mode != "chunked":
            return merge_heads(attention(query, key, value))
        chunks = query.split(self.chunk or _DEFAULT_CHUNK, 2)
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
        Heads(dim, heads, attention_mode, query_chunk_size)  # Checks them.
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
            check_shape("class_injection", class_injection, len(state), 3 * self.dim)
            qkv = qkv + class_injection[:, None]
        return self.output(self.attend(qkv))
