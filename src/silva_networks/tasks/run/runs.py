"""A run: train a task's splits into a folder, from the start or from its checkpoint."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ...solvers.result import ConvergenceError
from ..catalog import Request, TaskError
from ..reports.evidence import report_run
from . import folder
from .experiment import Batches, Experiment, experiments
from .folder import CHECKPOINT, RECORD, REPORT, WEIGHTS
from .processes import Processes, launch
from .record import environment, make_record
from .settings import differences, hash_data, settings_of
from .training import Callbacks, Fit, Progress, Snapshot, Tensors, fit, prefixed, unprefixed

_SHORTEST_INTERVAL = 2.0  # Seconds between checkpoints.
_COST_SHARE = 0.02  # The most of a run's time that writing them may take.


def run(
    request: Request,
    out: Path,
    *,
    resume: bool = False,
    tell: Callable[[str], None] = lambda _: None,
    show: Callable[[int, Progress], None] = lambda *_: None,
) -> dict[str, Any] | None:
    """Train into the folder `out`.

    Args:
        request: The task and its settings.
        out: The run's folder, which must not hold another run.
        resume: Go on from the folder's checkpoint, or start if it has none.
        tell: Gets each line for the user.
        show: Gets the split's number and its progress after each step.

    Returns:
        The run's record in the first process, and None in the others.

    Raises:
        TaskError: If the run cannot start or finish, for a reason that the user can fix.
    """
    with launch(request) as processes, ExitStack() as held:
        request = replace(
            request,
            devices=processes.count // processes.nodes,
            nodes=processes.nodes,
            accelerator=processes.accelerator,  # type: ignore[arg-type]
            threads=request.threads or processes.first(torch.get_num_threads),
        )
        held.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(request.threads or 1)
        job = _Run(request, out, processes, tell, show)
        if resume and processes.first((out / RECORD).exists):
            return job.finished() if processes.rank == 0 else None
        if processes.rank == 0:
            held.enter_context(folder.claim(out))
        job.load_checkpoint(resume)
        try:
            return job.train()
        except (TaskError, ConvergenceError, ValueError) as error:
            # The library refuses a bad setting with a ValueError. If the user gave none, it is a bug.
            if isinstance(error, ValueError) and not (request.model or request.solver or request.training):
                raise
            lines = [str(error)]
            if (out / CHECKPOINT).exists():
                lines.append(f"The last good checkpoint is kept in {out}.")
                if isinstance(error.__cause__, OSError):
                    lines.append(f"Make room on the disk. {folder.how_to_resume(out)}")
            raise TaskError("\n".join(lines)) from error


class _Run(Callbacks):
    def __init__(
        self,
        request: Request,
        out: Path,
        processes: Processes,
        tell: Callable[[str], None],
        show: Callable[[int, Progress], None],
    ) -> None:
        self.request = request
        self.out = out
        self.processes = processes
        self.is_first = processes.rank == 0
        self.tell = tell if self.is_first else lambda _: None
        self._show = show
        self.started = time.monotonic()
        self.next_checkpoint = 0.0
        self.fits: list[Fit] = []
        self.weights: Tensors = {}  # Of the finished splits.
        self.snapshot: Snapshot | None = None
        self.identity = {
            "settings": settings_of(request),
            "data_sha256": hash_data(request),
            "environment": environment(),
        }
        leader, *others = processes.gather(self.identity)
        if changes := [change for other in others for change in differences(leader, other)]:
            raise TaskError(f"The processes were not given the same run: {changes[0]}.")

    def finished(self) -> dict[str, Any]:
        self._check_same(record := folder.read_record(self.out))
        self.tell(f"The run in {self.out} is finished already.")
        return record

    def load_checkpoint(self, resume: bool) -> None:
        saved = self.processes.first(lambda: self._read_checkpoint(resume))
        if saved is not None:
            state, packed = saved
            tensors = folder.unpack(packed)
            self.started -= state["runtime_seconds"]
            self.fits = [Fit(**split) for split in state["splits"]]
            self.weights = unprefixed("finished.", tensors)
            self.snapshot = state["standing"], tensors

    def _read_checkpoint(self, resume: bool) -> tuple[dict[str, Any], bytes] | None:
        out = self.out
        if resume and (out / CHECKPOINT).exists() and not (out / RECORD).exists():
            state, tensors = folder.read_checkpoint(out)
            self._check_same(state)
            split = f" of split {len(state['splits']) + 1}" if state["splits"] else ""
            self.tell(f"Resuming after step {state['standing'].get('step')}{split}.")
            if state["environment"] != self.identity["environment"]:
                self.tell(f"It began with {state['environment']}, so it may not end as it would have.")
            return state, tensors
        if found := [name for name in (RECORD, CHECKPOINT, WEIGHTS, REPORT) if (out / name).exists()]:
            advice = ", or add --resume" if found[0] == CHECKPOINT else ""
            raise TaskError(
                f"{out} already holds a run ({found[0]}), which is never overwritten. "
                f"Give another --out{advice}."
            )
        if resume:
            self.tell(f"{out} holds no checkpoint yet, so the run starts from the beginning.")
        return None

    def _check_same(self, saved: Mapping[str, Any]) -> None:
        if changes := differences(saved, self.identity):
            raise TaskError(
                f"{self.out} holds another run, and cannot be resumed: {'; '.join(changes)}. "
                "Resume it as it began, or start a new run with another --out."
            )

    def train(self) -> dict[str, Any] | None:
        for split, experiment in enumerate(experiments(self.request)):
            if split == 0:
                self._introduce(experiment)
            if split == len(self.fits):
                self.fits.append(fit(experiment, self, self.processes, self.snapshot))
                self.snapshot = None
                self.weights |= prefixed(f"split{split}.", experiment.model.state_dict())
        self.processes.gather(None)  # Wait for the others, which need the first process alive.
        return self._finish(experiment) if self.is_first else None

    def _introduce(self, experiment: Experiment) -> None:
        for note in experiment.notes:
            self.tell(note)
        if self.processes.count > 1 and not isinstance(experiment.train, Batches):
            self.tell("This task trains on all its data at once, so more processes will not make it faster.")
        self.tell(f"Training in {self.out}")

    def show(self, progress: Progress) -> None:
        if self.is_first:
            self._show(len(self.fits), progress)

    def checkpoint_due(self) -> bool:
        return time.monotonic() >= self.next_checkpoint

    def save(self, snapshot: Snapshot) -> None:
        if not self.is_first:
            return
        began = time.monotonic()
        train_state, tensors = snapshot
        state = {
            **self.identity,
            "runtime_seconds": began - self.started,
            "splits": [asdict(split) for split in self.fits],
            "standing": train_state,
        }
        folder.write_checkpoint(self.out, state, tensors | prefixed("finished.", self.weights))
        ended = time.monotonic()
        interval = self.request.checkpoint_every
        if interval is None:
            interval = max(_SHORTEST_INTERVAL, (ended - began) / _COST_SHARE)
        self.next_checkpoint = ended + interval

    def _finish(self, experiment: Experiment) -> dict[str, Any]:
        """The record goes last, so a folder with one is complete; until then the checkpoint stays."""
        weights = folder.pack(self.weights if len(self.fits) > 1 else unprefixed("split0.", self.weights))
        record = make_record(experiment, self.fits, self.identity, weights, time.monotonic() - self.started)
        for name, content in experiment.files(experiment.model).items():
            path = self.out / name
            if path.exists() and path.read_bytes() != content:
                digest = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
                moved = path.rename(path.with_stem(f"{path.stem}-{digest}"))
                self.tell(f"The folder held a file named {name} already, which is now {moved.name}.")
            folder.write_atomically(path, content)
        folder.write_atomically(self.out / WEIGHTS, weights)
        folder.write_atomically(self.out / REPORT, report_run(record, experiment).encode())
        folder.write_atomically(self.out / RECORD, json.dumps(record, indent=2).encode() + b"\n")
        (self.out / CHECKPOINT).unlink()
        return record
