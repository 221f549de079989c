"""Which methods a solve tries, in what order, and how often it checks them.

`auto` iterates the map for as long as that gets anywhere, because that solution is the one that users
mean. Only the rows on which it fails go on to damped steps, and then to methods that can also find a
repelling solution. Every choice rests on sizes and residuals and never on timings, so results repeat.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from .config import SolverConfig
from .extrapolation import Extrapolation
from .methods import Anderson, Broyden, Gmres, Method, Newton, Picard
from .stopping import Monitor, StoppingCriteria
from .system import System

_FIRST_CHECK = 4
_LONGEST_HEAD_START = 24
_HISTORY_ELEMENTS = 1 << 26  # Beyond this a huge state gets a shorter memory.
_PATIENCE = {"picard": 100, "anderson": 40, "broyden": 40, "newton": 5, "gmres": 20}


@dataclass
class Attempt:
    """One method's run on the rows that have not converged.

    Attributes:
        patience: Steps without progress after which a row is given up.
        from_start: Whether it begins at the problem's start, and not at the best iterate so far.
        persistent: See `Progress`.
        if_improved: Whether it is made only if the round before it lowered some residual.
    """

    method: Method
    patience: float
    from_start: bool = False
    persistent: bool = False
    if_improved: bool = False


def attempts(solver: str, config: SolverConfig, system: System, budget: int | None) -> Iterator[Attempt]:
    """The attempts in order. Only the first uses a family's faster iteration."""

    def accelerated(name: str, **options: bool) -> Attempt:
        return Attempt(_build(name, config, system), _PATIENCE[name], **options)

    def plain(damping: float, patience: float = _PATIENCE["picard"], persistent: bool = True) -> Attempt:
        method = _build_extrapolation(config.alpha * damping, config, system)
        return Attempt(method, min(patience, (budget or math.inf) / 4), True, persistent)

    if solver != "auto":
        yield from _chosen_attempts(solver, config, system, budget)
        return
    exact = "newton" if system.problem.linear is None else "gmres"
    if system.iteration is not None or system.is_linear:
        # The solution is unique here, or close by, so the sturdier methods need not wait.
        yield plain(1, 24, False) if system.is_linear else plain(1)
        yield accelerated(exact if system.is_linear else "anderson")
        yield accelerated("anderson" if system.is_linear else exact)
        yield plain(1)
        yield plain(1 / 4)
    else:
        yield plain(1)
        yield plain(1 / 4)
        yield plain(1 / 32, 32, False)
        yield accelerated("anderson", from_start=True)
        yield accelerated(exact)
    while True:
        yield accelerated("anderson", if_improved=budget is None)
        yield accelerated(exact)


def cautious_attempt(config: SolverConfig, system: System, tolerance: float) -> Attempt:
    """Plain steps again, with only such jumps as are too short to change where they end."""
    method = _build_extrapolation(config.alpha, config, system)
    method.longest_jump = tolerance**0.5
    return Attempt(method, _PATIENCE["picard"], from_start=True, persistent=True)


def _chosen_attempts(
    solver: str, config: SolverConfig, system: System, budget: int | None
) -> Iterator[Attempt]:
    """The user's method, restarted from its best iterate while that helps. A budget is theirs to spend."""
    patience = 2 * _PATIENCE[solver] if budget is None else math.inf
    is_plain = solver == "picard"
    for _ in range(1 if system.iteration is None else 2):
        yield Attempt(_build(solver, config, system), patience, persistent=is_plain)
    while not is_plain:
        yield Attempt(_build(solver, config, system), patience, if_improved=True)


def _build(name: str, config: SolverConfig, system: System) -> Method:
    if name == "anderson":
        return Anderson(config.alpha * config.beta, config.history or _affordable(9, system), config.ridge)
    if name == "broyden":
        return Broyden(config.alpha, config.history or 16)
    if name == "newton":
        return Newton(config.alpha)
    return Gmres() if name == "gmres" else Picard(config.alpha)


def _build_extrapolation(damping: float, config: SolverConfig, system: System) -> Extrapolation:
    """The cheaper a step, the more of them a jump must save to repay its own cost."""
    history = config.history or _affordable(8, system)
    if system.is_small(system.start):
        return Extrapolation(damping, history, config.ridge, period=8, stride=1, worthwhile=36)
    period, worthwhile = {"cheap": (4, 48), None: (4, 16), "moderate": (4, 6), "expensive": (2, 0)}[
        system.problem.cost
    ]
    return Extrapolation(damping, history, config.ridge, period=period, stride=1, worthwhile=worthwhile)


def _affordable(history: int, system: System) -> int:
    if system.layout.sample_index is None:  # More vectors than dimensions add nothing.
        history = min(history, max(1, system.layout.size))
    return min(history, max(3, _HISTORY_ELEMENTS // max(1, system.start.numel())))


def head_start(system: System, method: Method, criteria: StoppingCriteria) -> int:
    """Plain steps to take before the first check of a family's iteration, whose checks cost an evaluation
    of their own. Where its rate is known, they are about as many as are needed."""
    if system.iteration is None or method.damping != 1 or system.problem.start_is_solution:
        return 0
    if not system.iteration.rate:
        return (_FIRST_CHECK - 1) * system.is_indirect
    rate = min(system.iteration.rate, 0.99)
    steps = math.log(min(max(criteria.tolerance * (1 - rate), criteria.eps), 0.5)) / math.log(rate)
    steps = steps + 1 if system.is_small(system.start) else 0.9 * steps
    return min(math.ceil(steps), _LONGEST_HEAD_START)


def glance_at(system: System, method: Method) -> int:
    """The step at which a solve may only glance at its progress, or 0. That is for plain steps that cost less
    than a check, from a start that is far off: zeros, or the first term of a linear problem's series."""
    problem = system.problem
    if system.iteration or method.damping != 1 or problem.start_is_solution or problem.amplification:
        return 0
    is_worthwhile = system.is_small(system.start) and (problem.starts_cold or not system.start.any())
    return _FIRST_CHECK * is_worthwhile


def steps_to_check(system: System, monitor: Monitor, x: Tensor, taken: int) -> int:
    """Checks are not free, so go straight to the step at which convergence is expected. Early rates
    mislead, so the distance grows only with the steps `taken` so far."""
    if monitor.rounding.is_suspected:
        return _FIRST_CHECK + 1
    if taken == 0 and system.problem.amplification:
        return 1
    if taken == 0 or monitor.remaining == math.inf:
        return max(_FIRST_CHECK, taken // 4)
    # Then it is better to overshoot than to check twice. A warm solve is so short that its rate holds.
    if system.is_small(x) and not (system.problem.amplification and monitor.remaining < _FIRST_CHECK):
        return math.ceil(min(1.05 * monitor.remaining + 0.5, 6 * taken, 24 + taken // 8))
    if system.problem.cost in ("moderate", "expensive"):
        return math.ceil(min(monitor.remaining, 2 * taken, max(16, taken // 3)))
    return math.ceil(min(1.05 * monitor.remaining, 3 * taken))
