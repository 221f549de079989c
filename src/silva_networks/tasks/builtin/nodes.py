"""Node classification in citation graphs, WebKB's web pages and Wikipedia's Chameleon graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...operators.graph import SILVAGraph
from ..catalog import Request
from ..run.baselines import majority
from ..run.constructor import build_family
from ..run.experiment import Experiment, Metrics, Objective, Recipe
from .graph_data import load_graph


@dataclass(frozen=True)
class _Setting:
    """One task's hyperparameters, chosen on validation nodes.

    Attributes:
        gamma: For EIGNN and MGNNI.
        hops: Graph products in the encoder.
        consistency: The weight of the loss on unlabelled nodes.
        neighbours: The weight of the neighbours' words in a web page's features.
    """

    recipe: Recipe
    gamma: float
    dropout: float = 0.0
    hops: int = 0
    consistency: float = 0.0
    neighbours: float = 0.0


def _adam(epochs: int, learning_rate: float, weight_decay: float, patience: int | None = None) -> Recipe:
    schedule: Any = "constant" if patience else "one_cycle"
    return Recipe(epochs, learning_rate, weight_decay, schedule, patience, coupled_decay=True)


_SETTINGS = {
    "cora": _Setting(_adam(200, 0.03, 2e-4, 60), 0.5, dropout=0.5, hops=4, consistency=1.0),
    "citeseer": _Setting(_adam(200, 0.03, 2e-4, 60), 0.5, dropout=0.5, hops=3, consistency=1.0),
    "chameleon": _Setting(_adam(120, 0.02, 0, 30), 0.5, dropout=0.3, hops=1),
    "texas": _Setting(_adam(100, 0.1, 1e-3), 0.1, neighbours=0.3),
    "wisconsin": _Setting(_adam(100, 0.1, 1e-3), 0.1, neighbours=0.3),
    "cornell": _Setting(_adam(100, 0.1, 1e-3), 0.1, neighbours=0.2),
}
_WEB_PAGES = ("texas", "wisconsin", "cornell")
_WIDTH = 32


class SparseRows(NamedTuple):
    """A matrix in CSR form. `embedding_bag` multiplies it, and lets dropout act on the nonzeros alone."""

    columns: Tensor
    starts: Tensor
    values: Tensor

    @staticmethod
    def of(dense: Tensor) -> SparseRows:
        """From a dense matrix."""
        rows, columns = dense.nonzero().T.contiguous()
        return SparseRows(columns, torch.searchsorted(rows, torch.arange(len(dense))), dense[rows, columns])

    def times(self, weight: Tensor, dropout: nn.Module) -> Tensor:
        """dropout(self) @ weight."""
        values = dropout(self.values)
        return F.embedding_bag(self.columns, weight, self.starts, mode="sum", per_sample_weights=values)


class NodeClassifier(nn.Module):
    """The class scores of the chosen `nodes`."""

    def __init__(self, encoder: nn.Module, equilibrium: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.equilibrium = equilibrium

    def forward(self, features: Any, graph: SILVAGraph, nodes: Tensor | slice) -> Tensor:
        return self.equilibrium(self.encoder(features), graph)[nodes]


class _WordEncoder(nn.Module):
    """A layer on sparse word counts, then `hops` graph products: the injection f(X, G)."""

    def __init__(self, words: int, setting: _Setting) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(words, _WIDTH)))
        self.dropout = nn.Dropout(setting.dropout)
        self.hops = setting.hops

    def forward(self, features: tuple[SparseRows, SILVAGraph]) -> Tensor:
        words, graph = features
        hidden = words.times(self.weight, self.dropout)
        for _ in range(self.hops):
            hidden = graph(hidden)
        return self.dropout(hidden.relu())


class _ConsistencyObjective(Objective):
    """Cross-entropy, plus a penalty on two dropout passes that disagree at any node (Feng et al., 2020)."""

    def __init__(self, consistency: float) -> None:
        self.consistency = consistency

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        features, graph, nodes, labels = batch
        passes = torch.stack([model(features, graph, slice(None)).T for _ in range(2)]).log_softmax(1)
        sharpened_mean = F.normalize(passes.detach().exp().mean(0) ** 2, p=1, dim=0)
        disagreement = (passes.exp() - sharpened_mean).square().sum(1).mean()
        return F.nll_loss(passes.mean(0).T[nodes], labels) + self.consistency * disagreement


class _LeastSquares(Objective):
    """Regression on one-hot labels.

    With few labels, weight decay favours the common classes, so each class's target is lowered by a share
    of its frequency.
    """

    def __init__(self, frequencies: Tensor) -> None:
        self.offsets = 0.2 * frequencies

    def _errors(self, scores: Tensor, labels: Tensor) -> Tensor:
        return (scores + self.offsets.to(scores) - F.one_hot(labels, len(self.offsets))).square().sum(1) / 2

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self._errors(*self.predict(model, batch)).mean()

    def scores(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        scores, labels = self.predict(model, batch)
        return {"accuracy": scores.argmax(1) == labels, "loss": self._errors(scores, labels)}


def _page_features(x: Tensor, edges: Tensor, known: Tensor, labels: Tensor, neighbours: float) -> Tensor:
    """A page's words, its neighbours' mean words, and the mean words of the pages that it links to.

    Each word is weighted by how well it separates the one-hot `labels` of the `known` pages.
    """
    class_sizes = labels.sum(0)[:, None]
    mean = x[known].mean(0)
    class_means = (labels.T @ x[known] + mean) / (class_sizes + 1)
    between_classes = (class_sizes * (class_means - mean) ** 2).sum(0) / len(known)
    frequency = x.mean(0)
    variance = frequency * (1 - frequency) + 0.01
    words = F.normalize(x * (between_classes / variance + 0.01) ** 0.3)
    words = F.normalize(words - words.mean(0))
    edges = edges[:, edges[0] != edges[1]]
    graphs = (SILVAGraph(links, len(x)) for links in (_both_ways(edges), edges.flip(0)))
    return torch.cat([words, *(neighbours * g.normalized("row", self_loops=False)(words) for g in graphs)], 1)


def _both_ways(edges: Tensor) -> Tensor:
    return torch.cat((edges, edges.flip(0)), 1).unique(dim=1)


def _word_features(task: str, x: Tensor, edges: Tensor, graph: SILVAGraph) -> tuple[SparseRows, SILVAGraph]:
    """Each node's word frequencies, and the graph that `_WordEncoder` smooths them over."""
    words = SparseRows.of(F.normalize(x, p=1))
    if task == "chameleon":  # An article's class shows in the articles that it links to.
        return words, SILVAGraph(edges.flip(0), len(x)).normalized("row", self_loops=False)
    return words, graph.normalized()


