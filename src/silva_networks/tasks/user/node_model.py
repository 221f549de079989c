"""The model for a user's graph, and the graph convolutional network that it is compared with."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...families.registry import find_family
from ...operators.graph import SILVAGraph
from ..builtin.nodes import SparseRows
from .features import Inputs
from .target import Target
from .votes import label_votes, marked_targets

Nodes = Tensor | slice

# The prior weights of the joint, own and far heads, and of the three `label_votes`.
PRIOR_MIXTURE = (0.3, 0.2, 0.3, 0.3, 0.3, 0.3)

_HOPS = 2  # Before the equilibrium, as part of its injection.
_TARGET_GAIN = 4  # One known target must be heard beside many features.
_SPARSE_DENSITY = 0.2


class NodeInputs(NamedTuple):
    """All that a model is given about a graph.

    Attributes:
        sparse: The nodes' numbers, if most are zero. `numbers` then has no columns.
        known: The nodes whose targets the model may see.
        answers: Their targets.
        votes: From `label_votes`.
    """

    sparse: SparseRows | None
    numbers: Tensor
    codes: Tensor
    graph: SILVAGraph
    known: Tensor
    answers: Tensor
    votes: Tensor

    @staticmethod
    def of(
        numbers: Tensor, codes: Tensor, graph: SILVAGraph, known: Tensor, answers: Tensor, target: Target
    ) -> NodeInputs:
        """From `encode`'s numbers and codes."""
        votes = label_votes(graph, known, answers, target.width)
        if numbers.count_nonzero() < _SPARSE_DENSITY * numbers.numel():
            return NodeInputs(
                SparseRows.of(numbers), numbers[:, :0].clone(), codes, graph, known, answers, votes
            )
        return NodeInputs(None, numbers, codes, graph, known, answers, votes)


def bare_parts(family: str) -> dict[str, Any]:
    """Identities for a family's own input and output layers, since `NodeModel` brings both."""
    arguments = inspect.signature(find_family(family).load()).parameters
    return {name: nn.Identity() for name in ("source", "input_projection", "readout") if name in arguments}


class _NodeNetwork(nn.Module):
    """The first layer of both models: linear in a node's degree and features."""

    def __init__(self, inputs: Inputs, target: Target, width: int, input_dropout: float) -> None:
        super().__init__()
        self.inputs = inputs
        self.encoder = nn.Linear(1 + inputs.width, width)
        self.input_dropout = nn.Dropout(input_dropout)
        self.dropout = nn.Dropout(0.5 if target.classes else 0.1)

    def encode(self, data: NodeInputs) -> Tensor:
        dense = self.input_dropout(self.inputs(data.numbers, data.codes))
        weight = self.encoder.weight
        first_dense = weight.shape[1] - dense.shape[1]
        hidden = F.linear(dense, weight[:, first_dense:], self.encoder.bias)
        if data.sparse is not None:
            hidden = hidden + data.sparse.times(weight[:, 1:first_dense].T.contiguous(), self.input_dropout)
        return hidden.addr(data.graph.in_degree().log1p() / 4, weight[:, 0])


class NodeModel(_NodeNetwork):
    """A weighted sum of three trained heads and three votes of the known targets.

    The `own` head reads a node's features, and the `far` head the equilibrium. The joint head reads both and
    the neighbours' mean, so it can learn that linked nodes differ. With few targets the most flexible head
    fits the training nodes best whatever the graph is like, so `mixture` is not trained with the rest:
    `NodeObjective` fits it on the validation nodes.
    """

    mixture: Tensor

    def __init__(self, inputs: Inputs, target: Target, equilibrium: Any, input_dropout: float = 0.0) -> None:
        width = equilibrium.state_dim
        super().__init__(inputs, target, 2 * width, input_dropout)
        self.equilibrium = equilibrium
        self.answers = nn.Linear(target.width + 1, width, bias=False)
        self.readout = nn.Linear(3 * width, target.width)
        self.own_readout = nn.Linear(width, target.width)
        self.far_readout = nn.Linear(width, target.width)
        self.mixture = nn.Buffer(torch.tensor(PRIOR_MIXTURE))

    def forward(self, data: NodeInputs, nodes: Nodes = slice(None)) -> Tensor:
        """The class scores or standardised values of `nodes`, shaped (nodes, outputs)."""
        return torch.tensordot(self.mixture, self.components(data, nodes), 1)

    def components(self, data: NodeInputs, nodes: Nodes) -> Tensor:
        """What `mixture` weighs, shaped (6, nodes, outputs)."""
        return torch.cat((self.heads(data, nodes), data.votes[:, nodes]))

    def heads(self, data: NodeInputs, nodes: Nodes) -> Tensor:
        """The joint, own and far heads' outputs, shaped (3, nodes, outputs)."""
        graph = data.graph
        own, message = self.encode(data).chunk(2, 1)
        answers = self.answers(marked_targets(data.answers, self.readout.out_features))
        message = message.index_add(0, data.known, answers, alpha=_TARGET_GAIN)
        near = graph.normalized("row", self_loops=False)(message)
        for _ in range(_HOPS):
            message = graph.normalized()(message)
        far = self.equilibrium(message, graph)
        hidden = self.dropout(torch.cat((own[nodes], near[nodes], far[nodes]), 1).relu())
        own, _, far = hidden.chunk(3, 1)
        return torch.stack((self.readout(hidden), self.own_readout(own), self.far_readout(far)))


def upgrade_weights(model: NodeModel, weights: dict[str, Tensor], *_: Any) -> None:
    """A `load_state_dict` pre-hook. Version 1 had only the joint head, and no gain on known targets."""
    if "mixture" not in weights:
        weights["answers.weight"] = weights["answers.weight"] / _TARGET_GAIN
        weights["mixture"] = torch.eye(len(PRIOR_MIXTURE))[0]
        weights |= {name: value for name, value in model.state_dict().items() if "_readout." in name}


class GCN(_NodeNetwork):
    """Two graph convolutions (Kipf and Welling, 2017). Without features, each node has a learnt vector."""

    def __init__(self, inputs: Inputs, target: Target, width: int, data: NodeInputs) -> None:
        super().__init__(inputs, target, width, input_dropout=0.0 if data.sparse is None else 0.5)
        self.vectors = None if inputs.width else nn.Parameter(0.1 * torch.randn(data.graph.num_nodes, width))
        self.readout = nn.Linear(width, target.width)

    def forward(self, data: NodeInputs, nodes: Nodes) -> Tensor:
        """The class scores or standardised values of `nodes`, shaped (nodes, outputs)."""
        propagate = data.graph.normalized()
        hidden = propagate(self.encode(data) if self.vectors is None else self.vectors)
        return propagate(self.readout(self.dropout(hidden.relu())))[nodes]
