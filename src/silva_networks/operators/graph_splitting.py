"""Splitting for Z = prox(G Z Wᵀ + B), where G = ½(I − Â) and Â is a normalised adjacency."""

from __future__ import annotations

import math
from functools import cached_property, partial

import torch
from torch import Tensor

from .graph import Propagation, SILVAGraph
from .linear import Dense, LinearMap, at_least_float32, spectral_norm
from .splitting import MonotoneOperator

_TYPICAL_GAIN = 0.7  # Of G and the prox's slope together, whose worst case is 1.
_SHORTEST_STEP = 0.25  # Forward-backward with a shorter one is dearer than Peaceman-Rachford.
_CAREFUL_STEPS = 64


def half_laplacian(adjacency: SILVAGraph) -> SILVAGraph:
    return adjacency.derive("laplacian", lambda: adjacency.with_values(-0.5 * adjacency.values, 0.5))


class GraphMonotoneOperator(MonotoneOperator):
    """G⊗W. Every bound comes from a matrix of channels and a number for the graph.

    Args:
        core: W without its history, or W on a subspace outside which it is a multiple of I.
    """

    def __init__(
        self, adjacency: SILVAGraph, channels: LinearMap, core: Tensor, margin: float, width: int
    ) -> None:
        self.adjacency, self.channels, self.core = adjacency, channels, at_least_float32(core)
        weight, like = Propagation(half_laplacian(adjacency), channels), core.new_empty(0, width)
        super().__init__(
            weight, margin, partial(_reflection, adjacency, channels, like, margin), like, exact=False
        )

    @cached_property
    def typical(self) -> float:
        return float(self.core.norm()) / math.sqrt(len(self.core))

    @cached_property
    def _norm(self) -> float:
        return float(spectral_norm(self.core))

    @cached_property
    def _top(self) -> float:
        return float(torch.linalg.eigvalsh(self.core + self.core.T)[-1]) / 2

    def _margin(self, size: float) -> float:
        """The margin, given a bound on Â in the norm in which it is measured."""
        if self.adjacency.is_symmetric():  # G's eigenvalues lie within ½·size of ½.
            return 1 - (self._top + size * abs(self._top)) / 2
        return 1 - (self._top + size * self._norm) / 2

    @torch.no_grad()
    def certificate(self) -> Tensor:
        """A lower bound on the least eigenvalue of the symmetric part of I − G⊗W."""
        size = 1.0 if self.adjacency.is_symmetric() else float(self.adjacency.norm_bound())
        return self.core.new_tensor(self._margin(size))

    @torch.no_grad()
    def weighted_certificate(self) -> Tensor:
        """The same, in a norm that weights the nodes so that Â's size is its spectral radius.
        A prox is a prox in that norm too, so a positive value proves that there is one solution."""
        margin = self._margin(1.0)
        if margin <= 0:
            plain = self.adjacency.with_values(self.adjacency.values)  # Forgets that the radius is at most 1.
            margin = self._margin(min(1.0, float(plain.radius_bound(steps=_CAREFUL_STEPS))))
        return self.core.new_tensor(margin)

    def is_well_posed(self) -> bool:
        return self.adjacency.is_symmetric() or bool(self.weighted_certificate() > 0)

    def _step(self, gain: float) -> float:
        """I − α(I − gW) contracts for all g up to `gain` if α is under twice this cocoercivity."""
        shifted = -gain * self.core
        shifted.diagonal().add_(1)
        inverse = torch.linalg.inv_ex(shifted)[0]
        return min(1.0, 0.75 * float(torch.linalg.eigvalsh(inverse + inverse.T)[0]))

    def forward_backward(self) -> tuple[float, float]:
        """A step that is proven for ReLU on undirected graphs. Rates depend on the graph and are unknown."""
        return self._step(1.0), math.nan

    def peaceman_rachford(self) -> tuple[float, float]:
        """A longer step would need a much longer series for its resolvent."""
        return min(1.0, 1 / max(self._norm, 1e-30)), math.nan

    def automatic(self) -> tuple[str, float | None]:
        """The splitting and step that are usually cheapest. If the step proves too long, the solver
        accelerates or damps it."""
        step = self._step(_TYPICAL_GAIN)
        return ("forward_backward", step) if step >= _SHORTEST_STEP else ("peaceman_rachford", None)


def _reflection(
    adjacency: SILVAGraph, channels: LinearMap, like: Tensor, margin: float, alpha: float
) -> LinearMap:
    with torch.no_grad():  # It multiplies residuals, so it needs no gradient even when unrolled.
        identity = torch.eye(like.shape[1], dtype=like.dtype, device=like.device)
        half = alpha / 2 * at_least_float32(channels(identity)).T
        inverse = torch.linalg.inv_ex((1 + alpha) * identity - half)[0]
        coupling = -inverse @ half
        ratio = min(max(float(spectral_norm(coupling)), 1e-3), 0.99)
    terms = math.ceil(math.log(min(alpha, 1.0) * margin / 2) / math.log(ratio))
    neighbours = Propagation(adjacency, Dense(coupling.to(identity)))
    return _Reflection(Dense(2 * inverse.to(identity)), neighbours, terms)


class _Reflection(LinearMap):
    """2V − I for V = (M + ½α·Â⊗W)⁻¹, M = (1 + α)I − ½αW. The series in Â⊗(½αM⁻¹W) converges for
    every monotone W and every α, which the series in G⊗W does not."""

    def __init__(self, own: LinearMap, neighbours: LinearMap, terms: int) -> None:
        self.own, self.neighbours, self.terms = own, neighbours, terms

    def __call__(self, z: Tensor) -> Tensor:
        total = first = self.own(z)
        for _ in range(self.terms - 1):
            total = self.neighbours.affine(total, first)
        return total - z

    @property
    def T(self) -> _Reflection:
        return _Reflection(self.own.T, self.neighbours.T, self.terms)
