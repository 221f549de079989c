import math

import pytest
import torch
from scipy import sparse
from scipy.sparse.linalg import spsolve
from torch.testing import assert_close

import silva_networks as silva

BUILDERS = [silva.make_periodic_elliptic_dataset, silva.make_darcy_dataset, silva.make_navier_stokes_dataset]


def derivative(field, axis, length):
    return (field.roll(-1, axis) - field.roll(1, axis)) * field.shape[axis] / (2 * length)


def laplacian(field, length):
    return sum(
        (field.roll(1, a) - 2 * field + field.roll(-1, a)) * (field.shape[a] / length) ** 2 for a in (2, 3)
    )


@pytest.mark.parametrize("build", BUILDERS)
def test_the_target_obeys_its_equation_and_another_field_does_not(build):
    state = torch.get_rng_state()
    data = build(samples=2, height=15, width=20, dtype=torch.float64)
    assert torch.get_rng_state().equal(state)
    assert data.target.shape == (2, 1, 15, 20)
    assert data.coordinates.shape == (15, 20, 2)
    assert data.equation_residual().abs().max() < 1e-10
    assert data.equation_residual(1.1 * data.target).abs().max() > 0.01
    assert not build(samples=2, height=15, width=20, seed=1).target.equal(data.target.float())
    with pytest.raises(ValueError, match="candidate must have shape"):
        data.equation_residual(data.target[0])


@pytest.mark.parametrize(
    ("build", "field", "sizes"),
    list(zip(BUILDERS, ("target", "coefficient", "forcing"), ((16, 32), (9, 17), (16, 32)), strict=True)),
)
def test_a_seed_gives_the_same_functions_on_every_grid(build, field, sizes):
    coarse, fine = (getattr(build(samples=2, height=n, width=n), field) for n in sizes)
    assert_close(coarse, fine[..., ::2, ::2])


def test_the_elliptic_set_against_finite_differences():
    data = silva.make_periodic_elliptic_dataset(samples=1, height=128, width=96, mass=7, dtype=torch.float64)
    assert_close(7 * data.target - laplacian(data.target, 1), data.forcing, atol=0.01, rtol=0)


def test_darcy_against_a_sparse_solve():
    data = silva.make_darcy_dataset(samples=1, height=9, width=12, low=2, high=5, dtype=torch.float64)
    a = data.coefficient[0, 0]
    assert a.unique().tolist() == [2, 5]
    matrix, load = sparse.lil_matrix(sparse.eye(108)), torch.zeros(9, 12, dtype=torch.float64)
    for i in range(1, 8):
        for j in range(1, 11):
            matrix[12 * i + j, 12 * i + j], load[i, j] = 0, 1
            for k, m, cells in ((i - 1, j, 8), (i + 1, j, 8), (i, j - 1, 11), (i, j + 1, 11)):
                conductance = float(a[i, j] + a[k, m]) / 2 * cells**2
                matrix[12 * i + j, 12 * i + j] += conductance
                matrix[12 * i + j, 12 * k + m] = -conductance
    assert_close(data.target.flatten(), torch.tensor(spsolve(matrix.tocsr(), load.flatten().numpy())))


def test_navier_stokes_against_finite_differences():
    n, length = 128, 2 * math.pi
    data = silva.make_navier_stokes_dataset(samples=1, height=n, width=n, viscosity=0.1, dtype=torch.float64)
    vorticity, k = data.target, torch.fft.fftfreq(n, 1 / n)
    stream = torch.fft.ifft2(torch.fft.fft2(vorticity) / (k[:, None] ** 2 + k**2).clamp_min(1)).real
    (psi_x, psi_y), (w_x, w_y) = (
        [derivative(f, axis, length) for axis in (2, 3)] for f in (stream, vorticity)
    )
    curl = derivative(data.forcing[:, 1:], 2, length) - derivative(data.forcing[:, :1], 3, length)
    assert_close(psi_y * w_x - psi_x * w_y - 0.1 * laplacian(vorticity, length), curl, atol=0.03, rtol=0)
    with pytest.raises(ValueError, match="finer grid"):
        silva.make_navier_stokes_dataset(height=12)


def test_the_poisson_set_has_poisson_noise():
    data = silva.make_poisson_inverse_dataset(
        samples=16, height=32, width=24, exposure=8, dtype=torch.float64
    )
    counts, mean = 8 * data.observation, 8 * data.forward_operator(data.clean)
    assert counts.equal(counts.round())
    assert not data.expected_equation_residual().any()
    scores = (counts - mean) / mean.sqrt()
    assert abs(scores.mean()) < 0.03
    assert abs(scores.var() - 1) < 0.05
    assert data.data_fidelity(data.clean) < data.data_fidelity(1.2 * data.clean)
