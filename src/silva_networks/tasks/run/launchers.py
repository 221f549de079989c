"""Which launcher, if any, started this process as one of several."""

from __future__ import annotations

import os
from os import environ
from typing import NamedTuple

from ..catalog import TaskError


class Launcher(NamedTuple):
    """`name` started `devices` processes on each of `nodes` machines."""

    name: str
    devices: int
    nodes: int


def find_launcher() -> Launcher | None:
    """`torchrun`, or `srun` with several tasks. For either, `torchrun`'s variables are set on return."""
    if "TORCHELASTIC_RUN_ID" in environ:  # First, since `srun` may have started it.
        devices = int(environ["LOCAL_WORLD_SIZE"])
        return Launcher("torchrun", devices, int(environ["WORLD_SIZE"]) // devices)
    tasks = int(_slurm("NUM_TASKS", "NTASKS", "1"))
    if tasks == 1 or not _is_srun_task():
        return None
    nodes = int(_slurm("NUM_NODES", "NNODES", "1"))
    layout = _slurm("TASKS_PER_NODE", "TASKS_PER_NODE", "")  # As "2(x3)", or "3,1" if the nodes differ.
    if tasks % nodes or "," in layout:
        raise TaskError(
            f"Every node must run the same number of tasks; srun started {layout or tasks} on {nodes} nodes. "
            "Give srun --ntasks-per-node."
        )
    _export_torchrun_variables(tasks, nodes)
    return Launcher("srun", tasks // nodes, nodes)


def _slurm(of_step: str, of_job: str, default: str) -> str:
    """A step may use only part of its job's allocation, so its own variable comes first."""
    return environ.get(f"SLURM_STEP_{of_step}", environ.get(f"SLURM_{of_job}", default))


def _is_srun_task() -> bool:
    """A batch script and an interactive shell have a task's variables too, but no peers to wait for."""
    if "SLURM_PROCID" not in environ or ("SLURM_PTY_PORT" in environ and os.isatty(0)):
        return False
    if "SLURM_STEP_NUM_TASKS" in environ:
        return True
    # A container may be given only the job's variables, and the port at which to meet.
    return "MASTER_PORT" in environ and environ.get("ENVIRONMENT") != "BATCH"


def _export_torchrun_variables(tasks: int, nodes: int) -> None:
    from lightning.fabric.plugins.environments import SLURMEnvironment

    hosts = _slurm("NODELIST", "NODELIST", "127.0.0.1") if nodes > 1 else "127.0.0.1"
    environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(hosts))
    # Steps that share a machine, of one job or of several, need different ports.
    step = 101 * int(environ.get("SLURM_JOB_ID", 0)) + int(environ.get("SLURM_STEP_ID", 0))
    environ.setdefault("MASTER_PORT", str(15_000 + step % 15_000))
    environ.update(
        WORLD_SIZE=str(tasks),
        RANK=environ["SLURM_PROCID"],
        LOCAL_RANK=environ.get("SLURM_LOCALID", environ["SLURM_PROCID"]),
        GROUP_RANK=environ.get("SLURM_NODEID", "0"),
    )
