import pytest
import torch
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close

from silva_networks import (
    ConvergenceError,
    ConvergenceWarning,
    DEQLayer,
    SolverConfig,
    SolveRecorder,
    fixed_point_correction,
    jacobian_regularization,
    solve_equilibrium,
)
from silva_networks.solvers.problem import Problem
from silva_networks.solvers.solve import solve

SOLVERS = ["auto", "picard", "anderson", "broyden", "newton"]
BACKWARD_SOLVERS = ["auto", "gmres", "picard", "anderson", "broyden"]


def scalar(value):
    return torch.tensor(value, requires_grad=True)


def affine(rate, x, start=0.0, **options):
    return solve_equilibrium(lambda z: rate * z + x, torch.full_like(x, start), SolverConfig(**options))


def slope(rate, **options):
    x = scalar(1.0)
    return float(grad(affine(rate, x, **options).z, x)[0])


def tanh_layer(w, x, **options):
    config = SolverConfig(**{"anderson_batch_dims": 1, **options})
    return solve_equilibrium(lambda z, x: torch.tanh(z @ w + x), torch.zeros_like(x), config, args=(x,)).z


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("start", [0.0, 10.0])
def test_the_gradient_is_not_truncated(solver, start):
    assert slope(0.9, solver=solver, start=start) == pytest.approx(10, rel=2e-4)


@pytest.mark.parametrize("backward_solver", BACKWARD_SOLVERS)
@pytest.mark.parametrize("batch_dims", [0, 1])
def test_agrees_with_a_dense_solve(backward_solver, batch_dims, float64):
    w, x, g = 0.95 * torch.linalg.qr(torch.randn(40, 40)).Q, 0.2 * torch.randn(3, 40), torch.randn(3, 40)
    z = tanh_layer(w, x.requires_grad_(), backward_solver=backward_solver, anderson_batch_dims=batch_dims)
    slopes = 1 - z.detach() ** 2
    expected = slopes * torch.linalg.solve(torch.eye(40) - w * slopes[:, None], g)
    assert_close(grad(z, x, g)[0], expected)


@pytest.mark.parametrize("backward_solver", BACKWARD_SOLVERS)
@pytest.mark.parametrize("weight", [0.0, 1e-30, 1e-8, 1e20])
def test_the_gradient_scales_with_the_loss(backward_solver, weight):
    x = scalar(1.0)
    (weight * affine(0.5, x, backward_solver=backward_solver).z).backward()
    assert float(x.grad) == pytest.approx(2 * weight, rel=1e-4, abs=0)


def derivatives(count, **options):
    x = scalar(0.5)
    values = [solve_equilibrium(lambda z: x * z + 1, torch.zeros(()), SolverConfig(**options)).z]
    for _ in range(count):
        values += grad(values[-1], x, create_graph=True)
    return [value.item() for value in values[1:]]


@pytest.mark.parametrize("solver", SOLVERS)
def test_second_derivative(solver):
    assert derivatives(2, solver=solver) == pytest.approx([4, 16], rel=2e-4)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_derivatives_are_exact_to_their_order_and_raise_beyond_it(order, float64):
    assert derivatives(order, derivative_order=order) == pytest.approx([4, 16, 96, 768][:order])
    with pytest.raises(RuntimeError, match="derivative_order"):
        derivatives(order + 1, derivative_order=order)


def test_finite_differences_to_second_order(float64):
    inputs = (torch.randn(3, 3).mul(0.4).requires_grad_(), torch.randn(2, 3, requires_grad=True))
    assert gradcheck(lambda w, x: tanh_layer(w, x, tol=1e-13), inputs)
    assert gradgradcheck(lambda w, x: tanh_layer(w, x, tol=1e-13), inputs)


def test_hessian_vector_product_and_gradient_penalty_match_unrolling(float64):
    w, x, v = 0.2 * torch.randn(4, 4), torch.randn(2, 4, requires_grad=True), torch.randn(4, 4)

    def unrolled(w, x):
        z = torch.zeros_like(x)
        for _ in range(150):
            z = torch.tanh(z @ w + x)
        return z

    def second_order(layer):
        product = torch.autograd.functional.hvp(lambda w: layer(w, x).pow(3).sum(), w, v)[1]
        weight = w.clone().requires_grad_()
        loss = layer(weight, layer(weight, x)).pow(3).sum()
        return product, grad(loss + grad(loss, x, create_graph=True)[0].square().sum(), weight)

    assert_close(second_order(tanh_layer), second_order(unrolled))


