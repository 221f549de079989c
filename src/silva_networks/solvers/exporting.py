"""The solve as loops inside a `torch.export` program, which cannot call back into Python.

The eager loop decides on the host, so it cannot be exported. These loops follow its policy with only the
operations that ONNX has: plain steps for as long as the residual falls, and then Anderson mixing, which
keeps its history orthonormal in place of solving for weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._torch import pytree
from .._torch.modes import assert_in_graph
from .problem import Iteration
from .products import Product
from .result import SolverResult, register_as_pytree
from .rounding import floor_of, usual_noise
from .task import Task

_PATIENCE = 100
_PROGRESS = 0.99
_HISTORY = 8
_RESTART = 24
_TINY = 1e-30
_VANISHED = 1e-9  # A block's scale stops at this share of the state's first size.
_SPLITTING_NOISE = 128  # A family's iteration rests this much further from the map's own solution.

_Move = Callable[
    ..., tuple[Tensor, ...]
]  # From the step's number, x, f(x) and a memory, to x and the memory.


@register_as_pytree
class ExportedResult(SolverResult):
    def __init__(self, z: Any) -> None:
        self.z = z
        self.states = []
        self._backward = []

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"An exported solve gives only its solution, z; it has no {name}.")


class _Course(NamedTuple):
    """What a loop carries from step to step. All but the counts have one row a sample."""

    taken: Tensor
    waited: Tensor  # Steps since any row made progress.
    best: Tensor
    excess: Tensor  # The best iterate's estimated error over the tolerance.
    lowest: Tensor  # Its residual.
    mark: Tensor  # The residual at the latest progress.
    peak: Tensor  # The largest residual so far.
    amplification: Tensor  # The largest ratio of a move to the change that it made in the residual.
    z: Tensor
    residual: Tensor
    x: Tensor
    fx: Tensor


def solve_in_graph(task: Task) -> SolverResult:
    config = task.config
    if config.kept_steps or config.backward_mode == "reversible":
        raise NotImplementedError("A solve with indexing or reversible steps cannot be exported.")
    loops = _Loops(task)
    course = loops.run(loops.plain, loops.begin())
    if config.solver != "picard":
        x = course.best
        history = x.new_zeros(x.shape[0], _HISTORY, x.shape[1])
        course = course._replace(
            x=x, fx=loops.step(x), excess=torch.where(loops.has_converged(course), 0, course.excess)
        )
        course = loops.run(_mix, course, x, torch.zeros_like(x), history, history)
    z = loops.to_state(course.best)
    if config.on_failure == "raise" or (config.on_failure is None and config.max_iter is None):
        converged = loops.has_converged(course)
        assert_in_graph(converged.all(), "The equilibrium did not converge. Try diagnose on the model.")
        z = torch.where(converged, z, torch.nan)  # ONNX drops the assertion.
    return ExportedResult(task.layout.unpack(z))


class _Loops:
    def __init__(self, task: Task) -> None:
        problem = task.problem
        driver = (
            problem.iteration() if problem.iteration else Iteration(problem.map, problem.start, problem.args)
        )
        # A loop cannot take two views of one tensor.
        args, step_args = pytree.tree_map_only(Tensor, torch.clone, (problem.args, driver.args))
        self._layout = layout = task.layout
        self._config = task.config
        self._criteria = task.criteria
        self._map = _on_copy(layout.on_rows(problem.map, args)) if problem.iteration else None
        self.step = _on_copy(layout.on_rows(driver.step, step_args))
        self.to_state = layout.on_rows(driver.to_state, step_args) if driver.to_state else torch.clone
        self._start = layout.pack(driver.start)
        self._least_scale = _VANISHED * torch.maximum(_norm(self._start), _norm(self.step(self._start)))

    def begin(self) -> _Course:
        x = self._start
        fx = self.step(x)
        z, fz = self._measure(x, fx)
        count = torch.zeros((), dtype=torch.int64, device=x.device)
        total = _norm(fz - z)
        # No rate has been seen yet, so only a residual at rounding level passes.
        excess = self._excess(fz, fz - z, torch.full_like(total, 1 / self._layout.eps))
        return _Course(count, count, x, excess, total, total, total, torch.ones_like(total), z, fz - z, x, fx)

    def plain(self, _: Tensor, x: Tensor, fx: Tensor) -> tuple[Tensor]:
        return (x + self._config.alpha * (fx - x),)

    def run(self, move: _Move, course: _Course, *memory: Tensor) -> _Course:
        budget = self._criteria.budget
        fields = len(course)

        def going(taken: Tensor, waited: Tensor, best: Tensor, excess: Tensor, *_: Tensor) -> Tensor:
            if budget is None:
                return (excess > 1).any() & (waited < _PATIENCE)
            return (excess > 1).any() & (taken < budget)

        def advance(*carried: Tensor) -> tuple[Tensor, ...]:
            before = _Course(*carried[:fields])
            x, *remembered = move(before.taken, before.x, before.fx, *carried[fields:])
            return tuple(value.contiguous() for value in (*self._observe(before, x), *remembered))

        carried = (*course._replace(waited=torch.zeros_like(course.waited)), *memory)
        fresh = tuple(value.clone(memory_format=torch.contiguous_format) for value in carried)
        return _Course(*torch.while_loop(going, advance, fresh)[:fields])

    def has_converged(self, course: _Course) -> Tensor:
        """A residual that stopped falling at rounding level counts, unless the state ran far away."""
        noise = usual_noise(self._layout.eps) * (1 if self._map is None else _SPLITTING_NOISE)
        size = _norm(self.to_state(course.best))
        stayed_near = (
            size * self._layout.eps < 0.02 * course.peak + self._layout.eps * 4e9 * self._least_scale
        )
        at_noise = (course.lowest <= noise * size) & self._criteria.relative
        return ((course.excess <= 1) | at_noise) & (stayed_near | (size == 0))

    def _measure(self, x: Tensor, fx: Tensor) -> tuple[Tensor, Tensor]:
        if self._map is None:
            return x.clone(), fx
        z = self.to_state(x)
        return z, self._map(z)

    def _observe(self, before: _Course, x: Tensor) -> _Course:
        fx = self.step(x)
        z, fz = self._measure(x, fx)
        residual = fz - z
        total = _norm(residual)
        change = _norm(residual - before.residual) + self._layout.eps * _norm(fz) + _TINY
        secant = _norm(z - before.z) / change
        amplification = torch.where(secant > before.amplification, secant, before.amplification)
        excess = self._excess(fz, residual, amplification)
        is_open = before.excess > 1
        returns_last = self._criteria.budget is not None and self._config.solver == "picard"
        better = (is_open & (total < before.lowest)) | (excess <= 1) | returns_last
        progressed = is_open & (total < _PROGRESS * before.mark)
        return _Course(
            taken=before.taken + 1,
            waited=(before.waited + 1) * (~progressed.any()).to(before.waited.dtype),
            best=torch.where(better, x, before.best),
            excess=torch.where(better, excess, before.excess),
            lowest=torch.where(better, total, before.lowest),
            mark=torch.where(progressed, total, before.mark),
            peak=torch.where(total > before.peak, total, before.peak),
            amplification=amplification,
            z=z,
            residual=residual,
            x=x,
            fx=fx,
        )

    def _excess(self, fz: Tensor, residual: Tensor, amplification: Tensor) -> Tensor:
        tolerance = self._criteria.tolerance
        if not self._criteria.relative:
            return _norm(residual) / (tolerance + _TINY)
        size, gap = (self._layout.norms_in_graph(value) for value in (fz, residual))
        allowed = tolerance * torch.maximum(size, self._least_scale) / amplification
        excess = gap / (torch.maximum(allowed, floor_of(self._layout.eps) * size) + _TINY)
        return excess.amax(1, keepdim=True) + 0 * _norm(residual)  # ONNX's maximum may drop a NaN.


def _on_copy(function: Product) -> Product:
    """A map may overwrite its input."""
    return lambda rows: function(rows.clone())


def _norm(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)


def _mix(
    step: Tensor,
    x: Tensor,
    fx: Tensor,
    last_fx: Tensor,
    last_residual: Tensor,
    changes: Tensor,
    moves: Tensor,
) -> tuple[Tensor, ...]:
    """Anderson mixing with truncated Gram-Schmidt (Tang et al., 2024)."""
    residual = fx - x
    keep = (step % _RESTART != 0).to(x.dtype)
    changes = keep * changes[:, 1:]
    moves = keep * moves[:, 1:]
    overlap = (residual - last_residual)[:, None] @ changes.mT
    change = (residual - last_residual)[:, None] - overlap @ changes
    move = (fx - last_fx)[:, None] - overlap @ moves
    length = _norm(change[:, 0])
    usable = (length > 1e-3 * _norm(residual - last_residual)) & (_norm(last_residual) > 0)
    factor = torch.where(usable, 1 / (length + _TINY), 0.0)[:, None]
    changes = torch.cat((changes, factor * change), 1)
    moves = torch.cat((moves, factor * move), 1)
    return fx - (residual[:, None] @ changes.mT @ moves)[:, 0], fx.clone(), residual, changes, moves
