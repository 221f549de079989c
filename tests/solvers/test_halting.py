"""A halting rule against a loop written out for each sample, and the pool that refills a batch."""

import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from silva_networks import (
    ConvergenceError,
    ConvergenceWarning,
    DEQLayer,
    SolverConfig,
    SolveRecorder,
    StatePool,
    diagnose,
    solve_equilibrium,
)

DEPTHS = torch.tensor([4, 1, 7, 2, 2, 9])


def at_depths(step):
    return step.count >= DEPTHS[step.index]


@pytest.fixture
def problem():
    torch.manual_seed(0)
    weight, x, start = (torch.randn(rows, 5).double().requires_grad_() for rows in (5, 6, 6))
    return weight, x, start, lambda z, x: torch.tanh(z @ weight + x)


def stepped(f, z, x, steps, alpha=1):
    for _ in range(steps):
        z = z + alpha * (f(z, x) - z)
    return z


def assert_same_with_gradients(got, expected, inputs):
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(z.sin().sum(), inputs) for z in (got, expected)))


@pytest.mark.parametrize("alpha", [1, 0.6])
@pytest.mark.parametrize("captured", [False, True])
def test_each_sample_has_the_state_and_derivatives_of_its_own_steps(problem, alpha, captured):
    weight, x, start, f = problem
    cell = (lambda z, _: f(z, x)) if captured else f
    result = solve_equilibrium(
        cell, start, SolverConfig(alpha=alpha), args=(x,), batch_dims=1, halt=at_depths
    )
    expected = torch.stack([stepped(f, *sample, alpha) for sample in zip(start, x, DEPTHS, strict=True)])
    assert result.status == ("halted",) * 6
    assert not result.converged
    assert result.sample_iterations.tolist() == DEPTHS.tolist()
    first = [torch.autograd.grad(z.sum(), x, create_graph=True)[0] for z in (result.z, expected)]
    assert_close(result.z, expected)
    assert_same_with_gradients(*first, (weight, x, start))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_halted_sample_costs_nothing_more(problem, mode):
    _, x, start, f = problem
    rows = []

    def counted(z, x):
        rows.append(len(z))
        return f(z, x)

    with mode():
        result = solve_equilibrium(counted, start, args=(x,), batch_dims=1, halt=at_depths)
    assert result.evaluations == len(rows)
    assert sum(rows) == DEPTHS.sum() + len(x)  # The check of the first cut takes one step of the batch.


@pytest.mark.parametrize("odd", range(6))
@torch.no_grad()
def test_data_that_the_map_finds_by_position_stays_with_its_sample(problem, odd):
    _, x, start, f = problem
    mask = torch.ones(6, 1).index_fill(0, torch.tensor(odd), 0.5)
    z = DEQLayer(lambda z, x: f(z * mask[: len(z)], x), batch_dims=1)(start, x, halt=at_depths)
    samples = zip(start, x, DEPTHS, mask, strict=True)
    assert_close(z, torch.stack([stepped(lambda z, x, m=m: f(z * m, x), *rest) for *rest, m in samples]))


def test_a_gate_at_zero_gets_the_gradient_of_the_whole_shared_argument(problem):
    _, x, start, f = problem
    gate = torch.zeros((), requires_grad=True)

    def cell(z, x, prompt):
        return f(z, x) + gate * (z @ prompt.T).softmax(-1) @ prompt

    z = DEQLayer(cell, batch_dims=1)(start, x, x, halt=at_depths)
    samples = zip(start, x, DEPTHS, strict=True)
    expected = torch.stack([stepped(lambda z, own: cell(z, own, x), *sample) for sample in samples])
    assert_same_with_gradients(z, expected, gate)


@torch.no_grad()
def test_a_map_that_counts_its_calls_is_not_advanced_silently_by_the_check():
    calls = itertools.count()
    layer = DEQLayer(lambda z, x: z + next(calls) * x, batch_dims=1)
    with pytest.raises(ConvergenceError, match="unrepeatable"):
        layer(torch.zeros(6, 1), torch.ones(6, 1), halt=at_depths)


