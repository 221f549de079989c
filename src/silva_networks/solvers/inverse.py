"""(I − J)⁻¹ at a solution, exact or approximate: all that the gradient modes differ in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._torch.modes import full_precision
from .config import SolverConfig
from .loop import iterate
from .methods import Broyden
from .problem import Problem
from .products import Chain, Product
from .recorder import SolveRecorder
from .result import SolveRecord, SolverResult, report_failure
from .state import Layout, State
from .stopping import StoppingCriteria
from .system import System

_FAINT = 1e-8
_NEUMANN_BLOW_UP = 1e4
_SHINE_TRUSTED_GROWTH = 1.8  # From Ramzi et al. (2022).


@dataclass
class Inverse:
    """Solves `v = rhs + product(v)` on packed states, and keeps the record of doing so."""

    config: SolverConfig
    layout: Layout
    goal: StoppingCriteria
    adjoint: Callable[[Problem, State], Problem] | None
    traits: dict[str, Any]  # Those of the forward problem that the backward one shares.
    broyden: Broyden | None
    recorders: tuple[SolveRecorder, ...]
    records: list[SolveRecord] = field(default_factory=list)
    higher_order: bool = False  # Whether a backward pass has itself been recorded by autograd.

    def apply(self, product: Product, rhs: Tensor, image: Tensor, transposed: bool) -> Tensor:
        if rhs.numel() == 0:
            return rhs
        with full_precision(rhs.device):
            return self._apply(product, rhs, image, transposed)

    def _apply(self, product: Product, rhs: Tensor, image: Tensor, transposed: bool) -> Tensor:
        if self.config.backward_mode == "neumann":
            return self._neumann(product, rhs)
        # At unit scale a tiny loss neither underflows nor slows to denormal arithmetic. A row that
        # arrives non-finite leaves non-finite, as from any layer: loss scalers rely on that.
        scale = self._scales(product, rhs)
        if not self.goal.relative:
            scale = scale / scale
        unit = (rhs / scale).nan_to_num_(0.0)
        if self.broyden is not None:
            return self._shine(self.broyden, product, unit, transposed) * scale
        if transposed and self.adjoint is not None:
            return self._solve(self._restate(product, unit, image), self.layout) * scale
        return self._solve(self._problem(product, unit), Layout(unit, 1)) * scale

    def _scales(self, product: Product, rhs: Tensor) -> Tensor:
        """Each row's own size where rows are sure to be independent, and otherwise one for all: a
        user's module may couple them, as BatchNorm does."""
        tiny = torch.finfo(rhs.dtype).tiny
        own = torch.maximum(rhs.amax(1, True), -rhs.amin(1, True)).clamp_min_(tiny)
        if self.traits["trusted"] or isinstance(product, Chain) or len(rhs) == 1:
            return own
        shared = torch.where(own.isfinite(), own.nan_to_num(0.0, 0.0).max(), own)
        if not ((own > tiny) & (own < _FAINT * shared)).any():
            return shared
        # Such rows would underflow in the methods, so see whether scaling them apart is harmless.
        apart, together = (product((rhs / scale).nan_to_num_(0.0)) for scale in (own, shared))
        gap = (apart * (own / shared) - together).abs().amax(1)
        return shared if (gap > 64 * self.goal.eps * together.abs().amax(1) + tiny).any() else own

    def _problem(self, product: Product, rhs: Tensor) -> Problem:
        """v = rhs + product(v), stated on packed rows."""
        if isinstance(product, Chain):  # Its slopes are per-sample arguments, so rows can leave.
            args, traits = (rhs, *product.slopes), {**self.traits, "trusted": True}
            return Problem(product.affine, rhs, args, 1, linear=product.linear, **traits)
        return Problem(lambda v: product(v) + rhs, rhs, (), 1, linear=product, **self.traits)

    def _restate(self, product: Product, rhs: Tensor, image: Tensor) -> Problem:
        """The family's own statement of the backward problem, on states."""
        assert self.adjoint is not None
        pack, unpack = self.layout.pack, self.layout.unpack
        plain = Problem(
            lambda v: unpack(product(pack(v)) + rhs),
            unpack(rhs),
            batch_dims=self.layout.batch_dims,
            linear=lambda v: unpack(product(pack(v))),
            **self.traits,
        )
        return self.adjoint(plain, unpack(image))

    def _solve(self, problem: Problem, layout: Layout) -> Tensor:
        solver = self.config.backward_solver
        # GMRES is at its best on the exact product, which another iteration does not offer.
        iteration = problem.iteration() if problem.iteration and solver != "gmres" else None
        outcome = iterate(System(problem, layout, iteration, True), solver, self.config, self.goal)
        self.records[:] = [outcome.record]
        for recorder in self.recorders:
            recorder._note_backward(outcome.record)
        if not outcome.record.converged:
            result = SolverResult(**vars(outcome.record), z=self.layout.unpack(outcome.z))
            report_failure(result, "backward", self.config.on_failure)
        return outcome.z

    def _neumann(self, product: Product, rhs: Tensor) -> Tensor:
        tau = self.config.phantom_tau
        total = term = rhs
        for _ in range(self.config.neumann_terms - 1):
            term = torch.lerp(term, product(term), tau)
            total = total + term
        if (term.abs().amax(1) > _NEUMANN_BLOW_UP * rhs.abs().amax(1)).any():
            raise RuntimeError(
                "The Neumann series diverges. Lower phantom_tau, or use backward_mode='implicit'."
            )
        return tau * total

    def _shine(self, broyden: Broyden, product: Product, rhs: Tensor, transposed: bool) -> Tensor:
        guess = broyden.inverse(rhs, transposed)
        size = rhs.norm(dim=1, keepdim=True)
        suspect = ~(guess.norm(dim=1, keepdim=True) <= _SHINE_TRUSTED_GROWTH * size)
        if suspect.any():  # A large estimate stands only if it fits the equation.
            fits = (rhs + product(guess) - guess).norm(dim=1, keepdim=True) < size
            guess = torch.where(suspect & ~fits, rhs, guess)
        if not self.config.shine_refine_steps:
            return guess
        problem = replace(self._problem(product, rhs), start=guess)
        goal = replace(self.goal, budget=self.config.shine_refine_steps)
        return iterate(System(problem, Layout(rhs, 1), None, False), "broyden", self.config, goal).z
