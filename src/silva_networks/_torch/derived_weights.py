"""Keeps weights that PyTorch derives at each call, as `spectral_norm` does, for a whole solve.

`parametrize.cached()` would hold a user's own parametrisations too, and misses the older norms, whose
hooks only a module's private table lists.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


class DerivedWeight:
    """Watches the map's first call. It is `valid` if that used only the module's own parameters.

    Args:
        maker: The module's parametrisations, or the hook of an older norm.
    """

    def __init__(self, module: nn.Module, maker: Any) -> None:
        self._module = module
        self._maker = maker
        self._tracked = torch.is_grad_enabled()
        self._method = "forward" if maker is module else "compute_weight"
        self._thread = threading.get_ident()
        self._value: Tensor | None = None
        self._sources: list[list[Any]] = []
        self.listener = module.register_forward_hook(self._note)

    @staticmethod
    def makers(module: nn.Module) -> list[Any]:
        """A parametrisation of the user's own might depend on the state, so it is left to run."""
        if isinstance(module, ParametrizationList):
            return [module] * all(type(step).__module__ == parametrizations.__name__ for step in module)
        return [h for h in module._forward_pre_hooks.values() if isinstance(h, SpectralNorm | WeightNorm)]

    @property
    def valid(self) -> bool:
        own = list(map(id, self._module._parameters.values()))
        return self._value is not None and all(list(map(id, used)) == own for used in self._sources)

    def updates(self, module: nn.Module, name: str) -> bool:
        """Whether that buffer belongs to this weight's derivation."""
        if self._maker is self._module:
            return module in self._module.modules()
        return module is self._module and name in (f"{self._maker.name}_u", f"{self._maker.name}_v")

    @contextmanager
    def held(self) -> Iterator[None]:
        thread = threading.get_ident()
        derive = getattr(type(self._maker), self._method)

        def weight(*args: Any, **keywords: Any) -> Any:
            is_ours = torch.compiler.is_dynamo_compiling() or threading.get_ident() == thread
            return self._value if is_ours else derive(self._maker, *args, **keywords)

        vars(self._maker)[self._method] = weight
        try:
            yield
        finally:
            vars(self._maker).pop(self._method, None)

    def _note(self, module: nn.Module, _inputs: object, output: Tensor) -> None:
        self._sources.append(list(module._parameters.values()))
        if torch.is_grad_enabled() == self._tracked and threading.get_ident() == self._thread:
            self._value = output if self._maker is module else getattr(module, self._maker.name)
