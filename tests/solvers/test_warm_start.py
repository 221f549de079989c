"""A `WarmStart` saves evaluations along a sequence, and changes no answer."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from silva_networks import ConvergenceWarning, DEQLayer, SolverConfig, WarmStart, solve_equilibrium


def path(steps, *shape):
    """Inputs that oscillate smoothly."""
    phase = 6 * torch.rand(shape)
    return [(phase + 0.05 * step).sin().requires_grad_() for step in range(steps)]


def symmetric(size, radius):
    basis = torch.linalg.qr(torch.randn(size, size))[0]
    return basis * torch.linspace(-0.5, radius, size) @ basis.T


@pytest.mark.parametrize("solver", ["auto", "picard", "anderson"])
@pytest.mark.parametrize("is_smooth", [True, False])
def test_states_and_gradients_are_those_of_a_dense_solve(solver, is_smooth):
    weight = symmetric(12, 0.9)
    inverse = torch.linalg.inv(torch.eye(12) - weight.double())
    inputs = path(20, 3, 12) if is_smooth else [torch.randn(3, 12, requires_grad=True) for _ in range(8)]
    layer = DEQLayer(lambda z, x: z @ weight + x, SolverConfig(solver, tol=1e-4), batch_dims=1)
    warm_start = WarmStart()
    for x in inputs:
        z = layer(torch.zeros(3, 12), x, warm_start=warm_start)
        (z.square().sum() / 2).backward()
        expected = x.detach().double() @ inverse
        for found, truth in ((z, expected), (x.grad, expected @ inverse)):
            assert ((found - truth).norm(dim=1) < 1e-3 * truth.norm(dim=1)).all()


def test_it_halves_the_evaluations_in_both_directions():
    weight = symmetric(16, 0.8)
    layer = DEQLayer(lambda z, x: torch.tanh(z @ weight + 0.3 * x), SolverConfig(tol=1e-4))

    def cost(x, warm_start):
        result = layer(torch.zeros(1, 16), x, warm_start=warm_start, return_result=True)
        result.z.square().sum().backward()
        return torch.tensor([result.evaluations, result.backward.evaluations])

    inputs = path(30, 1, 16)
    warm_start = WarmStart()
    costs = [cost(x, warm_start) for x in inputs]
    assert (sum(costs[-5:]) < sum(cost(x, None) for x in inputs[-5:]) / 2).all()
    warm_start.reset()
    assert torch.equal(cost(inputs[0], warm_start), costs[0])


@pytest.mark.usefixtures("float64")
def test_second_derivatives_match_the_closed_form():
    warm_start = WarmStart()
    for x in torch.linspace(0.3, 0.6, 8):
        x.requires_grad_()
        z = solve_equilibrium(lambda z, x: x * z + 1, torch.zeros(()), args=(x,), warm_start=warm_start).z
        (first,) = torch.autograd.grad(z, x, create_graph=True)
        (second,) = torch.autograd.grad(first, x)
        assert_close((z, first, second), (1 / (1 - x), (1 - x) ** -2, 2 * (1 - x) ** -3))


def test_a_conserved_sum_comes_from_each_start_and_gives_it_its_gradient():
    chain = torch.tensor([[0.7, 0.3], [0.1, 0.9]])
    warm_start = WarmStart()
    for total in (1.0, 2.0, 5.0, 3.0, 4.0):
        start = torch.tensor([total, 0.0], requires_grad=True)
        z = solve_equilibrium(lambda z: z @ chain, start, warm_start=warm_start).z
        z[0].backward()
        assert_close(z, total * torch.tensor([0.25, 0.75]), rtol=1e-4, atol=0)
        assert_close(start.grad, torch.full((2,), 0.25), rtol=1e-3, atol=0)


@pytest.mark.parametrize("raises", [False, True])
def test_a_guess_outside_the_domain_is_dropped(raises):
    def f(z, x):
        if raises and (z > x).any():
            raise ValueError("outside")
        return x - (x - z).sqrt()

    warm_start = WarmStart()
    for x in map(torch.tensor, (9.0, 9.0, 9.0, 3.0, 3.5)):
        z = solve_equilibrium(f, torch.zeros(()), args=(x,), warm_start=warm_start).z
        assert_close(z, x - 1, rtol=1e-4, atol=0)


def test_a_map_with_two_branches_turns_it_off():
    warm_start = WarmStart()

    def solve(x):
        return solve_equilibrium(lambda z: (2 * z + x).tanh(), torch.zeros(()), warm_start=warm_start).z

    assert solve(0.1) > 0.9
    with pytest.warns(ConvergenceWarning, match="several"):
        assert solve(-0.1) < -0.9
    assert all(solve(x) * x > 0 for x in (0.1, -0.1, 0.1))


@pytest.mark.parametrize(
    "options",
    [
        {"config": SolverConfig(backward_mode="unrolled")},
        {"config": SolverConfig("picard", max_iter=3, backward_max_iter=3, on_failure="ignore")},
        {"config": SolverConfig(max_iter=0, on_failure="ignore")},
        {"config": SolverConfig.for_training()},
        {
            "config": SolverConfig(backward_mode="jfb"),
            "halt": lambda step: (step.z - step.previous).norm() < 0.1,
        },
    ],
)
def test_an_answer_that_its_steps_make_is_left_alone(options):
    warm_start = WarmStart()
    for x in path(4, 5):
        found = []
        for given in (warm_start, None):
            z = solve_equilibrium(
                lambda z, x: z.cos() / 2 + x, torch.zeros(5), args=(x,), warm_start=given, **options
            ).z
            found.append((z, torch.autograd.grad(z.sum(), x)))
        assert_close(*found, rtol=0, atol=0)


def test_dropout_and_running_statistics_are_as_without_it():
    cells = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))]
    cells.append(copy.deepcopy(cells[0]))
    inputs = path(5, 8, 4)
    found = []
    for cell, warm_start in zip(cells, (WarmStart(), None), strict=True):
        torch.manual_seed(1)
        layer = DEQLayer(lambda z, x, cell=cell: 0.05 * cell(z + x))
        found.append([layer(torch.zeros(8, 4), x, warm_start=warm_start) for x in inputs])
    assert_close(*found, rtol=1e-4, atol=1e-5)
    assert_close(cells[0].state_dict(), cells[1].state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_a_start_of_another_dtype_and_a_change_of_shape(dtype):
    warm_start = WarmStart()
    for rows in (3, 3, 3, 3, 2, 2, 0, 0):
        x = torch.randn(rows, 4, dtype=dtype)
        start = {"a": torch.zeros(rows, 4)}
        result = solve_equilibrium(
            lambda z, x: {"a": z["a"] / 2 + x}, start, args=(x,), batch_dims=1, warm_start=warm_start
        )
        assert_close(result.z["a"], 2 * x, rtol=1e-4, atol=1e-5)


def test_checkpoints_transforms_and_inference_mode_may_come_between():
    warm_start = WarmStart()

    def doubled(x):
        return solve_equilibrium(lambda z: z / 2 + x, torch.zeros(3), warm_start=warm_start).z

    for x in path(4, 3):
        checkpoint(doubled, x, use_reentrant=False).sum().backward()
        assert_close(x.grad, torch.full((3,), 2.0), rtol=1e-4, atol=0)
        assert_close(torch.func.jacrev(doubled)(x), 2 * torch.eye(3), rtol=1e-4, atol=1e-5)
        with torch.inference_mode():
            assert_close(doubled(x), 2 * x, rtol=1e-4, atol=1e-5)


def test_a_gradient_that_overflowed_does_not_spoil_the_next():
    warm_start = WarmStart()
    for x, scale in zip(path(5, 3), (1.0, 1e3, torch.inf, 1e-3, 1.0), strict=True):
        z = solve_equilibrium(lambda z, x: z / 2 + x, torch.zeros(3), args=(x,), warm_start=warm_start).z
        (scale * z.sum()).backward()
        assert not x.grad.isfinite().any() if scale == torch.inf else (x.grad / scale - 2).abs().max() < 1e-4


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="must be a WarmStart"):
        solve_equilibrium(torch.cos, torch.zeros(2), warm_start=torch.zeros(2))
    with pytest.raises(ValueError, match="history"):
        WarmStart(0)
