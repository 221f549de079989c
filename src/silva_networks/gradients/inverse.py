"""M = (I − J)⁻¹ at a solution, exact or approximate: all that the implicit modes differ in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch.graph import leaves_of
from .._torch.modes import full_precision, is_batched
from ..solvers.compiling import CompiledMap, with_compiled_iteration
from ..solvers.loop import Outcome, iterate
from ..solvers.methods import Broyden
from ..solvers.problem import Problem
from ..solvers.products import Product
from ..solvers.recorder import active_recorders
from ..solvers.result import SINGULAR, SolverResult, report_failure
from ..solvers.rounding import usual_noise
from ..solvers.state import Layout, to_host
from ..solvers.stopping import StoppingCriteria
from ..solvers.system import System
from ..solvers.task import Task
from .jacobian import Jacobian
from .null_space import NullSpace, capped_tolerance, reaches_no_parameter, slack_of

_NEUMANN_BLOW_UP = 1e4
_SHINE_TRUSTED_GROWTH = 1.8  # From Ramzi et al. (2022).


class Inverse(ABC):
    """Solves `v = rhs + Jᵀv`, or the same with J, on packed states. It lives as long as the graph does.

    Attributes:
        order: The order to which derivatives are offered.
        has_higher_order: Whether autograd has recorded a backward pass through it.
        null_part: What the latest solve left out of its right-hand side; see `null_space`.
        backward_passes: How many have reached it.
        postponed: The last repetition's Jacobian, if it has left its solve to the one before.
    """

    is_exact = False
    takes_residual = False  # The task's function gives f(z) − z itself, as the equations of a root do.

    def __init__(self, task: Task, outcome: Outcome | None, result: SolverResult) -> None:
        config = task.config
        tol = config.tol if config.backward_tol is None else config.backward_tol
        is_relative = config.backward_stop_mode == "relative"
        self.order = config.derivative_order if self.is_exact else 1
        self.has_higher_order = False
        self.backward_passes = 0
        self.postponed: Jacobian | None = None
        self.null_part: Tensor | None = None
        self._config = config
        self._layout = task.layout
        self.criteria = StoppingCriteria(tol, is_relative, config.backward_max_iter, task.layout.eps)
        self._hints: dict[str, Any] = {
            "cost": task.problem.cost,
            "trusted": task.problem.trusted,
            "starts_cold": True,
        }
        self._eps = task.eps

    def apply(self, jacobian: Jacobian, rhs: Tensor, transposed: bool) -> Tensor:
        if rhs.numel() == 0:
            return rhs
        with full_precision(rhs.device):
            return self._solve(jacobian, jacobian.product(transposed), rhs, transposed)

    def apply_to_each(self, jacobian: Jacobian, stack: Tensor, transposed: bool) -> Tensor:
        """For several right-hand sides along the first axis."""
        if len(stack) == 1 or not jacobian.batchable or stack.numel() == 0:
            return (
                torch.stack([self.apply(jacobian, rhs, transposed) for rhs in stack]) if len(stack) else stack
            )
        products = torch.vmap(jacobian.product(transposed))

        def stacked(rows: Tensor) -> Tensor:
            return products(rows.reshape(stack.shape)).reshape(rows.shape)

        with full_precision(stack.device):
            return self._solve(jacobian, stacked, stack.flatten(0, 1), transposed).view(stack.shape)

    def is_singular(self, jacobian: Jacobian) -> bool:
        """Whether the solution is one of many, so that it depends on the start."""
        return False

    def is_rounding(self, jacobian: Jacobian, null_part: Tensor, rhs: Tensor) -> bool:
        """Whether that part of `rhs` would be zero at the exact solution."""
        with torch.no_grad(), full_precision(rhs.device):
            null_space = self._null_space(jacobian, jacobian.product(transposed=True))
            return null_space.is_rounding(null_part.detach(), rhs.detach())

    def note_solution(self, v: Tensor) -> None:
        """The last repetition of the correction has solved for `v`."""
        self.backward_passes += 1

    def is_leftover(self, grad: Tensor) -> bool:
        """Whether `grad` is no more than the residual of the solve that was last noted."""
        return False

    @abstractmethod
    def _solve(self, jacobian: Jacobian, product: Product, rhs: Tensor, transposed: bool) -> Tensor: ...

    def _null_space(self, jacobian: Jacobian, product: Product) -> NullSpace:
        return NullSpace(jacobian, product, self._layout, self._config, self.criteria)

    def _problem(
        self, product: Product, rhs: Tensor, start: Tensor, amplification: float | None = None
    ) -> Problem:
        return Problem(
            lambda v: product(v) + rhs, start, linear=product, amplification=amplification, **self._hints
        )

    def _scales(self, product: Product, rhs: Tensor) -> Tensor:
        """Powers of two that bring the rows to unit size, where a tiny loss neither underflows nor slows
        to denormal arithmetic. A row that arrives non-finite gets a scale that makes it leave non-finite,
        as from any layer: loss scalers rely on that."""
        tiny = torch.finfo(rhs.dtype).tiny
        own = torch.maximum(rhs.amax(1, True), -rhs.amin(1, True)).clamp_min_(tiny).log2_().floor_().exp2_()
        if not self.criteria.relative:
            return own / own
        if len(rhs) == 1 or (self._hints["trusted"] and self._layout.sample_index is None):
            return own
        # A user's module may couple the rows, as BatchNorm does, so by default they share one scale.
        shared = torch.where(own.isfinite(), own.nan_to_num(0.0, 0.0).max(), own)
        faint = 1e-2 if self._eps > 1e-6 else 1e-8
        if self._layout.sample_index is not None or not ((own > tiny) & (own < faint * shared)).any():
            return shared
        # Faint rows would underflow, so see whether scaling them apart is harmless.
        apart, together = (product((rhs / scale).nan_to_num_(0.0)) for scale in (own, shared))
        gap = (apart * (own / shared) - together).abs().amax(1)
        is_coupled = (gap > usual_noise(self._eps) * together.abs().amax(1) + faint**3).any()
        return shared if is_coupled else own


class ExactInverse(Inverse):
    """Solves to tolerance with the same loop as the forward pass, and keeps the record of doing so."""

    is_exact = True

    def __init__(self, task: Task, outcome: Outcome, result: SolverResult) -> None:
        super().__init__(task, outcome, result)
        self._adjoint = None if task.transforms else task.problem.adjoint
        self._recorders = active_recorders()
        self._records = result._backward
        self._is_opaque = not task.problem.trusted
        self._leftover: float | None = None
        # Where solutions are not isolated, a guess could change the gradient of the start.
        is_warm = task.warm_start and not any(p.requires_grad for p in task.layout.parts(task.given_start))
        self._series = iter(task.warm_start._backward if task.warm_start and is_warm else ())

    def is_singular(self, jacobian: Jacobian) -> bool:
        with torch.no_grad():
            return self._null_space(jacobian, jacobian.product(transposed=True)).exists()

    def note_solution(self, v: Tensor) -> None:
        super().note_solution(v)
        self._leftover = np.inf
        record = self._records[-1] if self._records else None
        if record and record.converged and self.criteria.relative and self._is_opaque and not is_batched(v):
            size = float(v.detach().abs().max()) * v.shape[1] ** 0.5
            self._leftover = (4 * record.residual + usual_noise(self._eps)) * size

    def is_leftover(self, grad: Tensor) -> bool:
        limit = self._leftover
        self._leftover = None
        if limit is None or limit == np.inf or grad.numel() == 0:
            return limit is not None
        expected = 0 if self.null_part is None else self.null_part
        return not (grad.detach() - expected).abs().max() > limit

    def _solve(self, jacobian: Jacobian, product: Product, rhs: Tensor, transposed: bool) -> Tensor:
        scale = self._scales(product, rhs)
        unit = (rhs / scale).nan_to_num_(0.0)

        def run(start: Tensor, amplification: float | None) -> Outcome:
            problem = self._problem(product, unit, start, amplification)
            null_part = None
            if transposed and self._adjoint is not None:
                outcome = self._iterate(self._restated(product, unit, jacobian.output), self._layout)
            elif transposed and self._is_opaque and self.criteria.budget is None:
                outcome, null_part = self._solve_if_not_isolated(jacobian, problem, product, unit)
            else:
                outcome = self._iterate(problem, self._layout.with_rows(len(rhs)))
            self.null_part = None if null_part is None else null_part * scale
            return outcome

        if series := next(self._series, None):
            outcome = series.solve(run, unit, replace(self.criteria, eps=self._eps), scale)
        else:
            outcome = run(unit, None)
        self._records[:] = [outcome.record]
        for recorder in self._recorders:
            recorder._note_backward(outcome.record)
        if not outcome.record.converged:
            z = self._layout.unpack(outcome.z) if len(rhs) == self._layout.rows else outcome.z
            report_failure(SolverResult(**vars(outcome.record), z=z), "backward", self._config.on_failure)
        return outcome.z * scale

    def _solve_if_not_isolated(
        self, jacobian: Jacobian, problem: Problem, product: Product, rhs: Tensor
    ) -> tuple[Outcome, Tensor | None]:
        """The solve, and the null part of `rhs` if it has one. That is looked for before any sturdier
        method can take an eigenvalue that is 1 but for rounding, and return a huge v."""
        layout = self._layout.with_rows(len(rhs))
        outcome = self._iterate(problem, layout, first_attempt_only=True)
        if not outcome.record.converged:
            if parts := self._null_space(jacobian, product).split(rhs):
                return parts
            outcome = self._iterate(problem, layout)
        # The forward solve's own error moves such an eigenvalue by up to the tolerance.
        size, given = to_host(torch.stack([torch.linalg.vector_norm(m, dim=1) for m in (outcome.z, rhs)]))
        huge = size * capped_tolerance(self.criteria) > 0.1 * given
        if not jacobian.batchable and huge.any():
            has_parameters = next(leaves_of(jacobian.output, jacobian.point), None) is not None
            w = outcome.z * layout.expand_blocks(huge[:, None])
            if has_parameters and reaches_no_parameter(jacobian, w, slack_of(self.criteria)):
                outcome.record._codes[:] = SINGULAR
        return outcome, None

    def _restated(self, product: Product, rhs: Tensor, output: Tensor) -> Problem:
        """The family's own statement of the backward problem, on states."""
        assert self._adjoint is not None
        pack = self._layout.pack
        unpack = self._layout.unpack
        plain = Problem(
            lambda v: unpack(product(pack(v)) + rhs),
            unpack(rhs),
            batch_dims=self._layout.batch_dims,
            linear=lambda v: unpack(product(pack(v))),
            **self._hints,
        )
        restated = self._adjoint(plain, unpack(output.detach()))
        if not self._config.compile:
            return restated
        return replace(with_compiled_iteration(restated), compiled=CompiledMap(restated.map, warns=False))

    def _iterate(self, problem: Problem, layout: Layout, first_attempt_only: bool = False) -> Outcome:
        solver = self._config.backward_solver
        # GMRES is at its best on the exact product, which another iteration does not offer.
        iteration = problem.iteration() if problem.iteration and solver != "gmres" else None
        return iterate(
            System(problem, layout, iteration), solver, self._config, self.criteria, (), first_attempt_only
        )


