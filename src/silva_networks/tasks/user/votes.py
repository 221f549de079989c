"""What the edges and the known targets alone say about each node. Nothing here is trained."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...operators.graph import SILVAGraph
from .examples import Examples
from .scoring import usual_value

_PROPAGATION_HOPS = 12
_PROPAGATION_DECAY = 0.85
_ROUNDS = 6
_SMOOTHING = 0.1


def marked_targets(answers: Tensor, width: int) -> Tensor:
    """One-hot classes or plain numbers, then a column of ones that marks them as known."""
    rows = answers[:, None] if answers.is_floating_point() else F.one_hot(answers, width).float()
    return F.pad(rows, (0, 1), value=1.0)


def _on_all_nodes(graph: SILVAGraph, known: Tensor, answers: Tensor, width: int) -> Tensor:
    return torch.zeros(graph.num_nodes, width + 1).index_copy(0, known, marked_targets(answers, width))


def label_votes(graph: SILVAGraph, known: Tensor, answers: Tensor, width: int) -> Tensor:
    """Three estimates of each node's target, shaped (3, nodes, width) and on the scale of a model's outputs.

    They are the neighbours' vote; label propagation (Zhou et al., 2004); and that again after some rounds in
    which each node follows its neighbours' estimates, which finds communities. All are neutral at a node
    that no known target reaches.
    """
    targets = _on_all_nodes(graph, known, answers, width)
    near_sums, near_weights = graph(targets).split(width, 1)
    propagate = graph.normalized(self_loops=False)
    spread = propagate(targets)
    for _ in range(_PROPAGATION_HOPS):
        spread = propagate(targets + _PROPAGATION_DECAY * spread)
    far_sums, far_weights = spread.split(width, 1)
    fixed = targets[known, :width]
    if answers.is_floating_point():
        far = settled = far_sums / far_weights.clamp_min(1e-12)
        for _ in range(_ROUNDS):
            settled = graph.normalized("row")(settled.index_copy(0, known, fixed))
        return torch.stack((near_sums / (near_weights + 1), far, settled))
    far = settled = _class_shares(far_sums)
    for _ in range(_ROUNDS):
        sharpened = F.normalize(settled**3, p=1)
        settled = _class_shares(propagate(sharpened.index_copy(0, known, fixed)))
    log_shares = ((shares + _SMOOTHING / width).log() for shares in (far, settled))
    return torch.stack((near_sums / (near_weights + 1).sqrt(), *log_shares))


def _class_shares(sums: Tensor) -> Tensor:
    """Each class gets the same total first; otherwise the commonest would win every distant vote."""
    return F.normalize(F.normalize(sums, p=1, dim=0), p=1, dim=1)


def neighbours_baseline(examples: Examples, graph: SILVAGraph) -> np.ndarray:
    """For each test node, the vote or the mean of its neighbours in the training set."""
    target = examples.target
    train, _, test = examples.split
    answers = target.tensor(examples.values[train])
    targets = _on_all_nodes(graph, torch.from_numpy(train), answers, target.width)
    sums, weights = graph(targets)[test].split(target.width, 1)
    return np.where(weights[:, 0].numpy() > 0, target.values(sums / weights), usual_value(examples))
