"""Where training runs, and how its processes share batches and results."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from ..catalog import Request, TaskError

T = TypeVar("T")

_RENDEZVOUS = {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"}


class Processes:
    """One process, on the CPU."""

    rank, count, nodes, accelerator = 0, 1, 1, "cpu"

    def gather(self, value: T) -> list[T]:
        """Each process's value, in every process."""
        return [value]

    def first(self, action: Callable[[], T]) -> T:
        """Act in the first process alone. All get its result, or stop if it fails."""
        return self.gather(action() if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def share(self, rows: Tensor) -> tuple[Tensor, float]:
        """This process's rows of a batch, and the weight of their mean in the processes' mean."""
        if self.count == 1 or len(rows) < 2 * self.count:  # BatchNorm needs two rows.
            return rows, 1.0
        own = rows.tensor_split(self.count)[self.rank]
        return own, len(own) * self.count / len(rows)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` costs as much as a small step.

    def place(self, batch: T) -> T:
        """A batch or a model, on this process's device."""
        return batch

    def placement(self) -> dict[str, Any]:
        """The keywords that place a Lightning `Trainer` or `Fabric`."""
        # Looking for unused parameters also keeps the gradients' buckets, and so their sums, the same
        # in a resumed run.
        strategy = "ddp_find_unused_parameters_true" if self.count > 1 else "auto"
        devices = self.count // self.nodes
        return {
            "accelerator": self.accelerator,
            "devices": devices,
            "num_nodes": self.nodes,
            "strategy": strategy,
        }

    def copy_buffers(self, model: nn.Module) -> None:
        """Give every process the first one's running statistics."""


ALONE = Processes()


class _Launched(Processes):
    """Started before any `Trainer`, which then joins them: they must first agree on the run's folder."""

    def __init__(self, accelerator: str, devices: int, nodes: int) -> None:
        from lightning.fabric import Fabric

        self.accelerator, self.count, self.nodes = accelerator, devices * nodes, nodes
        with quiet_lightning():
            try:
                self._fabric = Fabric(**self.placement())
            except (RuntimeError, ValueError) as error:
                raise TaskError(f"Cannot train on {devices} × {accelerator}: {error}") from error
            self._fabric.launch()
        self.rank = self._fabric.global_rank
        self.accelerator = self._fabric.device.type

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def seed(self, seed: int) -> None:
        super().seed(seed)
        if self.accelerator != "cpu":
            torch.get_device_module(self.accelerator).manual_seed(seed)

    def place(self, batch: T) -> T:
        return self._fabric.to_device(batch)

    def copy_buffers(self, model: nn.Module) -> None:
        for buffer in model.buffers() if self.count > 1 else ():
            distributed.broadcast(buffer, 0)


@contextmanager
def launch(request: Request) -> Iterator[Processes]:
    """Join `torchrun`'s processes, or start those that the request asks for: each runs this command."""
    devices, nodes = request.devices or 1, request.nodes or 1
    if "TORCHELASTIC_RUN_ID" in os.environ:
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // devices
        if request.devices not in (None, devices) or request.nodes not in (None, nodes):
            raise TaskError(f"torchrun started devices={devices} and nodes={nodes}; the settings differ.")
    elif nodes > 1 and "SLURM_NTASKS" not in os.environ and not {*os.environ} >= _RENDEZVOUS:
        raise TaskError("With --nodes, set MASTER_ADDR, MASTER_PORT and NODE_RANK on each, or use torchrun.")
    if devices * nodes == 1 and request.accelerator == "cpu":
        yield ALONE
        return
    try:
        yield _Launched(request.accelerator, devices, nodes)
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or "gloo" in str(error):
            raise TaskError("Another process of this run stopped, or could not be reached.") from error
        raise


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Its notes are advice to us, not to the user."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        warnings.filterwarnings("ignore", message=".*LeafSpec")
        yield
