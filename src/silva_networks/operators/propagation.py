"""Z = PᵐZM + B, with P a graph and M positive semidefinite: the equation of EIGNN and MGNNI.

In M's eigenbasis the channels decouple into (I − μPᵐ)z = b, which a series in P solves quickly.
That answer is only the solver's start. The solver checks it, and differentiates the equation alone,
so repeated eigenvalues are harmless.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from .._torch.modes import full_precision, is_exporting, largest
from ..solvers.checks import check_counts, check_number, check_shape
from ..solvers.config import SolverConfig
from ..solvers.problem import Problem
from ..solvers.rounding import floor_of
from ..solvers.stopping import StoppingCriteria
from .gate import can_skip_steps, fast_paths_allowed
from .graph import Propagation, SILVAGraph
from .layer import identity, initial_state, layer_problem
from .linear import Dense, at_least_float32
from .series import Series
from .sparse import empty_like

ClosedForm = Callable[[Tensor, Tensor], Tensor]  # From the columns b and their gains μ to the columns z.

_EXACT_RADIUS_NODES = 512
_POWER_STEPS = (0, 12, 200)
_QUICK_RATE = 0.9  # Below it, a tighter bound on the radius would save few terms of the series.


def silva_normalized_gram(factor: Tensor, epsilon: float = 1e-12) -> Tensor:
    """g(F) = FᵀF / (‖FᵀF‖_F + ε), the channel matrix of EIGNN and MGNNI.

    Args:
        factor: F, of shape (rows, columns).
        epsilon: ε > 0, which keeps a zero factor finite.

    Returns:
        A symmetric matrix of shape (columns, columns), with eigenvalues in [0, 1).

    Raises:
        ValueError: `factor` is not a matrix, or `epsilon` is not positive.

    Examples:
        >>> silva_normalized_gram(torch.eye(4)).diagonal()
        tensor([0.5000, 0.5000, 0.5000, 0.5000])
    """
    check_shape("factor", factor, "rows", "columns")
    check_number("epsilon", epsilon)
    with full_precision(factor.device):
        wide = at_least_float32(factor)
        gram = wide.T @ wide
        return (gram / (torch.linalg.matrix_norm(gram) + epsilon)).to(factor.dtype)


def check_scales(scales: Iterable[int]) -> tuple[int, ...]:
    """`scales` as a tuple of distinct, positive hop counts."""
    hops = tuple(scales) if isinstance(scales, Iterable) else ()
    if not hops or len(set(hops)) < len(hops):
        raise ValueError(f"scales must be distinct hop counts, such as (1, 2); got {scales!r}.")
    for hop in hops:
        check_counts(scales=hop)
    return tuple(map(int, hops))


def as_operator(graph: SILVAGraph) -> SILVAGraph:
    """A matrix as given; an edge list normalised symmetrically, with self-loops."""
    return graph.normalized() if graph.from_edges else graph


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh`, which MPS lacks: there it runs on the CPU."""
    values, vectors = torch.linalg.eigh(matrix.cpu() if matrix.is_mps else matrix)
    return values.to(matrix.device), vectors.to(matrix.device)


