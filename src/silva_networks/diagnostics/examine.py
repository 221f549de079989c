"""Experiments on one solve, made while its map is still frozen."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..solvers.equations.task import EquationTask
from ..solvers.products import Product
from ..solvers.result import CONVERGED, SolveRecord, SolverResult
from ..solvers.solve import solve
from ..solvers.state import State
from ..solvers.stopping import StoppingCriteria
from ..solvers.task import Task
from .findings import EquilibriumDiagnosis, SolveDiagnosis
from .linearization import Linearization, precision_of
from .spectrum import correction, leading_eigenvalues, noise_like, norms
from .verdicts import Verdicts, examined_verdicts, plain_verdicts

_VANISHED = 1e-14  # The error of a state that converged to zero is relative to this share of its start.


class Examination:
    """Fills in the diagnosis of a task that has just been solved.

    Attributes:
        finding: It starts with what the record alone tells.
    """

    def __init__(self, name: str, task: Task, result: SolverResult) -> None:
        config = task.config
        self._task = task
        self._result = result
        self._z = task.layout.pack(result.z).detach().clone()
        self._criteria = replace(task.criteria, eps=precision_of(task))
        self._backward_criteria = replace(
            self._criteria,
            tol=config.tol if config.backward_tol is None else config.backward_tol,
            relative=config.backward_stop_mode == "relative",
        )
        self._samples = len(result.status)
        self._probe_record: SolveRecord | None = None
        verdicts = plain_verdicts(result, self._criteria.tolerance)
        forward = self._summary(result, verdicts, self._criteria)
        self.finding = EquilibriumDiagnosis(name, forward, is_fixed_point=not isinstance(task, EquationTask))
        if task.problem.halt:
            self.finding.forward.tolerance = None

    def visit_solution(self) -> None:
        """One call of the map, in which the equilibria that it contains can be examined."""
        problem = self._task.problem
        with self._guarded(), torch.no_grad():
            problem.map(self._task.layout.unpack(self._z), *problem.args)

    def run(self, limit: float) -> None:
        """Completes `finding`, unless the state has more than `limit` numbers."""
        if self._task.problem.halt:
            self.finding.note = (
                "A halting rule seeks no fixed point, so there is no spectrum or error to find."
            )
            return
        if self._z.numel() > limit:
            self.finding.note = "The state is large, so its spectrum and errors are left to diagnose()."
        if not 0 < self._z.numel() <= limit or not self._has_map():
            return
        with self._guarded():
            cotangent = noise_like(self._z, 1)
            gradient, self._probe_record = self._probe(cotangent)
            with torch.no_grad():
                local = Linearization(self._task, self._z, coupled=self._samples == 1)
                eigenvalues, settled = leading_eigenvalues(local.product, local.z)
                if not self.finding.is_fixed_point:  # Those of Newton's map say nothing about the problem.
                    eigenvalues = eigenvalues * math.nan
                self.finding.eigenvalues = self._for_each_sample(eigenvalues)
                self.finding.radius_settled = self._for_each_sample(settled)
                move, state_error = self._examine_forward(local)
                if gradient is not None:
                    self._examine_backward(local, cotangent, gradient, move, state_error)
            self.finding.backward_mode = self._task.config.backward_mode

    def _has_map(self) -> bool:
        """Equations are examined through Newton's map, which means something only at an isolated root."""
        task = self._task
        if not isinstance(task, EquationTask):
            return True
        with torch.no_grad():
            is_singular = self._result.converged and task.solver().is_singular
        if is_singular:
            self.finding.note = "The Jacobian is singular at this solution, so errors are not estimated."
        return self._result.converged and not is_singular

    def adopt_real_backward(self) -> None:
        """If the model's own backward pass reached this solve, it counts for more than the probe."""
        real = self._result.backward
        probed = self.finding.backward
        if real is None:
            return
        verdicts = plain_verdicts(real, self._backward_criteria.tolerance)
        if probed and self._probe_record and len(real._codes) == len(self._probe_record._codes):
            same_failure = (real._codes != CONVERGED) & (real._codes == self._probe_record._codes)
            examined = np.array(probed.verdicts[: len(verdicts)], dtype=object)
            verdicts = np.where(same_failure, examined, verdicts)
        self.finding.backward = self._summary(real, verdicts, self._backward_criteria)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A map may refuse the NaN of a failed solve, or a state beside the solution."""
        try:
            yield
        except Exception as error:
            self.finding.note = f"Experiments on the map ended early, with {type(error).__name__}: {error}"

    def _examine_forward(self, local: Linearization) -> tuple[Tensor, Tensor]:
        """Returns the move from the state to the exact solution, and its relative size."""
        problem = self._task.problem
        start = local.rows.of(self._task.layout.pack(problem.start))
        is_picard = self._result.solver == "picard"
        is_plain = is_picard and problem.iteration is None
        forward = self._judge(self._result, self._criteria, local.function, local.z, is_plain)
        self.finding.forward = forward
        if is_picard and not is_plain:
            forward.solver = "the family's iteration"
        if 0 not in forward.curve:  # The loop skips checks that it knows would fail.
            forward.curve = {0: self._worst_residual(local.function, start), **forward.curve}
        least_size = _VANISHED * norms(start).nan_to_num(0, 0)
        move, error = _estimate_error(local.forward, local.z, local.function(local.z), local.eps, least_size)
        self.finding.state_error = self._for_each_sample(error)
        self.finding.gradient_error = torch.full_like(self.finding.state_error, math.nan)
        return move, error

    def _examine_backward(
        self, local: Linearization, cotangent: Tensor, gradient: Tensor, move: Tensor, state_error: Tensor
    ) -> None:
        transposed = local.transposed
        if transposed is None:
            return
        g = local.rows.of(cotangent)
        v = local.rows.of(gradient)
        if record := self._probe_record:
            is_plain = record.solver == "picard" and self._task.problem.adjoint is None
            self.finding.backward = self._judge(
                record, self._backward_criteria, lambda v: g + transposed(v), v, is_plain
            )
        # The exact gradient is that at the exact state, and a weight's gradient is proportional to both.
        exact_state = torch.where((state_error < 0.5)[:, None], local.z + move, local.z)
        exact = local.transposed_at(exact_state) or transposed
        _, error = _estimate_error(exact, v, g + exact(v), local.eps)
        self.finding.gradient_error = self._for_each_sample(error + state_error)

    def _judge(
        self, record: SolveRecord, criteria: StoppingCriteria, step: Product, x: Tensor, is_plain: bool
    ) -> SolveDiagnosis:
        if not self.finding.is_fixed_point:
            return self._summary(record, plain_verdicts(record, criteria.tolerance), criteria)
        damping = self._task.config.alpha if is_plain else None
        verdicts = examined_verdicts(record, criteria, step, x, self.finding.eigenvalues, damping)
        return self._summary(record, verdicts, criteria)

    def _for_each_sample(self, values: Tensor) -> Tensor:
        """Samples that turned out to be coupled share their one value."""
        return values.cpu().expand(self._samples, *values.shape[1:])

    def _worst_residual(self, function: Product, z: Tensor) -> float:
        fz = function(z)
        scale = norms(fz) if self._criteria.relative else 1
        return float((norms(fz - z) / scale).nan_to_num().max())

    def _probe(self, cotangent: Tensor) -> tuple[Tensor | None, SolveRecord | None]:
        """What the configured backward mode makes of (I − Jᵀ)⁻¹·cotangent, and the record of its solve.

        That is the gradient of a shift which is added to the map.
        """
        problem = self._task.problem
        config = self._task.config
        layout = self._task.layout
        shift = torch.zeros_like(self._z, requires_grad=True)

        def shifted(state: State) -> State:
            return layout.unpack(layout.pack(problem.map(state, *problem.args)) + shift)

        probe = replace(
            problem,
            map=shifted,
            args=(),
            iteration=None,
            warm_start=None,
            linear=None,
            aux=None,
            sample_index=layout.sample_index,
        )
        steps = config.phantom_steps_at(None)
        config = replace(config, indexing=(), n_states=None, phantom_steps=steps, derivative_order=1)
        if not self.finding.is_fixed_point:  # Newton's map needs a few steps, unless it has a neutral mode.
            config = replace(config, backward_max_iter=50)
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

    def _summary(self, record: SolveRecord, verdicts: Verdicts, criteria: StoppingCriteria) -> SolveDiagnosis:
        return SolveDiagnosis.of(record, verdicts, criteria.tolerance, self._samples)


def _estimate_error(
    product: Product, x: Tensor, fx: Tensor, eps: float, least_size: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """Newton's correction of `x`, and its relative size.

    A residual of zero is still known only to rounding, which (I − J)⁻¹ magnifies like any other, so that
    much noise is added.
    """
    move = correction(product, fx - x + eps / 4 * x * noise_like(x, 2))
    size = norms(x + move).clamp_min(least_size + torch.finfo(x.dtype).tiny)
    return move, torch.where(move.isinf().any(1), math.inf, norms(move) / size)
