"""The one loop: it checks, keeps each row's best iterate, drops finished rows and changes method."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .config import SolverConfig
from .halting import ask, shows_running_rows
from .isolation import may_be_displaced
from .methods import Method, Picard
from .progress import Progress
from .result import (
    CONVERGED,
    DIVERGED,
    HALTED,
    MAX_ITER,
    NON_FINITE,
    SINGULAR,
    STALLED,
    UNREPEATABLE,
    SolveRecord,
)
from .rounding import Steps, floor_of, is_undetermined, largest_noise, may_be_undetermined, usual_noise
from .samples import samples_of
from .state import Floats, Indices, Layout, Mask
from .stopping import Check, Monitor, StoppingCriteria
from .strategy import Attempt, attempts, cautious_attempt, glance_at, head_start, steps_to_check
from .system import System

_STRICT_ATTEMPTS = 3  # Where so many methods could not remove a residual's last bits, they are rounding.


@dataclass
class Outcome:
    """A solve's packed answer, with the states that were kept and the system and method that ended it."""

    z: Tensor
    record: SolveRecord
    states: dict[int, Tensor]
    system: System
    method: Method
    amplification: float = 1.0  # The largest ratio of error to residual that was seen.


@np.errstate(all="ignore")
def iterate(
    system: System,
    solver: str,
    config: SolverConfig,
    criteria: StoppingCriteria,
    keep_at: tuple[int, ...] = (),
    first_attempt_only: bool = False,
) -> Outcome:
    """Solves `system`, and keeps its states at the steps `keep_at` that come before the last.

    With `first_attempt_only`, rows that the first method fails on are not searched further.
    """
    solve = _Solve(system, criteria, keep_at, returns_last=solver == Picard.name)
    plan = attempts(solver, config, system, criteria.budget)
    solve.run_first(next(plan))
    if system.problem.halt:  # No fixed point is claimed, so there is none to search for or to confirm.
        return solve.outcome()
    if not first_attempt_only and (solve.codes.any() or solve.jumped.any()):
        solve.run_rest(plan, config)
    solve.settle_statuses(solver)
    if solve.holds_for_the_whole_batch():
        return solve.outcome()
    if system.layout.rows == 1:
        solve.codes[:] = UNREPEATABLE
        return solve.outcome()
    # The rows were not independent after all, so they are solved again as one system.
    layout = system.layout
    start = layout.unpack(solve.z)
    coupled = solve.system.restarted(layout.coupled(start), start=start)
    outcome = iterate(coupled, solver, config, criteria, (), first_attempt_only)
    outcome.z = layout.pack(coupled.layout.unpack(outcome.z))
    outcome.states = solve.kept
    outcome.system = solve.system.restarted()
    return outcome