def test_a_loss_on_the_gradient_takes_three_linear_solves(float64):
    w, x = (0.2 * torch.randn(4, 4)).requires_grad_(), torch.randn(2, 4, requires_grad=True)
    with SolveRecorder() as recorder:
        (force,) = grad(tanh_layer(w, x).pow(3).sum(), x, create_graph=True)
    force.square().sum().backward()
    assert recorder.backward.solves == 3


def test_a_chain_of_a_familys_solves_that_share_a_weight_is_solved_once_each(float64):
    gain = torch.tensor(0.5, requires_grad=True)
    x = torch.ones(1)
    with SolveRecorder() as recorder:
        for _ in range(5):
            x = solve(
                Problem(lambda z, x: gain * z + x, torch.zeros(1), (x,), trusted=True), SolverConfig()
            ).z
    (first,) = grad(x, gain, create_graph=True)  # x = (1 − gain)⁻⁵
    assert recorder.backward.solves == 5
    assert [first.item(), grad(first, gain)[0].item()] == pytest.approx([5 * 2**6, 30 * 2**7])


def test_captured_tensors_even_when_rebound():
    first, b = scalar(0.5), scalar(1.0)
    a = first
    z = solve_equilibrium(lambda z: a * z + b, torch.zeros(())).z
    a = scalar(0.9)
    z.backward()
    assert (float(first.grad), float(b.grad)) == pytest.approx((4, 2), rel=1e-4)
    assert a.grad is None


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(0.5))

    def forward(self, z, x):
        return self.rate * z + x


def test_eval_keeps_gradients():
    x = scalar(1.0)
    DEQLayer(Affine()).eval()(torch.zeros(()), x).backward()
    assert float(x.grad) == pytest.approx(2, rel=1e-4)


def test_functional_call():
    rate = scalar(0.75)
    z = torch.func.functional_call(DEQLayer(Affine()), {"transition.rate": rate}, (torch.zeros(()), 1.0))
    assert float(grad(z, rate)[0]) == pytest.approx(16, rel=2e-4)


def test_the_callers_graph_survives():
    x = scalar(1.0)
    injection = x.exp()
    total = affine(0.5, injection).z + affine(0.75, injection).z
    for _ in range(2):
        assert float(grad(total, x, retain_graph=True)[0]) == pytest.approx(6 * torch.e, rel=1e-4)


def test_nothing_to_differentiate_gives_no_graph():
    assert not affine(0.5, torch.ones(2)).z.requires_grad


def test_a_map_that_ignores_the_state():
    x = scalar(3.0)
    assert grad(solve_equilibrium(lambda z: x, torch.zeros(())).z, x) == (1,)


def test_the_solution_can_be_changed_in_place():
    x = torch.ones(2, 2, requires_grad=True)
    affine(0.5, x, anderson_batch_dims=1).z.mul_(3).sum().backward()
    assert_close(x.grad, torch.full((2, 2), 6.0), rtol=1e-4, atol=0)


@pytest.mark.parametrize("backward_solver", BACKWARD_SOLVERS)
def test_a_singular_backward_solve_raises(backward_solver):
    z = affine(1.0, torch.zeros(3, requires_grad=True), backward_solver=backward_solver).z
    with pytest.raises(ConvergenceError, match=r"backward solve(.|\n)*singular"):
        z.sum().backward()


def test_backward_options_and_record():
    result = affine(0.9, scalar(1.0), backward_solver="picard", backward_max_iter=2)
    assert result.backward is None
    with pytest.warns(ConvergenceWarning, match="backward_max_iter"):
        result.z.backward()
    assert (result.backward.iterations, result.backward.converged) == (2, False)
    assert 9.9 < slope(0.9, backward_solver="picard", backward_tol=1e-2) < 9.999
    assert (
        1.9 < slope(0.5, backward_solver="picard", backward_tol=0.05, backward_stop_mode="absolute") < 1.999
    )