@pytest.mark.parametrize("batch_dims", [1, 2])
def test_a_sample_that_halts_outside_the_maps_domain_leaves_the_gradient_finite(batch_dims):
    weight = torch.tensor(1.0, requires_grad=True)
    layer = DEQLayer(lambda z: weight * z.sqrt() ** 2 - 1, batch_dims=batch_dims)
    z = layer(torch.tensor([[1.5], [3.5]]), halt=lambda step: step.z.view(step.z.shape[:batch_dims]) < 0)
    assert_close(torch.autograd.grad(z.sum(), weight)[0], torch.tensor(1.5 + 0.5 + 3.5 + 2.5 + 1.5 + 0.5))


def test_a_shared_argument_is_kept_whole_when_the_batch_shrinks_to_its_length(problem):
    weight, x, start, f = problem
    z = DEQLayer(lambda z, x, weight: torch.tanh(z @ weight + x), batch_dims=1)(
        start, x, weight, halt=at_depths
    )
    assert_close(z, torch.stack([stepped(f, *sample) for sample in zip(start, x, DEPTHS, strict=True)]))


def test_a_halted_token_stays_as_it_is_for_the_others(problem):
    weight, x, start, f = problem
    x, start, depths = x.view(2, 3, 5), start.view(2, 3, 5), DEPTHS.view(2, 3)

    def mixed(z, x):
        return f(z.cumsum(1), x)

    result = solve_equilibrium(mixed, start, args=(x,), batch_dims=2, halt=lambda step: step.count >= depths)
    z = start
    for count in range(9):
        z = torch.where(count < depths[..., None], mixed(z, x), z)
    assert_same_with_gradients(result.z, z, (weight, x, start))


def test_a_map_that_needs_the_other_rows_keeps_them(problem):
    _, x, start, f = problem
    z = torch.zeros_like(start)

    def mixed(z, x):
        return f(z - z.mean(0), x)

    result = DEQLayer(mixed, batch_dims=1)(z, x, halt=at_depths)
    for count in range(10):
        z = torch.where(count < DEPTHS[:, None], mixed(z, x), z)
    assert_close(result, z)


def test_graphs_halt_as_wholes():
    graph = torch.tensor([0, 0, 2, 1, 2])
    result = solve_equilibrium(
        lambda z: z + 1, torch.zeros(5), sample_index=graph, halt=lambda step: step.count >= DEPTHS[:3]
    )
    assert result.z.tolist() == [4, 4, 7, 1, 7]
    assert result.sample_iterations.tolist() == [4, 1, 7]


def test_a_rule_sees_the_last_step_of_a_map_that_reuses_its_output():
    buffer = torch.zeros(2)

    def halve(z):
        return {"a": torch.mul(z["a"], 0.5, out=buffer)}

    def halt(step):
        return step.previous["a"] - step.z["a"] < 0.2

    result = solve_equilibrium(halve, {"a": torch.tensor([1.0, 8.0])}, batch_dims=1, halt=halt)
    assert result.sample_iterations.tolist() == [3, 6]
    assert result.z["a"].tolist() == [0.125, 0.125]


def test_dropout_keeps_each_samples_mask():
    dropout = nn.Dropout()
    z = DEQLayer(lambda z, x: z + dropout(x), batch_dims=1)(
        torch.zeros(6, 40), torch.ones(6, 40), halt=at_depths
    )
    assert set((z / DEPTHS[:, None]).flatten().tolist()) == {0, 2}


def test_phantom_steps_truncate_the_gradient_and_states_are_kept(problem):
    weight, x, start, f = problem
    config = SolverConfig(backward_mode="phantom", phantom_steps=2)
    z = DEQLayer(f, config, batch_dims=1)(start, x, halt=at_depths)
    halted = torch.stack([stepped(f, *sample) for sample in zip(start, x, DEPTHS, strict=True)])
    assert_same_with_gradients(z, stepped(f, halted.detach(), x, 2), (weight, x))
    result = solve_equilibrium(f, start, SolverConfig(indexing=(3,)), args=(x,), batch_dims=1, halt=at_depths)
    third = torch.stack([stepped(f, *sample) for sample in zip(start, x, DEPTHS.clamp(max=3), strict=True)])
    assert_same_with_gradients(result.states[0], third, (weight, x))


