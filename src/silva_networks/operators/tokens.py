"""Transformer blocks on image patches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..solvers.checks import check_counts, check_number
from .attention import Heads, SILVAInjectedSelfAttention
from .layer import is_plain


def grid_positions(rows: int, columns: int, like: Tensor) -> Tensor:
    """Sines and cosines of each patch's row, then of its column, as wide as `like`'s last axis."""
    dim = like.shape[-1]
    options: dict[str, Any] = {"dtype": torch.promote_types(like.dtype, torch.float32), "device": like.device}
    frequencies = torch.logspace(0, -4, -(-dim // 4), **options)
    grid = torch.cartesian_prod(torch.arange(rows, **options), torch.arange(columns, **options))
    angles = grid[:, :, None] * frequencies
    return torch.cat((angles.sin(), angles.cos()), 2).flatten(1)[:, :dim].to(like.dtype)


class InjectionBlock(nn.TransformerEncoderLayer):
    """A pre-norm encoder layer with PyTorch's weights and our attention, for its second derivative."""

    def __init__(self, attend: Heads, expansion: int) -> None:
        width = expansion * attend.dim
        super().__init__(attend.dim, attend.count, width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.attend = attend

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        attention = self.self_attn
        qkv = F.linear(self.norm1(tokens), attention.in_proj_weight, attention.in_proj_bias)
        tokens = tokens + attention.out_proj(self.attend(qkv))
        return tokens + self.linear2(self.activation(self.linear1(self.norm2(tokens))))


class SILVAEquilibriumTransformerBlock(nn.Module):
    """h = z + attention(LN z, injection), then tanh(state_scale·(h + MLP(LN h))).

    With `state_scale=None` it is the plain residual block h + MLP(LN h), which has no fixed point.
    """

    def __init__(
        self,
        dim: int,
        heads: int = 4,
        *,
        expansion: int = 4,
        state_scale: float | None = 0.2,
        attention_mode: str = "auto",
        query_chunk_size: int | None = None,
    ) -> None:
        super().__init__()
        check_counts(dim=dim, expansion=expansion)
        if state_scale is not None:
            check_number("state_scale", state_scale)
        self.state_scale = state_scale
        self.attention_norm = nn.LayerNorm(dim)
        self.attention = SILVAInjectedSelfAttention(
            dim, heads, attention_mode=attention_mode, query_chunk_size=query_chunk_size
        )
        self.feed_forward_norm = nn.LayerNorm(dim)
        self.feed_forward = nn.Sequential(
            nn.Linear(dim, expansion * dim), nn.GELU(), nn.Linear(expansion * dim, dim)
        )

    def forward(self, state: Tensor, qkv_injection: Tensor, class_injection: Tensor | None = None) -> Tensor:
        state = state + self.attention(self.attention_norm(state), qkv_injection, class_injection)
        state = state + self.feed_forward(self.feed_forward_norm(state))
        return state if self.state_scale is None else torch.tanh(self.state_scale * state)


_PLAIN_BLOCK = (
    *(SILVAEquilibriumTransformerBlock, nn.LayerNorm, SILVAInjectedSelfAttention, nn.Linear, nn.Linear),
    *(nn.LayerNorm, nn.Sequential, nn.Linear, nn.GELU, nn.Linear),
)


def prepare_block(block: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """`block(state, injection)` with its sums and its scale folded into the matrix products, or None
    if any part of the block has been changed."""
    parts = list(block.modules())
    if len(parts) != len(_PLAIN_BLOCK) or not all(map(is_plain, parts, _PLAIN_BLOCK)):
        return None
    _, first_norm, attention, qkv, output, second_norm, _, widen, gelu, narrow = parts
    if qkv.bias is not None or gelu.approximate != "none":
        return None
    attend, scale = attention.attend, block.state_scale or 1.0

    def prepared(state: Tensor, injection: Tensor) -> Tensor:
        z = state.flatten(0, 1)
        mixed = torch.addmm(injection.flatten(0, 1), first_norm(z), qkv.weight.T).view_as(injection)
        z = output(attend(mixed).flatten(0, 1)).add_(z)
        hidden = _Gelu.apply(widen(second_norm(z)))
        z = torch.addmm(z, hidden, narrow.weight.T, beta=scale, alpha=scale)
        if narrow.bias is not None:
            z = z.add_(narrow.bias, alpha=scale)
        return (z if block.state_scale is None else z.tanh_()).view_as(state)

    return prepared


class _Gelu(torch.autograd.Function):
    """A backward solve passes through here many times, so the dear slope is computed once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.passes, ctx.slope = 0, None
        return F.gelu(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            return torch.ops.aten.gelu_backward(grad, x)
        slope = torch.ops.aten.gelu_backward(torch.ones_like(x), x) if ctx.slope is None else ctx.slope
        ctx.passes += 1
        if ctx.passes > 1:  # An unrolled step is passed only once.
            ctx.slope = slope
        return grad * slope
