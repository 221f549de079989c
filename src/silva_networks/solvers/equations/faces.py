"""The pieces on which a proximal operator is smooth, such as the faces of a box, seen through its values."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..products import Product
from .jacobians import Linearization, probes

Prox = Callable[[Tensor, float], Tensor]

_BISECTIONS = 18


def preimage(prox: Prox, z: Tensor, subgradient: Tensor, step: float) -> Tensor:
    """The u with prox(u, step) = z, from a `subgradient` at z that a shorter step has rounded coarsely."""
    u = z + step * subgradient
    for _ in range(2):
        u = u + (z - prox(u, step))
    return u


class Face:
    """The piece of `prox` that holds `u`."""

    def __init__(self, prox: Product, u: Tensor, eps: float) -> None:
        self._prox = prox
        self._eps = eps
        self._here = Linearization(prox, u)
        self._probe = probes(1, u)[0].expand_as(u)
        self._slopes = self.tangential(self._probe)

    def tangential(self, move: Tensor) -> Tensor:
        """What a `move` of u does to z. The Jacobian of a proximal operator is symmetric."""
        return self._here.vjp(move)

    def is_left(self, move: Tensor) -> Tensor:
        return self._look(move)[0][:, 0]

    def exit(self, move: Tensor) -> Tensor:
        """Shortens a `move` out of the face, so that z ends just beyond its edge."""
        inside = depth = torch.zeros_like(move)
        for _ in range(_BISECTIONS):
            middle = (inside + move) / 2
            is_left, bend = self._look(middle)
            inside, move = inside.where(is_left, middle), middle.where(is_left, move)
            depth = torch.where((bend * middle).sum(1, True) < 0, -bend / 2, depth)
        # Right on an edge, rounding decides the slopes. Where z is stopped, u can go deeper on its own.
        return move + depth

    def _look(self, move: Tensor) -> tuple[Tensor, Tensor]:
        """Whether `move` leaves the face, and how far that visibly takes z off its straight line. The slopes
        tell even of a slight crossing, and the values of one that ends on a parallel face."""
        here = self._here
        there = Linearization(self._prox, here.z + move)
        bend = there.value - here.value - self.tangential(move)
        is_bent = bend.abs().amax(1, True) > 16 * self._eps * (here.z.abs() + move.abs()).amax(1, True)
        is_turned = (there.vjp(self._probe) - self._slopes).abs().amax(1, True) > 0.01
        return is_bent | is_turned, bend * is_bent
