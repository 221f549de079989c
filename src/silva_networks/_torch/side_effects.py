"""Keeps dropout masks, buffers and derived weights fixed across the iterations of a user's map.

It reads modules' private tables of buffers and parameters, because the public iterators cost more than
a small step, and a tensor's private version counter, which alone shows a write that changed no value.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_forward_pre_hook

from . import pytree
from .derived_weights import DerivedWeight
from .modes import eagerly, outside_inference, unwrapped
from .random_state import RandomState, draws_random_numbers
from .sharding import check_local, no_collectives

if TYPE_CHECKING:
    from ..solvers.problem import Map, Problem
    from ..solvers.state import Layout, State

_LIGHT_MODULES = 5
_LIGHT_WEIGHTS = 1 << 17


class _Buffer(NamedTuple):
    """A module's buffer, and a copy of what it held."""

    module: nn.Module
    name: str
    tensor: Tensor
    content: Tensor

    @staticmethod
    def of(module: nn.Module, name: str) -> _Buffer:
        tensor = module.get_buffer(name)
        with torch._C._DisableFuncTorch():
            return _Buffer(module, name, tensor, unwrapped(tensor).detach().clone())

    def has_changed(self) -> bool:
        return self.module._buffers[self.name] is not self.tensor or not _equal(self.tensor, self.content)

    def rewind(self) -> None:
        with torch._C._DisableFuncTorch():  # Through `data`, because an earlier graph has saved the tensor.
            if (tensor := unwrapped(self.tensor)).shape == self.content.shape:
                tensor.data.copy_(self.content)
            else:
                tensor.data = self.content.clone()
        self.module._buffers[self.name] = self.tensor