def test_halting_is_no_failure_but_a_spent_budget_and_nan_are(problem):
    _, x, start, f = problem
    layer = DEQLayer(f, batch_dims=1)
    with SolveRecorder() as health:
        layer(start, x, halt=at_depths)
    assert (health.forward.failed, health.forward.statuses) == (0, {"halted": 6})
    assert diagnose(lambda: layer(start, x, halt=at_depths)).ok
    with pytest.warns(ConvergenceWarning, match="halt had not stopped"):
        result = layer(start, x, halt=at_depths, config=SolverConfig(max_iter=4), return_result=True)
    assert result.status == ("halted", "halted", "max_iter", "halted", "halted", "max_iter")
    assert_close(result.z[5], stepped(f, start[5], x[5], 4))
    with pytest.raises(ConvergenceError, match=r"non-finite, 1 of 2 samples \[1\]"):
        solve_equilibrium(torch.sqrt, torch.tensor([1.0, -1.0]), batch_dims=1, halt=lambda _: True)


@pytest.mark.parametrize(
    ("config", "halt", "message"),
    [
        (None, 3, "function of a SolverStep"),
        (None, lambda step: step.z.sum(1), "boolean tensor"),
        (None, lambda step: step.count >= DEPTHS, r"shaped \(5,\); got \(6,\)"),
        (SolverConfig("anderson"), at_depths, "plain steps"),
        (SolverConfig(backward_mode="neumann"), at_depths, "cannot differentiate a halted state"),
        (SolverConfig(max_iter=0), at_depths, "at least 1"),
        (SolverConfig.for_training(), at_depths, "only in eval"),
    ],
)
def test_what_a_rule_cannot_do_is_refused(problem, config, halt, message):
    _, x, start, f = problem
    with pytest.raises((TypeError, ValueError), match=message):
        DEQLayer(f, config, batch_dims=1)(start, x, halt=halt)


def test_a_rule_is_refused_under_a_transform():
    with pytest.raises(NotImplementedError, match="torch.func"):
        torch.func.grad(lambda z: solve_equilibrium(torch.cos, z, halt=lambda _: True).z)(torch.ones(()))


@pytest.mark.parametrize(("size", "batch_size"), [(1, 4), (3, 2), (4, 5), (10, 1)])
def test_a_pool_carries_each_sample_to_its_end_in_a_full_batch(size, batch_size):
    loader = DataLoader(TensorDataset(torch.arange(6), DEPTHS), batch_size)
    pool = StatePool(loader, lambda batch: {"z": 100.0 * batch[0]}, size)
    answers = {}
    for state, (name, depth) in pool:
        assert len(name) == min(size, 6 - len(answers))
        assert_close(state["z"], 100.0 * name + pool.age)
        finished = pool.age + 1 == depth
        answers.update(zip(name[finished].tolist(), (state["z"] + 1)[finished].tolist(), strict=True))
        pool.update({"z": state["z"] + 1}, finished)
    assert answers == {name: 100 * name + depth for name, depth in enumerate(DEPTHS.tolist())}


def test_only_the_entering_samples_reach_a_learnt_start_and_they_see_its_latest_value():
    start = torch.ones((), requires_grad=True)
    pool = StatePool([DEPTHS[:3]], lambda depth: start.square().expand(len(depth)), size=2)
    gradients = []
    for z, depth in pool:
        gradients.append(torch.autograd.grad(z.sum(), start)[0].item() if z.requires_grad else 0)
        pool.update(z, pool.age + 1 == depth)
        with torch.no_grad():
            start += 1
    assert gradients == [4, 4, 0, 0, 0, 0, 0, 0]


def test_a_pool_keeps_the_samples_of_a_loader_that_refills_one_buffer():
    buffer = torch.zeros(4)
    pool = StatePool((buffer.copy_(torch.arange(4) + first) for first in (0, 4, 8)), torch.zeros_like, 6)
    seen = []
    for z, numbers in pool:
        seen += numbers.tolist()
        pool.update(z, torch.ones(len(z), dtype=torch.bool))
    assert seen == list(range(12))


def test_a_pool_refuses_what_would_mix_up_its_samples():
    pool = StatePool([torch.ones(2, 3), torch.ones(2, 4)], torch.zeros_like, size=2)
    z, _ = next(pool)
    with pytest.raises(RuntimeError, match="pool.update"):
        next(pool)
    with pytest.raises(ValueError, match="2 rows"):
        pool.update(z[:1], torch.tensor([True, False]))
    with pytest.raises(TypeError, match="boolean"):
        pool.update(z, torch.tensor([1, 0]))
    pool.update(z, torch.tensor([True, False]))
    with pytest.raises(ValueError, match="Pad them"):
        next(pool)
