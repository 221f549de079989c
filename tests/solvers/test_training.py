"""`SolverConfig.for_training()`: bounded work, a map that stays convergent, and nothing else changed."""

import copy
import warnings

import pytest
import torch
from contract import Trial, all_cases, build
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import silva_networks as silva
from silva_networks import ConvergenceError, ConvergenceWarning, DEQLayer, SolverConfig

PRESET = SolverConfig.for_training()
UPDATES = 10  # Enough to meet every kind of update, some of them twice.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Cell(nn.Module):
    def __init__(self, gain=1.5, middle=None):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.middle = middle or nn.Identity()
        nn.init.orthogonal_(self.linear.weight, gain)

    def forward(self, z, x):
        return torch.tanh(self.middle(self.linear(z)) + x)


def call(layer, x):
    return layer(torch.zeros_like(x), x)


def train(layer, updates=range(UPDATES), forward=call, scale=1.0, rate=0.05):
    """Plain SGD, so that the weights show the gradients' sizes too. Returns the weights."""
    optimizer = torch.optim.SGD(layer.parameters(), rate / scale)
    for update in updates:
        torch.manual_seed(update)
        x = (0.3 * torch.randn(12, 16)).requires_grad_()
        optimizer.zero_grad()
        (scale * (forward(layer, x) - x.detach().roll(1, 1)).square().sum(1).mean()).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(layer.parameters()).detach()


@pytest.mark.parametrize("stateless", [False, True])
def test_the_penalty_makes_a_chaotic_map_converge(stateless):
    def residual_after_training(penalty):
        torch.manual_seed(0)
        cell = Cell(gain=2.0)
        config = SolverConfig.for_training(penalty=penalty, on_failure="ignore", max_iter=12)
        layer = DEQLayer(cell, config)
        optimizer = torch.optim.SGD(cell.parameters(), 0.01)
        x = 0.3 * torch.randn(16, 16).repeat(2, 1)
        for _ in range(25 if stateless else 90):
            if stateless:
                z = silva.solve_equilibrium(cell, torch.zeros_like(x), config, args=(x,)).z
            else:
                z = call(layer, x)
            optimizer.zero_grad()
            (z[:16] - z[16:]).sum().backward()  # The halves cancel, so only the penalty moves the weights.
            optimizer.step()
        z = torch.zeros_like(x)
        for _ in range(100):
            z = cell(z, x).detach()
        return ((cell(z, x) - z).norm() / z.norm()).item()

    assert residual_after_training(1.0) < 1e-3
    assert residual_after_training(0.0) > 0.05


def test_the_gradient_points_where_the_exact_one_does():
    cell = Cell(gain=0.8)
    layers = DEQLayer(cell, SolverConfig.for_training(penalty=0)), DEQLayer(cell)
    x = torch.randn(32, 16)
    for _ in range(UPDATES):
        ours, exact = (
            torch.autograd.grad(call(layer, x).square().sum(), cell.linear.weight)[0] for layer in layers
        )
        assert F.cosine_similarity(ours.flatten(), exact.flatten(), 0) > 0.75


def test_the_scale_of_the_loss_changes_nothing():
    layer = DEQLayer(Cell(), PRESET)
    unpenalised = DEQLayer(copy.deepcopy(layer.transition), SolverConfig.for_training(penalty=0))
    scaled = train(copy.deepcopy(layer), scale=2.0**16)
    torch.testing.assert_close(scaled, train(layer))
    assert (scaled - train(unpenalised)).abs().max() > 1e-3


def test_an_overflowing_gradient_passes_through_for_the_loss_scaler_to_see():
    layer = DEQLayer(Cell(), PRESET)
    (call(layer, torch.randn(4, 16)).sum() * torch.inf).backward()
    assert not layer.transition.linear.weight.grad.isfinite().all()
    assert layer.training_state.isfinite().all()


@pytest.mark.parametrize("max_iter", [None, 0, 3, 4, 9])
def test_work_is_bounded_and_a_map_that_never_converges_warns_once(max_iter):
    layer = DEQLayer(lambda z, x: x - z, SolverConfig.for_training(max_iter=max_iter))
    x = torch.randn(4, 3, requires_grad=True)
    with silva.SolveRecorder() as health, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(80):
            call(layer, x).sum().backward()
    assert health.forward.max_iterations <= (32 if max_iter is None else max_iter)
    if max_iter != 3:  # So few steps are left to the usual solver, which extrapolates to the solution.
        assert health.forward.statuses["max_iter"] > 200
        assert ["Lower the learning rate" in str(warning.message) for warning in caught] == [True]


