"""What the tasks on whole graphs share: batches, the network, its recipe and the GIN baseline."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

from ...operators.graph import SILVAGraph
from ...operators.pooling import pool
from ..catalog import Request
from ..run.baselines import fit_instead
from ..run.constructor import build_family
from ..run.experiment import Batches, Experiment, Metrics, Recipe
from .graph_data import graph_of

LAYERS = 2

_WIDTH = 32
_EVALUATION_GRAPHS = 256


class GraphSet:
    """Many graphs, stored as one whose edges stay within each.

    Args:
        graph_of_node: Each node's graph, counted from 0. Nodes may come in any order.
        adjacency: The weight of the edge [source, target].
        numbers: The nodes' features. The log of the degree is appended, since normalising a graph hides it.
        *others: Further tensors with a row for each node.
    """

    def __init__(
        self, graph_of_node: np.ndarray, adjacency: scipy.sparse.csr_array, numbers: Tensor, *others: Tensor
    ) -> None:
        self.adjacency = adjacency
        degrees = torch.from_numpy(adjacency.sum(0)).float()
        self.features = (torch.column_stack((numbers, degrees.log1p())), *others)
        self.sizes = np.bincount(graph_of_node)
        self.nodes = np.split(graph_of_node.argsort(kind="stable"), self.sizes.cumsum()[:-1])

    def collate(self, graphs: Tensor, *targets: Tensor) -> tuple[Any, ...]:
        """The `graphs` as one batch: their nodes' features, their edges, each node's graph, and `targets`."""
        nodes = np.concatenate([self.nodes[graph] for graph in graphs.tolist()])
        batch = torch.repeat_interleave(torch.from_numpy(self.sizes[graphs.numpy()]))
        features = (tensor[nodes] for tensor in self.features)
        return *features, graph_of(self.adjacency[nodes][:, nodes]), batch, *targets

    def training_batches(self, graphs: Tensor, targets: Tensor) -> Batches:
        """Shuffled, and larger for a larger collection."""
        size = 32 if len(graphs) < 500 else 64 if len(graphs) < 5000 else 128
        return Batches(graphs, targets, size=size, shuffle=True, transform=self.collate)

    def evaluation_batches(self, graphs: Tensor, *targets: Tensor) -> list[Any]:
        """In order, and collated once for all epochs."""
        return list(Batches(graphs, *targets, size=_EVALUATION_GRAPHS, transform=self.collate))


def default_recipe(graphs: int) -> Recipe:
    """Fewer training `graphs` get more epochs."""
    epochs = int(np.clip(10 * round(60 / graphs**0.5), 20, 60))
    return Recipe(epochs, learning_rate=0.01, weight_decay=0.01)


def _norm() -> nn.Module:
    return nn.BatchNorm1d(_WIDTH, momentum=0.4)  # An epoch is a few steps, so the statistics must keep up.


class GraphNetwork(nn.Module):
    """A linear encoder, graph `layers` with skip connections, a sum over each graph, and a small head."""

    def __init__(
        self, features: int, layers: Sequence[nn.Module], outputs: int, dropout: float = 0.3
    ) -> None:
        super().__init__()
        self.encoder = nn.Linear(features + 1, _WIDTH)  # `GraphSet` adds the degree.
        self.layers = nn.ModuleList(layers)
        self.norms = nn.ModuleList(_norm() for _ in layers)
        self.head = nn.Sequential(
            _norm(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Dropout(dropout), nn.Linear(_WIDTH, outputs)
        )

    def forward(self, x: Tensor, graph: SILVAGraph, batch: Tensor) -> Tensor:
        """One row for each graph, from the nodes' features `x` and each node's graph `batch`."""
        hidden = self.encoder(x)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            hidden = hidden + norm(layer(hidden, graph)).relu()
        return self.head(pool(hidden, batch, "sum"))


def equilibrium_layers(request: Request) -> tuple[list[nn.Module], dict[str, Any]]:
    """The layers of a `GraphNetwork`, and the constructor that they share."""
    built = [build_family(request, in_dim=_WIDTH, state_dim=_WIDTH, out_dim=_WIDTH) for _ in range(LAYERS)]
    return [layer for layer, _ in built], built[0][1]


class SumInjected(nn.Module):
    """An equilibrium layer, fed by a hidden layer on the sum over each node and its neighbours.

    The families average over neighbours. A sum can also count them, such as an atom's bonds to oxygen.
    """

    def __init__(self, equilibrium: nn.Module) -> None:
        super().__init__()
        self.injection = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), _norm(), nn.ReLU())
        self.equilibrium = equilibrium

    def forward(self, x: Tensor, graph: SILVAGraph) -> Tensor:
        """The nodes' new features, shaped like `x`."""
        return self.equilibrium(self.injection(x + graph(x)), graph)


class _GINLayer(nn.Module):
    """An MLP of the sum over a node and its neighbours: GIN-0 of Xu et al. (2019)."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), _norm(), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH))

    def forward(self, x: Tensor, graph: SILVAGraph) -> Tensor:
        return self.mlp(x + graph(x))


def gin_baseline(experiment: Experiment, network: Callable[[list[nn.Module]], nn.Module]) -> Metrics:
    """The scores of the same `network` with GIN layers, trained and selected in the same way."""
    metrics = fit_instead(experiment, network([_GINLayer() for _ in range(LAYERS)]))
    headline = experiment.objective.headline
    return {f"gin_{name}": value for name, value in metrics.items() if name.endswith(headline)}
