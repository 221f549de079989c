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

from .._torch.modes import full_precision, is_transformed, largest
from ..solvers.checks import check_counts, check_number, check_shape
from ..solvers.config import SolverConfig
from ..solvers.problem import Problem
from ..solvers.stopping import StoppingCriteria
from .graph import Propagation, SILVAGraph
from .layer import identity, initial_state, layer_problem
from .linear import Dense, LinearMap, at_least_float32, probe
from .memory import check_fits
from .series import Series, term_count
from .sparse import empty_like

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
    with full_precision(factor.device):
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
    x = probe(values[:, None])
    with full_precision(values.device):
        error = graph(x) - vectors @ (values[:, None] * (x.T @ vectors).T)
    if nodes and not error.norm() <= 1000 * eps * values.abs().max():
        raise ValueError(
            "spectrum does not belong to this graph operator. Call precompute_spectrum again "
            "whenever the graph or its weights change."
        )
    return SILVAGraphSpectrum(values, vectors)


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
        if torch.compiler.is_exporting():  # No margin can be read, but a solve that fails will say so.
            return
        gain = largest(self._constant.norm())  # At least μ, and needs no eigenvalues.
        if not gain < torch.inf:
            raise ValueError("The channel factor and gamma must be finite; got NaN or infinity.")
        # A loose bound would refuse a sound graph or lengthen the series, so tighten it while it might.
        for steps in _POWER_STEPS:
            self._radius = self._find_radius(steps)
            if gain * self._radius**hops < 0.9 or self._rate() < (1 if steps else 0.9):
                return
        raise ValueError(
            f"The propagation does not converge on this graph: its margin, 1 - gamma * radius**{hops} * "
            f"(largest channel eigenvalue), is {1 - self._rate():.3g} and must be positive. Normalise the "
            "graph operator (an edge_index is normalised for you), or lower gamma."
        )

    def margin(self) -> Tensor:
        """1 − γρ(P)ᵐλ_max(g(F)); a lower bound where the graph is too large for its exact radius."""
        return 1 - self._eigen[0][-1] * min(self._find_radius(_POWER_STEPS[-1]), self._radius) ** self.hops

    def closed_form_is_cheaper(self, config: SolverConfig) -> bool:
        """Whether finding the spectrum and two products with it cost less than the series."""
        nodes, width = self.graph.num_nodes, len(self.channels)
        closed = _EIGH_COST * nodes**3 + 2 * nodes**2 * width
        term = _CALL_COST + _SPARSE_COST * len(self.graph.values) * width
        terms = term_count(self._rate(), True, self._tolerance(config.tol))
        return closed < terms * term and self.graph.is_symmetric()

    def problem(self, injection: Tensor, z0: Tensor | None, config: SolverConfig, closed: bool) -> Problem:
        """Unless `closed`, the series runs only where `config` leaves the method and the steps open."""
        weight = Propagation(self.graph, Dense(self.channels), self.hops)
        if is_transformed():
            return layer_problem(weight, identity, injection, z0, 0)
        # Diagonalising M must cost less than the plain steps that it saves.
        repays = len(self.channels) <= max(128, self.graph.num_nodes // 2)
        stepwise = config.indexing or config.follows_steps
        solved = closed or (repays and config.solver == "auto" and config.max_iter is None and not stepwise)
        if solved:
            z0 = self._improve(weight, injection, z0, self._tolerance(config.tol), closed)
        plain = layer_problem(weight, identity, injection, z0, 0)

        def adjoint(backward: Problem, image: Tensor) -> Problem:
            assert plain.adjoint is not None
            backward = plain.adjoint(backward, image)
            if closed or (repays and config.backward_solver == "auto" and config.backward_max_iter is None):
                tol = self._tolerance(config.tol if config.backward_tol is None else config.backward_tol)
                return replace(backward, start=self._inverse(self.graph.T, backward.start, tol, closed))
            return backward

        return replace(plain, adjoint=adjoint, start_is_solution=solved)

    @torch.no_grad()
    def _improve(
        self, weight: LinearMap, injection: Tensor, z0: Tensor | None, tol: float, closed: bool
    ) -> Tensor:
        if z0 is None:
            return self._inverse(self.graph, injection, tol, closed)
        image = weight.affine(z0 := initial_state(z0, injection), injection)
        residual = image - z0
        tol *= max(1.0, float(image.norm() / residual.norm()))
        return z0 + self._inverse(self.graph, residual, tol, closed)

    def _inverse(self, graph: SILVAGraph, values: Tensor, tol: float, closed: bool) -> Tensor:
        """The Z with Z − PᵐZM = values."""
        gains, basis = self._eigen
        wide = values.to(basis.dtype)
        rotated = torch.mm(wide, basis, out=empty_like(wide))  # With `out`, autocast leaves it alone.
        if closed:
            spectrum = self.spectrum = self.spectrum or graph_spectrum(self.graph)
            denominators = 1 - torch.outer(spectrum.eigenvalues**self.hops, gains)
            modes = torch.mm(spectrum.eigenvectors.T, rotated, out=empty_like(wide)).div_(denominators)
            solution = torch.mm(spectrum.eigenvectors, modes, out=empty_like(wide))
        else:
            solution = self._series(graph.kernel, rotated, tol)
        return torch.mm(solution, basis.T, out=rotated).to(values.dtype)

    @cached_property
    def _eigen(self) -> tuple[Tensor, Tensor]:
        gains, basis = torch.linalg.eigh(self._constant)
        return gains.clamp_min(0), basis

    @cached_property
    def _series(self) -> Series:
        return Series(self._eigen[0], self._radius, self.hops, self.graph.is_symmetric())

    def _rate(self) -> float:
        return largest(self._eigen[0][-1]) * self._radius**self.hops

    def _tolerance(self, tol: float | None) -> float:
        goal = StoppingCriteria(tol, True, None, torch.finfo(self._constant.dtype).eps)
        return 0.9 * max(goal.tolerance, goal.floor)  # So that the one check passes.

    @torch.no_grad()
    def _find_radius(self, steps: int) -> float:
        graph = self.graph
        if self.spectrum is not None and graph.num_nodes:
            return largest(self.spectrum.eigenvalues.abs())
        if steps == _POWER_STEPS[-1] and 0 < graph.num_nodes <= _EXACT_RADIUS_NODES:
            eigenvalues = graph.derive("eigenvalues", lambda: torch.linalg.eigvals(graph.to_dense().double()))
            return largest(eigenvalues.abs())
        return largest(graph.radius_bound(steps=steps))