def _equilibrium(request: Request, setting: _Setting, inputs: int, classes: int) -> tuple[nn.Module, Any]:
    options: dict[str, Any] = {"in_dim": inputs, "state_dim": _WIDTH, "out_dim": classes}
    if request.family == "mignn":
        options["margin"] = 0.9  # A small margin makes its solves slow.
    elif request.family != "ignn":
        options["gamma"] = setting.gamma
        if "state_dim" not in request.model:  # Propagation is linear, so it can act on the class scores.
            options |= {"state_dim": classes, "readout": nn.Identity()}
    return build_family(request, **options)


def _baselines(x: Tensor, labels: Tensor, parts: dict[str, Tensor], _model: nn.Module) -> Metrics:
    """The majority class, and logistic regression on each node's own words."""
    from scipy.sparse import csr_matrix
    from sklearn.linear_model import LogisticRegression

    train = parts["train"]
    test = parts["test"]
    linear = LogisticRegression(max_iter=1000).fit(csr_matrix(x[train].numpy()), labels[train].numpy())
    accuracy = linear.score(x[test].numpy(), labels[test].numpy())
    return {"linear_test_accuracy": float(accuracy), **majority(labels[train], labels[test])}


def classify(request: Request) -> Iterator[Experiment]:
    """One experiment for each of the data set's public splits."""
    setting = _SETTINGS[request.task]
    data = load_graph(request.data, request.task)
    x = data.x
    labels = data.y
    classes = int(labels.max()) + 1
    graph = SILVAGraph(_both_ways(data.edge_index), len(x))
    web_pages = request.task in _WEB_PAGES
    features: Any = None if web_pages else _word_features(request.task, x, data.edge_index, graph)
    masks = [mask.view(len(x), -1).T for mask in (data.train_mask, data.val_mask, data.test_mask)]
    for split in zip(*masks, strict=True):
        parts = dict(zip(("train", "validation", "test"), (m.nonzero()[:, 0] for m in split), strict=True))
        if web_pages:
            known = F.one_hot(labels[parts["train"]], classes).float()
            features = _page_features(x, data.edge_index, parts["train"], known, setting.neighbours)
            encoder: nn.Module = nn.Identity()
            objective: Objective = _LeastSquares(known.mean(0))
            inputs = features.shape[1]
        else:
            encoder = _WordEncoder(x.shape[1], setting)
            objective = _ConsistencyObjective(setting.consistency) if setting.consistency else Objective()
            inputs = _WIDTH
        equilibrium, constructor = _equilibrium(request, setting, inputs, classes)
        train, validation, test = ([(features, graph, nodes, labels[nodes])] for nodes in parts.values())
        yield Experiment(
            NodeClassifier(encoder, equilibrium),
            constructor,
            objective,
            setting.recipe,
            train,
            validation,
            test,
            {
                "source": request.data and request.data.absolute(),
                "split": {name: len(nodes) for name, nodes in parts.items()} | {"splits": len(masks[0])},
                "preprocessing": {k: v for k, v in asdict(setting).items() if k != "recipe"},
            },
            partial(_baselines, x, labels, parts),
            select_by="loss" if web_pages else "metric",  # Accuracy on some sixty pages is too noisy.
        )
