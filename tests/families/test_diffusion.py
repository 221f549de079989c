import copy
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from denoisers import Denoiser
from torch import nn
from torch.testing import assert_close

import silva_networks as silva
from silva_networks.families.diffusion.restoration import (
    SILVADeblurring,
    SILVAInpainting,
    SILVASuperResolution,
)

Model = silva.SILVADiffusionEquilibrium
LEVELS = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64), 0)


@pytest.fixture(autouse=True, params=["default", "sweeps"])
def _method(request, monkeypatch):
    if request.param == "sweeps":  # As on an accelerator.
        monkeypatch.setattr(
            "silva_networks.families.diffusion.model.is_faster_step_by_step", lambda *_: False
        )


def spaced(steps):
    return [*range(1000 - 1000 // steps, -1, -1000 // steps), -1]


def sequential(denoiser, x, timesteps, eta=0.0, step_noise=None, correct=lambda clean: clean, given=()):
    """Equations 12 and 16 of Song et al. (2021)."""
    states = [x]
    for index, (t, t_next) in enumerate(pairwise(timesteps)):
        a, b = float(LEVELS[t]), float(LEVELS[t_next]) if t_next >= 0 else 1.0
        epsilon = denoiser(x, torch.full((len(x),), t), *given)
        sigma = eta * ((1 - b) / (1 - a) * (1 - a / b)) ** 0.5
        x = b**0.5 * correct((x - (1 - a) ** 0.5 * epsilon) / a**0.5) + (1 - b - sigma**2) ** 0.5 * epsilon
        x = x + sigma * step_noise[index] if eta else x
        states.append(x)
    return torch.stack(states)


def mixture(x, t):
    """The exact noise prediction when each value is drawn from N(±0.7, 0.2²)."""
    a = LEVELS[t].to(x).view(-1, *[1] * (x.ndim - 1))
    variance, mean = 0.04 * a + 1 - a, 0.7 * a.sqrt()
    return (1 - a).sqrt() * (x - mean * torch.tanh(mean * x / variance)) / variance


@pytest.mark.parametrize("eta", [0.0, 0.6, 1.0])
@pytest.mark.parametrize("timesteps", [spaced(10), [700, 650, 20, 0], [300, -1]])
def test_equals_sequential_ddim_with_its_gradients(timesteps, eta, float64):
    denoiser = Denoiser(6)
    x, fresh, condition = (
        torch.randn(s, requires_grad=True) for s in ((3, 2, 3), (len(timesteps) - 1, 3, 2, 3), 3)
    )
    result = Model(denoiser, LEVELS, timesteps, eta=eta)(
        x, condition=condition, step_noise=fresh, return_result=True
    )
    expected = sequential(denoiser, x, timesteps, eta, fresh, given=(condition,))
    weights, leaves = torch.randn_like(expected), [x, fresh, condition, *denoiser.parameters()]
    assert_close((result.trajectory, result.output), (expected, expected[-1]))
    assert_close(
        *(
            torch.autograd.grad(v, leaves, weights, materialize_grads=True)
            for v in (result.trajectory, expected)
        )
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backward_mode": "unrolled"},
        {"solver": "anderson"},
        {"solver": "broyden"},
        {"stop_mode": "absolute"},
    ],
    ids=str,
)
def test_equals_sequential_ddim_in_float32(options):
    x = torch.randn(2, 8, requires_grad=True)
    ours = Model(mixture, LEVELS, spaced(10), config=silva.SolverConfig(**options))(x)
    results = [
        (y, torch.autograd.grad(y.square().sum(), x)) for y in (ours, sequential(mixture, x, spaced(10))[-1])
    ]
    assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("steps", [50, 1000])
@pytest.mark.parametrize(
    "denoiser", [mixture, lambda x, t: 0.1 * x, lambda x, t: 2 * x, lambda x, t: x.sin(), lambda x, t: -x]
)
def test_long_trajectories_with_any_denoiser(denoiser, steps):
    x = torch.randn(2, 8)
    with torch.no_grad():
        output = Model(denoiser, LEVELS, spaced(steps))(x)
    assert_close(output.double(), sequential(denoiser, x.double(), spaced(steps))[-1], rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_a_sweep_is_one_call_and_settled_steps_leave_it():
    rows, x = [], torch.randn(2, 8)
    model = Model(lambda x, t: rows.append(len(x)) or mixture(x, t), LEVELS, spaced(50))
    result = model(x, return_result=True)
    assert rows == [2 * size for size in result.sweep_sizes]
    assert rows[:2] == [2, 98]  # The first step goes alone, to see whether steps may share a call.
    assert all(later < earlier for earlier, later in pairwise(rows[2:]))
    assert len(rows) < 20
    assert model(x, initial_trajectory=result.trajectory, return_result=True).sweep_sizes == (1, 49)


@torch.no_grad()
def test_k_sweeps_make_k_states_exact_and_gaussian_data_needs_one(float64):
    x, denoiser = torch.randn(2, 4), Denoiser(4)
    config = silva.SolverConfig(max_iter=3, on_failure="ignore")
    gaps = Model(denoiser, LEVELS, spaced(10), config=config)(x, return_result=True).trajectory
    gaps = (gaps - sequential(denoiser, x, spaced(10))).flatten(1).norm(dim=1)
    assert (gaps < 1e-10).tolist() == [True] * 4 + [False] * 7

    def gaussian(x, t):
        return (1 - LEVELS[t, None]).sqrt() * x / (9 * LEVELS[t, None] + 1 - LEVELS[t, None])

    output = Model(gaussian, LEVELS, spaced(10), data_std=3.0, config=silva.SolverConfig(max_iter=1))(x)
    assert_close(output, sequential(gaussian, x, spaced(10))[-1])


def test_step_noise_is_drawn_once_and_the_public_steps_retrace_the_trajectory(float64):
    model, x = Model(mixture, LEVELS, spaced(5), eta=1.0), torch.randn(2, 4)
    torch.manual_seed(1)
    output, other = model(x), model(x)
    torch.manual_seed(1)
    for times, fresh in zip(pairwise(spaced(5)), torch.randn(5, 2, 4), strict=True):
        x = model.diffusion_step(x, *times, noise=fresh)
    assert_close(output, x)
    assert not torch.allclose(output, other)


def test_step_operator_and_data_consistency(float64):
    def step(x, t, t_next, condition, noise):
        return (x * (t - t_next) / 300).sin() + condition + noise

    def pull(candidate, y, t_next):
        return torch.lerp(candidate, y, 1 / (t_next + 3))

    (x, y), fresh = torch.randn(2, 2, 3).requires_grad_(), torch.randn(4, 2, 3)
    model = Model(None, LEVELS, spaced(4), step_operator=step, data_consistency=pull)
    output, expected = model(x, condition=0.3, observation=y, step_noise=fresh), x
    for (t, t_next), noise in zip(pairwise(spaced(4)), fresh, strict=True):
        expected = pull(step(expected, t, t_next, 0.3, noise), y, t_next)
    assert_close(*((v, torch.autograd.grad(v.sum(), (x, y))) for v in (output, expected)))


@pytest.mark.parametrize("eta", [0.0, 1.0])
@pytest.mark.parametrize(
    "degradation",
    [SILVAInpainting(torch.eye(4)), SILVASuperResolution(2), SILVADeblurring(torch.ones(2, 2) / 4)],
    ids=lambda degradation: type(degradation).__name__,
)
def test_restoration_meets_the_observation_and_equals_its_sampler(degradation, eta, float64):
    (x, truth), fresh = torch.randn(2, 3, 1, 4, 4), torch.randn(10, 3, 1, 4, 4)
    y = degradation(truth)
    model = Model(mixture, LEVELS, spaced(10), eta=eta, degradation=degradation, clip=1.0)
    output = model(x, observation=y, step_noise=fresh)
    assert_close(degradation(output), y)
    expected = sequential(
        mixture, x, spaced(10), eta, fresh, lambda v: degradation.project(v.clamp(-1, 1), y)
    )
    assert_close(output, expected[-1])


@pytest.mark.parametrize("prediction", ["sample", "v_prediction"])
def test_other_predictions_give_the_same_sample(prediction, float64):
    def converted(x, t):
        a, epsilon = LEVELS[t, None], mixture(x, t)
        clean = (x - (1 - a).sqrt() * epsilon) / a.sqrt()
        return clean if prediction == "sample" else a.sqrt() * epsilon - (1 - a).sqrt() * clean

    x = torch.randn(2, 4)
    assert_close(
        Model(converted, LEVELS, spaced(5), prediction=prediction)(x), sequential(mixture, x, spaced(5))[-1]
    )


def test_inversion_finds_noise_for_an_image():
    model, target = Model(mixture, LEVELS, spaced(4)), torch.tensor([[0.6, -0.75, 0.3], [-0.7, 0.0, 0.8]])
    with torch.no_grad():
        found = model.invert(target, steps=60, learning_rate=0.05)
    assert found.errors.shape == (61, 2)
    assert_close(model(found.noise), found.output, rtol=0, atol=1e-4)
    assert_close((found.output - target).square().mean(1), found.errors.amin(0))
    assert found.errors.amin(0).max() < 1e-3 < found.errors[0].min()


@pytest.mark.parametrize("eta", [0.0, 0.5])
def test_inversion_starts_from_ddim_run_backwards(eta, float64):
    """That is exact if the noise estimate does not depend on the state."""
    model, x = (
        Model(lambda x, t: t[:, None].to(x).cos().expand_as(x), LEVELS, spaced(4), eta=eta),
        torch.randn(2, 3),
    )
    fresh = torch.randn(4, 2, 3)
    assert_close(model.invert(model(x, step_noise=fresh), steps=0, step_noise=fresh).noise, x)


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize(
    "middle",
    [nn.Dropout(0.3), nn.RReLU(), nn.BatchNorm1d(6), nn.BatchNorm1d(6, track_running_stats=False).eval()],
    ids=["dropout", "rrelu", "batch_norm", "batch_norm_in_eval"],
)
def test_random_or_batch_normalised_denoisers_give_the_sequential_sampler(middle, closure, float64):
    ours = Denoiser(4, copy.deepcopy(middle).double())
    theirs = copy.deepcopy(ours)
    x = torch.randn(4, 4, requires_grad=True)
    timesteps = [300, 200, 100, -1]
    torch.manual_seed(1)
    output = Model((lambda x, t: ours(x, t)) if closure else ours, LEVELS, timesteps)(x)
    torch.manual_seed(1)
    expected = sequential(theirs, x, timesteps)[-1]
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in (output, expected)))
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("method", ["ddim_step", "diffusion_step"])
def test_an_overridden_step_is_the_one_that_is_taken(method, float64):
    halving = type("Halving", (Model,), {method: lambda self, x, *times, **inputs: x / 2})
    x = torch.randn(2, 4)
    assert_close(halving(mixture, LEVELS, spaced(4))(x), x / 16)