def test_an_overflowed_gradient_passes_through_for_the_loss_scaler():
    x = torch.ones(2, requires_grad=True)
    (affine(0.5, x).z.sum() * torch.inf).backward()
    assert not x.grad.isfinite().any()


def test_backward_repeats_bit_for_bit():
    w, x = (1.1 * torch.randn(32, 32) / 32**0.5).requires_grad_(), torch.randn(8, 32)
    first, *others = (grad(tanh_layer(w, x).square().sum(), w)[0] for _ in range(40))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"backward_mode": "jfb"}, 1),
        ({"backward_mode": "phantom", "phantom_steps": 3}, 1 + 0.9 + 0.81),
        ({"backward_mode": "phantom", "phantom_steps": 2, "phantom_tau": 0.5}, 0.5 * (1 + 0.95)),
        ({"backward_mode": "neumann", "neumann_terms": 3}, 1 + 0.9 + 0.81),
        ({"backward_mode": "neumann", "neumann_terms": 2, "phantom_tau": 0.5}, 0.5 * (1 + 0.95)),
    ],
)
@pytest.mark.parametrize("solver", SOLVERS)
def test_approximate_modes_give_their_formula(options, expected, solver):
    assert slope(0.9, solver=solver, **options) == pytest.approx(expected, rel=1e-5)


def test_a_diverging_neumann_series_raises():
    with pytest.raises(RuntimeError, match="Neumann series diverges"):
        slope(-15.0, backward_mode="neumann")


def test_unrolled_differentiates_the_steps_taken():
    assert slope(0.9, backward_mode="unrolled", max_iter=3, on_failure="ignore") == pytest.approx(2.71)


@pytest.mark.parametrize("solver", ["picard", "anderson", "broyden"])
def test_unrolled_is_the_gradient_of_the_finite_iteration(solver, float64):
    inputs = (torch.randn(5, 5).mul(0.4).requires_grad_(), torch.randn(2, 5, requires_grad=True))
    options = {"solver": solver, "backward_mode": "unrolled", "max_iter": 4, "on_failure": "ignore"}
    assert gradcheck(lambda w, x: tanh_layer(w, x, **options), inputs)
    assert slope(0.9, solver=solver, backward_mode="unrolled") == pytest.approx(10, rel=1e-6)


def test_shine_is_exact_in_one_dimension_and_improves_with_refinement(float64):
    assert slope(0.9, backward_mode="shine") == pytest.approx(10)
    w, x = 0.3 * torch.randn(6, 6), torch.randn(4, 6, requires_grad=True)
    exact = grad(tanh_layer(w, x).sum(), x)[0]
    rough, refined = (
        (grad(tanh_layer(w, x, backward_mode="shine", shine_refine_steps=steps).sum(), x)[0] - exact).norm()
        for steps in (0, 15)
    )
    assert refined < 1e-6 < rough < 0.5 * exact.norm()


def test_fixed_point_correction(float64):
    x = scalar(1.0)
    result = affine(0.5, x, solver="picard", indexing=(1, 3, 900))
    assert [state.item() for state in result.states] == pytest.approx([1, 1.75, 2])
    loss = fixed_point_correction(result, lambda z: z, decay=0.5)
    assert loss.item() == pytest.approx(2 + 1.75 / 2 + 1 / 4)
    assert grad(loss, x)[0].item() == pytest.approx(2 + 1 / 2 + 1 / 4)


def test_jacobian_regularization_estimates_the_frobenius_norm():
    w = torch.randn(6, 6, requires_grad=True)
    penalty = jacobian_regularization(lambda z, b: z @ w + b, torch.randn(4000, 6), args=(1.0,), samples=5)
    assert_close(penalty, w.square().sum() / 6, rtol=0.03, atol=0)
    assert_close(grad(penalty, w)[0], w.detach() / 3, rtol=0, atol=0.03)


def test_the_recorder_counts_both_directions():
    with SolveRecorder() as recorder:
        result = affine(0.5, scalar(1.0))
        affine(1.0, torch.ones(1), on_failure="ignore")
    affine(0.5, torch.ones(1))
    result.z.backward()
    assert (recorder.forward.solves, recorder.forward.failed) == (2, 1)
    assert (recorder.backward.solves, recorder.backward.iterations) == (1, result.backward.iterations)
