"""Maps on which a small residual misleads, or acceleration finds another solution than iterating does."""

from collections import Counter

import pytest
import torch
from devices.tf32 import TF32
from hard_problems import outcome
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from silva_networks import ConvergenceError, SolverConfig, solve_equilibrium


def iterated(function, z, steps):
    for _ in range(steps):
        z = function(z)
    return z


@pytest.mark.parametrize("first", range(0, 280, 70))
def test_hard_problems_are_solved(first):
    outcomes = Counter(outcome(seed) for seed in range(first, first + 70))
    assert outcomes["wrong"] == outcomes["raised"] == 0
    assert outcomes["right"] > 65


@pytest.mark.parametrize("seed", [1877, 3319, 4239, 4509, 6101, 6612, 13987, 15205, 16661, 16969])
def test_a_slow_small_entry_is_not_noise_and_no_jump_crosses_a_saddle(seed):
    assert outcome(seed) == "right"


class TestError:
    @pytest.mark.parametrize("rate", [0.9, 0.999, 0.9999])
    @pytest.mark.parametrize("start", [0.0, 0.95])
    def test_a_slow_mode_beside_a_fast_one(self, rate, start):
        rates = torch.tensor([0.1, rate])
        z = solve_equilibrium(lambda z: rates * (z - 1) + 1, torch.tensor([0.0, start])).z
        assert (z - 1).abs().max() < max(1e-4, 2e-7 / (1 - rate))

    def test_a_map_too_slow_for_its_dtype_raises(self):
        features = torch.randn(100, 4, dtype=torch.float64) * torch.tensor([3e3, 1, 1, 1])
        hessian = features.T @ features
        hessian /= torch.linalg.matrix_norm(hessian, 2)

        def descend(dtype):
            matrix = hessian.to(dtype)
            target = matrix.sum(1)
            return solve_equilibrium(lambda w: w - (matrix @ w - target), torch.zeros(4, dtype=dtype)).z

        assert_close(descend(torch.float64), torch.ones(4).double(), atol=1e-7, rtol=0)
        with pytest.raises(ConvergenceError, match="singular"):
            descend(torch.float32)

    def test_an_absolute_tolerance_is_not_met_by_rounding(self):
        weight = torch.randn(50, 50) / 10
        config = SolverConfig(stop_mode="absolute", tol=1e-6, on_failure="ignore")
        result = solve_equilibrium(lambda z: weight @ z + 1e4, torch.zeros(50), config)
        assert not result.converged or (weight @ result.z + 1e4 - result.z).norm() <= 1e-6

    def test_a_wavy_residual_on_a_large_state_is_not_rounding(self):
        with pytest.raises(ConvergenceError):
            solve_equilibrium(lambda z: z + 2 + z.sin(), torch.zeros(3))

    def test_a_small_oscillation_is_not_rounding(self):
        with pytest.raises(ConvergenceError, match="stalled"):
            solve_equilibrium(lambda z: torch.where(z > 1, 0.999, 1.001), torch.zeros(3))


class TestScales:
    @pytest.mark.parametrize("solver", ["auto", "picard", "anderson", "newton"])
    @pytest.mark.parametrize("pack", [tuple, torch.stack], ids=["parts", "rows"])
    def test_a_small_block_is_solved_at_its_own_scale(self, solver, pack):
        rate = torch.tensor(0.95, requires_grad=True)

        def f(z):
            return pack([0.2 * z[0] + 1e6, rate * z[1] + 1e-3])

        z = solve_equilibrium(f, pack([torch.zeros(20), torch.zeros(20)]), SolverConfig(solver)).z
        (slope,) = torch.autograd.grad(1e6 * z[0].sum() + z[1].mean(), rate)
        assert_close((z[1], slope), (torch.full((20,), 0.02), torch.tensor(0.4)), rtol=2e-4, atol=0)

    def test_an_entry_that_is_the_difference_of_large_ones(self):
        weight = torch.randn(30, 30) / 8
        solution = torch.randn(30) * (torch.arange(30) > 4)
        offset = solution - weight @ solution
        z = solve_equilibrium(lambda z: weight @ z + offset, torch.zeros(30)).z
        assert_close(z, solution, atol=1e-5, rtol=0)