@pytest.mark.parametrize(("dtype", "error"), [(torch.half, 0.01), (torch.bfloat16, 0.06)])
def test_a_cast_leaves_the_schedule_whole(dtype, error):
    def gaussian(x, t):
        a = LEVELS[t, None]
        return ((1 - a).sqrt() * x / (1 - 0.75 * a)).to(x.dtype)

    x = torch.randn(2, 16)
    expected = sequential(gaussian, x, spaced(20))[-1]
    model = Model(gaussian, LEVELS.float(), spaced(20)).to(dtype)
    output = model(x.to(dtype))
    assert output.dtype == dtype
    assert (output - expected).norm() < error * expected.norm()
    assert_close(model.float()(x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("eta", [0.0, 1.0])
@pytest.mark.parametrize("prediction", ["sample", "v_prediction"])
def test_a_schedule_may_start_at_zero_signal(prediction, eta, float64):
    levels = torch.tensor([0.9, 0.5, 0.0])
    x, *fresh = torch.randn(4, 2, 3, requires_grad=True)
    model = Model(lambda x, t: x.sin(), levels, [2, 1, 0, -1], prediction=prediction, eta=eta)
    output = model(x, step_noise=torch.stack(fresh))
    expected = x
    for (a, b), noise in zip(pairwise([0.0, 0.5, 0.9, 1.0]), fresh, strict=True):
        clean = (
            expected.sin() if prediction == "sample" else a**0.5 * expected - (1 - a) ** 0.5 * expected.sin()
        )
        epsilon = (expected - a**0.5 * clean) / (1 - a) ** 0.5
        variance = eta**2 * (1 - b) / (1 - a) * (1 - a / b)
        expected = b**0.5 * clean + (1 - b - variance) ** 0.5 * epsilon + variance**0.5 * noise
    assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (output, expected)))
    with pytest.raises(ValueError, match="zero signal"):
        Model(mixture, levels, [2, 1, -1])


