"""`spectral_radius` against dense eigenvalues."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
from diagnostics.test_estimates import KINDS, matrix
from torch import nn
from torch.testing import assert_close

from silva_networks import spectral_radius

pytestmark = pytest.mark.cpu("eigenvalues are compared on the host")


def radius(weight):
    return torch.linalg.eigvals(weight).abs().max()


def dense_radius(f, z):
    return radius(torch.autograd.functional.jacobian(f, z).reshape(z.numel(), -1))


@pytest.mark.parametrize(("size", "steps", "error"), [(12, 20, 1e-6), (200, 20, 0.08), (200, 60, 0.02)])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("nilpotent", "non-normal")])
def test_each_sample_gets_its_own(kind, size, steps, error, float64):
    weight = matrix(kind, size)
    gains = torch.tensor([1.0, -0.1, 0.0])
    found = spectral_radius(
        lambda z: gains[:, None] * z @ weight, torch.ones(3, size), batch_dims=1, steps=steps
    )
    assert_close(found, gains.abs() * radius(weight), rtol=error, atol=0)


@pytest.mark.parametrize(("steps", "excess"), [(20, 0.35), (60, 0.2)])
def test_a_matrix_that_is_far_from_normal_errs_on_the_safe_side(steps, excess, float64):
    weight = matrix("non-normal", 200)
    found = spectral_radius(lambda z: z @ weight, torch.ones(200), steps=steps)
    assert 1 <= found / 0.6 <= 1 + excess


def test_a_lopsided_rotation_on_which_the_power_method_never_settles():
    weight = torch.block_diag(torch.tensor([[0.0, 27.0], [-0.03, 0.0]]), torch.linspace(-0.5, 0.5, 98).diag())
    assert spectral_radius(lambda z: z @ weight, torch.ones(100)) == pytest.approx(0.9, rel=1e-3)


def test_attention_with_keywords_and_an_auxiliary_output():
    cell = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    x = torch.randn(2, 6, 8)
    mask = torch.ones(6, 6, dtype=torch.bool).triu(1)

    def f(z, x, *, mask):
        return cell(z + x, mask), "aux"

    found = spectral_radius(f, x, args=(x,), kwargs={"mask": mask}, batch_dims=1, has_aux=True)
    truth = torch.stack([dense_radius(lambda z, row=row: f(z, row, mask=mask)[0], row) for row in x])
    assert_close(found, truth, rtol=0.05, atol=0)


def test_complex_and_tuple_states_and_several_batch_axes():
    slopes = torch.tensor([[0.5j, 0.6 - 0.8j, 0.1]]).expand(2, 3)
    state = (torch.ones(2, 3, dtype=torch.complex64), torch.ones(2, 3, 4))
    found = spectral_radius(lambda z: (slopes * z[0], 0.3 * z[1]), state, batch_dims=2)
    assert_close(found, slopes.abs().clamp_min(0.3))


def test_graphs_of_unequal_sizes_in_any_order():
    batch = torch.tensor([3, 0, 3, 1, 3, 0])
    adjacency = torch.randn(6, 6) * (batch == batch[:, None])
    found = spectral_radius(lambda z: adjacency @ z, torch.ones(6, 2), sample_index=batch)
    truth = [radius(adjacency * (batch == graph)) for graph in range(4)]
    assert_close(found, torch.stack(truth))


def test_samples_that_the_map_couples_share_the_radius_of_the_whole():
    found = spectral_radius(lambda z: 0.7 * z.mean(0) + 0.1 * z, torch.ones(4, 3), batch_dims=1)
    assert_close(found, torch.full((4,), 0.8))


@pytest.mark.parametrize(
    "f",
    [lambda z: z.mul_(-0.5), lambda z: torch.from_numpy(0.5 * z.numpy())],
    ids=["overwrites its input", "NumPy"],
)
def test_maps_that_autograd_would_refuse(f):
    z = torch.ones(50)
    assert spectral_radius(f, z) == pytest.approx(0.5, rel=1e-2)
    assert z.eq(1).all()


def test_special_values():
    slopes = torch.tensor([[0.5], [math.nan], [1e-20], [1e20]])
    found = spectral_radius(lambda z: slopes * z, torch.ones(4, 50), batch_dims=1)
    assert_close(found, slopes[:, 0], rtol=1e-4, atol=0, equal_nan=True)
    assert spectral_radius(torch.ones_like, torch.ones(50)) == 0
    assert spectral_radius(lambda z: z / 2, torch.tensor([1.0, -math.inf])) == 0.5
    assert spectral_radius(torch.sin, torch.ones(0, 3), batch_dims=1).shape == (0,)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_it_is_cheap_and_changes_nothing(mode):
    linear = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    cell = nn.Sequential(linear, nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Tanh())
    z = torch.randn(6, 8)
    pending = cell(z).sum()
    calls = []

    def f(z, x):
        calls.append(z)
        return cell(z * x)

    before = copy.deepcopy(cell.state_dict()), torch.get_rng_state()
    with mode():
        found = spectral_radius(f, z.clone(), args=(torch.ones(8),))
    assert len(calls) == 2
    assert not found.requires_grad
    assert all(weight.grad is None for weight in cell.parameters())
    assert_close((cell.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    pending.backward()
    assert found.item() == pytest.approx(dense_radius(cell, z).item(), rel=0.08)


def test_bad_arguments():
    with pytest.raises(ValueError, match="steps"):
        spectral_radius(torch.sin, torch.ones(3), steps=0)
    with pytest.raises(TypeError, match="batch_dims"):
        spectral_radius(torch.sin, torch.ones(3), batch_dim=1)
    with pytest.raises(ValueError, match="shaped like"):
        spectral_radius(torch.sum, torch.ones(3))
