"""Z = PᵐZM + B, with P a graph and M positive semidefinite: the equation of EIGNN and MGNNI.

In M's eigenbasis the channels decouple into (I − μPᵐ)z = b. The graph's spectrum solves these
exactly, and a series in P solves them to tolerance. Either answer is only the solver's start: it is
confirmed on the equation itself, and only the equation is differentiated, never an eigenbasis.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..solvers.checks import check_counts, check_number, check_shape
from ..solvers.config import SolverConfig
from ..solvers.problem import Problem
from ..solvers.stopping import Goal
from .graph import Propagation, SILVAGraph
from .layer import identity, layer_problem
from .linear import Dense, LinearMap, at_least_float32
from .memory import check_fits
from .series import chebyshev_series, neumann_series, term_count

_EXACT_RADIUS_NODES = 512
_POWER_STEPS = (0, 12, 200)
_EIGH_COPIES = 4  # The matrix, its eigenvectors and LAPACK's workspace.
# In multiply-adds of a dense product: an entry of a sparse one, one call, and eigh for each n³.
_SPARSE_COST, _CALL_COST, _EIGH_COST = 4, 1e6, 8


@dataclass(frozen=True)
class SILVAGraphSpectrum:
    """A symmetric graph operator as eigenvectors · diag(eigenvalues) · eigenvectorsᵀ."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def silva_normalized_gram(factor: Tensor, epsilon: float = 1e-12) -> Tensor:
    """FᵀF / (‖FᵀF‖_F + ε): symmetric, with eigenvalues in [0, 1)."""
    check_shape("factor", factor, "rows", "columns")
    check_number("epsilon", epsilon)
    with torch.autocast(factor.device.type, enabled=False):
        wide = at_least_float32(factor)
        gram = wide.T @ wide
        return (gram / (torch.linalg.matrix_norm(gram) + epsilon)).to(factor.dtype)


def check_scales(scales: Iterable[int]) -> tuple[int, ...]:
    hops = tuple(scales) if isinstance(scales, Iterable) else ()
    if not hops or len(set(hops)) < len(hops):
        raise ValueError(f"scales must be distinct hop counts, such as (1, 2); got {scales!r}.")
    for hop in hops:
        check_counts(scales=hop)
    return tuple(map(int, hops))


def as_operator(graph: SILVAGraph) -> SILVAGraph:
    """A matrix as given; an edge list normalised symmetrically, with self-loops."""
    return graph.normalized() if graph.from_edges else graph


def graph_spectrum(graph: SILVAGraph) -> SILVAGraphSpectrum:
    """It is kept with the graph, and so is found once for a `SILVAGraph` that is passed again."""
    nodes, values = graph.num_nodes, graph.values
    size = _EIGH_COPIES * nodes**2 * values.element_size()
    check_fits(f"The spectrum of {nodes} nodes", size, values.device, "Use solve_mode='iterative'.")
    if not graph.is_symmetric():
        raise ValueError(
            "The closed form needs a symmetric graph operator; this one is directed. "
            "Use solve_mode='iterative', or add the reversed edges."
        )
    return graph.derive("spectrum", lambda: SILVAGraphSpectrum(*torch.linalg.eigh(graph.to_dense().detach())))


@torch.no_grad()
def check_spectrum(spectrum: SILVAGraphSpectrum, graph: SILVAGraph) -> SILVAGraphSpectrum:
    """The spectrum in the graph's dtype, if it reproduces the graph on a random vector."""
    if not isinstance(spectrum, SILVAGraphSpectrum):
        raise TypeError(f"spectrum must come from precompute_spectrum; got {type(spectrum).__name__}.")
    nodes = graph.num_nodes
    check_shape("spectrum.eigenvalues", spectrum.eigenvalues, nodes)
    check_shape("spectrum.eigenvectors", spectrum.eigenvectors, nodes, nodes)
    eps = max(torch.finfo(part.dtype).eps for part in (spectrum.eigenvectors, graph.values))
    values, vectors = (part.detach().to(graph.values) for part in vars(spectrum).values())
    probe = torch.randn(nodes, 1, generator=torch.Generator().manual_seed(0)).to(values)
    with torch.autocast(values.device.type, enabled=False):
        error = graph(probe) - vectors @ (values[:, None] * (probe.T @ vectors).T)
    if nodes and not error.norm() <= 1000 * eps * values.abs().max() * probe.norm():
        raise ValueError(
            "spectrum does not belong to this graph operator. Call precompute_spectrum again "
            "whenever the graph or its weights change."
        )
    return SILVAGraphSpectrum(values, vectors)


class _Power(LinearMap):
    """Pᵐ, by repeated products: the power itself would fill in."""

    def __init__(self, graph: SILVAGraph, hops: int) -> None:
        self.graph, self.hops = graph, hops

    def __call__(self, z: Tensor) -> Tensor:
        return self.graph(self._all_but_one(z))

    def affine(self, z: Tensor, offset: Tensor) -> Tensor:
        return self.graph.affine(self._all_but_one(z), offset)

    def _all_but_one(self, z: Tensor) -> Tensor:
        for _ in range(self.hops - 1):
            z = self.graph(z)
        return z

    @property
    def T(self) -> _Power:
        return _Power(self.graph.T, self.hops)


