"""Learn the map from input fields to output fields on a regular grid of 1, 2 or 3 axes."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..builtin.field_recipe import FieldObjective, build_field_model, field_recipe
from ..catalog import Request, TaskError
from ..reports.pictures import Fields
from ..run.constructor import rebuild_family
from ..run.experiment import Batches, Experiment, Metrics
from .arrays import channels_first, find_layouts, from_channels_first, open_arrays, real_array
from .options import DataOptions
from .splits import RULES, Split, divide
from .stored import PREDICTOR, TEST_PREDICTIONS, npz_bytes, predictor_bytes

_MODES = {1: 16, 2: 8, 3: 4}  # Along each axis, by the number of axes.
_PREDICTION_TOL = 1e-5
_BATCH_POINTS, _LINEAR_SAMPLES = 2**16, 1000


@dataclass
class Scaling:
    """One array's form. A run stores these fields, so they keep their meaning.

    Attributes:
        channels: Where the array has them: `first`, `last` or `none`.
        mean, scale: Standardise each channel.
    """

    name: str
    channels: str
    mean: list[float]
    scale: list[float]

    @staticmethod
    def fit(name: str, channels: str, values: np.ndarray) -> Scaling:
        from sklearn.preprocessing import StandardScaler

        fields = channels_first(values, channels)
        scaler = StandardScaler()
        for part in np.array_split(fields, min(len(fields), 1 + fields.size // 2**22)):
            scaler.partial_fit(np.moveaxis(part, 1, -1).reshape(-1, fields.shape[1]).astype(float))
        return Scaling(name, channels, scaler.mean_.tolist(), scaler.scale_.tolist())

    def _broadcast(self, ndim: int) -> np.ndarray:
        return np.reshape([self.mean, self.scale], (2, -1, *[1] * (ndim - 2)))

    def standardise(self, values: np.ndarray) -> Tensor:
        fields = channels_first(values, self.channels)
        mean, scale = self._broadcast(fields.ndim)
        standard = np.empty(fields.shape, np.float32)
        np.divide(fields - mean.astype(np.result_type(fields, np.float32)), scale, out=standard)
        return torch.from_numpy(standard)

    def in_units(self, standard: Tensor) -> Tensor:
        mean, scale = torch.from_numpy(self._broadcast(standard.ndim)).to(standard.device)
        return standard * scale + mean

    def restore(self, standard: Tensor) -> np.ndarray:
        return from_channels_first(self.in_units(standard).numpy(), self.channels)


class _FieldError(FieldObjective):
    """Trains on the error in standard units, so that all channels count, and reports ‖û − u‖₂ / ‖u‖₂ in
    the file's units."""

    def __init__(self, equilibrium: nn.Module, outputs: Scaling) -> None:
        super().__init__(equilibrium)
        self._outputs = outputs

    def sample_losses(self, predicted: Tensor, truth: Tensor) -> Tensor:
        return (predicted - truth).flatten(1).norm(dim=1) / math.sqrt(truth[0].numel())

    def scores(self, model: Any, batch: Any) -> dict[str, Tensor]:
        return self.errors(_outputs(model, batch[0]), batch[1])

    def errors(self, predicted: Tensor, truth: Tensor) -> dict[str, Tensor]:
        predicted, truth = (self._outputs.in_units(field).flatten(1) for field in (predicted, truth))
        errors, sizes = ((field.square().mean(1).sqrt()) for field in (predicted - truth, truth))
        typical = math.hypot(*self._outputs.mean, *self._outputs.scale) / math.sqrt(len(self._outputs.mean))
        # A field of zeros has no size of its own to be measured against.
        return {
            "relative_l2": errors / sizes.where(sizes > 1e-6 * typical, typical),
            "squared": errors.square(),
        }

    def summarise(self, means: Metrics) -> Metrics:
        return {"relative_l2": means["relative_l2"], "rmse": math.sqrt(means["squared"])}


