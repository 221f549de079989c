"""Maps that are not the plain function that a solver assumes, and solutions that are not isolated."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.nn import functional as F
from torch.testing import assert_close

from silva_networks import (
    ConvergenceError,
    DEQLayer,
    SolverConfig,
    jacobian_regularization,
    solve_equilibrium,
)

SOLVERS = ["auto", "picard", "anderson", "broyden", "newton"]


def iterated(function, z, steps=200):
    for _ in range(steps):
        z = function(z)
    return z


class TestAssumptions:
    @pytest.mark.parametrize("kind", ["cache", "numpy"])
    def test_a_map_that_differs_between_calls_is_refused(self, kind):
        cache, generator = [torch.zeros(3)], np.random.default_rng(0)

        def f(z):
            cache.append(z.detach())
            return 1 + 0.5 * (torch.stack(cache).mean(0) if kind == "cache" else z + 0.1 * generator.random())

        with pytest.raises(ConvergenceError, match="unrepeatable"):
            solve_equilibrium(f, torch.zeros(3), SolverConfig(tol=1e-3))

    def test_a_map_that_differs_without_autograd(self):
        x = torch.ones(3, requires_grad=True)
        z = solve_equilibrium(lambda z: (0.5 if torch.is_grad_enabled() else 0.2) * z + x, torch.zeros(3)).z
        assert_close((z, *grad(z.sum(), x)), (torch.full((3,), 2.0),) * 2)

    @pytest.mark.parametrize("buffers", [1, 2])
    def test_a_map_that_returns_its_own_buffer(self, buffers):
        pool = list(torch.empty(buffers, 3))

        def f(z):
            pool.append(pool.pop(0))
            return torch.add(torch.ones(3), z, alpha=0.9, out=pool[0])

        assert_close(solve_equilibrium(f, torch.zeros(3)).z, torch.full((3,), 10.0), rtol=1e-4, atol=0)

    def test_a_numpy_map(self):
        z = solve_equilibrium(lambda z: torch.from_numpy(np.cos(z.numpy())), torch.zeros(2)).z
        assert_close(z, torch.full((2,), 0.739085))

    def test_a_statistic_that_the_start_leaves_unchanged_is_updated_once(self):
        norm, x = nn.BatchNorm1d(4), torch.randn(32, 4)
        z = solve_equilibrium(lambda z: 0.3 * norm(z).tanh() + x + 1, torch.zeros(32, 4)).z
        assert_close(norm.running_mean, 0.1 * z.detach().mean(0))

    @pytest.mark.parametrize("is_random", [False, True])
    def test_another_threads_draws_are_not_the_maps(self, is_random):
        drawn = []

        def f(z):
            if not is_random:
                drawn.append(pool.submit(torch.rand, ()).result().item())
            return 0.5 * z + (torch.rand(3) if is_random else 1)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(threading.get_ident).result()
            assert solve_equilibrium(f, torch.zeros(3)).converged
        assert len(set(drawn)) == len(drawn)


class TestNoGradientIsDropped:
    def test_through_a_thread_and_a_hook(self, float64):
        left, right, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(2, 4, requires_grad=True)

        def f(z):
            hidden = left(z)
            if hidden.requires_grad:
                hidden.register_hook(lambda g: None if g is None else 0.5 * g)
            return torch.tanh(0.5 * (hidden + pool.submit(right, z).result()) + x)

        with ThreadPoolExecutor(1) as pool:
            found, expected = (solve(f, 0 * x.detach()) for solve in (solve_equilibrium, iterated))
        assert_close(grad(found.z.sum(), x), grad(expected.sum(), x))

    @pytest.mark.parametrize("weight", [0.0, 1.0])
    def test_through_a_tensor_saved_on_the_side(self, weight):
        a, saved = torch.tensor(0.5, requires_grad=True), []

        def f(z):
            saved.append(a * z)
            return saved[-1] + 1

        z = solve_equilibrium(f, torch.zeros(())).z
        loss = saved[-1] + weight * z if weight else saved[-1]
        assert grad(loss, a)[0].item() == pytest.approx(4 + 4 * weight, rel=1e-4)

    def test_a_second_derivative_on_the_side_is_refused(self):
        a, saved = torch.tensor(0.5, requires_grad=True), []
        solve_equilibrium(lambda z: saved.append(a * z) or saved[-1] + 1, torch.zeros(()))
        with pytest.raises(RuntimeError, match="derivative_order"):
            grad(grad(saved[-1], a, create_graph=True), a)

    def test_through_boundary_values_in_the_start(self):
        ends = torch.tensor([1.0, 3.0], requires_grad=True)
        start = torch.cat((ends[:1], torch.zeros(3), ends[1:]))
        z = solve_equilibrium(lambda u: torch.cat((u[:1], (u[:-2] + u[2:]) / 2, u[-1:])), start).z
        assert_close(grad(z[1], ends)[0], torch.tensor([0.75, 0.25]), atol=1e-4, rtol=0)

    def test_a_warm_start_whose_graph_was_freed(self):
        x, z = torch.ones(2, requires_grad=True), torch.zeros(2)
        for _ in range(2):
            z = solve_equilibrium(lambda z: 0.5 * z + x.exp(), z).z
            assert_close(grad(z.sum(), x)[0], 2 * x.detach().exp())

    def test_a_module_that_returns_its_argument(self):
        x = torch.ones(2, 3, requires_grad=True)
        z = DEQLayer(lambda z, x: x, batch_dims=1)(torch.zeros(2, 3), x)
        assert_close(grad(z.square().sum(), x, create_graph=True)[0], 2 * x)

    def test_each_part_can_be_changed_in_place(self):
        x = torch.tensor([-1.0, 1.0], requires_grad=True)
        first, _ = solve_equilibrium(lambda z: (0.5 * z[1] + x, z[0]), (torch.zeros(2), torch.zeros(2))).z
        assert_close(grad(first.relu_().sum(), x)[0], torch.tensor([0.0, 2.0]))

    def test_jacobian_regularization_of_fused_attention(self):
        q = torch.randn(1, 2, 5, 8, requires_grad=True)
        penalty = jacobian_regularization(lambda z: F.scaled_dot_product_attention(q, z, z), q.detach())
        assert grad(penalty, q)[0].abs().sum() > 0


def epidemic(z, rate):
    infections = rate * z[0] * z[1]
    return torch.stack((z[0] - infections, 0.8 * z[1] + infections))


class TestNotIsolated:
    @pytest.mark.parametrize("solver", SOLVERS)
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_two_species_keep_their_sum(self, solver, dtype):
        rates = torch.tensor([0.3, 0.1], dtype=dtype, requires_grad=True)
        start = torch.tensor([1.0, 0.0], dtype=dtype, requires_grad=True)

        def exchange(z):
            flow = rates[0] * z[0] - rates[1] * z[1]
            return z + torch.stack((-flow, flow))

        z = solve_equilibrium(exchange, start, SolverConfig(solver)).z
        found = torch.cat((z, *grad(z[0], (rates, start)))).float()
        assert_close(found, torch.tensor([0.25, 0.75, -0.625, 1.875, 0.25, 0.25]), atol=5e-4, rtol=0)

    def test_markov_chains_to_second_order(self, float64):
        def stationary(logits):
            matrices = logits.softmax(2)
            start = torch.full((2, 3), 1 / 3)
            return solve_equilibrium(lambda p: (p[:, None] @ matrices)[:, 0], start, batch_dims=1).z

        logits = torch.randn(2, 3, 3, requires_grad=True)
        assert gradcheck(stationary, logits, fast_mode=True)
        assert gradgradcheck(stationary, logits, fast_mode=True)

    def test_the_path_still_counts_after_a_recorded_pass_that_did_not_need_it(self, float64):
        rate = torch.tensor(0.4, requires_grad=True)

        def drain(z):
            return torch.stack((z[0] + rate * z[1].square(), rate * z[1], rate * z[2] + 1))

        start = torch.ones(3)
        z = solve_equilibrium(drain, start).z
        assert_close(grad(z[2], rate, create_graph=True)[0], (1 - rate) ** -2)
        assert_close(grad(z[0], rate), grad(iterated(drain, start, 60)[0], rate))

    @pytest.mark.parametrize("population", [1, 1e5])
    def test_a_part_with_a_faint_gradient_is_not_lost_beside_another(self, population):
        rates = torch.tensor([0.5, 0.03], requires_grad=True)

        def f(z):
            flow = rates[1] * z[1][0] - 0.01 * z[1][1]
            return epidemic(z[0], rates[0] / population), z[1] + torch.stack((-flow, flow)), 0.5 * z[2] + 1

        start = (population * torch.tensor([0.9, 0.1]), population * torch.eye(2)[0], torch.zeros(4))
        found, expected = (
            grad((z[0][0] + z[1][0]) / population + z[2].square().sum(), rates)
            for z in (solve_equilibrium(f, start).z, iterated(f, start, 400))
        )
        assert_close(found, expected, rtol=2e-3, atol=0)

    def test_a_retained_gradient_is_right_after_the_start_is_overwritten(self):
        rate = 1 * torch.tensor(0.5, requires_grad=True)
        rate.retain_grad()
        start = torch.tensor([0.9, 0.1])
        z = solve_equilibrium(epidemic, start, args=(rate,)).z
        start.copy_(z.detach())
        z[0].backward()
        assert_close(rate.grad, torch.tensor(-0.54664), rtol=1e-3, atol=0)

    def test_a_closure_whose_variable_has_moved_on_is_refused(self):
        rates = torch.full((2,), 0.5, requires_grad=True)
        index = 0
        z = solve_equilibrium(lambda z: epidemic(z, rates[index]), torch.tensor([0.9, 0.1])).z
        index = 1
        with pytest.raises(ConvergenceError, match="has changed"):
            z[0].backward()

    @pytest.mark.parametrize("tracks_another", [False, True])
    def test_a_tensor_that_is_used_only_on_the_way_is_refused(self, tracks_another):
        rate = torch.tensor(0.5, requires_grad=True)
        source = torch.ones(1, requires_grad=tracks_another)

        def f(z):
            return epidemic(z[0], rate if z[0][1] > 0.05 else 0.3), 0.5 * z[1] + source

        with pytest.raises(ConvergenceError, match="on the way"):
            solve_equilibrium(f, (torch.tensor([0.9, 0.1]), torch.zeros(1))).z[0][0].backward()

    def test_a_gradient_that_does_not_exist_raises(self):
        matrix = torch.rand(3, 3).softmax(0).requires_grad_()
        with pytest.raises(ConvergenceError, match="backward"):
            solve_equilibrium(lambda p: matrix @ p, torch.full((3,), 1 / 3)).z[0].backward()

    @pytest.mark.parametrize(("loss", "padding"), [("plan", 0), ("dual", 0), ("shift", -torch.inf)])
    def test_sinkhorn_with_padding(self, loss, padding):
        cost = torch.rand(6, 7, requires_grad=True)
        log_mass = torch.tensor([0.2] * 5 + [0.0]).log()

        def columns(f):
            return -(f[:, None] - 4 * cost).logsumexp(0) - np.log(7)

        def sweep(f):
            return log_mass - (columns(f) - 4 * cost).logsumexp(1)

        def slope(f):
            plan = (f[:, None] + columns(f) - 4 * cost).exp()
            values = {"plan": (plan * cost).sum(), "dual": f[:5].mean() + columns(f).mean(), "shift": f[0]}
            return grad(values[loss], cost)

        start = F.pad(torch.zeros(5), (0, 1), value=padding)
        f = solve_equilibrium(sweep, start).z
        assert f[5] == -torch.inf
        assert_close(slope(f), slope(iterated(sweep, start, 60)), atol=5e-4, rtol=0)

    @pytest.mark.parametrize("kind", ["heat", "absorbing", "least_squares", "orthogonalize", "masked"])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_the_gradient_is_that_of_the_limit(self, kind, dtype):
        weight = torch.randn(3, 3, dtype=dtype, requires_grad=True)
        start = (torch.rand(3, 3, dtype=dtype) / 4 + torch.eye(3) / 4).requires_grad_()

        def heat(u):
            flux = 0.4 * weight[:2].sigmoid() * u.diff(dim=0)
            return u + F.pad(flux, (0, 0, 0, 1)) - F.pad(flux, (0, 0, 1, 0))

        f = {
            "heat": heat,
            "absorbing": lambda p: p @ torch.cat((torch.eye(3)[:2], weight[2:].softmax(1))),
            "least_squares": lambda z: z - 0.1 * weight[:1].T @ (weight[:1] @ z - 1),
            "orthogonalize": lambda z: 1.5 * z - 0.5 * z @ z.T @ z,
            "masked": lambda z: torch.cat((z[:1], torch.tanh(0.2 * z @ weight + 1)[1:])),
        }[kind]
        cotangent = torch.randn_like(start)
        found, expected = (
            grad(z, (weight, start), cotangent, materialize_grads=True)
            for z in (solve_equilibrium(f, start).z, iterated(f, start, 300))
        )
        assert_close(found, expected, atol=1e-3 if dtype == torch.float32 else 1e-7, rtol=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_complex_map_that_is_not_holomorphic(solver, float64):
    weight = (torch.randn(3, 3, dtype=torch.complex128) / 5).requires_grad_()
    x = torch.randn(2, 3, dtype=torch.complex128, requires_grad=True)

    def f(z):
        return z.conj() @ weight / (1 + z.abs() ** 2).sum(1, True) + x

    found = solve_equilibrium(f, 0 * x.detach(), SolverConfig(solver), batch_dims=1).z
    pairs = [(z, grad((z * (1 + 2j)).real.sin().sum(), (weight, x))) for z in (found, iterated(f, 0 * x))]
    assert_close(*pairs)
