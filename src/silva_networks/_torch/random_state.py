"""The default random generators' state, and whether a call draws from them.

Dispatch modes, and the switch that turns `torch.func` off, have only private names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class RandomState:
    """The present state of the default generators that work on `device` draws from."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = None if device.type == "cpu" else torch.get_device_module(device)
        self._states = self._read()

    def _read(self) -> list[Tensor]:
        with torch._C._DisableFuncTorch():  # `torch.func` would wrap the states.
            on_device = [self._backend.get_rng_state(self._device)] if self._backend else []
            return [torch.get_rng_state(), *on_device]

    def has_moved(self) -> bool:
        return not all(map(torch.equal, self._states, self._read()))

    def rewind(self) -> None:
        torch.set_rng_state(self._states[0])
        if self._backend:
            self._backend.set_rng_state(self._states[1], self._device)


class _DrawWatcher(TorchDispatchMode):
    drew = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.drew or torch.Tag.nondeterministic_seeded not in operation.tags:
            return operation(*args, **kwargs or {})
        # Attention has the tag even without dropout, so the generator must also move.
        state = RandomState(next((x.device for x in args if isinstance(x, Tensor)), torch.device("cpu")))
        output = operation(*args, **kwargs or {})
        self.drew = state.has_moved() or "attention" not in operation.name()
        return output


def draws_random_numbers(call: Callable[[], object]) -> bool:
    """Whether `call` itself draws. A generator's state cannot tell, since all threads share it, but a
    dispatch mode sees only its own thread's operations."""
    with _DrawWatcher() as watcher:
        call()
    return watcher.drew
