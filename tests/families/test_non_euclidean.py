import itertools
import math

import pytest
import torch
from changes import CHANGES
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import silva_networks as silva
from silva_networks import SILVANonEuclideanEquilibrium as Model


def rough(in_dim=3, state_dim=6, out_dim=3, **options):
    """With weights on which plain iteration diverges."""
    model = Model(in_dim, state_dim, out_dim, **options)
    model.operator.free_weight.data.normal_(std=0.6)
    model.operator.log_metric.data.normal_(std=0.5)
    return model


def matrix_of(model):
    a, d = model.operator.free_weight, model.operator.log_metric.exp().diag()
    return model.operator.one_sided_bound * torch.eye(len(a)) + d.inverse() @ a @ d - a.abs().sum(1).diag()


def hooked(model):
    """The same model, which must now go through the operator's public methods."""
    model.operator.register_forward_hook(lambda *_: None)
    return model


class OwnOperator(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        for name in ("metric_weights", "weighted_matrix_measure", "recommended_averaging"):
            setattr(self, name, getattr(inner, name))

    def forward(self, state):
        return self.inner(state)


def with_own_operator(model):
    model.operator = OwnOperator(model.operator)
    return model


@pytest.mark.parametrize("activation", [F.relu, torch.tanh, nn.LeakyReLU(0.2), nn.Identity()])
@pytest.mark.parametrize("wrap", [lambda model: model, hooked])
@pytest.mark.parametrize("averaging", [None, 0.15])
def test_solution_and_gradient_match_the_equation(activation, wrap, averaging, float64):
    model, x = wrap(rough(activation=activation, averaging=averaging)), torch.randn(3, requires_grad=True)
    z, weight = model(x, return_result=True).state, matrix_of(model)
    before = weight @ z + model.source(x)
    assert_close(z, activation(before))
    (slope,) = torch.autograd.grad(activation(before).sum(), before)
    response = torch.linalg.solve(
        torch.eye(6) - slope[:, None] * weight, slope[:, None] * model.source.weight
    )
    assert_close(torch.autograd.grad(z.sum(), x)[0], response.sum(0))


def test_a_given_averaging_is_the_iteration_that_runs():
    config = silva.SolverConfig(solver="picard", max_iter=3, on_failure="ignore")
    model, x, z = rough(averaging=0.1, config=config), torch.randn(2, 3), torch.zeros(2, 6)
    for _ in range(3):
        z = 0.9 * z + 0.1 * F.relu(z @ matrix_of(model).T + model.source(x))
    result = model(x, return_result=True)
    assert_close(result.state, z)
    assert result.averaging == pytest.approx(0.1)


def test_a_heavy_diagonal_costs_few_steps():
    result = rough(state_dim=128)(torch.randn(8, 3), return_result=True)
    result.output.sum().backward()
    assert result.averaging < 0.02
    assert max(result.solver_result.iterations, result.solver_result.backward.iterations) <= 20


@pytest.mark.parametrize("bound", [-0.5, 0.05, 0.9])
def test_certificates_can_be_recomputed_and_outlast_the_weights(bound, float64):
    model, x = rough(one_sided_bound=bound), torch.randn(2, 3)
    result, radius = model(x, return_result=True), model(x, return_result=True).certified_radius
    weight, d = matrix_of(model), model.operator.metric_weights()
    scaled = d[:, None] * weight / d
    measure = (scaled.diagonal() + scaled.abs().sum(1) - scaled.diagonal().abs()).max()
    averaging = 1 / (1 - weight.diagonal().min())
    gain = torch.linalg.matrix_norm(d[:, None] * model.source.weight, math.inf) / (1 - measure.relu())
    assert measure <= bound + 1e-12
    assert_close(model.operator.weighted_matrix_measure(), measure)
    assert_close(model.operator.recommended_averaging(), averaging)
    for parameter in model.parameters():
        parameter.data.mul_(2)
    assert_close(
        (result.one_sided_lipschitz, result.averaging, result.latent_input_lipschitz_bound),
        (measure, averaging, gain),
    )
    assert_close(result.certified_radius, radius)


@pytest.mark.parametrize("out_dim", [1, 4])
@pytest.mark.parametrize("wrap", [lambda model: model, with_own_operator])
@pytest.mark.parametrize("budget", [None, 1])
@torch.no_grad()
def test_no_point_within_the_radius_changes_the_prediction(out_dim, wrap, budget, float64):
    config = silva.SolverConfig(max_iter=budget, on_failure="ignore")
    model, x = wrap(rough(2, 4, out_dim, config=config)), 3 * torch.randn(60, 2)
    result = model(x, return_result=True)
    radius, model.config = result.certified_radius, silva.SolverConfig()
    assert budget or (radius > 0).all()
    ball = torch.tensor(list(itertools.product((-1, -0.3, 0.3, 1), repeat=2)))
    outputs = model(x + radius[:, None] * ball[:, None])
    label = (lambda y: y[..., 0] > 0) if out_dim == 1 else (lambda y: y.argmax(-1))
    assert (label(outputs) == label(result.output))[:, radius > 0].all()


def test_the_radius_is_exact_for_one_unit():
    """z = relu(z/2 + x) is 2x, so at x = 2 the outputs (z, 1) cross after a change of 1.5."""
    model = Model(1, 1, 2, source=nn.Identity(), one_sided_bound=0.5)
    model.operator.free_weight.data.zero_()
    model.readout.load_state_dict({"weight": torch.tensor([[1.0], [0]]), "bias": torch.tensor([0.0, 1])})
    assert model(torch.tensor([[2.0]]), return_result=True).certified_radius.item() == pytest.approx(1.5)
    assert_close(model.margin_sensitivity(), torch.tensor([[0.0, 2], [2, 0]]))


def test_the_radius_beats_the_global_lipschitz_bound():
    model = rough()
    result = model(torch.randn(20, 3), return_result=True)
    readout = torch.linalg.matrix_norm(model.readout.weight / model.operator.metric_weights(), math.inf)
    first, second = result.output.topk(2).values.T
    assert (
        result.certified_radius > (first - second) / (2 * readout * result.latent_input_lipschitz_bound)
    ).all()


def test_margin_sensitivity_is_differentiable(float64):
    model = rough()
    free, direction = model.operator.free_weight, 1e-6 * torch.randn(6, 6)
    before = model.margin_sensitivity().sum()
    (gradient,) = torch.autograd.grad(before, free)
    free.data.add_(direction)
    assert_close(model.margin_sensitivity().sum() - before, (gradient * direction).sum(), rtol=1e-3, atol=0)


def test_an_unknown_source_certifies_nothing():
    model = Model(3, 4, 2, source=nn.Sequential(nn.Linear(3, 4), nn.Tanh()))
    result = model(torch.randn(5, 3), return_result=True)
    assert result.latent_input_lipschitz_bound == math.inf
    assert result.certified_radius.tolist() == [0] * 5
    with pytest.raises(TypeError, match="nn.Linear or nn.Identity"):
        model.margin_sensitivity()


@pytest.mark.parametrize("activation", [F.gelu, nn.SiLU(), nn.PReLU(init=-0.5), lambda s: 2 * s.tanh()])
def test_an_activation_with_a_slope_out_of_range_certifies_nothing(activation):
    x = torch.randn(5, 3)
    assert Model(3, 4, 2, activation=nn.PReLU())(x, return_result=True).certified_radius.all()
    assert not Model(3, 4, 2, activation=activation)(x, return_result=True).certified_radius.any()


@pytest.mark.parametrize("part", ["source", "operator", "activation", "readout"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_part_certifies_nothing(part, change):
    model = Model(3, 4, 2, activation=nn.Tanh())
    if not CHANGES[change](model.get_submodule(part)) or (part, change) == ("activation", "subclass"):
        return  # A user's own activation is tried for its slopes instead.
    result = model(torch.randn(5, 3), return_result=True)
    assert not result.certified_radius.any()
    assert result.one_sided_lipschitz.isnan() == (part == "operator")
    with pytest.raises(TypeError, match="no part changed"):
        model.margin_sensitivity()


def test_an_ill_posed_operator_is_refused():
    with pytest.raises(ValueError, match="one_sided_bound"):
        Model(3, 4, 2, one_sided_bound=1)
    with pytest.raises(TypeError, match="must have the methods"):
        Model(3, 4, 2, operator=nn.Linear(4, 4))
    model = Model(3, 4, 2)
    model.operator.one_sided_bound = 2.0
    with pytest.raises(ValueError, match="must be under 1"):
        with_own_operator(model)(torch.randn(2, 3))


@pytest.mark.parametrize("bound", [-2.0, 0.05, 0.9])
def test_the_dataset_solves_its_equation(bound):
    data = silva.make_non_euclidean_robustness_dataset(one_sided_bound=bound, perturbation_radius=0.1)
    model = Model(4, 6, 1, one_sided_bound=bound)
    model.operator.load_state_dict({"free_weight": data.free_weight, "log_metric": data.metric.log()})
    for x, z in ((data.inputs, data.equilibrium), (data.perturbed_inputs, data.perturbed_equilibrium)):
        assert_close(z, F.relu(z @ matrix_of(model).T + x @ data.source.T + data.bias))
    assert_close((data.inputs - data.perturbed_inputs).abs(), torch.full((40, 4), 0.1))


@pytest.mark.parametrize("averaging", [None, 0.1])
def test_shine_refines_to_the_exact_gradient(averaging, float64):
    model, x = rough(averaging=averaging), torch.randn(4, 3)

    def gradients():
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    exact = gradients()
    model.config = silva.SolverConfig(backward_mode="shine", shine_refine_steps=60)
    assert_close(gradients(), exact, atol=1e-6, rtol=1e-5)
