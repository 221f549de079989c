"""A transformer layer in which each token attends to itself and to those before it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ...operators.activations import Gelu
from ...operators.attention import causal_attention, merge_heads, split_heads
from ...operators.linear import at_least_float32
from ...solvers.checks import check_counts, check_number

_ROTARY_BASE = 1000.0


class CausalBlock(nn.Module):
    """A pre-norm layer of attention and an MLP, with rotary positions (Su et al., 2021).

    `local_window` counts the tokens that each one attends to, itself included.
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
        self._pairs = (dim // heads + 1) // 2  # Rotation takes a head's channels two at a time.
        width = 2 * self._pairs * heads
        self.norm = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * width, bias=False)
        self.output = nn.Linear(width, dim)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, inner_dim), Gelu(), nn.Linear(inner_dim, dim)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x))
        turned = torch.view_as_complex(at_least_float32(qkv).unflatten(2, (-1, 2))) * self.turns(x)
        query, key, value = split_heads(torch.view_as_real(turned).flatten(2).to(qkv.dtype), self.heads)
        h = x + self.dropout(self.output(merge_heads(causal_attention(query, key, value, self.local_window))))
        return h + self.dropout(self.feed_forward(h))

    def turns(self, x: Tensor) -> Tensor:
        """Unit complex numbers that turn Q's and K's pairs of channels further at each position, so
        that scores depend on the distance between tokens. V turns by zero, to spare cutting it out."""
        length, pairs = x.shape[1], self._pairs
        steps = torch.arange(max(length, pairs), dtype=at_least_float32(x[:0]).dtype, device=x.device)
        angles = torch.outer(steps[:length], _ROTARY_BASE ** (-steps[:pairs] / pairs))
        turn = torch.complex(angles.cos(), angles.sin())
        return torch.stack((turn, turn, torch.ones_like(turn)), 1).repeat(1, 1, self.heads).flatten(1)
