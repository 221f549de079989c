"""Directed paths on which only the first node shows the class: a test of reach (Gu et al., 2020)."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from ...operators.graph import SILVAGraph
from ..catalog import Request
from ..run.baselines import majority
from ..run.constructor import build_family
from ..run.experiment import Experiment, Objective, Recipe
from .nodes import NodeClassifier

_CLASSES = 2
_PATHS = 20  # For each class.
_FEATURES = 100
_WIDTH = 8


def chains(request: Request, length: int = 200) -> Iterator[Experiment]:
    """Classify every node of paths of `length` nodes, from 5% of their labels."""
    nodes = torch.arange(_CLASSES * _PATHS * length)
    labels = nodes // (_PATHS * length)
    heads = nodes % length == 0
    x = torch.zeros(len(nodes), _FEATURES)
    x[heads, labels[heads]] = 1
    # As a matrix, the graph is used as given: self-loops would halve what each hop passes on.
    edges = torch.stack((nodes[~heads] - 1, nodes[~heads]))
    shape = (len(nodes), len(nodes))
    graph = SILVAGraph(
        torch.sparse_coo_tensor(edges, torch.ones(edges.shape[1]), shape, check_invariants=True)
    )
    width = request.model.get("state_dim", _WIDTH)
    # Without biases, the class depends only on the signal's sign, however faint the signal has become.
    equilibrium, constructor = build_family(
        request,
        in_dim=_FEATURES,
        state_dim=width,
        out_dim=_CLASSES,
        gamma=0.98,
        source=nn.Linear(_FEATURES, width, bias=False),
        readout=nn.Linear(width, _CLASSES, bias=False),
    )
    parts = torch.randperm(len(nodes)).tensor_split((len(nodes) // 20, 3 * len(nodes) // 20))
    train, validation, test = ([(x, graph, part, labels[part])] for part in parts)
    yield Experiment(
        NodeClassifier(nn.Identity(), equilibrium),
        constructor,
        Objective(),
        Recipe(epochs=60, learning_rate=0.1),
        train,
        validation,
        test,
        {
            "source": f"{_PATHS} generated paths of {length} nodes for each of {_CLASSES} classes",
            "split": dict(zip(("train", "validation", "test"), map(len, parts), strict=True)),
            "preprocessing": {},
        },
        lambda _: majority(labels[parts[0]], labels[parts[2]]),
    )
