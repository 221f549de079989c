"""Splitting for Z = prox(G Z Wᵀ + B), where G = ½(I − Â) and Â is a normalised adjacency."""

from __future__ import annotations

import math
from functools import cached_property, partial

import torch
from torch import Tensor

from ..._torch.modes import full_precision, largest
from ...operators.graph import Propagation, SILVAGraph
from ...operators.linear import Dense, LinearMap, at_least_float32, spectral_norm
from ...operators.splitting import MonotoneOperator
from ...solvers.config import SolverConfig

_MILD_NORM = 1.4  # Up to here plain steps are cheapest, since G and the prox's slope are mostly under 1.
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
        self.adjacency, self.core = adjacency, at_least_float32(core)
        weight, like = Propagation(half_laplacian(adjacency), channels), core.new_empty(0, width)
        super().__init__(weight, margin, partial(_reflection, channels, like, margin), like, exact=False)

    @cached_property
    def typical(self) -> float:
        """W's root mean square singular value. An export cannot read it, and guesses."""
        return 2.0 if torch.compiler.is_exporting() else largest(self.core.norm()) / math.sqrt(len(self.core))

    def _margin(self, size: Tensor | float) -> Tensor:
        """The margin, given a bound on Â in the norm in which it is measured."""
        top = torch.linalg.eigvalsh(self.core + self.core.T)[-1] / 2
        if self.adjacency.is_symmetric():  # G's eigenvalues lie in [0, 1].
            return 1 - top.clamp_min(0)
        return 1 - (top + size * spectral_norm(self.core)) / 2

    @torch.no_grad()
    def certificate(self) -> Tensor:
        """A lower bound on the least eigenvalue of the symmetric part of I − G⊗W."""
        return self._margin(self.adjacency.norm_bound())

    @torch.no_grad()
    def weighted_certificate(self) -> Tensor:
        """The same, in a norm that weights the nodes so that Â's size is its spectral radius.
        A prox is a prox in that norm too, so a positive value proves that there is one solution."""
        if largest(-(margin := self._margin(1.0))) < 0:
            return margin
        plain = self.adjacency.with_values(self.adjacency.values)  # Forgets that the radius is at most 1.
        return self._margin(plain.radius_bound(steps=_CAREFUL_STEPS).clamp_max(1))

    def check_well_posed(self) -> None:
        if torch.compiler.is_exporting() or self.adjacency.is_symmetric():
            return
        if (margin := -largest(-self.weighted_certificate())) <= 0:
            raise ValueError(
                "The graph is directed, and with these weights the monotonicity certificate is "
                f"{margin:.3g}; it must be positive. Give every edge a reverse of the same weight, which "
                "suits any weights, or use SILVAImplicitGraphNetwork."
            )

    def forward_backward(self) -> tuple[float, float]:
        """A step that is proven for ReLU on undirected graphs: I − α(I − gW) contracts for all g up to
        1 if α is under twice the cocoercivity of I − W. Rates depend on the graph and are unknown."""
        identity = torch.eye(len(self.core), dtype=self.core.dtype, device=self.core.device)
        inverse = torch.linalg.inv_ex(identity - self.core)[0]
        return min(1.0, -0.75 * largest(-torch.linalg.eigvalsh(inverse + inverse.T)[0])), math.nan

    def peaceman_rachford(self) -> tuple[float, float]:
        return 1.2 / max(self.typical, 1.2), math.nan

    def settle(self, splitting: str, step: float | None, config: SolverConfig) -> tuple[str, float | None]:
        """The splitting that runs, and its step."""
        if torch.compiler.is_exporting() and step is None:  # The one whose step needs no norm.
            return "peaceman_rachford", None
        if splitting != "auto":
            return splitting, step
        # Plain steps may fail once ‖W‖₂ is over 1, so they are tried only if the solver can take over.
        may_adapt = config.solver == config.backward_solver == "auto" and not config.follows_steps
        if step is None and largest(spectral_norm(self.core)) > (_MILD_NORM if may_adapt else 1):
            return "peaceman_rachford", None
        return "forward_backward", step or 1.0


@torch.no_grad()  # It multiplies residuals, so it needs no gradient even when unrolled.
def _reflection(channels: LinearMap, like: Tensor, margin: float, alpha: float) -> LinearMap:
    """2V − I, where V stands for ((1 + α)I − αG⊗W)⁻¹ and needs no graph product.

    G is replaced by ½, its usual size, on W's part (1 − m)I; and by 1, its largest, on the rest. A
    smaller number there would let W's rotations grow.
    """
    identity = torch.eye(like.shape[1], dtype=like.dtype, device=like.device)
    with full_precision(like.device):
        weight = at_least_float32(channels(identity)).T - (1 - margin) / 2 * identity
    return Dense((2 * torch.linalg.inv_ex((1 + alpha) * identity - alpha * weight)[0] - identity).to(like))
