import pickle

import numpy as np
import pytest
import scipy.optimize
import torch
from torch.testing import assert_close

from silva_networks import ConvergenceError, ConvergenceWarning, SolverConfig, solve_equilibrium
from silva_networks.solvers.problem import Iteration, Problem
from silva_networks.solvers.solve import solve

SOLVERS = ["auto", "picard", "anderson", "broyden", "newton"]
PER_SAMPLE = SolverConfig(anderson_batch_dims=1)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("size", [5, 80])
@pytest.mark.parametrize("batch_dims", [0, 1, 2])
def test_agrees_with_scipy(solver, size, batch_dims, float64):
    w, x = 0.9 * torch.linalg.qr(torch.randn(size, size)).Q, torch.randn(2, 3, size)
    config = SolverConfig(solver=solver, anderson_batch_dims=batch_dims)
    result = solve_equilibrium(lambda z, x: torch.tanh(z @ w + x), torch.zeros_like(x), config, args=(x,))
    for z, row in zip(result.z.flatten(0, 1), x.flatten(0, 1).numpy(), strict=True):
        root = scipy.optimize.root(lambda z, row=row: np.tanh(z @ w.numpy() + row) - z, 0 * row, tol=1e-13)
        assert_close(z, torch.from_numpy(root.x), atol=2e-8, rtol=0)
    assert result.status == ("converged",) * (1, 2, 6)[batch_dims]
    assert result.residual <= 1e-10


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_reported_residual_is_that_of_the_returned_state(solver, float64):
    w, x = torch.randn(8, 8) / 4, torch.randn(5, 8)
    config = SolverConfig(solver=solver, tol=1e-4, anderson_batch_dims=1)
    result = solve_equilibrium(lambda z, x: torch.tanh(z @ w + x), torch.zeros_like(x), config, args=(x,))
    image = torch.tanh(result.z @ w + x)
    assert_close(result.sample_residuals, (image - result.z).norm(dim=1) / image.norm(dim=1))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1.0, 1e12, 1e25])
def test_stopping_does_not_depend_on_scale(solver, scale):
    result = solve_equilibrium(lambda z: 0.9 * z + scale, torch.zeros(3), SolverConfig(solver=solver))
    assert_close(result.z, torch.full((3,), 10 * scale), rtol=2e-4, atol=0)


def test_a_tiny_solution_is_found_from_a_large_start():
    result = solve_equilibrium(lambda z: 0.9 * z + 1e-12, torch.ones(3))
    assert_close(result.z, torch.full((3,), 1e-11), rtol=2e-4, atol=0)


def test_a_large_float32_state_converges():
    x = torch.randn(262_144)
    result = solve_equilibrium(lambda z: 0.9 * z + x, torch.zeros_like(x))
    assert result.converged
    assert (result.z - 10 * x).norm() < 2e-4 * (10 * x).norm()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("start", [0.0, 1.0])
def test_a_solution_of_zero_converges(solver, start):
    w = 0.8 * torch.linalg.qr(torch.randn(6, 6)).Q
    result = solve_equilibrium(
        lambda z: torch.tanh(w @ z), torch.full((6,), start), SolverConfig(solver=solver)
    )
    assert result.z.abs().max() < 1e-6


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_tolerance_under_the_rounding_floor_is_met_at_the_floor(solver):
    w, x = torch.randn(64, 64) / 10, torch.randn(4, 64)
    config = SolverConfig(solver=solver, tol=1e-14)
    result = solve_equilibrium(lambda z: torch.tanh(z @ w + x), torch.zeros_like(x), config)
    assert result.converged
    assert result.residual < 2e-6


def test_absolute_stopping(float64):
    config = SolverConfig(solver="picard", stop_mode="absolute", tol=1e-3)
    result = solve_equilibrium(lambda z: 0.5 * z + 1e6, torch.zeros(()), config)
    assert 1e-5 < abs(result.z - 2e6) <= 2e-3


