from fractions import Fraction

import h5py
import numpy as np
import pytest
import torch

from silva_networks import TaskError
from silva_networks.tasks.user.arrays import find_layouts, open_arrays

X = np.arange(24.0).reshape(3, 8)


def pair(path, inputs=None, outputs=None):
    with open_arrays(path) as arrays:
        return [arrays[name] for name in arrays.pair(inputs, outputs)]


def test_every_format_gives_the_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", grid=X[0], Y=-X, X=X)
    torch.save(
        {"data": {"input": torch.tensor(X), "output": -torch.tensor(X)}, "note": "text"}, tmp_path / "b.PT"
    )
    torch.save((torch.tensor(X).bfloat16(), -torch.tensor(X)), tmp_path / "c.pth")
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file["run/pressure"], file["run/rock"] = -X, X
    for name in ("a.npz", "b.PT", "c.pth"):
        np.testing.assert_array_equal(pair(tmp_path / name), [X, -X])
    np.testing.assert_array_equal(pair(tmp_path / "d.h5", outputs="pressure"), [X, -X])
    with pytest.raises(TaskError, match="--input one of 'run/pressure', 'run/rock'"):
        pair(tmp_path / "d.h5")


def test_objects_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([Fraction(1)]), y=X)
    torch.save({"x": Fraction(1), "y": torch.tensor(X)}, tmp_path / "b.pt")
    for name in ("a.npz", "b.pt"):
        with pytest.raises(TaskError, match="could not be read"):
            pair(tmp_path / name)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.where(X == 9, np.inf, X), "infinity .* first at index 1"),
        (np.where(X > 12, np.nan, X), "nothing but NaN .* first at index 2"),
        (X * 1j, "complex"),
    ],
)
def test_unfit_values_are_explained(tmp_path, y, message):
    np.savez(tmp_path / "a.npz", x=X, y=y)
    with pytest.raises(TaskError, match=message):
        pair(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("x", "y", "given", "expected"),
    [
        ((64,), (64,), None, ("none", "none")),
        ((16, 32), (16, 32), None, ("none", "none")),
        ((8, 8, 8), (8, 8, 8), None, ("none", "none")),
        ((1, 16, 16), (1, 16, 16), None, ("first", "first")),
        ((16, 16, 3), (16, 16), None, ("last", "none")),
        ((2, 64), (64, 3), None, ("first", "last")),
        ((10, 32, 32), (1, 32, 32), None, ("first", "first")),
        ((10, 32, 32), (10, 32, 32), "first", ("first", "first")),
        ((4, 4), (4, 4), "none", ("none", "none")),
        ((10, 32, 32), (10, 32, 32), None, "leaves open"),
        ((64,), (64, 64), None, "leaves open"),
        ((16, 16), (32, 32), None, "on one grid"),
        ((16, 16), (), None, "on one grid"),
    ],
)
def test_channels_are_found_or_asked_for(x, y, given, expected):
    arrays = np.empty((2, *x)), np.empty((2, *y))
    if isinstance(expected, str):
        with pytest.raises(TaskError, match=expected):
            find_layouts(*arrays, given)
    else:
        assert find_layouts(*arrays, given) == expected
