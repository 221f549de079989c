"""Solves under `torch.func` and forward-mode autograd.

The loop branches on values, which `vmap` forbids, and must not be differentiated. So it runs
beneath the transforms, on ordinary tensors in which each lane of `vmap` is more independent rows,
and only the map is called inside them. The derivative is then attached inside them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad

from .._torch.modes import unwrapped
from .inverse import Inverse
from .linearised import Linearised, OrderLimit, multiply_by_inverse, refuse_order
from .problem import Map, Problem
from .products import Product
from .state import Layout, State

_KIND = _functorch.TransformType


class Transforms:
    """The transforms that are active now, around a solve whose packed first `image` is given."""

    def __init__(self, layout: Layout, image: Tensor) -> None:
        self._layout, self._is_tracked = layout, unwrapped(image).requires_grad
        active = pyfunctorch.retrieve_all_functorch_interpreters()  # The outermost first.
        kinds = [transform.key() for transform in active]
        self._reverse = kinds.count(_KIND.Grad)
        self._forward = kinds.count(_KIND.Jvp) or int(forward_ad._current_level >= 0)
        self._levels = [_entry_and_exit(transform) for transform in active]
        batched = set()
        while _functorch.is_functorch_wrapped_tensor(image):
            if _functorch.is_batchedtensor(image):
                batched.add(_functorch.maybe_get_level(image))
            image = _functorch.get_unwrapped(image)
        self._lanes = {t.level(): t.batch_size() for t in active if t.level() in batched}  # type: ignore[attr-defined]

    @property
    def differentiates(self) -> bool:
        return bool(self._forward) or (torch.is_grad_enabled() and (self._reverse > 0 or self._is_tracked))

    @contextmanager
    def beneath(self) -> Iterator[None]:
        with (
            pyfunctorch.temporarily_clear_interpreter_stack(),
            forward_ad._set_fwd_grad_enabled(False),
            torch.no_grad(),
        ):
            yield

    def lift(self, rows: Tensor) -> Tensor:
        """Ordinary rows as the packed state that the transforms see."""
        with torch._C._DisableFuncTorch():
            packed = rows.reshape(*self._lanes.values(), self._layout.samples, self._layout.size)
        for level in self._lanes:
            packed = _functorch._add_batch_dim(packed, 0, level)
        return packed

    def lower(self, packed: Tensor) -> Tensor:
        with ExitStack() as outer:
            for level in range(len(self._levels), 0, -1):
                if level in self._lanes:
                    packed = _functorch._remove_batch_dim(packed, level, self._lanes[level], 0)
                else:
                    packed = _functorch._unwrap_for_grad(packed, level)
                outer.enter_context(pyfunctorch.temporarily_pop_interpreter_stack())
            return packed.flatten(0, -2)

    def lower_problem(self, problem: Problem) -> Problem:
        """The problem on ordinary rows, to be solved `beneath`."""

        def lowered(function: Map, args: tuple[object, ...]) -> Product:
            return partial(self._call, self._layout.on_rows(function, args))

        def start(state: State) -> Tensor:
            return self.lower(self._layout.pack(state))

        with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
            iteration = None
            if problem.iteration:
                given = problem.iteration().on_its_own(problem)
                leave = given.to_state and lowered(given.to_state, given.args)
                step = lowered(given.step, given.args)
                iteration = replace(given, step=step, start=start(given.start), args=(), to_state=leave)
            return replace(
                problem,
                map=lowered(problem.map, problem.args),
                start=start(problem.start),
                args=(),
                batch_dims=1,
                iteration=(lambda: iteration) if iteration else None,
                adjoint=None,
                linear=problem.linear and lowered(problem.linear, problem.args),
            )

    def attach_implicit(self, function: Product, rows: Tensor, inverse: Inverse, order: int | None) -> Tensor:
        """The solution `rows`, lifted, with exact derivatives for every transform and, to `order`, for
        autograd beneath them. Without an `order`, `inverse` is approximate and serves only the first."""
        with self.beneath(), torch.enable_grad():
            point = rows.detach().requires_grad_()
            linearised = Linearised(inverse, point, self._call(function, point), batchable=True)
        needed = self._forward + self._reverse + self._is_tracked
        order = 1 if order is None else max(needed, order if self._is_tracked or order > 2 else 0)
        if self._forward > order:
            refuse_order()
        z = solution = self.lift(rows)
        for _ in range(order):
            residual = function(z) - z
            z = z + multiply_by_inverse(residual - residual.detach(), solution, linearised, False)
        return z + OrderLimit.apply(residual, order - self._forward)

    def _call(self, function: Product, rows: Tensor) -> Tensor:
        # New levels, because the caller's remember whether autograd was on when they began.
        with ExitStack() as levels:
            for enter, leave in self._levels:
                enter()
                levels.callback(leave)
            return self.lower(function(self.lift(rows)))


def _entry_and_exit(transform: pyfunctorch.FuncTorchInterpreter) -> tuple[Callable[[], int], ...]:
    if isinstance(transform, pyfunctorch.VmapInterpreter):
        enter = partial(_functorch._vmap_increment_nesting, transform.batch_size(), transform.randomness())
        return enter, _functorch._vmap_decrement_nesting
    if isinstance(transform, pyfunctorch.GradInterpreter):
        return _functorch._grad_increment_nesting, _functorch._grad_decrement_nesting
    if isinstance(transform, pyfunctorch.JvpInterpreter):
        return _functorch._jvp_increment_nesting, _functorch._jvp_decrement_nesting
    raise NotImplementedError("An equilibrium cannot be solved under functionalize; use torch.export.")
