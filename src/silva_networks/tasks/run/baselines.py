"""Plain models for the built-in tasks' results to stand beside."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from .experiment import Experiment, Metrics
from .training import fit


def fit_instead(experiment: Experiment, model: nn.Module, **changes: Any) -> Metrics:
    """The metrics of another model, trained and selected on the experiment's splits."""
    return fit(replace(experiment, model=model, extra_metrics=lambda _: {}, **changes)).metrics


def majority(known: Tensor, labels: Tensor) -> Metrics:
    """The accuracy on `labels` of the class that is commonest in `known`."""
    return {"majority_test_accuracy": float((labels == known.bincount().argmax()).double().mean())}
