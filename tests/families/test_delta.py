import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import silva_networks as silva
from silva_networks import SILVADeltaEquilibrium as Model
from silva_networks import SILVADeltaOperator as Delta

LAYERS = {
    "vector": (lambda: nn.Linear(40, 7), (40,)),
    "rows": (lambda: nn.Linear(40, 7), (32, 40)),
    "sequence": (lambda: nn.Linear(7, 7), (7, 7, 7)),
    "conv1d": (lambda: nn.Conv1d(6, 3, 3, stride=2, padding=2, dilation=2), (4, 6, 9)),
    "conv2d": (lambda: nn.Conv2d(6, 3, 3, padding=1, padding_mode="circular"), (4, 6, 4, 5)),
    "unbatched": (lambda: nn.Conv2d(6, 3, 3, padding="same"), (6, 4, 5)),
    "conv3d": (lambda: nn.Conv3d(6, 3, 2, bias=False), (2, 6, 3, 3, 3)),
    "grouped": (lambda: nn.Conv1d(6, 4, 3, groups=2), (4, 6, 9)),
    "custom": (lambda: nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3)), (4, 5)),
}


def linear_model(weight, **options):
    recurrent = nn.Linear(len(weight), len(weight), bias=False)
    recurrent.weight.data.copy_(weight)
    parts = dict.fromkeys(("source", "readout", "activation"), nn.Identity())
    return Model(*[len(weight)] * 3, recurrent=recurrent, **parts, **options).eval()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("threshold", [0, 0.3])
@torch.no_grad()
def test_the_output_is_the_layer_of_what_was_sent(name, threshold, float64):
    build, shape = LAYERS[name]
    layer, values = build(), torch.randn(shape)
    delta, sent, counts = Delta(layer, threshold=threshold), values, [values.numel()]
    outputs, expected = [delta(values)], [layer(values)]
    for share in (1, 0.3, 0.02, 0, 0.02, "channel", "channel"):
        where = torch.zeros(shape) if share == "channel" else torch.rand(shape) < share
        if share == "channel":
            where.select(-1 if isinstance(layer, nn.Linear) else -2 if name == "custom" else 1, 1).fill_(1)
        values = values + torch.randn(shape) * where
        moved = (values - sent).abs() > threshold
        sent = torch.where(moved, values, sent)
        counts.append(int(moved.sum()))
        outputs.append(delta(values))
        expected.append(layer(sent))
    assert_close(outputs, expected)
    assert [record.active_elements for record in delta.stats] == counts
    assert_close(delta.full(values), layer(values))
    assert len(delta.stats) == len(counts)


@torch.no_grad()
def test_a_slow_ramp_does_not_drift():
    layer = nn.Linear(8, 8, bias=False)
    layer.weight.copy_(torch.eye(8))
    delta, direction = Delta(layer, threshold=0.01), torch.eye(8)[:1]
    for step in range(1001):
        output = delta(0.005 * step * direction)
    assert_close(output, 5 * direction, atol=0.01 + 1e-5, rtol=0)


@torch.no_grad()
def test_a_nan_does_not_stay_and_reset_forgets():
    delta, values = Delta(nn.Linear(30, 3), threshold=0.1), torch.randn(2, 30)
    spoiled = values.clone()
    spoiled[0, 0] = torch.nan
    delta(values)
    assert delta(spoiled).isnan().any(1).tolist() == [True, False]
    assert_close(delta(values), delta.full(values))
    with pytest.raises(ValueError, match=r"Until reset\(\)"):
        delta(values[:1])
    delta.reset()
    assert delta.stats == ()
    assert_close(delta(values[:1]), delta.full(values[:1]))


@pytest.mark.parametrize("name", ["rows", "conv2d"])
@torch.no_grad()
def test_low_activity_skips_arithmetic(name):
    build, shape = LAYERS[name]
    delta, values, flops = Delta(build()), torch.randn(shape), []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            delta(values)
        flops.append(counter.get_total_flops())
        values[:, 0] += 1
    assert flops[1] <= flops[0] / 6


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimiser_step_empties_the_cache(fused):
    delta, values = Delta(nn.Linear(4, 3), threshold=0.5), torch.randn(2, 4)
    delta(values).sum().backward()
    torch.optim.Adam(delta.parameters(), 0.1, fused=fused).step()
    with torch.no_grad():
        assert_close(delta(values), delta.full(values))


