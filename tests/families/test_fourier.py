import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import silva_networks as silva
from silva_networks.families.fourier import layers as fourier


def lively(module, size=0.3):
    """Spectral weights start near zero, where a mistake in them would not show."""
    for name, parameter in module.named_parameters():
        if "spectral" in name or parameter.ndim > 3:
            nn.init.normal_(parameter, std=size)
    return module


def by_numpy(spectral, field):
    """The spectral convolution of a channels-last field, a frequency at a time."""
    weight, grid = torch.view_as_complex(spectral.weight.detach()).numpy(), field.shape[1:-1]
    axes = tuple(range(1, len(grid) + 1))
    spectrum = np.fft.fftn(field.numpy(), axes=axes)
    mixed = np.zeros_like(spectrum)
    for index in itertools.product(*map(range, weight.shape[:-2])):
        k = (index[0], *(i - m for i, m in zip(index[1:], spectral.modes[1:], strict=True)))
        if all(2 * abs(frequency) < size for frequency, size in zip(k, grid, strict=True)):
            mixed[:, *k] = spectrum[:, *k] @ weight[index] * (2 if k[0] else 1)
    return torch.from_numpy(np.fft.ifftn(mixed, axes=axes).real)


def layer_by_numpy(layer, v):
    v = v.movedim(1, -1)
    return (layer.pointwise(by_numpy(layer.spectral, v.detach())) + layer.local(v)).movedim(-1, 1)


@pytest.fixture(params=["matrices", "fft"])
def _either_transform(request, monkeypatch):
    monkeypatch.setattr(fourier, "_FFT_BREAK_EVEN", math.inf if request.param == "matrices" else 0)


@pytest.mark.usefixtures("float64", "_either_transform")
@pytest.mark.parametrize("grid", [(9,), (4,), (1,), (8, 7), (4, 6), (1, 2), (5, 8, 4)])
def test_the_spectral_convolution_mixes_the_channels_of_each_mode(grid):
    spectral = lively(fourier.SpectralConvolution(3, (3, 3, 2)[: len(grid)]))
    nn.init.normal_(spectral.weight)
    field = torch.randn(2, *grid, 3)
    assert_close(spectral(field), by_numpy(spectral, field))


@pytest.mark.usefixtures("_either_transform")
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float64, 1e-12), (torch.half, 5e-3), (torch.bfloat16, 4e-2)]
)
def test_a_weight_keeps_its_frequency_on_every_grid(dtype, error):
    spectral = lively(fourier.SpectralConvolution(1, (4, 4))).to(dtype)
    gain = torch.view_as_complex(spectral.weight.detach().double())[1, 4 - 2, 0, 0]
    for height, width in (3, 5), (4, 6), (7, 9), (20, 20):
        down, across = (torch.arange(n, dtype=torch.float64) / n for n in (height, width))
        wave = torch.exp(2j * math.pi * (down[:, None] - 2 * across))[None, ..., None]
        assert_close(spectral(wave.real.to(dtype)).double(), (gain * wave).real, atol=error, rtol=0)


def test_the_inverse_real_fft_never_sees_an_imaginary_zero_or_nyquist_mode(monkeypatch):
    seen, irfft = [], torch.fft.irfft
    monkeypatch.setattr(fourier, "_FFT_BREAK_EVEN", 0)
    monkeypatch.setattr(torch.fft, "irfft", lambda x, *a, **k: seen.append(x) or irfft(x, *a, **k))
    lively(fourier.SpectralConvolution(2, (8, 8)))(torch.randn(1, 6, 6, 2))
    (spectrum,) = seen
    assert spectrum.shape[1] == 3
    assert not spectrum[:, 0].imag.any()


@pytest.mark.usefixtures("float64")
def test_the_default_layer_injects_outside_the_activation():
    block, (v, g) = lively(silva.SILVAFNODEQBlock(3, depth=2, state_scale=0.3)), torch.randn(2, 2, 3, 9, 10)
    expected = v
    for layer in block.layers:
        expected = g + torch.tanh(0.3 * layer_by_numpy(layer, expected))
    assert_close(block(v, g), expected)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("padding", "cells"), [(2, (2, 2)), (0.25, (1, 2))])
def test_the_papers_model(padding, cells):
    options = {"injection": "inside", "pointwise_width": 5, "coordinates": True, "decoder_width": 4}
    model = lively(silva.SILVAFNODEQ(1, 3, 2, activation=F.gelu, padding=padding, **options))
    a = torch.randn(2, 1, 4, 8)
    result = model(a, return_result=True)
    positions = torch.cartesian_prod(torch.arange(4) / 4, torch.arange(8) / 8).T.reshape(1, 2, 4, 8)
    g = F.pad(
        model.forcing_lift(torch.cat((a, positions.expand(2, -1, -1, -1)), 1)), (0, cells[1], 0, cells[0])
    )
    assert_close(result.state, F.gelu(g + 0.1 * layer_by_numpy(model.block.layers[0], result.state)))
    assert_close(result.output, model.readout(layer_by_numpy(model.decoder, result.state)[..., :4, :8]))