class _Solve:
    """The course of one solve over all its attempts. The arrays have an entry for each row.

    Attributes:
        z: Each row's answer: the iterate that converged, or else the best.
        codes: Each row's status. Until a row converges, it holds how its first attempt ended.
        is_final: Rows that no further attempt can help.
    """

    z: Tensor
    method: Method

    def __init__(
        self, system: System, criteria: StoppingCriteria, keep_at: tuple[int, ...], returns_last: bool
    ) -> None:
        count = len(system.start)
        self.system = system
        self.criteria = criteria
        self.returns_last = returns_last
        self.samples = system.samples
        self.step = 0
        self.attempts = 0
        self.stops = sorted({*keep_at, math.inf if criteria.budget is None else criteria.budget})
        self.keep_at = keep_at
        self.kept: dict[int, Tensor] = {}
        self.codes = np.full(count, MAX_ITER)
        self.is_final = np.zeros(count, dtype=bool)
        self.steps = np.zeros(count, dtype=np.int64)
        self.residuals = np.full(count, np.nan)
        self.lowest = np.full(count, np.inf)
        self.amplification = np.full(count, system.problem.amplification or 1.0)
        self.longest_move = np.zeros(count)
        self.jumped = np.zeros(count)
        self.magnified = np.zeros(count)
        self.largest_noise: Floats | None = None
        self.history: list[float] = []
        self.checked_at: list[int] = []

    def run_first(self, attempt: Attempt) -> None:
        self.z = self.system.start
        self.method = attempt.method
        if self.z.numel() == 0:
            self.codes[:] = self.residuals[:] = CONVERGED
            self.is_final[:] = True
        else:
            run = _HaltingRun if self.system.problem.halt else _Run
            run(self, attempt, self.system.start, np.arange(len(self.z))).finish()

    def run_rest(self, plan: Iterator[Attempt], config: SolverConfig) -> None:
        if self.jumped.any() and self.criteria.budget is None and self.system.iteration is None:
            self._retrace_displaced_rows(config)
        lowest_before = np.full_like(self.lowest, np.inf)
        for attempt in plan:
            if self.is_final.all() or self.step == self.criteria.budget or self._cannot_restart():
                break
            if attempt.if_improved:
                if not (~self.is_final & (self.lowest < 0.8 * lowest_before)).any():
                    break
                lowest_before = self.lowest.copy()
            self._retry(attempt)

    def _retrace_displaced_rows(self, config: SolverConfig) -> None:
        """Rows that jumps may have taken to another solution take plain steps again."""
        self.system = system = self.system.restarted()

        def solve_from(start: Tensor, tolerance: float) -> Tensor:
            trial = system.restarted(start=system.layout.unpack(start))
            trial.records = None
            criteria = StoppingCriteria(tolerance, True, None, self.criteria.eps)
            outcome = iterate(trial, "auto", config, criteria, first_attempt_only=True)
            system.evaluations = outcome.system.evaluations
            system.last_point = None
            return outcome.z

        jumps = np.stack((self.jumped, self.magnified)) * (self.codes == CONVERGED)
        tolerance = self.criteria.tolerance
        if (displaced := may_be_displaced(system, self.z, jumps, tolerance, solve_from)).any():
            was_final = self.is_final & ~displaced
            self.is_final = ~displaced
            self.codes[displaced] = MAX_ITER
            self.lowest[displaced] = np.inf
            self._retry(cautious_attempt(config, system, tolerance))
            self.is_final = was_final | (displaced & self.is_final)

    def settle_statuses(self, solver: str) -> None:
        if (suspect := (self.codes == CONVERGED) & may_be_undetermined(self.longest_move, self.system)).any():
            self.system = self.system.restarted()
            self.codes[suspect & is_undetermined(self.system, self.z)] = SINGULAR
        if self.step == self.criteria.budget:
            unfinished = (self.codes == STALLED) | ((self.codes == DIVERGED) & (solver == "auto"))
            self.codes[unfinished] = MAX_ITER
        if self.codes.any():
            self._name_failures()

    def holds_for_the_whole_batch(self) -> bool:
        """Rows that finished at different steps are a solution together only if they are independent,
        and a map may compute something else when autograd records it. One evaluation tells, and it is
        the one that the gradient needs."""
        system = self.system
        is_exact = system.iteration is None or not system.iteration.approximate
        if system.problem.trusted or not is_exact or torch.is_grad_enabled() or self.z.numel() == 0:
            return True
        if system.last_point is self.z and (system.records is None or system.recorded_at(self.z)):
            return True
        fz = system.evaluate_whole(self.z)
        if self.codes.any():
            return True
        size, residual = map(self.samples.norm, system.layout.block_norms(fz, fz - self.z))
        unit = size if self.criteria.relative else 1
        accepted = np.maximum(self.residuals, self.criteria.tolerance) * unit
        return not (residual > 4 * accepted + usual_noise(system.layout.eps) * size).any()

    def outcome(self) -> Outcome:
        per_sample = map(self.samples.of_rows, (self.codes, self.steps, self.residuals))
        course = (self.history or [0.0], self.checked_at or [0])
        record = SolveRecord(self.method.name, self.step, self.system.evaluations, *course, *per_sample)
        amplification = self.amplification.max(initial=1.0)
        return Outcome(self.z, record, self.kept, self.system, self.method, amplification)

    def _cannot_restart(self) -> bool:
        """An unrolled solve differentiates one iteration's steps, and cannot change to the map's."""
        return torch.is_grad_enabled() and self.system.iteration is not None

    def _retry(self, attempt: Attempt) -> None:
        self.system = self.system.restarted()
        self.method = attempt.method
        rows = np.flatnonzero(~self.is_final)
        restarting = ~self.is_final & (attempt.from_start | np.isinf(self.lowest))
        x = torch.where(_column(restarting, self.z), self.system.start, self.z)
        self.amplification[restarting] = 1
        _Run(self, attempt, self.system.restrict(rows, x), rows).finish()

    def _name_failures(self) -> None:
        """A residual that a step leaves unchanged is a null vector of I − J."""
        if (stalled := self.codes == STALLED).any():
            self.system = self.system.restarted()
            with torch.no_grad():
                once = self.system.evaluate(self.z)
                twice = self.system.evaluate(once)
                norms = self.system.layout.block_norms(once - self.z, twice - 2 * once + self.z)
            residual, change = map(self.samples.norm, norms)
            self.codes[stalled & (change <= 1e-3 * residual)] = SINGULAR
        if (lost := self.codes == NON_FINITE).any():
            self.z = self.z.masked_fill(_column(lost, self.z), torch.nan)