class LinearPropagation:
    """The equation for one forward pass. An ill-posed one is refused here.

    Args:
        channels: M, with its factor γ.
        spectrum: The graph's, if it is at hand.
    """

    def __init__(
        self, graph: SILVAGraph, channels: Tensor, hops: int = 1, spectrum: SILVAGraphSpectrum | None = None
    ) -> None:
        self.graph, self.channels, self.hops, self.spectrum = graph, channels, hops, spectrum
        self._constant = channels.detach().to(graph.values.dtype)
        gain = float(self._constant.norm())  # At least μ, and needs no eigenvalues.
        if not gain < torch.inf:
            raise ValueError("The channel factor and gamma must be finite; got NaN or infinity.")
        # A loose bound would refuse a sound graph or lengthen the series, so tighten it while it might.
        for steps in _POWER_STEPS:
            self._reach = self._radius(steps) ** hops
            if gain * self._reach < 0.9 or self._rate() < (1 if steps else 0.9):
                return
        raise ValueError(
            f"The propagation does not converge on this graph: its margin, 1 - gamma * radius**{hops} * "
            f"(largest channel eigenvalue), is {1 - self._rate():.3g} and must be positive. Normalise the "
            "graph operator (an edge_index is normalised for you), or lower gamma."
        )

    def margin(self) -> Tensor:
        """1 − γρ(P)ᵐλ_max(g(F)); a lower bound where the graph is too large for its exact radius."""
        return 1 - self._eigen[0][-1] * min(self._radius(_POWER_STEPS[-1]) ** self.hops, self._reach)

    def closed_form_is_cheaper(self, config: SolverConfig) -> bool:
        """Whether finding the spectrum and two products with it cost less than the series."""
        nodes, width = self.graph.num_nodes, len(self.channels)
        closed = _EIGH_COST * nodes**3 + 2 * nodes**2 * width
        term = _CALL_COST + _SPARSE_COST * len(self.graph.values) * width
        terms = term_count(self._rate(), self._tolerance(config.tol))
        return closed < terms * term and self.graph.is_symmetric()

    def problem(self, injection: Tensor, z0: Tensor | None, config: SolverConfig, closed: bool) -> Problem:
        """Unless `closed`, the series runs only where `config` leaves the method and the steps open."""
        weight = Propagation(_Power(self.graph, self.hops), Dense(self.channels))
        plain = layer_problem(weight, identity, injection, z0, 0)
        # Diagonalising M must cost less than the plain steps that it saves.
        repays = len(self.channels) <= max(128, self.graph.num_nodes // 2)
        stepwise = config.indexing or config.backward_mode in ("unrolled", "shine")
        solved = closed or (repays and config.solver == "auto" and config.max_iter is None and not stepwise)
        start = self._improve(plain, z0 is not None, config.tol, closed) if solved else plain.start

        def adjoint(backward: Problem, image: Tensor) -> Problem:
            assert plain.adjoint is not None
            backward = plain.adjoint(backward, image)
            if closed or (repays and config.backward_solver == "auto" and config.backward_max_iter is None):
                tol = self._tolerance(config.tol if config.backward_tol is None else config.backward_tol)
                return replace(backward, start=self._inverse(self.graph.T, backward.start, tol, closed))
            return backward

        return replace(plain, start=start, adjoint=adjoint, solved=solved)

    @torch.no_grad()
    def _improve(self, problem: Problem, warm: bool, tol: float | None, closed: bool) -> Tensor:
        tol = self._tolerance(tol)
        if not warm:
            return self._inverse(self.graph, problem.args[0], tol, closed)
        image = problem.map(problem.start, *problem.args)
        residual = image - problem.start
        tol *= max(1.0, float(image.norm() / residual.norm()))
        return problem.start + self._inverse(self.graph, residual, tol, closed)

    def _inverse(self, graph: SILVAGraph, values: Tensor, tol: float, closed: bool) -> Tensor:
        """The Z with Z − PᵐZM = values."""
        (gains, basis), power, reach = self._eigen, _Power(graph, self.hops), self._reach
        with torch.autocast(values.device.type, enabled=False):
            rotated = values.to(basis.dtype) @ basis
            if closed:
                spectrum = self.spectrum = self.spectrum or graph_spectrum(self.graph)
                denominators = 1 - torch.outer(spectrum.eigenvalues**self.hops, gains)
                rotated = spectrum.eigenvectors @ (spectrum.eigenvectors.T @ rotated).div_(denominators)
            elif graph.is_symmetric():
                rotated = chebyshev_series(
                    power, -reach if self.hops % 2 else 0.0, reach, gains, rotated, tol
                )
            else:
                rotated = neumann_series(power, reach, gains, rotated, tol)
            return (rotated @ basis.T).to(values.dtype)

    @cached_property
    def _eigen(self) -> tuple[Tensor, Tensor]:
        gains, basis = torch.linalg.eigh(self._constant)
        return gains.clamp_min_(0), basis

    def _rate(self) -> float:
        return float(self._eigen[0][-1]) * self._reach

    def _tolerance(self, tol: float | None) -> float:
        goal = Goal(tol, True, None, torch.finfo(self._constant.dtype).eps)
        return 0.9 * max(goal.tolerance, goal.floor)  # So that the one check passes.

    @torch.no_grad()
    def _radius(self, steps: int) -> float:
        graph = self.graph
        if graph.num_nodes == 0:
            return 0.0
        if self.spectrum is not None:
            return float(self.spectrum.eigenvalues.abs().max())
        if steps == _POWER_STEPS[-1] and graph.num_nodes <= _EXACT_RADIUS_NODES:
            return float(torch.linalg.eigvals(graph.to_dense().double()).abs().max())
        return graph.derive(("radius", steps), lambda: float(graph.radius_bound(steps=steps)))