@pytest.mark.parametrize("rate", [-1.5, -15.0, 2.0, -1.0])
def test_auto_solves_where_plain_iteration_does_not(rate):
    x = torch.randn(4, requires_grad=True)
    z = solve_equilibrium(lambda z: rate * z + x, torch.zeros(4)).z
    z.sum().backward()
    assert_close(z, x / (1 - rate))
    assert_close(x.grad, torch.full((4,), 1 / (1 - rate)))


@pytest.mark.parametrize("size", [20, 100])
def test_auto_solves_a_spectrum_that_surrounds_one(size, float64):
    a, x = 2 * torch.randn(size, size) / size**0.5, torch.randn(size, requires_grad=True)
    z = solve_equilibrium(lambda z: a @ z + x, torch.zeros(size)).z
    z.sum().backward()
    system = torch.eye(size) - a
    assert_close(z, torch.linalg.solve(system, x))
    assert_close(x.grad, torch.linalg.solve(system.T, torch.ones(size)))


def test_auto_follows_a_long_chain():
    first = torch.ones(1)
    assert_close(
        solve_equilibrium(lambda z: torch.cat((first, z[:-1])), torch.zeros(150)).z,
        torch.ones(150),
        atol=1e-3,
        rtol=0,
    )


def test_auto_is_plain_iteration_on_an_easy_map():
    result = solve_equilibrium(lambda z: 0.3 * z.cos(), torch.zeros(10))
    assert result.solver == "picard"
    assert result.evaluations <= 8


@pytest.mark.parametrize(("rate", "offset"), [(0.99, 1.0), (0.9, 1000.0)])
def test_anderson_accelerates(rate, offset):
    calls = []

    def f(z):
        calls.append(z)
        return rate * z + offset

    with torch.no_grad():
        result = solve_equilibrium(f, torch.zeros(4), SolverConfig(solver="anderson"))
    assert_close(result.z, torch.full((4,), offset / (1 - rate)), rtol=1e-4, atol=0)
    assert result.evaluations == len(calls) < 10


def test_newton_backtracks_when_a_full_step_leaves_the_domain():
    result = solve_equilibrium(lambda z: z - z.log() + 0.5, torch.tensor(20.0), SolverConfig(solver="newton"))
    assert_close(result.z, torch.tensor(0.5).exp(), rtol=1e-4, atol=0)


def test_newton_leaves_a_start_where_the_jacobian_is_singular(float64):
    result = solve_equilibrium(lambda z: z - z**3 + 1, torch.tensor(0.0), SolverConfig(solver="newton"))
    assert_close(result.z, torch.tensor(1.0))


def test_newton_on_a_million_elements_builds_no_jacobian():
    x = torch.rand(1_000_000)
    result = solve_equilibrium(
        lambda z: 0.5 * z.cos() + x, torch.zeros_like(x), SolverConfig(solver="newton")
    )
    assert_close(result.z, 0.5 * result.z.cos() + x, atol=1e-4, rtol=0)
    assert result.evaluations < 50


