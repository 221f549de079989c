"""Puts back whatever running a model may change."""

from __future__ import annotations

import copy
import random
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._torch.modules import attribute_tables
from .._torch.random_state import RandomState


class Snapshot(ExitStack):
    """On exit, restores the global generators and every module that it was given to `keep`."""

    def __init__(self) -> None:
        super().__init__()
        self._devices: set[torch.device] = set()
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())
        self.keep_generator(torch.device("cpu"))

    def keep_generator(self, device: torch.device) -> None:
        if device not in self._devices and device.type != "meta":
            self._devices.add(device)
            self.callback(RandomState(device).rewind)

    def keep(self, module: nn.Module) -> None:
        """Its attributes, weights, buffers, gradients and generators, but not its children's."""
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if any(map(nn.parameter.is_lazy, tensors)):  # Its first call turns it into another class.
            return
        for table in attribute_tables(module):
            self.callback(_refill, table, copy.copy(table))
        for tensor in tensors:
            self.keep_generator(tensor.device)
            if tensor.layout == torch.strided:
                self.callback(_overwrite, tensor, tensor.detach().clone())
            if tensor.is_leaf and tensor.requires_grad:  # The call may be a whole training step.
                self.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
        for value in vars(module).values():
            if isinstance(value, torch.Generator):
                self.callback(value.set_state, value.get_state())


def _refill(table: dict[str, Any], saved: dict[str, Any]) -> None:
    table.clear()
    table.update(saved)


def _overwrite(tensor: Tensor, saved: Tensor) -> None:
    if tensor.shape != saved.shape:
        tensor.data = saved
    elif not tensor.equal(saved):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(saved)  # Through data, so that a graph that saved it stays valid.
