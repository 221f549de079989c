"""A problem as the loop sees it: matrices in, matrices out, and rows that can leave."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .._torch.kernels import rerouted
from .problem import Iteration, Map, Problem
from .products import Evaluation
from .state import Layout

# Below this many elements, an operation's call overhead outweighs its arithmetic.
_SMALL_STATE = 1 << 15


class System:
    def __init__(
        self, problem: Problem, layout: Layout, iteration: Iteration | None, can_shrink: bool
    ) -> None:
        self.problem, self.layout = problem, layout
        self.evaluations = self._record_at = 0
        self.records_end, self.tracks_end = False, True
        self._recorded: Evaluation | None = None
        self._iteration = iteration
        self.measures_apart = iteration is not None and not (iteration.approximate or iteration.refines)
        self._refines = iteration is not None and iteration.refines
        self._left: tuple[Tensor, Tensor] | None = None
        driver = iteration or Iteration(problem.map, problem.start, problem.args)
        self.rate, self.is_tentative = driver.rate, driver.tentative
        self.start = layout.pack(driver.start)
        self._function = rerouted(problem.map, self.start) if problem.reroutes else problem.map
        self._step = iteration.step if iteration else self._function
        self._step_args, self._map_args = driver.args, problem.args
        self.is_linear = problem.linear is not None and iteration is None
        self.can_shrink = can_shrink and layout.batch_dims == 1 and bool(problem.args)

    def is_small(self, x: Tensor) -> bool:
        """Whether a step costs less than a convergence check."""
        return x.numel() < _SMALL_STATE and self.problem.cheap is not False

    def expect_end(self, steps: int) -> None:
        """The gradient needs an evaluation at the solution, and the check after `steps` can serve."""
        if self.records_end:
            self._record_at = self.evaluations + steps + self.measures_apart

    def step(self, x: Tensor) -> Tensor:
        if self._refines:
            self._image, unpack = self._map(x), self.layout.unpack
            return self.layout.pack(self._step(unpack(x), unpack(self._image), *self._step_args))
        return self._call(self._step, x, self._step_args) if self._iteration else self._map(x)

    def _map(self, z: Tensor) -> Tensor:
        if self.evaluations + 1 != self._record_at or len(z) != self.layout.samples:
            return self._call(self._function, z, self._map_args)
        self._recorded = None
        with torch.enable_grad():
            point = z.detach().requires_grad_(self.tracks_end)
            self._recorded = Evaluation.of(lambda z: self._call(self.problem.map, z, self._map_args), point)
        return self._recorded.image.detach()

    def recorded_at(self, z: Tensor) -> Evaluation | None:
        return self._recorded if self._recorded and self._recorded.point.is_set_to(z) else None

    def repeat(self, x: Tensor, times: int) -> Tensor:
        """`times` steps, without packing the states in between."""
        if times == 0 or self._refines:
            for _ in range(times):
                x = self.step(x)
            return x
        state, step, args = self.layout.unpack(x), self._step, self._step_args
        for _ in range(times):
            state = step(state, *args)
        self.evaluations += times
        return self.layout.pack(state)

    def linear(self, x: Tensor) -> Tensor:
        assert self.problem.linear is not None
        return self._call(self.problem.linear, x, self._map_args)

    def state(self, x: Tensor) -> Tensor:
        """The problem's state that the iterate `x` stands for."""
        if self._iteration is None or self._iteration.to_state is None:
            return x
        if self._left is None or self._left[0] is not x:
            self._left = (
                x,
                self.layout.pack(self._iteration.to_state(self.layout.unpack(x), *self._step_args)),
            )
        return self._left[1]

    def measure(self, x: Tensor, fx: Tensor) -> tuple[Tensor, Tensor]:
        """The state and its image under the problem's own map."""
        if not self.measures_apart:
            return x, self._image if self._refines else fx
        z = self.state(x)
        return z, self._map(z)

    def plain(self, z: Tensor) -> System | None:
        """The problem from `z` on without its other iteration, if it has one."""
        if self._iteration is None:
            return None
        system = System(replace(self.problem, start=self.layout.unpack(z)), self.layout, None, False)
        system.evaluations = self.evaluations
        return system

    def whole_image(self, z: Tensor) -> Tensor:
        """The map on the whole batch, once the solve is over."""
        self._map_args = self.problem.args
        if self.records_end:
            self._record_at = self.evaluations + 1
        return self._map(z)

    def coupled(self, z: Tensor) -> System:
        """The problem from `z` on, as one system."""
        start = self.layout.unpack(z)
        system = System(replace(self.problem, start=start), Layout(start, 0), None, False)
        system.evaluations = self.evaluations
        return system

    @property
    def may_couple(self) -> bool:
        """Whether only the caller's word says that the rows are independent."""
        exact = self._iteration is None or not self._iteration.approximate
        return exact and not self.problem.trusted and self.layout.samples > 1

    def shrink(self, rows: Tensor, x: Tensor, fx: Tensor) -> bool:
        """Keep only `rows` of the batch, unless the map turns out to need the others."""
        step_args = _select(self._step_args, rows, len(x))
        if not self.problem.trusted and (self._refines or not self._reproduces(x[rows], fx[rows], step_args)):
            self.can_shrink = False
            return False
        self._map_args = _select(self._map_args, rows, len(x)) if self._iteration else step_args
        self._step_args = step_args
        return True

    def _reproduces(self, x: Tensor, fx: Tensor, args: tuple[Any, ...]) -> bool:
        # A map may capture a whole-batch tensor or couple samples; then it fails or differs here.
        try:
            image = self._call(self._step, x, args)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return False
        if image.shape != fx.shape:
            return False
        return not ((image - fx).norm(dim=1) > 32 * self.layout.eps * fx.norm(dim=1)).any()

    def _call(self, function: Map, x: Tensor, args: tuple[Any, ...]) -> Tensor:
        self.evaluations += 1
        return self.layout.pack(function(self.layout.unpack(x), *args))


def _select(args: tuple[Any, ...], rows: Tensor, count: int) -> tuple[Any, ...]:
    def cut(value: Tensor) -> Tensor:
        per_sample = value.shape[:1] == (count,) and value.layout == torch.strided
        return value.index_select(0, rows.to(value.device)) if per_sample else value

    return tuple(pytree.tree_map_only(Tensor, cut, args))
