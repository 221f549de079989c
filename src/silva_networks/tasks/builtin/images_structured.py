"""MNIST with the positive-concave, non-Euclidean and convolutional monotone families."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ...families.monotone.layers import SILVAMonotoneConvOperator
from ...solvers.config import SolverConfig
from ..catalog import Request
from ..run.constructor import build_family
from ..run.experiment import Experiment, Objective, Recipe
from .images import mnist_experiment

_RADII = (0.002, 0.005, 0.01)  # In ℓ∞, on pixels from 0 to 1.


class CertifiedObjective(Objective):
    """Trains a non-Euclidean classifier on its worst logits within `radius`, and certifies it."""

    def __init__(self, radius: float) -> None:
        super().__init__()
        self.radius = radius

    def loss(self, model: Any, batch: Any) -> Tensor:
        logits, labels = self.predict(model, batch)
        return F.cross_entropy(logits + self.radius * model.equilibrium.margin_sensitivity()[labels], labels)

    def scores(self, model: Any, batch: Any) -> dict[str, Tensor]:
        scores = super().scores(model, batch)
        radii = model.equilibrium(model.flatten(batch[0]), return_result=True).certified_radius
        return scores | {f"certified_accuracy_{eps}": scores["accuracy"] & (radii > eps) for eps in _RADII}


def _dense(request: Request) -> tuple[nn.Module, dict[str, Any]]:
    model, constructor = build_family(request, in_dim=784, state_dim=256, out_dim=10)
    return nn.Sequential(OrderedDict(flatten=nn.Flatten(), equilibrium=model)), constructor


def _positive_concave(request: Request) -> Experiment:
    recipe = Recipe(epochs=10, learning_rate=5e-3)  # Decay would pull softplus weights up, towards log 2.
    return mnist_experiment(request, *_dense(request), recipe, batch_size=256)


def _non_euclidean(request: Request) -> Experiment:
    recipe = Recipe(epochs=15, learning_rate=5e-3)
    experiment = mnist_experiment(request, *_dense(request), recipe, batch_size=256)
    return replace(experiment, objective=CertifiedObjective(radius=0.002))


def _convolutional(request: Request) -> Experiment:
    channels = request.model.get("state_dim", 32)
    grid = 8
    model, constructor = build_family(
        request,
        in_dim=1,
        state_dim=channels,
        out_dim=10,
        operator=SILVAMonotoneConvOperator(channels, margin=request.model.get("margin", 1.0)),
        source=nn.Conv2d(1, channels, 7, stride=3),
        readout=nn.Sequential(nn.Flatten(), nn.Linear(channels * grid**2, 10)),
        config=SolverConfig(tol=1e-2),
    )
    recipe = Recipe(epochs=4, learning_rate=5e-3, weight_decay=0.05)
    return mnist_experiment(request, model, constructor, recipe, batch_size=128)


def mnist(request: Request) -> Iterator[Experiment]:
    """MNIST with the request's family, each by a recipe of its own."""
    builders = {"pcdeq": _positive_concave, "nemon": _non_euclidean, "mondeq_conv": _convolutional}
    yield builders[request.family](request)
