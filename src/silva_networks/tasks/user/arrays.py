"""Fields in `.npz`, `.pt` and `.h5` files: which arrays, and which of their axes are channels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..catalog import TaskError
from .cells import fold, listed

_INPUTS = ("x", "input", "inputs", "a", "coeff", "coefficient", "forcing")
_OUTPUTS = ("y", "output", "outputs", "target", "targets", "u", "sol", "solution")
_LAYOUTS = ("none", "first", "last")
_SMALLEST_GRID = 5  # Unless told otherwise, a shorter axis holds channels.


class Arrays:
    """A file's arrays by name. Each is read only when it is asked for."""

    def __init__(self, source: str, loaders: Mapping[str, Callable[[], Any]]) -> None:
        self.source = source
        self._loaders = loaders

    def find(self, name: str) -> str | None:
        """The full name of the array, given in any letter case and with or without its groups."""
        name = name.strip("/")
        similar = [key for key in self._loaders if fold(name) in (fold(key), fold(key).rpartition("/")[2])]
        return name if name in self._loaders else similar[0] if len(similar) == 1 else None

    def choose(self, option: str, given: str | None, usual: tuple[str, ...], other: str | None) -> str:
        """The `given` array; or the only one that has a `usual` name, or that is left beside the `other`."""
        if given is not None:
            found = [name] if (name := self.find(given)) else []
        else:
            rest = [name for name in self._loaders if name != other]
            found = rest if len(rest) == 1 else [name for name in map(self.find, usual) if name in rest]
        if len(found) != 1:
            lack = f"no single array named {given!r}" if given else f"no array that is plainly the {option}"
            raise TaskError(
                f"{self.source} has {lack}. Give --{option} one of {listed(self._loaders, 20) or 'none'}."
            )
        return found[0]

    def pair(self, inputs: str | None, outputs: str | None) -> tuple[str, str]:
        inputs = self.choose_input(inputs, outputs)
        outputs = self.choose("target", outputs, _OUTPUTS, inputs)
        if inputs == outputs:
            raise TaskError(
                f"{self.source} must give two arrays; {inputs!r} is both the input and the target."
            )
        return inputs, outputs

    def choose_input(self, given: str | None, outputs: str | None) -> str:
        return self.choose("input", given, _INPUTS, outputs and self.find(outputs))

    def __getitem__(self, name: str) -> np.ndarray:
        try:
            values = self._loaders[name]()
        except Exception as error:  # The parsers fail in many ways, and all mean the same.
            raise TaskError(
                f"Array {name!r} of {self.source} could not be read as numbers: {error}"
            ) from error
        return real_array(values, f"Array {name!r} of {self.source}")


def real_array(values: Any, what: str) -> np.ndarray:
    """The values as an array of fields. NaN may mask cells, but not a whole sample."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    values = np.ma.filled(values.astype(float), np.nan) if np.ma.is_masked(values) else np.asarray(values)
    if values.dtype.kind not in "biuf":
        advice = " Store the real and imaginary parts as two channels." * (values.dtype.kind == "c")
        raise TaskError(f"{what} must hold real numbers; it holds {values.dtype}.{advice}")
    if not values.size or not values.ndim:
        raise TaskError(f"{what} must hold fields; it is shaped {values.shape}.")
    cells = values.reshape(len(values), -1)
    for flaw, samples in (("infinity", np.isinf(cells).any(1)), ("nothing but NaN", np.isnan(cells).all(1))):
        if samples.any():
            raise TaskError(
                f"{what} has {flaw} in {samples.sum():,} of its samples, first at index {samples.argmax()}. "
                "Remove those samples, or mark only the cells without a value by NaN."
            )
    return values


@contextmanager
def open_arrays(path: Path) -> Iterator[Arrays]:
    """The file's arrays. No format is allowed to run code."""
    suffix = path.suffix.lower()
    closing = None
    if suffix not in (".npz", ".npy", ".pt", ".pth", ".h5", ".hdf5") or not path.is_file():
        raise TaskError(f"Fields must be in a .npz, .pt or .h5 file; {path} is not one.")
    try:
        if suffix in (".h5", ".hdf5"):
            import h5py

            content = closing = h5py.File(path, "r")
            names: list[str] = []
            content.visit(names.append)
            loaders = {n: lambda n=n: content[n][()] for n in names if isinstance(content[n], h5py.Dataset)}
        elif suffix in (".pt", ".pth"):
            loaders = _nested(torch.load(path, map_location="cpu", weights_only=True))
        elif isinstance(content := np.load(path, allow_pickle=False), np.ndarray):
            loaders = _nested(content)
        else:
            closing = content
            loaders = {n: lambda n=n: content[n] for n in content.files}
    except Exception as error:  # As above. Their own advice is to allow pickles, so it is not passed on.
        raise TaskError(
            f"{path} could not be read as a {suffix} file of plain arrays ({type(error).__name__}). It may "
            "be cut short, or hold other objects. Save it again, as by numpy.savez(path, x=..., y=...)."
        ) from error
    try:
        yield Arrays(str(path), loaders)
    finally:
        if closing is not None:
            closing.close()


