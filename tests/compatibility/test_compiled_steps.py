"""`SolverConfig(compile=True)` gives the answers of the maps as they are written, and compiles once."""

import copy
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from silva_networks import (
    DEQLayer,
    SILVALayer,
    SolverConfig,
    solve_equilibrium,
    solve_root,
)

COMPILED = SolverConfig(compile=True)
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*cannot compile")]


def no_more_compiling():
    return torch.compiler.set_stance("fail_on_recompile")


class Gated(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.gate = nn.Linear(width, width)
        self.inner = nn.Linear(width, width)
        self.source = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, z, x):
        return self.norm(0.5 * torch.sigmoid(self.gate(z)) * torch.tanh(self.inner(z)) + self.source(x))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(12, 12), nn.Dropout(0.2), nn.Tanh())
        self.norm = nn.BatchNorm1d(12)

    def forward(self, z, x):
        return self.norm(0.3 * self.body(z) + x)


def value_and_gradients(solve, cell, x):
    x = x.clone().requires_grad_()
    z = solve(cell, x)
    return z, torch.autograd.grad(z.sin().sum(), [x, *cell.parameters()])


def unrolled(cell, x):
    z = torch.zeros_like(x)
    for _ in range(100):
        z = cell(z, x)
    return z


def assert_right(solve, cell, x):
    truth = value_and_gradients(unrolled, copy.deepcopy(cell).double(), x.double())
    assert_close(value_and_gradients(solve, cell, x), truth, rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize(
    "solve",
    [
        lambda cell, x: DEQLayer(cell, COMPILED, batch_dims=1)(torch.zeros_like(x), x),
        lambda cell, x: solve_equilibrium(lambda z: cell(z, x), torch.zeros_like(x), COMPILED).z,
    ],
    ids=["module", "closure"],
)
def test_one_program_serves_new_weights_and_any_batch(solve):
    assert_right(solve, Gated(), torch.randn(12, 12))  # The batch must not be taken for the width.
    with no_more_compiling():
        for batch in (12, 40, 5, 2, 1):
            assert_right(solve, Gated(), torch.randn(batch, 12))


def test_a_hook_is_not_left_out_of_a_program_that_was_compiled_without_it():
    def solve(hooked):
        cell = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        cell[0].load_state_dict({"weight": 2 * torch.eye(2), "bias": torch.full((2,), 0.1)})
        if hooked:  # It tips the iteration to the other of two fixed points.
            cell[0].register_forward_hook(lambda module, inputs, output: output - 0.2)
        return DEQLayer(cell, COMPILED, batch_dims=1)(torch.zeros(3, 2))

    assert (solve(hooked=False) > 0.9).all()
    assert_close(solve(hooked=True), -solve(hooked=False))


def test_a_channels_last_kernel_of_one_pixel():
    class Pixelwise(nn.Conv2d):
        def forward(self, z, x):
            return torch.tanh(0.5 * super().forward(z) + x)

    layer = Pixelwise(6, 6, 1).to(memory_format=torch.channels_last)
    assert_right(
        lambda cell, x: DEQLayer(cell, COMPILED)(torch.zeros_like(x), x), layer, torch.randn(3, 6, 5, 5)
    )


def test_large_products_at_any_batch_and_under_autocast(monkeypatch):
    monkeypatch.setattr("silva_networks._torch.kernels.ENABLED", torch.backends.mkldnn.is_available())

    class Wide(Gated):
        def forward(self, z, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(z, x)

    def solve(cell, x):
        with torch.autocast("cpu"):
            return DEQLayer(cell, COMPILED, batch_dims=1)(torch.zeros_like(x), x)

    cell = Wide(128)
    for batch in (300, 5):
        assert_right(solve, cell, torch.randn(batch, 128))


def test_a_spectral_norm_compiles():
    cell = Gated()
    nn.utils.parametrizations.spectral_norm(cell.inner)
    assert_right(lambda cell, x: DEQLayer(cell, COMPILED)(0 * x, x), cell.eval(), torch.randn(5, 12))


def test_rows_finish_without_compiling_again():
    def cell(z, x):
        return torch.tanh(0.995 * z + x)

    def solve(x):
        return solve_equilibrium(cell, torch.zeros_like(x), COMPILED, args=(x,), batch_dims=1)

    x = torch.rand(32, 20, dtype=torch.float64).add(1).requires_grad_()
    solve(x)
    scaled = x * torch.logspace(-4, 0, 32)[:, None]
    with no_more_compiling():
        result = solve(scaled)
    assert len(set(result.sample_iterations.tolist())) > 1
    slope = 1 - result.z.detach() ** 2
    assert_close(result.z, cell(result.z, scaled))
    assert_close(torch.autograd.grad(result.z.sum(), scaled)[0], slope / (1 - 0.995 * slope))


def test_second_derivatives_of_a_tuple_state():
    def solution(x):
        def cell(state):
            return torch.tanh(0.4 * state[1][:, :2] + x), torch.cos(state[0]).repeat(1, 2) / 2

        return solve_equilibrium(cell, (0 * x.detach(), x.new_zeros(3, 4)), COMPILED).z

    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(solution, x)
    assert torch.autograd.gradgradcheck(solution, x)


def test_dropout_masks_and_running_statistics_are_those_of_the_written_map():
    cell = Noisy()
    x = torch.randn(16, 12)
    found = []
    for config in (None, COMPILED):
        layer = DEQLayer(copy.deepcopy(cell), config)
        torch.manual_seed(1)
        outputs = value_and_gradients(lambda layer, x: layer(torch.zeros_like(x), x), layer, x)
        found.append((outputs, layer.state_dict(), torch.rand(())))
    assert_close(*found, rtol=1e-3, atol=1e-3)


def test_a_custom_backward_is_kept():
    class HalfGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            return z.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad / 2

    x = torch.ones(3, 4, requires_grad=True)
    solve_equilibrium(
        lambda z: 0.5 * HalfGradient.apply(z) + x, torch.zeros(3, 4), COMPILED
    ).z.sum().backward()
    assert_close(x.grad, torch.full_like(x, 4 / 3))


def test_the_training_preset_takes_the_same_updates():
    cell = Gated()
    trained = []
    for compiles in (False, True):
        torch.manual_seed(1)
        layer = DEQLayer(copy.deepcopy(cell), SolverConfig.for_training(compile=compiles))
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for update in range(8):
            x = torch.randn(9 - update, 12)
            with torch.compiler.set_stance("fail_on_recompile" if update else "default"):
                layer(torch.zeros_like(x), x).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        trained.append(layer.state_dict())
    assert_close(*trained, rtol=1e-3, atol=1e-4)


def test_a_family():
    model = SILVALayer(5, 16)
    compiled = copy.deepcopy(model)
    compiled.config = replace(model.config, compile=True)
    x = torch.randn(7, 5)
    found = [value_and_gradients(lambda model, x: model(x), each, x) for each in (model, compiled)]
    assert_close(*found, rtol=1e-3, atol=1e-4)


def test_a_root():
    p = torch.linspace(1, 9, 12, dtype=torch.float64).view(6, 2).requires_grad_()
    z = solve_root(lambda z, p: z**3 - p, torch.ones_like(p), COMPILED, args=(p,), batch_dims=1).z
    assert_close(z, p ** (1 / 3))
    assert_close(torch.autograd.grad(z.sum(), p)[0], p ** (-2 / 3) / 3)


def test_a_map_that_cannot_be_compiled_says_so_and_is_solved():
    calls = []

    def cell(z):
        calls.append(z.shape)
        return z / 2 + 1

    with pytest.warns(UserWarning, match="cannot compile this map"):
        result = solve_equilibrium(cell, torch.zeros(3), COMPILED)
    assert_close(result.z, torch.full((3,), 2.0), rtol=1e-4, atol=0)
    assert result.evaluations == len(calls)


def test_a_missing_compiler_is_named():
    program = (
        "import torch, silva_networks as silva\n"
        "silva.solve_equilibrium(torch.cos, torch.zeros(3), silva.SolverConfig(compile=True))"
    )
    ran = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"CXX": "absent"}, capture_output=True, text=True
    )
    assert "RuntimeError: SolverConfig(compile=True) needs a C++ compiler" in ran.stderr