class TestFailure:
    @pytest.mark.parametrize("solver", SOLVERS)
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_no_fixed_point(self, solver, dtype):
        with pytest.raises(ConvergenceError, match="singular") as caught:
            solve_equilibrium(lambda z: z + 1, torch.zeros(3, dtype=dtype), SolverConfig(solver=solver))
        assert caught.value.result.evaluations < 1000

    @pytest.mark.parametrize("solver", SOLVERS)
    def test_one_drifting_direction_among_settling_ones(self, solver):
        rates, x = torch.tensor([1.0, 0.5, 0.2]), torch.tensor([0.1, 1.0, -1.0])
        with pytest.raises(ConvergenceError):
            solve_equilibrium(lambda z: rates * z + x, torch.zeros(3), SolverConfig(solver=solver))

    def test_divergence(self):
        with pytest.raises(ConvergenceError, match=r"diverged.*solver='auto'"):
            solve_equilibrium(lambda z: -1.5 * z + 1, torch.zeros(2), SolverConfig(solver="picard"))

    def test_a_jump_stalls(self):
        with pytest.raises(ConvergenceError, match="stalled"):
            solve_equilibrium(lambda z: torch.where(z > 0, -1.0, 1.0), torch.zeros(2))

    def test_the_error_names_the_samples_and_carries_the_result(self):
        rates = torch.tensor([[0.5], [1.0], [torch.nan], [0.2]])
        with pytest.raises(ConvergenceError) as caught:
            solve_equilibrium(lambda z, a: a * z + 1, torch.zeros(4, 2), PER_SAMPLE, args=(rates,))
        error = pickle.loads(pickle.dumps(caught.value))
        assert error.result.status == ("converged", "singular", "non-finite", "converged")
        assert "singular, 1 of 4 samples [1]" in str(error)
        assert "non-finite, 1 of 4 samples [2]" in str(error)

    def test_a_spent_budget_warns_and_gives_that_many_steps(self):
        with pytest.warns(ConvergenceWarning, match="max_iter"):
            result = solve_equilibrium(lambda z: 0.5 * z + 1, torch.zeros(()), SolverConfig("picard", 3))
        assert (result.z, result.iterations, result.status) == (1.75, 3, ("max_iter",))

    @pytest.mark.parametrize("solver", SOLVERS)
    @pytest.mark.parametrize("budget", [1, 2, 7])
    def test_a_budget_is_never_exceeded(self, solver, budget):
        config = SolverConfig(solver=solver, max_iter=budget, on_failure="raise")
        with pytest.raises(ConvergenceError, match="max_iter") as caught:
            solve_equilibrium(lambda z: z + 2 + z.sin(), torch.zeros(3), config)
        assert caught.value.result.iterations == budget

    def test_warn(self):
        with pytest.warns(ConvergenceWarning, match="singular"):
            result = solve_equilibrium(lambda z: z + 1, torch.zeros(2), SolverConfig(on_failure="warn"))
        assert not result.converged


class TestSamples:
    @pytest.mark.parametrize("solver", SOLVERS)
    def test_batch_mates_do_not_matter(self, solver):
        rates, x = torch.tensor([[0.5], [0.99]]), torch.tensor([[1e-6, 2e-6], [1e3, 2e3]])
        config = SolverConfig(solver=solver, anderson_batch_dims=1)
        z = solve_equilibrium(lambda z, a, x: a * z + x, torch.zeros(2, 2), config, args=(rates, x)).z
        assert_close(z[0], x[0] / 0.5, rtol=3e-5, atol=0)
        assert_close(z[1], x[1] / 0.01, rtol=1.5e-3, atol=0)

    @pytest.mark.parametrize("solver", SOLVERS)
    def test_a_nan_row_stays_in_its_row(self, solver):
        x = torch.tensor([[1.0, 2.0], [torch.nan, 1.0], [3.0, 4.0]], requires_grad=True)
        config = SolverConfig(solver=solver, anderson_batch_dims=1, on_failure="ignore")
        result = solve_equilibrium(lambda z, x: 0.9 * z + x, torch.zeros(3, 2), config, args=(x,))
        result.z.square().sum().backward()
        assert result.status == ("converged", "non-finite", "converged")
        assert result.z[1].isnan().all()
        assert_close(result.z[::2], 10 * x[::2], rtol=2e-4, atol=0)
        assert_close(x.grad[::2], 200 * x[::2], rtol=4e-4, atol=0)

    def test_finished_samples_leave(self):
        rates, sizes = torch.tensor([0.1] * 7 + [0.95])[:, None], []

        def f(z, a):
            sizes.append(len(z))
            return a * z + 1

        config = SolverConfig(solver="picard", anderson_batch_dims=1)
        result = solve_equilibrium(f, torch.zeros(8, 3), config, args=(rates,))
        assert_close(result.z, (1 / (1 - rates)).expand(8, 3), rtol=3e-4, atol=0)
        assert sizes.count(1) > 4 * sizes.count(8)
        assert result.sample_iterations[7] > 4 * result.sample_iterations[0]

    @pytest.mark.parametrize("kind", ["captured", "sliced", "square_argument"])
    def test_samples_stay_when_the_map_needs_the_whole_batch(self, kind):
        rates, x = torch.tensor([[0.1], [0.1], [0.1], [0.95]]), torch.rand(4, 4) + 1
        f, args = {
            "captured": (lambda z, x: rates * z + x, (x,)),
            "sliced": (lambda z, x: rates[: len(z)] * z + x, (x,)),
            "square_argument": (lambda z, a, bias: a * z + bias, (rates, x[0])),
        }[kind]
        config = SolverConfig(solver="picard", anderson_batch_dims=1)
        z = solve_equilibrium(f, torch.zeros(4, 4), config, args=args).z
        assert_close(z, args[-1] / (1 - rates), rtol=3e-4, atol=0)


