"""EIGNN's closed form: in a symmetric graph's eigenbasis, (I − μS)z = b is a division."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._torch.modes import full_precision, largest
from ...operators.graph import SILVAGraph
from ...operators.linear import probe
from ...operators.memory import check_fits
from ...operators.propagation import LinearPropagation, eigh
from ...operators.series import term_count
from ...solvers.checks import check_shape

_EIGH_COPIES = 4  # The matrix, its eigenvectors and LAPACK's workspace.
# Costs, in multiply-adds of a dense product.
_SPARSE_ENTRY_COST = 4
_CALL_COST = 1e6
_EIGH_COST = 8  # Times n³.


@dataclass(frozen=True)
class SILVAGraphSpectrum:
    """A symmetric graph operator as eigenvectors · diag(eigenvalues) · eigenvectorsᵀ.

    Attributes:
        eigenvalues: Shape (nodes,), ascending.
        eigenvectors: Shape (nodes, nodes), one in each column.

    Examples:
        >>> swap = torch.tensor([[0.0, 1.0], [1.0, 0.0]])
        >>> SILVAEfficientInfiniteGraphEquilibrium.precompute_spectrum(swap).eigenvalues
        tensor([-1.,  1.])
    """

    eigenvalues: Tensor
    eigenvectors: Tensor


def graph_spectrum(graph: SILVAGraph) -> SILVAGraphSpectrum:
    """The graph's eigendecomposition, which is cached with a graph whose weights are constant."""
    size = _EIGH_COPIES * graph.num_nodes**2 * graph.values.element_size()
    what = f"The spectrum of {graph.num_nodes} nodes"
    check_fits(what, size, graph.values.device, "Use solve_mode='iterative'.")
    if not graph.is_symmetric():
        raise ValueError(
            "The closed form needs a symmetric graph operator; this one is directed. "
            "Use solve_mode='iterative', or add the reversed edges."
        )
    return graph.derive("spectrum", lambda: SILVAGraphSpectrum(*eigh(graph.to_dense().detach())))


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


def spectral_radius(spectrum: SILVAGraphSpectrum) -> float:
    return largest(spectrum.eigenvalues.abs()) if len(spectrum.eigenvalues) else 0.0


def solve_in_eigenbasis(spectrum: SILVAGraphSpectrum, columns: Tensor, gains: Tensor) -> Tensor:
    """Solves (I − μS)z = b for each of the `columns` b, with its own μ in `gains`."""
    with full_precision(columns.device):
        modes = spectrum.eigenvectors.T @ columns
        return spectrum.eigenvectors @ (modes / (1 - torch.outer(spectrum.eigenvalues, gains)))


def closed_form_is_cheaper(propagation: LinearPropagation, tol: float | None) -> bool:
    """Whether finding the spectrum and two products with it cost less than the series."""
    graph = propagation.graph
    width = len(propagation.channels)
    closed = _EIGH_COST * graph.num_nodes**3 + 2 * graph.num_nodes**2 * width
    term = _CALL_COST + _SPARSE_ENTRY_COST * len(graph.values) * width
    terms = term_count(propagation.rate(), True, propagation.tolerance(tol))
    return closed < terms * term and graph.is_symmetric()
