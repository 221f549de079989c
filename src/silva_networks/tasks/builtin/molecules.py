"""Graph classification in MUTAG and PROTEINS by ten folds, beside a GIN trained in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..catalog import Request, TaskError
from ..run.experiment import Experiment, Metrics, Objective
from .graph_data import check_downloaded
from .tu_format import read_tu
from .whole_graphs import GraphNetwork, GraphSet, default_recipe, equilibrium_layers, gin_baseline

_FOLDS = 10


def _load(root: Path, name: str) -> tuple[GraphSet, int, Tensor]:
    """The graphs, how many features their nodes have, and their classes."""
    files = [f"{name}_{part}.txt" for part in ("A", "graph_indicator", "graph_labels", "node_labels")]
    check_downloaded(root, "TUDataset", name, f"{name}/raw", files)
    data = read_tu(root / name / "raw")
    if not all(np.isfinite(values).all() for values in data.parts.values()):
        raise TaskError(f"{root / name} does not hold the raw files of {name}: some values are not finite.")
    node_labels = torch.from_numpy(data.parts["node_labels"][:, 0]).long()
    x = F.one_hot(node_labels - node_labels.min()).float()
    _, labels = torch.from_numpy(data.parts["graph_labels"][:, 0]).unique(return_inverse=True)
    return GraphSet(data.graph_of_node, data.adjacency, x), x.shape[1], labels


def classify(request: Request) -> Iterator[Experiment]:
    """One experiment for each fold."""
    assert request.data is not None
    graphs, features, labels = _load(request.data, request.task.upper())
    if len(labels) < _FOLDS:
        raise TaskError(f"{_FOLDS} folds need at least {_FOLDS} graphs; {request.data} holds {len(labels)}.")
    network = partial(GraphNetwork, features, outputs=int(labels.max()) + 1)
    # Shuffled, sorted by class and dealt out in turn, so that every fold has the same class shares.
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    order = shuffled[labels[shuffled].argsort(stable=True)]
    folds = [order[fold::_FOLDS] for fold in range(_FOLDS)]
    for fold in range(_FOLDS):
        test, validation, *rest = folds[fold:] + folds[:fold]
        train = torch.cat(rest)
        layers, constructor = equilibrium_layers(request)
        experiment = Experiment(
            network(layers),
            constructor,
            Objective(),
            default_recipe(len(train)),
            graphs.training_batches(train, labels[train]),
            graphs.evaluation_batches(validation, labels[validation]),
            graphs.evaluation_batches(test, labels[test]),
            {
                "source": request.data.absolute(),
                "split": {
                    "train": len(train),
                    "validation": len(validation),
                    "test": len(test),
                    "rule": f"{_FOLDS} stratified folds, seed 0; each tests once, and the next validates",
                },
                "preprocessing": {"features": "one-hot node labels and log(1 + degree)"},
            },
        )
        experiment.extra_metrics = partial(_baseline, experiment, network)
        yield experiment


def _baseline(experiment: Experiment, network: Callable[..., nn.Module], _model: nn.Module) -> Metrics:
    return gin_baseline(experiment, network)
