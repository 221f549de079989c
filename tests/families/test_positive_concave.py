import pytest
import torch
from changes import CHANGES
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import silva_networks as silva
from silva_networks import SILVAPositiveConcaveEquilibrium as Model
from silva_networks import SILVAPositiveConcaveTransition as Transition

KINDS = ("softplus", "projected", "source_weight_norm")
ACTIVATIONS = {"tanh": torch.tanh, "softsign": F.softsign, "relu6": F.relu6, "sigmoid": torch.sigmoid}


def with_weight(weight, **options):
    size = len(weight)
    model = Model(
        size,
        size,
        size,
        weight_parameterization="projected",
        source=nn.Identity(),
        readout=nn.Identity(),
        **options,
    )
    model.transition.raw_weight.data.copy_(weight)
    return model


@pytest.mark.parametrize("operator", ["linear", "conv2d"])
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("gain", [0.5, 3])
def test_state_and_gradients_are_those_of_plain_iteration_from_zero(operator, name, gain, float64):
    shape, x = (
        ((4, 4), torch.randn(3, 4)) if operator == "linear" else ((4, 4, 3, 3), torch.randn(2, 4, 3, 5))
    )
    weight = torch.rand(shape) ** 3
    variant = 2 if name == "sigmoid" else 1
    model = with_weight(gain * 4 * weight / weight.sum(), operator=operator, activation=name, variant=variant)
    leaves = (x.requires_grad_(), model.transition.raw_weight)
    z, weight, injection = (
        torch.zeros_like(x),
        leaves[1] + 1e-8,
        x.relu() if variant == 2 else F.softplus(x, 5),
    )
    for _ in range(80):
        z = ACTIVATIONS[name]((z @ weight.T if z.ndim == 2 else F.conv2d(z, weight, padding=1)) + injection)
    output = model(x)
    assert_close(output, z)
    assert_close(*(torch.autograd.grad(value.square().sum(), leaves) for value in (output, z)))


@pytest.mark.parametrize("solver", ["auto", "picard", "anderson", "broyden", "newton"])
@pytest.mark.parametrize("start", [None, 0.0, -1.0])
def test_never_settles_on_a_negative_fixed_point(solver, start):
    """z = tanh(3z + 0.0013) has two of them."""
    model = with_weight(torch.tensor([[3.0]]), config=silva.SolverConfig(solver=solver))
    z0 = None if start is None else torch.full((1, 1), start)
    assert model(torch.tensor([[-1.0]]), z0=z0).item() == pytest.approx(0.994915, abs=1e-4)


@pytest.mark.parametrize("start", [None, 0.0, 1e-20])
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("solver", ["auto", "picard"])
def test_an_injection_that_underflows_still_gives_the_positive_solution(start, hooked, solver):
    model = with_weight(torch.tensor([[3.0, 0], [0, 0.1]]), config=silva.SolverConfig(solver=solver))
    if hooked:
        model.transition.register_forward_hook(lambda *_: None)
    output = model(torch.full((1, 2), -100.0), z0=None if start is None else torch.full((1, 2), start))
    assert_close(output, torch.tensor([[0.994902, 0]]), atol=1e-4, rtol=0)


def test_the_dominant_eigenvalue_costs_few_steps():
    model, x = with_weight(torch.rand(128, 128) / 70), torch.randn(4, 128) - 1
    quick, plain = (model(x, z0=z0, return_result=True) for z0 in (None, torch.zeros(4, 128)))
    assert_close(quick.state, plain.state, atol=1e-4, rtol=0)
    assert quick.solver_result.iterations < plain.solver_result.iterations / 2


def test_unrolling_is_not_cut_short_by_a_good_start():
    x = torch.randn(2, 3, requires_grad=True)
    configs = (None, silva.SolverConfig(backward_mode="unrolled"))
    outputs = [with_weight(torch.full((3, 3), 0.2), config=config)(x) for config in configs]
    assert_close(*(torch.autograd.grad(output.sum(), x) for output in outputs), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_projection_leaves_valid_weights_alone_and_they_learn(kind):
    model = Model(3, 5, 2, weight_parameterization=kind)
    before = [parameter.clone() for parameter in model.parameters()]
    model.project_nonnegative_()
    assert all(map(torch.equal, before, model.parameters()))
    model(torch.randn(8, 3)).square().sum().backward()
    assert all(parameter.grad.all() for parameter in model.transition.parameters())


@pytest.mark.parametrize("kind", KINDS[1:])
def test_projection_keeps_the_map_and_revives_a_negative_weight(kind):
    model = Model(3, 5, 2, weight_parameterization=kind)
    raw = model.transition.raw_weight
    raw.data[0, 1] = raw.data[2] = -1
    before = model.transition.positive_weight()
    model.project_nonnegative_()
    assert raw.min() == 0
    assert torch.equal(model.transition.positive_weight(), before)
    model(torch.randn(8, 3)).sum().backward()
    assert raw.grad[0, 1] != 0
    assert raw.grad.isfinite().all()


def test_weight_norm_rows_have_the_learned_length():
    transition = Transition(
        3, operator="conv2d", kernel_size=5, weight_parameterization=KINDS[2], weight_floor=0
    )
    transition.weight_scale.data.view(-1).copy_(torch.tensor([2.0, 0.5, -1]))
    assert_close(transition.positive_weight().flatten(1).norm(dim=1), torch.tensor([2.0, 0.5, 0]))


def test_the_certificate_is_of_the_weights_used():
    model = Model(3, 5, 2)
    result, least = model(torch.randn(2, 3), return_result=True), model.transition.positive_weight().min()
    model.transition.raw_weight.data.sub_(1)
    assert result.minimum_weight == least > 0


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_transition_certifies_nothing(change):
    model = Model(3, 5, 2)
    CHANGES[change](model.transition)
    assert model(torch.randn(2, 3), return_result=True).minimum_weight.isnan()


def test_any_transition_runs_but_certifies_nothing():
    class Half(nn.Module):
        def forward(self, state, injection):
            return state / 2 + injection

    model, x = Model(3, 3, 1, transition=Half(), source=nn.Identity()), torch.randn(2, 3)
    result = model(x, return_result=True)
    assert_close(result.state, 2 * F.softplus(x, 5), atol=1e-4, rtol=1e-4)
    assert result.minimum_weight.isnan()
    with pytest.raises(TypeError, match="no project_nonnegative_"):
        model.project_nonnegative_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": 3}, "variant must be"),
        ({"variant": 2, "activation": "tanh"}, "activation of variant 2"),
        ({"activation": "relu"}, "activation must be"),
        ({"operator": "conv2d", "kernel_size": 2}, "odd"),
        ({"kernel_size": 5}, "needs operator='conv2d'"),
        ({"transition": Transition(4), "activation": "relu6"}, "belongs to the default transition"),
        ({"transition": Transition(4), "operator": "conv2d"}, "transition's operator"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        Model(3, 4, 2, **options)


def test_the_dataset_is_the_default_model():
    data = silva.make_positive_concave_dataset()
    state = with_weight(data.positive_weight)(data.inputs @ data.source.T + data.bias)
    assert_close(state, data.equilibrium, atol=1e-4, rtol=0)
    assert_close(data.target[:, 0], data.equilibrium.mean(1))
