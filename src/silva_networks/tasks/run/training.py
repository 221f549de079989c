"""The training loop: fit an experiment, keep its best epoch by validation, and test that once.

Each epoch's order and each step's random draws are seeded from their number. There is therefore no
random state to save, and training resumes from any step exactly as if it had not stopped.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from ...solvers.recorder import SolveRecorder, SolveTotals
from ...solvers.result import ConvergenceError
from ..catalog import TaskError
from .evaluation import diagnosed, evaluate
from .experiment import Batches, Experiment, Metrics
from .processes import ALONE, Processes

Tensors = dict[str, Tensor]
Solves = dict[str, dict[str, Any]]  # `SolveTotals.to_dict()`, for "forward" and "backward".
Snapshot = tuple[dict[str, Any], Tensors]  # A `TrainState`; the weights and the optimiser's state.


@dataclass(frozen=True)
class Progress:
    """Where training stands.

    Attributes:
        score: The latest validation value of `metric`.
        recent: This process's solves since the last checkpoint or epoch.
    """

    step: int
    steps: int
    loss: float
    metric: str
    score: float | None
    recent: SolveRecorder


class Callbacks:
    """What `fit` calls as it goes. These show and save nothing."""

    def show(self, progress: Progress) -> None:
        """Called after each step."""

    def checkpoint_due(self) -> bool:
        """Whether to take a snapshot before the next step."""
        return False

    def save(self, snapshot: Snapshot) -> None:
        """Called in every process, once a step from the snapshot's weights has succeeded."""


@dataclass
class Fit:
    """What `fit` returns. `history` has each epoch's training loss, validation metrics and solver health."""

    metrics: Metrics
    best_epoch: int
    history: list[Metrics]
    solves: Solves


def merge_solves(*parts: Solves) -> Solves:
    """The totals of all `parts` together."""
    return {
        name: sum((SolveTotals.from_dict(part[name]) for part in parts), SolveTotals()).to_dict()
        for name in ("forward", "backward")
    }


@dataclass
class TrainState:
    """All but the tensors that resuming needs. Checkpoints store these fields by name."""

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
    callbacks: Callbacks | None = None,
    processes: Processes = ALONE,
    snapshot: Snapshot | None = None,
) -> Fit:
    """Train and test an experiment's model, and leave it with its best weights, on the CPU.

    Args:
        experiment: The model, data, objective and recipe.
        callbacks: Show progress and save checkpoints.
        processes: Those that share each batch.
        snapshot: One that `callbacks.save` was given, to resume from.

    Returns:
        The test, validation and extra metrics, with each epoch's history.

    Raises:
        TaskError: If a solve fails, the loss is not finite, or the snapshot is another model's.
    """
    trainer = _Trainer(experiment, callbacks or Callbacks(), processes, snapshot)
    with trainer.recorder:
        if not trainer.finished():
            trainer.train()
        return trainer.test()


def prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, with `prefix` before each name."""
    return {prefix + name: value for name, value in values.items()}


def unprefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The `values` whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


class _Loss(nn.Module):
    """DDP acts on `forward` alone, and a loss may call other methods of the model."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__()
        self.model = experiment.model
        self.objective = experiment.objective

    def forward(self, batch: Any) -> Tensor:
        return self.objective.loss(self.model, batch)