class TestStates:
    @pytest.mark.parametrize("solver", SOLVERS)
    @pytest.mark.parametrize("shape", [(), (2, 3, 4, 5), (0, 3), (3, 0)])
    def test_shapes(self, solver, shape):
        x = torch.rand(shape, requires_grad=True)
        config = SolverConfig(solver=solver, anderson_batch_dims=min(len(shape), 1))
        z = solve_equilibrium(lambda z, x: 0.5 * z + x, torch.zeros(shape), config, args=(x,)).z
        z.sum().backward()
        assert_close(z, 2 * x, rtol=1e-4, atol=1e-4)
        assert_close(x.grad, torch.full(shape, 2.0), rtol=1e-4, atol=0)

    @pytest.mark.parametrize("solver", SOLVERS)
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_half_precision(self, solver, dtype):
        x = torch.randn(4, 8).to(dtype).requires_grad_()
        z = solve_equilibrium(lambda z: 0.5 * z + x, torch.zeros_like(x), SolverConfig(solver=solver)).z
        z.sum().backward()
        assert_close(z, 2 * x, rtol=0.02, atol=0.02)
        assert_close(x.grad, torch.full_like(x, 2), rtol=0.02, atol=0)

    @pytest.mark.parametrize("solver", SOLVERS)
    def test_tuple(self, solver):
        start = (torch.zeros(()), torch.zeros(()))
        a, b = solve_equilibrium(lambda z: (0.5 * z[1] + 1, 0.5 * z[0]), start, SolverConfig(solver=solver)).z
        assert (float(a), float(b)) == pytest.approx((4 / 3, 2 / 3), rel=1e-4)

    def test_dict_in_any_key_order(self):
        x = torch.rand(3, 2, requires_grad=True)

        def f(z, x):
            return {"b": 0.5 * z["a"][..., None].expand(-1, 2, 4), "a": 0.5 * z["b"].mean(2) + x}

        start = {"a": torch.zeros(3, 2), "b": torch.zeros(3, 2, 4)}
        z = solve_equilibrium(f, start, PER_SAMPLE, args=(x,)).z
        z["a"].sum().backward()
        assert_close(z["a"], 4 / 3 * x, rtol=1e-4, atol=0)
        assert_close(x.grad, torch.full((3, 2), 4 / 3), rtol=1e-4, atol=0)

    def test_the_state_takes_the_maps_precision(self):
        x = torch.rand(3, dtype=torch.float64)
        assert_close(solve_equilibrium(lambda z: 0.5 * z + x, torch.zeros(3)).z, 2 * x, rtol=1e-9, atol=0)

    def test_a_warm_start_takes_no_step_and_is_not_handed_back(self):
        start = torch.full((2, 3), 2.0)
        result = solve_equilibrium(lambda z: 0.5 * z + 1, start, PER_SAMPLE)
        result.z.zero_()
        assert result.iterations == 0
        assert (start == 2).all()

    @pytest.mark.parametrize(
        ("f", "start", "error", "message"),
        [
            (lambda z: z.sum(0), torch.zeros(2, 3), ValueError, r"\(2, 3\); got \(3,\)"),
            (lambda z: z[0], (torch.zeros(2), torch.zeros(2)), ValueError, "shaped like its input"),
            (lambda z: None, torch.zeros(2), ValueError, "NoneType"),
            (lambda z: z, torch.zeros(2, dtype=torch.long), TypeError, "floating-point"),
            (lambda z: z, 0.0, TypeError, "float"),
            (lambda z: z, (torch.zeros(2), torch.zeros(3)), ValueError, "anderson_batch_dims"),
        ],
    )
    def test_bad_states(self, f, start, error, message):
        with pytest.raises(error, match=message):
            solve_equilibrium(f, start, PER_SAMPLE)


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "andersen"},
        {"max_iter": -1},
        {"max_iter": 2.5},
        {"tol": -1.0},
        {"tol": float("nan")},
        {"alpha": 0},
        {"indexing": (0,)},
        {"backward_mode": "shine", "solver": "picard"},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SolverConfig(**options)


