"""The image layer and the multiscale model."""

import copy
from itertools import chain

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import silva_networks as silva


def small(channels=(2, 4), **options):
    return silva.SILVAMultiscaleDEQ(1, channels, **{"expansion": 1, "groups": 2, **options})


def test_image_layer_solves_its_equation_and_resumes_from_it(float64):
    layer, x = silva.SILVAImageLayer(2, 3), torch.randn(2, 2, 5, 4)
    z = layer(x)
    local = F.conv2d(z, layer.local.weight, padding=1)
    spread = torch.einsum("oc,bchw->bo", layer.global_term.weight, z)[..., None, None] / 20
    assert_close(z, torch.tanh(layer.source(x) + local + spread), rtol=0, atol=1e-9)
    assert layer(x, z, return_result=True).iterations == 0


def with_gradients(model, x):
    result = model(x, return_result=True)
    record = getattr(result, "solver_result", result)
    fields = record.z if isinstance(record.z, tuple) else (record.z,)
    loss = sum(field.view(len(x), -1).cumsum(1).sin().sum() for field in fields)
    return record, (fields, torch.autograd.grad(loss, list(model.parameters())))


@pytest.mark.parametrize("scale", [1e-6, 1.0])
def test_image_layer_is_accurate_at_any_scale_and_honours_a_changed_kernel(scale):
    layer, x = silva.SILVAImageLayer(2, 3), scale * torch.randn(2, 2, 5, 4)
    layer.source.bias.data.mul_(scale)
    for padding_mode in ("zeros", "circular"):
        layer.local.padding_mode = padding_mode
        exact = copy.deepcopy(layer).double()
        exact.local.register_forward_hook(lambda *_: None)  # So that its modules are called.
        actual, expected = with_gradients(layer, x)[1], with_gradients(exact, x.double())[1]
        for value, truth in zip(chain(*actual), chain(*expected), strict=True):
            assert (value - truth).norm() < 1e-4 * truth.norm()


def test_a_lone_image_may_shrink_to_one_pixel():
    model, x = small(), torch.randn(2, 1, 2, 2)
    assert_close(model(x[:1])[1], model(x)[1][:1], rtol=0, atol=1e-4)


def test_a_batched_backward_pass_is_refused_with_a_remedy():
    model = small()
    with pytest.raises(NotImplementedError, match="jacrev"):
        torch.autograd.functional.jacobian(lambda x: model(x)[1], torch.randn(1, 1, 2, 2), vectorize=True)


class Exchange(nn.Module):
    """fine = ½·coarse + x₀ and coarse = ½·mean(fine) + x₁, for a coarse scale of one pixel."""

    def forward(self, states, injections):
        fine, coarse = states
        return [coarse / 2 + injections[0], fine.mean((2, 3), keepdim=True) / 2 + injections[1]]


def test_coupled_scales_match_their_closed_form(float64):
    model = silva.SILVAMultiscaleDEQ(
        1,
        (1, 1),
        injection_mode="all",
        injection_modules=[nn.Identity(), nn.AvgPool2d(2)],
        transition_module=Exchange(),
    )
    x = torch.randn(3, 1, 2, 2, requires_grad=True)
    fine, coarse = model(x)
    mean = x.mean((2, 3), keepdim=True)
    assert_close((fine, coarse), (x + mean, 2 * mean))
    assert_close(torch.autograd.grad(coarse.sum(), x)[0], torch.full_like(x, 0.5))