def test_a_few_unconverged_samples_are_counted_and_stop_nothing():
    slopes = torch.tensor([-1.0] + [0.1] * 7)[:, None]
    layer = DEQLayer(lambda z, x: slopes * z + x, PRESET)
    x = torch.ones(8, 3, requires_grad=True)
    with silva.SolveRecorder() as health:
        for _ in range(80):
            call(layer, x).sum().backward()
    assert 0 < health.forward.statuses["max_iter"] <= 80


def test_a_map_that_grows_without_bound_is_stopped_while_it_is_finite():
    linear = nn.Linear(16, 16)
    nn.init.orthogonal_(linear.weight, 30)
    x = torch.randn(4, 16)
    with pytest.warns(ConvergenceWarning):
        silva.solve_equilibrium(lambda z: linear(z) + x, torch.zeros_like(x), PRESET).z.sum().backward()
    assert linear.weight.grad.isfinite().all()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("updates", [0, 1])
def test_a_state_that_is_not_finite_raises(training, updates):
    layer = DEQLayer(Cell(0.5), PRESET)
    train(layer, range(updates))
    x = torch.randn(4, 16)
    x[2, 0] = torch.nan
    with pytest.raises(ConvergenceError, match=r"non-finite, 1 of 4 samples \[2\]"):
        call(layer.train(training), x)


def test_eval_solves_to_tolerance_with_the_exact_gradient():
    cell = Cell(gain=0.9)
    x = torch.randn(8, 16, requires_grad=True)
    ours = call(DEQLayer(cell, PRESET).eval(), x)
    exact = torch.zeros_like(x)
    for _ in range(200):
        exact = cell(exact, x)
    torch.testing.assert_close(ours, exact, atol=3e-4, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (ours, exact)), atol=2e-3, rtol=0)


def test_eval_warns_with_the_count_of_unconverged_samples():
    slopes = torch.tensor([1.0, 0.5, 1.0, 0.5, 0.5])[:, None]
    layer = DEQLayer(lambda z, slopes: slopes * z + 1, PRESET).eval()
    with pytest.warns(ConvergenceWarning, match="2 of 5 samples"):
        result = layer(torch.zeros(5, 16), slopes, return_result=True)
    assert result.iterations <= 200
    torch.testing.assert_close(result.z[1], torch.full((16,), 2.0), atol=1e-3, rtol=0)


def test_the_first_axis_is_the_batch_unless_told_otherwise():
    def samples(start, **options):
        def half(z):
            return tuple(0.5 * part + 1 for part in z)

        return len(silva.solve_equilibrium(half, start, PRESET, **options).status)

    pair = torch.zeros(6, 2), torch.zeros(6, 3, 3)
    assert samples(pair) == 6
    assert samples(pair, batch_dims=0) == 1
    assert samples(pair, sample_index=torch.tensor([0, 0, 1, 1, 1, 2])) == 3
    assert samples((torch.zeros(6, 2), torch.zeros(5))) == samples((torch.zeros(()),)) == 1
    assert samples((torch.zeros(0, 2),)) == 0


def test_keywords_and_an_auxiliary_output():
    cell = Cell(0.5)

    def transition(z, *, x):
        return {"h": cell(z["h"], x)}, cell.linear(z["h"])

    layer = DEQLayer(transition, PRESET, has_aux=True)
    x = torch.randn(4, 16)
    for update in range(3):
        before = layer.training_state.clone()
        z, aux = layer({"h": torch.zeros_like(x)}, x=x)
        torch.testing.assert_close(aux, cell.linear(z["h"]))
        (aux if update else z["h"].relu_()).sum().backward()
        assert not torch.equal(layer.training_state, before)


@pytest.mark.parametrize("per_call", [False, True])
def test_resuming_is_exact(per_call):
    def fresh():
        return DEQLayer(Cell(middle=nn.Dropout(0.1)), None if per_call else PRESET)

    def forward(layer, x):
        return layer(torch.zeros_like(x), x, config=PRESET)

    first = fresh()
    train(first, range(11), forward)
    second = fresh()
    second.load_state_dict(first.state_dict())
    assert torch.equal(train(first, range(11, 20), forward), train(second, range(11, 20), forward))


