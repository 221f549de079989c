"""Graph classification in MUTAG and PROTEINS by ten folds, beside a GIN trained in the same way."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...operators.graph import SILVAGraph
from ...operators.pooling import pool
from ..catalog import Request, TaskError
from ..run.baselines import fit_instead
from ..run.constructor import build_family
from ..run.experiment import Batches, Experiment, Metrics, Objective, Recipe
from .graph_data import load_graphs

_FOLDS, _WIDTH, _LAYERS = 10, 32, 2
_TRAINING = {"mutag": (50, 32), "proteins": (20, 64)}  # Epochs, and graphs in a batch.


def _norm() -> nn.Module:
    return nn.BatchNorm1d(_WIDTH, momentum=0.4)  # An epoch is a few steps, so the statistics must keep up.


class _GraphClassifier(nn.Module):
    """Node features, graph `layers` with skip connections, a sum over each graph, and a small head."""

    def __init__(self, features: int, layers: list[nn.Module], classes: int) -> None:
        super().__init__()
        self.encoder, self.layers = nn.Linear(features, _WIDTH), nn.ModuleList(layers)
        self.norms = nn.ModuleList(_norm() for _ in layers)
        self.head = nn.Sequential(
            _norm(),
            nn.Linear(_WIDTH, _WIDTH),
            nn.ReLU(),
            nn.Dropout(0.3),
            nn.Linear(_WIDTH, classes),
        )

    def forward(self, x: Tensor, graph: SILVAGraph, batch: Tensor) -> Tensor:
        hidden = self.encoder(x)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            hidden = hidden + norm(layer(hidden, graph)).relu()
        return self.head(pool(hidden, batch, "sum"))


class _GinLayer(nn.Module):
    """An MLP of the sum over a node and its neighbours: GIN-0 of Xu et al. (2019)."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), _norm(), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH))

    def forward(self, x: Tensor, graph: SILVAGraph) -> Tensor:
        return self.mlp(graph.affine(x, x))


def _collate(graphs: list[Any]) -> tuple[Tensor, SILVAGraph, Tensor, Tensor]:
    from torch_geometric.data import Batch

    batch = Batch.from_data_list(graphs)
    graph = SILVAGraph(batch.edge_index, batch.num_nodes)
    degrees = graph(torch.ones(batch.num_nodes, 1))  # A normalised graph hides them.
    return torch.cat((batch.x, degrees.log1p()), 1), graph, batch.batch, batch.y


def _batches(graphs: list[Any], size: int) -> Batches:
    def chosen(rows: Tensor) -> tuple[Any, ...]:
        return _collate([graphs[row] for row in rows.tolist()])

    return Batches(torch.arange(len(graphs)), size=size, shuffle=True, transform=chosen)


def _baseline(experiment: Experiment, features: int, classes: int, _model: nn.Module) -> Metrics:
    gin = _GraphClassifier(features, [_GinLayer() for _ in range(_LAYERS)], classes)
    metrics = fit_instead(experiment, gin)
    return {f"gin_{name}": value for name, value in metrics.items() if name.endswith("accuracy")}


def classify(request: Request) -> Iterator[Experiment]:
    graphs, (epochs, batch_size) = load_graphs(request.data, request.task), _TRAINING[request.task]
    if len(graphs) < _FOLDS:
        raise TaskError(f"{_FOLDS} folds need at least {_FOLDS} graphs; {request.data} holds {len(graphs)}.")
    labels = torch.cat([graph.y for graph in graphs])
    features, classes = graphs[0].num_node_features + 1, int(labels.max()) + 1
    # Shuffled, sorted by class and dealt out in turn, so that every fold has the same class shares.
    shuffled = torch.randperm(len(graphs), generator=torch.Generator().manual_seed(0))
    order = shuffled[labels[shuffled].argsort(stable=True)].tolist()
    folds = [[graphs[index] for index in order[fold::_FOLDS]] for fold in range(_FOLDS)]
    for fold in range(_FOLDS):
        test, validation, *rest = folds[fold:] + folds[:fold]
        train = [graph for part in rest for graph in part]
        built = [
            build_family(request, in_dim=_WIDTH, state_dim=_WIDTH, out_dim=_WIDTH) for _ in range(_LAYERS)
        ]
        experiment = Experiment(
            _GraphClassifier(features, [layer for layer, _ in built], classes),
            built[0][1],
            Objective(),
            Recipe(epochs, learning_rate=0.01, weight_decay=0.01),
            _batches(train, batch_size),
            [_collate(validation)],
            [_collate(test)],
            {
                "source": request.data and request.data.absolute(),
                "split": {
                    "train": len(train),
                    "validation": len(validation),
                    "test": len(test),
                    "rule": f"{_FOLDS} stratified folds, seed 0; each tests once, and the next validates",
                },
                "preprocessing": {"features": "one-hot node labels and log(1 + degree)"},
            },
        )
        experiment.extra_metrics = partial(_baseline, experiment, features, classes)
        yield experiment
