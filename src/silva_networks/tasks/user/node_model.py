"""The model for a user's graph, its loss, and the baseline that uses only the edges."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...families.registry import find_family
from ...operators.graph import SILVAGraph
from ..builtin.nodes import consistent_loss
from .examples import Examples
from .features import Inputs
from .scoring import TargetObjective, usual_value
from .target import Target

_HOPS = 2  # Before the equilibrium, as part of its injection.
_MOST_SHOWN = 0.7


def bare_parts(family: str) -> dict[str, Any]:
    """`NodeModel` has its own layers at both ends, and more linear layers in a row would only train worse."""
    arguments = inspect.signature(find_family(family).load()).parameters
    return {name: nn.Identity() for name in ("source", "input_projection", "readout") if name in arguments}


def _marked(answers: Tensor, width: int) -> Tensor:
    """Classes as indicators, or numbers as they are; and then a 1, which tells them from no answer."""
    rows = answers[:, None] if answers.is_floating_point() else F.one_hot(answers, width).float()
    return F.pad(rows, (0, 1), value=1.0)


class NodeModel(nn.Module):
    """The outputs of the chosen `nodes`, given the `answers` of the nodes `known`.

    A node's own features, its neighbours' mean and the equilibrium have separate weights, so that it can
    learn whether linked nodes are alike, opposite or unrelated.
    """

    def __init__(self, inputs: Inputs, target: Target, equilibrium: Any, column_dropout: float = 0.0) -> None:
        super().__init__()
        width = equilibrium.state_dim
        self.inputs, self.equilibrium = inputs, equilibrium
        self.encoder = nn.Linear(inputs.width + 1, 2 * width)
        self.answers = nn.Linear(target.width + 1, width, bias=False)
        self.readout = nn.Linear(3 * width, target.width)
        self.column_dropout = nn.Dropout(column_dropout)
        self.dropout = nn.Dropout(0.5 if target.classes else 0.1)

    def forward(
        self, numbers: Tensor, codes: Tensor, graph: SILVAGraph, known: Tensor, answers: Tensor, nodes: Any
    ) -> Tensor:
        by_degree, weight = self.encoder.weight[:, 0], self.encoder.weight[:, 1:]
        weight = weight * self.column_dropout(torch.ones_like(weight[0]))  # Far cheaper than on the inputs.
        hidden = F.linear(self.inputs(numbers, codes), weight, self.encoder.bias)
        own, message = hidden.addr(graph.in_degree().log1p() / 4, by_degree).chunk(2, 1)
        message = message.index_add(0, known, self.answers(_marked(answers, self.readout.out_features)))
        near = graph.normalized("row", self_loops=False)(message)
        for _ in range(_HOPS):
            message = graph.normalized()(message)
        far = self.equilibrium(message, graph)
        return self.readout(self.dropout(torch.cat((own[nodes], near[nodes], far[nodes]), 1).relu()))


class HiddenAnswers(TargetObjective):
    """Each step shows the model some of the training nodes' targets, and asks for the others.

    Args:
        consistency: The weight of the loss that makes two dropout draws agree on the classes of all nodes.
    """

    def __init__(self, target: Target, consistency: float) -> None:
        super().__init__(target)
        if target.classes:
            self.consistency = consistency

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        *inputs, nodes, answers, _, _ = batch
        order = torch.randperm(len(nodes), device=nodes.device)
        count = int(len(nodes) * _MOST_SHOWN * torch.rand(()).sqrt())
        shown, asked = order[:count], order[count:]
        inputs += nodes[shown], answers[shown]
        if not getattr(self, "consistency", 0):
            return super().loss(model, (*inputs, nodes[asked], answers[asked]))
        return consistent_loss(
            lambda: model(*inputs, slice(None)), nodes[asked], answers[asked], self.consistency
        )


def neighbours(examples: Examples, graph: SILVAGraph) -> np.ndarray:
    """For each test node, the vote or the mean of its neighbours in the training set."""
    target, (train, _, test) = examples.target, examples.split
    known = torch.zeros(graph.num_nodes, target.width + 1)
    known[train] = _marked(target.tensor(examples.values[train]), target.width)
    sums, weights = graph(known)[test].split(target.width, 1)
    return np.where(weights[:, 0].numpy() > 0, target.values(sums / weights), usual_value(examples))