def test_checkpoints_load_with_and_without_the_preset():
    plain = DEQLayer(Cell(0.5))
    saved = copy.deepcopy(plain.state_dict())
    assert list(saved) == ["transition.linear.weight", "transition.linear.bias"]
    layer = DEQLayer(Cell(0.5))
    layer.config = PRESET
    assert "training_state" in layer.state_dict()
    train(layer)
    plain.load_state_dict(layer.state_dict())
    assert torch.equal(plain.transition.linear.weight, layer.transition.linear.weight)
    layer.load_state_dict(saved)
    assert not layer.training_state.any()
    assert len(saved) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant):
    def twice(layer, x):
        return call(layer, x) + call(layer, 2 * x)

    def checkpointed(layer, x):
        return sum(checkpoint(call, layer, value, use_reentrant=reentrant) for value in (x, 2 * x))

    layer = DEQLayer(Cell(middle=nn.Dropout(0.1)), PRESET)
    torch.testing.assert_close(train(copy.deepcopy(layer), forward=checkpointed), train(layer, forward=twice))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_its_steps_after_another_backward_pass(reentrant):
    def overlapping(forward):
        def both(layer, x):
            first, second = forward(layer, x), forward(layer, 2 * x)
            first.mean().backward()
            return second

        return both

    layer = DEQLayer(Cell(), PRESET)
    checkpointed = overlapping(lambda layer, x: checkpoint(call, layer, x, use_reentrant=reentrant))
    expected = train(copy.deepcopy(layer), forward=overlapping(call))
    torch.testing.assert_close(train(layer, forward=checkpointed), expected)


def test_padding_at_minus_infinity_trains_as_if_it_were_absent():
    class Belief(Cell):
        def forward(self, z, x):
            padding = z.shape[1] - 16
            logits = F.pad(self.linear(z[:, :16].exp()) + x, (0, padding), value=-torch.inf)
            return logits.log_softmax(1)

    def padded(layer, x):
        return layer(F.pad(torch.zeros_like(x), (0, 2), value=-torch.inf), x)[:, :16]

    def unpadded(layer, x):  # Finding the padding takes one step.
        return layer(layer.transition(torch.zeros_like(x), x).detach(), x)

    layer = DEQLayer(Belief(), PRESET)
    torch.testing.assert_close(train(copy.deepcopy(layer), forward=padded), train(layer, forward=unpadded))


@pytest.mark.parametrize("garbage", [torch.nan, 1e30, -1])
def test_an_uninitialised_buffer_starts_afresh(garbage):
    layer = DEQLayer(Cell(), PRESET)
    expected = train(copy.deepcopy(layer), range(2))
    layer.training_state.fill_(garbage)
    assert torch.equal(train(layer, range(2)), expected)


def test_dropout_keeps_one_mask_and_batch_norm_updates_once():
    norm = nn.BatchNorm1d(16)
    dropout = nn.Dropout(0.5)
    masks = []
    dropout.register_forward_hook(lambda _module, _inputs, output: masks.append(output == 0))
    layer = DEQLayer(lambda z, x: torch.tanh(0.3 * dropout(norm(z + x)) + x), PRESET)
    for update in range(UPDATES):
        masks.clear()
        call(layer, torch.randn(8, 16)).sum().backward()
        assert norm.num_batches_tracked == update + 1
        assert len(masks) > 1
        assert all(torch.equal(mask, masks[0]) for mask in masks)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_transformer_layer_with_fused_attention_learns(autocast):
    block = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
    layer = DEQLayer(lambda z, x: block(z + x), PRESET)
    optimizer = torch.optim.Adam(block.parameters(), 0.02)
    x = torch.randn(4, 5, 16)
    losses = []
    for _ in range(20):
        with torch.autocast("cpu", enabled=autocast):
            loss = F.mse_loss(call(layer, x), x.flip(2))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.6 * losses[0]


def test_under_torch_func_it_solves_as_in_eval():
    layer = DEQLayer(Cell(0.5), PRESET)
    x = torch.randn(4, 16)
    found = torch.func.grad(lambda x: call(layer, x).sum())(x)
    (expected,) = torch.autograd.grad(call(layer.eval(), x.requires_grad_()).sum(), x)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "case",
    [case for case in all_cases() if case.solves and case.exact and case.family != "dae_pinn"],
    ids=str,
)
def test_every_family_descends_and_then_solves(case):
    model = build(case)
    for module in model.modules():
        if isinstance(getattr(module, "config", None), SolverConfig):
            module.config = PRESET
    exact = copy.deepcopy(model)
    for module in exact.modules():
        if isinstance(getattr(module, "config", None), SolverConfig):
            module.config = SolverConfig()
    trial = Trial(case)

    def gradient(model):
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        grads = torch.autograd.grad(trial.loss(model), parameters, materialize_grads=True)
        return torch.cat([grad.flatten() for grad in grads])

    if any(parameter.requires_grad for parameter in model.parameters()):
        truth = gradient(exact)
        for _ in range(2):
            assert F.cosine_similarity(gradient(model), truth, 0) > 0.6
    torch.testing.assert_close(trial(model.eval()), trial(exact.eval()), atol=2e-3, rtol=2e-3)


def test_bad_options_are_refused():
    with pytest.raises(TypeError, match="'penalty'"):
        SolverConfig.for_training(penalti=2)
    with pytest.raises(ValueError, match="leave out backward_mode"):
        SolverConfig.for_training(backward_mode="phantom")
    with pytest.raises(ValueError, match="train_tol"):
        SolverConfig.for_training(train_tol=0)
