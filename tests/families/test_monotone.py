import numpy as np
import pytest
import scipy.optimize
import torch
from changes import CHANGES
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from silva_networks import (
    SILVAMonotoneDenseOperator,
    SILVAMonotoneOperatorEquilibrium,
    SolverConfig,
    SolveRecorder,
    make_monotone_operator_dataset,
)

SPLITTINGS = ["auto", "forward_backward", "peaceman_rachford"]


def build(width=6, scale=1.0, **options):
    model = SILVAMonotoneOperatorEquilibrium(4, width, 2, **options)
    for parameter in model.operator.parameters():
        nn.init.normal_(parameter, std=scale / width**0.5)
    return model


def residual(model, x, z):
    with torch.no_grad():
        return float((model.prox(model.operator(z) + model.source(x)) - z).norm() / z.norm())


def unit_ball(values):
    return values / values.norm(dim=-1, keepdim=True).clamp_min(1)


def test_the_operator_is_its_formula(float64):
    width = 5
    operator = build(width, margin=0.3).operator
    a, b, identity, values = operator.a_factor, operator.skew_factor, torch.eye(width), torch.randn(3, width)
    w = 0.7 * identity - a.T @ a + b - b.T
    assert_close(operator.matrix(), w)
    assert_close(operator(values), values @ w.T)
    assert_close(operator.resolvent(values, 0.4), torch.linalg.solve(1.4 * identity - 0.4 * w, values.T).T)
    assert_close(operator.monotonicity_certificate(), 0.3 + torch.linalg.svdvals(a)[-1] ** 2)


@pytest.mark.parametrize("splitting", SPLITTINGS)
def test_a_symmetric_model_is_nonnegative_least_squares(splitting, float64):
    model, x = build(splitting=splitting, margin=0.5), torch.randn(5, 4)
    nn.init.zeros_(model.operator.skew_factor)
    with torch.no_grad():
        factor = np.linalg.cholesky((torch.eye(6) - model.operator.matrix()).numpy())
        expected = [
            scipy.optimize.nnls(factor.T, np.linalg.solve(factor, b))[0] for b in model.source(x).numpy()
        ]
    assert_close(model(x, return_result=True).state, torch.tensor(np.array(expected)))


@pytest.mark.parametrize("splitting", SPLITTINGS[1:])
@pytest.mark.parametrize("step_size", [None, 0.1, 3.0])
@pytest.mark.parametrize("prox", [F.relu, torch.tanh, unit_ball], ids=lambda prox: prox.__name__)
def test_no_step_moves_the_fixed_point_or_its_gradient(splitting, step_size, prox, float64):
    model, x = build(splitting=splitting, step_size=step_size, prox=prox), 2 * torch.randn(3, 4)
    result = model(x.requires_grad_(), return_result=True)
    assert result.splitting == splitting
    assert residual(model, x, result.state) < 1e-9
    assert torch.autograd.gradcheck(model, x, eps=1e-4, atol=1e-4, fast_mode=True)


@pytest.mark.parametrize("splitting", SPLITTINGS[1:])
@pytest.mark.parametrize("solver", ["picard", "anderson", "broyden", "newton"])
@pytest.mark.parametrize("backward", ["gmres", "picard"])
def test_every_solver_gives_the_same_answer(splitting, solver, backward, float64):
    model, x = build(splitting=splitting, scale=0.7), torch.randn(3, 4, requires_grad=True)
    expected = model(x), torch.autograd.grad(model(x).sum(), x)
    model.config = SolverConfig(solver=solver, backward_solver=backward)
    assert_close((model(x), torch.autograd.grad(model(x).sum(), x)), expected)


@pytest.mark.parametrize("splitting", SPLITTINGS[1:])
def test_unrolling_reaches_the_weights(splitting, float64):
    model, x = build(splitting=splitting), torch.randn(3, 4)
    expected = torch.autograd.grad(model(x).sum(), model.parameters())
    model.config = SolverConfig(backward_mode="unrolled")
    assert_close(torch.autograd.grad(model(x).sum(), model.parameters()), expected)


@pytest.mark.parametrize("splitting", SPLITTINGS)
def test_the_step_follows_the_weights_through_training(splitting):
    model = SILVAMonotoneOperatorEquilibrium(4, 16, 2, splitting=splitting)
    x, target = torch.randn(16, 4), torch.randn(16, 2)
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(40):
        optimizer.zero_grad()
        F.mse_loss(model(x), target).backward()
        optimizer.step()
    assert residual(model, x, model(x, return_result=True).state) < 2e-5


@pytest.mark.parametrize(("scale", "margin"), [(10.0, 1.0), (30.0, 1.0), (3.0, 0.01)])
def test_ill_conditioned_weights_in_float32(scale, margin):
    model, x = build(64, scale, margin=margin), torch.randn(16, 4)
    output = model(x)
    output.sum().backward()
    assert (output - model.double()(x.double())).norm() < 1e-3 * output.norm()


def test_auto_skips_the_inverse_when_plain_steps_are_cheaper():
    x = torch.randn(1, 4)
    assert build(64, 0.05)(x, return_result=True).splitting == "forward_backward"
    assert build(64, 1.0)(x, return_result=True).splitting == "peaceman_rachford"


