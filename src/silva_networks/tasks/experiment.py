"""What a task hands to the trainer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..families.registry import find_family

Metrics = dict[str, float]


@dataclass(frozen=True)
class Recipe:
    """AdamW's settings.

    Attributes:
        schedule: `one_cycle` or `constant`.
        patience: Stop after this many epochs without a better validation score.
        coupled_decay: Add the weight decay to the gradient, as Adam does.
    """

    epochs: int
    learning_rate: float
    weight_decay: float = 0.0
    schedule: str = "one_cycle"
    patience: int | None = None
    coupled_decay: bool = False
    gradient_clip: float | None = None


class Objective:
    """A loss and its metrics. This one classifies batches of (*inputs, labels)."""

    headline = "accuracy"

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing

    def predict(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """The model's output and the target."""
        return model(*batch[:-1]), batch[-1]

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return F.cross_entropy(*self.predict(model, batch), label_smoothing=self.label_smoothing)

    def scores(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """One value an item for each metric."""
        logits, labels = self.predict(model, batch)
        return {
            "accuracy": logits.argmax(-1) == labels,
            "loss": F.cross_entropy(logits, labels, reduction="none"),
        }

    def summarise(self, means: Metrics) -> Metrics:
        """The metrics, from the means of `scores` over a whole split."""
        return means

    def rank(self, metrics: Metrics) -> tuple[float, ...]:
        """The epoch whose validation metrics rank highest is kept."""
        return metrics["accuracy"], -metrics["loss"]


@dataclass
class Experiment:
    """One model on one split.

    Attributes:
        constructor: How the equilibrium was built, from `build_family`.
        train: Batches, with a length.
        data: `source`, `split` and `preprocessing`, for the run's record.
        extra_metrics: Further results of the selected model, such as a baseline's score.
        files: Further files for the run folder, such as a picture, by name.
    """

    model: nn.Module
    constructor: dict[str, Any]
    objective: Objective
    recipe: Recipe
    train: Iterable[Any]
    validation: Iterable[Any]
    test: Iterable[Any]
    data: Mapping[str, Any]
    extra_metrics: Callable[[nn.Module], Metrics] = field(default=lambda _: {})
    files: Callable[[nn.Module], dict[str, bytes]] = field(default=lambda _: {})


def build_family(family: str, **arguments: Any) -> tuple[nn.Module, dict[str, Any]]:
    """A model, and its constructor with every default filled in."""
    found = find_family(family)
    model_class = found.load()
    bound = inspect.signature(model_class).bind(**arguments)
    bound.apply_defaults()
    return model_class(**arguments), {
        "family": found.key,
        "class": model_class.__name__,
        "arguments": bound.arguments,
    }


class Batches:
    """Slices of tensors held in memory. A `DataLoader` would fetch and collate row by row."""

    def __init__(
        self, *tensors: Tensor, size: int, shuffle: bool = False, transform: Callable[..., Any] | None = None
    ) -> None:
        self.tensors, self.size, self.shuffle, self.transform = tensors, size, shuffle, transform

    def __len__(self) -> int:
        return -(-len(self.tensors[0]) // self.size)

    def __iter__(self) -> Iterator[Any]:
        count = len(self.tensors[0])
        for rows in (torch.randperm(count) if self.shuffle else torch.arange(count)).tensor_split(len(self)):
            batch = tuple(tensor.index_select(0, rows) for tensor in self.tensors)
            yield self.transform(*batch) if self.transform else batch