@pytest.mark.usefixtures("float64", "_either_transform")
@pytest.mark.parametrize(
    ("grid", "size", "options"),
    [
        ((6, 7), 0.002, {}),
        ((6, 7), 0.3, {"injection": "inside"}),
        ((9,), 0.3, {"block_depth": 3, "activation": torch.relu}),
        ((3, 4, 5), 0.3, {"block_depth": 2}),
    ],
)
@pytest.mark.parametrize(
    "config", [{}, {"backward_mode": "unrolled"}, {"indexing": (1,), "derivative_order": 1}]
)
def test_solution_and_gradient_are_those_of_the_repeated_block(grid, size, options, config):
    config = silva.SolverConfig(**config)
    model = lively(silva.SILVAFNODEQ(2, 3, 1, modes=(2,) * len(grid), config=config, **options), size)
    a = torch.randn(2, 2, *grid, requires_grad=True)
    v = g = model.lift(a)
    for _ in range(14):
        v = model.block(v, g)
    results = [
        (u, torch.autograd.grad(u.sin().sum(), [a, *model.parameters()]))
        for u in (model(a), model.readout(v))
    ]
    assert_close(*results, atol=1e-6, rtol=1e-6)


def test_a_budget_means_that_many_blocks():
    config = silva.SolverConfig(solver="picard", max_iter=1, on_failure="ignore")
    model, a, z0 = silva.SILVAFNODEQ(1, 8, 1, config=config), torch.randn(2, 1, 5, 6), torch.randn(2, 8, 5, 6)
    result = model(a, z0=z0, return_result=True)
    assert_close(result.state, model.block(z0, model.lift(a)))
    assert result.state.is_contiguous()
    assert result.solver_result.z is result.state


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e3])
def test_single_precision_is_accurate_at_every_scale(scale):
    model, a = silva.SILVAFNODEQ(1, 8, 1), scale * torch.randn(2, 1, 8, 8)
    for layer in model.forcing_lift, model.block.layers[0].local:
        nn.init.zeros_(layer.bias)
    single = model(a, return_result=True).state
    double = model.double()(a.double(), return_result=True).state
    assert (single - double).norm() < 2e-5 * double.norm()


def test_half_precision_autocast_and_an_empty_batch():
    model, a = silva.SILVAFNODEQ(1, 4, 2), torch.randn(2, 1, 20, 20)
    expected = model(a)
    (gradient,) = torch.autograd.grad(expected.square().mean(), model.forcing_lift.weight)
    assert model(a[:0]).shape == (0, 2, 20, 20)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(a)
    output.float().square().mean().backward()
    assert_close(output.float(), expected, atol=0.05, rtol=0)
    assert_close(model.forcing_lift.weight.grad, gradient, atol=0.03, rtol=0)
    assert_close(model.half()(a.half()).float(), expected, atol=0.01, rtol=0)


class MeanField(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.3))

    def forward(self, state):
        return self.gain * state.mean((2, 3), keepdim=True)


class Halving(nn.Module):
    def forward(self, state, forcing):
        return forcing + state / 2


@pytest.mark.usefixtures("float64")
def test_branches_join_the_forcing():
    a, mean_field = torch.randn(2, 1, 4, 5), MeanField()
    parts = {"forcing_lift": nn.Identity(), "block": Halving(), "readout": nn.Identity()}
    output = silva.SILVAFNODEQ(1, 1, 1, branches=[mean_field], **parts)(a)
    assert_close(output, 2 * a + 3 * a.mean((2, 3), keepdim=True))
    assert_close(torch.autograd.grad(output.sum(), mean_field.gain)[0], a.sum() / 0.2**2)

    model = silva.SILVAFNODEQ(1, 3, 1, branches=[mean_field, nn.Conv2d(3, 3, 3, padding=1)])
    v = model(a, return_result=True).state
    assert_close(v, model.block(v, model.lift(a) + mean_field(v) + model.branches[1](v)))


def test_a_hook_inside_the_block_is_honoured():
    model, a = silva.SILVAFNODEQ(1, 3, 1), torch.randn(2, 1, 5, 5)
    nn.utils.parametrizations.spectral_norm(model.block.layers[0].local)
    model.block.layers[0].spectral.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    v = model.eval()(a, return_result=True).state
    assert_close(v, model.block(v, model.lift(a)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modes": (2, 2), "modes_height": 3}, "not both"),
        ({"modes": 4}, "1, 2 or 3 axes"),
        ({"modes": (0,)}, r"modes\[0\]"),
        ({"padding": 1.5}, "fraction"),
        ({"injection": "before"}, "injection"),
        ({"block": Halving(), "block_depth": 2}, "your own block"),
        ({"readout": nn.Identity(), "decoder_width": 2}, "one or the other"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        silva.silva_fno_deq(in_channels=1, state_channels=2, out_channels=1, **options)
