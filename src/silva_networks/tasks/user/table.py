"""Predict one column of a table from the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ...solvers.config import SolverConfig
from ..catalog import Request, TaskError
from ..run.constructor import build_family, rebuild_family
from ..run.experiment import Batches, Experiment, Metrics, Recipe
from .cells import Column, listed
from .examples import make_examples, wanted_names
from .features import Feature, Inputs, encode, parse_features
from .options import DataOptions
from .reading import read_table
from .scoring import TargetObjective, baselines, beside_truth, class_scores, picture
from .stored import PREDICTOR, TEST_PREDICTIONS, csv_text, predictor_bytes
from .target import Target
from .values import Reader

_WIDTH = 128
_EVALUATION_ROWS = 2048


class TableModel(nn.Module):
    """Maps numbers (rows, numbers) and category codes (rows, columns) to logits or a standardised value."""

    def __init__(self, inputs: Inputs, equilibrium: nn.Module) -> None:
        super().__init__()
        self.inputs = inputs
        self.equilibrium = equilibrium

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        return self.equilibrium(self.inputs(numbers, codes))


@torch.no_grad()
def _outputs(model: nn.Module, numbers: Tensor, codes: Tensor) -> Tensor:
    return torch.cat([model(*batch) for batch in Batches(numbers, codes, size=_EVALUATION_ROWS)])


def _labelled(predictions: pd.DataFrame, ids: Column | None, rows: np.ndarray) -> pd.DataFrame:
    name, labels = ("row", rows + 1) if ids is None else (ids.name, ids.cells()[rows])
    predictions.insert(0, name, labels, allow_duplicates=True)
    return predictions


def _recipe(rows: int) -> tuple[Recipe, int]:
    """The recipe and the batch size. The steps grow slowly with the rows, so a large table takes minutes."""
    batch = int(np.clip(2 ** round(np.log2(rows**0.5 * 2)), 32, 1024))
    epochs = int(np.clip(round(400 / rows ** (1 / 3)), 3, 60))
    return Recipe(epochs, learning_rate=1e-2, weight_decay=0.1), batch


def table(request: Request) -> Iterator[Experiment]:
    """The experiment of `silva train table`."""
    assert request.data is not None
    options = request.options
    cells = read_table(request.data, options, wanted_names(options))
    ids = None if options.id is None else cells[options.id]
    examples = make_examples(cells, options, ids)
    features = examples.features
    target = examples.target
    split = examples.split
    if not features:
        reasons = "".join(f" Left out {listed(names)}: {why}." for why, names in examples.left_out.items())
        raise TaskError(f"{cells.source} has no column to learn from beside the target.{reasons}")
    numbers, codes = encode(features, examples.columns, len(cells))
    train, validation, test = (
        (numbers[rows], codes[rows], target.tensor(examples.values[rows])) for rows in split
    )
    inputs = Inputs(features)
    equilibrium, constructor = build_family(
        request,
        in_dim=inputs.width,
        state_dim=_WIDTH,
        out_dim=target.width,
        config=SolverConfig(backward_tol=1e-2),
    )
    recipe, batch_size = _recipe(len(split.train))

    def extra_metrics(model: nn.Module) -> Metrics:
        scores = class_scores(target, examples.values[split.test], _outputs(model, *test[:2]))
        return scores | baselines(examples, numbers, codes)

    def files(model: nn.Module) -> dict[str, bytes]:
        predictions = _labelled(target.frame(_outputs(model, *test[:2])), ids, split.test)
        return {
            PREDICTOR: predictor_bytes(id=ids and ids.name, **examples.stored()),
            f"{TEST_PREDICTIONS}.csv": csv_text(beside_truth(examples, predictions)).encode(),
        }

    yield Experiment(
        TableModel(inputs, equilibrium),
        constructor,
        TargetObjective(target),
        recipe,
        Batches(*train, size=batch_size, shuffle=True),
        Batches(*validation, size=_EVALUATION_ROWS),
        Batches(*test, size=_EVALUATION_ROWS),
        examples.description(),
        extra_metrics=extra_metrics,
        files=files,
        pictures=lambda model: picture(examples, _outputs(model, *test[:2])),
        notes=examples.notes,
        select_by="loss",  # Accuracy on a few dozen rows is too coarse, and would favour the earliest epochs.
    )


class Predictor:
    """A finished run of `table`."""

    def __init__(self, stored: dict[str, Any], constructor: dict[str, Any], folder: Path) -> None:
        self.features = [Feature(**fields) for fields in stored["features"]]
        self.target = Target(**stored["target"])
        self.id = stored["id"]
        self.habits = stored["habits"]
        self.model = TableModel(Inputs(self.features), rebuild_family(constructor))

    def __call__(self, data: Any, options: DataOptions, tell: Callable[[str], None]) -> pd.DataFrame:
        cells = read_table(data, options, [feature.name for feature in self.features])
        for note in cells.notes:
            tell(note)
        columns = parse_features(self.features, Reader(cells, options, self.habits), tell)
        outputs = _outputs(self.model, *encode(self.features, columns, len(cells)))
        return _labelled(self.target.frame(outputs), self.id and cells.find(self.id), np.arange(len(cells)))
