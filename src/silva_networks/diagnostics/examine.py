"""Experiments on one solve, made while its map is still frozen."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..solvers.products import Product
from ..solvers.result import SolveRecord, SolverResult
from ..solvers.solve import solve
from ..solvers.stopping import StoppingCriteria
from ..solvers.task import Task
from . import spectrum
from .findings import EquilibriumDiagnosis, SolveDiagnosis
from .spectrum import noise_like, norms
from .verdicts import examined_verdicts, plain_verdicts


class Examination:
    """The state is packed as (samples, size). `finding` starts with what the record alone tells."""

    def __init__(self, name: str, task: Task, result: SolverResult) -> None:
        self._problem = task.problem
        self._config = config = task.config
        self._result = result
        self._layout = layout = task.layout
        goal = task.criteria
        if task.autocast and layout.eps > 1e-10:
            goal = replace(goal, eps=torch.finfo(task.autocast).eps)
        if layout.sample_index is not None:  # The experiments treat a batch of graphs as one system.
            self._layout = layout = layout.coupled(result.z)
        self._z = layout.pack(result.z).detach().clone()
        self._goal = goal
        tol = self._goal.tolerance if config.backward_tol is None else config.backward_tol
        self._backward_goal = replace(self._goal, tol=tol, relative=config.backward_stop_mode == "relative")
        self._samples = len(result.status)
        self._probe_record: SolveRecord | None = None
        verdicts = plain_verdicts(result, goal.tolerance)
        self.finding = EquilibriumDiagnosis(name, self._course(result, verdicts, goal))

    def image(self, z: Tensor) -> Tensor:
        """The map, on any reshaping of the packed state."""
        state = self._layout.unpack(z.reshape(self._z.shape))
        return self._layout.pack(self._problem.map(state, *self._problem.args)).reshape(z.shape)

    def visit_solution(self) -> None:
        """One call of the map, in which the equilibria that it contains can be examined."""
        with self._guarded(), torch.no_grad():
            self.image(self._z)

    def run(self, limit: float) -> None:
        """Complete `finding`, unless the state has more than `limit` numbers."""
        if self._z.numel() > limit:
            self.finding.note = "The state is large, so its spectrum and errors are left to diagnose()."
        if not 0 < self._z.numel() <= limit:
            return
        with self._guarded():
            cotangent = noise_like(self._z, 1)
            gradient, self._probe_record = self._probe(cotangent)
            with torch.no_grad():
                self._measure(cotangent, gradient)
            self.finding.backward_mode = self._config.backward_mode

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A map may refuse the NaN of a failed solve, or a state beside the solution."""
        try:
            yield
        except Exception as error:
            self.finding.note = f"Experiments on the map ended early, with {type(error).__name__}: {error}"

    def adopt_real_backward(self) -> None:
        """If the model's own backward pass reached this solve, it counts for more than the probe."""
        real, probed = self._result.backward, self.finding.backward
        if real is None:
            return
        verdicts = plain_verdicts(real, self._backward_goal.tolerance)
        if probed is not None and self._probe_record is not None and len(real._codes) == len(probed.verdicts):
            same_failure = (real._codes != 0) & (real._codes == self._probe_record._codes)
            verdicts = np.where(same_failure, np.array(probed.verdicts, dtype=object), verdicts)
        self.finding.backward = self._course(real, verdicts, self._backward_goal)

    def _measure(self, cotangent: Tensor, gradient: Tensor | None) -> None:
        finding, eps, z = self.finding, self._goal.eps, self._z
        transposed = spectrum.transposed_product(self.image, z)
        forward = spectrum.forward_product(self.image, z, transposed, eps)
        if transposed is None and not forward(cotangent).any():  # The map ignores the state.
            transposed = torch.zeros_like
        if spectrum.couples_rows(transposed or forward, z):
            z, transposed, forward = z.reshape(1, -1), _as_one(transposed, z), _as_one(forward, z)
        finding.eigenvalues, finding.radius_settled = map(
            self._for_each_sample, spectrum.leading_eigenvalues(transposed or forward, z)
        )

        def judge(
            record: SolveRecord, goal: StoppingCriteria, step: Product, x: Tensor, plain: bool
        ) -> SolveDiagnosis:
            if self._problem.sample_index is not None:
                return self._course(record, plain_verdicts(record, goal.tolerance), goal)
            rows = len(record._codes)
            damping = self._config.alpha if plain else None
            values = finding.eigenvalues.reshape(rows, -1)
            on_rows = lambda v: step(v.reshape(z.shape)).reshape(rows, -1)  # noqa: E731
            verdicts = examined_verdicts(record, goal, on_rows, x.reshape(rows, -1), values, damping)
            return self._course(record, verdicts, goal)

        plain = self._result.solver == "picard" and self._problem.iteration is None
        finding.forward = judge(self._result, self._goal, self.image, z, plain)
        if self._problem.iteration is not None and self._result.solver == "picard":
            finding.forward.solver = "the family's iteration"
        if 0 not in finding.forward.curve:  # The loop skips checks that it knows would fail.
            finding.forward.curve = {0: self._first_residual(), **finding.forward.curve}
        move, state_error = _error(forward, z, self.image(z), eps)
        finding.state_error = self._for_each_sample(state_error)
        finding.gradient_error = torch.full_like(finding.state_error, math.nan)
        if gradient is None or transposed is None:
            return
        g, v = cotangent.reshape(z.shape), gradient.reshape(z.shape)
        if record := self._probe_record:
            plain = record.solver == "picard" and self._problem.adjoint is None
            finding.backward = judge(record, self._backward_goal, lambda v: g + transposed(v), v, plain)
        # The exact gradient is that at the exact state, and a weight's gradient is proportional to both.
        near = (state_error < 0.5)[:, None]
        exact = spectrum.transposed_product(self.image, torch.where(near, z + move, z)) or transposed
        _, error = _error(exact, v, g + exact(v), eps)
        finding.gradient_error = self._for_each_sample(error + state_error)

    def _for_each_sample(self, values: Tensor) -> Tensor:
        """Samples that turned out to be coupled share their one value."""
        return values.cpu().expand(self._samples, *values.shape[1:])

    def _first_residual(self) -> float:
        image = self.image(start := self._layout.pack(self._problem.start))
        return float((norms(image - start) / (norms(image) if self._goal.relative else 1)).nan_to_num().max())

    def _probe(self, cotangent: Tensor) -> tuple[Tensor | None, SolveRecord | None]:
        """What the configured backward mode makes of (I − Jᵀ)⁻¹cotangent: the gradient of a shift that
        is added to the map."""
        problem, config, layout = self._problem, self._config, self._layout
        shift = torch.zeros_like(self._z, requires_grad=True)

        def shifted(state: Any) -> Any:
            return layout.unpack(layout.pack(problem.map(state, *problem.args)) + shift)

        probe = replace(problem, map=shifted, args=(), iteration=None, linear=None, aux=None)
        steps = config.phantom_steps_at(None)
        config = replace(config, indexing=(), n_states=None, phantom_steps=steps, derivative_order=1)
        if not config.follows_steps:  # Then it starts from the answer, and accepts that as it is.
            probe = replace(probe, start=layout.unpack(self._z))
            config = replace(config, max_iter=0)
        elif problem.iteration is not None and config.backward_mode == "unrolled":
            return None, None  # The family's own steps are differentiated, and they know of no shift.
        try:
            with torch.enable_grad():
                result = solve(probe, config)
                (gradient,) = torch.autograd.grad(layout.pack(result.z), shift, cotangent, retain_graph=True)
        except RuntimeError:  # The map has no derivative, or an approximate mode gave up.
            return None, None
        return gradient, result.backward

    def _course(self, record: SolveRecord, verdicts: Any, goal: StoppingCriteria) -> SolveDiagnosis:
        return SolveDiagnosis.of(record, verdicts, goal.tolerance, self._samples)


def _as_one(product: Any, like: Tensor) -> Any:
    return product and (lambda v: product(v.reshape(like.shape)).reshape(1, -1))


def _error(product: Product, x: Tensor, image: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Newton's correction of `x`, and its relative size. A residual of zero is still known only to
    rounding, which I − J magnifies like any other, so that much noise is added."""
    move = spectrum.correction(product, image - x + eps / 4 * x * noise_like(x, 2))
    size = norms(move) / norms(x + move).clamp_min(torch.finfo(x.dtype).tiny)
    return move, torch.where(move.isinf().any(1), math.inf, size)
