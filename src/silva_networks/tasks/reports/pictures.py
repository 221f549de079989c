"""What a task can show of its trained model. Each picture holds plain tensors or arrays, and lays itself
out as a `Sheet` when the report is made."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .layout import BLUE, GREY, Cell, Chart, Sheet, number

# The most that a picture shows.
_CLASSES = 20
_POINTS = 2000
_ROWS = 4
_PIXELS = 256


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values, dtype=float)


@dataclass
class Picture(ABC):
    title: str

    @abstractmethod
    def sheet(self) -> Sheet: ...


@dataclass
class Confusion(Picture):
    """`true` and `predicted` are class indices, and `labels` their names."""

    true: Any
    predicted: Any
    labels: Sequence[Any] | None = None

    def sheet(self) -> Sheet:
        true, predicted = (_array(part).astype(int).ravel() for part in (self.true, self.predicted))
        present = np.union1d(true, predicted)
        frequency = np.bincount(true, minlength=present[-1] + 1)
        shown = np.sort(present[np.argsort(-frequency[present], kind="stable")[:_CLASSES]])
        names = [str(index if self.labels is None else self.labels[index]) for index in shown]
        if len(present) > len(shown):
            names.append(f"({len(present) - len(shown)} others)")
        place = np.full(len(frequency), len(shown))
        place[shown] = range(len(shown))
        counts = np.zeros((len(names), len(names)), dtype=int)
        np.add.at(counts, (place[true], place[predicted]), 1)
        rows = [
            (name, [Cell(str(count or "·"), shade=count / max(row.sum(), 1)) for count in row])
            for name, row in zip(names, counts, strict=True)
        ]
        right = f"{(true == predicted).sum():,} of {len(true):,} are right."
        note = f"{right} Rows are the true class, and columns the predicted."
        return Sheet(self.title, note, names, rows, kind="confusion")


@dataclass
class Parity(Picture):
    """Predicted against true values of the quantity `name`."""

    true: Any
    predicted: Any
    name: str = ""

    def sheet(self) -> Sheet:
        from .drawing import chart

        true = _array(self.true).ravel()
        predicted = _array(self.predicted).ravel()
        chosen = np.random.default_rng(0).permutation(len(true))[:_POINTS]

        def scatter(axes: Any) -> None:
            ends = [np.nanmin(true), np.nanmax(true)]
            axes.plot(ends, ends, color=GREY, lw=1, ls="--")
            axes.plot(true[chosen], predicted[chosen], "o", ms=3, mew=0, alpha=0.55, color=BLUE)
            axes.set(xlabel="true", ylabel="predicted")

        def errors(axes: Any) -> None:
            gaps = predicted - true
            axes.hist(gaps[np.isfinite(gaps)], 31, color=BLUE, histtype="stepfilled")
            axes.set(xlabel="predicted − true", ylabel="count")

        note = f"{len(true):,} values" + (
            f", of which {_POINTS:,} are plotted." if len(true) > _POINTS else "."
        )
        charts = [
            Chart(self.name or "Predicted against true", chart(scatter)),
            Chart("Errors", chart(errors)),
        ]
        return Sheet(self.title, note, charts=charts)


@dataclass
class Trajectories(Picture):
    """`true` and `predicted` are shaped (times, variables)."""

    times: Any
    true: Any
    predicted: Any
    names: Sequence[str]

    def sheet(self) -> Sheet:
        paths = zip(self.names, _array(self.true).T, _array(self.predicted).T, strict=True)
        return Sheet(
            self.title, charts=[_overlay(name, "time", _array(self.times), *two) for name, *two in paths]
        )


def _overlay(caption: str, axis: str, x: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> Chart:
    from .drawing import chart

    def draw(axes: Any) -> None:
        axes.plot(x, true, color=GREY, lw=3.5, alpha=0.6)
        axes.plot(x, predicted, color=BLUE, lw=1.2)
        axes.set_xlabel(axis)

    error = number(float(_span(abs(predicted - true))[1]))
    return Chart(f"{caption}; largest error {error}", chart(draw), {"true": GREY, "predicted": BLUE})


@dataclass
class Fields(Picture):
    """Each is shaped (samples, channels, *grid). Of the inputs, the first channel is shown."""

    true: Any
    predicted: Any
    inputs: Any = None

    def sheet(self) -> Sheet:
        true = _array(self.true[:_ROWS])
        predicted = _array(self.predicted[:_ROWS])
        shown = {}
        for sample, channel in list(np.ndindex(true.shape[:2]))[:_ROWS]:
            name = f"sample {sample + 1}" + (f", channel {channel + 1}" if true.shape[1] > 1 else "")
            shown[name] = sample, channel
        if true.ndim == 3:
            x = np.arange(true.shape[2])
            charts = [_overlay(name, "grid point", x, true[at], predicted[at]) for name, at in shown.items()]
            return Sheet(self.title, charts=charts)
        rows = []
        for name, at in shown.items():
            wanted = _plane(true[at])
            given = _plane(predicted[at])
            scale = _span(np.stack((wanted, given)))
            _, reach = _span(abs(given - wanted))
            inputs = [] if self.inputs is None else [_heat(_plane(_array(self.inputs[at[0], 0])), "gray")]
            fields = [_heat(wanted, "viridis", scale), _heat(given, "viridis", scale)]
            rows.append((name, [*inputs, *fields, _heat(given - wanted, "RdBu_r", (-reach, reach))]))
        note = "True and predicted share their colours. Red is too high, and blue too low."
        note += " These are the middle slices." if true.ndim > 4 else ""
        return Sheet(self.title, note, ["input", "true", "predicted", "error"][self.inputs is None :], rows)


def _span(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value. A masked slice may have none."""
    known = values[~np.isnan(values)]
    return (known.min(), known.max()) if known.size else (0, 0)


