"""Steps out of `torch.func` and forward-mode autograd, and back in. There is no public way to do that.

The solver's loop branches on values, which `vmap` forbids, and must not be differentiated. So it runs
beneath the transforms, on ordinary tensors in which each index of a `vmap` dimension is more independent
rows. Only the map is called inside them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad

from .modes import unwrapped

_KIND = _functorch.TransformType


class Transforms:
    """The transforms that are active now.

    Args:
        example: A (rows, size) matrix that has every `vmap` dimension on which the solve depends.

    Attributes:
        rows: Of the matrices that `lift` gives.
        reverse: How many reverse-mode transforms are active.
        forward: How many forward-mode ones.
        is_tracked: Whether ordinary autograd, beneath them all, follows the example.
    """

    def __init__(self, example: Tensor) -> None:
        self.rows = len(example)
        self.is_tracked = unwrapped(example).requires_grad
        active = pyfunctorch.retrieve_all_functorch_interpreters()  # The outermost first.
        kinds = [transform.key() for transform in active]
        self.reverse = kinds.count(_KIND.Grad)
        self.forward = kinds.count(_KIND.Jvp) or int(forward_ad._current_level >= 0)
        self._levels = [_entry_and_exit(transform) for transform in active]
        batched = set()
        while _functorch.is_functorch_wrapped_tensor(example):
            if _functorch.is_batchedtensor(example):
                batched.add(_functorch.maybe_get_level(example))
            example = _functorch.get_unwrapped(example)
        self._vmap_sizes = {t.level(): t.batch_size() for t in active if t.level() in batched}  # type: ignore[attr-defined]

    @property
    def differentiates(self) -> bool:
        return bool(self.forward) or (torch.is_grad_enabled() and (self.reverse > 0 or self.is_tracked))

    @contextmanager
    def undifferentiated(self) -> Iterator[None]:
        """Switches both modes of autograd off."""
        with forward_ad._set_fwd_grad_enabled(False), torch.no_grad():
            yield

    @contextmanager
    def beneath(self) -> Iterator[None]:
        with pyfunctorch.temporarily_clear_interpreter_stack(), self.undifferentiated():
            yield

    def lift(self, rows: Tensor) -> Tensor:
        """Ordinary rows as the matrix that the transforms see."""
        with torch._C._DisableFuncTorch():
            matrix = rows.reshape(*self._vmap_sizes.values(), self.rows, rows.shape[-1])
        for level in self._vmap_sizes:
            matrix = _functorch._add_batch_dim(matrix, 0, level)
        return matrix

    def lower(self, matrix: Tensor) -> Tensor:
        """The inverse of `lift`."""
        with ExitStack() as outer:
            for level in range(len(self._levels), 0, -1):
                if level in self._vmap_sizes:
                    matrix = _functorch._remove_batch_dim(matrix, level, self._vmap_sizes[level], 0)
                else:
                    matrix = _functorch._unwrap_for_grad(matrix, level)
                outer.enter_context(pyfunctorch.temporarily_pop_interpreter_stack())
            return matrix.flatten(0, -2)

    def lowered(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """`function` on ordinary rows, to be called `beneath`."""

        def call(rows: Tensor) -> Tensor:
            # New levels, because the caller's remember whether autograd was on when they began.
            with ExitStack() as levels:
                for enter, leave in self._levels:
                    enter()
                    levels.callback(leave)
                return self.lower(function(self.lift(rows)))

        return call


def over_legacy_vmap(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor | None:
    """`function` of the stack beneath `values`, if the older vmap has batched them, and otherwise None.
    `is_grads_batched` and `vectorize=True` use that vmap, which ignores a Function's own rule."""
    if not _functorch.is_legacy_batchedtensor(values):
        return None
    stack = torch._remove_batch_dim(values, 1, 1, 0)
    if _functorch.is_legacy_batchedtensor(stack):
        raise NotImplementedError("An equilibrium's gradient cannot be vectorized twice; use torch.func.")
    return torch._add_batch_dim(function(stack), 0, 1)


def _entry_and_exit(transform: pyfunctorch.FuncTorchInterpreter) -> tuple[Callable[[], int], ...]:
    if isinstance(transform, pyfunctorch.VmapInterpreter):
        enter = partial(_functorch._vmap_increment_nesting, transform.batch_size(), transform.randomness())
        return enter, _functorch._vmap_decrement_nesting
    if isinstance(transform, pyfunctorch.GradInterpreter):
        return _functorch._grad_increment_nesting, _functorch._grad_decrement_nesting
    if isinstance(transform, pyfunctorch.JvpInterpreter):
        return _functorch._jvp_increment_nesting, _functorch._jvp_decrement_nesting
    raise NotImplementedError("An equilibrium cannot be solved under functionalize; use torch.export.")
