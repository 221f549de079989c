import math

import pytest
import scipy.optimize
import scipy.special
import torch
from devices.tf32 import TF32
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from silva_networks import (
    ConvergenceError,
    ConvergenceWarning,
    SolverConfig,
    SolveRecorder,
    diagnose,
    solve_root,
)

DTYPES = [torch.float32, torch.float64]


def close(actual, expected, loosen=1):
    """To ten tolerances, for each entry."""
    rtol = loosen * (1e-9 if actual.dtype in (torch.float64, torch.complex128) else 1e-4)
    assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype).expand_as(actual), rtol=rtol, atol=0)


def cube_root(x):
    return solve_root(lambda z, x: z**3 - x, torch.ones_like(x), args=(x,)).z


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("samples", "size"), [(1, 2), (3, 6), (5, 20), (1, 1100)])
def test_the_scales_of_equations_and_unknowns_change_nothing(dtype, samples, size):
    root = (1 + torch.rand(samples, size, dtype=dtype) / 4).requires_grad_()
    rows, columns = 10 ** (12 * torch.rand(2, size, dtype=dtype) - 6)

    def plain(z):
        return z**3 + z + z.roll(1, 1).sin()

    z = solve_root(
        lambda z: rows * (plain(z / columns) - plain(root)), 2 * columns.expand_as(root), batch_dims=1
    ).z
    close(z / columns, root)
    close(torch.autograd.grad((z / columns).sum(), root)[0], 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("g", "start", "root"),
    [
        (lambda z: (z - 1).atan(), 30, 1),
        (lambda z: z.log() - 1, 50, math.e),
        (lambda z: z.sqrt() - 2, 0, 4),
        (lambda z: z**3 - 8, 0, 2),
        (lambda z: z**3 - 8, 1e6, 2),
        (lambda z: z**3 - 2 * z + 2, 0, -1.7692923542386314),
        (lambda z: 1e-12 * (z / 0.025).exp() - 1e-3, 0, 0.025 * math.log(1e9)),
        (lambda z: 1e-12 * (z / 0.025).exp() - 1e-3, 1.5, 0.025 * math.log(1e9)),
        (lambda z: z - 1e-20, 1, 1e-20),
        (lambda z: (z - 1) ** 3, 2, 1),
        (lambda z: z**3, 1, 0),
        (torch.sin, 0.5, 0),
        (lambda z: torch.linalg.cholesky(z.view(1, 1))[0, 0] - 0.1, 9, 0.01),
    ],
)
def test_hard_starts(g, start, root, dtype):
    z = solve_root(g, torch.tensor(start, dtype=dtype)).z
    close(z if root else z + 1, root or 1)


@pytest.mark.parametrize(
    ("g", "start"),
    [
        (lambda z: z**2 + 1, 0.3),
        (lambda z: z * 0 + 1, 0),
        (lambda z: (-(z**2)).exp(), 1e-3),
        (torch.exp, 0),
        (lambda z: (-3 * z).exp(), 1),
        (lambda z: 1 / (z - 1), 1 + 1e-6),
        (lambda z: 1e12 * (z - 1).abs() + 1e7, 2),
        (lambda z: z + torch.where(z < 0, -0.5, 0.5), 2),
    ],
)
def test_a_small_step_or_value_is_no_root(g, start):
    with pytest.raises(ConvergenceError):
        solve_root(g, torch.tensor(float(start)))


def test_a_change_of_sign_is_found_beyond_plateaus_and_at_any_magnitude():
    levels = torch.linspace(-1, 1, 10, dtype=torch.float64)

    def excess(fermi):
        return ((fermi - levels) / 0.02).sigmoid().sum() - 9.3

    close(
        solve_root(excess, levels.new_zeros(())).z, scipy.optimize.brentq(lambda z: excess(z).item(), -3, 3)
    )
    chances = torch.tensor([1e-4, 1e-3, 0.5])
    z = solve_root(lambda z: torch.tensor(0.3).igamma(z) - chances, torch.ones(3), batch_dims=1).z
    close(z, scipy.special.gammaincinv(0.3, chances.tolist()))


