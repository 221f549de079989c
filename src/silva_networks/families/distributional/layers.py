"""The default transition on sets of particles, and the attention that it is made of."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import autocast_dtype
from ...operators.attention import fused_attention, merge_heads
from ...operators.layer import is_plain
from ...solvers.checks import check_counts, check_shape
from ...solvers.products import Product
from .measures import valid_particles

Linearised = Callable[[Tensor], tuple[Tensor, Product]]  # A value, and v ↦ Jᵀv there.

_EPS = 1e-5
# Up to this heads × width and this many particles, a step costs its operations' number, not their size.
_NARROW, _FEW_PARTICLES = 128, 512


class _Attention(nn.Module):
    """A residual read from a set, which may be remembered for many reads."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.RMSNorm(width, _EPS)
        self.query = nn.Linear(width, width)
        self.memory = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def remember(self, particles: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        key, value = self.memory(particles).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return key, value, mask[:, None, None]

    def forward(self, particles: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        query = self.query(particles).unflatten(2, (self.heads, -1)).transpose(1, 2)
        return self.norm(particles + self.output(merge_heads(fused_attention(query, key, value, mask))))

    def linearised(self, others: Tensor | None, mask: Tensor) -> Linearised:
        """The read from `others`, or else from the particles themselves, with its pullback written
        out. Particles are rows of one matrix, a sample after another.

        Each head's QKᵀ and VO are multiplied out, so that keys and values are the set itself. That is
        `heads` times the arithmetic in a third of the operations, and it stores the attention weights.
        """
        heads, width, gain = self.heads, self.query.in_features, self.norm.weight
        key, value = self.memory.weight.view(2, heads, -1, width)
        key = key * (width // heads) ** -0.5  # A bias of the keys cancels in the softmax.
        ask = (key.mT @ self.query.weight.view(heads, -1, width)).flatten(0, 1)
        ask_bias = (self.query.bias.view(heads, 1, -1) @ key).flatten()
        tell = (value.mT @ self.output.weight.T.unflatten(0, (heads, -1))).flatten(0, 1)
        tell_bias = self.output(self.memory.bias[width:])
        ask_t, tell_t, eps = ask.T, tell.T, gain.new_full((), _EPS)
        hidden = torch.where(mask[:, None], 0, -torch.inf).to(gain.dtype)
        sets, rows = (len(mask), -1, width), (-1, heads * width)

        def read(particles: Tensor) -> tuple[Tensor, Product]:
            keys = particles.view(sets) if others is None else others
            keys_t, queries = keys.mT, torch.addmm(ask_bias, particles, ask_t).view(sets)
            shares = torch.baddbmm(hidden, queries, keys_t).softmax(2)
            total = torch.addmm(particles + tell_bias, shares.bmm(keys).view(rows), tell)
            length = torch.linalg.vector_norm(total, dim=1, keepdim=True)
            shrink = torch.addcmul(eps, length, length, value=1 / width).rsqrt()
            unit = total * shrink

            def pull(v: Tensor) -> Tensor:
                v = v * gain * shrink
                v = torch.addcmul(v, unit, (v * unit).sum(1, keepdim=True), value=-1 / width)
                mixed = v.mm(tell_t).view(sets)
                scores = torch._softmax_backward_data(mixed.bmm(keys_t), shares, 2, shares.dtype)
                v = torch.addmm(v, scores.bmm(keys).view(rows), ask)
                if others is None:
                    v = v.view(sets).baddbmm(shares.mT, mixed).baddbmm(scores.mT, queries).view(-1, width)
                return v

            return unit * gain, pull

        return read


def _pointwise(in_dim: int, width: int, out_dim: int, dropout: float = 0.0) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_dim, width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, out_dim))


class SILVADistributionalTransition(nn.Module):
    """F(Z, X): equivariant in the order of the latent particles and invariant in that of the context.

    Each set attends to itself, the latent set meets the pooled context bilinearly and attends to the
    context, and a pointwise network ends. Nothing encodes a row's position.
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
        self.input_dim, self.latent_dim = input_dim, latent_dim
        self.context_lift = _pointwise(input_dim, width, width)
        self.latent_lift = nn.Linear(latent_dim, width)
        self.context_attention, self.latent_attention, self.cross_attention = (
            _Attention(width, heads) for _ in range(3)
        )
        self.gate = nn.Linear(width, 2 * width)
        self.head = _pointwise(width, 2 * width, latent_dim, dropout)
        self._built_as = self._structure()

    def _structure(self) -> list[object]:
        return [is_plain(part, type(part)) and (type(part), part.extra_repr()) for part in self.modules()]

    def bind(
        self, context: Tensor, latent_mask: Tensor, context_mask: Tensor
    ) -> tuple[Product, Callable[[], Linearised | None]]:
        """Z ↦ F(Z, X), with the work on X done once, and a way to `_linearise` it. Padding must be finite."""
        context = self.context_lift(context)
        context = self.context_attention(context, *self.context_attention.remember(context, context_mask))
        shares = context_mask.to(context.dtype)[:, None]
        gain, shift = self.gate((shares / shares.sum(2, keepdim=True)) @ context).chunk(2, 2)
        gain, memory = 1 + gain, self.cross_attention.remember(context, context_mask)

        def move(latent: Tensor) -> Tensor:
            hidden = torch.addcmul(shift, self.latent_lift(latent), gain)
            hidden = self.latent_attention(hidden, *self.latent_attention.remember(hidden, latent_mask))
            return self.head(self.cross_attention(hidden, *memory))

        return move, partial(self._linearise, context, gain, shift, latent_mask, context_mask)

    def _linearise(
        self, context: Tensor, gain: Tensor, shift: Tensor, latent_mask: Tensor, context_mask: Tensor
    ) -> Linearised | None:
        """F with its pullback written out, if no part was changed and that is faster than autograd."""
        batch, count, width = context.shape
        heads, count = self.latent_attention.heads, count + latent_mask.shape[1]
        small = heads * width <= _NARROW and count <= _FEW_PARTICLES
        if not (batch and small) or autocast_dtype(context.device):
            return None
        dropout: Any = self.head[2] if self._structure() == self._built_as else None
        if dropout is None or (dropout.training and dropout.p):
            return None
        lift, offset = self.latent_lift.weight.T * gain, torch.addcmul(shift, self.latent_lift.bias, gain)
        among = self.latent_attention.linearised(None, latent_mask)
        across = self.cross_attention.linearised(context, context_mask)
        (widen, inner_bias), (narrow, outer_bias) = (tuple(self.head[i].parameters()) for i in (0, 3))

        def move(latent: Tensor) -> tuple[Tensor, Product]:
            hidden, pull_among = among(torch.baddbmm(offset, latent, lift).flatten(0, 1))
            hidden, pull_across = across(hidden)
            inner = F.linear(hidden, widen, inner_bias)

            def pull(v: Tensor) -> Tensor:
                v = torch.ops.aten.gelu_backward.default(v.flatten(0, 1).mm(narrow), inner).mm(widen)
                return pull_among(pull_across(v)).view(*latent.shape[:2], -1).bmm(lift.mT)

            return F.linear(F.gelu(inner), narrow, outer_bias).view_as(latent), pull

        return move

    def forward(
        self,
        latent: Tensor,
        context: Tensor,
        *,
        latent_mask: Tensor | None = None,
        context_mask: Tensor | None = None,
    ) -> Tensor:
        check_shape("context", context, "batch", "particles", self.input_dim)
        check_shape("latent", latent, len(context), "particles", self.latent_dim)
        latent, latent_mask = valid_particles("latent", latent, latent_mask)
        context, context_mask = valid_particles("context", context, context_mask)
        return self.bind(context, latent_mask, context_mask)[0](latent) * latent_mask[..., None]