class NeumannInverse(Inverse):
    """τ Σ ((1 − τ)I + τJ)ⁱ over `neumann_terms` terms."""

    def _solve(self, jacobian: Jacobian, product: Product, rhs: Tensor, transposed: bool) -> Tensor:
        tau = self._config.phantom_tau
        total = term = rhs
        for _ in range(self._config.neumann_terms - 1):
            term = torch.lerp(term, product(term), tau)
            total = total + term
        if (term.abs().amax(1) > _NEUMANN_BLOW_UP * rhs.abs().amax(1)).any():
            raise RuntimeError(
                "The Neumann series diverges. Lower phantom_tau, or use backward_mode='implicit'."
            )
        return tau * total


class ShineInverse(Inverse):
    """The estimate that Broyden's method built in the forward pass."""

    def __init__(self, task: Task, outcome: Outcome, result: SolverResult) -> None:
        super().__init__(task, outcome, result)
        assert isinstance(outcome.method, Broyden)
        self._broyden = outcome.method

    def _solve(self, jacobian: Jacobian, product: Product, rhs: Tensor, transposed: bool) -> Tensor:
        scale = self._scales(product, rhs)
        rhs = (rhs / scale).nan_to_num_(0.0)
        guess = self._broyden.inverse(rhs, transposed)
        size = rhs.norm(dim=1, keepdim=True)
        suspect = ~(guess.norm(dim=1, keepdim=True) <= _SHINE_TRUSTED_GROWTH * size)
        if suspect.any():  # A large estimate stands only if it fits the equation.
            fits = (rhs + product(guess) - guess).norm(dim=1, keepdim=True) < size
            guess = torch.where(suspect & ~fits, rhs, guess)
        if steps := self._config.shine_refine_steps:
            system = System(self._problem(product, rhs, guess), self._layout.packed())
            guess = iterate(system, "broyden", self._config, replace(self.criteria, budget=steps)).z
        return guess * scale
