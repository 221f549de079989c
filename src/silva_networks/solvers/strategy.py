"""Which method runs, for how long, and what `auto` tries next."""

from __future__ import annotations

import math

from torch import Tensor

from .config import SolverConfig
from .methods import Anderson, Broyden, Gmres, Method, Newton, Picard
from .stopping import Monitor
from .system import System

_ANDERSON_HISTORY, _BROYDEN_HISTORY = 6, 16
_FIRST_CHECK = 4
# Plain steps still to go beyond which acceleration repays its own cost.
_WORTH_ACCELERATING = {"cheap": 48, "dear": 10}
_STRIDE = 3


class Strategy:
    """`auto` iterates plainly while that is quick, accelerates when it is not, and on a stall
    goes round a ladder of sturdier methods until a whole round brings no progress.

    Choices rest on sizes and residuals and never on timings, so results repeat bit for bit.
    """

    def __init__(self, solver: str, config: SolverConfig, system: System, tol: float) -> None:
        self._config, self._system, self._tol = config, system, tol
        self._opening = solver == "auto"
        exact = "gmres" if system.is_linear else "newton"
        self._ladder = ["anderson", exact, "picard", "damped"] if self._opening else [solver]
        self._rung = -1 if self._opening else 0
        self._since = self._fruitless = 0
        self._name = "picard" if self._opening else solver
        self.method = self._build(self._name)

    def steps_to_check(self, monitor: Monitor, step: int) -> int:
        """Checks are not free, so go straight to the step at which convergence is expected."""
        if isinstance(self.method, Gmres):
            return self.method.reach
        if step == self._since:
            return min(_FIRST_CHECK, self.method.reach)
        # Early rates mislead, so never more than triple the steps that this method has taken.
        limit = min(self.method.reach, max(_FIRST_CHECK, 2 * (step - self._since)))
        return max(1, math.ceil(min(monitor.remaining, limit)))

    def review(self, monitor: Monitor, step: int, x: Tensor) -> str:
        """After a check: `continue`, `restart` from the best iterates, or `stop`."""
        if self._opening:
            return self._review_opening(monitor, step, x) if step else "continue"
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
        self._climb(step)
        return "restart"

    def forget(self) -> None:
        """The iterates were moved, so what the method remembers no longer holds."""
        self.method = self._build(self._name)

    def _review_opening(self, monitor: Monitor, step: int, x: Tensor) -> str:
        cheap = self._system.is_cheap(x)
        contracting = monitor.remaining < math.inf
        if monitor.remaining <= _WORTH_ACCELERATING["cheap" if cheap else "dear"]:
            if step - monitor.progress_at < self.method.patience:
                return "continue"
        elif not contracting and step <= _FIRST_CHECK and not monitor.blown.any():
            return "continue"  # Residuals often rise for a few steps before they fall.
        self._opening = False
        if contracting and cheap and self._config.alpha * self._config.beta == 1:
            self._name, self._since = "strided", step
            self.forget()
        else:
            self._climb(step)
        return "continue" if contracting else "restart"

    def _climb(self, step: int) -> None:
        self._rung = (self._rung + 1) % len(self._ladder)
        self._name, self._since = self._ladder[self._rung], step
        self.forget()

    def _build(self, name: str) -> Method:
        config = self._config
        match name:
            case "picard" | "damped":
                return Picard(config.alpha * (0.25 if name == "damped" else 1))
            case "anderson" | "strided":
                history = config.history or _ANDERSON_HISTORY
                stride = _STRIDE if name == "strided" else 1
                return Anderson(config.alpha * config.beta, history, config.ridge, stride)
            case "broyden":
                return Broyden(config.alpha, config.history or _BROYDEN_HISTORY)
            case "newton":
                return Newton(config.alpha)
            case _:
                return Gmres(self._tol)