def test_an_unknown_option():
    with pytest.raises(TypeError, match="tolerance"):
        SolverConfig(tolerance=1e-3)


@pytest.mark.parametrize(
    ("solver", "option"),
    [
        *[(solver, {"alpha": 0.5}) for solver in SOLVERS],
        *[("anderson", option) for option in ({"beta": 0.5}, {"history": 1}, {"ridge": 0.1})],
        ("broyden", {"history": 1}),
    ],
)
def test_options_change_the_path_and_not_the_answer(solver, option, float64):
    w, x = torch.randn(6, 6) / 4, torch.randn(6)
    usual, changed = (
        solve_equilibrium(
            lambda z: torch.tanh(w @ z + x), torch.zeros(6), SolverConfig(solver=solver, **extra)
        )
        for extra in ({}, option)
    )
    assert usual.residuals != changed.residuals
    assert_close(usual.z, changed.z)


def test_auto_returns_to_plain_steps_where_mixing_gains_nothing():
    turn, x = 0.97 * torch.linalg.qr(torch.randn(128, 128)).Q, torch.randn(128)
    result = solve_equilibrium(lambda z: turn @ z + x, torch.zeros(128))
    assert result.solver == "picard"
    assert (result.z - torch.linalg.solve(torch.eye(128) - turn, x)).norm() < 1e-3 * result.z.norm()


@pytest.mark.parametrize(("spectrum", "most_share"), [("circle", 1.15), ("two points", 0.75)])
def test_a_short_solve_is_mixed_only_where_that_saves_steps(spectrum, most_share):
    basis, x = torch.linalg.qr(torch.randn(256, 256)).Q, torch.randn(256, 256)
    w = 0.7 * (basis if spectrum == "circle" else basis * torch.randn(256).sign() @ basis.T)
    mixed, plain = (
        solve_equilibrium(lambda z: z @ w + x, torch.zeros_like(x), SolverConfig(solver=solver), batch_dims=1)
        for solver in ("auto", "picard")
    )
    exact = torch.linalg.solve(torch.eye(256).double() - w, x.double(), left=False)
    assert (mixed.z - exact).norm() < 1e-5 * exact.norm()
    assert mixed.iterations <= most_share * plain.iterations


def test_an_iteration_that_blows_up_does_not_cost_the_answer():
    wild = Iteration(lambda z: 1e20 * z * z + 1, torch.ones(3))
    result = solve(Problem(lambda z: 0.5 * z + 1, torch.zeros(3), iteration=lambda: wild), SolverConfig())
    assert_close(result.z, torch.full((3,), 2.0), rtol=1e-4, atol=0)