class _Run:
    """One attempt on the rows `rows` of a solve, from their iterate `x`."""

    best: Tensor
    first: Check

    def __init__(self, solve: _Solve, attempt: Attempt, x: Tensor, rows: Indices) -> None:
        self.solve = solve
        self.system = solve.system
        self.attempt = attempt
        self.method = attempt.method
        self.x = x
        self.rows = rows
        self.first_step = solve.step
        self.monitor = Monitor(self.system, solve.criteria, solve.amplification[rows])
        solve.attempts += 1
        self.monitor.seeks_last_bits = solve.attempts <= _STRICT_ATTEMPTS

    @cached_property
    def progress(self) -> Progress:
        """Most solves end before they need it."""
        return Progress(self.system, self.monitor, self.first, self.attempt.patience, self.attempt.persistent)

    def finish(self) -> None:
        solve = self.solve
        self._begin()
        while self.monitor.open.any() and solve.step != solve.criteria.budget:
            self._drop_finished_rows()
            self._advance()
        if solve.step == solve.criteria.budget:
            solve.codes[self.rows[self.monitor.open]] = MAX_ITER
        self._hand_in()

    def _advance(self) -> None:
        solve = self.solve
        steps = steps_to_check(self.system, self.monitor, self.x, solve.step - self.first_step)
        if not (self.monitor.rounding.is_suspected and self.method.damping):
            steps = self.method.plan(self.system, self.monitor, self.x, steps)
        self.x, taken = self.method.advance(self.system, self.monitor, self.x, self._until_stop(steps))
        solve.step += taken
        self._check(expect_last=taken >= 0.8 * self.monitor.remaining)
        if self.monitor.open.any():
            self._give_up(self.progress.stuck(self.method.damping))

    def _begin(self) -> None:
        solve = self.solve
        system = self.system
        if solve.attempts == 1 and self._glance():
            return
        steps = self._until_stop(head_start(system, self.method, solve.criteria))
        if steps and system.iteration is not None and system.iteration.rate:
            self.monitor.amplification[:] = 1 / (1 - min(system.iteration.rate, 0.99))
        self.x = system.repeat(self.x, steps)
        solve.step += steps
        self.best = solve.z
        if len(self.rows) < len(solve.z):
            self.best = solve.z[torch.as_tensor(self.rows, device=self.x.device)]
        self._check(expect_last=steps > 3 or system.problem.start_is_solution or solve.criteria.budget == 0)
        if self.monitor.open.any():
            self._note_first(self.monitor.now)
            if (blown := self.monitor.open & ~np.isfinite(self.first.total)).any():
                self.progress.blown = blown
                self._give_up(blown)
                # No method can leave a start at which the map itself is not finite.
                solve.is_final[self.rows[blown]] = system.iteration is None

    def _glance(self) -> bool:
        """Begins a small solve from afar without its first two checks, unless those steps look unusual."""
        solve = self.solve
        system = self.system
        monitor = self.monitor
        steps = glance_at(system, self.method)
        if not steps or steps >= solve.stops[0]:
            return False
        start = (self.x, system.step(self.x))
        method = copy.copy(self.method)
        x = method.advance(system, monitor, self.x, steps)[0]
        if not monitor.glance(start, x, system.step(x), steps):
            system.recent.append(start)
            return False
        assert monitor.before is not None
        self._note_first(monitor.before)
        self.method = method
        self.x = self.best = x
        solve.step = steps
        solve.lowest[:] = monitor.now.total
        solve.residuals = monitor.report(monitor.now).copy()
        solve.history += [float(monitor.report(self.first).max()), float(solve.residuals.max())]
        solve.checked_at += [0, steps]
        return True

    def _note_first(self, check: Check) -> None:
        solve = self.solve
        self.first = check
        if solve.largest_noise is None:
            solve.largest_noise = np.fmin(largest_noise(check, self.system), np.inf)  # NaN sets no limit.
        self.monitor.largest_noise = solve.largest_noise[self.rows]

    def _until_stop(self, steps: int) -> int:
        step = self.solve.step
        return int(min(steps, next((stop for stop in self.solve.stops if stop > step), step) - step))

    def _check(self, expect_last: bool) -> None:
        solve = self.solve
        monitor = self.monitor
        is_spent = solve.step == solve.criteria.budget
        z, fz = self.system.measure(self.x, expect_last or is_spent)
        monitor.observe(z, fz, solve.step, Steps(self.method.damping, self.method.has_jumped))
        total = monitor.now.total
        # A budget of plain steps means "this many layers", so then the last iterate is the answer.
        lower = np.isfinite(total) if is_spent and solve.returns_last else total < solve.lowest[self.rows]
        # A row that has converged takes the later iterate too, so that the batch needs no further check.
        better = np.where(
            monitor.open, lower | monitor.converged, monitor.converged & solve.is_final[self.rows]
        )
        self.best = z if better.all() else torch.where(_column(better, z), z, self.best)
        improved = self.rows[better]
        solve.lowest[improved] = total[better]
        solve.residuals[improved] = monitor.reported[better]
        solve.steps[self.rows[monitor.open]] = solve.step
        solve.history.append(float(monitor.reported.max()))
        solve.checked_at.append(solve.step)
        finished = monitor.open & monitor.converged
        if finished.any():
            solve.codes[self.rows[finished]] = CONVERGED
            solve.is_final[self.rows[finished]] = True
            monitor.open = monitor.open & ~finished
        if solve.step in solve.keep_at and not is_spent and monitor.open.any():
            solve.kept[solve.step] = self._merged(z)

    def _give_up(self, stuck: Mask) -> None:
        if not stuck.any():
            return
        solve = self.solve
        now = self.monitor.now
        lowest = solve.lowest[self.rows]
        last_finite = np.fmax(now.total, (self.monitor.before or now).total)
        grew = np.isfinite(lowest) & (last_finite > 1e3 * lowest)
        cause = np.where(self.progress.blown, np.where(grew, DIVERGED, NON_FINITE), STALLED)
        first = stuck & (solve.codes[self.rows] == MAX_ITER)
        recovered = stuck & (solve.codes[self.rows] == NON_FINITE) & ~self.progress.blown
        solve.codes[self.rows[first | recovered]] = cause[first | recovered]
        self.monitor.open = self.monitor.open & ~stuck

    def _drop_finished_rows(self) -> None:
        """Cutting the batch copies it, so wait until that saves a good deal of work."""
        system = self.system
        leaving = len(self.rows) - np.count_nonzero(self.monitor.open)
        steps = self.monitor.remaining
        is_worthwhile = steps >= 16 or (steps >= 3 and steps * leaving * self.x.shape[1] >= 1e5)
        if 4 * leaving < len(self.rows) or not is_worthwhile or not system.can_shrink:
            return
        staying = np.flatnonzero(self.monitor.open)
        x = system.cut(staying, self.x) if system.can_cut else None
        # Where the map needs the whole batch, a long solve still spares the method's work on the rest.
        if x is None and steps > 100 and leaving > 7 * len(staying) and system.iteration is None:
            x = system.restrict(staying, self.x)
        if x is None:
            return
        self._hand_in()
        self.x = x
        self.best = self.best[torch.as_tensor(staying, device=x.device)]
        self.rows = self.rows[staying]
        for part in (self.method, self.progress, self.monitor):
            part.keep(staying)

    def _hand_in(self) -> None:
        solve = self.solve
        solve.z = self._merged(self.best)
        solve.jumped[self.rows] = self.method.jumped
        solve.magnified[self.rows] = self.method.magnified
        solve.amplification[self.rows] = self.monitor.amplification
        solve.longest_move[self.rows] = np.fmax(solve.longest_move[self.rows], self.monitor.longest_move)

    def _merged(self, values: Tensor) -> Tensor:
        """The whole batch, with `values` in this run's rows."""
        if len(values) == len(self.solve.z):
            return values
        return self.solve.z.index_copy(0, torch.as_tensor(self.rows, device=values.device), values)


