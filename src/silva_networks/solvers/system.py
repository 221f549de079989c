"""A problem as the loop sees it: matrices in, matrices out, and rows that can leave."""

from __future__ import annotations

from collections import deque
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._torch import pytree
from .problem import Iteration, Map, Problem
from .products import Evaluation, Product
from .samples import samples_of
from .state import Floats, Indices, Layout

# Below this many elements, an operation's call overhead outweighs its arithmetic.
_SMALL_STATE = 1 << 15
_TINY_STATE = 1 << 12  # Below this many, no family's step costs much more than a convergence check.
REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError, ArithmeticError)


class System:
    """Evaluates a problem's map, or the faster iteration that stands in for it, on packed rows.

    Attributes:
        can_shrink: Whether finished rows may stop taking steps.
        can_cut: Whether they may also be left out of the map's input.
        evaluations: Calls so far.
        is_repeatable: False once `release` has seen the map give two values at one state.
        recent: The latest two iterates that were stepped from, each with its step.
        is_indirect: The steps are not the map's, so a convergence check costs an evaluation of its own.
        records: Set this to have autograd record the check that is expected to be the last, since the
            gradient needs an evaluation at the solution. It says whether the state is tracked too.
        recorded: That evaluation.
        last_point: The state of the latest call, if that was of the map on the whole batch.
    """

    def __init__(
        self, problem: Problem, layout: Layout, iteration: Iteration | None = None, can_shrink: bool = True
    ) -> None:
        if (
            problem.trusted
            and problem.cost not in (None, "cheap")
            and layout.rows * layout.size < _TINY_STATE
        ):
            problem = replace(problem, cost=None)
        self.problem = problem
        self.layout = layout
        self.iteration = iteration
        self.samples = samples_of(layout.sample_index)
        self.is_indirect = iteration is not None and not iteration.approximate
        self.is_linear = problem.linear is not None and iteration is None
        self.can_shrink = can_shrink
        self.can_cut = can_shrink and bool(problem.args) and _has_removable_rows(layout)
        driver = iteration or Iteration(problem.map, problem.start, problem.args, compiled=problem.compiled)
        self.start = layout.pack(driver.start)
        self.evaluations = 0
        self.is_repeatable = True
        self.recent: deque[tuple[Tensor, Tensor]] = deque(maxlen=2)
        self.records: bool | None = None
        self.recorded: Evaluation | None = None
        self.last_point: Tensor | None = None
        self._checks_cuts = not problem.trusted and problem.halt is None
        self._step = driver.step
        self._compiled = driver.compiled
        self._step_args = driver.args
        self._map_args = problem.args
        self._present: Tensor | None = None  # The rows that are left, once the batch has been cut.
        self._held: tuple[Tensor, Tensor] | None = None  # The active rows, and the whole batch's state.

    def is_small(self, x: Tensor) -> bool:
        """Whether a step costs less than a convergence check."""
        return x.numel() < _SMALL_STATE and self.problem.cost in (None, "cheap")

    def step(self, x: Tensor, as_written: bool = False) -> Tensor:
        """One step from `x`. It is the compiled one, if there is one, unless it is wanted `as_written`."""
        for known, fx in self.recent:
            if known is x:
                return fx
        if self._compiled and not as_written:
            fx = self._call(self._compiled, x, self._step_args)
        else:
            fx = self.evaluate(x) if self.iteration is None else self._call(self._step, x, self._step_args)
        self.recent.append((x, fx))
        return fx

    def repeat(self, x: Tensor, times: int) -> Tensor:
        """`times` steps. Only the first and the last are packed and remembered."""
        while times and (self._held or times < 3 or any(known is x for known, _ in self.recent)):
            x = self.step(x)
            times -= 1
        if times == 0:
            return x
        state = self.layout.unpack(x)
        step = self._compiled or self._step
        args = self._step_args
        state = step(state, *args)  # Whatever the step keeps for later is made outside inference mode.
        # That mode makes each operation's call cheaper. A user's map or another device may not expect it.
        can_infer = self.problem.trusted and x.is_cpu and not torch.is_grad_enabled()
        with torch.inference_mode() if can_infer else nullcontext():
            for _ in range(times - 2):
                state = step(state, *args)
        self.evaluations += times - 1
        return self.step(self.layout.pack(state))

    def evaluate(self, z: Tensor) -> Tensor:
        """The map by which convergence is judged."""
        if self.iteration is not None and self.iteration.approximate:
            return self._call(self._step, z, self._step_args)
        fz = self._call(self.problem.map, z, self._map_args)
        self.last_point = z if len(z) == self.layout.rows else None
        return fz

    def evaluate_quickly(self, z: Tensor) -> Tensor:
        """The map, compiled if it can be."""
        return self._call(self.problem.compiled or self.problem.map, z, self._map_args)

    def try_step(self, x: Tensor) -> Tensor:
        """`step`, at a point that plain iteration would not visit. The map may refuse it, which gives NaN."""
        return nan_if_refused(self.step, x)

    def try_evaluate(self, z: Tensor) -> Tensor:
        """As `try_step`, for `evaluate`."""
        return nan_if_refused(self.evaluate, z)

    def linear(self, x: Tensor) -> Tensor:
        assert self.problem.linear is not None
        return self._call(self.problem.linear, x, self._map_args)

    def measure(self, x: Tensor, expect_last: bool) -> tuple[Tensor, Tensor]:
        """The state that the iterate `x` stands for, and the map's value there."""
        z = x
        if self.iteration is not None and self.iteration.to_state is not None:
            z = self.layout.pack(self.iteration.to_state(self.layout.unpack(x), *self._step_args))
        if self.is_indirect:
            return z, self._record(z) if expect_last and self._can_record(z) else self.evaluate(z)
        is_known = any(known is x for known, _ in self.recent)
        if expect_last and self.iteration is None and not is_known and self._can_record(x):
            self.recent.append((x, self._record(x)))
        # The map as it is written must confirm a user's solution, and this check is likely to do for that.
        confirms = expect_last and not self.problem.trusted and len(x) == self.layout.rows
        return z, self.step(x, as_written=confirms)

    def evaluate_whole(self, z: Tensor) -> Tensor:
        """The map on the whole batch, once the solve is over."""
        self._map_args = self.problem.args
        self._held = None
        if self.records is not None:
            return self._record(z)
        return self._call(self.problem.map, z, self._map_args)

    def norms(self, *vectors: Tensor) -> list[Floats]:
        """Each row's sample's norm of each vector, on the host."""
        return [self.samples.norm(blocks) for blocks in self.layout.block_norms(*vectors)]

    def recorded_at(self, z: Tensor) -> Evaluation | None:
        return self.recorded if self.recorded and self.recorded.point.is_set_to(z) else None

    def restarted(self, layout: Layout | None = None, **changes: Any) -> System:
        """The whole batch again, on the steps of the map as it is written."""
        problem = replace(self.problem, iteration=None, compiled=None, **changes)
        system = System(problem, layout or self.layout, None, self.can_shrink)
        system.evaluations = self.evaluations
        system.records = self.records
        return system

    def cut(self, rows: Indices, x: Tensor) -> Tensor | None:
        """Keeps only `rows` of the batch, and returns those of the iterate `x`. If the map turns out to
        need the other rows, nothing changes and the result is None."""
        index = torch.as_tensor(rows, device=x.device)
        # Rows come from the whole batch's arguments, since a shared tensor may be as long as a cut batch.
        present = index if self._present is None else self._present[index]
        step_args = _select((self.iteration or self.problem).args, present, self.layout.rows)
        kept = x[index]
        if self._checks_cuts and not self._reproduces(kept, self.step(x)[index], step_args):
            self.can_cut = False
            return None
        self._map_args = (
            _select(self.problem.args, present, self.layout.rows) if self.iteration else step_args
        )
        self._present = present
        self._step_args = step_args
        steps = [(kept, fx[index]) for known, fx in self.recent if known is x]
        self.recent = deque(steps, maxlen=2)
        return kept

    def restrict(self, rows: Indices, x: Tensor) -> Tensor:
        """As `cut`, but if the map needs the other rows, they are held as they are in `x`."""
        if len(rows) == len(x):
            return x
        if self.can_cut and (kept := self.cut(rows, x)) is not None:
            return kept
        index = torch.as_tensor(rows, device=x.device)
        if self._held is None:
            self._held = index, x
        else:
            self._held = self._held[0][index], self._held[1].index_copy(0, self._held[0], x)
        self.can_cut = False
        self.samples = self.samples.select(rows)
        self.recent.clear()
        return x[index]

    def release(self, rows: Indices, x: Tensor) -> Tensor:
        """As `restrict`, for a halting rule, which cuts the batch too often to check each cut."""
        if self.can_cut and len(x) == self.layout.rows:
            self._check_independence(torch.as_tensor(rows, device=x.device), x)
        return self.restrict(rows, x)

    def _check_independence(self, staying: Tensor, x: Tensor) -> None:
        """Takes the next step twice: in the whole batch, and without the first row. That moves every other
        row up, which shows a map that finds a sample's data by its position, as `cache[: len(z)]` does."""
        # The rows that leave step back, since they may have halted outside the map's domain.
        point = self.recent[-1][0].index_copy(0, staying, x[staying])
        step = self._call(self._step, point, self._step_args)
        moved_up = _select(self._step_args, torch.arange(1, len(x)), len(x))
        self.can_cut = self._reproduces(point[1:], step[1:], moved_up)
        if self.can_cut:
            self.recent.append((x, step))
        else:
            self.is_repeatable = self._reproduces(point, step, self._step_args)

    def _reproduces(self, x: Tensor, fx: Tensor, args: tuple[Any, ...]) -> bool:
        # A map may capture a whole-batch tensor or couple samples; then it fails or differs here.
        try:
            output = self._call(self._step, x, args)
        except REFUSALS:
            return False
        if output.shape != fx.shape:
            return False
        size, difference = self.layout.block_norms(fx, output - fx)
        return not (difference > 32 * self.layout.eps * size).any()

    def _can_record(self, z: Tensor) -> bool:
        return self.records is not None and len(z) == self.layout.rows

    def _record(self, z: Tensor) -> Tensor:
        self.recorded = None  # Frees an earlier guess's activations first.
        with torch.enable_grad():
            point = z.detach().requires_grad_(bool(self.records))
            self.recorded = Evaluation(point, self._call(self.problem.map, point, self._map_args))
        self.last_point = z
        return self.recorded.output.detach()

    def _call(self, function: Map, x: Tensor, args: tuple[Any, ...]) -> Tensor:
        self.evaluations += 1
        self.last_point = None
        if self._held is None:
            return self.layout.pack(function(self.layout.unpack(x), *args))
        index, whole = self._held
        on_rows = self.layout.on_rows(function, args)
        state = whole.index_copy(0, index, x)
        output = on_rows(state)
        if output.requires_grad and not (is_finite := output.isfinite().all(1, True)).all():
            # A held row outside the map's domain would put NaN into the weights' gradients.
            without = on_rows(torch.where(is_finite, state, self.start))
            output = without if torch.equal(without[index], output[index]) else output
        return output[index]


def nan_if_refused(function: Product, x: Tensor) -> Tensor:
    try:
        return function(x)
    except torch.OutOfMemoryError:
        raise
    except REFUSALS:
        return torch.full_like(x, torch.nan)


def _has_removable_rows(layout: Layout) -> bool:
    return layout.batch_dims == 1 and layout.sample_index is None and layout.infinite is None


def _select(args: tuple[Any, ...], rows: Tensor, count: int) -> tuple[Any, ...]:
    def cut(value: Tensor) -> Tensor:
        per_sample = value.shape[:1] == (count,) and value.layout == torch.strided
        return value.index_select(0, rows.to(value.device)) if per_sample else value

    return tuple(pytree.tree_map_only(Tensor, cut, args))
