"""Certificates and splitting for Z = prox(G Z Wᵀ + B), where G = ½(I − Â) and Â is a normalised graph."""

from __future__ import annotations

import math
from functools import cached_property, partial

import torch
from torch import Tensor

from ..._torch.modes import full_precision, is_exporting, largest
from ...operators.graph import Propagation, SILVAGraph, graph_problem
from ...operators.layer import Activation
from ...operators.linear import (
    Dense,
    LinearMap,
    add_identity_,
    at_least_float32,
    spectral_norm,
    with_cpu_fallback,
)
from ...operators.pooling import pool
from ...operators.splitting import MonotoneOperator, monotone_problem
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem

_MILD_NORM = 1.4  # Up to here plain steps are cheapest, since G and the prox's slope are mostly under 1.
_CAREFUL_STEPS = 64


def half_laplacian(adjacency: SILVAGraph) -> SILVAGraph:
    """G."""
    return adjacency.derive("laplacian", lambda: adjacency.with_values(-0.5 * adjacency.values, 0.5))


def largest_symmetric_eigenvalue(matrix: Tensor) -> Tensor:
    """The largest eigenvalue of the matrix's symmetric part."""
    return with_cpu_fallback(torch.linalg.eigvalsh, matrix + matrix.T)[-1] / 2


class LowRank(LinearMap):
    """shift·I + left·rightᵀ along the last axis of a matrix, without forming it."""

    def __init__(self, shift: float, left: Tensor, right: Tensor) -> None:
        self.shift = shift
        self.left = left
        self.right = right

    def __call__(self, z: Tensor) -> Tensor:
        return torch.addmm(z, z @ self.right, self.left.t(), beta=self.shift)

    @property
    def T(self) -> LowRank:
        return LowRank(self.shift, self.right, self.left)

    @torch.no_grad()
    def core(self) -> Tensor:
        """The map on the span of its factors and on one direction outside it.

        `left` and `right` span the same subspace, so this small matrix has the singular values and
        the symmetric part's eigenvalues of the whole.
        """
        left = at_least_float32(self.left)
        right = at_least_float32(self.right)
        basis = with_cpu_fallback(lambda span: torch.linalg.qr(span).Q, torch.cat((right, right[:, :1]), 1))
        with full_precision(left.device):
            return add_identity_((basis.T @ left) @ (right.T @ basis), self.shift)


