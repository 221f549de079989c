"""`SolverConfig(compile=True)`: compiled stand-ins for a map and its adjoint.

A new program is compared with the map before it is used. Beyond that, a user's map as it is written must meet
the tolerance at the solution, and gives its tensors their gradients.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._torch import pytree
from .._torch.modes import autocast_dtype, full_precision, is_transformed
from .._torch.random_state import RandomState
from .problem import Iteration, Map, Problem
from .state import State

if TYPE_CHECKING:
    from .._torch.capture import Captured, Capturer, Kind
    from .._torch.step_graphs import Step


@dataclass
class _Entry:
    """What is known of one piece of code.

    Attributes:
        is_batched: It has met several samples. A single one, which would need its own program, runs eagerly.
    """

    capturer: Capturer
    is_refused: bool = False
    is_batched: bool = False


_ENTRIES: dict[object, _Entry] = {}
_REFUSED = (
    "SolverConfig(compile=True) cannot compile this map, so it runs as written. The cause: {}\n"
    "torch.compile(map, fullgraph=True) tells more."
)


class CompiledMap:
    """Computes `function(state, *args)`, compiled where it can be. It serves one solve.

    Args:
        warns: Whether to say so if the function cannot be compiled.

    Attributes:
        has_adjoint: Set this before the first call if `linearize` will be wanted.
        tracks: Set this to compile calls under autograd too. They then have no second derivatives.
        is_pure: Whether the compiler has shown that the function writes to nothing.
    """

    has_adjoint = False
    tracks = False
    is_pure = False

    def __init__(self, function: Map, warns: bool) -> None:
        self._function = function
        self._warns = warns
        self._steps: dict[bool, tuple[Any, Step | None, Any]] = {}
        self._whole_batch: Captured | None = None

    def __call__(self, state: State, *args: Any) -> State:
        is_tracked = torch.is_grad_enabled()
        if (is_tracked and not self.tracks) or is_transformed():
            return self._function(state, *args)
        parts, tree = ([state], None) if isinstance(state, Tensor) else pytree.tree_flatten(state)
        key = (parts[0].shape, *map(id, args))  # It changes when finished samples leave.
        known, step, _ = self._steps.get(is_tracked, (None, None, None))
        if known != key:
            kind: Kind = "autograd" if is_tracked else "adjoint" if self.has_adjoint else "step"
            step = self._bind(kind, partial(_on_parts, self._function, tree), parts, args)
            self._steps[is_tracked] = (key, step, args)
        if step is None:
            return self._function(state, *args)
        return step(parts)[0] if tree is None else pytree.tree_unflatten(list(step(parts)), tree)

    def linearize(self, state: State, keep: Callable[[Step], object], *args: Any) -> State:
        """Hands `keep` the product v ↦ Jᵀv at `state`, on lists of parts, if that compiles. This has the form
        of a map, so that it can be wrapped as one."""
        if not self._steps:
            self(state, *args)
        if self._whole_batch and self._whole_batch.program.adjoint:
            parts = pytree.tree_leaves(state)
            with full_precision(parts[0].device):
                keep(self._whole_batch.pullback(parts))
        return state

    def _bind(self, kind: Kind, function: Map, parts: list[Tensor], args: tuple[Any, ...]) -> Step | None:
        entry = _entry(_code_of(self._function), kind)
        is_single = parts[0].shape[:1] == (1,)
        if entry.is_refused or (is_single and entry.is_batched):
            return None
        entry.is_batched = not is_single
        # Cutting the batch changes these properties, which the compiler would take for another program.
        plain = Tensor.contiguous if kind == "autograd" else lambda tensor: tensor.detach().contiguous()
        args = tuple(plain(arg) if isinstance(arg, Tensor) else arg for arg in args)
        try:
            captured = entry.capturer.capture(function, parts, args)
            if captured is None:
                return None
            if captured.program.step and not captured.program.is_verified:
                _verify(captured, lambda parts: function(parts, args), parts)
        except NotImplementedError as error:
            entry.is_refused = True
            if self._warns:
                warnings.warn(_REFUSED.format(error), stacklevel=2)
            return None
        if not self._steps:
            self._whole_batch = captured
            self.is_pure = bool(captured.program.step and captured.program.step.is_pure)
        if kind == "autograd":
            return captured.step()
        with full_precision(parts[0].device):  # The program has its casts already.
            return captured.step()


def with_compiled_iteration(problem: Problem) -> Problem:
    """`problem`, with a compiled stand-in for the step of its iteration."""

    def iteration() -> Iteration:
        assert problem.iteration is not None
        given = problem.iteration()
        return replace(given, compiled=CompiledMap(given.step, warns=False))

    return replace(problem, iteration=problem.iteration and iteration)


def _entry(code: object, kind: Kind) -> _Entry:
    if (code, kind) not in _ENTRIES:
        from .._torch.capture import Capturer  # Loading the compiler takes seconds.

        _ENTRIES[code, kind] = _Entry(Capturer(kind))
    return _ENTRIES[code, kind]


def _on_parts(function: Map, tree: Any, parts: list[Tensor], args: tuple[Any, ...]) -> list[Tensor]:
    if tree is None:
        return [function(parts[0], *args)]
    return tree.flatten_up_to(function(pytree.tree_unflatten(parts, tree), *args))


def _code_of(function: Any, depth: int = 3) -> object:
    """The same for the functions that one line of a program makes from the same kinds of things."""
    if isinstance(function, nn.Module):
        return tuple(map(type, function.modules()))
    if depth == 0 or not callable(function):
        return None if isinstance(function, Tensor) else type(function)
    if isinstance(function, partial):
        held = [function.func, *function.args]
    elif hasattr(function, "__func__"):
        held = [function.__func__, function.__self__]
    elif hasattr(function, "target"):
        held = [function.target]
    else:
        held = [_content(cell) for cell in getattr(function, "__closure__", None) or ()]
    return getattr(function, "__code__", type(function)), *(_code_of(value, depth - 1) for value in held)


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _verify(captured: Captured, function: Step, parts: list[Tensor]) -> None:
    """Compares the program's step and adjoint with the map's, from one random state."""
    random = RandomState(parts[0].device)
    has_adjoint = captured.program.adjoint is not None
    with torch.set_grad_enabled(has_adjoint):
        point = [part.detach().requires_grad_(has_adjoint) for part in parts]
        written = [part.clone() for part in function([part.clone() for part in point])]
    random.rewind()
    with full_precision(parts[0].device):
        compiled = list(captured.step()(parts))
        if has_adjoint:
            v = [torch.arange(part.numel()).to(part).sin().view(part.shape) for part in parts]
            random.rewind()
            compiled += captured.pullback(parts)(v)
            with torch.enable_grad():
                total = torch.stack(
                    [(a.conj() * b).real.sum() for a, b in zip(v, written, strict=True)]
                ).sum()
            written += torch.autograd.grad(total, point, materialize_grads=True)
    random.rewind()
    is_coarse = autocast_dtype(parts[0].device) or not parts[0].is_cpu or parts[0].element_size() < 4
    limit = 0.05 if is_coarse else 1e-3
    if any(
        (left - right).norm() > limit * right.norm() for left, right in zip(compiled, written, strict=True)
    ):
        raise NotImplementedError("Compiled, it gives other values.")
    captured.program.is_verified = True
