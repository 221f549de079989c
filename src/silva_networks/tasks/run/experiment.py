"""What a task hands to training: a model, its batches, a loss with metrics, and a recipe."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import torch
from annotated_types import Ge, Gt, Lt
from torch import Tensor, nn
from torch.nn import functional as F

from ..catalog import TASKS, Count, Request, TaskError

Metrics = dict[str, float]

_Positive = Annotated[float, Gt(0)]
_NonNegative = Annotated[float, Ge(0)]

_SPLIT_STRIDE = 0x9E3779B9  # Between the splits' seeds, so that runs with adjacent seeds share none.


@dataclass(frozen=True)
class Recipe:
    """AdamW's settings.

    Attributes:
        patience: Stop after this many epochs without a better validation score.
        coupled_decay: Add the weight decay to the gradient, as Adam does.
        gradient_clip: The largest norm of all gradients together.
    """

    epochs: Count
    learning_rate: _Positive
    weight_decay: _NonNegative = 0.0
    schedule: Literal["one_cycle", "constant"] = "one_cycle"
    patience: Count | None = None
    coupled_decay: bool = False
    gradient_clip: _Positive | None = None


_LOSS_SETTINGS = {
    "label_smoothing": Annotated[float, Ge(0), Lt(1)],
    **dict.fromkeys(("jacobian_weight", "physics_weight", "consistency", "radius"), _NonNegative),
}
TRAINING_SETTINGS = get_type_hints(Recipe, include_extras=True) | {"batch_size": Count} | _LOSS_SETTINGS


class Objective:
    """A loss and its metrics. This one classifies batches of (*inputs, labels); tasks subclass it.

    Attributes:
        headline: The metric that is reported first, and that the best epoch is chosen by.
        higher_is_better: For the headline.
    """

    headline = "accuracy"
    higher_is_better = True

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing

    def settings(self) -> dict[str, float]:
        """The numbers in this loss that a user may set."""
        smooths = type(self).loss is Objective.loss  # A subclass's own loss ignores `label_smoothing`.
        names = [name for name in _LOSS_SETTINGS if smooths or name != "label_smoothing"]
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def predict(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """The model's output and the target."""
        return model(*batch[:-1]), batch[-1]

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """A mean over the batch, so that processes can share one."""
        return F.cross_entropy(*self.predict(model, batch), label_smoothing=self.label_smoothing)

    def scores(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """For each metric, one value per item of the batch."""
        logits, labels = self.predict(model, batch)
        return {
            "accuracy": logits.argmax(-1) == labels,
            "loss": F.cross_entropy(logits, labels, reduction="none"),
        }

    def summarise(self, means: Metrics) -> Metrics:
        """The metrics, from the means of `scores` over a whole split."""
        return means


class Batches:
    """Slices of tensors held in memory. A `DataLoader` would fetch and collate row by row.

    A random `transform` must draw from torch's global generator and keep no state of its own, or a
    resumed run would differ from an unbroken one.

    Args:
        *tensors: Each with one row per sample.
        size: The most rows in a batch. An epoch's batches differ in size by at most one row.
        shuffle: Whether each epoch has an order of its own.
        transform: Makes a batch from the tensors' rows; by default the batch is their tuple.
    """

    def __init__(
        self, *tensors: Tensor, size: int, shuffle: bool = False, transform: Callable[..., Any] | None = None
    ) -> None:
        self.tensors = tensors
        self.size = size
        self.shuffle = shuffle
        self.transform = transform

    def __len__(self) -> int:
        return math.ceil(len(self.tensors[0]) / self.size)

    def __iter__(self) -> Iterator[Any]:
        return map(self.take, self.batch_rows())

    def batch_rows(self, generator: torch.Generator | None = None) -> Sequence[Tensor]:
        """The rows of each batch of one epoch."""
        count = len(self.tensors[0])
        order = torch.randperm(count, generator=generator) if self.shuffle else torch.arange(count)
        return order.tensor_split(len(self))

    def take(self, rows: Tensor) -> Any:
        """The batch of these `rows`."""
        batch = tuple(tensor.index_select(0, rows) for tensor in self.tensors)
        return self.transform(*batch) if self.transform else batch


@dataclass
class Experiment:
    """One model on one split. `extra_metrics`, `files` and `pictures` get the selected model, on the CPU.

    Attributes:
        constructor: How the equilibrium was built, from `build_family`.
        data: `source`, `split` and `preprocessing`, for the run's record.
        extra_metrics: Further results. A baseline's is named `<baseline>_test_<metric>`.
        files: Further files for the run folder, by name.
        pictures: For the report. Without them, a classifier gets its confusion matrix.
        notes: Lines for the user, shown before training.
        headline: The test metric that sums the run up, if it is not the objective's.
        select_by: Which epoch is kept. `metric`: the best on validation by the objective's headline, with
            ties broken by the loss. `loss`: the lowest validation `loss`, where the objective reports one.
    """

    model: nn.Module
    constructor: dict[str, Any]
    objective: Objective
    recipe: Recipe
    train: Batches | list[Any]
    validation: Batches | list[Any]
    test: Batches | list[Any]
    data: Mapping[str, Any]
    extra_metrics: Callable[[nn.Module], Metrics] = field(default=lambda _: {})
    files: Callable[[nn.Module], dict[str, bytes]] = field(default=lambda _: {})
    pictures: Callable[[nn.Module], Sequence[Any]] | None = None
    notes: Sequence[str] = ()
    headline: str | None = None
    select_by: Literal["metric", "loss"] = "metric"

    def rank(self, metrics: Metrics) -> list[float]:
        """A sort key for an epoch's validation metrics: the highest is kept, and NaN is the lowest."""
        score = metrics[self.objective.headline]
        keys = [score if self.objective.higher_is_better else -score, -metrics.get("loss", 0)]
        if self.select_by == "loss" and "loss" in metrics:
            del keys[0]
        return [-math.inf if math.isnan(key) else key for key in keys]


def describe_data(
    source: Path | str, sizes: Iterable[Any], rule: str, **preprocessing: Any
) -> dict[str, Any]:
    """An experiment's `data`. `sizes` count or describe the training, validation and test sets."""
    return {
        "source": source.absolute() if isinstance(source, Path) else source,
        "split": dict(zip(("train", "validation", "test"), sizes, strict=True), rule=rule),
        "preprocessing": preprocessing,
    }


def experiments(request: Request) -> Iterator[Experiment]:
    """One experiment for each of the task's splits, with the user's training settings.

    Each is seeded afresh, so it is the same whether or not those before it were trained.
    """
    torch.manual_seed(request.seed)
    task = TASKS[request.task].load(request.family)
    for built, experiment in enumerate(task(request), 1):
        for name, value in request.training.items():
            _apply_setting(experiment, name, value, f"{request.task} with {request.family}")
        yield experiment
        torch.manual_seed((request.seed + built * _SPLIT_STRIDE) % 2**32)


def _apply_setting(experiment: Experiment, name: str, value: Any, owner: str) -> None:
    if hasattr(experiment.recipe, name):
        experiment.recipe = replace(experiment.recipe, **{name: value})
    elif name in experiment.objective.settings():
        setattr(experiment.objective, name, value)
    elif name != "batch_size":
        raise TaskError(f"{name} cannot be set for {owner}, whose loss has no such term.")
    elif isinstance(experiment.train, Batches):
        experiment.train.size = value
    else:
        raise TaskError(f"batch_size cannot be set for {owner}, which trains on all its data at once.")
