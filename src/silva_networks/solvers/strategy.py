"""Which method runs, for how long, and what `auto` tries next."""

from __future__ import annotations

import math
from typing import Literal

from torch import Tensor

from .config import SolverConfig
from .methods import Anderson, Broyden, Gmres, Method, Newton, Picard
from .stopping import Monitor
from .system import System

Verdict = Literal["continue", "restart", "stop"]

_FIRST_CHECK = 4
_LONG_WAY = 40  # Plain steps still to go beyond which acceleration repays its cost on any map.
_WORTHWHILE_SAVING = 0.7
_FAIR_TRIAL = 16  # Steps after which a method's rate can be trusted.
_TRIAL_ROWS = 16
_BROYDEN_HISTORY = 16
_HISTORY_ELEMENTS = 1 << 26  # Beyond this a huge state gets a shorter memory.
# History and period: in full, for a slowly contracting map, and for the opening on a dear one.
_ANDERSON = {"anderson": (9, 1), "periodic": (8, 4), "trial": (_FIRST_CHECK, None)}


class Strategy:
    """`auto` opens with plain steps and keeps to them while that is quick. On a dear map it
    remembers them, and mixes if that would have helped. On a slow map it accelerates, and on a
    stall it goes round a ladder of sturdier methods until a whole round brings no progress.

    Choices rest on sizes and residuals and never on timings, so results repeat bit for bit.
    """

    method: Method

    def __init__(self, solver: str, config: SolverConfig, system: System, tol: float) -> None:
        self._config, self._system, self._tol = config, system, tol
        self._opening = solver == "auto"
        exact = "gmres" if system.is_linear else "newton"
        self._ladder = ["anderson", exact, "picard", "damped"] if self._opening else [solver]
        self._rung = -1 if self._opening else 0
        self._fruitless = self._head_start = self._mixing_since = 0
        self._rival_end: float | None = None  # When the method that was set aside would have finished.
        if self._opening and system.problem.dear:
            self._opening, self._rung, solver = False, 0, "anderson"
        elif self._opening:
            solver = "picard" if system.problem.cheap or system.is_small(system.start) else "trial"
        self._switch(solver, 0)

    @property
    def name(self) -> str:
        return "picard" if self._on_trial() else self.method.name

    @property
    def is_plain(self) -> bool:
        return self._name == "picard" and self._config.alpha == 1

    def head_start(self, limit: float) -> int:
        """Plain steps to take before the first check: about as many as are needed, where their rate is
        known beforehand, and otherwise a few if the check would cost an evaluation of its own."""
        rate = self._system.rate
        if (
            not rate
            and self.is_plain
            and self._system.measures_apart
            and not self._system.problem.start_is_solution
        ):
            self._since = self._head_start = int(min(_FIRST_CHECK - 1, limit))
        elif rate and self.is_plain:
            steps = math.log(min(self._tol, 0.5)) / math.log(min(rate, 0.99))
            steps = steps + 1 if self._system.is_small(self._system.start) else 0.9 * steps
            self._since = self._head_start = int(min(math.ceil(steps), _LONG_WAY // 2, limit))
        return self._head_start

    def steps_to_check(self, monitor: Monitor, step: int, x: Tensor) -> int:
        """Checks are not free, so go straight to the step at which convergence is expected."""
        if isinstance(self.method, Gmres):
            return self.method.reach
        if self._system.problem.dear:
            return int(max(1, min(monitor.remaining / 2, step, _FIRST_CHECK)))
        dear = self._system.problem.cheap is False  # Then it is better to check twice than to overshoot.
        if step == self._since == self._head_start > 0:  # The rate is a guess from one check.
            return max(1, math.ceil(min(monitor.remaining, 2 if dear else step + 2)))
        if step == self._since:
            return min(_FIRST_CHECK, self.method.reach)
        small = self._system.is_small(x)  # Then it is better to overshoot than to check twice.
        # Rates tend to slow, and a near miss costs a check and a second record of the last evaluation.
        expected = 1.05 * monitor.remaining + 0.5 if small else (0.8 if dear else 1.05) * monitor.remaining
        if step == self._mixing_since:  # The rate so far is that of plain steps.
            expected = min(expected, 0.6 * monitor.remaining)
        # Early rates mislead, so the stride grows only with the steps that this method has taken.
        limit = min(self.method.reach, max(_FIRST_CHECK, (5 if small else 3) * (step - self._since)))
        if dear:  # A rate that was read on a plateau would cost dearly.
            limit = min(limit, max(_FAIR_TRIAL, step // 3))
        return max(1, math.ceil(min(expected, limit)))

    def review(self, monitor: Monitor, step: int) -> Verdict:
        """After a check: go on, go back to the best iterates with another method, or give up."""
        if self._opening:
            return (
                self._review_opening(monitor, step)
                if step >= max(_FIRST_CHECK, self._head_start + 1)
                else "continue"
            )
        if self._rival_end and step - self._since >= _FAIR_TRIAL:
            self._compare(self._rival_end, step + monitor.remaining, step)
        blown = not (monitor.open & ~monitor.blown).any()
        alone = len(self._ladder) == 1
        budgeted = monitor.goal.budget is not None  # The user's budget is theirs to spend.
        waited = step - max(self._since, monitor.progress_at)
        stalled = waited >= self.method.patience * (2 if alone else 1) and not (alone and budgeted)
        if not blown and not stalled:
            return "continue"
        fruitful = monitor.progress_at > self._since and not (alone and self._name == "picard")
        self._fruitless = 0 if fruitful else self._fruitless + 1
        if self._fruitless >= len(self._ladder) and (blown or not budgeted):
            return "stop"
        return self._climb(step)

    def forget(self, step: int) -> None:
        """The iterates were moved, so what the method remembers no longer holds."""
        self._switch(self._name, step)

    def _review_opening(self, monitor: Monitor, step: int) -> Verdict:
        quick = monitor.remaining <= _LONG_WAY and step - monitor.progress_at < _LONG_WAY
        if self._on_trial() and step > self._since:
            assert isinstance(self.method, Anderson)
            if quick and self.method.saving() < _WORTHWHILE_SAVING:
                self.method, self._mixing_since = self.method.mixing(_FIRST_CHECK), step
            else:
                self._switch("picard", self._since)
        contracting = monitor.remaining < math.inf
        # Residuals often rise for a few steps before they fall.
        if quick or (step == _FIRST_CHECK and not contracting and not monitor.blown.any()):
            return "continue"
        self._opening = False
        if not contracting:
            return self._climb(step)
        self._switch("periodic", step)
        if self._system.problem.cheap is not False:
            self._rival_end = step + monitor.remaining
        return "continue"

    def _compare(self, rival_end: float, end: float, step: int) -> None:
        """Mixing gains nothing on a spectrum that fills a disc, and costs more than a cheap map. So
        plain steps get one more turn if it has not helped, and keep it for as long as they do as well."""
        if self._name == "periodic":
            if _LONG_WAY < end - step < math.inf and end > 0.7 * rival_end:
                self._rival_end = end
                self._switch("picard", step)
        elif end > 1.5 * rival_end:
            self._rival_end = None
            self._switch("periodic", step)

    def _trial_rows(self) -> int | None:
        """A few rows show what mixing gains. Only on a dear map is the history of all worth its cost."""
        rows = len(self._system.start)
        if rows < (4 * _TRIAL_ROWS if self._system.problem.cheap is False else 4):
            return None
        return min(_TRIAL_ROWS, rows // 4)

    def _on_trial(self) -> bool:
        return isinstance(self.method, Anderson) and self.method.period is None

    def _climb(self, step: int) -> Verdict:
        if self._system.is_tentative and self._rung >= 0:
            return "stop"
        self._rung, self._rival_end = (self._rung + 1) % len(self._ladder), None
        self._switch(self._ladder[self._rung], step)
        return "restart"

    def _switch(self, name: str, step: int) -> None:
        self._name, self._since = name, step
        self.method = self._build(name)

    def _build(self, name: str) -> Method:
        config = self._config
        if name in _ANDERSON:
            history, period = _ANDERSON[name]
            if name == "periodic" and self._system.is_small(self._system.start):
                history = period = 6  # Here a fit costs ten steps.
            history = min(history, max(3, _HISTORY_ELEMENTS // max(1, self._system.start.numel())))
            method = Anderson(config.alpha * config.beta, config.history or history, config.ridge, period)
            method.watched = self._trial_rows() if name == "trial" else None
            return method
        if name == "broyden":
            return Broyden(config.alpha, config.history or _BROYDEN_HISTORY)
        if name == "newton":
            return Newton(config.alpha)
        if name == "gmres":
            return Gmres(self._tol)
        return Picard(config.alpha / 4 if name == "damped" else config.alpha)
