"""Makes a user's map one function for the length of a solve."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils import _pytree as pytree

from .problem import Map, Problem
from .state import Layout, State

_LIGHT_MODULES, _LIGHT_WEIGHTS = 5, 1 << 17


class RandomState:
    """The present state of the default generators that work on `device` draws from."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = (
            device,
            None if device.type == "cpu" else torch.get_device_module(device),
        )
        self._states = self._read()

    def _read(self) -> list[Tensor]:
        return [
            torch.get_rng_state(),
            *([self._backend.get_rng_state(self._device)] if self._backend else []),
        ]

    def has_moved(self) -> bool:
        return not all(map(torch.equal, self._states, self._read()))

    def rewind(self) -> None:
        torch.set_rng_state(self._states[0])
        if self._backend:
            self._backend.set_rng_state(self._states[1], self._device)


class Freezer:
    """Calls the map once and notes its side effects, so that later calls can start from the
    same random state and buffers. Every call then draws the same dropout masks, and running
    statistics end one update ahead: that of the last call, at the solution.

    Attributes:
        image: The map's value at the start.
        has_effects: Whether it drew random numbers or changed a buffer.
        is_heavy: Whether its modules make it dear even on a small state.
    """

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self._seen: set[nn.Module] = set()
        self._buffers: list[tuple[nn.Module, str, Tensor, Tensor]] = []
        self._thread = threading.get_ident()
        random = RandomState(layout.device)
        start = layout.parts(problem.start)
        copies = [part.clone() for part in start]
        self.image = self._watch(problem.map, layout.join(copies), problem.args)
        # A map may overwrite its input, or switch autograd on to differentiate an energy.
        self._meddles = not all(map(torch.equal, start, copies)) or (
            not torch.is_grad_enabled()
            and any(getattr(p, "requires_grad", False) for p in (*copies, *pytree.tree_leaves(self.image)))
        )
        if self._meddles:
            self.image = _untracked(self.image)
        self._random = random if random.has_moved() else None
        self._buffers = [
            (module, name, buffer, old)
            for module, name, buffer, old in self._buffers
            if module._buffers[name] is not buffer or not buffer.equal(old)
        ]
        self.has_effects = bool(self._random or self._buffers)
        weights = (p for m in self._seen for p in m._parameters.values() if p is not None)
        self.is_heavy = len(self._seen) > _LIGHT_MODULES or sum(p.numel() for p in weights) > _LIGHT_WEIGHTS

    def wrap(self, function: Map) -> Map:
        if not self.has_effects and not self._meddles:
            return function

        def frozen(state: State, *args: Any) -> State:
            if self._random:
                self._random.rewind()
            for module, name, buffer, old in self._buffers:
                buffer.data.copy_(old)  # Through data: an earlier call's graph has saved it.
                module._buffers[name] = buffer
            if not self._meddles:
                return function(state, *args)
            return _untracked(function(pytree.tree_map(torch.clone, state), *args))

        return frozen

    def _watch(self, function: Map, state: State, args: tuple[Any, ...]) -> State:
        if isinstance(function, nn.Module):
            for module in function.modules():
                self._note(module)
            return function(state, *args)
        # A closure does not list its modules, but they show themselves when they are called.
        with register_module_forward_pre_hook(self._note):
            return function(state, *args)

    def _note(self, module: nn.Module, _inputs: object = None) -> None:
        if module in self._seen or threading.get_ident() != self._thread:
            return
        self._seen.add(module)
        for name, buffer in module._buffers.items() if module.training else ():
            if buffer is not None and buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer):
                self._buffers.append((module, name, buffer, buffer.clone()))


def _untracked(state: State) -> State:
    return state if torch.is_grad_enabled() else pytree.tree_map_only(Tensor, Tensor.detach, state)
