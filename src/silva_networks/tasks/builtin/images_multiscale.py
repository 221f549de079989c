"""MNIST with the multiscale equilibrium."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...solvers.config import SolverConfig
from ..catalog import Request
from ..run.constructor import build_family
from ..run.experiment import Experiment, Recipe
from .images import mnist_experiment

_CHANNELS = (24, 32)  # At 7 × 7 and at 4 × 4.
_STATE_GAIN = 0.25


class _FlattenScales(nn.Module):
    def forward(self, states: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([state.flatten(1) for state in states], 1)


def mnist(request: Request) -> Iterator[Experiment]:
    """A strided convolutional stem, the equilibrium, and a perceptron on all its scales."""
    channels = request.model.get("channels", _CHANNELS)
    fine = channels[0]
    stem = nn.Sequential(
        nn.Conv2d(1, fine, 5, stride=2, padding=2),
        nn.BatchNorm2d(fine),
        nn.ReLU(),
        nn.Conv2d(fine, fine, 5, stride=2, padding=2),
        nn.BatchNorm2d(fine),
    )
    layers: OrderedDict[str, Any] = OrderedDict()
    layers["equilibrium"], constructor = build_family(
        request,
        in_channels=1,
        fixed=("stem_stride", "injection_mode"),
        channels=channels,
        expansion=1.0,
        input_stem=stem,
        config=SolverConfig(tol=1e-3, backward_tol=1e-2, derivative_order=1),
    )
    # A state that is small relative to the injection feeds back weakly, so its solve takes few steps.
    for stage in layers["equilibrium"].transition_module.post_fuse:
        nn.init.constant_(stage[-1].weight, _STATE_GAIN).requires_grad_(False)
    features = sum(count * math.ceil(7 / 2**scale) ** 2 for scale, count in enumerate(channels))
    layers["readout"] = nn.Sequential(
        _FlattenScales(),
        nn.Linear(features, 128),
        nn.BatchNorm1d(128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )
    recipe = Recipe(epochs=3, learning_rate=5e-3, weight_decay=0.05)
    yield mnist_experiment(request, nn.Sequential(layers), constructor, recipe, batch_size=64)
