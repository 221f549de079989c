"""Spectra against dense eigenvalues, and error estimates against float64 truth."""

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

from silva_networks import DEQLayer, SolverConfig, diagnose, solve_equilibrium

pytestmark = pytest.mark.cpu("eigenvalues are compared on the host")
KINDS = ["random", "symmetric", "rotation", "skew", "non-normal", "nilpotent"]


def examine(function, z0, *args, **options):
    return diagnose(DEQLayer(function, SolverConfig(anderson_batch_dims=1, **options)), z0, *args)[0]


def matrix(kind, size):
    noise = torch.randn(size, size, dtype=torch.float64) / size**0.5
    basis = torch.linalg.qr(noise).Q
    return {
        "random": 0.8 * noise,
        "symmetric": 0.3 * (noise + noise.T),
        "rotation": 0.9 * basis,
        "skew": 1.5 * (noise - noise.T),
        "non-normal": basis @ (torch.linspace(-0.3, 0.6, size).diag() + 1.2 * noise.triu(1)) @ basis.T,
        "nilpotent": 2 * noise.triu(1),
    }[kind]


@pytest.mark.parametrize("size", [12, 100])
@pytest.mark.parametrize("kind", KINDS)
def test_spectral_radius(kind, size, float64):
    weight, gains = matrix(kind, size), torch.tensor([[1.0], [0.1]])
    finding = examine(lambda z, gain: gain * z @ weight, torch.zeros(2, size), gains, backward_mode="jfb")
    truth = gains[:, 0] * torch.linalg.eigvals(weight).abs().max()
    torch.testing.assert_close(finding.spectral_radius, truth, rtol=0.02, atol=1e-9)


def test_each_sample_has_the_spectrum_of_its_own_jacobian():
    weight, x = torch.randn(80, 80) / 9, torch.randn(3, 80) * torch.tensor([[0.1], [1.0], [4.0]])
    step = lambda z, x: torch.tanh(z @ weight + x)  # noqa: E731
    z = solve_equilibrium(step, x, args=(x,)).z
    truth = torch.linalg.eigvals(weight.double() * (1 - z.double() ** 2)[:, None]).abs().amax(1)
    torch.testing.assert_close(examine(step, x, x).spectral_radius, truth, rtol=0.01, atol=0)


def test_rows_that_a_module_couples_share_one_spectrum():
    finding = examine(lambda z, x: z.mean(0) * 0.7 + x, torch.zeros(4, 3), torch.randn(4, 3))
    assert finding.spectral_radius.tolist() == pytest.approx([0.7] * 4, rel=1e-5)


class OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize(
    "same", [OnceDifferentiable.apply, lambda z: torch.from_numpy(z.numpy())], ids=["once", "numpy"]
)
@torch.no_grad()
def test_maps_that_autograd_cannot_follow_all_the_way(same):
    finding = examine(lambda z: 0.9 * same(z) + 1, torch.zeros(1, 3), solver="picard", max_iter=20)
    assert finding.spectral_radius.item() == pytest.approx(0.9, rel=1e-2)
    assert finding.state_error.item() == pytest.approx(0.9**20, rel=0.05)


def state_and_gradient(weight, x, **options):
    weight = weight.clone().requires_grad_()
    config = SolverConfig(on_failure="ignore", **options)
    z = solve_equilibrium(lambda z: torch.tanh(z @ weight + x), torch.zeros_like(x), config).z
    return z.detach(), torch.autograd.grad(z, weight, torch.arange(z.numel()).cos().view_as(z).to(z))[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tol": 0.0},
        {"tol": 1e-3, "backward_tol": 1e-6},
        {"backward_tol": 1e-2},
        {"solver": "picard", "max_iter": 25},
        {"backward_mode": "jfb", "tol": 1e-3},
        {"backward_mode": "neumann", "neumann_terms": 20},
        {"backward_mode": "unrolled", "tol": 1e-3},
        {"backward_mode": "shine", "tol": 1e-3},
        {"backward_mode": "reversible", "max_iter": 12},
    ],
    ids=str,
)
def test_error_estimates(options):
    weight, x = 2.9 * matrix("symmetric", 48).float() * 0.4, 0.05 * torch.randn(1, 48)
    found, truth = state_and_gradient(weight, x, **options), state_and_gradient(weight.double(), x.double())
    state_error, gradient_error = ((a - b).norm() / b.norm() for a, b in zip(found, truth, strict=True))
    finding = examine(lambda z: torch.tanh(z @ weight + x), torch.zeros_like(x), **options)
    assert finding.state_error / state_error == pytest.approx(1, abs=0.7 if options.get("tol") == 0 else 0.15)
    slack = 10 if options.get("tol") == 0 else 3  # At the floor the true error is one draw of rounding.
    assert 1 / 3 < finding.gradient_error / gradient_error < slack


def test_the_rounding_that_a_nearly_singular_map_magnifies():
    slopes = torch.tensor([0.1, 0.9999])
    start = torch.tensor([[1.0, 0.95]])

    def f(z):
        return slopes * (z - 1) + 1

    error = (solve_equilibrium(f, start, batch_dims=1).z - 1).norm() / 2**0.5
    finding = examine(f, start)
    assert finding.forward.verdicts == ("converged",)
    assert finding.state_error.item() == pytest.approx(
        error.item(), rel=0.15, abs=6e-4
    )  # ε/2 over 1 − slope.


def test_under_autocast():
    linear, x = nn.Linear(40, 40), torch.randn(3, 40)
    step = lambda z, x: torch.tanh(linear(z) + x)  # noqa: E731
    exact = examine(step, x, x)
    with torch.autocast("cpu", torch.bfloat16):
        rough = examine(step, x, x)
    assert rough.ok
    assert 1e-4 < rough.state_error.max() < 2e-2
    torch.testing.assert_close(rough.spectral_radius, exact.spectral_radius, rtol=0.05, atol=0)
