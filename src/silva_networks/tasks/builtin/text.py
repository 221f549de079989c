"""The next character of any text, beside explicit transformers of the same size."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.memory import peak_bytes
from ...families.sequence.layers import CausalBlock
from ...gradients.losses import jacobian_regularization
from ...solvers.config import SolverConfig
from ..catalog import Request, TaskError
from ..reports.pictures import Excerpt
from ..run.baselines import fit_instead
from ..run.constructor import build_family
from ..run.experiment import Batches, Experiment, Metrics, Objective, Recipe, describe_data
from ..run.training import prefixed

_DIM = 64
_HEADS = 4
_CONTEXT = 64
_BATCH = 16
_EXPLICIT_SHAPES = ((1, 1.0), (2, 0.75), (4, 0.5))  # Layers, and width as a share of the equilibrium's.
_PENALISED_WINDOWS = 2  # Of each batch. The penalty costs as much as several solver steps.
_SHORTEST = 100


def read_text(path: Path | None) -> str:
    """The file's text; without one, Python's own help topics."""
    if path is None:
        from pydoc_data.topics import topics

        # Topics quote each other whole, and a paragraph must not be both trained and tested on.
        return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TaskError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


class NextCharacter(Objective):
    """Batches hold windows of text. Each character is predicted from those before it."""

    headline = "bits_per_character"
    higher_is_better = False

    def __init__(self, jacobian_weight: float = 0.0) -> None:
        self.jacobian_weight = jacobian_weight

    def loss(self, model: Any, batch: Any) -> Tensor:
        (windows,) = batch
        if not self.jacobian_weight:
            return _nats(model(windows[:, :-1]), windows).mean()
        result = model(windows[:, :-1], return_result=True)
        state = result.state[:_PENALISED_WINDOWS]
        injection = model.inject(windows[:_PENALISED_WINDOWS, :-1])
        penalty = jacobian_regularization(model.transition, state.detach(), args=(injection,))
        return _nats(result.output, windows).mean() + self.jacobian_weight * penalty

    def scores(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        (windows,) = batch
        return {self.headline: _nats(model(windows[:, :-1]), windows) / math.log(2)}


def _nats(logits: Tensor, windows: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="none")


class ExplicitTransformer(nn.Module):
    """A stack of the equilibrium's kind of layer, each with its own weights."""

    def __init__(self, vocab_size: int, layers: int, dim: int, inner_dim: int) -> None:
        super().__init__()
        self.source = nn.Embedding(vocab_size, dim)
        self.blocks = nn.Sequential(*(CausalBlock(dim, _HEADS, inner_dim=inner_dim) for _ in range(layers)))
        self.norm = nn.LayerNorm(dim)
        self.readout = nn.Linear(dim, vocab_size)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.readout(self.norm(self.blocks(self.source(tokens))))


def _size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def explicit_transformer(parameters: int, vocab_size: int, layers: int, dim: int) -> ExplicitTransformer:
    """The transformer with the narrowest MLPs that has at least `parameters` parameters."""
    smallest = _size(ExplicitTransformer(vocab_size, layers, dim, 1))
    per_unit = _size(ExplicitTransformer(vocab_size, layers, dim, 2)) - smallest
    inner_dim = 1 + max(0, math.ceil((parameters - smallest) / per_unit))
    return ExplicitTransformer(vocab_size, layers, dim, inner_dim)


def peak_step_megabytes(model: nn.Module, objective: Objective, batch: Any) -> float:
    """The most memory that tensors made by one training step hold at once."""
    return (
        peak_bytes(lambda: torch.autograd.grad(objective.loss(model, batch), [*model.parameters()])) / 2**20
    )


def _compare(experiment: Experiment, vocab_size: int, dim: int) -> Metrics:
    """Each explicit transformer gets the same recipe, and the best on validation is reported."""
    size = _size(experiment.model)
    batch = next(iter(experiment.train))
    shapes = [
        (layers, 2 * _HEADS * math.ceil(share * dim / (2 * _HEADS))) for layers, share in _EXPLICIT_SHAPES
    ]
    plain = NextCharacter()
    models = [explicit_transformer(size, vocab_size, *shape) for shape in shapes]
    fits = [(fit_instead(experiment, model, objective=plain), model) for model in models]
    metrics, best = min(fits, key=lambda pair: pair[0]["validation_bits_per_character"])
    return {
        "parameters": size,
        "peak_step_megabytes": peak_step_megabytes(experiment.model, experiment.objective, batch),
        **prefixed("explicit_", metrics),
        "explicit_layers": len(best.blocks),
        "explicit_parameters": _size(best),
        "explicit_peak_step_megabytes": peak_step_megabytes(best, plain, batch),
    }


def _surprise(model: nn.Module, alphabet: np.ndarray, windows: Tensor) -> Excerpt:
    bits = _nats(model(windows[:, :-1]), windows) / math.log(2)
    characters = "".join(map(chr, alphabet[windows[:, 1:].flatten().numpy()]))
    return Excerpt("Test text, shaded by the bits that each character cost (0 to 8)", characters, bits / 8)


def text(request: Request) -> Iterator[Experiment]:
    """The first nine tenths of the text train, and a twentieth each validates and tests."""
    content = read_text(request.data)
    if len(content) < _SHORTEST:
        raise TaskError(f"Expected at least {_SHORTEST} characters in {request.data}; got {len(content)}.")
    alphabet, codes = np.unique(np.frombuffer(content.encode("utf-32-le"), "<u4"), return_inverse=True)
    held_out = len(codes) // 20
    train, validation, test = torch.from_numpy(codes).split([len(codes) - 2 * held_out, held_out, held_out])
    context = min(_CONTEXT, held_out - 1)
    windows = train.unfold(0, context + 1, 1)

    def shifted_windows(starts: Tensor) -> tuple[Tensor]:
        """Each epoch cuts the text at other places."""
        return (windows[(starts + torch.randint(context, starts.shape)) % len(windows)],)

    # The map is causal, so for any weights plain iteration needs at most one step per character.
    config = SolverConfig(
        "picard",
        max_iter=_CONTEXT,
        tol=1e-2,
        backward_solver="picard",
        backward_max_iter=_CONTEXT,
        backward_tol=0.1,
        derivative_order=1,
    )
    test_windows = test.unfold(0, context + 1, context)
    experiment = Experiment(
        *build_family(request, dim=_DIM, vocab_size=len(alphabet), heads=_HEADS, config=config),
        NextCharacter(jacobian_weight=0.5),
        Recipe(epochs=3, learning_rate=1e-2, weight_decay=0.1, gradient_clip=1.0),
        Batches(torch.arange(0, len(windows), context), size=_BATCH, shuffle=True, transform=shifted_windows),
        Batches(validation.unfold(0, context + 1, context), size=_BATCH),
        Batches(test_windows, size=_BATCH),
        describe_data(
            request.data or "pydoc_data.topics, each paragraph once",
            (len(train), held_out, held_out),
            "characters, in order",
            alphabet="".join(map(chr, alphabet)),
            context=context,
        ),
        lambda _: _compare(experiment, len(alphabet), request.model.get("dim", _DIM)),
        pictures=lambda model: [_surprise(model, alphabet, test_windows[:12])],
    )
    yield experiment
