"""Train an experiment with Lightning, keep its best epoch by validation, and test that once."""

from __future__ import annotations

import copy
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ..solvers.recorder import SolveRecorder
from .catalog import TaskError
from .experiment import Experiment, Metrics, Objective


@dataclass(frozen=True)
class Progress:
    """Where training stands. `score` is the latest validation value of `metric`."""

    split: int
    step: int
    steps: int
    loss: float
    metric: str
    score: float | None
    health: SolveRecorder


@dataclass
class Fit:
    """`history` has each epoch's training loss and validation metrics."""

    metrics: Metrics
    best_epoch: int
    history: list[Metrics]


@torch.no_grad()
def evaluate(model: nn.Module, objective: Objective, batches: Iterable[Any]) -> Metrics:
    was_training = model.training
    model.eval()
    scores = defaultdict(list)
    for batch in batches:
        for name, values in objective.scores(model, batch).items():
            scores[name].append(values.double().flatten())
    model.train(was_training)
    return objective.summarise({name: float(torch.cat(parts).mean()) for name, parts in scores.items()})


class _Learner(LightningModule):
    def __init__(
        self, experiment: Experiment, report: Callable[[int, int, float, float | None], None]
    ) -> None:
        super().__init__()
        self.model, self.experiment, self.report = experiment.model, experiment, report
        self.steps = experiment.recipe.epochs * len(experiment.train)  # type: ignore[arg-type]
        self.history: list[Metrics] = []
        self.best_epoch, self.best_metrics, self.best_weights = 0, Metrics(), dict[str, Tensor]()
        self._losses: list[float] = []
        self._score: float | None = None

    def configure_optimizers(self) -> Any:
        recipe = self.experiment.recipe
        adam = torch.optim.Adam if recipe.coupled_decay else torch.optim.AdamW
        fused = (
            not any(parameter.is_complex() for parameter in self.parameters()) and not recipe.gradient_clip
        )
        optimizer = adam(
            self.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=fused
        )
        if recipe.schedule == "constant":
            return optimizer
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, recipe.learning_rate, total_steps=self.steps
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batch: Any) -> Tensor:
        loss = self.experiment.objective.loss(self.model, batch)
        if not loss.isfinite():
            raise TaskError(f"The loss became {loss.item()} at step {self.global_step}. Check the data.")
        self._losses.append(loss.item())
        self.report(self.global_step + 1, self.steps, self._losses[-1], self._score)
        return loss

    def on_train_epoch_end(self) -> None:
        objective, patience = self.experiment.objective, self.experiment.recipe.patience
        metrics = evaluate(self.model, objective, self.experiment.validation)
        loss, self._losses, self._score = (
            sum(self._losses) / len(self._losses),
            [],
            metrics[objective.headline],
        )
        self.history.append({"train_loss": loss, **_prefixed("validation", metrics)})
        self.report(self.global_step, self.steps, loss, self._score)
        if not self.best_metrics or objective.rank(metrics) > objective.rank(self.best_metrics):
            self.best_epoch, self.best_metrics = len(self.history), metrics
            self.best_weights = copy.deepcopy(self.model.state_dict())
        elif patience is not None and len(self.history) - self.best_epoch >= patience:
            self.trainer.should_stop = True


def _prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


def fit(
    experiment: Experiment, report: Callable[[int, int, float, float | None], None] = lambda *_: None
) -> Fit:
    """Leaves the model with its best weights. `report` gets the step, the steps in all, the loss
    and the validation score."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    model, learner = experiment.model, _Learner(experiment, report)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")  # Advice to us, not to the user.
        warnings.filterwarnings("ignore", message=".*LeafSpec")
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=experiment.recipe.epochs,
            gradient_clip_val=experiment.recipe.gradient_clip,
            barebones=True,
        )
        # Lightning would take a plain list of batches for a list of loaders.
        trainer.fit(learner, _Loader(experiment.train))
    model.load_state_dict(learner.best_weights)
    model.eval()
    metrics = {
        **_prefixed("test", evaluate(model, experiment.objective, experiment.test)),
        **_prefixed("validation", learner.best_metrics),
        **experiment.extra_metrics(model),
    }
    return Fit(metrics, learner.best_epoch, learner.history)


class _Loader:
    def __init__(self, batches: Any) -> None:
        self.batches = batches

    def __iter__(self) -> Any:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)
