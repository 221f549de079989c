import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, vmap
from torch.testing import assert_close

from silva_networks import ConvergenceError, SolverConfig, diagnose, minimize, solve_qp

DTYPES = [torch.float32, torch.float64]


def close(actual, expected, atol=0.0):
    rtol = 1e-8 if actual.dtype in (torch.float64, torch.complex128) else 2e-4
    expected = torch.as_tensor(expected, dtype=actual.dtype).expand_as(actual)
    assert_close(actual, expected, rtol=rtol, atol=atol * rtol)


def box(v, step):
    return v.clamp(0, 1)


def simplex(v, step):
    sums = v.sort(descending=True).values.cumsum(-1) - 1
    return (v - (sums / torch.arange(1, v.shape[-1] + 1)).amax(-1, True)).relu()


def shrink(weight):
    return lambda v, step: v.sign() * (v.abs() - step * weight).relu()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("units", [(1, 1, 1), (1e-8, 1e5, 1e-4)])
def test_rosenbrock_for_each_sample_at_any_scale(dtype, units):
    a = torch.tensor([1.0, 1.5, -0.5], dtype=dtype, requires_grad=True)
    scale = torch.tensor(units[1:], dtype=dtype)

    def f(z):
        x, y = (z / scale).unbind(1)
        return units[0] * ((a - x) ** 2 + 100 * (y - x**2) ** 2)

    result = minimize(f, scale * torch.tensor([-1.2, 1]).expand(3, 2))
    assert len(result.status) == 3
    close(result.z / scale, torch.stack((a, a**2), 1))
    close(torch.autograd.grad((result.z / scale).sum(), a)[0], 1 + 2 * a, atol=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2, 1100])
@pytest.mark.parametrize(("offset", "power"), [(0, 2), (1e9, 2), (0, 4)])
def test_a_saddle_is_left(dtype, size, offset, power):
    def f(z):
        return offset + (z[1:] - 1).square().sum() - z[0] ** power / power + z[0] ** 6 / 6

    close(minimize(f, torch.zeros(size, dtype=dtype)).z.abs(), 1)


@pytest.mark.parametrize("start", [0.0, 1.0])
@pytest.mark.parametrize(
    "f", [lambda z: z**3, lambda z: -(z**2), torch.exp, lambda z: 2 * z, lambda z: (z - 0.5) ** 3 + 7]
)
def test_no_minimum_raises(f, start):
    with pytest.raises(ConvergenceError):
        minimize(f, torch.tensor(start))


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_infimum_at_infinity_raises(dtype):
    x = torch.randn(30, 3, dtype=dtype)
    labels = (torch.rand(30) < 0.5).to(dtype)
    x[:, 2] = labels * (torch.arange(30) < 10)  # This feature alone separates some of the samples.
    x = x @ torch.randn(3, 3, dtype=dtype)
    for f in (
        lambda z: torch.nn.functional.binary_cross_entropy_with_logits(x @ z, labels),
        lambda z: -z.log_softmax(0)[0],
        lambda z: (z[0] - z[1] - 1) ** 2 - z.sum().tanh(),
    ):
        with pytest.raises(ConvergenceError):
            minimize(f, torch.zeros(3, dtype=dtype))


def test_a_minimum_without_curvature_has_no_gradient():
    p = torch.tensor([0.0, 4], requires_grad=True)
    z = minimize(lambda z: ((z - 1) ** 4 - p * z).sum(), torch.full((2,), 3.0)).z
    close(torch.autograd.grad(z[1], p, retain_graph=True)[0], [0, 1 / 12])
    with pytest.raises(ConvergenceError, match="singular"):
        z[0].backward()


@pytest.mark.parametrize("prox", [box, lambda v, step: v.relu().clamp_max(1)])
def test_at_a_corner_only_feasible_curvature_counts(prox):
    assert not minimize(torch.prod, torch.zeros(2), prox=prox).z.any()
    # The steepest way down leaves the box, and a gentler one does not.
    z = minimize(lambda z: z @ z + 10 * z[0] * z[1] - 2.5 * z[2] * z[3], torch.zeros(4), prox=prox).z
    close(z, [0, 0, 1, 1], atol=1)


def test_flat_minima_are_minima():
    assert abs(minimize(lambda z: (z - 1) ** 4, torch.tensor(3.0)).z - 1) < 1e-4
    assert (minimize(lambda z: (1 - z).relu().square().sum(), torch.tensor([-2.0, 0.3])).z > 1 - 1e-5).all()
    a, b = torch.randn(2, 4), torch.randn(2, requires_grad=True)
    z = minimize(lambda z: (a @ z - b).square().sum(), torch.zeros(4)).z
    close(z, a.pinverse() @ b, atol=1)
    close(torch.autograd.grad(z.sum(), b)[0], a.pinverse().sum(0), atol=1)