class Freezer:
    """Calls a problem's map once and notes its side effects, so that later calls can start from the same
    random state and buffers. Every call then draws the same dropout masks, and running statistics end one
    update ahead: that of the last call. Weights that the first call derived, as `spectral_norm` does, are
    kept, so create the freezer with autograd as the caller has it.

    A map that only forwards to a user's function names that function in its attribute `target`.

    Attributes:
        modules: Those that the map is made of, or called.
        is_heavy: Whether its modules make a step costly even on a small state.
        needs_autograd: Set this if the map computes something else when autograd is off.
        reuses_output: Set this if the map returns the same memory from several calls.
    """

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self._problem = problem
        self._layout = layout
        self._thread = threading.get_ident()
        self._output: State = None
        self.needs_autograd = False
        self.reuses_output = False
        self._first_call()
        if self._met_lazy:  # That call drew the lazy modules' weights, which the next must not draw again.
            for buffer in self._changed:
                buffer.rewind()
            self._first_call()

    @property
    def has_effects(self) -> bool:
        """Whether the map draws random numbers or changes a buffer."""
        return bool(self._is_random or self._buffers)

    @property
    def interferes(self) -> bool:
        """Whether the map has any effect for which its calls must be wrapped."""
        is_unusual = self._writes_input or self.needs_autograd or self.reuses_output
        return bool(self.has_effects or self._weights or is_unusual)

    def first_output(self) -> State:
        """The first call's value, which the freezer then forgets along with its graph."""
        output = self._output
        self._output = None
        return untracked(output)

    def observe(self, state: State) -> State:
        """A frozen call at another state, which may show effects that the start did not."""
        copies = self._copy(state)
        output = self.wrap(self._problem.map)(self._layout.join(copies), *self._problem.args)
        self._note_effects(state, copies)
        return output

    def wrap(self, function: Map) -> Map:
        """`function`, which calls the map's modules, with the effects seen so far held fixed."""
        if not self.interferes:
            return lambda state, *args: untracked(function(state, *args))

        def frozen(state: State, *args: Any) -> State:
            if self._is_random:
                self._random.rewind()
            for buffer in self._buffers:
                buffer.rewind()
            if self._writes_input:
                state = pytree.tree_map(torch.clone, state)
            with ExitStack() as context:
                for weight in self._weights:
                    context.enter_context(weight.held())
                if self.needs_autograd:
                    context.enter_context(torch.enable_grad())
                output = function(state, *args)
            output = untracked(output)
            return pytree.tree_map_only(Tensor, torch.clone, output) if self.reuses_output else output

        return frozen

    @contextmanager
    def preserving(self) -> Iterator[None]:
        """For calls after the solve, which must leave the random state and the buffers as they are."""
        present = [_Buffer.of(buffer.module, buffer.name) for buffer in self._buffers]
        random = RandomState(self._layout.device) if self._is_random else None
        try:
            yield
        finally:
            if random:
                random.rewind()
            for buffer in present:
                buffer.rewind()

    def undo(self) -> None:
        """Leaves the random state and the buffers as they were before the first call."""
        if self._is_random:
            self._random.rewind()
        for buffer in self._changed:
            buffer.rewind()

    def _first_call(self) -> None:
        self.modules: set[nn.Module] = set()
        self._watched: list[_Buffer] = []
        self._weights: list[DerivedWeight] = []
        self._met_lazy = False
        self._writes_input = False
        self._is_random: bool | None = None  # None until the generator is seen to move.
        self._random = RandomState(self._layout.device)
        copies = self._copy(self._problem.start)
        self._output = self._call_watching_modules(self._layout.join(copies))
        self._weights = [weight for weight in self._weights if weight.valid]
        self._note_effects(self._problem.start, copies)
        weights = sum(p.numel() for m in self.modules for p in m._parameters.values() if p is not None)
        self.is_heavy = len(self.modules) > _LIGHT_MODULES or weights > _LIGHT_WEIGHTS

    def _copy(self, state: State) -> list[Tensor]:
        with outside_inference() if torch.is_inference_mode_enabled() else nullcontext():
            return [part.clone() for part in self._layout.parts(state)]

    def _note_effects(self, state: State, copies: list[Tensor]) -> None:
        # A map may overwrite its input, or make it a leaf to differentiate an energy.
        self._writes_input |= any(
            copy._version or copy.requires_grad > part.requires_grad or not _equal(copy, part)
            for part, copy in zip(self._layout.parts(state), copies, strict=True)
        )
        # An update may leave one statistic as it was, so a module's buffers all count if any changed.
        changing = {buffer.module for buffer in self._watched if buffer.has_changed()}
        self._changed = [buffer for buffer in self._watched if buffer.module in changing]
        self._buffers = [
            buffer
            for buffer in self._changed
            if not any(weight.updates(buffer.module, buffer.name) for weight in self._weights)
        ]
        if self._is_random is None and any(_has_own_dropout_state(module) for module in self.modules):
            self._is_random = True
        if self._is_random is None and self._random.has_moved():
            self._is_random = self._draws_itself(state)

    def _draws_itself(self, state: State) -> bool:
        """The generator has moved, but another thread may have moved it."""
        has_dropout = any(
            m.training and "Dropout" in type(m).__name__ and getattr(m, "p", 1) for m in self.modules
        )
        if has_dropout or threading.active_count() == 1:
            return True
        function = self.wrap(self._problem.map)
        with torch.no_grad(), eagerly():
            return draws_random_numbers(
                lambda: function(self._layout.join(self._copy(state)), *self._problem.args)
            )

    def _call_watching_modules(self, state: State) -> State:
        target: Callable[..., Any] = self._problem.map
        target = target if isinstance(target, nn.Module) else getattr(target, "target", target)
        with ExitStack() as self._listeners:
            if isinstance(target, nn.Module):
                for module in target.modules():
                    self._note_module(module)
            else:  # A closure's modules show themselves when they are called, but a method's own does not.
                self._listeners.enter_context(register_module_forward_pre_hook(self._note_module))
                self._listeners.enter_context(eagerly())  # Compiled parts would trace the hook, or skip it.
                if isinstance(owner := getattr(target, "__self__", None), nn.Module):
                    self._note_buffers(owner)
            with no_collectives():
                return self._problem.map(state, *self._problem.args)

    def _note_module(self, module: nn.Module, _inputs: object = None) -> None:
        if module in self.modules or threading.get_ident() != self._thread:
            return
        check_local(module)
        self.modules.add(module)
        self._met_lazy |= isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()
        self._note_buffers(module)
        for maker in DerivedWeight.makers(module):
            self._weights.append(DerivedWeight(module, maker))
            self._listeners.enter_context(self._weights[-1].listener)

    def _note_buffers(self, module: nn.Module) -> None:
        for name, buffer in module._buffers.items() if module.training else ():
            if buffer is not None and buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer):
                self._watched.append(_Buffer.of(module, name))


def _has_own_dropout_state(module: nn.Module) -> bool:
    """cuDNN's recurrent layers draw from a state of their own, which setting the generator's resets."""
    return isinstance(module, nn.RNNBase) and module.training and module.dropout > 0


def _equal(left: Tensor, right: Tensor) -> bool:
    with torch._C._DisableFuncTorch():
        return torch.equal(unwrapped(left), unwrapped(right))


def untracked(state: State) -> State:
    """Without the graph that a map which switches autograd on leaves behind."""
    if torch.is_grad_enabled() or (isinstance(state, Tensor) and not state.requires_grad):
        return state
    return pytree.tree_map_only(Tensor, Tensor.detach, state)