@pytest.mark.parametrize("splitting", SPLITTINGS[1:])
def test_a_warm_start_saves_steps(splitting):
    model, x = build(splitting=splitting), torch.randn(3, 4)
    cold = model(x, return_result=True)
    warm = model(x, z0=cold.state, return_result=True)
    assert warm.solver_result.iterations <= 4 < cold.solver_result.iterations
    assert_close(warm.output, cold.output, atol=1e-4, rtol=0)


def test_the_certificate_is_that_of_the_forward_pass():
    model = build()
    expected = model.operator.monotonicity_certificate().detach()
    result = model(torch.randn(2, 4), return_result=True)
    nn.init.eye_(model.operator.a_factor)
    assert_close(result.monotonicity_certificate, expected)


def test_the_lipschitz_bound_holds_and_can_be_reached():
    model, x, y = build(margin=0.2), torch.randn(500, 4), torch.randn(500, 4)
    assert ((model(x) - model(y)).norm(dim=1) <= model.lipschitz_bound() * (x - y).norm(dim=1)).all()
    plain = build(4, 1e-9, margin=0.25, source=nn.Identity(), readout=nn.Identity())
    assert_close(plain.lipschitz_bound(), torch.tensor(4.0))
    assert_close(plain(x.abs()), 4 * x.abs(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("part", ["source", "operator", "readout"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_part_certifies_nothing(part, change):
    model, x = build(), torch.randn(3, 4)
    CHANGES[change](model.get_submodule(part))
    result = model(x, return_result=True)
    assert residual(model, x, result.state) < 1e-4
    assert result.monotonicity_certificate.isnan() == (part == "operator")
    with pytest.raises(TypeError, match="The bound needs"):
        model.lipschitz_bound()


def test_the_lipschitz_bound_needs_a_proximal_map():
    assert build(prox=unit_ball).lipschitz_bound() > 0
    with pytest.raises(TypeError, match="needs a proximal map"):
        build(prox=F.gelu).lipschitz_bound()


class Diagonal(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self, state):
        return self.values * state

    def resolvent(self, values, step_size):
        return values / (1 + step_size - step_size * self.values)

    def monotonicity_certificate(self):
        return 1 - self.values.max()


@pytest.mark.parametrize("splitting", SPLITTINGS)
def test_a_users_operator(splitting, float64):
    operator, x = Diagonal([0.5, -3.0, 0.0]), torch.randn(5, 3)
    parts = {"operator": operator, "source": nn.Identity(), "readout": nn.Identity()}
    model = SILVAMonotoneOperatorEquilibrium(3, 3, 3, splitting=splitting, **parts)
    output, expected = model(x), x.relu() / (1 - operator.values)
    assert_close(output, expected)
    assert_close(*(torch.autograd.grad(value.sum(), operator.values) for value in (output, expected)))
    with torch.inference_mode():
        assert_close(model(x), expected)


def test_an_operator_that_is_not_monotone_is_refused():
    with pytest.raises(ValueError, match="certificate must be positive; got -0.5"):
        SILVAMonotoneOperatorEquilibrium(3, 2, 1, operator=Diagonal([1.5, 0.0]))(torch.randn(2, 3))


@pytest.mark.parametrize("shape", [(4,), (0, 4), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shapes_and_dtypes(shape, dtype):
    model, x = build(scale=0.5), torch.randn(shape)
    expected = model(x.reshape(-1, 4)).reshape(*shape[:-1], 2)
    output = model.to(dtype)(x.to(dtype))
    output.sum().backward()
    assert_close(output.float(), expected, atol=1e-4 if dtype == torch.float32 else 0.03, rtol=0)


def test_autocast():
    model, x = build(scale=0.5), torch.randn(8, 4)
    expected = torch.autograd.grad(model(x).sum(), model.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        output = model(x)
    assert_close(torch.autograd.grad(output.sum(), model.parameters()), expected, atol=0.1, rtol=0.05)


def test_a_nan_input_stays_in_its_row():
    model, x = build(config=SolverConfig(on_failure="ignore")), torch.randn(3, 4)
    expected = model(x)
    x[1, 0] = torch.nan
    result = model(x, return_result=True)
    assert result.solver_result.status == ("converged", "non-finite", "converged")
    assert_close(result.output[::2], expected[::2], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"margin": 0.0},
        {"step_size": -1.0},
        {"splitting": "douglas"},
        {"operator": Diagonal([0.0]), "margin": 0.5},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        SILVAMonotoneOperatorEquilibrium(4, 6, 2, **options)


def test_the_model_reproduces_the_teaching_data():
    data = make_monotone_operator_dataset()
    model, symmetric = build(), -(data.recurrent + data.recurrent.T) / 2
    assert isinstance(model.operator, SILVAMonotoneDenseOperator)
    model.load_state_dict(
        {
            "operator.a_factor": torch.linalg.cholesky(symmetric).T,
            "operator.skew_factor": data.recurrent / 2,
            "source.weight": data.source,
            "source.bias": data.bias,
            "readout.weight": data.readout,
            "readout.bias": torch.zeros(2),
        }
    )
    with SolveRecorder() as health:
        assert_close(model(data.inputs), data.target, atol=1e-4, rtol=0)
    assert health.forward.solves == 1
    assert torch.equal(make_monotone_operator_dataset().inputs, data.inputs)
