"""Learn the map from input fields to output fields on a regular grid of 1, 2 or 3 axes."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..builtin.field_recipe import FieldObjective, build_field_model, field_recipe
from ..catalog import Request, TaskError
from ..reports.pictures import Fields
from ..reports.results import WARNING
from ..run.constructor import rebuild_family
from ..run.experiment import Batches, Experiment, Metrics
from .arrays import Arrays, channels_first, find_layouts, from_channels_first, open_arrays, real_array
from .checks import far_values
from .field_scaling import Domain, Scaling
from .options import DataOptions
from .splits import RULES, Split, copy_warnings, divide, divide_groups
from .stored import PREDICTOR, TEST_PREDICTIONS, npz_bytes, predictor_bytes

_MODES = {1: 16, 2: 8, 3: 4}  # Along each axis, by the number of axes.
_PREDICTION_TOL = 1e-5
_BATCH_POINTS = 2**16
_LINEAR_SAMPLES = 1000
_FAR = 10  # Standard deviations from the training mean, on average over a field.
_OUTSIDE = "outside.npz"


class _FieldError(FieldObjective):
    """Trains on the error in standard units, so that all channels count, and reports ‖û − u‖₂ / ‖u‖₂ in
    the file's units. Cells whose target is NaN count in neither."""

    def __init__(self, equilibrium: nn.Module, outputs: Scaling) -> None:
        super().__init__(equilibrium)
        self._outputs = outputs

    def sample_losses(self, predicted: Tensor, truth: Tensor) -> Tensor:
        return _root_mean_square(predicted - truth, truth)

    def scores(self, model: Any, batch: Any) -> dict[str, Tensor]:
        return self.errors(_outputs(model, batch[0]), batch[1])

    def errors(self, predicted: Tensor, truth: Tensor) -> dict[str, Tensor]:
        truth = self._outputs.in_units(truth)
        errors = _root_mean_square(self._outputs.in_units(predicted) - truth, truth)
        sizes = _root_mean_square(truth, truth)
        typical = math.hypot(*self._outputs.mean, *self._outputs.scale) / math.sqrt(len(self._outputs.mean))
        # A field of zeros has no size of its own to be measured against.
        return {
            "relative_l2": errors / sizes.where(sizes > 1e-6 * typical, typical),
            "squared": errors.square(),
        }

    def summarise(self, means: Metrics) -> Metrics:
        return {"relative_l2": means["relative_l2"], "rmse": math.sqrt(means["squared"])}


def _root_mean_square(fields: Tensor, truth: Tensor) -> Tensor:
    """For each sample, over the cells at which `truth` is known."""
    known = ~truth.isnan().flatten(1)
    return fields.flatten(1).where(known, 0).norm(dim=1) / known.sum(1).sqrt()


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
    centre = x.mean(0)
    mean = y.nanmean(0).nan_to_num()
    x = x - centre
    y = (y - mean).nan_to_num()
    spectrum, basis = torch.linalg.eigh(x @ x.T)

    def ridge(penalty: float) -> Callable[[Tensor], Tensor]:
        inverse = basis / (spectrum.clamp_min(0) + penalty * spectrum.mean() + 1e-30) @ basis.T
        return lambda inputs: (inputs.flatten(1) - centre) @ x.T @ inverse @ y + mean

    def error(model: Callable[[Tensor], Tensor], part: Any) -> float:
        scores = objective.errors(model(part[0]).reshape(part[1].shape), part[1])
        return float(scores["relative_l2"].mean())

    linear = min((ridge(10.0**power) for power in range(-3, 2)), key=lambda model: error(model, validation))
    usual = train[1].nanmean(0).nan_to_num().flatten()
    return {
        "mean_test_relative_l2": error(lambda inputs: usual.expand(len(inputs), -1), test),
        "linear_test_relative_l2": error(linear, test),
    }