@pytest.mark.parametrize("size", [1, 20])
def test_a_failed_sample_leaves_the_others_solved_and_differentiable(size):
    x = torch.tensor([4.0, -1.0, 9.0, torch.nan, 4.1])[:, None].repeat(1, size).requires_grad_()
    config = SolverConfig(on_failure="warn")
    with pytest.warns(ConvergenceWarning):
        result = solve_root(lambda z, x: z**2 - x, torch.ones_like(x), config, args=(x,), batch_dims=1)
    assert result.status == ("converged", "stalled", "converged", "non-finite", "converged")
    result.z[::2].sum().backward()
    close(result.z[::2], x[::2].sqrt())
    close(x.grad[::2], 0.5 / x[::2].sqrt())
    assert not x.grad[1::2].any()


def test_a_jacobian_is_not_shared_with_a_sample_that_it_does_not_fit():
    root = (1 + torch.rand(6, 20)).requires_grad_()
    weights = torch.ones(6, 20)
    weights[2, 7] = 1e-9
    z = solve_root(lambda z: weights * (z - root), torch.zeros(6, 20), batch_dims=1).z
    close(z, root)
    close(torch.autograd.grad(z.sum(), root)[0], 1)


def test_samples_that_are_coupled_after_all(float64):
    x = torch.randn(4, 3, requires_grad=True)
    z = solve_root(lambda z: z + 0.3 * z.mean(0) - x, torch.zeros(4, 3), batch_dims=1).z
    exact = x - 0.3 / 1.3 * x.mean(0)
    cotangent = torch.randn(4, 3)
    assert_close(z, exact)
    assert_close(torch.autograd.grad(z, x, cotangent), torch.autograd.grad(exact, x, cotangent))


