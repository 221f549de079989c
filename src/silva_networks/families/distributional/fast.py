"""The default transition with its pullback written out, so that the descent needs no autograd.

On small sets a step's time goes on the number of its operations, not on their size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._torch.derivatives import gelu_backward, softmax_backward
from ..._torch.modes import autocast_dtype
from ...solvers.products import Product
from .layers import EncodedContext

WithPullback = Callable[[Tensor], tuple[Tensor, Product]]  # z ↦ (F(z), v ↦ Jᵀv)

_MAX_HEADS_TIMES_WIDTH = 128
_MAX_PARTICLES = 512


def is_faster_written_out(transition: Any, context: EncodedContext, latent_mask: Tensor) -> bool:
    """Beyond these sizes autograd through fused attention is faster. Autocast would mix dtypes."""
    batch, count, width = context.particles.shape
    return (
        batch > 0
        and transition.latent_attention.heads * width <= _MAX_HEADS_TIMES_WIDTH
        and count + latent_mask.shape[1] <= _MAX_PARTICLES
        and not autocast_dtype(latent_mask.device)
    )


def written_out(transition: Any, context: EncodedContext, latent_mask: Tensor) -> WithPullback:
    """Z ↦ F(Z, X) and its pullback, for an unmodified `SILVADistributionalTransition`."""
    lift = transition.latent_lift.weight.T * context.gain
    offset = torch.addcmul(context.shift, transition.latent_lift.bias, context.gain)
    self_attention = _attention(transition.latent_attention, None, latent_mask)
    cross_attention = _attention(transition.cross_attention, context.particles, context.mask)
    widen, _, _, narrow = transition.head

    def evaluate(latent: Tensor) -> tuple[Tensor, Product]:
        hidden, self_pullback = self_attention(torch.baddbmm(offset, latent, lift).flatten(0, 1))
        hidden, cross_pullback = cross_attention(hidden)
        inner = F.linear(hidden, widen.weight, widen.bias)

        def pullback(v: Tensor) -> Tensor:
            v = gelu_backward(v.flatten(0, 1).mm(narrow.weight), inner).mm(widen.weight)
            return self_pullback(cross_pullback(v)).view(*latent.shape[:2], -1).bmm(lift.mT)

        return F.linear(F.gelu(inner), narrow.weight, narrow.bias).view_as(latent), pullback

    return evaluate


def _attention(layer: Any, others: Tensor | None, mask: Tensor) -> WithPullback:
    """Attention to `others`, or else to the particles themselves. The particles of all samples are
    the rows of one matrix.

    Each head's QKᵀ and VO are multiplied out, so that keys and values are the set itself. That is
    `heads` times the arithmetic in a third of the operations, and it stores the attention weights.
    """
    heads = layer.heads
    width = layer.query.in_features
    key, value = layer.memory.weight.view(2, heads, -1, width)
    key = key * (width // heads) ** -0.5  # A bias of the keys cancels in the softmax.
    qk = (key.mT @ layer.query.weight.view(heads, -1, width)).flatten(0, 1)
    qk_bias = (layer.query.bias.view(heads, 1, -1) @ key).flatten()
    vo = (value.mT @ layer.output.weight.T.unflatten(0, (heads, -1))).flatten(0, 1)
    vo_bias = layer.output(layer.memory.bias[width:])
    qk_t = qk.T
    vo_t = vo.T
    gain = layer.norm.weight
    eps = gain.new_full((), layer.norm.eps)
    padding = torch.where(mask[:, None], 0, -torch.inf).to(gain.dtype)
    sets = (len(mask), -1, width)
    rows = (-1, heads * width)

    def attend(particles: Tensor) -> tuple[Tensor, Product]:
        keys = particles.view(sets) if others is None else others
        keys_t = keys.mT
        queries = torch.addmm(qk_bias, particles, qk_t).view(sets)
        weights = torch.baddbmm(padding, queries, keys_t).softmax(2)
        total = torch.addmm(particles + vo_bias, weights.bmm(keys).view(rows), vo)
        length = torch.linalg.vector_norm(total, dim=1, keepdim=True)
        inverse_rms = torch.addcmul(eps, length, length, value=1 / width).rsqrt()
        unit = total * inverse_rms

        def pullback(v: Tensor) -> Tensor:
            v = v * gain * inverse_rms
            v = torch.addcmul(v, unit, (v * unit).sum(1, keepdim=True), value=-1 / width)
            attended_grad = v.mm(vo_t).view(sets)
            score_grad = softmax_backward(attended_grad.bmm(keys_t), weights)
            v = torch.addmm(v, score_grad.bmm(keys).view(rows), qk)
            if others is not None:
                return v
            return (
                v.view(sets)
                .baddbmm(weights.mT, attended_grad)
                .baddbmm(score_grad.mT, queries)
                .view(-1, width)
            )

        return unit * gain, pullback

    return attend
