"""Digit classification: scikit-learn's small set, and MNIST."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..catalog import Request
from ..run.baselines import fit_instead
from ..run.constructor import build_family
from ..run.experiment import Batches, Experiment, Metrics, Objective, Recipe, describe_data
from .idx import Labelled, split_mnist


class _Velocity(nn.Module):
    """HomoODE's field, with linear layers for its convolutions."""

    def __init__(self, pixels: int, width: int) -> None:
        super().__init__()
        self.source = nn.Linear(pixels, width)
        self.inner = nn.Linear(width, width)
        self.outer = nn.Linear(width, width)

    def forward(self, state: Tensor, condition: Tensor) -> Tensor:
        return F.layer_norm(self.outer(F.gelu(self.inner(state) + self.source(condition))), state.shape[-1:])


class _Contraction(nn.Module):
    """A linear map of norm about 0.6: well under 1, as `spectral_norm`'s estimate lags behind the updates."""

    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(linear)

    def forward(self, state: Tensor) -> Tensor:
        return 0.6 * self.linear(state)


def _learned_path(request: Request, pixels: int, width: int) -> dict[str, Any]:
    """HomoODE's arguments. It integrates a path and solves nothing, so solver settings are refused."""
    unused = {"path", "preset", *request.solver}
    if not request.model.get("steps"):
        unused.discard("tol")  # It is then the adaptive integrator's tolerance.
    return {"path": "learned", "transition": _Velocity(pixels, width), "fixed": unused}


def _classifier(request: Request, pixels: int) -> tuple[nn.Module, dict[str, Any]]:
    width = request.model.get("hidden_dim", request.model.get("state_dim", 128))
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    if request.family == "silva_layer":
        layer, constructor = build_family(request, in_dim=pixels, hidden_dim=width)
        layer.self_term = _Contraction(layer.get_submodule("self_term"))
        layers |= {"equilibrium": layer, "readout": nn.Linear(width, 10)}
    else:
        sizes = {"in_dim": pixels, "state_dim": width, "out_dim": 10}
        options = _learned_path(request, pixels, width) if request.family == "homoode" else {}
        layers["equilibrium"], constructor = build_family(request, **sizes, **options)
    return nn.Sequential(layers), constructor


def linear_baseline(experiment: Experiment, pixels: int, recipe: Recipe, **batches: Batches) -> Metrics:
    """Logistic regression on the pixels, seeded so that every family is compared with the same figure."""
    torch.manual_seed(0)
    linear = nn.Sequential(nn.Flatten(), nn.Linear(pixels, 10))
    metrics = fit_instead(experiment, linear, objective=Objective(), recipe=recipe, **batches)
    return {"linear_test_accuracy": metrics["test_accuracy"]}


def read_digits() -> Labelled:
    """scikit-learn's digits, shaped (1797, 1, 8, 8), with values from 0 to 1."""
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    return pixels.float().view(-1, 1, 8, 8) / 16, labels


def digits(request: Request) -> Iterator[Experiment]:
    """The small digits, with the same split in every run."""
    from sklearn.model_selection import train_test_split

    images, labels = read_digits()
    rest, test = train_test_split(range(len(labels)), test_size=0.2, stratify=labels, random_state=0)
    train, validation = train_test_split(rest, test_size=0.15, stratify=labels[rest], random_state=0)
    experiment = Experiment(
        *_classifier(request, 64),
        Objective(label_smoothing=0.1),
        Recipe(epochs=25, learning_rate=1e-2, weight_decay=0.05),
        Batches(images[train], labels[train], size=64, shuffle=True),
        [(images[validation], labels[validation])],
        [(images[test], labels[test])],
        describe_data(
            "sklearn.datasets.load_digits",
            map(len, (train, validation, test)),
            "stratified, seed 0",
            shape=[1, 8, 8],
            divide_by=16,
        ),
        lambda _: linear_baseline(experiment, 64, Recipe(epochs=15, learning_rate=0.1)),
    )
    yield experiment


def mnist(request: Request) -> Iterator[Experiment]:
    """MNIST with a dense monotone equilibrium or a plain SILVA layer."""
    recipe = Recipe(epochs=8, learning_rate=5e-3, weight_decay=0.05)
    yield mnist_experiment(request, *_classifier(request, 784), recipe, batch_size=256)


def mnist_experiment(
    request: Request, model: nn.Module, constructor: dict[str, Any], recipe: Recipe, batch_size: int
) -> Experiment:
    """For a model of images shaped (batch, 1, 28, 28), with values from 0 to 1."""
    assert request.data is not None
    train, validation, test = split_mnist(request.data, validate_one_in=12)
    experiment = Experiment(
        model,
        constructor,
        Objective(label_smoothing=0.1),
        recipe,
        Batches(*train, size=batch_size, shuffle=True, transform=lambda x, y: _scaled(_shifted(x), y)),
        Batches(*validation, size=2 * batch_size, transform=_scaled),
        Batches(*test, size=2 * batch_size, transform=_scaled),
        describe_data(
            request.data,
            [len(part[0]) for part in (train, validation, test)],
            "the last twelfth of the training file validates",
            shape=[1, 28, 28],
            divide_by=255,
            training_shift_pixels=1,
        ),
        lambda _: mnist_baseline(experiment, train, validation, test),
    )
    return experiment


def mnist_baseline(experiment: Experiment, *splits: Labelled) -> Metrics:
    """`linear_baseline` on MNIST's three `splits`, without the shifts, which would only hurt it."""
    batches = {
        name: Batches(*split, size=256, shuffle=True, transform=_scaled)
        for name, split in zip(("train", "validation", "test"), splits, strict=True)
    }
    return linear_baseline(experiment, 784, Recipe(epochs=4, learning_rate=0.02), **batches)


def _scaled(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return images[:, None] / 255, labels


def _shifted(images: Tensor) -> Tensor:
    """Each image moved by up to a pixel along each axis."""
    count, height, width = images.shape
    windows = F.pad(images, (1, 1, 1, 1)).unfold(1, height, 1).unfold(2, width, 1)
    return windows[torch.arange(count), torch.randint(3, (count,)), torch.randint(3, (count,))]
