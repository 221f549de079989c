import numpy as np
import pytest
import torch
from regularizers import Roughness
from scipy import optimize, special
from torch import nn
from torch.testing import assert_close

import silva_networks as silva

BLUR = {"forward_operator": silva.periodic_blur, "adjoint_operator": silva.periodic_blur}


def equilibrium(config=None, **options):
    transition = silva.SILVABurgMirrorTransition(**options)
    return silva.SILVAPoissonMirrorEquilibrium(transition=transition, config=config)


def by_matrix(matrix):
    return {"forward_operator": lambda x: x @ matrix.T, "adjoint_operator": lambda y: y @ matrix}


def objective(x, y, regularizer):
    return silva.poisson_kl(y, silva.periodic_blur(x), reduction="none").sum((1, 2, 3)) + regularizer(x)


def sparse_counts():
    return torch.poisson(8 * torch.rand(3, 1, 6, 6) ** 3)


def test_poisson_kl(float64):
    y, rate = torch.tensor([[0.0, 1, 2], [3, 0, 500]]), torch.rand(2, 3).requires_grad_()
    expected = torch.tensor(special.kl_div(y.numpy(), rate.detach().numpy()))
    for reduction, value in (("none", expected), ("sum", expected.sum()), ("mean", expected.mean())):
        assert_close(silva.poisson_kl(y, rate, reduction=reduction), value)
    assert_close(torch.autograd.grad(silva.poisson_kl(y, rate, reduction="sum"), rate)[0], 1 - y / rate)
    assert silva.poisson_kl(y, 0 * y, eps=0.5) == pytest.approx(special.kl_div(y.numpy(), 0.5).mean())


def test_periodic_blur_is_self_adjoint_and_keeps_the_sum(float64):
    matrix = silva.periodic_blur(torch.eye(12).view(12, 3, 4)).flatten(1)
    assert_close(matrix, matrix.T)
    assert matrix[0].tolist() == [0.5, 0.125, 0, 0.125, 0.125, 0, 0, 0, 0.125, 0, 0, 0]


def test_the_transition_is_burgs_update(float64):
    matrix, x, y = torch.rand(5, 3), 1 + torch.rand(2, 3), 1 + torch.rand(2, 5)
    gradient = (1 - y / (x @ matrix.T)) @ matrix
    transition = silva.SILVABurgMirrorTransition(
        **by_matrix(matrix), regularizer_gradient=torch.sin, step_size=0.01
    )
    assert_close(transition.data_gradient(x, y), gradient)
    assert_close(transition(x, y), x / (1 + 0.01 * x * (gradient + x.sin())))


def test_the_bounds_of_a_step():
    x, y = torch.ones(1, 3), torch.tensor([[0.0, 1, 1000]])
    transition = silva.SILVABurgMirrorTransition(step_size=0.5, minimum=0.9, minimum_denominator=0.5)
    assert_close(transition(x, y), torch.tensor([[0.9, 1, 2]]))


@pytest.mark.parametrize("step_size", [None, 1e3])
@pytest.mark.parametrize("kind", ["regularizer", "regularizer_gradient"])
def test_the_objective_never_rises(float64, kind, step_size):
    y, potential = sparse_counts(), Roughness(strength=5)
    options = {**BLUR, kind: Roughness(kind == "regularizer", 5), "step_size": step_size}
    start = 0.1 + 20 * torch.rand_like(y)
    by_transition, by_default = [start], [start]
    with torch.no_grad():
        for budget in range(1, 9):
            model = equilibrium(silva.SolverConfig(max_iter=budget, on_failure="ignore"), **options)
            by_transition.append(model.transition(by_transition[-1], y))
            by_default.append(model(y, z0=start))
    for path in by_transition, by_default:
        values = torch.stack([objective(x, y, potential) for x in path])
        assert values.diff(dim=0).max() < 1e-10
        assert (values[-1] < values[0] / 2).all()


@pytest.mark.parametrize("maximum", [None, 2.0])
@pytest.mark.parametrize("kind", ["regularizer", "regularizer_gradient"])
def test_it_finds_the_constrained_minimum(float64, kind, maximum):
    y, potential = sparse_counts()[:1], Roughness(strength=0.05)

    def value_and_gradient(x):
        x = torch.tensor(x).view_as(y).requires_grad_()
        value = objective(x, y, potential)
        return value.item(), torch.autograd.grad(value, x)[0].flatten().numpy()

    bounds, options = [(1e-12, maximum)] * 36, {"ftol": 0, "gtol": 1e-10}
    best = optimize.minimize(value_and_gradient, np.ones(36), jac=True, bounds=bounds, options=options)
    assert best.x.min() < 1e-9
    model = equilibrium(**BLUR, maximum=maximum, **{kind: Roughness(kind == "regularizer", 0.05)})
    output = model(y)
    assert_close(output.flatten(), torch.tensor(best.x), atol=1e-5, rtol=0)
    assert_close(model.transition(output, y), output)
    assert_close(model.float()(y.float()), output.float(), atol=3e-3, rtol=0)


@pytest.mark.parametrize("start", [None, 0.0, 1.0, 1e4])
def test_no_hidden_cap(start):
    y = torch.tensor([[5.0, 50, 500], [5e5, 5e6, 5e7], [5e-7, 5e-6, 5e-5]])
    z0 = None if start is None else torch.full_like(y, start)
    assert_close(silva.SILVAPoissonMirrorEquilibrium()(y, z0=z0), y, rtol=2e-3, atol=0)


