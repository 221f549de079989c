"""A transformer layer in which each token attends to itself and to those before it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ...operators.attention import fused_attention, merge_heads, split_heads
from ...operators.linear import at_least_float32
from ...solvers.checks import check_counts, check_number

_ROTARY_BASE = 1000.0
_MIN_QUERY_BLOCK = 32


def causal_attention(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    """Each token attends to the latest `window` tokens, itself included, or else to all so far."""
    batch, heads, length, width = query.shape
    if window is None or window >= length:
        return fused_attention(query, key, value, causal=True)
    # Each block of queries gets only the keys near it, so that no mask is tokens × tokens.
    size = min(max(window, _MIN_QUERY_BLOCK), length)
    blocks = -(-length // size)
    queries = torch.arange(blocks * size, device=query.device).view(blocks, size, 1)
    keys = queries[:, :1] + torch.arange(1 - window, size, device=query.device)
    mask = (keys >= 0) & (keys <= queries) & (keys > queries - window)

    def gather(values: Tensor, positions: Tensor) -> Tensor:
        rows = values.flatten(0, 1).index_select(1, positions.flatten().clamp(0, length - 1))
        return rows.unflatten(1, (blocks, -1))

    output = fused_attention(gather(query, queries), gather(key, keys), gather(value, keys), mask[None])
    return output.reshape(batch, heads, blocks * size, width)[:, :, :length]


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
        self.heads = heads
        self.local_window = local_window
        self._pairs = (dim // heads + 1) // 2  # Rotation takes a head's channels two at a time.
        width = 2 * self._pairs * heads
        self.norm = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * width, bias=False)
        self.output = nn.Linear(width, dim)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, inner_dim), nn.GELU(), nn.Linear(inner_dim, dim)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x))
        rotated = torch.view_as_complex(at_least_float32(qkv).unflatten(2, (-1, 2))) * self.rotations(x)
        query, key, value = split_heads(torch.view_as_real(rotated).flatten(2).to(qkv.dtype), self.heads)
        h = x + self.dropout(self.output(merge_heads(causal_attention(query, key, value, self.local_window))))
        return h + self.dropout(self.feed_forward(h))

    def rotations(self, x: Tensor) -> Tensor:
        """Unit complex numbers that rotate each pair of channels by an angle that grows with the
        position. V's are 1, so that one product serves the packed Q, K and V."""
        length = x.shape[1]
        dtype = torch.promote_types(x.dtype, torch.float32)
        steps = torch.arange(max(length, self._pairs), dtype=dtype, device=x.device)
        angles = torch.outer(steps[:length], _ROTARY_BASE ** (-steps[: self._pairs] / self._pairs))
        rotation = torch.complex(angles.cos(), angles.sin())
        packed = torch.stack((rotation, rotation, torch.ones_like(rotation)), 1)
        return packed.repeat(1, 1, self.heads).flatten(1)