def _nested(content: Any, name: str = "") -> dict[str, Any]:
    """A loader for each array in dictionaries within dictionaries. A pair is the input and the output."""
    if isinstance(content, Tensor | np.ndarray):
        return {name or "x": lambda: content}
    if isinstance(content, tuple | list) and len(content) == 2:
        content = dict(zip("xy", content, strict=True))
    items = content.items() if isinstance(content, Mapping) else ()
    return {k: v for key, item in items for k, v in _nested(item, f"{name}/{key}".lstrip("/")).items()}


def channels_first(values: np.ndarray, layout: str) -> np.ndarray:
    return values[:, None] if layout == "none" else np.moveaxis(values, -1, 1) if layout == "last" else values


def from_channels_first(values: np.ndarray, layout: str) -> np.ndarray:
    return values[:, 0] if layout == "none" else np.moveaxis(values, 1, -1) if layout == "last" else values


def find_layouts(inputs: np.ndarray, outputs: np.ndarray, given: str | None) -> tuple[str, str]:
    """Where each array has its channels (`first`, `last` or `none`), such that they share a grid."""
    shapes = f"The inputs are shaped {inputs.shape} and the outputs {outputs.shape}"
    if len(inputs) != len(outputs):
        raise TaskError(f"{shapes}. The first axis of each must count the same samples.")
    grids: dict[Any, tuple[int, ...]] = {}
    for layouts in itertools.product(_LAYOUTS, repeat=2) if min(inputs.ndim, outputs.ndim) > 1 else ():
        grid, other = (
            channels_first(a, b).shape[2:] for a, b in zip((inputs, outputs), layouts, strict=True)
        )
        if grid == other and 1 <= len(grid) <= 3:
            if given:
                allowed = given in layouts and set(layouts) <= {given, "none"}
            else:
                allowed = min(grid) >= _SMALLEST_GRID
            if allowed:
                grids[layouts] = grid
    if not grids:
        raise TaskError(
            f"{shapes}. They must be (samples, *grid) on one grid of 1, 2 or 3 axes, with or without an "
            f"axis of channels before or after the grid. An axis under {_SMALLEST_GRID} long is a grid's "
            "only with --channels."
        )
    # Prefer the reading with the most grid axes, and then the one with the largest grid.
    ranked = sorted(grids, key=lambda layouts: (len(grids[layouts]), np.prod(grids[layouts])), reverse=True)
    best = ranked[0]
    grid = grids[best]
    rivals = [layouts for layouts in ranked[1:] if grids[layouts] == grid]
    short_end = best == ("none", "none") and min(grid[0], grid[-1]) < min(16, max(grid) / 2)
    if not given and (rivals or short_end):
        raise TaskError(
            f"{shapes}, which leaves open where the channels are. Give --channels first, last or none."
        )
    return best