@torch.no_grad()
def test_a_bad_sample_stays_in_its_row_and_an_empty_batch_passes():
    x = torch.randn(2, 4)
    x[0, 0] = torch.nan
    with pytest.raises(silva.ConvergenceError, match="non-finite"):
        Model(mixture, LEVELS, spaced(5))(x)
    model = Model(mixture, LEVELS, spaced(5), config=silva.SolverConfig(on_failure="ignore"))
    assert_close(model(x)[1:], model(x[1:]), rtol=1e-4, atol=1e-4)
    assert model(x[:0]).shape == (0, 4)


def scheduler(timesteps=(750, 500, 250, 0), name="DDIMScheduler", **options):
    """What is read from a scheduler of `diffusers`."""
    config = {"num_train_timesteps": 1000, "prediction_type": "epsilon", "thresholding": False, **options}
    return type(name, (SimpleNamespace,), {"step": None})(
        alphas_cumprod=LEVELS,
        final_alpha_cumprod=torch.tensor(1.0),
        num_inference_steps=len(timesteps) or None,
        timesteps=torch.tensor(timesteps),
        config=SimpleNamespace(clip_sample=True, clip_sample_range=0.5, **config),
    )


def test_a_diffusers_style_unet_and_scheduler(float64):
    model = Model.from_diffusers(lambda x, t: SimpleNamespace(sample=mixture(x, t)), scheduler())
    x = torch.randn(2, 4)
    assert_close(model(x), sequential(mixture, x, spaced(4), correct=lambda v: v.clamp(-0.5, 0.5))[-1])


