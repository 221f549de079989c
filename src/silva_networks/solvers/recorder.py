"""Solver health from any training loop."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .config import SolverConfig
from .result import STATUSES, SolveRecord, SolverResult

if TYPE_CHECKING:
    from .task import Task

_ACTIVE: ContextVar[tuple[SolveRecorder, ...]] = ContextVar("recorders", default=())
_HISTOGRAM_BITS = 6


@dataclass
class SolveTotals:
    """Running totals over the solves in one direction, in bounded memory. `a + b` merges two.

    Attributes:
        failed: Solves in which some sample neither converged nor was halted.
        iterations: The steps of all solves together.
        max_residual: The worst residual that a solve ended with; NaN once one was not finite.
        statuses: How many samples ended in each way.
        histogram: How many solves took each number of steps. From 64 up, the numbers are rounded
            down by at most 3%.
        log_reduction: The logarithm of the factor by which the residuals fell, over `rated_steps`.
        rated_steps: The steps that lay between two convergence checks.
    """

    solves: int = 0
    failed: int = 0
    iterations: int = 0
    max_iterations: int = 0
    max_residual: float = 0.0
    statuses: dict[str, int] = field(default_factory=dict)
    histogram: dict[int, int] = field(default_factory=dict)
    log_reduction: float = 0.0
    rated_steps: int = 0

    @property
    def mean_iterations(self) -> float:
        return self.iterations / max(self.solves, 1)

    @property
    def mean_rate(self) -> float | None:
        """The factor by which a step cut the residual, or None if no solve checked twice. Under plain
        iteration it tends to the spectral radius; acceleration makes it smaller."""
        return math.exp(self.log_reduction / self.rated_steps) if self.rated_steps else None

    def add(self, record: SolveRecord) -> None:
        # This runs in every training step, with cold caches, so it calls as little as it can.
        codes = record._codes
        residuals = record._residuals
        steps = record.iterations
        self.solves += 1
        if len(codes) and codes.item(codes.argmax()):
            self.failed += bool(record._failures.size)
            self.statuses = _merge(
                self.statuses, dict(zip(STATUSES, np.bincount(codes).tolist(), strict=False))
            )
        else:
            self.statuses["converged"] = self.statuses.get("converged", 0) + len(codes)
        self.iterations += steps
        if steps > self.max_iterations:
            self.max_iterations = steps
        if steps >> _HISTOGRAM_BITS:
            steps -= steps % (1 << (steps.bit_length() - _HISTOGRAM_BITS))
        self.histogram[steps] = self.histogram.get(steps, 0) + 1
        if len(residuals):
            self.max_residual = _worse(self.max_residual, residuals.item(residuals.argmax()))
        if len(history := record.residuals) > 1 and history[0] and 0 < history[-1] / history[0] < math.inf:
            self.log_reduction += math.log(history[-1] / history[0])
            self.rated_steps += record.checked_at[-1] - record.checked_at[0]

    def __add__(self, other: SolveTotals) -> SolveTotals:
        return SolveTotals(
            self.solves + other.solves,
            self.failed + other.failed,
            self.iterations + other.iterations,
            max(self.max_iterations, other.max_iterations),
            _worse(self.max_residual, other.max_residual),
            _merge(self.statuses, other.statuses),
            _merge(self.histogram, other.histogram),
            self.log_reduction + other.log_reduction,
            self.rated_steps + other.rated_steps,
        )

    def to_dict(self) -> dict[str, Any]:
        """The totals and their means, ready for JSON."""
        return {
            **vars(self),
            "statuses": dict(self.statuses),
            "histogram": {str(steps): count for steps, count in sorted(self.histogram.items())},
            "mean_iterations": self.mean_iterations,
            "mean_rate": self.mean_rate,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """The totals that `to_dict` saved."""
        totals = cls(**{part.name: saved[part.name] for part in fields(cls) if part.name in saved})
        if totals.max_residual is None:  # Strict JSON has no NaN.
            totals.max_residual = math.nan
        totals.statuses = dict(totals.statuses)
        totals.histogram = {int(steps): count for steps, count in totals.histogram.items()}
        return totals

    def __str__(self) -> str:
        if not self.solves:
            return "no solves"
        rate = "" if self.mean_rate is None else f", rate {self.mean_rate:.2f}"
        samples = ", ".join(f"{count} {status}" for status, count in self.statuses.items())
        return (
            f"{self.solves} solves, {self.failed} failed; {self.mean_iterations:.1f} steps, at most "
            f"{self.max_iterations}{rate}; worst residual {self.max_residual:.1e}; samples: {samples}"
        )


def _merge(first: dict[Any, int], second: dict[Any, int]) -> dict[Any, int]:
    return dict(Counter(first) + Counter(second))


def _worse(first: float, second: float) -> float:
    return second if second > first or second != second else first


class SolveRecorder:
    """Totals for every solve started inside its `with` block, and for their backward solves.

    Recorders nest, and one may be entered many times.

    Attributes:
        forward: The `SolveTotals` of the forward solves.
        backward: Those of the backward solves.

    Examples:
        >>> with SolveRecorder() as health:
        ...     _ = solve_equilibrium(torch.cos, torch.zeros(4, 3), batch_dims=1)
        >>> health.forward.statuses
        {'converged': 4}
    """

    def __init__(self) -> None:
        self.forward = SolveTotals()
        self.backward = SolveTotals()

    def _adjust(self, config: SolverConfig) -> SolverConfig:
        """The options that a solve which is about to start will use."""
        return config

    def _note_forward(self, task: Task, result: SolverResult) -> None:
        """A forward solve has ended, perhaps in failure."""
        self.forward.add(result)

    def _note_backward(self, record: SolveRecord) -> None:
        self.backward.add(record)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """As `with self`, but other recorders do not hear of the solves."""
        token = _ACTIVE.set((self,))
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def __enter__(self) -> Self:
        _ACTIVE.set((*_ACTIVE.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _ACTIVE.set(tuple(other for other in _ACTIVE.get() if other is not self))

    def __repr__(self) -> str:
        return f"forward: {self.forward}\nbackward: {self.backward}"


def active_recorders() -> tuple[SolveRecorder, ...]:
    return _ACTIVE.get()
