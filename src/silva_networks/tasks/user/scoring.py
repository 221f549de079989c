"""What tables and graphs share in training: the loss, the baselines, the picture and the test predictions."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch.nn import functional as F

from ..reports.pictures import Confusion, Parity
from ..run.experiment import Metrics, Objective
from .examples import Examples
from .target import Target

_LINEAR_CELLS = 5_000_000  # More training data than this hardly changes a linear fit.


class TargetObjective(Objective):
    """Cross-entropy; or squared error, reported in the target's units."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = target
        if not target.classes:
            self.headline = "rmse"
            self.higher_is_better = False

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        outputs, truth = self.predict(model, batch)
        return F.cross_entropy(outputs, truth) if self._target.classes else F.mse_loss(outputs[:, 0], truth)

    def scores(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        if self._target.classes:
            return super().scores(model, batch)
        outputs, truth = self.predict(model, batch)
        errors = outputs[:, 0] - truth
        return {"squared": errors.square(), "absolute": errors.abs()}

    def summarise(self, means: Metrics) -> Metrics:
        if self._target.classes:
            return means
        scale = self._target.scale
        return {"rmse": scale * math.sqrt(means["squared"]), "mae": scale * means["absolute"]}


def score(examples: Examples, rows: np.ndarray, predicted: np.ndarray) -> float:
    """The accuracy, or the root mean squared error."""
    errors = predicted - examples.values[rows]
    return float(np.mean(errors == 0) if examples.target.classes else np.sqrt(np.mean(errors**2)))


def usual_value(examples: Examples) -> float:
    """The commonest class, or the mean, in training."""
    known = examples.values[examples.split.train]
    return float(np.bincount(known.astype(int)).argmax() if examples.target.classes else known.mean())


def baselines(examples: Examples, numbers: Tensor, codes: Tensor, **others: np.ndarray) -> Metrics:
    """The test scores of a constant, of a linear model of the same inputs, and of `others`' predictions."""
    test = examples.split.test
    classifies = bool(examples.target.classes)
    predictions = {"majority" if classifies else "mean": np.full(len(test), usual_value(examples)), **others}
    if examples.features:
        predictions["linear"] = _linear(examples, numbers.numpy(), codes.numpy())
    metric = "accuracy" if classifies else "rmse"
    return {f"{name}_test_{metric}": score(examples, test, values) for name, values in predictions.items()}


def _linear(examples: Examples, numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Logistic or ridge regression, with its penalty chosen on the validation rows."""
    from scipy import sparse
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.preprocessing import OneHotEncoder

    sizes = [len(feature.categories) + 1 for feature in examples.features if feature.kind == "category"]

    def inputs(rows: np.ndarray) -> Any:
        if not sizes:
            return numbers[rows].astype(float)
        indicators = OneHotEncoder(categories=[range(size) for size in sizes]).fit_transform(codes[rows])
        return sparse.hstack((sparse.csr_array(numbers[rows]), indicators), "csr")

    train, validation, test = examples.split
    limit = max(10_000, _LINEAR_CELLS // (numbers.shape[1] + len(sizes) + examples.target.width**2))
    if len(train) > limit:
        train = np.random.default_rng(0).choice(train, limit, replace=False)
    x = inputs(train)
    y = examples.values[train]
    if y.min() == y.max():
        return np.full(len(test), y[0])
    classifies = bool(examples.target.classes)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        models = [
            (LogisticRegression(C=1 / penalty, max_iter=200) if classifies else Ridge(penalty)).fit(x, y)
            for penalty in (1.0, 30.0, 0.03)
        ]
    choose = max if classifies else min
    best = choose(models, key=lambda model: score(examples, validation, model.predict(inputs(validation))))
    return best.predict(inputs(test))


def class_scores(target: Target, truth: np.ndarray, outputs: Tensor) -> Metrics:
    """The recall of each class in `truth`, and for two classes the area under the ROC curve."""
    from sklearn.metrics import roc_auc_score

    if not target.classes:
        return {}
    truth = truth.astype(int)
    recalls = pd.Series(target.values(outputs) == truth).groupby(truth).mean()
    scores = {f"test_recall[{target.classes[index]}]": recall for index, recall in recalls.items()}
    if len(target.classes) == len(recalls) == 2:
        scores["test_auc"] = float(roc_auc_score(truth, outputs[:, 1] - outputs[:, 0]))
    return scores


def picture(examples: Examples, outputs: Tensor) -> list[Any]:
    """A confusion matrix or a parity plot of the model's `outputs` on the test rows."""
    target = examples.target
    truth = examples.values[examples.split.test]
    if target.classes:
        return [Confusion("Test set", truth.astype(int), target.values(outputs), target.classes)]
    return [Parity("Test set", truth, target.values(outputs), target.name)]


def beside_truth(examples: Examples, predictions: pd.DataFrame) -> pd.DataFrame:
    """The test rows' predictions, with the true values after their first column."""
    truth = examples.target.shown(examples.values[examples.split.test])
    predictions.insert(1, "true", truth, allow_duplicates=True)
    return predictions
