"""Digit classification: scikit-learn's small set, and MNIST."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .catalog import Request
from .experiment import Batches, Experiment, Objective, Recipe, build_family
from .idx import read_mnist

_WIDTH = 128


class _Velocity(nn.Module):
    """HomoODE's field, with linear layers for its convolutions."""

    def __init__(self, pixels: int) -> None:
        super().__init__()
        self.source = nn.Linear(pixels, _WIDTH)
        self.inner, self.outer = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)

    def forward(self, state: Tensor, condition: Tensor) -> Tensor:
        return F.layer_norm(self.outer(F.gelu(self.inner(state) + self.source(condition))), (_WIDTH,))


def _classifier(family: str, pixels: int) -> tuple[nn.Module, dict[str, Any]]:
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    if family == "silva_layer":
        layers["equilibrium"], constructor = build_family(family, in_dim=pixels, hidden_dim=_WIDTH)
        nn.utils.parametrizations.spectral_norm(layers["equilibrium"].get_submodule("self_term"))
        layers["readout"] = nn.Linear(_WIDTH, 10)
    else:
        sizes = {"in_dim": pixels, "state_dim": _WIDTH, "out_dim": 10}
        options = {"path": "learned", "transition": _Velocity(pixels)} if family == "homoode" else {}
        layers["equilibrium"], constructor = build_family(family, **sizes, **options)
    return nn.Sequential(layers), constructor


def digits(request: Request) -> Iterator[Experiment]:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    pixels, targets = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels).float().view(-1, 1, 8, 8) / 16, torch.tensor(targets)
    rest, test = train_test_split(range(len(targets)), test_size=0.2, stratify=targets, random_state=0)
    train, validation = train_test_split(rest, test_size=0.15, stratify=targets[rest], random_state=0)
    yield Experiment(
        *_classifier(request.family, 64),
        Objective(label_smoothing=0.1),
        Recipe(epochs=25, learning_rate=1e-2, weight_decay=0.05),
        Batches(images[train], labels[train], size=64, shuffle=True),
        [(images[validation], labels[validation])],
        [(images[test], labels[test])],
        {
            "source": "sklearn.datasets.load_digits",
            "split": {
                "train": len(train),
                "validation": len(validation),
                "test": len(test),
                "rule": "stratified, seed 0",
            },
            "preprocessing": {"shape": [1, 8, 8], "divide_by": 16},
        },
    )


def mnist(request: Request) -> Iterator[Experiment]:
    recipe = Recipe(epochs=8, learning_rate=5e-3, weight_decay=0.05)
    yield mnist_experiment(request, *_classifier(request.family, 784), recipe, batch_size=256)


def mnist_experiment(
    request: Request, model: nn.Module, constructor: dict[str, Any], recipe: Recipe, batch_size: int
) -> Experiment:
    """For a model of images shaped (batch, 1, 28, 28), with values from 0 to 1."""
    assert request.data is not None
    (images, labels), test = read_mnist(request.data, "train"), read_mnist(request.data, "t10k")
    cut = len(images) - len(images) // 12

    def scaled(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return images[:, None] / 255, labels

    return Experiment(
        model,
        constructor,
        Objective(label_smoothing=0.1),
        recipe,
        Batches(
            images[:cut],
            labels[:cut],
            size=batch_size,
            shuffle=True,
            transform=lambda x, y: scaled(_shifted(x), y),
        ),
        Batches(images[cut:], labels[cut:], size=2 * batch_size, transform=scaled),
        Batches(*test, size=2 * batch_size, transform=scaled),
        {
            "source": request.data.absolute(),
            "split": {
                "train": cut,
                "validation": len(images) - cut,
                "test": len(test[0]),
                "rule": "the last twelfth of the training file validates",
            },
            "preprocessing": {"shape": [1, 28, 28], "divide_by": 255, "training_shift_pixels": 1},
        },
    )


def _shifted(images: Tensor) -> Tensor:
    """Each image moved by up to a pixel along each axis."""
    count, height, width = images.shape
    windows = F.pad(images, (1, 1, 1, 1)).unfold(1, height, 1).unfold(2, width, 1)
    return windows[torch.arange(count), torch.randint(3, (count,)), torch.randint(3, (count,))]