def test_a_gradient_that_depends_on_the_way_taken_raises():
    a = torch.randn(2, 4, requires_grad=True)
    with pytest.raises(ConvergenceError, match="singular"):
        minimize(lambda z: (a @ z - 1).square().sum(), torch.zeros(4)).z.sum().backward()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spread", [0, 2])
@pytest.mark.parametrize("kind", ["box", "simplex", "lasso"])
def test_proximal_problems_agree_with_their_programs(kind, spread, dtype):
    size, eye = 8, torch.eye(8, dtype=dtype)
    design = torch.randn(4, 12, size, dtype=dtype) * torch.logspace(-spread / 2, spread / 2, size)
    target = torch.randn(4, 12, dtype=dtype, requires_grad=True)
    weight = torch.tensor(1.5, dtype=dtype, requires_grad=True)
    P, q = design.mT.double() @ design.double(), -(target[:, None] @ design)[:, 0]
    if kind == "lasso":
        both = torch.cat((eye, -eye), 1).double()
        exact = (
            solve_qp(both.T @ P @ both, q.double() @ both + weight, torch.eye(2 * size), 0, None).z @ both.T
        )
    else:
        total = torch.tensor([0.0] * size + [1.0 if kind == "simplex" else -torch.inf])
        exact = solve_qp(P, q, torch.cat((eye, eye.sum(0, True))), total, total.abs().clamp_min(1)).z
    prox = {"box": box, "simplex": simplex, "lasso": shrink(weight)}[kind]
    z = minimize(
        lambda z: ((design @ z[..., None])[..., 0] - target).square().sum(1) / 2, 0 * q.detach(), prox=prox
    ).z
    close(z, exact, atol=1)
    for found, truth in zip(
        *(torch.autograd.grad(v.square().sum() + 0 * weight, (target, weight)) for v in (z, exact)),
        strict=True,
    ):
        close(found, truth, atol=float(truth.abs().max()))


@pytest.mark.parametrize("weight", [1e-2, 1e-3])
@pytest.mark.parametrize("shared", [0, 1])
def test_a_lasso_with_more_features_than_rows(weight, shared):
    x, y = torch.randn(15, 30) + shared * torch.randn(15, 1), torch.randn(15)
    weight = torch.tensor(weight, requires_grad=True)
    z = minimize(lambda z: (x @ z - y).square().sum() / 2, torch.zeros(30), prox=shrink(weight)).z
    # The optimality conditions, in float64, prove that these are the minimum's signs.
    x, y, signs = x.double(), y.double(), z.detach().double().sign()
    used = x[:, signs != 0]
    exact = torch.zeros_like(signs)
    exact[signs != 0] = torch.linalg.solve(used.T @ used, used.T @ y - weight.double() * signs[signs != 0])
    assert exact.sign().equal(signs)
    assert (x.T @ (x @ exact - y)).abs().max() < 1.0001 * weight
    close(z, exact, atol=1)
    close(*(torch.autograd.grad((v * signs).sum(), weight)[0] for v in (z, exact)), atol=100)


@pytest.mark.parametrize("spread", [4, 6])
@pytest.mark.parametrize("kind", ["box", "simplex", "lasso"])
def test_float32_with_badly_scaled_columns(kind, spread):
    x = (torch.randn(30, 10) + torch.randn(30, 1)) * torch.logspace(-spread / 2, spread / 2, 10)
    y, eye = 2 * torch.randn(30), torch.eye(10).double()
    P, q = x.T.double() @ x.double(), -x.T.double() @ y.double()
    if kind == "lasso":  # By its dual.
        inverse = torch.linalg.cholesky(P).cholesky_inverse()
        exact = -inverse @ (q + solve_qp(inverse, inverse @ q, eye, -0.1, 0.1).z)
    else:
        total = torch.tensor([0.0] * 10 + [1.0 if kind == "simplex" else -torch.inf]).double()
        exact = solve_qp(P, q, torch.cat((eye, eye.sum(0, True))), total, total.abs().clamp_min(1)).z
    prox = {"box": box, "simplex": simplex, "lasso": shrink(0.1)}[kind]
    z = minimize(lambda z: (x @ z - y).square().sum() / 2, torch.zeros(10), prox=prox).z
    close(z, exact, atol=float(exact.abs().max()))


