"""The calls that real models make."""

import pytest
import torch
from torch import nn
from torch.autograd import grad, gradgradcheck
from torch.testing import assert_close

from silva_networks import DEQLayer, SolverConfig, fixed_point_correction, solve_equilibrium

SOLVERS = ["auto", "picard", "anderson", "broyden", "newton"]


def budget(steps, backward_mode="phantom", **options):
    return SolverConfig("picard", steps, 0, backward_mode=backward_mode, on_failure="ignore", **options)


def test_keywords_leave_the_batch_with_their_rows():
    rates, sizes = torch.tensor([0.1] * 7 + [0.95])[:, None], []

    def f(z, *, rate, offset):
        sizes.append(len(z))
        return rate * z + offset

    z = DEQLayer(f, SolverConfig("picard"), batch_dims=1)(torch.zeros(8, 3), rate=rates, offset=2.0)
    assert_close(z, (2 / (1 - rates)).expand(8, 3), rtol=1e-4, atol=0)
    assert sizes.count(1) > sizes.count(8)


def test_aux_has_exact_derivatives(float64):
    def aux(a):
        layer = DEQLayer(lambda z: (a * z + 1, {"square": z * z * a, "name": "text"}), has_aux=True)
        _, extra = layer(torch.zeros(()))
        assert extra["name"] == "text"
        return extra["square"]

    a = torch.tensor(0.5, requires_grad=True)
    assert aux(a).item() == pytest.approx(2)
    assert grad(aux(a), a)[0].item() == pytest.approx(12)
    assert gradgradcheck(aux, a)
    assert torch.func.grad(aux)(a.detach()).item() == pytest.approx(12)


def test_aux_shares_the_solves_dropout_mask():
    dropout = nn.Dropout()
    result = solve_equilibrium(lambda z: (0.2 * dropout(z) + 1, dropout(z)), torch.zeros(50), has_aux=True)
    again = solve_equilibrium(lambda z: (0.2 * (kept := dropout(z)) + 1, kept), result.z, has_aux=True)
    assert_close(again.z, 0.2 * again.aux + 1)


def test_a_missing_or_unexpected_aux_is_explained():
    with pytest.raises(TypeError, match="pair"):
        solve_equilibrium(torch.cos, torch.zeros(2), has_aux=True)
    with pytest.raises(ValueError, match="has_aux=True"):
        solve_equilibrium(lambda z: (z.cos(), z), torch.zeros(2))


@pytest.mark.parametrize("solver", SOLVERS)
def test_each_graph_converges_and_reports_on_its_own(solver):
    index = torch.tensor([2, 0, 0, 1, 1, 1, 2])
    rates = torch.tensor([0.5, 0.99, 0.9])[index, None]
    x = (torch.rand(7, 2) * torch.tensor([1e4, 1e-4, 1.0])[index, None]).requires_grad_()
    average = nn.functional.normalize((index[:, None] == index).float(), 1)
    layer = DEQLayer(lambda z: rates * (average @ z) + x, SolverConfig(solver))
    result = layer(torch.zeros(7, 2), sample_index=index, return_result=True)
    exact = torch.linalg.solve(torch.eye(7) - (rates * average).double(), x.double()).float()
    assert result.status == ("converged",) * 3
    assert_close((result.z, grad(result.z.sum(), x)), (exact, grad(exact.sum(), x)), rtol=3e-4, atol=0)


def test_a_failed_graph_leaves_the_others_alone():
    index = torch.tensor([0, 0, 1, 1, 2])
    rates = torch.tensor([0.5, 0.5, 0.5, 1.0, torch.nan])[:, None]
    config = SolverConfig(on_failure="ignore")
    result = solve_equilibrium(lambda z: rates * z + 1, torch.zeros(5, 2), config, sample_index=index)
    assert result.status == ("converged", "singular", "non-finite")
    assert_close(result.z[:2], torch.full((2, 2), 2.0))


@pytest.mark.parametrize(
    "index", [torch.zeros(2, dtype=torch.long), torch.zeros(3), torch.tensor([0, -1, 0])]
)
def test_a_bad_sample_index(index):
    with pytest.raises((ValueError, TypeError), match="sample_index"):
        solve_equilibrium(torch.cos, torch.zeros(3, 2), sample_index=index)


def test_a_config_for_one_call_and_a_stored_solution():
    x = torch.ones((), requires_grad=True)
    layer = DEQLayer(lambda z: 0.5 * z + x, budget(1))
    stored = layer(torch.zeros(()), config=SolverConfig()).detach()
    result = layer(stored, config=SolverConfig(max_iter=0), return_result=True)
    assert (result.z, result.iterations, result.converged) == (stored, 0, True)
    assert grad(result.z, x)[0].item() == pytest.approx(2)
    assert layer(torch.zeros(())).item() == 1.5


@pytest.mark.parametrize(
    ("config", "depths", "differentiated"),
    [
        (budget(12, "jfb"), [13], [1]),
        (budget(0, phantom_steps=3), [3], [3]),
        (budget(10, n_states=3), [5, 8, 11], [1, 1, 1]),
        (budget(12, n_states=3, phantom_steps=(1, 2, 3)), [5, 10, 15], [1, 2, 3]),
        (budget(6, "unrolled", n_states=3), [2, 4, 6], [2, 4, 6]),
    ],
)
def test_value_and_gradient_belong_to_the_same_steps(config, depths, differentiated, float64):
    x = torch.ones((), requires_grad=True)
    result = solve_equilibrium(lambda z: 0.9 * z + x, torch.zeros(()), config)
    states = [*result.states, result.z]
    assert [z.item() for z in states] == pytest.approx([10 * (1 - 0.9**n) for n in depths])
    slopes = [grad(z, x, retain_graph=True)[0].item() for z in states]
    assert slopes == pytest.approx([10 * (1 - 0.9**n) for n in differentiated])


def test_the_correction_counts_the_last_state_once():
    result = solve_equilibrium(lambda z: z + 1, torch.zeros(()), budget(4, indexing=(2, 4)))
    assert fixed_point_correction(result, lambda z: z, decay=0.5) == 5 + 0.5 * 3


@pytest.mark.parametrize(
    ("call", "nearest"),
    [
        (lambda: SolverConfig(max_iters=3), "max_iter"),
        (lambda: SolverConfig(backward_mode="fantom"), "phantom"),
        (lambda: DEQLayer(torch.cos, batch_dim=1), "batch_dims"),
        (lambda: solve_equilibrium(torch.cos, torch.zeros(2), hasaux=True), "has_aux"),
    ],
)
def test_a_misspelt_option_is_refused_with_the_nearest_name(call, nearest):
    with pytest.raises((TypeError, ValueError), match=f"Did you mean '{nearest}'"):
        call()
