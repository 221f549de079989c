"""Makes a user's map one function for the length of a solve."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils import _pytree as pytree

from ..solvers.problem import Iteration, Map, Problem
from ..solvers.products import outside_inference
from ..solvers.state import Layout, State
from .derived_weights import DerivedWeight
from .modes import eagerly, unwrapped
from .sharding import check_local, no_collectives

_LIGHT_MODULES, _LIGHT_WEIGHTS = 5, 1 << 17


class RandomState:
    """The present state of the default generators that work on `device` draws from."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = None if device.type == "cpu" else torch.get_device_module(device)
        self._states = self._read()

    def _read(self) -> list[Tensor]:
        with torch._C._DisableFuncTorch():
            on_device = [self._backend.get_rng_state(self._device)] if self._backend else []
            return [torch.get_rng_state(), *on_device]

    def has_moved(self) -> bool:
        return not all(map(torch.equal, self._states, self._read()))

    def rewind(self) -> None:
        torch.set_rng_state(self._states[0])
        if self._backend:
            self._backend.set_rng_state(self._states[1], self._device)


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

    def has_moved(self) -> bool:
        return self.module._buffers[self.name] is not self.tensor or not _equal(self.tensor, self.content)

    def rewind(self) -> None:
        with torch._C._DisableFuncTorch():  # Through data, because an earlier graph has saved it.
            if (tensor := unwrapped(self.tensor)).shape == self.content.shape:
                tensor.data.copy_(self.content)
            else:
                tensor.data = self.content.clone()
        self.module._buffers[self.name] = self.tensor


