"""Train an experiment with Lightning, keep its best epoch by validation, and test that once.

Each epoch's order and each step's random draws are seeded from their number. Training therefore has no
random state to save, and goes on from any step exactly as if it had not stopped.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ...solvers.recorder import SolveRecorder, SolveTotals
from ...solvers.result import ConvergenceError
from ..catalog import TaskError
from .evaluation import diagnosed, evaluate
from .experiment import Batches, Experiment, Metrics
from .processes import ALONE, Processes, quiet_lightning

Tensors = dict[str, Tensor]
Solves = dict[str, dict[str, Any]]  # `SolveTotals.to_dict()`, by direction.
Snapshot = tuple[dict[str, Any], Tensors]  # A `_Standing`, and the weights and the optimiser's state.


@dataclass(frozen=True)
class Progress:
    """Where training stands. `score` is the latest validation value of `metric`, and `recent` holds
    this process's latest solves."""

    step: int
    steps: int
    loss: float
    metric: str
    score: float | None
    recent: SolveRecorder


class Watcher:
    """Follows a fit. This one shows and saves nothing."""

    def show(self, progress: Progress) -> None:
        """A step has ended."""

    def due(self) -> bool:
        """Whether the next step should begin with a snapshot."""
        return False

    def save(self, snapshot: Snapshot) -> None:
        """Every process offers the same snapshot, once the model is known to work from it."""


@dataclass
class Fit:
    """`history` has each epoch's training loss, validation metrics and solver health."""

    metrics: Metrics
    best_epoch: int
    history: list[Metrics]
    solves: Solves


def merge_solves(*parts: Solves) -> Solves:
    return {
        name: sum((SolveTotals.from_dict(part[name]) for part in parts), SolveTotals()).to_dict()
        for name in ("forward", "backward")
    }


@dataclass
class _Standing:
    seed: int
    step: int = 0
    best_epoch: int = 0
    best_metrics: Metrics = field(default_factory=dict)
    history: list[Metrics] = field(default_factory=list)
    solves: Solves = field(default_factory=merge_solves)
    epoch_loss: float = 0.0
    epoch_solves: Solves = field(default_factory=merge_solves)


def fit(
    experiment: Experiment,
    watcher: Watcher | None = None,
    processes: Processes = ALONE,
    snapshot: Snapshot | None = None,
) -> Fit:
    """Train from the start or from `snapshot`, and leave the model with its best weights, on the CPU."""
    learner = _Learner(experiment, watcher or Watcher(), processes, snapshot)
    with learner.recorder:
        if not learner.finished():
            with quiet_lightning():
                trainer = Trainer(
                    **processes.placement(), max_epochs=1, use_distributed_sampler=False, barebones=True
                )
                trainer.fit(learner, range(learner.standing.step, learner.steps))
        return learner.test()


def prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in values.items()}


def unprefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