def _plane(field: np.ndarray) -> np.ndarray:
    while field.ndim > 2:
        field = field[len(field) // 2]
    return field[:: -(-field.shape[0] // _PIXELS), :: -(-field.shape[1] // _PIXELS)]


def _heat(field: np.ndarray, colours: str, scale: tuple[float, float] | None = None) -> Cell:
    from .drawing import raster

    low, high = _span(field)
    return Cell(f"{low:.3g} to {high:.3g}", raster(field, colours, *(scale or (low, high))))


@dataclass
class Images(Picture):
    """Each column is shaped (samples, 1 or 3, height, width), from 0 to 1."""

    columns: Mapping[str, Any]

    def sheet(self) -> Sheet:
        from .drawing import raster

        def cell(image: np.ndarray) -> Cell:
            return Cell(image=raster(image[0] if len(image) == 1 else image.transpose(1, 2, 0)))

        columns = (np.nan_to_num(_array(images[:_ROWS])).clip(0, 1) for images in self.columns.values())
        rows = [("", list(map(cell, images))) for images in zip(*columns, strict=True)]
        return Sheet(self.title, "", list(self.columns), rows)


@dataclass
class PointClouds(Picture):
    """Each column has a (points, 2) array for each sample: the row, then the column, as in an image."""

    columns: Mapping[str, Sequence[Any]]

    def sheet(self) -> Sheet:
        rows = [list(map(_array, clouds)) for clouds in zip(*self.columns.values(), strict=True)][:_ROWS]
        points = np.concatenate([cloud for row in rows for cloud in row])
        low = points.min(0)
        side = np.ptp(points, axis=0).max() or 1
        cells = [
            ("", [Cell(points=(100 * (cloud - low) / side).round(1).tolist()) for cloud in row])
            for row in rows
        ]
        return Sheet(self.title, "", list(self.columns), cells)


@dataclass
class Excerpt(Picture):
    """A text, with a shade from 0 to 1 behind each character."""

    text: str
    shades: Any

    def sheet(self) -> Sheet:
        pairs = zip(self.text, _array(self.shades).ravel().clip(0, 1), strict=True)
        return Sheet(
            self.title, rows=[("", [Cell(letter, shade=shade) for letter, shade in pairs])], kind="text"
        )
