import math

import pytest
import torch
from torch.testing import assert_close

from silva_networks import ConvergenceError, ConvergenceWarning, SILVAImplicitDAEStep, make_linear_dae_dataset
from silva_networks.families.dae.tableaus import collocation_tableau
from silva_networks.tasks.builtin import power_network

LINEAR_SOLVERS = ["dense", "gmres"]
collocation = SILVAImplicitDAEStep.collocation


def one(value=1.0):
    return torch.full((1, 1), value)


def test_tableaus_match_the_books_and_keep_their_precision(float64):
    radau, root = collocation_tableau("radau", 2), math.sqrt(3) / 6
    assert_close(radau.a, torch.tensor([[5 / 12, -1 / 12], [3 / 4, 1 / 4]]), atol=1e-15, rtol=0)
    gauss = collocation("gauss", 2).half().tableau
    assert_close(gauss.a, torch.tensor([[0.25, 0.25 - root], [0.25 + root, 0.25]]), atol=1e-15, rtol=0)
    large = collocation_tableau("gauss", 100)
    assert_close(large.a @ large.c**30, large.c**31 / 31, atol=1e-13, rtol=0)


@pytest.mark.parametrize(
    ("kind", "stages", "order"),
    [("radau", 1, 1), ("radau", 2, 3), ("radau", 3, 5), ("gauss", 1, 2), ("gauss", 2, 4)],
)
def test_observed_orders_on_a_time_dependent_system(kind, stages, order, float64):
    # z = y·cos t, so y = exp(sin t).
    errors = []
    for steps in (6, 12):
        times = torch.linspace(0, 1, steps + 1)
        y, z = collocation(kind, stages).integrate(
            one(), one(), times, lambda t, y, z: z, lambda t, y, z: z - y * t.cos(), time_dependent=True
        )
        errors.append(torch.cat((y[-1], z[-1] / math.cos(1))) - math.exp(math.sin(1)))
    assert_close((errors[0] / errors[1]).log2(), torch.full((2, 1), float(order)), atol=0.25, rtol=0)


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVERS)
@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
def test_newton_ignores_the_scale_of_an_equation(linear_solver, scale):
    y = one().requires_grad_()
    step = SILVAImplicitDAEStep(linear_solver=linear_solver)(
        y, one(0.0), 0.1, lambda y, z: z - y, lambda y, z: scale * (z - y / 2)
    )
    assert step.algebraic.item() == pytest.approx(0.47619, rel=1e-5)
    assert torch.autograd.grad(step.algebraic, y)[0].item() == pytest.approx(0.47619, rel=1e-4)


def test_a_small_unknown_beside_a_large_one_is_still_solved():
    step = SILVAImplicitDAEStep()(one(1e8), one(1e3), 0.1, lambda y, z: 0 * y, lambda y, z: z**3 - 8)
    assert step.algebraic.item() == pytest.approx(2, rel=1e-5)


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVERS)
def test_a_small_newton_step_is_not_taken_for_a_root(linear_solver):
    step = SILVAImplicitDAEStep(linear_solver=linear_solver)(
        one(1e4), one(1.5), 0.1, lambda y, v: 0 * y, lambda y, v: 1e-12 * (v / 0.025).exp() - 1e-3
    )
    assert step.algebraic.item() == pytest.approx(0.025 * math.log(1e9), rel=1e-4)


def test_a_jacobian_that_is_singular_at_the_start():
    step = SILVAImplicitDAEStep()(one(4.0), one(0.0), 0.1, lambda y, z: 0 * y, lambda y, z: z**2 - y)
    assert abs(step.algebraic.item()) == pytest.approx(2)


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVERS)
def test_a_full_step_that_leaves_the_domain_backtracks(linear_solver):
    model = SILVAImplicitDAEStep(linear_solver=linear_solver)
    assert model(
        one(), one(50.0), 0.1, lambda y, z: 0 * y, lambda y, z: z.log() - y
    ).algebraic.item() == pytest.approx(math.e)


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVERS)
def test_no_root_raises(linear_solver):
    with pytest.raises(ConvergenceError, match="Newton found no root"):
        SILVAImplicitDAEStep(linear_solver=linear_solver)(
            one(), one(0.3), 0.1, lambda y, z: -y, lambda y, z: z**2 + 1
        )


def test_a_budget_warns():
    with pytest.warns(ConvergenceWarning):
        step = SILVAImplicitDAEStep(max_iter=1)(one(), one(9.0), 0.1, lambda y, z: -y, lambda y, z: z**3 - y)
    assert (step.iterations, step.converged) == (1, False)


@pytest.mark.parametrize("linear_solver", LINEAR_SOLVERS)
def test_gradients_reach_captured_tensors_the_step_and_the_time(linear_solver, float64):
    rate, h, now, y = leaves = [torch.tensor(value, requires_grad=True) for value in (-0.7, 0.3, 2.0, 1.5)]
    model = SILVAImplicitDAEStep(linear_solver=linear_solver)
    step = model(y.view(1, 1), torch.zeros(1, 0), h, lambda t, y, z: rate * t * y, None, time=now)
    exact = y / (1 - h * rate * (now + h))
    assert_close(torch.autograd.grad(step.differential.sum(), leaves), torch.autograd.grad(exact, leaves))


def test_the_teaching_data(float64):
    data = make_linear_dae_dataset(dimensions=2, steps=4, dtype=torch.float64)
    y, z = collocation("radau", 3).integrate(
        data.differential[:1], data.algebraic[:1], data.times[:, 0], data.dynamics, data.constraint
    )
    assert_close((y[:, 0], z[:, 0]), (data.differential, data.algebraic))
    assert not data.constraint_residual().any()


def test_robertson(float64):
    def rates(y, z):
        exchange = 0.04 * y[0] - 1e4 * y[1] * z[0]
        return torch.stack((-exchange, exchange - 3e7 * y[1] ** 2))

    marks = torch.tensor([0.4, 40, 4e5, 1e11])
    times = torch.cat((torch.zeros(1), torch.logspace(-6, 10.9, 60), marks)).sort().values
    y, _ = collocation("radau", 5).integrate(
        torch.tensor([[1.0, 0.0]]), one(0.0), times, rates, lambda y, z: y.sum() + z - 1
    )
    expected = [
        [0.98517211, 3.3863954e-5],
        [0.71582707, 9.1855348e-6],
        [4.9382745e-3, 1.9849941e-8],
        [2.0833401e-8, 8.3333608e-14],
    ]
    assert_close(y[torch.isin(times, marks), 0], torch.tensor(expected), rtol=1e-5, atol=0)


def test_the_three_bus_network(float64):
    expected = [
        [-0.266179, 0.267450, 0.067283, -0.108664, 1.018980],
        [0.016326, -0.015990, 0.029217, -0.127838, 1.019472],
    ]
    assert_close(
        power_network.reference(collocation("radau", 5))[[9, 79]], torch.tensor(expected), atol=1e-5, rtol=0
    )


def test_bad_equations_and_tableaus():
    with pytest.raises(ValueError, match=r"dynamics\(y, z\) must have shape \(1\); got \(2,\)"):
        SILVAImplicitDAEStep()(one(), one(), 0.1, lambda y, z: torch.cat((y, z)), lambda y, z: z)
    with pytest.raises(RuntimeError, match="torch.where"):
        SILVAImplicitDAEStep()(one(), one(), 0.1, lambda y, z: y if y > 0 else z, lambda y, z: z)
    with pytest.raises(ValueError, match="sum to 1"):
        SILVAImplicitDAEStep(a=[[1.0]], b=[0.5])
