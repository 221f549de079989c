"""Node classification in citation graphs, WebKB's web pages and Wikipedia's Chameleon graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...operators.graph import SILVAGraph
from ..catalog import Request
from ..run.baselines import majority
from ..run.constructor import build_family
from ..run.experiment import Experiment, Metrics, Objective, Recipe
from .graph_data import load_graphs


@dataclass(frozen=True)
class _Setting:
    """Chosen on validation nodes.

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


def _adam(epochs: int, rate: float, decay: float, patience: int | None = None) -> Recipe:
    return Recipe(epochs, rate, decay, "constant" if patience else "one_cycle", patience, coupled_decay=True)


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


class NodeClassifier(nn.Module):
    """The class scores of the chosen `nodes`."""

    def __init__(self, encoder: nn.Module, equilibrium: nn.Module) -> None:
        super().__init__()
        self.encoder, self.equilibrium = encoder, equilibrium

    def forward(self, features: Any, graph: SILVAGraph, nodes: Tensor | slice) -> Tensor:
        return self.equilibrium(self.encoder(features), graph)[nodes]


class _WordEncoder(nn.Module):
    """A layer on sparse word counts, then `hops` graph products: the injection f(X, G)."""

    def __init__(self, words: int, setting: _Setting) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(words, _WIDTH)))
        self.dropout, self.hops = nn.Dropout(setting.dropout), setting.hops

    def forward(self, features: tuple[Tensor, Tensor, Tensor, SILVAGraph]) -> Tensor:
        words, starts, counts, graph = features
        hidden = F.embedding_bag(
            words, self.weight, starts, mode="sum", per_sample_weights=self.dropout(counts)
        )
        for _ in range(self.hops):
            hidden = graph(hidden)
        return self.dropout(hidden.relu())


def consistent_loss(draw: Callable[[], Tensor], nodes: Tensor, labels: Tensor, weight: float) -> Tensor:
    """Cross-entropy at `nodes`, plus the disagreement of two dropout draws of all nodes' class scores with
    their sharpened mean (Feng et al., 2020)."""
    draws = torch.stack([draw().T for _ in range(2)]).log_softmax(1)
    target = F.normalize(draws.detach().exp().mean(0) ** 2, p=1, dim=0)
    disagreement = (draws.exp() - target).square().sum(1).mean()
    return F.nll_loss(draws.mean(0).T[nodes], labels) + weight * disagreement


class _Consistent(Objective):
    def __init__(self, consistency: float) -> None:
        self.consistency = consistency

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        features, graph, nodes, labels = batch
        return consistent_loss(lambda: model(features, graph, slice(None)), nodes, labels, self.consistency)


class _LeastSquares(Objective):
    """Regression on one-hot labels, less a share of each class's frequency: with so few labels,
    shrinkage otherwise favours the common classes."""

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
    """A page's words, weighted by how well they separate the `known` pages' one-hot `labels`; then the
    mean of its neighbours' words, and of those that it links to."""
    sizes, mean, share = labels.sum(0)[:, None], x[known].mean(0), x.mean(0)
    class_means = (labels.T @ x[known] + mean) / (sizes + 1)
    between = (sizes * (class_means - mean) ** 2).sum(0) / len(known)
    words = F.normalize(x * (between / (share * (1 - share) + 0.01) + 0.01) ** 0.3)
    words = F.normalize(words - words.mean(0))
    edges = edges[:, edges[0] != edges[1]]
    graphs = (SILVAGraph(links, len(x)) for links in (_both_ways(edges), edges.flip(0)))
    return torch.cat([words, *(neighbours * g.normalized("row", self_loops=False)(words) for g in graphs)], 1)


def _both_ways(edges: Tensor) -> Tensor:
    return torch.cat((edges, edges.flip(0)), 1).unique(dim=1)


def _word_features(x: Tensor, graph: SILVAGraph) -> tuple[Tensor, Tensor, Tensor, SILVAGraph]:
    rows, words = x.nonzero().T.contiguous()
    return words, torch.searchsorted(rows, torch.arange(len(x))), F.normalize(x, p=1)[rows, words], graph


def _equilibrium(request: Request, setting: _Setting, inputs: int, classes: int) -> tuple[nn.Module, Any]:
    options: dict[str, Any] = {"in_dim": inputs, "state_dim": _WIDTH, "out_dim": classes}
    if request.family == "mignn":
        options["margin"] = 0.9  # A small one makes its solves slow.
    elif request.family != "ignn":
        options["gamma"] = setting.gamma
        if "state_dim" not in request.model:  # Propagation is linear, so it can act on the class scores.
            options |= {"state_dim": classes, "readout": nn.Identity()}
    return build_family(request, **options)


def _baselines(x: Tensor, labels: Tensor, parts: dict[str, Tensor], _model: nn.Module) -> Metrics:
    """The majority class, and logistic regression on each node's own words."""
    from scipy.sparse import csr_matrix
    from sklearn.linear_model import LogisticRegression

    train, test = parts["train"], parts["test"]
    linear = LogisticRegression(max_iter=1000).fit(csr_matrix(x[train].numpy()), labels[train].numpy())
    accuracy = linear.score(x[test].numpy(), labels[test].numpy())
    return {"linear_test_accuracy": float(accuracy), **majority(labels[train], labels[test])}


def classify(request: Request) -> Iterator[Experiment]:
    setting, (data,) = _SETTINGS[request.task], load_graphs(request.data, request.task)
    x, edges, labels = data.x, data.edge_index, data.y
    classes, graph = int(labels.max()) + 1, SILVAGraph(_both_ways(edges), len(x))
    if request.task == "chameleon":  # An article's class shows in those that it links to.
        features: Any = _word_features(x, SILVAGraph(edges.flip(0), len(x)).normalized("row", False))
    elif request.task not in _WEB_PAGES:
        features = _word_features(x, graph.normalized())
    masks = [mask.view(len(x), -1).T for mask in (data.train_mask, data.val_mask, data.test_mask)]
    for split in zip(*masks, strict=True):
        parts = dict(zip(("train", "validation", "test"), (m.nonzero()[:, 0] for m in split), strict=True))
        if request.task in _WEB_PAGES:
            known = F.one_hot(labels[parts["train"]], classes).float()
            features = _page_features(x, edges, parts["train"], known, setting.neighbours)
            encoder: nn.Module = nn.Identity()
            objective: Objective = _LeastSquares(known.mean(0))
            inputs = features.shape[1]
        else:
            encoder, inputs = _WordEncoder(x.shape[1], setting), _WIDTH
            objective = _Consistent(setting.consistency) if setting.consistency else Objective()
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
            # Accuracy on some sixty web pages is too noisy to choose by.
            select_by="loss" if request.task in _WEB_PAGES else "metric",
        )
