"""How `SolverConfig.for_training()` trains: a few plain steps, and a penalty that keeps them enough.

Most updates take a planned number of steps, check nothing on the way, and differentiate the last half.
Every sixth is a probe, about three times as deep. It trains the deep state too, measures the contraction
rate and the steps that the next updates need, and penalises the rate.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.linalg import vector_norm

from .._torch.derivatives import after_backward
from ..solvers.config import SolverConfig
from ..solvers.result import (
    CONVERGED,
    MAX_ITER,
    NON_FINITE,
    ConvergenceWarning,
    SolveRecord,
    SolverResult,
    report_failure,
)
from ..solvers.samples import samples_of
from ..solvers.state import to_host
from ..solvers.task import Task
from .modes import GRADIENT_MODES, GradientMode

_BUDGET = 32  # The most steps of a probe, unless `max_iter` is given. Other updates take at most half.
_FEWEST_STEPS = 2
_PROBE_EVERY = 6
_GROWTH = 4  # Steps by which a probe may find the depth too small.
_SMOOTHING = 0.3  # The share of a probe in the running depth and rate.
# The penalty's weight at each contraction rate: a small price on depth, and a high one on divergence.
_RATES = (0.25, 0.85, 1.0)
_WEIGHTS = (0.0, 0.18, 1.0)
_SLOWEST_RATE = 0.9  # In an estimate of the error, which would otherwise be infinite at a rate of 1.
_HIGHEST_RATE = 1.2  # That one probe may add to the running rate.
# Below this relative residual the penalty fades, because kinks such as ReLU's would make it mostly noise.
_SMALL_GAP = 0.02
_BLOW_UP = 100  # A probe ends once the residual has grown by this factor.
_RECENT_PROBES = 10
_TOO_MANY_UNCONVERGED = 0.5
_STAYS_UNCONVERGED = (
    "Most samples have stopped converging in training. Lower the learning rate, normalise the map's output "
    "(LayerNorm, GroupNorm or tanh), or raise penalty or max_iter in SolverConfig.for_training()."
)


class TrainingState(NamedTuple):
    """What a model remembers between updates. All values are small, so a half-precision buffer holds them.

    Attributes:
        since_probe: Updates since the last probe, or 0 if one is due.
        depth: The running number of steps that reach `train_tol`.
        rate: The running contraction rate.
        unconverged: The running share of samples that did not converge in a probe.
        is_pure: 1 if the last probe found a map with no side effects, which need not be watched.
    """

    since_probe: float = 0
    depth: float = 0
    rate: float = 0
    unconverged: float = 0
    is_pure: float = 0

    @staticmethod
    def read(buffer: Tensor) -> TrainingState:
        """A buffer that holds no state, as after `Module.to_empty`, starts afresh."""
        state = TrainingState(*buffer.tolist())
        limits = (_PROBE_EVERY, 2**16, 2 * _HIGHEST_RATE, 2, 2)
        is_valid = all(0 <= value < limit for value, limit in zip(state, limits, strict=True))
        return state if is_valid else TrainingState()


@dataclass
class Training(GradientMode):
    """One solve in training.

    Attributes:
        state: As the last update left it.
        save: Takes the next state. It is called after the backward pass, so that activation checkpointing
            repeats the same steps. Without it every solve is a probe.
        penalises: False for a family that converges by construction. Its plain map may well be expansive,
            so it keeps its own iteration and only solves less closely.
    """

    state: TrainingState = TrainingState()
    save: Callable[[TrainingState], None] | None = None
    penalises: bool = True

    def solve(self, task: Task) -> SolverResult:
        on_failure = task.config.on_failure
        task.config = _without_reports(task.config)
        budget = _BUDGET if task.config.max_iter is None else task.config.max_iter
        if self.penalises and budget >= 2 * _FEWEST_STEPS and task.layout.rows * task.layout.size:
            z, record = self._take_plain_steps(task, budget)
            result = task.report(record, task.layout.unpack(z, copy=True))
            outputs = [z]  # The caller's parts may be views, which lose their hooks if changed in place.
        else:
            result = _solve_loosely(task)
            outputs = task.layout.parts(result.z)
        if NON_FINITE in result._codes:
            report_failure(result, "forward", on_failure)
        if self._is_probe:
            self._note_unconverged(result, warns=on_failure != "ignore")
        self.state = self.state._replace(since_probe=(round(self.state.since_probe) + 1) % _PROBE_EVERY)
        if self.save:
            for output in outputs:
                after_backward(output, partial(self.save, self.state))
        return result

    @property
    def _is_probe(self) -> bool:
        return round(self.state.since_probe) == 0

    def _take_plain_steps(self, task: Task, budget: int) -> tuple[Tensor, SolveRecord]:
        if task.compiled:
            task.compiled.tracks = True
        if self._is_probe or self.state.is_pure != 1:
            self._inspect(task)
        state = self.state
        z, record = self._run(task, budget)
        if NON_FINITE in record._codes and task.pin_infinities():
            self.state = state
            return self._run(task, budget)
        return z, record

    def _run(self, task: Task, budget: int) -> tuple[Tensor, SolveRecord]:
        steps = _Steps(task)
        if self._is_probe:
            z = self._probe(steps, budget)
        else:
            depth = min(max(round(self.state.depth), _FEWEST_STEPS), budget // 2)
            steps.advance(depth - depth // 2 - steps.count)
            z = steps.record(depth // 2).clone()  # The caller may change it in place.
        return z, steps.summary(self.state.rate)

    def _inspect(self, task: Task) -> None:
        layout = task.layout
        task.inspect(verifies=False)
        is_pure = task.layout is layout and not (task.freezer and task.freezer.interferes)
        self.state = self.state._replace(is_pure=float(is_pure))

    def _probe(self, steps: _Steps, budget: int) -> Tensor:
        # The depth grows gradually, because the penalty soon removes most of a fresh map's need for it.
        limit = max(round(self.state.depth), _FEWEST_STEPS) + _GROWTH if self.save else budget
        depth = steps.find_depth(min(limit, budget // 2))
        chained = depth // 2 - 1
        steps.advance(min(3 * depth - 1, budget) - chained - 2 - steps.count, stops_on_blow_up=True)
        # Two steps from detached states are a finite difference of the map along the residual, which by
        # now is the slowest direction. So the penalty needs no further call, and no second derivative.
        before = steps.record(1)
        after = steps.record(1)
        size, gap, change = steps.norms()
        z = steps.record(chained, detached=False)
        is_measurable = gap > steps.noise * size
        self._observe(depth, change / gap if is_measurable else 0.0)
        weight = np.interp(self.state.rate, _RATES, _WEIGHTS) * steps.config.penalty
        if not (is_measurable and weight > 0 and z.requires_grad):
            return z.clone()
        slope = (after.detach() - before.detach()) * (weight * size / gap / max(gap, _SMALL_GAP * size))
        return _Penalty.apply(z, before, after, slope)

    def _observe(self, depth: int, rate: float) -> None:
        state = self.state
        share = _SMOOTHING if state.depth else 1.0
        self.state = state._replace(
            depth=state.depth + share * (depth - state.depth),
            rate=state.rate + share * (min(_HIGHEST_RATE, rate) - state.rate),
        )

    def _note_unconverged(self, result: SolverResult, warns: bool) -> None:
        """Warns when the running share first passes the limit. It then stays there, to warn only once."""
        if self.state.unconverged > _TOO_MANY_UNCONVERGED:
            return
        share = np.count_nonzero(result._codes) / max(len(result._codes), 1)
        running = self.state.unconverged + (share - self.state.unconverged) / _RECENT_PROBES
        is_too_many = (running if self.save else share) > _TOO_MANY_UNCONVERGED
        self.state = self.state._replace(unconverged=1.0 if is_too_many else running)
        if is_too_many and warns:
            warnings.warn(_STAYS_UNCONVERGED, ConvergenceWarning, stacklevel=2)


class _Steps:
    """Plain steps on a task's packed state.

    Attributes:
        count: The steps so far.
        noise: The relative residual under which a ratio of two residuals says more of rounding than of
            the map.
    """

    def __init__(self, task: Task) -> None:
        assert task.config.train_tol is not None
        self.config = task.config
        self._tol = task.config.train_tol
        self._function = task.layout.on_rows(task.problem.compiled or task.problem.map, task.problem.args)
        self._layout = task.layout
        eps = max(task.layout.eps, torch.finfo(task.autocast).eps if task.autocast else 0)
        self.noise = max(1e-3, 2 * eps)
        start = task.layout.pack(task.problem.start).detach()
        first = task.first_step()
        self._states = [start]  # The last three.
        self._first_residual = math.inf
        self.count = 0
        if first is None:
            self.advance(1)
        else:
            self._append(first)

    def advance(self, count: int, stops_on_blow_up: bool = False) -> None:
        with torch.no_grad():
            for _ in range(count):
                if stops_on_blow_up and self._has_blown_up():
                    return
                self._append(self._function(self._states[-1]))

    def record(self, count: int, detached: bool = True) -> Tensor:
        """Takes steps that autograd follows, and returns the last state."""
        if detached:
            self._states[-1] = self._states[-1].detach()
        for _ in range(count):
            self._append(self._function(self._states[-1]))
        return self._states[-1]

    def find_depth(self, limit: int) -> int:
        """Steps on until the state before the last is within `train_tol`, and returns that state's depth."""
        self.advance(1)
        self._first_residual = self.norms()[1]
        while self.count < limit:
            self.advance(1)
            size, gap, change = self.norms()
            allowed = self._tol * size * (1 - min(change / (gap or 1), _SLOWEST_RATE))
            if not allowed < change < _BLOW_UP * self._first_residual:
                return self.count - 1
        return limit

    def norms(self) -> list[float]:
        """Over the whole batch: of the state, of the step before the last, and of the last step."""
        older, old, new = (state.detach() for state in self._states)
        return torch.stack([vector_norm(matrix) for matrix in (new, old - older, new - old)]).tolist()

    @np.errstate(all="ignore")
    def summary(self, rate: float) -> SolveRecord:
        """The record. A sample has converged unless its estimated error is well above `train_tol`, which
        only the batch as a whole is meant to reach."""
        samples = samples_of(self._layout.sample_index)
        old, new = (state.detach() for state in self._states[-2:])
        rows = torch.stack([vector_norm(matrix, dim=1, keepdim=True) for matrix in (new, new - old)])
        size, change = map(samples.norm, to_host(rows))
        residuals = change / (size + 1e-300)
        rate = min(rate, _SLOWEST_RATE)
        is_close = residuals * rate <= 2 * self._tol * (1 - rate)
        codes = np.where(is_close, CONVERGED, np.where(np.isfinite(change), MAX_ITER, NON_FINITE))
        per_sample = map(samples.of_rows, (codes, np.full(len(codes), self.count), residuals))
        return SolveRecord(
            "picard", self.count, self.count, [residuals.max().item()], [self.count], *per_sample
        )

    def _has_blown_up(self) -> bool:
        return not vector_norm(self._states[-1] - self._states[-2]) < _BLOW_UP * self._first_residual

    def _append(self, fz: Tensor) -> None:
        damping = self.config.alpha
        z = fz if damping == 1 else torch.lerp(self._states[-1], fz, damping)
        self._states = [*self._states[-2:], z]
        self.count += 1


class _Penalty(Function):
    """Returns `z`, and adds the gradient of a penalty on `after − before`, whose slope is `slope`.

    The penalty is multiplied by the norm of `z`'s gradient, so the loss's scale does not matter.
    """

    @staticmethod
    def forward(ctx: Any, z: Tensor, before: Tensor, after: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return z.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        push = ctx.saved_tensors[0] * vector_norm(grad.detach())
        return grad, -push, push, None


@lru_cache
def _without_reports(config: SolverConfig) -> SolverConfig:
    return replace(config, on_failure="ignore")


def _solve_loosely(task: Task) -> SolverResult:
    config = task.config
    assert config.train_tol is not None
    tol = max(config.train_tol / 100, config.tol or 0)
    task.config = replace(config.bounded(), tol=tol, backward_tol=config.backward_tol or tol)
    return GRADIENT_MODES["implicit"].solve(task)
