"""`diagnose` on each way of stating a problem."""

import math

import pytest
import torch
from torch.testing import assert_close

import silva_networks as silva
from silva_networks import SolverConfig, diagnose, solve_equilibrium

pytestmark = pytest.mark.cpu("findings are compared on the host")


def examine(*arguments, **keywords):
    (finding,) = diagnose(solve_equilibrium, *arguments, **keywords)
    assert finding.note == ""
    return finding


def test_each_graph_of_a_batch_has_its_own_findings():
    batch = torch.tensor([2, 0, 1, 0, 2, 2])
    slopes = torch.tensor([0.5, -1.0, 0.9])
    same_graph = (batch == batch[:, None]).float()
    adjacency = slopes[batch, None] * same_graph / same_graph.sum(1)
    config = SolverConfig("picard", max_iter=30)
    finding = examine(lambda z: adjacency @ z + 1, torch.zeros(6, 2), config, sample_index=batch)
    assert finding.forward.verdicts == ("converged", "cycled", "budget spent")
    assert finding.backward.verdicts == ("converged",) * 3
    assert_close(finding.spectral_radius.float(), slopes.abs())
    assert finding.state_error[2] == pytest.approx(0.9**30, rel=0.01)


def test_keywords_and_an_auxiliary_output():
    def f(z, *, slope):
        return slope * z + 1, z.sum()

    slopes = torch.tensor([[0.5], [-0.8]], requires_grad=True)
    finding = examine(f, torch.zeros(2, 3), kwargs={"slope": slopes}, has_aux=True, batch_dims=1)
    assert finding.forward.verdicts == finding.backward.verdicts == ("converged",) * 2
    assert finding.spectral_radius.tolist() == pytest.approx([0.5, 0.8])


def test_a_complex_state():
    slope = torch.tensor(0.54 + 0.72j, requires_grad=True)
    start = torch.zeros(3, dtype=torch.complex64)
    finding = examine(lambda z: slope * z + 1j, start, SolverConfig("picard", max_iter=20))
    assert finding.backward.ok
    assert finding.spectral_radius.item() == pytest.approx(0.9)
    assert finding.state_error.item() == pytest.approx(0.9**20, rel=0.01)


def test_padding_in_the_log_domain():
    x = torch.tensor([1.0, -math.inf])
    finding = examine(lambda z: z / 2 + x, torch.zeros(2))
    assert finding.ok
    assert finding.spectral_radius.item() == 0.5


def test_a_solution_of_zero_needs_no_remedy():
    finding = examine(lambda z: torch.tanh(z) / 2, torch.ones(3), SolverConfig("picard"))
    assert finding.forward.verdicts == ("converged",)
    assert finding.remedies == ()


def test_a_map_that_remembers_its_calls():
    cache = []

    def f(z):
        cache.append(z)
        return z / 2 + 1 / len(cache)

    finding = examine(f, torch.zeros(3), SolverConfig(max_iter=30))
    assert finding.forward.verdicts == ("random map",)
    assert "cache" in finding.remedies[0]


def test_a_root_inside_a_map_is_reported_once():
    def f(z):
        return silva.solve_root(lambda y: y**3 + 2 * y - z, torch.zeros(3)).z + 1

    diagnosis = diagnose(solve_equilibrium, f, torch.zeros(3))
    assert diagnosis.ok
    assert len(diagnosis) == 2


def test_a_root_is_named_by_its_solver():
    diagnosis = diagnose(silva.solve_root, lambda z: z**3 - 8, torch.ones(2))
    assert diagnosis["solve_root"].state_error < 1e-5


@pytest.mark.parametrize(
    ("g", "advice"),
    [(lambda z: z**2 + 1, "start closer"), (lambda z: z.tanh() - 1, "finite"), (torch.square, "double root")],
)
def test_a_root_gets_no_advice_for_fixed_points(g, advice):
    shift = torch.zeros((), requires_grad=True)
    text = str(diagnose(silva.solve_root, lambda z: g(z) - shift, torch.tensor(0.3)))
    assert advice in " ".join(text.split())
    assert not any(word in text for word in ("for_training", "spectral radius", "eigenvalue"))


def test_a_conserved_sum_and_a_minimum_with_arguments():
    rate = torch.tensor(0.3, requires_grad=True)
    for solver, function in (
        (silva.solve_root, lambda z, rate: rate * (z.flip(0) - z)),
        (silva.minimize, lambda z, rate: (z - rate).cosh().sum()),
    ):
        (finding,) = diagnose(solver, function, torch.tensor([0.3, 1]), args=(rate,))
        assert (finding.ok, finding.remedies) == (True, ())
        assert ("singular" in finding.note) if solver is silva.solve_root else finding.state_error < 1e-5
