import copy

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import silva_networks as silva


def features(config=None, **options):
    return silva.SILVASequenceDEQ(8, heads=2, config=config, **options)


def with_another_future(x, cut):
    return torch.cat((x[:, :cut], 100 * torch.randn_like(x[:, cut:])), 1)


def one_token_at_a_time(model, x, window):
    """The recurrence for one sequence, with rotations as matrices."""
    block, z, states, keys, values = model.block, torch.zeros(8), [], [], []
    generator = torch.block_diag(*(rate * torch.tensor([[0.0, 1], [-1, 0]]) for rate in (1, 1000**-0.5)))
    for position, token in enumerate(x):
        u = token + model.state_scale * z
        query, key, value = block.qkv(block.norm(u)).view(3, 2, 4)
        rotation = torch.matrix_exp(position * generator)
        keys, values = [*keys, key @ rotation][-window:], [*values, value][-window:]
        weights = ((torch.stack(keys) * (query @ rotation)).sum(2, keepdim=True) / 2).softmax(0)
        h = u + block.output((weights * torch.stack(values)).sum(0).flatten())
        states.append(z := model.norm(h + block.feed_forward(h)))
    return torch.stack(states)


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("sweep", [False, True])
def test_it_equals_the_recurrence_with_its_gradient(window, sweep, float64):
    model = features(None if sweep else silva.SolverConfig("picard"), local_window=window, state_scale=0.8)
    x = torch.randn(2, 7, 8, requires_grad=True)
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    result, leaves, probe = model(x, return_result=True), [x, *model.parameters()], torch.randn(2, 7, 8)
    expected = torch.stack([one_token_at_a_time(model, row, window or 7) for row in x])
    assert_close(result.output, expected)
    assert_close(*(torch.autograd.grad(output, leaves, probe) for output in (result.output, expected)))
    assert (result.solver_result.iterations == 0) == (result.solver_result.backward.iterations == 0) == sweep


@pytest.mark.parametrize("change", ["hook", "activation", "norm", "subclass"])
def test_a_changed_block_is_iterated_as_it_is(change, float64):
    model, x = features(), torch.randn(2, 4, 8)
    if change == "hook":
        model.block.output.register_forward_hook(lambda _module, _inputs, output: output / 2)
    elif change == "activation":
        model.block.feed_forward[2] = torch.nn.Tanh()
    elif change == "norm":
        model.norm = torch.nn.LayerNorm(8, bias=False)
    else:
        model.__class__ = type("Own", (type(model),), {"transition": lambda _, z, x: z / 2 + x})
    result = model(x, return_result=True)
    assert result.solver_result.iterations > 0
    assert_close(result.state, model.transition(result.state, x))


@pytest.mark.parametrize("window", [None, 3])
def test_no_gradient_reaches_the_future(window):
    model, x = features(local_window=window), torch.randn(1, 6, 8)
    reach = torch.autograd.functional.jacobian(lambda x: model(x)[0, :, 0], x)[:, 0].abs().sum(2)
    assert torch.equal(reach > 0, torch.ones(6, 6, dtype=torch.bool).tril())


def test_plain_steps_hide_the_future_exactly():
    model = features(silva.SolverConfig("picard", max_iter=3, on_failure="ignore"))
    x = torch.randn(2, 12, 8)
    assert torch.equal(model(x)[:, :8], model(with_another_future(x, 8))[:, :8])


def test_the_sweep_hides_the_future_exactly():
    model, x = features(), torch.randn(2, 12, 8)
    assert torch.equal(model(x)[:, :8], model(with_another_future(x, 8))[:, :8])


@pytest.mark.parametrize("solver", ["picard", "anderson", "broyden"])
def test_iteration_hides_the_future_only_to_tolerance(solver, float64):
    """Mixing weights and the stopping step are chosen for a whole sequence."""
    model, x, leaks = features(), torch.randn(2, 40, 8), []
    other = with_another_future(x, 30)
    for tol in (1e-3, 1e-6, 1e-9):
        model.config = silva.SolverConfig(solver, tol=tol)
        z = model(x)
        leaks.append(float(((z - model(other))[:, :30].norm() / z.norm()).detach()))
        assert leaks[-1] < 5 * tol
    if solver != "picard":
        assert leaks[0] > 1e3 * leaks[2] > 0


def test_plain_steps_solve_any_weights_within_the_length(float64):
    model, x = features(silva.SolverConfig("picard", max_iter=9), state_scale=30), torch.randn(1, 9, 8)
    for parameter in model.parameters():
        parameter.data.normal_()
    assert_close(model(x)[0], one_token_at_a_time(model, x[0], 9))


def test_auto_iterates_for_as_long_as_a_signal_takes_to_cross_the_sequence():
    model = features(state_scale=10, local_window=1)
    x = torch.randn(1, 130, 8)
    with torch.no_grad():
        assert_close(model(x, z0=torch.zeros_like(x)), model(x), rtol=0, atol=1e-3)


@pytest.mark.parametrize("solver", ["auto", "picard"])
def test_a_new_model_converges_on_long_blank_and_glaring_sequences(solver):
    x = torch.randn(3, 100, 8) * torch.tensor([0, 1e-2, 1e3]).view(3, 1, 1)
    result = features(silva.SolverConfig(solver), output_dim=2)(x, return_result=True)
    result.output.square().sum().backward()
    assert max(result.solver_result.iterations, result.solver_result.backward.iterations) <= 30


def test_dropout_is_one_mask_for_a_solve():
    model, x = features(dropout=0.3), torch.randn(2, 5, 8)
    result = model(x, return_result=True)
    result.output.square().sum().backward()
    assert result.solver_result.converged
    assert not torch.allclose(result.output, model(x), atol=1e-3)
    assert torch.equal(model.eval()(x), model(x))


@pytest.mark.parametrize("sweep", [False, True])
def test_tokens_in_every_shape_and_precision(sweep):
    config = None if sweep else silva.SolverConfig("picard")
    model = silva.SILVASequenceDEQ(8, vocab_size=5, config=config)  # Heads 1 wide.
    tokens = torch.randint(5, (2, 6))
    result = model(tokens.byte(), return_result=True)
    F.cross_entropy(result.output.mT, tokens).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert model(tokens, z0=result.state, return_result=True).solver_result.iterations == 0
    for part in (tokens[:0], tokens[:, :0], tokens[:, :1]):
        assert model(part).shape == (*part.shape, 5)
    assert_close(copy.deepcopy(model).bfloat16()(tokens).float(), result.output, rtol=0, atol=0.1)
    with torch.autocast("cpu"):
        assert_close(model(tokens).float(), result.output, rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("options", "x", "error", "message"),
    [
        ({"vocab_size": 5}, torch.tensor([[1, 5]]), ValueError, "from 0 to 4; got 5"),
        ({"vocab_size": 5}, torch.ones(1, 2), TypeError, "integer tokens"),
        ({}, torch.ones(1, 2, 8).long(), TypeError, "Tokens need vocab_size"),
        ({"vocab_size": 5, "input_dim": 3}, None, ValueError, "got both"),
        ({"heads": 3}, None, ValueError, "multiple of heads"),
        ({"local_window": 0}, None, ValueError, "local_window must be"),
    ],
)
def test_bad_arguments_are_named(options, x, error, message):
    with pytest.raises(error, match=message):
        silva.SILVASequenceDEQ(8, **options)(x)
