"""Where training runs, and how its processes share batches and results."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, distributed, nn

from ..catalog import Request, TaskError
from .launchers import find_launcher

T = TypeVar("T")

_RENDEZVOUS = {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"}


class Processes:
    """The processes of a run. This class is a single one on the CPU, which needs no Lightning."""

    rank = 0
    count = 1
    nodes = 1
    accelerator = "cpu"

    def gather(self, value: T) -> list[T]:
        """Each process's value, in every process."""
        return [value]

    def first(self, action: Callable[[], T]) -> T:
        """Run `action` in the first process only. All get its result, or stop if it fails."""
        return self.gather(action() if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def share(self, rows: Tensor) -> tuple[Tensor, float]:
        """This process's rows of a batch, and the loss weight that makes up for uneven shares."""
        if self.count == 1 or len(rows) < 2 * self.count:  # BatchNorm needs two rows.
            return rows, 1.0
        own = rows.tensor_split(self.count)[self.rank]
        return own, len(own) * self.count / len(rows)

    def seed(self, seed: int) -> None:
        """Seed only the generators in use: `torch.manual_seed` costs as much as a small training step."""
        torch.default_generator.manual_seed(seed)

    def place(self, batch: T) -> T:
        """A batch or a model, on this process's device."""
        return batch

    def distribute(self, module: nn.Module) -> nn.Module:
        """`module` on this process's device, wrapped so that its gradients are averaged over all."""
        return module

    def copy_buffers(self, model: nn.Module) -> None:
        """Give every process the first one's running statistics."""


ALONE = Processes()


class _FabricProcesses(Processes):
    """Several processes, or an accelerator, through Lightning Fabric."""

    def __init__(self, accelerator: str, devices: int, nodes: int, already_started: bool) -> None:
        from lightning.fabric import Fabric
        from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment

        self.count = devices * nodes
        self.nodes = nodes
        # Looking for unused parameters also fixes DDP's buckets, so a resumed run sums in the same order.
        strategy = "ddp_find_unused_parameters_true" if self.count > 1 else "auto"
        # Left to detect the cluster, Fabric takes any process inside an allocation for one of its tasks.
        cluster = TorchElasticEnvironment() if already_started else LightningEnvironment()
        for name in ("lightning.fabric", "lightning.pytorch"):  # Fabric's banner goes to the second.
            logging.getLogger(name).setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")  # Advice to us, not to the user.
            try:
                self._fabric = Fabric(
                    accelerator=accelerator,
                    strategy=strategy,
                    devices=devices,
                    num_nodes=nodes,
                    plugins=[cluster],
                )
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

    def distribute(self, module: nn.Module) -> nn.Module:
        return self._fabric.setup_module(module)

    def copy_buffers(self, model: nn.Module) -> None:
        if self.count > 1:
            for buffer in model.buffers():
                distributed.broadcast(buffer, 0)


@contextmanager
def launch(request: Request) -> Iterator[Processes]:
    """Join the processes of `torchrun` or `srun`, or start those that the request asks for.

    Each process that is started runs this same command.

    Raises:
        TaskError: If the request contradicts the launcher, or another process stops.
    """
    devices = request.devices or 1
    nodes = request.nodes or 1
    if launcher := find_launcher():
        name, devices, nodes = launcher
        if request.devices not in (None, devices) or request.nodes not in (None, nodes):
            raise TaskError(
                f"{name} started devices={devices} and nodes={nodes}, but the settings ask for "
                f"devices={request.devices or devices} and nodes={request.nodes or nodes}. Make them agree."
            )
    elif nodes > 1 and not {*os.environ} >= _RENDEZVOUS:
        raise TaskError(
            "With --nodes, set MASTER_ADDR, MASTER_PORT and NODE_RANK on each, or use torchrun or srun."
        )
    if devices * nodes == 1 and request.accelerator == "cpu":
        yield ALONE
        return
    try:
        yield _FabricProcesses(request.accelerator, devices, nodes, launcher is not None)
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or "gloo" in str(error):
            raise TaskError("Another process of this run stopped, or could not be reached.") from error
        raise
