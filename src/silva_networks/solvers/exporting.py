"""The solve as loops inside a `torch.export` program, which cannot call back into Python.

Plain steps come first, and Anderson mixing takes over where they stall. Both use only operations
that ONNX has, so the mixing keeps its history orthonormal in place of solving for weights.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .config import SolverConfig
from .problem import Iteration, Problem
from .result import SolverResult, register_as_pytree
from .state import Layout
from .stopping import PROGRESS, StoppingCriteria

_PATIENCE = 60
_HISTORY, _RESTART = 8, 24
_TINY = 1e-30

_Move = Callable[..., tuple[Tensor, ...]]  # From the step, x, its image and a memory, to x and the memory.


@register_as_pytree
class ExportedResult(SolverResult):
    def __init__(self, z: Any) -> None:
        self.z, self.states, self._backward = z, [], []

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"An exported solve gives only its solution, z; it has no {name}.")


def solve_in_graph(
    problem: Problem, layout: Layout, config: SolverConfig, goal: StoppingCriteria
) -> SolverResult:
    if config.indexing or config.backward_mode == "reversible":
        raise NotImplementedError("A solve with indexing or reversible steps cannot be exported.")
    driver = problem.iteration() if problem.iteration else Iteration(problem.map, problem.start, problem.args)
    driver = driver.on_its_own(problem)
    # A loop cannot take two views of one tensor.
    args, step_args = pytree.tree_map_only(Tensor, torch.clone, (problem.args, driver.args))
    function, step = (
        _on_copy(layout.on_rows(problem.map, args)),
        _on_copy(layout.on_rows(driver.step, step_args)),
    )
    leave = layout.on_rows(driver.to_state, step_args) if driver.to_state else torch.clone
    first = layout.pack(problem.start)
    scale = torch.maximum(_norm(first), _norm(function(first)))
    tol, budget = goal.tolerance, goal.budget or 1 << 30

    def excess(x: Tensor, fx: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's residual over its tolerance, and the residual's peak, which keeps a state that only
        grows from passing. A zero solution passes once it is far below the start."""
        if problem.iteration:
            x = leave(x)
            fx = function(x)
        size, gap = _norm(fx), _norm(fx - x)
        peak, gap = torch.where(gap > peak, gap, peak), torch.maximum(gap, 0.5 * goal.eps * size)
        size = torch.minimum(torch.maximum(size, goal.eps * scale), peak / goal.default_tol**0.5)
        allowed = max(tol, goal.floor) * size if goal.relative else (goal.floor * size).clamp_min(tol)
        return gap / (allowed + _TINY), peak

    def run(
        move: _Move, enough: float, taken: Tensor, peak: Tensor, x: Tensor, *memory: Tensor
    ) -> tuple[Tensor, ...]:
        def going(taken: Tensor, waited: Tensor, best: Tensor, least: Tensor, *_: Tensor) -> Tensor:
            return (least > enough).any() & (taken < budget) & (waited < (goal.budget or _PATIENCE))

        def advance(*carried: Tensor) -> tuple[Tensor, ...]:
            taken, waited, best, least, mark, peak, x, fx, *memory = carried
            x, *memory = move(taken, x, fx, *memory)
            fx = step(x)
            level, peak = excess(x, fx, peak)
            better = (level < least) | (goal.budget is not None and config.solver == "picard")
            progressed = (level < PROGRESS * mark) & (least > enough)
            return (
                taken + 1,
                (waited + 1) * (~progressed.any()).to(waited.dtype),
                torch.where(better, x, best),
                torch.where(better, level, least),
                torch.where(progressed, level, mark),
                peak,
                x.contiguous(),
                fx.contiguous(),
                *memory,
            )

        fx = step(x)
        level, peak = excess(x, fx, peak)
        carried = (taken, torch.zeros_like(taken), x, level, level, peak, x, fx, *memory)
        fresh = tuple(value.clone(memory_format=torch.contiguous_format) for value in carried)
        taken, _, best, least, _, peak, *_ = torch.while_loop(going, advance, fresh)
        return taken, peak, best, least

    def at_noise(goal: StoppingCriteria) -> float:
        return max(1.0, goal.noise / max(tol if goal.relative else 0.0, goal.floor))

    def plain(_: Tensor, x: Tensor, fx: Tensor) -> tuple[Tensor]:
        return (x + config.alpha * (fx - x),)

    taken = torch.zeros((), dtype=torch.int64, device=layout.device)
    taken, peak, x, least = run(plain, 1.0, taken, scale, layout.pack(driver.start))
    if config.solver != "picard":
        history = x.new_zeros(x.shape[0], _HISTORY, x.shape[1])
        memory = x, torch.zeros_like(x), history, history
        *_, x, least = run(_mix, at_noise(replace(goal, gain=1.0)), taken, peak, x, *memory)
    z = leave(x)
    if config.on_failure == "raise" or (config.on_failure is None and goal.budget is None):
        converged = least <= at_noise(goal)
        torch._assert_async(converged.all(), "The equilibrium did not converge. Try diagnose on the model.")
        z = torch.where(converged, z, torch.nan)  # ONNX drops the assertion.
    return ExportedResult(layout.unpack(z))


def _on_copy(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A map may overwrite its input."""
    return lambda rows: function(rows.clone())


def _norm(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)


def _mix(
    step: Tensor,
    x: Tensor,
    fx: Tensor,
    last_image: Tensor,
    last_residual: Tensor,
    changes: Tensor,
    moves: Tensor,
) -> tuple[Tensor, ...]:
    """Anderson mixing with truncated Gram-Schmidt (Tang et al., 2024)."""
    residual, keep = fx - x, (step % _RESTART != 0).to(x.dtype)
    changes, moves = keep * changes[:, 1:], keep * moves[:, 1:]
    change, move = (residual - last_residual)[:, None], (fx - last_image)[:, None]
    overlap, before = change @ changes.mT, _norm(change[:, 0])
    change, move = change - overlap @ changes, move - overlap @ moves
    after = _norm(change[:, 0])
    usable = (after > 1e-3 * before) & (_norm(last_residual) > 0)
    factor = torch.where(usable, 1 / (after + _TINY), 0.0)[:, None]
    changes, moves = torch.cat((changes, factor * change), 1), torch.cat((moves, factor * move), 1)
    return fx - (residual[:, None] @ changes.mT @ moves)[:, 0], fx.clone(), residual, changes, moves
