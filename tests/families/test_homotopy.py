import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from silva_networks import (
    ConvergenceError,
    SILVAHomotopyEquilibrium,
    SolverConfig,
    make_affine_homotopy_dataset,
)


class Affine(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(rate))

    def forward(self, state, condition):
        return self.rate * state + condition


def affine(rate, **options):
    return SILVAHomotopyEquilibrium(2, 2, 2, transition=Affine(rate), readout=nn.Identity(), **options)


@pytest.mark.parametrize(("rate", "expected"), [(0.5, 2.0), (-15.0, 0.0625)])
def test_defaults_reach_the_equilibrium(rate, expected):
    result = affine(rate)(torch.ones(3, 2), return_result=True)
    assert_close(result.state, torch.full((3, 2), expected), rtol=1e-4, atol=0)
    assert result.terminal_residual < 1e-4


def test_defaults_raise_without_an_equilibrium():
    with pytest.raises(ConvergenceError):
        affine(1.0)(torch.ones(1, 2))


def test_the_flow_follows_the_closed_form_decay(float64):
    data = make_affine_homotopy_dataset(dtype=torch.float64)
    assert data.fixed_point_residual().abs().max() < 1e-14
    result = affine(data.contraction, steps=64, horizon=12.0)(data.condition, return_result=True)
    for step, state in enumerate(result.trajectory):
        assert_close(state, data.target * (1 - math.exp(-0.5 * 12 * step / 64)), atol=1e-5, rtol=0)
    speed = float(data.condition.norm(dim=1).max())
    assert len(result.velocity_norms) == result.steps == 64
    assert (result.velocity_norms[0], result.terminal_residual) == pytest.approx(
        (speed, speed * math.exp(-6)), rel=1e-4
    )


@pytest.mark.parametrize(("integrator", "order"), [("euler", 1), ("rk4", 4)])
def test_observed_orders(integrator, order, float64):
    coarse, fine = (
        affine(0.5, steps=steps, horizon=2.0, integrator=integrator)(torch.ones(1, 2))[0, 0].item()
        - 2 * (1 - 1 / math.e)
        for steps in (16, 32)
    )
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.1)


def test_a_flow_that_blows_up_raises():
    with pytest.raises(ConvergenceError, match="blew up"):
        affine(-15.0, steps=20, horizon=20.0)(torch.ones(1, 2))


class Field(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, state, condition):
        return self.function(state, condition)


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("bad", [1.0, torch.nan, torch.inf])
def test_adaptive_steps_name_the_sample_that_blows_up(bad, adjoint):
    """ż = z² + 1 has a pole at π/2."""
    options = {"path": "learned", "horizon": 3.0, "adjoint": adjoint}
    model = SILVAHomotopyEquilibrium(1, 1, 1, transition=Field(lambda z, x: z * z + x), **options)
    with pytest.raises(ConvergenceError, match=r"Samples \[1\].*t = (1\.57\d|0)\. The flow blew up"):
        model(torch.tensor([[-1.0], [bad]]))


def test_an_adjoint_that_cannot_retrace_a_contracting_flow_raises():
    output = affine(-30.0, path="learned", adjoint=True)(torch.ones(1, 2))
    with pytest.raises(ConvergenceError, match="adjoint=False"):
        output.sum().backward()


@pytest.mark.parametrize("integrator", ["euler", "rk4"])
@pytest.mark.parametrize("options", [{"horizon": 1.0}, {"steps": 2}])
def test_default_steps_that_are_too_long_for_a_stiff_flow_raise(options, integrator):
    with pytest.raises(ConvergenceError, match="shorter steps"):
        affine(-15.0, integrator=integrator, **options)(torch.ones(1, 2))
    growing = affine(1.5, integrator=integrator, **options)(torch.ones(1, 2), return_result=True)
    assert growing.state[0, 0].item() == pytest.approx(2 * math.expm1(growing.horizon / 2), rel=0.1)


def test_adaptive_steps_on_an_empty_batch():
    output = affine(-1.0, path="learned")(torch.ones(0, 2))
    output.sum().backward()
    assert output.shape == (0, 2)


def test_continuation_follows_the_zero_path(float64):
    x, start = torch.randn(3, 2), torch.randn(3, 2)
    result = affine(-3.0, path="continuation", steps=5)(x, z0=start, return_result=True)
    for step, state in enumerate(result.trajectory):
        assert_close(state, (step / 5 * x + (1 - step / 5) * start) / (1 + 3 * step / 5))


@pytest.mark.parametrize("adjoint", [False, True])
def test_the_learned_path_and_its_gradients(adjoint, float64):
    model, x = affine(-2.0, path="learned", adjoint=adjoint, config=SolverConfig(tol=1e-9)), torch.randn(3, 2)
    result, rate = model.eval()(x.requires_grad_(), return_result=True), model.transition.rate
    exact = x * torch.expm1(rate) / rate
    assert_close(result.state, exact)
    assert_close(
        *(torch.autograd.grad(z.square().sum(), (x, rate)) for z in (result.state, exact)), atol=1e-6, rtol=0
    )
    assert (result.integrator, result.steps > 3) == ("dopri5", True)


def test_the_adjoint_refuses_second_derivatives():
    x = torch.randn(1, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(affine(-1.0, path="learned", adjoint=True)(x).sum(), x, create_graph=True)


def test_the_shared_start_drifts_toward_the_ends_only_in_training():
    model, x = affine(-1.0, path="learned"), torch.tensor([[1.0, -1.0]])
    model.eval()(x)
    assert not model.initial.any()
    model.train()(x).sum().backward()
    assert torch.equal(model.initial.sign(), x[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_finds_the_same_start(reentrant, float64):
    plain, x = (
        SILVAHomotopyEquilibrium(2, 3, 2, path="learned", steps=2),
        torch.randn(4, 2, requires_grad=True),
    )
    saving = copy.deepcopy(plain)
    plain(x).square().sum().backward()
    checkpoint(saving, x, use_reentrant=reentrant).square().sum().backward()
    assert_close(*([model.initial, *(p.grad for p in model.parameters())] for model in (saving, plain)))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(2), nn.Dropout(0.5)

    def forward(self, state, condition):
        return 0.3 * self.drop(state) + self.norm(condition)


@pytest.mark.parametrize("options", [{}, {"path": "continuation"}, {"steps": 40, "horizon": 40.0}])
def test_a_path_has_one_mask_and_one_update_of_statistics(options):
    model, x = SILVAHomotopyEquilibrium(2, 2, 2, transition=Noisy(), **options), torch.randn(16, 2)
    torch.manual_seed(1)
    exact = nn.BatchNorm1d(2)(x) / (1 - 0.3 * model.transition.drop(torch.ones_like(x)))
    torch.manual_seed(1)
    result = model(x, return_result=True)
    assert_close(result.state, exact, atol=1e-3, rtol=0)
    assert (result.terminal_residual < 1e-3, model.transition.norm.num_batches_tracked) == (True, 1)