class LinearPropagation:
    """The equation for one forward pass. Constructing it refuses an equation that may have no limit.

    Args:
        channels: M, including its factor γ.
        radius: P's spectral radius, if it is known.
    """

    def __init__(
        self, graph: SILVAGraph, channels: Tensor, hops: int = 1, radius: float | None = None
    ) -> None:
        self.graph = graph
        self.channels = channels
        self.hops = hops
        self._known_radius = radius
        self._constant = channels.detach().to(graph.values.dtype)
        if not is_exporting():  # An export cannot read the margin, but checks its solve.
            self._check_margin()

    def _check_margin(self) -> None:
        gain = largest(self._constant.norm())  # At least the largest μ, and needs no eigenvalues.
        if not gain < torch.inf:
            raise ValueError("The channel factor and gamma must be finite; got NaN or infinity.")
        # A loose bound would refuse a sound graph or lengthen the series, so tighten it while it might.
        for steps in _POWER_STEPS:
            self._radius = self._find_radius(steps)
            if gain * self._radius**self.hops < _QUICK_RATE or self.rate() < (1 if steps else _QUICK_RATE):
                return
        raise ValueError(
            "The propagation cannot be shown to converge on this graph: its margin, 1 - gamma * "
            f"radius**{self.hops} * (largest channel eigenvalue), is {1 - self.rate():.3g} and must be "
            "positive. Normalise the graph operator (an edge_index is normalised for you), or lower gamma."
        )

    def rate(self) -> float:
        """An upper bound on the factor by which a plain step shrinks the error, in the long run."""
        return largest(self._eigen[0][-1]) * self._radius**self.hops

    def margin(self) -> Tensor:
        """1 − γρ(P)ᵐλ_max(g(F)); a lower bound where the graph is too large for its exact radius."""
        return 1 - self._eigen[0][-1] * min(self._find_radius(_POWER_STEPS[-1]), self._radius) ** self.hops

    def tolerance(self, tol: float | None) -> float:
        """The residual that the series must reach for the solver's first check to pass."""
        criteria = StoppingCriteria(tol, True, None, torch.finfo(self._constant.dtype).eps)
        return 0.9 * max(criteria.tolerance, floor_of(criteria.eps))

    def problem(
        self, injection: Tensor, z0: Tensor | None, config: SolverConfig, closed: ClosedForm | None = None
    ) -> Problem:
        """The problem, started forward and backward from the `closed` form, or else from the series.

        The series runs only where `config` leaves the method and the number of steps open.
        """
        weight = Propagation(self.graph, Dense(self.channels), self.hops)
        # Diagonalising M must cost less than the plain steps that it saves.
        series_pays = fast_paths_allowed() and len(self.channels) <= max(128, self.graph.num_nodes // 2)
        backward_is_open = config.backward_solver == "auto" and config.backward_max_iter is None
        solves_forward = closed is not None or (series_pays and can_skip_steps(config))
        solves_backward = closed is not None or (series_pays and backward_is_open)
        if solves_forward:
            z0 = self._improve(weight, injection, z0, self.tolerance(config.tol), closed)
        plain = layer_problem(weight, identity, injection, z0, 0)

        def is_complete() -> bool:
            return closed is not None or self._series.is_complete

        def adjoint(backward: Problem, fz: Tensor) -> Problem:
            assert plain.adjoint is not None
            backward = plain.adjoint(backward, fz)
            if not solves_backward:
                return backward
            tol = self.tolerance(config.tol if config.backward_tol is None else config.backward_tol)
            start = self._invert(self.graph.T, backward.start, tol, closed)
            return replace(backward, start=start, start_is_solution=is_complete())

        return replace(plain, adjoint=adjoint, start_is_solution=solves_forward and is_complete())

    @torch.no_grad()
    def _improve(
        self, weight: Propagation, injection: Tensor, z0: Tensor | None, tol: float, closed: ClosedForm | None
    ) -> Tensor:
        """The solution, found as a correction to `z0`: a good `z0` needs fewer terms."""
        if z0 is None:
            return self._invert(self.graph, injection, tol, closed)
        z0 = initial_state(z0, injection)
        fz = weight.affine(z0, injection)
        residual = fz - z0
        # The error of z0 may be as large as its residual over 1 − rate.
        tol *= max(1.0, (1 - self.rate()) * float(fz.norm() / residual.norm()))
        return z0 + self._invert(self.graph, residual, tol, closed)

    def _invert(self, graph: SILVAGraph, values: Tensor, tol: float, closed: ClosedForm | None) -> Tensor:
        """The Z with Z − PᵐZM = values."""
        gains, basis = self._eigen
        wide = values.to(basis.dtype)
        rotated = torch.mm(wide, basis, out=empty_like(wide))  # With `out`, autocast leaves it alone.
        solution = closed(rotated, gains) if closed else self._series(graph.kernel, rotated, tol)
        return torch.mm(solution, basis.T, out=rotated).to(values.dtype)

    @cached_property
    def _eigen(self) -> tuple[Tensor, Tensor]:
        gains, basis = eigh(self._constant)
        return gains.clamp_min(0), basis

    @cached_property
    def _series(self) -> Series:
        return Series(self._eigen[0], self._radius, self.hops, self.graph.is_symmetric())

    @torch.no_grad()
    def _find_radius(self, steps: int) -> float:
        graph = self.graph
        if self._known_radius is not None:
            return self._known_radius
        if steps == _POWER_STEPS[-1] and 0 < graph.num_nodes <= _EXACT_RADIUS_NODES:
            spectrum = graph.derive("eigvals", lambda: torch.linalg.eigvals(graph.to_dense().cpu().double()))
            return largest(spectrum.abs())
        return largest(graph.radius_bound(steps=steps))
