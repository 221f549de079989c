"""Lets activation checkpointing and offloading save an evaluation that is differentiated many times.

They work by hooks on saved tensors. Left to themselves, they would restore the evaluation's
activations, by running the whole solve again, for every step of the backward solve. PyTorch has
no public way to ask whether such hooks are installed.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


def is_saving_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


class _Slot:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()

    def read(self) -> Tensor:
        assert self.tensor is not None
        return self.tensor


class Activations(saved_tensors_hooks):
    """Hides what is saved inside its `with` block from the caller's hooks. The node that ends the
    block's graph can then `take` it all, save it through those hooks, and `give_back` once."""

    def __init__(self) -> None:
        slots: list[weakref.ref[_Slot]] = []

        def pack(tensor: Tensor) -> _Slot:
            slots.append(weakref.ref(slot := _Slot(tensor)))
            return slot

        super().__init__(pack, _Slot.read)
        self._slots = slots

    def take(self) -> list[Tensor]:
        live = [slot for reference in self._slots if (slot := reference())]
        self._slots[:] = map(weakref.ref, live)
        tensors = [slot.read() for slot in live]
        for slot in live:
            slot.tensor = None
        return tensors

    def give_back(self, tensors: Sequence[Tensor]) -> None:
        for reference, tensor in zip(self._slots, tensors, strict=True):
            if slot := reference():
                slot.tensor = tensor


def unhooked() -> AbstractContextManager[object]:
    """Keeps the caller's hooks, if there are any, from evaluations whose graphs are thrown away."""
    return Activations() if is_saving_hooked() else nullcontext()