class TestWhichSolution:
    def test_power_iteration_finds_the_dominant_eigenvector(self):
        factors = torch.randn(60, 30, 30)
        matrices = factors @ factors.mT / 30

        def step(v, matrices):
            return F.normalize((matrices @ v[..., None])[..., 0], dim=1)

        v = solve_equilibrium(step, torch.randn(60, 30), args=(matrices,), batch_dims=1).z
        top = torch.linalg.eigh(matrices.double()).eigenvectors[..., -1]
        assert ((v * top).sum(1).abs() > 1 - 1e-4).all()

    def test_a_slow_flow_stays_in_its_basin(self):
        starts = torch.linspace(0.01, 6.27, 200)[:, None]
        z = solve_equilibrium(lambda z: z + 0.005 * z.sin(), starts, batch_dims=1).z
        assert_close(z, torch.full_like(z, torch.pi), atol=1e-3, rtol=0)

    @pytest.mark.parametrize("seed", [1e-2, 1e-12])
    def test_a_repelling_point_is_left(self, seed):
        z = solve_equilibrium(lambda z: z + 0.002 * z * (1 - z), torch.tensor(seed)).z
        assert z.item() == pytest.approx(1, abs=1e-3)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_an_epidemic_ends_where_its_steps_do(self, dtype):
        contacts = torch.tensor([0.08, 0.03, 0.2], dtype=dtype)

        def day(people):
            infected = contacts * people[:, 0] * people[:, 1]
            return people + torch.stack((-infected, infected - 0.04 * people[:, 1]), 1)

        start = torch.tensor([[0.99, 0.01]] * 3, dtype=dtype)
        z = solve_equilibrium(day, start, batch_dims=1).z
        assert_close(z, iterated(day, start, 3000), atol=1e-4 if dtype == torch.float32 else 1e-8, rtol=0)

    def test_a_jump_stays_in_the_maps_domain(self, float64):
        likelihood = (
            torch.distributions.Normal(torch.linspace(-3, 3, 7), 1).log_prob(torch.randn(80, 1)).exp()
        )

        def em(weights):
            torch.distributions.Categorical(weights, validate_args=True)
            return F.normalize(likelihood * weights, 1, 1).mean(0)

        start = torch.full((7,), 1 / 7)
        assert_close(solve_equilibrium(em, start).z, iterated(em, start, 4000), atol=1e-6, rtol=0)


class TestPatience:
    @pytest.mark.parametrize("far", [1e4, torch.inf])
    def test_a_signal_crosses_a_long_path(self, far):
        lengths = 1 + torch.rand(400)

        def relax(distances):
            return F.pad(distances, (1, 0))[:-1] + lengths

        assert_close(
            solve_equilibrium(relax, torch.full((400,), far)).z, lengths.cumsum(0), rtol=1e-4, atol=0
        )

    def test_a_long_drift_ends_at_a_wall(self):
        assert solve_equilibrium(lambda z: (z + 0.01).clamp_max(30), torch.zeros(())).z == 30

    def test_a_state_grows_by_many_orders(self, float64):
        z = solve_equilibrium(lambda z: 1.5 * z / (1 + 1e-30 * z), torch.ones(())).z
        assert z.item() == pytest.approx(5e29)

    def test_only_a_failed_row_is_searched_further(self):
        rates, calls = torch.tensor([[1.0]] + [[0.5]] * 31), []

        def f(z, rates):
            calls.append(len(z))
            return rates * z + 1

        config = SolverConfig(on_failure="ignore")
        result = solve_equilibrium(f, torch.zeros(32, 4), config, args=(rates,), batch_dims=1)
        assert result.status == ("singular",) + ("converged",) * 31
        assert calls.count(1) > 4 * calls.count(32)


class TestPrecision:
    @pytest.mark.parametrize(("width", "batch_dims"), [(6, 1), (48, 0), (48, 1)])
    def test_tf32(self, width, batch_dims):
        linear, x = nn.Linear(width, width), torch.randn(16, width, requires_grad=True)

        def run():
            z = solve_equilibrium(
                lambda z: torch.tanh(linear(z) + x), 0 * x.detach(), batch_dims=batch_dims
            ).z
            return z, torch.autograd.grad(z.square().sum(), x)

        with TF32():
            rounded = run()
        assert_close(rounded, run(), atol=3e-3, rtol=0)

    def test_autocast_does_not_loosen_a_float32_map(self):
        with torch.autocast("cpu", torch.bfloat16):
            z = solve_equilibrium(lambda z: 0.99 * z + 0.01, torch.full((3,), 0.8)).z
        assert_close(z, torch.ones(3), atol=1e-4, rtol=0)

    def test_a_float64_state_with_a_float32_map(self):
        weight, x = torch.randn(40, 40) / 10, torch.randn(40, dtype=torch.float64)
        z = solve_equilibrium(lambda z: (weight @ z.float()).double() + x, 0 * x).z
        assert_close(z, torch.linalg.solve(torch.eye(40) - weight.double(), x), atol=1e-5, rtol=0)


@pytest.mark.parametrize("backward_tol", [1e-3, 1e-2])
def test_a_loose_backward_tolerance_does_not_make_a_slow_mode_singular(backward_tol):
    rates = torch.tensor([[0.995, 0.5]], dtype=torch.float64)
    shift = torch.ones((), dtype=torch.float64, requires_grad=True)
    config = SolverConfig(backward_tol=backward_tol)

    def transition(z):
        return rates * z + torch.stack((torch.ones_like(shift), shift))

    z = solve_equilibrium(transition, torch.zeros_like(rates), config).z
    (gradient,) = torch.autograd.grad(z[0, 0] + 0.1 * z[0, 1], shift)
    assert gradient.item() == pytest.approx(0.2, rel=0.02)
