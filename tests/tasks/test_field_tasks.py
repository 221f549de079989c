import math

import pytest
import torch
from scipy import ndimage
from skimage import restoration
from tiny_tasks import write_darcy
from torch.nn import functional as F
from torch.testing import assert_close

import silva_networks as silva
from silva_networks.tasks.builtin import darcy, deblur
from silva_networks.tasks.catalog import TaskError
from silva_networks.tasks.run.runs import run
from silva_networks.tasks.run.settings import make_request


def test_darcy(tmp_path):
    write_darcy(tmp_path)
    record = run(make_request("darcy", data=tmp_path, epochs=6), tmp_path / "run")
    assert record["failed_solves"] == 0
    assert record["metrics"]["test_relative_l2"] < 0.9
    assert record["metrics"]["test_relative_l2_32"] < 0.9


@pytest.mark.parametrize(
    "content", [None, b"not tensors", [1], {"x": torch.ones(3, 4, 4), "y": torch.ones(3, 4)}]
)
def test_darcy_names_a_bad_file(tmp_path, content):
    path = tmp_path / "darcy" / "darcy_train_16.pt"
    path.parent.mkdir()
    if content is not None:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(TaskError, match="darcy_train_16"):
        run(make_request("darcy", data=tmp_path), tmp_path / "run")


def test_a_reflected_darcy_pair_still_solves_the_equation():
    data = silva.make_darcy_dataset(samples=1, height=9, width=9, dtype=torch.float64)
    for _ in range(8):
        a, u = darcy.random_symmetry(data.coefficient[..., :-1, :-1], data.target[..., :-1, :-1])
        a, u = (F.pad(field, (0, 1, 0, 1)) for field in (a, u))
        # Away from the rows that are borrowed or not stored.
        assert type(data)(a, u, None).equation_residual()[..., 2:-2, 2:-2].abs().max() < 1e-9


def test_deblur(tmp_path, monkeypatch):
    for name, value in {"_SIDE": 24, "_PATCH": 12, "_PATCHES": 4}.items():
        monkeypatch.setattr(deblur, name, value)
    record = run(make_request("deblur", epochs=1), tmp_path)
    assert record["failed_solves"] == 0
    assert record["metrics"]["test_psnr"] > record["metrics"]["observed_test_psnr"] + 2
    assert all(math.isfinite(record["metrics"][f"test_gain_db_{level}"]) for level in deblur.EXPOSURES)
    assert (tmp_path / "report.html").read_text("utf-8").count("data:image/png") == 2 * 4


def test_no_photograph_is_in_two_splits():
    names = [name for split in deblur.PHOTOGRAPHS.values() for name in split]
    assert len(set(names)) == len(names)


def test_the_blur_and_the_baseline_against_scipy_and_scikit_image(monkeypatch):
    image = torch.rand(1, 1, 12, 7)
    expected = ndimage.gaussian_filter(image[0, 0].numpy(), 1.2, mode="wrap", radius=4)
    assert_close(deblur.GaussianBlur()(image)[0, 0], torch.tensor(expected))

    clean, spike = torch.zeros(2, 1, 1, 41, 41)
    clean[..., 17:24, 17:24] = torch.rand(7, 7)
    spike[..., 20, 20] = 1
    observed = deblur.GaussianBlur()(clean)
    kernel = deblur.GaussianBlur()(spike)[0, 0, 16:25, 16:25]
    monkeypatch.setattr(deblur, "_RICHARDSON_LUCY_STEPS", 5)  # With no noise, the last step is the best.
    expected = restoration.richardson_lucy(observed[0, 0].numpy(), kernel.numpy(), 5, clip=False)
    assert_close(deblur.richardson_lucy(observed, 1, clean)[0, 0], torch.tensor(expected), atol=1e-4, rtol=0)