class Freezer:
    """Calls the map once and notes its side effects, so that later calls can start from the
    same random state and buffers. Every call then draws the same dropout masks, and running
    statistics end one update ahead: that of the last call, at the solution. Weights that the first
    call derived, as `spectral_norm` does, are kept; so make it with autograd as the caller has it.

    Attributes:
        image: The map's value at the start.
        modules: Those that the map is made of, or called.
        has_effects: Whether it drew random numbers or changed a buffer.
        interferes: Whether it has any effect for which calls must be wrapped.
        is_heavy: Whether its modules make it dear even on a small state.
    """

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self._map, self._thread, self._device = problem.map, threading.get_ident(), layout.device
        self._observe(problem, layout)
        if self._met_lazy:
            # That call drew the lazy modules' weights, which the next must not draw again.
            for buffer in self._moved:
                buffer.rewind()
            self._observe(problem, layout)

    def _observe(self, problem: Problem, layout: Layout) -> None:
        self.modules: set[nn.Module] = set()
        self._buffers: list[_Buffer] = []
        self._weights: list[DerivedWeight] = []
        self._met_lazy = False
        random, start = RandomState(layout.device), layout.parts(problem.start)
        with outside_inference() if torch.is_inference_mode_enabled() else nullcontext():
            copies = [part.clone() for part in start]
        self.image = self._watch(problem.map, layout.join(copies), problem.args)
        # A map may overwrite its input, or make it a leaf to differentiate an energy.
        self._meddles = any(
            copy._version or copy.requires_grad > part.requires_grad or not _equal(copy, part)
            for part, copy in zip(start, copies, strict=True)
        )
        self._random = random if random.has_moved() else None
        self._weights = [weight for weight in self._weights if weight.valid]
        self._moved = [buffer for buffer in self._buffers if buffer.has_moved()]
        self._buffers = [
            b for b in self._moved if not any(w.updates(b.module, b.name) for w in self._weights)
        ]
        self.has_effects = bool(self._random or self._buffers)
        self.interferes = bool(self.has_effects or self._meddles or self._weights)
        weights = sum(p.numel() for m in self.modules for p in m._parameters.values() if p is not None)
        self.is_heavy = len(self.modules) > _LIGHT_MODULES or weights > _LIGHT_WEIGHTS

    def first_output(self) -> State:
        """`image`, which is then forgotten along with its graph."""
        image, self.image = self.image, None
        return untracked(image)

    def undo(self) -> None:
        """Takes back the first call, for a caller that will not go on with this map."""
        if self._random:
            self._random.rewind()
        for buffer in self._moved:
            buffer.rewind()

    def for_later(self) -> Map | None:
        """The map as it is now, whatever `functional_call` or `eval` does to its modules afterwards.
        A closure cannot be kept so, nor a module with side effects or with a `forward` of its own."""
        if not isinstance(self._map, nn.Module) or self.interferes:
            return None
        if any("forward" in vars(m) or type(m._parameters) is not dict for m in self.modules):
            return None
        return _shallow_copy(self._map)

    def freeze(self, problem: Problem) -> Problem:
        build, cost = problem.iteration, "moderate" if self.is_heavy and not problem.dear else problem.cost

        def iteration() -> Iteration:
            assert build is not None
            given = build()
            return replace(
                given, step=self.wrap(given.step), to_state=given.to_state and self.wrap(given.to_state)
            )

        # Compiled code has kernels of its own, and would be compiled again to be watched.
        reroutes = not any(map(_is_compiled, (self._map, *self.modules)))
        frozen = self.wrap(problem.map)
        return replace(problem, map=frozen, iteration=build and iteration, cost=cost, reroutes=reroutes)

    def wrap(self, function: Map) -> Map:
        if not self.interferes:
            return lambda state, *args: untracked(function(state, *args))

        def frozen(state: State, *args: Any) -> State:
            if self._random:
                self._random.rewind()
            for buffer in self._buffers:
                buffer.rewind()
            if self._meddles:
                state = pytree.tree_map(torch.clone, state)
            with ExitStack() as holding:
                for weight in self._weights:
                    holding.enter_context(weight.held())
                return untracked(function(state, *args))

        return frozen

    @contextmanager
    def preserving(self) -> Iterator[None]:
        """For calls after the solve, which must leave the random state and the buffers as they are."""
        present = [_Buffer.of(buffer.module, buffer.name) for buffer in self._buffers]
        random = RandomState(self._device)
        try:
            yield
        finally:
            random.rewind()
            for buffer in present:
                buffer.rewind()

    def _watch(self, function: Map, state: State, args: tuple[Any, ...]) -> State:
        with ExitStack() as self._listeners:
            if isinstance(function, nn.Module):
                for module in function.modules():
                    self._note(module)
            else:  # A closure's modules show themselves when they are called, but a method's own does not.
                self._listeners.enter_context(register_module_forward_pre_hook(self._note))
                self._listeners.enter_context(eagerly())  # Compiled parts would trace the hook, or skip it.
                if isinstance(owner := getattr(function, "__self__", None), nn.Module):
                    self._note_buffers(owner)
            with no_collectives():
                return function(state, *args)

    def _note(self, module: nn.Module, _inputs: object = None) -> None:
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
                self._buffers.append(_Buffer.of(module, name))


def _is_compiled(part: object) -> bool:
    own = getattr(part, "__dict__", {})
    return "_torchdynamo_orig_callable" in own or own.get("_compiled_call_impl") is not None


def _shallow_copy(module: Any) -> Any:
    copy = object.__new__(type(module))
    children = {
        name: None if child is None else _shallow_copy(child) for name, child in module._modules.items()
    }
    vars(copy).update(
        vars(module), _modules=children, _parameters=dict(module._parameters), _buffers=dict(module._buffers)
    )
    return copy


def _equal(left: Tensor, right: Tensor) -> bool:
    with torch._C._DisableFuncTorch():
        return torch.equal(unwrapped(left), unwrapped(right))


def untracked(state: State) -> State:
    """Without the graph that a map which switches autograd on leaves behind."""
    if torch.is_grad_enabled() or (isinstance(state, Tensor) and not state.requires_grad):
        return state
    return pytree.tree_map_only(Tensor, Tensor.detach, state)
