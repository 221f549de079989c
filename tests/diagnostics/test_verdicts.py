"""Each way of failing is told apart, sample by sample, on maps whose behaviour is known."""

import math
import random

import numpy as np
import pytest
import torch

from silva_networks import SolverConfig, diagnose, solve_equilibrium

pytestmark = pytest.mark.cpu("the maps draw on the host")


def examine(function, z0, *args, **options):
    config = SolverConfig(anderson_batch_dims=1, **options)
    diagnosis = diagnose(solve_equilibrium, function, z0, config, args=args)
    assert diagnosis.stopped_by is None
    (finding,) = diagnosis
    assert finding.note == ""
    return finding


def affine(z, slope):
    return slope * z + 1


def test_samples_of_one_batch_get_their_own_verdicts():
    slopes = torch.tensor([[0.5], [-1.0], [3.0], [math.nan], [0.999], [1.0]])
    finding = examine(affine, torch.zeros(6, 3), slopes, solver="picard", max_iter=60)
    expected = ("converged", "cycled", "diverged", "non-finite", "budget spent", "singular")
    assert finding.forward.verdicts == expected
    assert not finding.ok
    assert len(finding.remedies) == 5
    torch.testing.assert_close(finding.spectral_radius, slopes[:, 0].abs().double(), equal_nan=True)


@pytest.mark.parametrize("angle", [math.pi / 2, 1.0])
def test_a_rotation_cycles_under_plain_steps_only(angle):
    turn = torch.tensor([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    plain, auto = (examine(lambda z: z @ turn + 1, torch.zeros(1, 2), solver=s) for s in ("picard", "auto"))
    assert (plain.forward.verdicts, auto.forward.verdicts) == (("cycled",), ("converged",))
    assert sorted(auto.eigenvalues[0].angle().tolist()) == pytest.approx([-angle, angle])


@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        (lambda z: torch.where(z > 0.3, -1.0, 1.0) + 0 * z, "cycled"),
        (lambda z: z * z + 1, "diverged"),
        (lambda z: z + 1, "singular"),
        (lambda z: (z - 1).log(), "non-finite"),
    ],
)
def test_maps_without_a_fixed_point(function, verdict):
    assert examine(function, torch.zeros(1, 2)).forward.verdicts == (verdict,)


@pytest.mark.parametrize("size", [1e-3, 1.0])
@pytest.mark.parametrize("source", ["python", "numpy", "generator"])
def test_randomness_that_cannot_be_frozen(source, size):
    generator = torch.Generator().manual_seed(0)
    draw = {
        "python": lambda: torch.tensor([random.random() for _ in range(8)]),
        "numpy": lambda: torch.from_numpy(np.random.rand(8)).float(),
        "generator": lambda: torch.rand(8, generator=generator),
    }[source]
    finding = examine(lambda z: z / 2 + 1 + size * draw(), torch.zeros(1, 8), max_iter=30)
    assert finding.forward.verdicts == ("random map",)


def test_dropout_is_not_a_random_map():
    finding = examine(lambda z: torch.dropout(z, 0.5, True) / 4 + 1, torch.zeros(2, 16))
    assert finding.forward.verdicts == finding.backward.verdicts == ("converged",) * 2
    assert finding.spectral_radius.tolist() == [0.5, 0.5]


def test_rounding_floor():
    weight, x = torch.randn(64, 64) / 12, torch.randn(3, 64)
    accepted = examine(lambda z: torch.tanh(z @ weight + x), torch.zeros(3, 64), tol=1e-12)
    assert accepted.ok
    assert set(accepted.forward.verdicts) == {"rounding floor"}
    coarse = examine(lambda z: torch.tanh(z.bfloat16().float() @ (2 * weight) + x), x, max_iter=100)
    assert coarse.ok
    assert set(coarse.forward.verdicts) - {"converged"} == {"rounding floor"}


def test_a_small_residual_on_a_smooth_map_is_a_spent_budget():
    finding = examine(affine, torch.zeros(1, 4), torch.tensor([[0.5]]), solver="picard", max_iter=14)
    assert finding.forward.verdicts == ("budget spent",)
    assert "max_iter" in finding.remedies[0]


@pytest.mark.parametrize("activation", [torch.tanh, torch.relu])
def test_curvature_and_kinks_are_not_taken_for_rounding(activation):
    weight, x = torch.randn(32, 32) / 8, torch.randn(200, 32)
    finding = examine(lambda z, x: activation(z @ weight + x), x, x, solver="picard", max_iter=8)
    assert (finding.forward.residuals < 1e-2).sum() > 50
    assert set(finding.forward.verdicts) <= {"converged", "budget spent"}


@pytest.mark.parametrize("differentiated", [False, True])
def test_backward_failures_after_a_good_forward_solve(differentiated):
    slopes = torch.tensor([[0.5], [1.0], [-1.0], [3.0], [0.99]], requires_grad=differentiated)
    options = {"backward_solver": "picard", "backward_max_iter": 40}
    finding = examine(lambda z, slope: slope * (z - 1) + 1, torch.ones(5, 2), slopes, **options)
    assert finding.forward.ok
    assert finding.backward.verdicts == ("converged", "singular", "cycled", "diverged", "budget spent")
    assert any("backward_max_iter" in remedy for remedy in finding.remedies)


def test_an_infinite_slope_is_a_backward_failure():
    finding = examine(lambda z, x: z.sqrt() / 2 + x, torch.zeros(2, 1), torch.tensor([[0.0], [1.0]]))
    assert finding.forward.ok
    assert finding.backward.verdicts == ("non-finite", "converged")


@pytest.mark.parametrize("budget", [5, None])
@pytest.mark.parametrize("function", [lambda z: 1 + 1.2 * (z - 1), lambda z: 1 - 1.2 * (z - 1)])
def test_a_solve_that_ends_near_a_repelling_point_has_not_diverged(function, budget):
    finding = examine(function, torch.full((1, 2), 1.0005), solver="picard", max_iter=budget)
    assert finding.forward.residuals < 3e-3
    assert finding.forward.verdicts == ("unstable",)
    assert "SolverConfig.for_training()" in finding.remedies[0]


def test_leaving_a_repelling_point_for_an_attracting_one_is_a_spent_budget():
    start = torch.full((1, 2), 1e-4, dtype=torch.float64)
    finding = examine(lambda z: 5 + torch.tanh(1.03 * (z - 5)), 5 + start, solver="picard", max_iter=5)
    assert finding.forward.verdicts == ("budget spent",)


def test_an_absolute_tolerance_under_the_rounding_floor():
    weight = torch.randn(64, 64) / 12
    finding = examine(
        lambda z: torch.tanh(z @ weight + 1), torch.zeros(1, 64), tol=1e-12, stop_mode="absolute"
    )
    assert not finding.ok
    assert finding.forward.verdicts == ("rounding floor",)