def _batch_size(fields: Tensor) -> int:
    return max(1, _BATCH_POINTS // fields[0, 0].numel())


@torch.no_grad()
def _outputs(model: Any, inputs: Tensor) -> Tensor:
    """Solved more closely than training needs, or a prediction would depend on the rest of its batch."""
    config = model.config
    if config.max_iter is None:
        model.config = replace(config, tol=min(config.tol or _PREDICTION_TOL, _PREDICTION_TOL))
    try:
        return torch.cat([model(batch) for batch in inputs.split(_batch_size(inputs))])
    finally:
        model.config = config


def _baselines(objective: _FieldError, train: Any, validation: Any, test: Any) -> Metrics:
    """The mean training field; and ridge regression of whole fields, tuned on the validation set."""
    x, y = (fields[:_LINEAR_SAMPLES].flatten(1) for fields in train)
    centre, mean = x.mean(0), y.mean(0)
    x, y = x - centre, y - mean
    spectrum, basis = torch.linalg.eigh(x @ x.T)

    def ridge(penalty: float) -> Callable[[Tensor], Tensor]:
        inverse = basis / (spectrum.clamp_min(0) + penalty * spectrum.mean() + 1e-30) @ basis.T
        return lambda inputs: (inputs.flatten(1) - centre) @ x.T @ inverse @ y + mean

    def error(model: Callable[[Tensor], Tensor], part: Any) -> float:
        scores = objective.errors(model(part[0]).reshape(part[1].shape), part[1])
        return float(scores["relative_l2"].mean())

    linear = min((ridge(10.0**power) for power in range(-3, 2)), key=lambda model: error(model, validation))
    usual = train[1].mean(0).flatten()
    return {
        "mean_test_relative_l2": error(lambda inputs: usual.expand(len(inputs), -1), test),
        "linear_test_relative_l2": error(linear, test),
    }


def _split(x: np.ndarray, y: np.ndarray, rule: str | None) -> tuple[Split, str]:
    if rule is not None and rule not in RULES:
        raise TaskError(f"For fields, --split must be {' or '.join(RULES)}; got {rule!r}.")
    identities = np.array(
        [zlib.crc32(a.tobytes()) << 31 ^ zlib.crc32(b.tobytes()) for a, b in zip(x, y, strict=True)]
    )
    return divide(np.arange(len(x)), rule == "ordered", np.zeros(len(x)), identities)


def fields(request: Request) -> Iterator[Experiment]:
    assert request.data is not None
    options = request.options
    with open_arrays(request.data) as arrays:
        names = arrays.pair(options.input, options.target)
        x, y = (arrays[name] for name in names)
    layouts = find_layouts(x, y, options.channels)
    split, rule = _split(x, y, options.split)
    inputs, outputs = (
        Scaling.fit(n, c, a[split.train]) for n, c, a in zip(names, layouts, (x, y), strict=True)
    )
    train, validation, test = ((inputs.standardise(x[rows]), outputs.standardise(y[rows])) for rows in split)
    grid, truth = list(train[0].shape[2:]), y[split.test]
    notes = [
        f"Read {len(x):,} samples from {request.data}, on a grid of {' × '.join(map(str, grid))}.",
        *(
            f"{role}: {form.name!r}, shaped {values.shape}, with "
            + (
                "no channel axis."
                if form.channels == "none"
                else f"{len(form.mean)} channels {form.channels}."
            )
            for role, form, values in (("Input", inputs, x), ("Target", outputs, y))
        ),
        split.note(rule),
    ]
    del x, y
    model, constructor = build_field_model(
        request,
        in_channels=len(inputs.mean),
        out_channels=len(outputs.mean),
        modes=tuple(min(_MODES[len(grid)], (size + 1) // 2) for size in grid),
    )
    objective = _FieldError(model, outputs)
    size = _batch_size(train[0])
    batches = Batches(*train, size=min(size, 16, max(4, len(split.train) // 8)), shuffle=True)

    def files(model: nn.Module) -> dict[str, bytes]:
        predicted = outputs.restore(_outputs(model, test[0]))
        return {
            PREDICTOR: predictor_bytes(inputs=asdict(inputs), outputs=asdict(outputs), grid=grid),
            f"{TEST_PREDICTIONS}.npz": npz_bytes(index=split.test, prediction=predicted, true=truth),
        }

    def pictures(model: nn.Module) -> list[Any]:
        given, wanted = (part[:4] for part in test)
        shown = (outputs.in_units(wanted), outputs.in_units(_outputs(model, given)), inputs.in_units(given))
        return [Fields("Test set", *shown)]

    yield Experiment(
        model,
        constructor,
        objective,
        field_recipe(epochs=min(100, max(3, round(900 / len(batches))))),
        batches,
        Batches(*validation, size=size),
        Batches(*test, size=size),
        {
            "source": request.data,
            "split": {**split.sizes(), "rule": rule},
            "preprocessing": {"inputs": asdict(inputs), "outputs": asdict(outputs), "grid": grid},
        },
        extra_metrics=lambda _: _baselines(objective, train, validation, test),
        files=files,
        pictures=pictures,
        notes=notes,
    )


class Predictor:
    """A finished run of `fields`."""

    def __init__(self, stored: dict[str, Any], constructor: dict[str, Any], folder: Path) -> None:
        self.inputs, self.outputs = Scaling(**stored["inputs"]), Scaling(**stored["outputs"])
        self.grid, self.model = stored["grid"], rebuild_family(constructor)

    def __call__(self, data: Any, options: DataOptions, tell: Callable[[str], None]) -> np.ndarray:
        if isinstance(data, Path):
            with open_arrays(data) as arrays:
                name = arrays.choose_input(options.input or arrays.find(self.inputs.name), self.outputs.name)
                values = arrays[name]
            tell(f"Read {name!r}, shaped {values.shape}, from {data}.")
        else:
            values = real_array(data, "The input")
        layout, channels = self.inputs.channels, len(self.inputs.mean)
        if (
            values.ndim != len(self.grid) + 1 + (layout != "none")
            or channels_first(values, layout).shape[1] != channels
        ):
            shape = from_channels_first(np.empty((0, channels, *self.grid)), layout).shape[1:]
            raise TaskError(
                f"The input must be shaped (samples, {', '.join(map(str, shape))}) as in training, on "
                f"that grid or another over the same domain; got {values.shape}."
            )
        return self.outputs.restore(_outputs(self.model, self.inputs.standardise(values)))