def test_a_valley_whose_curvature_float32_rounds_away():
    z = minimize(lambda z: (1.5 - z[0]) ** 2 + 1e4 * (z[1] - z[0] ** 2) ** 2, torch.tensor([-1.2, 1])).z
    close(z, [1.5, 2.25])


def test_constraints_on_functions_that_are_not_convex(float64):
    close(minimize(lambda z: -z.square().sum(), torch.zeros(3), prox=box).z, 1)
    close(minimize(lambda z: z @ torch.tensor([3.0, 1.0, 2.0]), torch.ones(3), prox=simplex).z, [0, 1, 0], 1)
    close(minimize(lambda z: (z * z.log()).sum(), torch.tensor([0.9, 0.05, 0.05]), prox=simplex).z, 1 / 3)
    values = torch.tensor([3.0, 1.0, 2.0])
    z = minimize(lambda z: values @ z**2, torch.tensor([1.0, 0, 0]), prox=lambda v, _: v / v.norm()).z
    close(z.abs(), [0, 1, 0], atol=1)


def test_a_large_problem_with_a_box(float64):
    x = (2 * torch.rand(1500) - 0.5).requires_grad_()
    weights = torch.logspace(-2, 2, 1500)
    z = minimize(lambda z: (weights * (z - x).cosh()).sum(), torch.zeros(1500), prox=box).z
    close(z, x.clamp(0, 1))
    close(torch.autograd.grad(z.sum(), x)[0], (x > 0) & (x < 1), atol=1)


@pytest.mark.parametrize("has_prox", [False, True])
def test_derivatives_to_second_order_and_torch_func(has_prox, float64):
    def solve(x):
        return minimize(
            lambda z: (z.exp() - x * z).sum(), torch.zeros(3), prox=shrink(x[0] / 10) if has_prox else None
        ).z

    def exact(x):
        return (1 + shrink(x[0] / 10)(x - 1, has_prox)).log()

    x = torch.tensor([[2.0, 1.1, 0.4], [3.0, 0.5, 4.0]])
    assert gradcheck(solve, (x[0].clone().requires_grad_(),), fast_mode=True)
    assert gradgradcheck(solve, (x[0].clone().requires_grad_(),), fast_mode=True)
    assert_close(*(vmap(grad(lambda x, f=f: f(x).sum()))(x) for f in (solve, exact)))
    assert_close(*(hessian(lambda x, f=f: f(x).sum())(x[0]) for f in (solve, exact)))
    (finding,) = diagnose(solve, x[0]).equilibria
    assert finding.state_error.max() < 1e-9


def test_complex_and_structured_states_with_aux():
    x = torch.tensor([1 + 2j], requires_grad=True)

    def f(z, x):
        return ((z[0] - x) * (z[0] - x).conj()).real.sum() + (z[1] - 3) ** 2, z[0] * z[1]

    result = minimize(f, (torch.zeros(1, dtype=x.dtype), torch.zeros(())), args=(x,), has_aux=True)
    close(result.aux, 3 * x)
    close(torch.autograd.grad(result.aux.imag.sum(), x)[0], 3j)


@pytest.mark.parametrize("prox", [None, box])
@pytest.mark.parametrize("max_iter", [None, 0])
def test_another_solvers_minimum_is_checked(prox, max_iter):
    x = torch.tensor([0.5, 2.0], requires_grad=True)
    found = (prox(x, 1) if prox else x).detach()
    result = minimize(lambda z: (z - x).cosh().sum(), found, SolverConfig(max_iter=max_iter), prox=prox)
    assert (result.iterations, result.converged) == (0, True)
    close(torch.autograd.grad(result.z.sum(), x)[0], x == found)
    with pytest.raises(ConvergenceError):
        minimize(torch.cos, torch.zeros(()), SolverConfig(max_iter=0), prox=prox)


@pytest.mark.parametrize("side", [1, -1])
def test_a_maximum_on_a_bound_is_left_whichever_slope_autograd_gives_there(side):
    z = minimize(torch.cos, torch.zeros(()), prox=lambda v, step: side * (side * v).relu().clamp_max(4)).z
    close(z, side * torch.pi)
    with pytest.raises(ConvergenceError):
        minimize(torch.cos, torch.zeros(()), SolverConfig(max_iter=0), prox=lambda v, step: v.relu())


def test_bad_calls():
    with pytest.raises(ValueError, match="one for each sample"):
        minimize(lambda z: z.sum(0), torch.ones(2, 3))
    with pytest.raises(ValueError, match="Do not sum over the batch"):
        minimize(lambda z: z.square().sum(), torch.ones(2, 3), batch_dims=1)
    with pytest.raises(TypeError, match="real tensor"):
        minimize(lambda z: 1.0, torch.ones(2))