class _HaltingRun(_Run):
    """A user's rule takes the place of the convergence test. It judges the step that was just taken, so
    a check costs no evaluation, and a row that it halts takes no further step."""

    def _begin(self) -> None:
        self.best = self.x

    def _advance(self) -> None:
        solve = self.solve
        system = self.system
        previous = self.x
        self.x = self.best = self.method.advance(system, self.monitor, previous, 1)[0]
        solve.step += 1
        size, move = system.norms(self.x.detach(), self.x.detach() - previous.detach())
        reported = move / (size + 1e-300) if solve.criteria.relative else move
        solve.residuals[self.rows] = reported
        solve.steps[self.rows] = solve.step
        solve.history.append(float(reported.max()))
        solve.checked_at.append(solve.step)
        halted = self._ask(previous)
        is_lost = ~np.isfinite(size)
        solve.codes[self.rows[halted]] = HALTED
        solve.codes[self.rows[is_lost]] = NON_FINITE
        self.monitor.open = ~(halted | is_lost)
        if solve.step in solve.keep_at and solve.step != solve.criteria.budget and self.monitor.open.any():
            solve.kept[solve.step] = self._merged(self.x)

    def _ask(self, previous: Tensor) -> Mask:
        layout = self.system.layout
        rule = self.system.problem.halt
        assert rule is not None
        if shows_running_rows(layout):
            return ask(rule, layout, self.x, previous, self.solve.step, self.rows)
        return ask(rule, layout, self._merged(self.x), self._merged(previous), self.solve.step, self.rows)

    def _drop_finished_rows(self) -> None:
        if self.monitor.open.all():
            return
        staying = np.flatnonzero(self.monitor.open)
        self.solve.z = self._merged(self.x)
        self.x = self.system.release(staying, self.x)
        self.rows = self.rows[staying]

    def _hand_in(self) -> None:
        self.solve.z = self._merged(self.best)
        if not self.system.is_repeatable:
            self.solve.codes[:] = UNREPEATABLE


@np.errstate(all="ignore")
def record_of_steps(
    layout: Layout,
    z: Tensor,
    fz: Tensor,
    criteria: StoppingCriteria,
    solver: str,
    steps: int,
    evaluations: int,
) -> SolveRecord:
    """The record of a fixed number of steps that were taken elsewhere. It rests on the residual alone."""
    samples = samples_of(layout.sample_index)
    size = residual = np.zeros(len(z))
    if z.numel():
        size, residual = map(samples.norm, layout.block_norms(fz, fz - z))
    reported = residual / (size + 1e-300) if criteria.relative else residual
    met = (reported <= criteria.tolerance) | (criteria.relative & (reported <= floor_of(layout.eps)))
    codes = np.where(met, CONVERGED, np.where(np.isfinite(residual), MAX_ITER, NON_FINITE))
    per_sample = map(samples.of_rows, (codes, np.full(len(z), steps), reported))
    return SolveRecord(solver, steps, evaluations, [float(reported.max(initial=0))], [steps], *per_sample)


def _column(mask: Mask, like: Tensor) -> Tensor:
    return torch.as_tensor(mask[:, None], device=like.device)