class GraphMonotoneOperator(MonotoneOperator):
    """G⊗W. Every bound comes from a small matrix for W and one number for the graph.

    Args:
        graphs: Each node's graph, if this is a batch of them.
    """

    def __init__(
        self, adjacency: SILVAGraph, channels: Dense | LowRank, margin: float, graphs: Tensor | None
    ) -> None:
        if isinstance(channels, Dense):
            like = channels.matrix.new_empty(0, len(channels.matrix))
            self.core = at_least_float32(channels.matrix.detach())
        else:
            like = channels.left.new_empty(0, len(channels.left))
            self.core = channels.core()
        self.adjacency = adjacency
        self.graphs = graphs
        weight = Propagation(half_laplacian(adjacency), channels)
        super().__init__(weight, margin, partial(_reflection, channels, like, margin), like, exact=False)

    @cached_property
    def typical(self) -> float:
        """W's root mean square singular value. An export cannot read it, and guesses."""
        return 2.0 if is_exporting() else largest(self.core.norm()) / math.sqrt(len(self.core))

    def _certificate_given(self, graph_norm: Tensor | float, directed: Tensor | None = None) -> Tensor:
        """The certificate, from a bound on Â in the norm in which it is measured.

        With `directed`, which says whether each node's graph is, it is that of the worst graph.
        """
        top = largest_symmetric_eigenvalue(self.core)
        undirected = 1 - top.clamp_min(0)  # G's eigenvalues then lie in [0, 1].
        if self.adjacency.is_symmetric():
            return undirected
        general = 1 - (top + graph_norm * spectral_norm(self.core)) / 2
        return general if directed is None else torch.where(directed, general, undirected).amin()

    @torch.no_grad()
    def certificate(self) -> Tensor:
        """A lower bound on the least eigenvalue of the symmetric part of I − G⊗W."""
        return self._certificate_given(self.adjacency.norm_bound())

    @torch.no_grad()
    def weighted_certificate(self) -> Tensor:
        """The same, in a norm that weights the nodes so that Â's norm is its spectral radius.

        A prox is a prox in that norm too, so a positive value proves that there is one solution.
        """
        quick = self._certificate_given(1.0)
        if largest(-quick) < 0:
            return quick
        # A normalised graph reports its known bound of 1. A copy is bounded afresh, often lower.
        adjacency = self.adjacency.with_values(self.adjacency.values)
        radius = adjacency.radius_bound(self.graphs, _CAREFUL_STEPS).clamp_max(1)
        if self.graphs is None:
            return self._certificate_given(radius)
        directed = pool(adjacency.directed_nodes()[:, None].float(), self.graphs, "max")[self.graphs, 0]
        return self._certificate_given(radius, directed > 0)

    def check_well_posed(self) -> None:
        """Refuses a directed graph on which one solution cannot be certified."""
        if is_exporting() or self.adjacency.is_symmetric():
            return
        if (margin := -largest(-self.weighted_certificate())) <= 0:
            raise ValueError(
                "The graph is directed, and with these weights the monotonicity certificate is "
                f"{margin:.3g}; it must be positive. Give every edge a reverse of the same weight, which "
                "suits any weights, or use SILVAImplicitGraphNetwork."
            )

    def forward_backward(self) -> tuple[float, float]:
        """A step that is proven for ReLU on undirected graphs. The rate depends on the graph: NaN.

        I − α(I − gW) contracts for every g up to 1 if α is under twice the cocoercivity of I − W.
        """
        identity = torch.eye(len(self.core), dtype=self.core.dtype, device=self.core.device)
        inverse = torch.linalg.inv_ex(identity - self.core)[0]
        cocoercivity = -largest(largest_symmetric_eigenvalue(-inverse))
        return min(1.0, 1.5 * cocoercivity), math.nan

    def peaceman_rachford(self) -> tuple[float, float]:
        return 1.2 / max(self.typical, 1.2), math.nan

    def choose_splitting(
        self, splitting: str, step: float | None, config: SolverConfig
    ) -> tuple[str, float | None]:
        """The splitting that runs, and its step, or None for the splitting's own."""
        if is_exporting() and step is None:  # Only this one's step needs no norm.
            return "peaceman_rachford", None
        if splitting != "auto":
            return splitting, step
        # Plain steps may fail once ‖W‖₂ is over 1, so they are tried only if the solver can take over.
        may_adapt = config.solver == config.backward_solver == "auto" and not config.follows_steps
        if step is None and largest(spectral_norm(self.core)) > (_MILD_NORM if may_adapt else 1):
            return "peaceman_rachford", None
        return "forward_backward", step or 1.0

    def problem(
        self, prox: Activation, injection: Tensor, z0: Tensor | None, splitting: str, step: float | None
    ) -> Problem:
        if splitting == "forward_backward" and step == 1:  # A full step is the map itself.
            return graph_problem(self.weight, prox, injection, z0)
        return monotone_problem(self, prox, injection, z0, 0, splitting, step)


@torch.no_grad()  # It multiplies residuals, so it needs no gradient even when unrolled.
def _reflection(channels: LinearMap, like: Tensor, margin: float, alpha: float) -> LinearMap:
    """2V − I, where V approximates ((1 + α)I − αG⊗W)⁻¹ without a graph product.

    G is replaced by ½, its usual size, on W's part (1 − m)I; and by 1, its largest, on the rest. A
    smaller number there would let W's rotations grow.
    """
    identity = torch.eye(like.shape[1], dtype=like.dtype, device=like.device)
    with full_precision(like.device):
        weight = at_least_float32(channels(identity)).T - (1 - margin) / 2 * identity
    return Dense((2 * torch.linalg.inv_ex((1 + alpha) * identity - alpha * weight)[0] - identity).to(like))
