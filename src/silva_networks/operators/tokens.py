"""Tokens: their indices, their positions on a grid, and transformer blocks on them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._torch.modes import uncompiled, unwrapped
from ..solvers.checks import check_counts, check_number
from .activations import Gelu
from .attention import Heads, SILVAInjectedSelfAttention
from .stock import is_stock, outline


@uncompiled
def check_indices(name: str, indices: Tensor, count: int) -> None:
    if torch.compiler.is_exporting():  # There the embedding's own check must do.
        return
    values = unwrapped(indices)
    if len(strays := values[(values < 0) | (values >= count)]):
        raise ValueError(f"{name} must be from 0 to {count - 1}; got {int(strays[0])}.")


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
        super().__init__(attend.dim, attend.heads, width, 0.0, "gelu", batch_first=True, norm_first=True)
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
            nn.Linear(dim, expansion * dim), Gelu(), nn.Linear(expansion * dim, dim)
        )
        self._built = outline(self)

    def forward(self, state: Tensor, qkv_injection: Tensor, class_injection: Tensor | None = None) -> Tensor:
        state = state + self.attention(self.attention_norm(state), qkv_injection, class_injection)
        state = state + self.feed_forward(self.feed_forward_norm(state))
        return state if self.state_scale is None else torch.tanh(self.state_scale * state)


def is_stock_block(block: nn.Module) -> bool:
    return type(block) is SILVAEquilibriumTransformerBlock and is_stock(block._built, block)
