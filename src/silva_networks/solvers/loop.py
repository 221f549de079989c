"""The one loop: tolerance, budget, status, best iterates and the dropping of finished samples."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .config import SolverConfig
from .methods import Method, Picard
from .result import NON_FINITE, SINGULAR, STALLED, SolveRecord
from .stopping import Mask, Monitor, StoppingCriteria, residual_norms
from .strategy import Strategy
from .system import System


@dataclass
class Outcome:
    z: Tensor
    record: SolveRecord
    method: Method
    states: list[Tensor]


@np.errstate(all="ignore")
def iterate(
    system: System,
    solver: str,
    config: SolverConfig,
    goal: StoppingCriteria,
    image: Tensor | None = None,
    keep_at: tuple[int, ...] = (),
) -> Outcome:
    """Solve `system`. `image` is its first step if known; states are kept at steps `keep_at`."""
    x = system.start
    strategy = Strategy(solver, config, system, max(goal.tol or goal.default_tol, goal.floor))
    if x.numel() == 0:
        counts = np.zeros(len(x), dtype=np.int64)
        record = SolveRecord(strategy.name, 0, 0, [0.0], [0], counts, counts, np.zeros(len(x)))
        return Outcome(x, record, strategy.method, [x for _ in keep_at])
    stops = sorted({*keep_at, goal.budget or np.inf})
    step = strategy.head_start(stops[0])
    x = best = system.repeat(x, step)
    # A check that does not use the next step may be the last, so that step waits until after it.
    deferred = step > 0 and system.measures_apart
    if deferred or (system.problem.start_is_solution and image is None):
        system.expect_end(0 if deferred else 1)
    fx = x if deferred else system.step(x) if image is None else image
    norms = residual_norms(*system.measure(x, fx))
    monitor = Monitor(norms, goal)
    finished: Tensor | None = None  # The whole batch's answers, once some rows have left.
    kept: dict[int, Tensor] = {}
    verdict = "continue"
    while True:
        spent = step == goal.budget
        # A budget on plain iteration means "this many layers", so the last iterate is the answer.
        better = monitor.observe(norms, step, latest=spent and solver == Picard.name)
        best = x if better.all() else torch.where(_column(better, x), x, best)
        if step in keep_at:
            kept[step] = system.state(x)
        if not monitor.open.any():
            break
        if spent:
            monitor.give_up(monitor.blown)
            break
        if deferred:
            fx, deferred = system.step(x), False
        verdict = strategy.review(monitor, step)
        if verdict == "stop":
            monitor.give_up(monitor.open)
            _mark_singular(system, best, monitor)
            break
        if verdict == "restart":
            monitor.restart()
            x, fx = best, system.step(best)
        elif (vanishing := monitor.vanishing()) is not None and not torch.is_grad_enabled():
            x = x.masked_fill(_column(vanishing, x), 0)
            fx = system.step(x)
            strategy.forget(step)
        if system.can_shrink and _worth_shrinking(monitor, x):
            staying = np.flatnonzero(monitor.open[monitor.rows])
            rows, answers = torch.as_tensor(staying, device=x.device), system.state(best)
            if system.shrink(rows, x, fx):
                finished = _merge(finished, answers, monitor)
                x, fx, best = (value.index_select(0, rows) for value in (x, fx, best))
                strategy.method.keep(rows)
                monitor.rows = monitor.rows[staying]
        steps = int(min(strategy.steps_to_check(monitor, step, x), next(s for s in stops if s > step) - step))
        deferred = system.measures_apart and strategy.is_plain
        if steps + system.problem.dear >= monitor.remaining:
            system.expect_end(steps - deferred)
        if deferred:
            x = system.repeat(fx, steps - 1)
        else:
            x, fx, steps = strategy.method.advance(system, x, fx, steps)
        step += steps
        norms = residual_norms(*system.measure(x, fx))

    z = _merge(finished, system.state(best), monitor)
    retry, lost = None, monitor.codes == NON_FINITE
    if lost.any():
        z = z.masked_fill(_column(lost, z), torch.nan)
    if not torch.is_grad_enabled():
        if lost.any():  # A family's faster iteration must never cost the answer.
            retry = _if_not_lost(system, z, _column(lost, z))
        elif verdict == "stop":
            retry = system.plain(z)
        elif (best is not x or finished is not None) and config.backward_mode != "shine":
            retry = _if_coupled(system, z, monitor)
    if retry is not None:
        outcome = iterate(retry, solver, config, goal)
        z = system.layout.pack(retry.layout.unpack(outcome.z))
        return replace(outcome, z=z, states=[kept.get(at, z) for at in keep_at])
    record = monitor.record(strategy.name, step, system.evaluations)
    return Outcome(z, record, strategy.method, [kept.get(at, z) for at in keep_at])


@np.errstate(all="ignore")
def judge(
    z: Tensor, image: Tensor, goal: StoppingCriteria, solver: str, steps: int, evaluations: int
) -> SolveRecord:
    """The record of a fixed number of steps, which ended at `z`."""
    norms = residual_norms(z, image) if z.numel() else np.zeros((2, 1))
    monitor = Monitor(norms, goal)
    monitor.observe(norms, steps, latest=True)
    return monitor.record(solver, steps, evaluations)


def _column(mask: Mask, like: Tensor) -> Tensor:
    return torch.as_tensor(mask[:, None], device=like.device)


def _merge(finished: Tensor | None, answers: Tensor, monitor: Monitor) -> Tensor:
    if finished is None:
        return answers
    return finished.index_copy(0, torch.as_tensor(monitor.rows, device=answers.device), answers)


def _worth_shrinking(monitor: Monitor, x: Tensor) -> bool:
    """Cutting the batch copies it, so wait until that saves a good deal of work."""
    leaving = len(x) - int(np.count_nonzero(monitor.open))
    if 4 * leaving < len(x):
        return False
    steps = monitor.remaining
    return steps >= 16 or (steps >= 3 and steps * leaving * x.shape[1] >= 1e5)


def _if_not_lost(system: System, z: Tensor, lost: Tensor) -> System | None:
    """The plain problem with the lost rows back at their start, if the map is finite for any of them."""
    retry = system.plain(torch.where(lost, system.layout.pack(system.problem.start), z))
    return retry if retry and (retry.step(retry.start).isfinite().all(1, True) & lost).any() else None


def _if_coupled(system: System, z: Tensor, monitor: Monitor) -> System | None:
    """Rows that finished at different steps are a solution together only if they are independent.
    If they turn out not to be, the problem as one system."""
    if not system.may_couple or monitor.codes.any():
        return None
    gap, size = residual_norms(z, system.whole_image(z))
    accepted = monitor.residuals * size if monitor.goal.relative else monitor.residuals
    return system.coupled(z) if (gap > 2 * accepted + monitor.goal.noise * size).any() else None


def _mark_singular(system: System, x: Tensor, monitor: Monitor) -> None:
    """A residual that a step leaves unchanged is a null vector of I − J."""
    once = system.step(x)
    change, size = residual_norms(system.step(once) - once, once - x)
    singular = monitor.rows[change <= 1e-3 * size]
    monitor.codes[singular[monitor.codes[singular] == STALLED]] = SINGULAR
