"""The transformer's blocks, its attention and its positions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...operators.attention import QUERY_CHUNK, explicit_attention, fused_attention, merge_heads, split_heads
from ...solvers.checks import check_choice, check_counts, check_number, check_shape


def grid_positions(rows: int, columns: int, like: Tensor) -> Tensor:
    """Sines and cosines of each patch's row, then of its column, as wide as `like`'s last axis."""
    dim = like.shape[-1]
    options: dict[str, Any] = {"dtype": torch.promote_types(like.dtype, torch.float32), "device": like.device}
    frequencies = 10 ** torch.linspace(0, -4, -(-dim // 4), **options)
    grid = torch.cartesian_prod(torch.arange(rows, **options), torch.arange(columns, **options))
    angles = grid[:, :, None] * frequencies
    return torch.cat((angles.sin(), angles.cos()), 2).flatten(1)[:, :dim].to(like.dtype)


def _check_attention(dim: int, heads: int, mode: str, chunk_size: int | None) -> None:
    check_counts(dim=dim, heads=heads)
    check_choice("attention_mode", mode, ("auto", "sdpa", "chunked", "manual"))
    if dim % heads:
        raise ValueError(f"The width must be a multiple of heads; got {dim} and {heads}.")
    if chunk_size is not None:
        check_counts(query_chunk_size=chunk_size)


def attend(qkv: Tensor, heads: int, mode: str, chunk_size: int | None) -> Tensor:
    """Self-attention from (batch, tokens, 3·dim) projections to (batch, tokens, dim)."""
    query, key, value = split_heads(qkv, heads)
    attention = explicit_attention if mode == "manual" else fused_attention
    if chunk_size is None and mode != "chunked":
        return merge_heads(attention(query, key, value))
    chunks = query.split(chunk_size or QUERY_CHUNK, 2)
    return torch.cat([merge_heads(attention(chunk, key, value)) for chunk in chunks], 1)


class _SelfAttention(nn.MultiheadAttention):
    """PyTorch's weights, with an attention that has second derivatives."""

    def __init__(self, dim: int, heads: int, mode: str, chunk_size: int | None) -> None:
        _check_attention(dim, heads, mode, chunk_size)
        super().__init__(dim, heads, batch_first=True)
        self.mode = mode
        self.chunk_size = chunk_size

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        qkv = F.linear(tokens, self.in_proj_weight, self.in_proj_bias)
        return self.out_proj(attend(qkv, self.num_heads, self.mode, self.chunk_size))


class InjectionBlock(nn.Module):
    """A pre-norm encoder layer, with the weights of `nn.TransformerEncoderLayer`."""

    def __init__(self, dim: int, heads: int, expansion: int, mode: str, chunk_size: int | None) -> None:
        super().__init__()
        self.self_attn = _SelfAttention(dim, heads, mode, chunk_size)
        self.linear1 = nn.Linear(dim, expansion * dim)
        self.linear2 = nn.Linear(expansion * dim, dim)
        self.norm1 = nn.LayerNorm(dim)
        self.norm2 = nn.LayerNorm(dim)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.self_attn(self.norm1(tokens))
        return tokens + self.linear2(F.gelu(self.linear1(self.norm2(tokens))))


class SILVAInjectedSelfAttention(nn.Module):
    """Self-attention whose projections are (Q, K, V) = W·state + qkv_injection + class_injection.

    Args:
        dim: The width of a token.
        heads: The number of heads, which must divide `dim`.
        attention_mode: `auto` and `sdpa` use PyTorch's fused kernel, `chunked` gives it 256 queries
            at a time, and `manual` is the explicit formula. All give the same values and have
            second derivatives.
        query_chunk_size: Attend from this many queries at a time, in any mode.

    Raises:
        ValueError: `heads` does not divide `dim`, or the mode is unknown.

    Examples:
        >>> attention = SILVAInjectedSelfAttention(8, heads=2)
        >>> attention(torch.randn(2, 5, 8), torch.randn(2, 5, 24)).shape
        torch.Size([2, 5, 8])
    """

    def __init__(
        self, dim: int, heads: int = 4, *, attention_mode: str = "auto", query_chunk_size: int | None = None
    ) -> None:
        super().__init__()
        _check_attention(dim, heads, attention_mode, query_chunk_size)
        self.dim = dim
        self.heads = heads
        self.attention_mode = attention_mode
        self.query_chunk_size = query_chunk_size
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.output = nn.Linear(dim, dim)

    def forward(self, state: Tensor, qkv_injection: Tensor, class_injection: Tensor | None = None) -> Tensor:
        """Attends from every token to every token.

        Args:
            state: (batch, tokens, dim).
            qkv_injection: (batch, tokens, 3·dim), added to Q, K and V in that order.
            class_injection: (batch, 3·dim), added likewise at every token.

        Returns:
            The output projection of the heads, shaped like `state`.

        Raises:
            ValueError: A shape is wrong.
        """
        check_shape("state", state, "batch", "tokens", self.dim)
        check_shape("qkv_injection", qkv_injection, *state.shape[:2], 3 * self.dim)
        qkv = self.qkv(state) + qkv_injection
        if class_injection is not None:
            check_shape("class_injection", class_injection, state.shape[0], 3 * self.dim)
            qkv = qkv + class_injection[:, None]
        return self.output(attend(qkv, self.heads, self.attention_mode, self.query_chunk_size))


class SILVAEquilibriumTransformerBlock(nn.Module):
    """h = z + attention(LN z, injection), then tanh(state_scale·(h + MLP(LN h))).

    Args:
        dim: The width of a token.
        heads: The number of attention heads, which must divide `dim`.
        expansion: The MLP's hidden width, over `dim`.
        state_scale: The factor inside the tanh. `None` gives the plain residual block
            h + MLP(LN h), which has no fixed point.
        attention_mode: As for `SILVAInjectedSelfAttention`.
        query_chunk_size: As for `SILVAInjectedSelfAttention`.

    Raises:
        ValueError: A size or `state_scale` is not positive, or `heads` does not divide `dim`.

    Examples:
        >>> block = SILVAEquilibriumTransformerBlock(8, heads=2)
        >>> block(torch.zeros(2, 5, 8), torch.randn(2, 5, 24)).shape
        torch.Size([2, 5, 8])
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
        """Applies the block once.

        Args:
            state: (batch, tokens, dim).
            qkv_injection: (batch, tokens, 3·dim), added to the attention's projections.
            class_injection: (batch, 3·dim), added to them at every token.

        Returns:
            The next state, shaped like `state`.
        """
        state = state + self.attention(self.attention_norm(state), qkv_injection, class_injection)
        state = state + self.feed_forward(self.feed_forward_norm(state))
        return state if self.state_scale is None else torch.tanh(self.state_scale * state)
