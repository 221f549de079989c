"""Looks at a trained model for its run's report."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ...diagnostics import Diagnosis
from ...diagnostics.watch import watch
from ..run.experiment import Batches, Experiment
from .pictures import Confusion, Picture
from .results import Record
from .run import learning_charts, run_page, solver_charts

T = TypeVar("T")

# These keep a report to about a second, and within the memory that training took.
_DIAGNOSED_SAMPLES = 4
_LARGEST_STATE = 1 << 17
_TEST_SECONDS = 0.5


def report_run(record: Record, experiment: Experiment) -> str:
    """The page for `record`, whose last split is `experiment`, with its selected weights.

    A trained model is worth more than any picture, so a part that fails is left out with a warning.
    """
    omissions: list[str] = []

    def attempt(part: str, make: Callable[[], T], otherwise: T) -> T:
        try:
            return make()
        except Exception as error:
            omissions.append(f"The report lacks {part}: {type(error).__name__}: {error}")
            warnings.warn(omissions[-1], stacklevel=3)
            return otherwise

    nothing: list[Any] = []
    sheets = attempt("its pictures", lambda: [picture.sheet() for picture in _pictures(experiment)], nothing)
    diagnosis = attempt("its diagnosis", lambda: _diagnose(experiment), None)
    learning = attempt("its learning curves", lambda: learning_charts(record), nothing)
    solver = attempt("its solver charts", lambda: solver_charts(record, diagnosis), nothing)
    return attempt(
        "everything",
        lambda: run_page(record, sheets, learning, solver, diagnosis, omissions),
        "<!doctype html><title>Run</title><p>This report could not be made. The results are in run.json.",
    )


@torch.no_grad()
def _pictures(experiment: Experiment) -> Sequence[Picture]:
    if experiment.pictures is not None:
        return experiment.pictures(experiment.model)
    return [_confusion(experiment)] if experiment.objective.headline == "accuracy" else []


def _confusion(experiment: Experiment) -> Confusion:
    """A classifier's confusion matrix, on as much of the test set as `_TEST_SECONDS` allow."""
    true = []
    predicted = []
    deadline = time.monotonic() + _TEST_SECONDS
    for batch in experiment.test:
        scores, labels = experiment.objective.predict(experiment.model, batch)
        true.append(labels)
        predicted.append(scores.argmax(-1))
        if time.monotonic() > deadline:
            break
    title = "Test set" if len(true) == len(experiment.test) else "The start of the test set"
    return Confusion(title, torch.cat(true), torch.cat(predicted))


def _diagnose(experiment: Experiment) -> Diagnosis:
    train = experiment.train
    batch = train.take(train.batch_rows()[0][:_DIAGNOSED_SAMPLES]) if isinstance(train, Batches) else train[0]
    with torch.enable_grad():
        return watch(experiment.objective.loss, (experiment.model, batch), {}, _LARGEST_STATE)
