"""How a user's graph is trained: the defaults that follow the data, the loss, and the GCN baseline."""

from __future__ import annotations

import math

import numpy as np
import scipy.optimize
import torch
from torch import Tensor
from torch.nn import functional as F

from ..run.baselines import fit_instead
from ..run.experiment import Experiment, Metrics, Recipe
from .examples import Examples
from .features import Inputs
from .node_model import GCN, PRIOR_MIXTURE, NodeInputs, NodeModel
from .scoring import TargetObjective
from .target import Target

_WORD_COLUMNS = 50  # This many columns that are mostly zero count as a bag of words.
_MOST_SHOWN = 0.7  # Of the training targets, in one step.
_MIXTURE_NODES = 2000  # Enough to fit six weights.
# These keep the mixture near its prior when validation nodes are few. The votes need larger weights.
_MIXTURE_PENALTIES = (2.0, 2.0, 2.0, 0.2, 0.2, 0.2)
_GCN_WEIGHT_DECAYS = (5e-3, 1e-4)


def keep_words_sparse(examples: Examples) -> None:
    """Scale word counts and TF-IDF without centring them. Standardised, a rare word would be an outlier."""
    words = [
        feature
        for feature, parsed in zip(examples.features, examples.columns, strict=True)
        if feature.kind == "number" and feature.fill == 0 and np.nanmin(parsed.values) == 0
    ]
    if len(words) < _WORD_COLUMNS:
        return
    for feature in words:
        if feature.mean > 0:  # Columns of zeros and ones are left as they are already.
            feature.scale = feature.mean + feature.scale**2 / feature.mean  # E[x²]/E[x]: a typical nonzero.
            feature.mean = 0.0


def default_width(target: Target) -> int:
    """The state must have room for the classes."""
    return 32 if target.width <= 16 else 64


def default_input_dropout(inputs: Inputs, known: int) -> float:
    """More features for each known target need more dropout."""
    return round(min(0.6, inputs.width / known / 2), 1)


def default_recipe(inputs: Inputs, known: int) -> Recipe:
    """Fewer known targets need more weight decay, unless there are no features to overfit."""
    weight_decay = min(1e-2, 12 / known**1.5) if inputs.width else 1e-5
    return Recipe(epochs=120, learning_rate=0.02, weight_decay=weight_decay, coupled_decay=True)


def default_consistency(inputs: Inputs, known: int, num_nodes: int) -> float:
    """Nodes without a target are worth learning from if they have features and are the large majority."""
    return float(inputs.width > 0 and known < num_nodes / 3)


class NodeObjective(TargetObjective):
    """Trains each head of a `NodeModel` on the training nodes, and fits their mixture on validation nodes.

    Each step shows the model some of the training targets and asks for the others. A training batch is the
    `NodeInputs`, the validation nodes and their targets.

    Args:
        consistency: For classes, the weight of a loss that pulls each head, under dropout, toward the
            mixture's sharpened prediction at all nodes.
    """

    def __init__(self, target: Target, consistency: float) -> None:
        super().__init__(target)
        if target.classes:  # Only then is it a setting.
            self.consistency = consistency

    def loss(self, model: NodeModel, batch: tuple[NodeInputs, Tensor, Tensor]) -> Tensor:  # type: ignore[override]
        data, validation, validation_answers = batch
        if model.training:  # The report also calls the loss, on the finished model.
            components = _without_dropout(model, data)
            _fit_mixture(model.mixture, components[:, validation], validation_answers)

        order = torch.randperm(len(data.known), device=data.known.device)
        shown, asked = order.tensor_split([int(len(order) * _MOST_SHOWN * torch.rand(()).sqrt())])
        heads = model.heads(data._replace(known=data.known[shown], answers=data.answers[shown]), slice(None))
        errors = [_error(head, data.answers[asked]) for head in heads[:, data.known[asked]]]
        loss = torch.stack(errors).sum()
        if model.training and vars(self).get("consistency"):
            scores = torch.tensordot(model.mixture, components, 1)
            wanted = _pseudo_labels(scores, torch.cat((data.answers, validation_answers)))
            disagreement = (heads.mT.contiguous().softmax(1) - wanted).square().sum()
            loss = loss + self.consistency * disagreement / data.graph.num_nodes
        return loss


def _error(outputs: Tensor, answers: Tensor) -> Tensor:
    if answers.is_floating_point():
        return F.mse_loss(outputs[:, 0], answers)
    return F.cross_entropy(outputs, answers)


@torch.no_grad()
def _without_dropout(model: NodeModel, data: NodeInputs) -> Tensor:
    components = model.eval().components(data, slice(None))
    model.train()
    return components


def _fit_mixture(mixture: Tensor, components: Tensor, answers: Tensor) -> None:
    """Improve the nonnegative `mixture` in place. The problem is convex and changes little between steps."""
    stride = math.ceil(len(answers) / _MIXTURE_NODES)
    components = components[:, ::stride].cpu().double()
    answers = answers[::stride].cpu()
    answers = answers.double() if answers.is_floating_point() else answers
    prior = components.new_tensor(PRIOR_MIXTURE)
    penalties = components.new_tensor(_MIXTURE_PENALTIES)

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(point, requires_grad=True)
        value = len(answers) * _error(torch.tensordot(weights, components, 1), answers)
        value = value + penalties @ (weights - prior).square()
        return value.item(), torch.autograd.grad(value, weights)[0].numpy()

    bounds = scipy.optimize.Bounds(0, np.inf)
    result = scipy.optimize.minimize(
        value_and_gradient, mixture.tolist(), jac=True, bounds=bounds, options={"maxiter": 4}
    )
    mixture.copy_(torch.from_numpy(result.x))


def _pseudo_labels(scores: Tensor, labels: Tensor) -> Tensor:
    """Sharpened class probabilities, shaped (classes, nodes), in which softmax over few classes is faster.

    They are rescaled to the class shares of `labels`; otherwise common classes swallow the rare ones.
    """
    probabilities = (2 * scores.T.contiguous()).softmax(0)
    counts = labels.bincount(minlength=len(probabilities)) + 3
    return F.normalize(F.normalize(probabilities, p=1) * counts[:, None], p=1, dim=0)


def gcn_baseline(experiment: Experiment, examples: Examples, data: NodeInputs) -> Metrics:
    """The test score of a two-layer GCN, with its epoch and weight decay chosen on the validation nodes."""
    target = examples.target
    objective = TargetObjective(target)
    results = [
        fit_instead(
            experiment,
            GCN(Inputs(examples.features), target, default_width(target), data),
            objective=objective,
            recipe=Recipe(200, 0.02, weight_decay, "constant", patience=40, coupled_decay=True),
            train=[(data, data.known, data.answers)],
        )
        for weight_decay in _GCN_WEIGHT_DECAYS
    ]
    metric = objective.headline
    choose = max if objective.higher_is_better else min
    best = choose(results, key=lambda metrics: metrics[f"validation_{metric}"])
    return {f"gcn_test_{metric}": best[f"test_{metric}"]}
