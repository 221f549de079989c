"""A transformer layer in which each token attends to itself and to those before it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..solvers.checks import check_counts, check_number
from .attention import fused_attention, merge_heads, split_heads

_LONGEST_PERIOD = 1000.0


class CausalBlock(nn.Module):
    """h = x + Attention(z), then h + MLP(LayerNorm(h)), with rotary positions (Su et al., 2021).

    With z = LayerNorm(x) it is an ordinary pre-norm layer. `local_window` counts the tokens that
    each one attends to, itself included.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        dropout: float = 0.0,
        local_window: int | None = None,
        inner_dim: int | None = None,
    ) -> None:
        super().__init__()
        inner_dim = 4 * dim if inner_dim is None else inner_dim
        check_counts(dim=dim, heads=heads, inner_dim=inner_dim)
        check_number("dropout", dropout, 0, 1, closed="low")
        if local_window is not None:
            check_counts(local_window=local_window)
        if dim % heads:
            raise ValueError(f"dim must be a multiple of heads; got dim={dim} and heads={heads}.")
        self.heads, self.local_window = heads, local_window
        width = dim + heads * (dim // heads % 2)  # Rotation takes a head's channels in pairs.
        self.qkv = nn.Linear(dim, 3 * width, bias=False)
        self.output = nn.Linear(width, dim)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, inner_dim), nn.GELU(), nn.Linear(inner_dim, dim)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, z: Tensor, x: Tensor) -> Tensor:
        query, key, value = split_heads(_rotated(self.qkv(z), self.heads), self.heads)
        mask, length = None, z.shape[1]
        if self.local_window is not None and self.local_window < length:
            mask = z.new_ones(length, length, dtype=torch.bool).tril().triu(1 - self.local_window)
        attended = fused_attention(query, key, value, mask, causal=mask is None)
        h = x + self.dropout(self.output(merge_heads(attended)))
        return h + self.dropout(self.feed_forward(h))


def _rotated(qkv: Tensor, heads: int) -> Tensor:
    """Turns Q's and K's pairs of channels by angles that grow with the position, so that scores
    depend on the distance between tokens. V turns by zero, which spares cutting it out."""
    length, pairs = qkv.shape[1], qkv.shape[2] // (6 * heads)
    wide = qkv.to(torch.promote_types(qkv.dtype, torch.float32))
    steps = torch.arange(max(length, pairs), dtype=wide.dtype, device=qkv.device)
    angles = torch.outer(steps[:length], _LONGEST_PERIOD ** (-steps[:pairs] / pairs))
    turn = torch.complex(angles.cos(), angles.sin())
    turns = torch.stack((turn, turn, torch.ones_like(turn)), 1).repeat(1, 1, heads).flatten(1)
    turned = torch.view_as_complex(wide.unflatten(2, (-1, 2))) * turns
    return torch.view_as_real(turned).flatten(2).to(qkv.dtype)