def test_a_non_square_operator_with_an_idle_detector(float64):
    matrix, x = torch.rand(7, 3) ** 3, torch.tensor([[5.0, 50, 500], [1, 2, 3]])
    matrix[0] = 0
    y = (x @ matrix.T).requires_grad_()
    result = equilibrium(**by_matrix(matrix))(y, return_result=True)
    assert_close(result.output, x, atol=1e-5, rtol=0)
    assert_close(result.intensity, y, atol=1e-5, rtol=0)
    # At an exact fit, the estimate responds as weighted least squares does.
    weighted = matrix[1:].T / y[0, 1:]
    (gradient,) = torch.autograd.grad(result.output[0, 1], y)
    assert_close(gradient[0, 1:], torch.linalg.solve(weighted @ matrix[1:], weighted)[1], atol=1e-6, rtol=0)


def test_a_pixel_that_no_detector_sees_follows_the_regulariser():
    model = equilibrium(**by_matrix(torch.eye(2, 3)), regularizer_gradient=lambda x: x - 3)
    assert_close(model(torch.tensor([[3.0, 8]])), torch.tensor([[3.0, 4, 3]]), atol=1e-3, rtol=0)


def test_dark_images_integer_counts_and_an_empty_batch():
    model, y = equilibrium(**BLUR), torch.tensor([0, 7]).view(2, 1, 1, 1).expand(2, 1, 3, 3)
    assert_close(model(y), y.float(), atol=1e-5, rtol=1e-5)
    assert model(y[:0]).shape == (0, 1, 3, 3)


def test_unregularised_deblurring_converges():
    data = silva.make_poisson_inverse_dataset()
    image = equilibrium(**BLUR)(data.observation)
    assert data.data_fidelity(image) < data.data_fidelity(data.clean) / 2
    exact = equilibrium(**BLUR)(data.observation.double())
    assert (image - exact).norm() < 2e-4 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(dtype):
    matrix, y = torch.rand(5, 3), 1 + torch.rand(2, 5)
    model = equilibrium(**by_matrix(matrix), regularizer=Roughness())
    with torch.autocast("cpu", dtype):
        output, step = model(y), model.transition(torch.ones(2, 3), y)
    assert torch.equal(output, model(y))
    assert torch.equal(step, model.transition(torch.ones(2, 3), y))


def test_a_nan_stays_in_its_sample():
    model, y = (
        equilibrium(silva.SolverConfig(on_failure="ignore"), **BLUR, regularizer=Roughness()),
        sparse_counts(),
    )
    expected = model(y)
    y[1, 0, 0, 0] = torch.nan
    result = model(y, return_result=True)
    assert result.solver_result.status == ("converged", "non-finite", "converged")
    assert_close(result.output[::2], expected[::2], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        {"solver": "picard"},
        {"solver": "anderson"},
        {"solver": "broyden"},
        {"solver": "newton"},
        {"backward_mode": "unrolled"},
        {"backward_mode": "neumann", "neumann_terms": 150, "phantom_tau": 0.4},
        {"backward_mode": "shine", "shine_refine_steps": 40},
        {"alpha": 0.8},
    ],
    ids=str,
)
def test_every_setting_agrees_with_the_default(float64, config):
    y, regularizer = 1 + torch.rand(2, 1, 2, 3), Roughness(strength=0.5)
    outputs = [
        equilibrium(c, **BLUR, regularizer=regularizer)(y)
        for c in (None, silva.SolverConfig(tol=1e-7, **config))
    ]
    results = [(x, torch.autograd.grad(x.square().sum(), regularizer.logits)) for x in outputs]
    assert_close(*results, atol=1e-4, rtol=0)


def test_picard_repeats_the_transition():
    model = equilibrium(silva.SolverConfig(solver="picard", max_iter=2, on_failure="ignore"), **BLUR)
    y, z0 = sparse_counts(), 1 + torch.rand(3, 1, 6, 6)
    assert_close(model(y, z0=z0), model.transition(model.transition(z0, y), y))


@pytest.mark.parametrize("solver", ["auto", "picard"])
def test_a_regulariser_with_dropout_is_one_function(solver):
    regularizer = nn.Sequential(Roughness(False), nn.Dropout(0.3), nn.Identity())
    model = equilibrium(silva.SolverConfig(solver=solver), regularizer_gradient=regularizer)
    assert model(1 + torch.rand(2, 1, 3, 3), return_result=True).solver_result.converged


def test_your_own_parts():
    class Averaging(nn.Module):
        def forward(self, state, observation):
            return (state + observation) / 2

    y, config = 1 + torch.rand(2, 3), silva.SolverConfig(max_iter=1, on_failure="ignore")
    parts = {"transition": Averaging(), "intensity_operator": torch.exp}
    assert_close(silva.SILVAPoissonMirrorEquilibrium(**parts)(y, return_result=True).intensity, y.exp())
    model = silva.SILVAPoissonMirrorEquilibrium(**parts, initializer=lambda y: 3 * y, config=config)
    assert_close(model(y), 2 * y)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, -1, "must not be negative"),
        ({"forward_operator": silva.periodic_blur}, 1, "together"),
        ({"regularizer": torch.sin, "regularizer_gradient": torch.cos}, 1, "not both"),
        ({"minimum": 2, "maximum": 1}, 1, "maximum"),
        ({"regularizer": torch.sum}, 1, "each of the 2 samples"),
        ({"regularizer_gradient": torch.sum}, 1, "regularizer_gradient.*shape"),
        (
            {"forward_operator": lambda x: x[:, :1], "adjoint_operator": torch.clone},
            1,
            "forward_operator.*shape",
        ),
    ],
)
def test_bad_arguments(options, y, message):
    with pytest.raises(ValueError, match=message):
        equilibrium(**options)(y * torch.ones(2, 3))
