"""What the families' results have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..solvers.result import SolverResult, register_as_pytree

T = TypeVar("T")


@register_as_pytree
@dataclass
class EquilibriumOutput:
    """A model's prediction, the equilibrium that it was read from, and the solve.

    Attributes:
        output: What the model returns without `return_result`.
        state: The equilibrium.
        solver_result: The record of the solve.
    """

    output: Tensor
    state: Tensor
    solver_result: SolverResult

    def __init_subclass__(cls) -> None:
        register_as_pytree(cls)


class Lazy(Generic[T]):
    """A dataclass field that may be given as a `partial`, which is called when it is first read.

    Give the partial tensors, not modules: the answer must describe the weights of the forward pass
    even if an optimiser has stepped since.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            raise AttributeError(self._name)  # Tells dataclass that the field has no default.
        if isinstance(value := vars(instance)[self._name], partial):
            with torch.no_grad():
                value = vars(instance)[self._name] = value()
        return value

    def __set__(self, instance: Any, value: T | Callable[[], T]) -> None:
        vars(instance)[self._name] = value