@torch.no_grad()
def test_a_weight_changed_through_data_is_seen():
    delta, values = Delta(nn.Linear(8, 3)), torch.randn(2, 8)
    delta(values)
    delta.operator.weight.data.mul_(2)
    assert_close(delta(values), delta.full(values))


def test_the_operator_has_the_full_gradient():
    delta, values = Delta(nn.Linear(4, 3), threshold=0.5), torch.randn(2, 4, requires_grad=True)
    first, second = delta(values), delta(values + 0.1)
    assert_close(first, second)
    assert_close(torch.autograd.grad(second.sum(), values)[0], delta.operator.weight.sum(0).expand(2, 4))


@pytest.mark.parametrize("threshold", [1e-2, 1e-4])
def test_the_error_is_bounded_and_reported(threshold, float64):
    data = silva.make_delta_heterogeneous_dataset()
    rates, x = data.rates.double(), (data.inputs @ data.source.T + data.bias).double()
    model = linear_model(rates.diag(), delta_threshold=threshold)
    result = model(x, return_result=True)
    assert ((result.state - data.equilibrium).abs() <= threshold * rates / (1 - rates) + 1e-5).all()
    assert result.exact_residual == pytest.approx((rates * result.state + x - result.state).norm().item())
    assert result.exact_residual > threshold / 10
    assert result.used_delta
    assert result.mean_active_fraction < 0.6
    assert torch.equal(model(x), result.output)


@pytest.mark.parametrize("rate", [0.5, -1.5])
@pytest.mark.parametrize("training", [False, True])
def test_a_cached_solve_has_the_exact_gradient(rate, training):
    model = linear_model(rate * torch.eye(2), delta_threshold=1e-3).train(training)
    x = torch.randn(3, 2, requires_grad=True)
    output = model(x, use_delta=True)
    assert_close(output, x / (1 - rate), atol=2e-3, rtol=0)
    assert_close(
        torch.autograd.grad(output.sum(), x)[0], torch.full((3, 2), 1 / (1 - rate)), atol=1e-4, rtol=0
    )


def test_training_uses_the_full_map():
    result = Model(3, 4, 2, delta_threshold=0.1)(torch.randn(5, 3), return_result=True)
    assert (result.used_delta, result.delta_stats, result.mean_active_fraction) == (False, (), 1)
    assert result.exact_residual < 1e-4


def test_the_cache_cannot_be_unrolled():
    model, x = Model(3, 4, 2, config=silva.SolverConfig(backward_mode="unrolled")), torch.randn(5, 3)
    with pytest.raises(ValueError, match="cannot be unrolled"):
        model(x, use_delta=True)
    output = model.eval()(x)
    with pytest.raises(RuntimeError, match="cannot be unrolled"):
        output.sum().backward()
    model(x, use_delta=False).sum().backward()
    assert model.recurrent.weight.grad.any()


def test_no_solution_is_an_error():
    with pytest.raises(silva.ConvergenceError):
        linear_model(torch.eye(2), delta_threshold=1e-3)(torch.ones(1, 2))


@pytest.mark.parametrize("warm", [False, True])
def test_inverting_the_linear_part_saves_steps_and_keeps_the_answer(warm, float64):
    model, x = Model(8, 48, 2), torch.randn(64, 8)
    plain, z0 = copy.deepcopy(model), torch.randn(64, 48) if warm else None
    plain.activation = lambda s: torch.tanh(s)  # One that the library does not know.
    results = [one(x, z0=z0, return_result=True) for one in (model, plain)]
    for result in results:
        result.output.square().sum().backward()
    assert_close(results[0].state, results[1].state)
    assert_close(*([parameter.grad for parameter in one.parameters()] for one in (model, plain)))
    quick, slow = (result.solver_result for result in results)
    assert quick.iterations + quick.backward.iterations < 0.7 * (slow.iterations + slow.backward.iterations)


def test_assigning_recurrent_replaces_the_one_that_runs():
    model, layer = Model(3, 4, 2), nn.Linear(4, 4)
    keys = list(model.state_dict())
    model.recurrent = layer
    assert model.delta_operator.operator is layer
    assert list(model.state_dict()) == keys