@pytest.mark.parametrize("name", ["LCMScheduler", "TCDScheduler", "PNDMScheduler"])
def test_a_scheduler_with_other_steps_is_refused(name):
    with pytest.raises(TypeError, match=f"DDIMScheduler; got {name}"):
        Model.from_diffusers(mixture, scheduler(name=name))


def build(timesteps=(5, -1), levels=LEVELS, denoiser=mixture, **options):
    return Model(denoiser, levels, timesteps, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *(
            (lambda x, t=t: build(t), "descending integers")
            for t in ([0, 5], [5], [1000, 0], [5, -2], [5.0, 1.0])
        ),
        (lambda x: build([5, 0], LEVELS.flip(0)), "cumulative product"),
        (lambda x: build(eta=1.5), "eta must be"),
        (lambda x: build(denoiser=None), "got neither"),
        (lambda x: build(step_operator=max, clip=1.0), "belong to the DDIM step"),
        (lambda x: build([5, 0], degradation=SILVASuperResolution(2)), "clean output"),
        (lambda x: build(degradation=SILVASuperResolution(2))(x), "needs observation"),
        (lambda x: build(degradation=SILVASuperResolution(2))(x, observation=x), r"shape \(2, 1, 2\)"),
        (lambda x: build()(x, observation=x), "needs a model with"),
        (lambda x: build()(x, step_noise=x), "step_noise must have shape"),
        (lambda x: build()(x, initial_trajectory=x[None]), "initial_trajectory must have shape"),
        (lambda x: build(denoiser=lambda x, t: x[:, :1])(x), r"denoiser\(x, t\) must have shape"),
        (lambda x: Model.from_diffusers(mixture, scheduler(())), "set_timesteps"),
        (lambda x: Model.from_diffusers(mixture, scheduler((999, 666, 333, 0))), "250 apart"),
        (lambda x: Model.from_diffusers(mixture, scheduler(thresholding=True)), "thresholding"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(2, 2, 4))
