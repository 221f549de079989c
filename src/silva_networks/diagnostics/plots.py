"""A diagnosis in pictures. Only this module needs matplotlib."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator

from .findings import EquilibriumDiagnosis, SolveDiagnosis

COLOURS = {"forward": "#2a6fbb", "backward": "#e08a1e"}
_GREY = "#8a8f98"
_RED = "#d03b2f"
_MOST_SAMPLES = 256
_MOST_BARS = 24


def plot(findings: Sequence[EquilibriumDiagnosis], figure: Figure | None) -> Figure:
    if not findings:
        raise ValueError("There is nothing to plot: the call solved no equilibrium.")
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(10.5, 3.1 * len(findings)), layout="constrained")
    for finding, row in zip(findings, figure.subplots(len(findings), 3, squeeze=False), strict=True):
        row[0].set_title(finding.name, loc="left", parse_math=False, usetex=False, fontweight="bold")
        for draw, axes in zip((draw_residuals, draw_iterations, draw_eigenvalues), row, strict=True):
            axes.spines[["top", "right"]].set_visible(False)
            draw(axes, finding)
    return figure


def _solves(finding: EquilibriumDiagnosis) -> dict[str, SolveDiagnosis]:
    return {"forward": finding.forward} | ({"backward": finding.backward} if finding.backward else {})


def draw_residuals(axes: Axes, finding: EquilibriumDiagnosis) -> None:
    for direction, solve in _solves(finding).items():
        # A log axis has no place for an exact zero, nor for what overflowed.
        values = np.clip(list(solve.curve.values()), 1e-17, 1e30)
        marker = {"forward": "o", "backward": "x"}[direction] if len(values) < 40 else ""
        axes.plot(list(solve.curve), values, marker=marker, ms=4, color=COLOURS[direction], label=direction)
        if solve.tolerance:
            axes.axhline(solve.tolerance, color=_GREY, lw=1, ls="--")
    drawn = np.concatenate([line.get_ydata() for line in axes.lines] + [[1.0]])
    axes.set(ylim=(np.nanmin(drawn) / 3, np.nanmax(drawn) * 3))
    axes.set_yscale("log")
    axes.set(xlabel="step", ylabel="residual", xlim=(0, max(axes.get_xlim()[1], 1)))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.legend(frameon=False)


def draw_iterations(axes: Axes, finding: EquilibriumDiagnosis) -> None:
    counts = {
        name: np.unique(s.iterations.numpy(), return_counts=True) for name, s in _solves(finding).items()
    }
    draw_histogram(axes, {name: dict(zip(*pair, strict=True)) for name, pair in counts.items()}, "samples")


def draw_histogram(axes: Axes, counts: dict[str, dict[int, int]], unit: str) -> None:
    """For each direction, how many `unit` took each number of steps."""
    most = max((steps for table in counts.values() for steps in table), default=0)
    width = 1 + most // _MOST_BARS
    axes.hist(
        [list(table) for table in counts.values()],
        [edge - 0.5 for edge in range(0, most + width + 1, width)],
        weights=[list(table.values()) for table in counts.values()],
        color=[COLOURS[direction] for direction in counts],
        label=list(counts),
        rwidth=0.9,
    )
    axes.set(xlabel="steps", ylabel=unit)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.legend(frameon=False)


def draw_eigenvalues(axes: Axes, finding: EquilibriumDiagnosis) -> None:
    """Those of the samples with the largest radii, against the unit circle."""
    known = finding.eigenvalues[finding.spectral_radius.isfinite()].numpy()
    if not len(known):
        axes.text(0.5, 0.5, "no eigenvalues", color=_GREY, ha="center", transform=axes.transAxes)
        axes.set_axis_off()
        return
    values = known[np.argsort(-abs(known[:, 0]))[:_MOST_SAMPLES]].ravel()
    axes.add_patch(Circle((0, 0), 1, fill=False, color=_GREY, ls="--"))
    for chosen, colour in ((abs(values) < 1, COLOURS["forward"]), (abs(values) >= 1, _RED)):
        axes.plot(values.real[chosen], values.imag[chosen], "o", ms=4, mew=0, alpha=0.7, color=colour)
    reach = 1.12 * max(1, abs(values).max())
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal", xlabel="Re λ", ylabel="Im λ")