def test_first_and_second_derivatives_match_finite_differences(float64):
    def root(w, x):
        return solve_root(lambda z: 1e-9 * (z**3 + z + z.tanh() @ w - x), torch.zeros(2, 3), batch_dims=1).z

    inputs = ((0.2 * torch.randn(3, 3)).requires_grad_(), torch.randn(2, 3, requires_grad=True))
    assert gradcheck(root, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(root, inputs, fast_mode=True)


def test_torch_func(float64):
    x = 1 + torch.rand(3, 2)
    close(vmap(cube_root)(x), x ** (1 / 3))
    close(vmap(grad(lambda x: cube_root(x).sum()))(x), x ** (-2 / 3) / 3)
    for jacobian in (jacrev, jacfwd):
        assert_close(jacobian(cube_root)(x[0]), torch.diag(x[0] ** (-2 / 3) / 3))
    assert_close(hessian(lambda x: cube_root(x).sum())(x[0]), torch.diag(-2 / 9 * x[0] ** (-5 / 3)))


def test_modes_of_pytorch():
    x = torch.tensor([8.0], requires_grad=True)
    checkpoint(cube_root, x, use_reentrant=False).backward()
    close(x.grad, 1 / 12)
    with torch.inference_mode():
        close(cube_root(x * 1), 2)
    with torch.autocast("cpu"):
        close(cube_root(x.bfloat16()), 2)
    assert torch.autograd.grad(cube_root(x), x, torch.tensor([torch.inf]))[0].isfinite().logical_not().all()


@pytest.mark.cpu("the stand-in keeps its data there")
@pytest.mark.parametrize("size", [6, 40])
def test_products_that_round_to_tf32(size):
    layer, x = nn.Linear(size, size), torch.randn(8, size, requires_grad=True)

    def solve():
        z = solve_root(lambda z: layer(z).tanh() + x - z, torch.zeros_like(x), batch_dims=1).z
        return z, torch.autograd.grad(z.square().sum(), x)[0]

    exact = solve()
    with TF32():
        assert_close(solve(), exact, rtol=0.01, atol=0.02)


def test_structured_states_keywords_and_aux():
    x = torch.tensor([4.0, 9.0], requires_grad=True)

    def g(z, *, target):
        inner = z["a"] ** 2
        return {"a": inner - target, "b": z["b"] - z["a"][:, None]}, inner * z["a"]

    start = {"a": torch.ones(2), "b": torch.zeros(2, 3)}
    result = solve_root(g, start, kwargs={"target": x}, batch_dims=1, has_aux=True)
    close(result.z["b"], x.sqrt()[:, None])
    close(torch.autograd.grad(result.aux.sum(), x)[0], 1.5 * x.sqrt())


def test_dropout_is_one_function_throughout():
    x, dropout = torch.ones(8, requires_grad=True), nn.Dropout(0.5)
    z = solve_root(lambda z: z + dropout(z) - x, torch.zeros(8)).z
    assert set((3 * z).round().tolist()) == {1, 3}
    close(torch.autograd.grad(z.sum(), x)[0], z)


def test_complex_equations_that_are_not_holomorphic(float64):
    def root(x):
        return solve_root(lambda z: z + 0.3 * z.conj() * z.abs() - x, torch.zeros_like(x)).z

    x = torch.randn(2, dtype=torch.complex128, requires_grad=True)
    close(root(x) + 0.3 * root(x).conj() * root(x).abs(), x)
    assert gradcheck(root, (x,), fast_mode=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_conserved_sum_is_kept_and_differentiated(dtype):
    rates = torch.tensor([0.3, 0.1], dtype=dtype, requires_grad=True)
    start = torch.tensor([1.0, 0.0], dtype=dtype, requires_grad=True)
    z = solve_root(lambda z: (rates * z).flip(0) - rates * z, start).z
    z[0].backward()
    close(z, [0.25, 0.75])
    close(rates.grad, [-0.625, 1.875])
    close(start.grad, 0.25)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_lazy_markov_chain_keeps_its_mass(dtype):
    logits = (torch.randn(5, 5, dtype=dtype) + 6 * torch.eye(5)).requires_grad_()
    z = solve_root(lambda z: z @ logits.softmax(1) - z, torch.full((5,), 0.2, dtype=dtype)).z
    exact = torch.linalg.matrix_power(logits.double().softmax(1), 1 << 14)[0]
    close(z, exact)
    assert_close(
        torch.autograd.grad(z[0], logits), torch.autograd.grad(exact[0], logits), rtol=1e-3, atol=1e-5
    )


def test_a_root_without_a_derivative_raises_in_backward():
    x = torch.zeros((), requires_grad=True)
    for g in (lambda z: z**3 - x, lambda z: (z.flip(0) - z) + x):
        with pytest.raises(ConvergenceError, match="backward.*\n.*singular"):
            solve_root(g, torch.zeros(2)).z[0].backward()


def mixed(first):
    """Three equations in which the first unknown's is hidden by a change of basis on each side."""
    left, right = torch.eye(3) + 0.3 * torch.randn(2, 3, 3)

    def g(z):
        u = right.to(z) @ z
        return left.to(z) @ torch.cat((first(u[:1]), u[1:] ** 3 + u[1:] - 3))

    return g


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("g", "start"),
    [
        (lambda z: z.sigmoid() - 1, 0),
        (lambda z: z.sigmoid() - 1, 50),
        (lambda z: z.tanh() - 1, -8),
        (lambda z: 1 + (-z).exp() - 1, 0),
        (lambda z: z.atan() - math.pi / 2, 0),
        (lambda z: z.sigmoid() - torch.tensor([0.3, 1]), [0, 0]),
        (lambda z: torch.stack((1 / z[0] + z[1] - 2, z[1] ** 2 - 4)), [1, 1]),
        (lambda z: torch.stack((z[0].erf() - 1, z[1] - z[0] ** 2)), [0, 1]),
        (None, [1, 1, 1]),
    ],
)
def test_an_equation_that_only_tends_to_zero_has_no_root(g, start, dtype):
    with pytest.raises(ConvergenceError, match="infinity"):
        solve_root(g or mixed(lambda u: u.sigmoid() - 1), torch.tensor(start, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_plateaus_and_tails_that_do_have_roots(dtype):
    one = torch.ones((), dtype=dtype)
    close(solve_root(lambda z: (1 - z).relu() ** 2, -2 * one).z, 1)
    assert solve_root(lambda z: z.clamp_max(1) ** 2 - 1, 0.3 * one).z >= 1
    close(solve_root(lambda z: (-z).exp() - 1e-10, 10 * math.log(10) * one).z, 10 * math.log(10))
    saturated = solve_root(lambda z: torch.stack((z[0] - 50, z[1] - z[0].sigmoid())), one * torch.arange(2))
    close(saturated.z, [50, 1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("h", [torch.square, lambda z: z * z - 2 * z + 1, lambda z: z - z.sin()])
def test_a_multiple_root_has_no_gradient_and_its_neighbours_do(h, dtype):
    p = torch.tensor([0, 1e-3], dtype=dtype, requires_grad=True)
    z = solve_root(lambda z: h(z) - p, torch.full_like(p, 2.3)).z
    slope = grad(h)(z[1].detach())
    close(torch.autograd.grad(z[1], p, retain_graph=True)[0], [0, 1 / slope])
    given = solve_root(lambda z: h(z) - p, z.detach()).z
    hidden = solve_root(mixed(lambda u: h(u) - p[0]), torch.full((3,), 1.5, dtype=dtype)).z
    for root in (z, given, hidden):
        with pytest.raises(ConvergenceError, match="double root"):
            root.sum().backward()


def test_forward_mode_at_a_double_root_raises():
    with pytest.raises(ConvergenceError, match="double root"):
        jacfwd(lambda p: solve_root(lambda z: (z - 1) ** 2 - p, torch.tensor(2.3)).z)(torch.zeros(()))


@pytest.mark.parametrize(
    ("g", "start", "at", "slope"),
    [
        (lambda z, p: z**2 - p, [1], 1e-20, 5e9),
        (lambda z, p: z.exp() - 1 - p, [1], 0, 1),
        (lambda z, p: torch.stack((z[0] - z[1] ** 2 - 1 - p, z[1].sin())), [0, 1], 0, 1),
        (lambda z, p: torch.stack((z[0] - p - 1, nn.functional.leaky_relu(z[1] - z[0]))), [0, 3], 0, 1),
    ],
)
def test_tiny_slopes_zeros_and_kinks_keep_their_gradient(g, start, at, slope):
    p = torch.tensor(float(at), requires_grad=True)
    z = solve_root(g, torch.tensor(start).float(), args=(p,)).z
    for root in (z, solve_root(g, z.detach(), args=(p,)).z):
        close(torch.autograd.grad(root[0], p)[0], slope)


def test_padding_at_minus_infinity_stays():
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    z = solve_root(lambda z: z.exp() - x, torch.tensor([0, -torch.inf])).z
    z[0].backward()
    close(z, [math.log(2), -torch.inf])
    close(x.grad, [0.5, 0])


@pytest.mark.parametrize("max_iter", [None, 0])
def test_another_solvers_root_is_checked_and_differentiated(max_iter, float64):
    x = torch.tensor(0.7, requires_grad=True)
    found = torch.tensor(scipy.optimize.brentq(lambda z: math.cos(z) - 0.7 * z, 0, 2))
    result = solve_root(lambda z: z.cos() - x * z, found, SolverConfig(max_iter=max_iter))
    result.z.backward()
    assert (result.iterations, result.converged, result.z.item()) == (0, True, found.item())
    close(x.grad, -found / (found.sin() + x))
    with pytest.raises(ConvergenceError):
        solve_root(lambda z: z.cos() - x * z, found + 1e-3, SolverConfig(max_iter=0, on_failure="raise"))


def test_a_large_root_needs_no_matrix(float64):
    """Bratu's equation, against the gradient that its own linear solve gives."""
    side, rate = 33, torch.tensor(5.0, requires_grad=True)

    def g(u, rate):
        ring = nn.functional.pad(u, (1, 1, 1, 1))
        return (ring[2:, 1:-1] + ring[:-2, 1:-1] + ring[1:-1, 2:] + ring[1:-1, :-2] - 4 * u) * (
            side + 1
        ) ** 2 + rate * u.exp()

    u = solve_root(g, torch.zeros(side, side), args=(rate,)).z
    jacobian = jacrev(g)(u.detach(), 5.0).view(side**2, -1)
    step, slope = torch.linalg.solve(jacobian, -torch.stack((g(u, 5.0), u.exp())).flatten(1).T).T
    assert step.abs().max() < 1e-10
    close(torch.autograd.grad(u.sum(), rate)[0], slope.sum())


@pytest.mark.parametrize("order", [1, 2])
def test_equations_on_a_line(order, float64):
    size, x = 3001, torch.tensor(2.0, requires_grad=True)
    wave = torch.linspace(0, math.pi, size + 2)[1:-1].sin()

    def differences(u):
        padded = nn.functional.pad(u, (order, order))
        return padded[2 * order :] - 2 * u + padded[: -2 * order]

    u = solve_root(lambda u: differences(u - x * wave), torch.zeros(size)).z
    close(u, x * wave)
    close(torch.autograd.grad(u.sum(), x)[0], wave.sum())


def test_a_grid_too_fine_for_float32_is_refused():
    def bratu(u):
        padded = torch.nn.functional.pad(u, (1, 1))
        return (padded[2:] - 2 * u + padded[:-2]) * (len(u) + 1) ** 2 + u.exp()

    assert solve_root(bratu, torch.zeros(1500).double()).z.max() == pytest.approx(0.140539, abs=1e-6)
    with pytest.raises(ConvergenceError, match="float64"):
        solve_root(bratu, torch.zeros(1500))


def test_a_large_root_with_kinks_and_zeros():
    layer, x = nn.Conv2d(3, 3, 3, padding=1), torch.randn(2, 3, 20, 20, requires_grad=True)
    z = solve_root(lambda z: (layer(z) + x).relu() - z, torch.zeros_like(x), batch_dims=1).z
    exact = torch.zeros_like(x)
    for _ in range(60):
        exact = (layer(exact) + x).relu()
    assert_close(z, exact, rtol=1e-4, atol=1e-5)
    assert_close(*(torch.autograd.grad(v.square().sum(), x) for v in (z, exact)), rtol=1e-3, atol=1e-4)


def test_recorders_and_diagnose_see_the_solve():
    x = torch.tensor([8.0, 27.0], requires_grad=True)
    with SolveRecorder() as recorder:
        cube_root(x).sum().backward()
    assert (recorder.forward.solves, recorder.backward.solves) == (1, 1)
    (finding,) = diagnose(cube_root, x).equilibria
    assert finding.state_error.max() < 1e-5
    assert finding.gradient_error.max() < 1e-4


def test_bad_calls():
    with pytest.raises(ValueError, match="shaped like its input"):
        solve_root(lambda z: z.sum(), torch.ones(3))
    with pytest.raises(ValueError, match="solver='anderson'"):
        solve_root(torch.sin, torch.ones(3), SolverConfig(solver="anderson"))
    with pytest.raises(TypeError, match="floating-point"):
        solve_root(torch.sin, 1.0)
    assert solve_root(torch.sin, torch.ones(0, 3), batch_dims=1).z.shape == (0, 3)