class _Trainer:
    def __init__(
        self, experiment: Experiment, callbacks: Callbacks, processes: Processes, snapshot: Snapshot | None
    ) -> None:
        self.experiment = experiment
        self.callbacks = callbacks
        self.processes = processes
        self.model = experiment.model.train()
        self.recorder = SolveRecorder()
        self.steps = experiment.recipe.epochs * len(experiment.train)
        state, tensors = snapshot or ({"seed": int(torch.randint(1, 2**30, ()))}, {})
        self.best_weights = unprefixed("best.", tensors)
        self.saved_moments = unprefixed("optimizer.", tensors)
        try:
            self.state = TrainState(**state)
            if snapshot:
                self.model.load_state_dict(unprefixed("model.", tensors))
        except (TypeError, RuntimeError) as error:
            raise TaskError(
                "The checkpoint does not fit this task's model, which may have changed since it was written. "
                "Finish the run with the SILVA that began it, or train anew with its settings: "
                f"silva train --repeat RUN\n{error}"
            ) from error

    def finished(self) -> bool:
        recipe = self.experiment.recipe
        epochs = len(self.state.history)
        return epochs >= recipe.epochs or epochs - self.state.best_epoch >= (recipe.patience or math.inf)

    def train(self) -> None:
        self.loss_module = self.processes.distribute(_Loss(self.experiment))
        self.optimizer = self._make_optimizer()
        schedule = self._make_schedule()
        state = self.state
        metric = self.experiment.objective.headline
        while not self.finished():
            score = state.history[-1][f"validation_{metric}"] if state.history else None
            batches = self._shuffle_batches()
            for batch in batches[state.step % len(batches) :]:
                loss = self._step(batch)
                schedule.step()
                state.step += 1
                state.epoch_loss += loss
                self.callbacks.show(Progress(state.step, self.steps, loss, metric, score, self.recorder))
            self._end_epoch()
        self.callbacks.save(self._snapshot())  # The baselines can take long.

    def _make_optimizer(self) -> optim.Optimizer:
        recipe = self.experiment.recipe
        parameters = dict(self.model.named_parameters())
        optimizer = (optim.Adam if recipe.coupled_decay else optim.AdamW)(
            parameters.values(),
            recipe.learning_rate,
            weight_decay=recipe.weight_decay,
            fused=not any(parameter.is_complex() for parameter in parameters.values()),
        )
        for key, saved in self.saved_moments.items():
            name, _, moment = key.rpartition(".")
            parameter = parameters[name]
            # A fused step assumes that each moment has its parameter's strides.
            like = saved.to(parameter.device) if moment == "step" else parameter
            optimizer.state[parameter][moment] = torch.empty_like(like).copy_(saved)
        return optimizer

    def _make_schedule(self) -> optim.lr_scheduler.LRScheduler:
        recipe = self.experiment.recipe
        if recipe.schedule == "constant":
            return optim.lr_scheduler.ConstantLR(self.optimizer, factor=1)
        one_cycle = partial(optim.lr_scheduler.OneCycleLR, self.optimizer, recipe.learning_rate, self.steps)
        one_cycle()  # Only a schedule that starts at step 0 writes its bounds into the optimiser.
        return one_cycle(last_epoch=self.state.step - 1)

    def _shuffle_batches(self) -> Sequence[Any]:
        """This epoch's batches; for `Batches`, the rows of each."""
        generator = torch.Generator().manual_seed(self.state.seed + 2**31 + len(self.state.history))
        train = self.experiment.train
        return train.batch_rows(generator) if isinstance(train, Batches) else train

    def _load(self, batch: Any) -> tuple[Any, float]:
        """Seed the step, and return this process's share of `batch` with the weight of its loss."""
        processes = self.processes
        processes.seed(self.state.seed + self.state.step * processes.count + processes.rank)
        weight = 1.0
        if isinstance(self.experiment.train, Batches):
            rows, weight = processes.share(batch)
            batch = self.experiment.train.take(rows)
        return processes.place(batch), weight

    def _step(self, batch: Any) -> float:
        """Update the weights once, and return the loss over all processes."""
        snapshot = self._snapshot() if self.processes.first(self.callbacks.checkpoint_due) else None
        own_batch, weight = self._load(batch)
        with self._diagnosing(batch):
            loss = self.loss_module(own_batch)
            mean_loss = sum(self.processes.gather(loss.item() * weight)) / self.processes.count
            if not math.isfinite(mean_loss):
                raise TaskError(
                    f"The loss became {mean_loss} at step {self.state.step + 1}. "
                    "Check the data, or lower learning_rate."
                )
            self.optimizer.zero_grad()
            (loss if weight == 1 else loss * weight).backward()
        if snapshot:  # Saved only now, so that a checkpoint never holds weights whose solve fails.
            self.callbacks.save(snapshot)
        if clip := self.experiment.recipe.gradient_clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), clip)
        self.optimizer.step()
        return mean_loss

    @contextmanager
    def _diagnosing(self, batch: Any) -> Iterator[None]:
        try:
            yield
        except ConvergenceError as error:
            where = f"at step {self.state.step + 1}"
            same_batch, _ = self._load(batch)
            raise diagnosed(error, where, self.experiment.objective.loss, self.model, same_batch) from error

    def _end_epoch(self) -> None:
        state = self.state
        experiment = self.experiment
        metrics = evaluate(self.model, experiment.objective, experiment.validation, self.processes)
        solves = merge_solves(state.epoch_solves, *self.processes.gather(self._take_solves()))
        state.history.append(
            {
                "train_loss": state.epoch_loss / len(experiment.train),
                **prefixed("validation_", metrics),
                **{f"{name}_iterations": totals["mean_iterations"] for name, totals in solves.items()},
                "max_residual": solves["forward"]["max_residual"],
                "failed_solves": sum(totals["failed"] for totals in solves.values()),
            }
        )
        state.solves = merge_solves(state.solves, solves)
        state.epoch_loss = 0.0
        state.epoch_solves = merge_solves()
        if not state.best_epoch or experiment.rank(metrics) > experiment.rank(state.best_metrics):
            state.best_epoch = len(state.history)
            state.best_metrics = metrics
            self.best_weights = _cpu_copies(self.model.state_dict())

    def _take_solves(self) -> Solves:
        """This process's solves since the last call."""
        solves = {"forward": self.recorder.forward.to_dict(), "backward": self.recorder.backward.to_dict()}
        self.recorder.forward = SolveTotals()
        self.recorder.backward = SolveTotals()
        return solves

    def _snapshot(self) -> Snapshot:
        state = self.state
        state.epoch_solves = merge_solves(state.epoch_solves, *self.processes.gather(self._take_solves()))
        tensors = prefixed("model.", self.model.state_dict())
        for name, parameter in self.model.named_parameters():
            tensors |= prefixed(f"optimizer.{name}.", self.optimizer.state.get(parameter, {}))
        return asdict(state), _cpu_copies(tensors) | prefixed("best.", self.best_weights)

    def test(self) -> Fit:
        state = self.state
        experiment = self.experiment
        self.model.load_state_dict(self.best_weights)
        self.processes.place(self.model).eval().zero_grad()
        self.processes.seed(state.seed - 1)
        tested = evaluate(self.model, experiment.objective, experiment.test, self.processes)
        test_solves = self.processes.gather(self._take_solves())
        metrics = prefixed("test_", tested) | prefixed("validation_", state.best_metrics)
        metrics |= experiment.extra_metrics(self.model.cpu())
        solves = merge_solves(state.solves, *test_solves, self._take_solves())
        return Fit(metrics, state.best_epoch, state.history, solves)


def _cpu_copies(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
