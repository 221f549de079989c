import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from silva_networks import DEQLayer, SolverConfig, solve_equilibrium


class Cell(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.linear, self.inner = nn.Linear(6, 6), inner

    def forward(self, z, x):
        return torch.tanh(0.4 * self.inner(self.linear(z) + x))


def solve_with(cell, x, wrapping, batch_dims):
    config = SolverConfig(anderson_batch_dims=batch_dims)
    return DEQLayer(cell if wrapping == "module" else lambda z, x: cell(z, x), config)(torch.zeros_like(x), x)


@pytest.mark.parametrize("wrapping", ["module", "closure"])
@pytest.mark.parametrize("batch_dims", [0, 1])
def test_dropout_draws_one_mask_a_solve(wrapping, batch_dims, float64):
    cell, x = Cell(nn.Dropout(0.3)), torch.randn(8, 6, requires_grad=True)
    z = solve_with(cell, x, wrapping, batch_dims)
    mask, expected = (z != 0) / 0.7, torch.zeros_like(x)
    for _ in range(200):
        expected = torch.tanh(0.4 * mask * (cell.linear(expected) + x))
    assert_close(z, expected)
    assert_close(*(torch.autograd.grad(state.sum(), x) for state in (z, expected)))
    assert (z == 0).any()
    assert not torch.equal(z == 0, solve_with(cell, x, wrapping, batch_dims) == 0)


@pytest.mark.parametrize("wrapping", ["module", "closure"])
@pytest.mark.parametrize("grad_mode", [True, False])
def test_batch_norm_is_updated_once_at_the_solution(wrapping, grad_mode, float64):
    cell, x = Cell(nn.BatchNorm1d(6)), torch.randn(16, 6)
    reference = copy.deepcopy(cell)
    with torch.set_grad_enabled(grad_mode):
        z = solve_with(cell, x, wrapping, 0)
    if grad_mode:
        z.square().sum().backward()
    assert_close(reference(z, x), z)
    assert_close(cell.state_dict(), reference.state_dict())
    assert cell.inner.num_batches_tracked == 1


NORMS = [
    nn.utils.parametrizations.spectral_norm,
    nn.utils.parametrizations.weight_norm,
    nn.utils.spectral_norm,
    nn.utils.weight_norm,
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrapping", ["module", "closure"])
@pytest.mark.parametrize("norm", NORMS)
def test_a_normalised_weight_is_that_of_one_ordinary_call(norm, wrapping, float64):
    (cell, reference), x = (Cell(norm(nn.Linear(6, 6))) for _ in range(2)), torch.randn(4, 6)
    reference.load_state_dict(cell.state_dict())
    for _ in range(2):
        z, expected = solve_with(cell, x, wrapping, 1), torch.zeros_like(x)
        weight = reference.inner(torch.eye(6)) - reference.inner.bias
        for _ in range(60):
            expected = torch.tanh(0.4 * ((reference.linear(expected) + x) @ weight + reference.inner.bias))
        (z.sum() + expected.sum()).backward()
        assert_close((z, cell.state_dict()), (expected, reference.state_dict()))
        assert_close(*([p.grad for p in module.parameters()] for module in (cell, reference)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrapping", ["module", "closure"])
@pytest.mark.parametrize("norm", NORMS)
def test_a_normalised_weight_is_computed_once(norm, wrapping):
    cell, x = Cell(norm(nn.Linear(6, 6))), torch.randn(4, 6)

    def count(function):
        with torch.profiler.profile() as profile:
            function()
        return sum(event.name in ("aten::mv", "aten::_weight_norm") for event in profile.events())

    assert count(lambda: solve_with(cell, x, wrapping, 1)) == count(lambda: cell(x, x)) > 0


def test_a_weight_that_is_cached_at_its_first_use_keeps_its_gradient():
    cell, x = Cell(nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))), torch.randn(4, 6)
    with nn.utils.parametrize.cached():
        z = solve_with(cell, x, "closure", 1)
    parameters = list(cell.parameters())
    assert_close(*(torch.autograd.grad(s.sum(), parameters) for s in (z, solve_with(cell, x, "module", 1))))


def test_a_map_that_overwrites_its_input():
    x, start = torch.ones(3, requires_grad=True), torch.zeros(3)
    z = solve_equilibrium(lambda z: z.mul_(0.5).add_(x), start).z
    z.sum().backward()
    assert_close((z, x.grad), (torch.full((3,), 2.0),) * 2, rtol=1e-4, atol=0)
    assert not start.any()


def test_a_map_that_descends_an_energy_with_autograd():
    x = torch.rand(3, requires_grad=True)

    def f(z):
        with torch.enable_grad():
            energy = (z.requires_grad_() - 2 * x).square().sum()
            return z - 0.1 * torch.autograd.grad(energy, z, create_graph=True)[0]

    with torch.no_grad():
        assert not solve_equilibrium(f, torch.zeros(3)).z.requires_grad
    z = solve_equilibrium(f, torch.zeros(3)).z
    assert_close((z, *torch.autograd.grad(z.sum(), x)), (2 * x, torch.full((3,), 2.0)), rtol=2e-4, atol=0)


@pytest.mark.parametrize("backward", [False, True])
def test_a_solve_is_freed_without_the_garbage_collector(backward):
    seen, weight = [], torch.tensor(0.5, requires_grad=True)

    def f(z):
        image = torch.tanh(weight * z + 1)
        seen.append(weakref.ref(image.untyped_storage()))
        return image

    gc.disable()
    try:
        for _ in range(300):
            result = solve_equilibrium(f, torch.zeros(4))
            if backward:
                result.z.sum().backward()
        del result
        assert not any(reference() is not None for reference in seen)
    finally:
        gc.enable()


@pytest.mark.parametrize("solver", ["auto", "picard", "anderson", "broyden"])
def test_memory_does_not_follow_the_iterations(solver):
    rates, x = torch.linspace(0, 0.9999, 4096, dtype=torch.float64), torch.ones(4096, requires_grad=True)

    def peak_bytes(budget):
        config = SolverConfig(solver=solver, max_iter=budget, backward_max_iter=budget, on_failure="ignore")
        with torch.profiler.profile(profile_memory=True) as profile:
            result = solve_equilibrium(lambda z: rates * z + x, torch.zeros_like(rates), config)
            result.z.sum().backward()
        assert result.iterations == budget
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        return torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()

    assert peak_bytes(600) <= 1.1 * peak_bytes(100)


@pytest.mark.parametrize("faint", [1e-3, 1e-12, 0.0])
@pytest.mark.parametrize("running", [True, False])
def test_samples_that_batch_norm_couples_get_exact_gradients(faint, running, float64):
    cell, x = Cell(nn.BatchNorm1d(6, track_running_stats=running)), torch.randn(16, 6, requires_grad=True)
    g = torch.randn(16, 6) * torch.tensor([1.0, 5.0, faint, 0.1]).repeat(4)[:, None]
    declared_apart, coupled = (
        torch.autograd.grad(solve_with(cell, x, "module", dims), x, g) for dims in (1, 0)
    )
    assert_close(declared_apart, coupled)


@pytest.mark.parametrize("backward_solver", ["auto", "gmres"])
def test_a_faint_sample_keeps_its_gradient_beside_a_strong_one(backward_solver):
    x, g = torch.ones(2, 3, requires_grad=True), torch.tensor([[1.0], [1e-28]]).expand(2, 3)
    config = SolverConfig(backward_solver=backward_solver, anderson_batch_dims=1)
    z = solve_equilibrium(lambda z, x: -1.5 * z.flip(1) + x, torch.zeros(2, 3), config, args=(x,)).z
    assert_close(torch.autograd.grad(z, x, g)[0], 0.4 * g, rtol=1e-4, atol=0)


@pytest.mark.parametrize("backward_solver", ["auto", "picard"])
def test_rows_that_settle_before_their_neighbours_reach_them(backward_solver, float64):
    """Along a chain of rows, the far ones look converged until the signal arrives."""
    shift, x = 0.9 * torch.ones(39).diag(-1), torch.eye(40, 1, requires_grad=True)
    config = SolverConfig(anderson_batch_dims=1, backward_solver=backward_solver)
    z = solve_equilibrium(lambda z, x: shift @ z + x, torch.zeros_like(x), config, args=(x,)).z
    powers = 0.9 ** torch.arange(40.0)[:, None]
    assert_close(z, powers)
    assert_close(torch.autograd.grad(z[-1], x)[0], powers.flip(0))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_map_that_overwrites_a_start_without_changing_it(mode):
    x = torch.tensor([1.0, -1.0])
    with mode():
        z = solve_equilibrium(lambda z: 0.5 * z.relu_() + x, torch.zeros(2)).z
    assert_close(z, torch.tensor([2.0, -1.0]), rtol=1e-4, atol=0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_a_normalised_module_that_a_map_uses_in_several_ways(norm, float64):
    linear, x = norm(nn.Linear(3, 3)), torch.randn(2, 3)
    others = {name: torch.rand_like(value) for name, value in linear.named_parameters()}

    def peeking(z):
        image = torch.tanh(0.5 * linear(z) + x)
        with torch.no_grad():
            linear(z)
        return image

    def two_weights(z):
        return torch.tanh(0.3 * linear(z) + 0.3 * torch.func.functional_call(linear, others, z) + x)

    for f in (peeking, two_weights):
        expected = torch.zeros(2, 3)
        for _ in range(60):
            expected = f(expected)
        states = solve_equilibrium(f, torch.zeros(2, 3)).z, expected
        assert_close(*((z, torch.autograd.grad(z.sum(), list(linear.parameters()))) for z in states))


def test_another_thread_does_not_see_a_held_weight():
    linear, tracked = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), []

    def f(z):
        pool.submit(lambda: tracked.append(linear.weight.requires_grad)).result()
        return 0.3 * linear(z)

    with ThreadPoolExecutor(1) as pool, torch.no_grad():
        solve_equilibrium(f, torch.zeros(3))
    assert set(tracked) == {True}
    assert linear.weight.requires_grad


def test_lazy_modules_draw_their_own_weights():
    first, second = nn.LazyLinear(3), nn.LazyLinear(3)
    for module in (first, second):
        solve_equilibrium(lambda z, module=module: 0.3 * module(z), torch.zeros(3))
    assert not torch.equal(first.weight, second.weight)


def test_a_bound_method_updates_its_module_once():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(0))

        def step(self, z):
            self.calls.resize_(len(self.calls) + 1).fill_(1)
            return 0.5 * z + 1

    solve_equilibrium((counter := Counter()).step, torch.zeros(3))
    assert len(counter.calls) == 1


def test_a_second_derivative_is_that_of_the_module_as_it_was(float64):
    cell, x = Cell(nn.Dropout(0.5)).eval(), torch.randn(4, 6)
    weights = {name: torch.randn_like(value).requires_grad_() for name, value in cell.named_parameters()}

    def curvature(transition):
        layer = nn.ModuleDict({"cell": cell.eval()})
        layer.forward = lambda: DEQLayer(transition)(torch.zeros_like(x), x)
        z = torch.func.functional_call(layer, {f"cell.{name}": value for name, value in weights.items()})
        cell.train()
        (slope,) = torch.autograd.grad(z.sum(), weights["linear.weight"], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(weights.values()))

    assert_close(curvature(cell), curvature(lambda z, x: cell(z, x)))


@pytest.mark.parametrize("inner", [nn.Identity(), nn.LayerNorm(6)])
def test_a_weight_changed_before_backward_is_refused(inner):
    cell, x = Cell(inner), torch.randn(4, 6, requires_grad=True)
    z = solve_with(cell, x, "module", 1)
    nn.init.zeros_(cell.linear.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        torch.autograd.grad(z.sum(), x)