def test_default_transition_is_the_stated_one(float64):
    model, x = small(), torch.randn(2, 1, 4, 4)
    states, parts = model(x), model.transition_module
    features = []
    for (block,), z, injection in zip(parts.branches, states, (model.input_stem(x), 0), strict=True):
        update = block.conv2(F.relu(block.norm1(block.conv1(z)))) + injection
        features.append(block.out_norm(F.relu(z + block.norm2(update))))
    up = parts.projections["1->0"](features[1]).repeat_interleave(2, 2).repeat_interleave(2, 3)
    fused = features[0] + up, features[1] + parts.projections["0->1"](features[0])
    expected = tuple(post(total) for post, total in zip(parts.post_fuse, fused, strict=True))
    assert_close(states, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("mode", ["highest", "all"])
def test_odd_sizes_halve_upwards_and_no_pixel_is_lost(mode):
    model = small((2, 3, 4), stem_stride=2, injection_mode=mode, blocks_per_scale=(2, 1, 1))
    x = torch.randn(2, 1, 11, 5, requires_grad=True)
    states = model(x)
    assert [tuple(state.shape) for state in states] == [(2, 2, 6, 3), (2, 3, 3, 2), (2, 4, 2, 1)]
    assert all(state.is_contiguous() for state in states)
    last = model.inject(x)[-1 if mode == "all" else 0]
    assert torch.autograd.grad(last.square().sum(), x)[0].ne(0).all()


def test_a_new_model_converges_on_blank_faint_and_glaring_images():
    x = torch.rand(4, 3, 16, 16) * torch.tensor([0, 1e-4, 1, 255]).view(4, 1, 1, 1)
    result = silva.SILVAMultiscaleDEQ(3, (4, 8, 8))(x, return_result=True)
    sum(state.square().sum() for state in result.states).backward()
    assert max(result.solver_result.iterations, result.solver_result.backward.iterations) <= 30


def test_each_image_has_its_own_status_and_a_nan_stays_in_it():
    model, x = (
        small(config=silva.SolverConfig(on_failure="ignore")),
        torch.randn(3, 1, 4, 4),
    )
    clean = model(x)
    x[1, 0, 0, 0] = torch.nan
    result = model(x, return_result=True)
    assert result.solver_result.status == ("converged", "non-finite", "converged")
    for state, expected in zip(result.states, clean, strict=True):
        assert state[1].isnan().all()
        assert_close(state[::2], expected[::2], rtol=0, atol=1e-4)


def test_it_resumes_from_initial_states():
    model, x = small(), torch.randn(2, 1, 4, 4)
    assert model(x, initial_states=list(model(x)), return_result=True).solver_result.iterations == 0
    with pytest.raises(
        ValueError, match=r"initial_states must have the shapes \[\(2, 2, 4, 4\), \(2, 4, 2, 2"
    ):
        model(x, initial_states=model(x)[:1])


def test_dropout_converges_and_batch_statistics_move_once():
    stem = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))
    model, x = small(expansion=3, dropout=0.5, input_stem=stem), torch.randn(4, 1, 4, 4)
    first = model(x)[0]
    first.sum().backward()
    assert stem[1].num_batches_tracked == 1
    assert not torch.allclose(first, model(x)[0], atol=1e-3)
    assert torch.equal(model.eval()(x)[0], model(x)[0])


@pytest.mark.parametrize(
    "option",
    [
        {"blocks_per_scale": 2},
        {"expansion": 2},
        {"big_kernel_counts": (0, 2)},
        {"groups": 1},
        {"interpolation": "bilinear"},
        {"norm_eps": 2.0},
    ],
    ids=str,
)
def test_an_option_has_an_effect_or_is_refused(option):
    x, outputs = torch.randn(1, 1, 4, 4), []
    for options in ({}, option):
        torch.manual_seed(0)
        outputs.append(small(**options)(x)[0])
    assert not torch.allclose(*outputs, atol=1e-4)
    with pytest.raises(ValueError, match=f"default transition takes {next(iter(option))}"):
        silva.SILVAMultiscaleDEQ(1, (2, 4), transition_module=Exchange(), **option)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": 4}, "channels must list"),
        ({"channels": (4, 0)}, r"channels\[1\] must be"),
        ({"blocks_per_scale": (1, 1, 1)}, "each of 2 scales"),
        ({"injection_modules": [nn.Identity()] * 2}, "'all' takes injection_modules"),
        ({"injection_mode": "all", "injection_modules": [nn.Identity()]}, "each of 2 scales"),
        ({"input_stem": nn.Identity(), "stem_stride": 2}, "stem_stride belongs"),
        ({"input_stem": nn.Identity()}, r"scale 0 must have shape \(1, 2,"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        small(**options)(torch.randn(1, 1, 4, 4))


def test_empty_batches_and_low_precision():
    x = torch.randn(2, 1, 4, 4)
    for model in (small(), silva.SILVAImageLayer(1, 2)):
        assert len(model(x[:0])[0] if hasattr(model, "channels") else model(x[:0])) == 0
        exact = model(x)[0]
        assert_close(model.bfloat16()(x.bfloat16())[0].float(), exact, rtol=0, atol=0.05)
