"""The default transition on sets of particles, and the attention that it is made of."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...operators.attention import fused_attention, merge_heads
from ...operators.gate import fingerprint
from ...solvers.checks import check_counts, check_shape
from .measures import valid_particles


class _Attention(nn.Module):
    """Residual attention to a set, followed by RMS normalisation."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.RMSNorm(width, 1e-5)
        self.query = nn.Linear(width, width)
        self.memory = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(self, particles: Tensor, others: Tensor, mask: Tensor) -> Tensor:
        query = self.query(particles).unflatten(2, (self.heads, -1)).transpose(1, 2)
        key, value = self.memory(others).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = merge_heads(fused_attention(query, key, value, mask[:, None, None]))
        return self.norm(particles + self.output(attended))


class EncodedContext(NamedTuple):
    """The part of F(Z, X) that depends on X alone, which a descent computes once."""

    particles: Tensor
    mask: Tensor
    gain: Tensor
    shift: Tensor


def _pointwise(in_dim: int, width: int, out_dim: int, dropout: float = 0.0) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_dim, width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, out_dim))


class SILVADistributionalTransition(nn.Module):
    """F(Z, X): equivariant in the order of the latent particles and invariant in that of the context.

    Each set attends to itself. The latent particles are then scaled and shifted by the context's
    mean, attend to the context, and pass through a pointwise network. Nothing encodes a position.

    Args:
        input_dim: Features of a context particle.
        latent_dim: Features of a latent particle.
        heads: Attention heads.
        hidden_dim: The inner width, a multiple of `heads`; by default at least 16 and `latent_dim`.
        dropout: In the last pointwise network.

    Raises:
        ValueError: A size is not positive, or `heads` does not divide `hidden_dim`.

    Examples:
        >>> transition = SILVADistributionalTransition(input_dim=2, latent_dim=4)
        >>> transition(torch.randn(3, 5, 4), torch.randn(3, 9, 2)).shape
        torch.Size([3, 5, 4])
    """

    def __init__(
        self,
        input_dim: int,
        latent_dim: int,
        *,
        heads: int = 1,
        hidden_dim: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_counts(input_dim=input_dim, latent_dim=latent_dim, heads=heads)
        width = heads * -(-max(16, latent_dim) // heads) if hidden_dim is None else hidden_dim
        check_counts(hidden_dim=width)
        if width % heads:
            raise ValueError(f"hidden_dim must be a multiple of heads; got {width} and {heads}.")
        self.input_dim = input_dim
        self.latent_dim = latent_dim
        self.context_lift = _pointwise(input_dim, width, width)
        self.latent_lift = nn.Linear(latent_dim, width)
        self.context_attention = _Attention(width, heads)
        self.latent_attention = _Attention(width, heads)
        self.cross_attention = _Attention(width, heads)
        self.gate = nn.Linear(width, 2 * width)
        self.head = _pointwise(width, 2 * width, latent_dim, dropout)
        self._fingerprint = fingerprint(self)

    def forward(
        self,
        latent: Tensor,
        context: Tensor,
        *,
        latent_mask: Tensor | None = None,
        context_mask: Tensor | None = None,
    ) -> Tensor:
        """Maps the latent particles, given the context.

        Args:
            latent: Z, of shape (batch, particles, latent_dim).
            context: X, of shape (batch, context particles, input_dim).
            latent_mask: (batch, particles), true at real particles.
            context_mask: (batch, context particles), likewise.

        Returns:
            F(Z, X), shaped like `latent`, and zero at its padding.

        Raises:
            ValueError: A shape is wrong, or a sample has no real particle.
        """
        check_shape("context", context, "batch", "particles", self.input_dim)
        check_shape("latent", latent, len(context), "particles", self.latent_dim)
        latent, latent_mask = valid_particles("latent", latent, latent_mask)
        context, context_mask = valid_particles("context", context, context_mask)
        return self._move(latent, latent_mask, self._encode(context, context_mask)) * latent_mask[..., None]

    def _encode(self, context: Tensor, mask: Tensor) -> EncodedContext:
        context = self.context_lift(context)
        context = self.context_attention(context, context, mask)
        weights = mask.to(context.dtype)[:, None]
        gain, shift = self.gate((weights / weights.sum(2, keepdim=True)) @ context).chunk(2, 2)
        return EncodedContext(context, mask, 1 + gain, shift)

    def _move(self, latent: Tensor, mask: Tensor, context: EncodedContext) -> Tensor:
        hidden = torch.addcmul(context.shift, self.latent_lift(latent), context.gain)
        hidden = self.latent_attention(hidden, hidden, mask)
        return self.head(self.cross_attention(hidden, context.particles, context.mask))