class _Learner(LightningModule):
    """Lightning sees the remaining steps' numbers as one epoch. Each step makes its own batch, so no
    loader holds state or draws ahead."""

    def __init__(
        self, experiment: Experiment, watcher: Watcher, processes: Processes, snapshot: Snapshot | None
    ) -> None:
        super().__init__()
        self.experiment, self.watcher, self.processes = experiment, watcher, processes
        self.model, self.recorder = experiment.model.train(), SolveRecorder()
        self.steps = experiment.recipe.epochs * len(experiment.train)
        standing, tensors = snapshot or ({"seed": int(torch.randint(1, 2**30, ()))}, {})
        self.best, self.moments = unprefixed("best.", tensors), unprefixed("optimizer.", tensors)
        try:
            self.standing = _Standing(**standing)
            if snapshot:
                self.model.load_state_dict(unprefixed("model.", tensors))
        except (TypeError, RuntimeError) as error:
            raise TaskError(f"The checkpoint does not fit this task's model: {error}") from error
        self.parts, self.on_sigterm = self._deal(), signal.getsignal(signal.SIGTERM)

    def finished(self) -> bool:
        recipe, epochs = self.experiment.recipe, len(self.standing.history)
        return epochs >= recipe.epochs or epochs - self.standing.best_epoch >= (recipe.patience or math.inf)

    def configure_optimizers(self) -> Any:
        recipe, parameters = self.experiment.recipe, dict(self.model.named_parameters())
        self.optimizer = optimizer = (torch.optim.Adam if recipe.coupled_decay else torch.optim.AdamW)(
            parameters.values(),
            recipe.learning_rate,
            weight_decay=recipe.weight_decay,
            fused=not any(parameter.is_complex() for parameter in parameters.values()),
        )
        for key, saved in self.moments.items():
            name, _, moment = key.rpartition(".")
            # A fused step takes its moments to be laid out in memory as the parameter is.
            like = saved.to(self.device) if moment == "step" else parameters[name]
            optimizer.state[parameters[name]][moment] = torch.empty_like(like).copy_(saved)
        if recipe.schedule == "constant":
            return optimizer
        cycle = partial(torch.optim.lr_scheduler.OneCycleLR, optimizer, recipe.learning_rate, self.steps)
        cycle()  # Notes the cycle's bounds in the optimiser, where one that starts later reads them.
        schedule = cycle(last_epoch=self.standing.step - 1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _deal(self) -> Sequence[Any]:
        """This epoch's batches, or their rows."""
        order = torch.Generator().manual_seed(self.standing.seed + 2**31 + len(self.standing.history))
        train = self.experiment.train
        return train.deal(order) if isinstance(train, Batches) else train

    def _draw(self) -> tuple[Any, float]:
        """Seed the step, and make this process's batch with its weight."""
        processes, train, step = self.processes, self.experiment.train, self.standing.step
        processes.seed(self.standing.seed + step * processes.count + processes.rank)
        batch, weight = self.parts[step % len(train)], 1.0
        if isinstance(train, Batches):
            rows, weight = processes.share(batch)
            batch = train.take(rows)
        return processes.place(batch), weight

    @contextmanager
    def _diagnosing(self) -> Iterator[None]:
        try:
            yield
        except ConvergenceError as error:
            where, loss = f"at step {self.standing.step + 1}", self.experiment.objective.loss
            raise diagnosed(error, where, loss, self.model, self._draw()[0]) from error

    def on_train_start(self) -> None:
        # Lightning's own handler would end an unfinished run with the status of success.
        with suppress(ValueError):  # Outside the main thread it has set none.
            signal.signal(signal.SIGTERM, self.on_sigterm or signal.SIG_DFL)

    def on_train_batch_start(self, *_: Any) -> None:
        self.pending = self._snapshot() if self.processes.first(self.watcher.due) else None

    def training_step(self, step: int) -> Tensor:
        batch, weight = self._draw()
        with self._diagnosing():
            loss = self.experiment.objective.loss(self.model, batch)
        self.loss = sum(self.processes.gather(loss.item() * weight)) / self.processes.count
        if not math.isfinite(self.loss):
            raise TaskError(
                f"The loss became {self.loss} at step {step + 1}. Check the data, or lower learning_rate."
            )
        return loss if weight == 1 else loss * weight

    def backward(self, loss: Tensor, *_: Any, **__: Any) -> None:
        with self._diagnosing():
            loss.backward()
        if self.pending:
            self.watcher.save(self.pending)
        if clip := self.experiment.recipe.gradient_clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), clip)

    def on_train_batch_end(self, *_: Any) -> None:
        standing, metric = self.standing, self.experiment.objective.headline
        standing.step += 1
        standing.epoch_loss += self.loss
        score = standing.history[-1][f"validation_{metric}"] if standing.history else None
        self.watcher.show(Progress(standing.step, self.steps, self.loss, metric, score, self.recorder))
        if standing.step % len(self.parts) == 0:
            self._end_epoch()
            self.parts = self._deal()
        if self.finished():
            self.watcher.save(self._snapshot())  # The baselines can take long.
            self.trainer.should_stop = True

    def _end_epoch(self) -> None:
        standing, experiment = self.standing, self.experiment
        metrics = evaluate(self.model, experiment.objective, experiment.validation, self.processes)
        solves = merge_solves(standing.epoch_solves, *self.processes.gather(self._drain()))
        standing.history.append(
            {
                "train_loss": standing.epoch_loss / len(experiment.train),
                **prefixed("validation_", metrics),
                **{f"{name}_iterations": totals["mean_iterations"] for name, totals in solves.items()},
                "max_residual": solves["forward"]["max_residual"],
                "failed_solves": sum(totals["failed"] for totals in solves.values()),
            }
        )
        standing.solves = merge_solves(standing.solves, solves)
        standing.epoch_loss, standing.epoch_solves = 0.0, merge_solves()
        if not standing.best_epoch or experiment.rank(metrics) > experiment.rank(standing.best_metrics):
            standing.best_epoch, standing.best_metrics = len(standing.history), metrics
            self.best = _copied(self.model.state_dict())

    def _drain(self) -> Solves:
        """This process's solves since the last call."""
        forward, backward = self.recorder.forward, self.recorder.backward
        self.recorder.forward, self.recorder.backward = SolveTotals(), SolveTotals()
        return {"forward": forward.to_dict(), "backward": backward.to_dict()}

    def test(self) -> Fit:
        standing, experiment = self.standing, self.experiment
        self.model.load_state_dict(self.best)
        self.processes.place(self.model).eval().zero_grad()
        self.processes.seed(self.standing.seed - 1)
        metrics = prefixed(
            "test_", evaluate(self.model, experiment.objective, experiment.test, self.processes)
        )
        tested = self.processes.gather(self._drain())
        metrics |= prefixed("validation_", standing.best_metrics) | experiment.extra_metrics(self.model.cpu())
        solves = merge_solves(standing.solves, *tested, self._drain())
        return Fit(metrics, standing.best_epoch, standing.history, solves)

    def _snapshot(self) -> Snapshot:
        standing = self.standing
        standing.epoch_solves = merge_solves(standing.epoch_solves, *self.processes.gather(self._drain()))
        tensors = prefixed("model.", self.model.state_dict())
        for name, parameter in self.model.named_parameters():
            tensors |= prefixed(f"optimizer.{name}.", self.optimizer.state.get(parameter, {}))
        return asdict(standing), _copied(tensors) | prefixed("best.", self.best)


def _copied(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