def _identities(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    pairs = zip(x, y, strict=True)
    return np.array([zlib.crc32(a.tobytes()) << 31 ^ zlib.crc32(b.tobytes()) for a, b in pairs])


def _split(arrays: Arrays, identities: np.ndarray, rule: str | None) -> tuple[Split, str]:
    samples = np.arange(len(identities))
    classes = np.zeros(len(identities))
    if rule is None or rule in RULES:
        return divide(samples, rule == "ordered", classes, identities, telling=True)
    name = arrays.find(rule)
    groups = np.squeeze(arrays[name]) if name else np.empty(0)
    if groups.shape != samples.shape or len(set(groups)) < 3:
        raise TaskError(
            "For fields, --split must be random, ordered, or an array with each sample's group as a number "
            f"and at least 3 groups; got {rule!r}."
        )
    rule = f"keeping together each of the {len(set(groups)):,} groups of {name!r}"
    return divide_groups(samples, classes, groups), rule


def _describe(role: str, form: Scaling, values: np.ndarray) -> Iterator[str]:
    channels = "no channel axis" if form.channels == "none" else f"{len(form.mean)} channels {form.channels}"
    gaps = np.isnan(values).mean()
    masked = f"; NaN masks {100 * gaps:.3g}% of it" if gaps else ""
    yield f"{role}: {form.name!r}, shaped {values.shape}, with {channels}{masked}."
    samples = channels_first(values[:: values.size // 2**20 + 1], form.channels)
    for channel in np.moveaxis(samples, 1, 0).astype(float):
        if (far := far_values(channel)).sum() > 2:
            yield (
                f"{WARNING}{form.name!r} has values far from the rest, such as {channel[far][0]:g}. If they "
                "mark cells without a value, write NaN there."
            )
            break


def fields(request: Request) -> Iterator[Experiment]:
    """The experiment of `silva train fields`."""
    assert request.data is not None
    options = request.options
    with open_arrays(request.data) as arrays:
        names = arrays.pair(options.input, options.target)
        x, y = (arrays[name] for name in names)
        layouts = find_layouts(x, y, options.channels)
        identities = _identities(x, y)
        split, rule = _split(arrays, identities, options.split)
    inputs = Scaling.fit(names[0], layouts[0], x[split.train])
    outputs = Scaling.fit(names[1], layouts[1], y[split.train])
    parts = [(inputs.standardise(x[rows]), outputs.standardise(y[rows])) for rows in split]
    domain = Domain.fit(*parts[0], input_gaps=bool(np.isnan(x).any()))
    train, validation, test = ((domain.model_inputs(given), wanted) for given, wanted in parts)
    test_inputs = parts[2][0]
    truth = y[split.test]
    grid = list(test_inputs.shape[2:])
    notes = [
        f"Read {len(x):,} samples from {request.data}, on a grid of {' × '.join(map(str, grid))}.",
        *_describe("Input", inputs, x),
        *_describe("Target", outputs, y),
        split.note(rule),
        *copy_warnings(split, identities, "sample"),
    ]
    if (train[1].isnan() > domain.masked(train[1].nan_to_num(), parts[0][0]).isnan()).any():
        notes.append("Where only some targets are NaN and their inputs are not, predictions have values.")
    del x, y, parts
    model, constructor = build_field_model(
        request,
        in_channels=train[0].shape[1],
        out_channels=len(outputs.mean),
        modes=tuple(min(_MODES[len(grid)], (size + 1) // 2) for size in grid),
    )
    objective = _FieldError(model, outputs)
    size = _batch_size(train[0])
    batches = Batches(*train, size=min(size, 16, max(4, len(split.train) // 8)), shuffle=True)

    def files(model: nn.Module) -> dict[str, bytes]:
        predicted = outputs.restore(domain.masked(_outputs(model, test[0]), test_inputs))
        stored = vars(domain) | {"outside": domain.outside is not None}
        return {
            **({} if domain.outside is None else {_OUTSIDE: npz_bytes(outside=domain.outside)}),
            PREDICTOR: predictor_bytes(
                inputs=asdict(inputs), outputs=asdict(outputs), grid=grid, domain=stored
            ),
            f"{TEST_PREDICTIONS}.npz": npz_bytes(index=split.test, prediction=predicted, true=truth),
        }

    def pictures(model: nn.Module) -> list[Any]:
        wanted = outputs.in_units(test[1][:4])
        predicted = outputs.in_units(_outputs(model, test[0][:4])).masked_fill(wanted.isnan(), torch.nan)
        return [Fields("Test set", wanted, predicted, inputs.in_units(test_inputs[:4]))]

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
        self.inputs = Scaling(**stored["inputs"])
        self.outputs = Scaling(**stored["outputs"])
        self.grid = stored["grid"]
        self.model = rebuild_family(constructor)
        domain = dict(stored.get("domain", {}))
        if domain.pop("outside", False):
            with np.load(folder / _OUTSIDE) as arrays:
                domain["outside"] = torch.from_numpy(arrays["outside"])
        self.domain = Domain(**domain)

    def __call__(self, data: Any, options: DataOptions, tell: Callable[[str], None]) -> np.ndarray:
        if isinstance(data, Path):
            with open_arrays(data) as arrays:
                name = arrays.choose_input(options.input or arrays.find(self.inputs.name), self.outputs.name)
                values = arrays[name]
            tell(f"Read {name!r}, shaped {values.shape}, from {data}.")
        else:
            values = real_array(data, "The input")
        layout = self.inputs.channels
        channels = len(self.inputs.mean)
        if (
            values.ndim != len(self.grid) + 1 + (layout != "none")
            or channels_first(values, layout).shape[1] != channels
        ):
            shape = from_channels_first(np.empty((0, channels, *self.grid)), layout).shape[1:]
            raise TaskError(
                f"The input must be shaped (samples, {', '.join(map(str, shape))}) as in training, on "
                f"that grid or another over the same domain; got {values.shape}."
            )
        inputs = self.inputs.standardise(values)
        if (far := (inputs.abs().flatten(2).nanmean(2) > _FAR).any(1)).any():
            tell(
                f"{WARNING}The input is far outside its training range in {far.sum()} of its samples, "
                f"first at index {far.nonzero()[0, 0]}. Check its unit, and do not trust these predictions."
            )
        outputs = _outputs(self.model, self.domain.model_inputs(inputs))
        return self.outputs.restore(self.domain.masked(outputs, inputs))
