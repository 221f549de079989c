"""What every family in the registry promises."""

import contextlib
import copy
import itertools
import pickle
from dataclasses import replace
from unittest import mock

import pytest
import torch
from changes import CHANGES
from contract import Trial, all_cases, assert_near, build
from torch.testing import assert_close

import silva_networks as silva
from silva_networks.families.base import EquilibriumModule
from silva_networks.families.registry import find_family
from silva_networks.operators.gate import fast_paths_off

CASES = all_cases()
EXACT = [case for case in CASES if case.exact]


@pytest.fixture(params=CASES, ids=str)
def case(request):
    return request.param


def central_difference(function, leaf, direction, step=1e-5):
    original, values = leaf.detach().clone(), []
    for sign in (1, -1, 0):
        leaf.data.copy_(original + sign * step * direction)
        values.append(function() if sign else None)
    return (values[0] - values[1]) / (2 * step)


def test_every_family_has_a_case():
    assert {find_family(case.family).key for case in CASES} == set(silva.available_silva_families())


@pytest.mark.parametrize("training", [True, False])
def test_converges_as_constructed(case, training):
    with silva.SolveRecorder() as health:
        output, gradients = Trial(case).with_gradients(build(case, perturb=0).train(training))
    assert all(value.isfinite().all() for value in (output, *gradients))
    assert health.forward.solves > 0 or not case.solves
    assert health.forward.failed == health.backward.failed == 0


@pytest.mark.parametrize("case", EXACT, ids=str)
def test_gradients_match_finite_differences(case, float64):
    model, trial = build(case), Trial(case)
    for leaf, gradient in zip(trial.leaves(model), trial.gradients(model), strict=True):
        direction = torch.randn_like(leaf)
        expected = central_difference(lambda: trial.loss(model).detach(), leaf, direction)
        assert_close((gradient * direction).sum(), expected, rtol=2e-4, atol=1e-4)


@pytest.mark.parametrize("case", EXACT, ids=str)
def test_second_derivatives_match_finite_differences(case, float64):
    model, trial = build(case), Trial(case)
    leaves = trial.leaves(model)
    probes = [torch.randn_like(leaf) for leaf in leaves]

    def slope(**options):
        return sum(
            (g * probe).sum() for g, probe in zip(trial.gradients(model, **options), probes, strict=True)
        )

    seconds = torch.autograd.grad(slope(create_graph=True), leaves, materialize_grads=True)
    for leaf, second in zip(leaves, seconds, strict=True):
        direction = torch.randn_like(leaf)
        assert_close(
            (second * direction).sum(), central_difference(slope, leaf, direction), rtol=1e-3, atol=1e-3
        )


@contextlib.contextmanager
def plainly():
    """Every family iterates its equation through its modules, and autograd differentiates it."""
    solve = EquilibriumModule.solve

    def solve_plainly(model, problem, *args, **keywords):
        assert not problem.trusted, "a map that bypasses its modules has escaped the gate"
        assert not problem.start_is_solution, "a closed form has escaped the gate"
        return solve(model, replace(problem, iteration=None, adjoint=None, linear=None), *args, **keywords)

    with fast_paths_off(), mock.patch.object(EquilibriumModule, "solve", solve_plainly):
        yield


def test_fast_paths_agree_with_the_plain_map(case, float64):
    model, trial = build(case), Trial(case)
    fast = trial.with_gradients(model)
    with plainly():
        assert_close(fast, trial.with_gradients(model), rtol=1e-6, atol=1e-7)


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:For backward hooks")
def test_no_change_to_a_submodule_is_ignored(case, request):
    """With `--thorough`, each change on each submodule. Otherwise each submodule gets the next in turn."""
    original, trial = build(case), Trial(case)
    turns = itertools.cycle(CHANGES)
    next(itertools.islice(turns, CASES.index(case), None))
    for name, module in list(original.named_modules())[1:]:
        if isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
            continue
        for change in CHANGES if request.config.getoption("thorough") else [next(turns)]:
            model = copy.deepcopy(original)
            if not CHANGES[change](model.get_submodule(name)):
                continue
            with torch.set_grad_enabled("backward" in change or change == "pruning"):
                run = trial.with_gradients if torch.is_grad_enabled() else trial
                fast = run(model)
                with plainly():
                    assert_near(fast, run(model), 5e-4, f"{change} on {name}")


def test_a_sample_does_not_depend_on_its_batch_mates(case, float64):
    if case.sample is None:
        pytest.skip("rows are coupled")
    model, trial = build(case), Trial(case)
    for index, row in enumerate(trial(model)):
        alone = case.call(model, *case.sample(trial.inputs, index), **trial.keywords)
        assert_close(alone[0], row, rtol=1e-7, atol=1e-8)


def test_after_aggressive_training_it_converges_or_says_so(case):
    model, trial = build(case), Trial(case)
    if not list(model.parameters()):
        pytest.skip("nothing to train")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    target = 5 * torch.randn_like(trial(model))
    with silva.SolveRecorder() as health:
        try:
            for _ in range(100):
                optimizer.zero_grad()
                (trial(model) - target).square().mean().backward()
                optimizer.step()
        except silva.ConvergenceError:
            if case.certified:
                raise
            return
    assert health.forward.failed == health.backward.failed == 0
    assert trial(model).isfinite().all()


def test_a_weight_changed_before_backward_raises_or_has_no_effect(case):
    model, trial = build(case), Trial(case)
    _, expected = trial.with_gradients(model)
    for parameter in list(model.parameters())[:12]:
        loss, before = trial.loss(model), parameter.detach().clone()
        with torch.no_grad():
            parameter.mul_(0.5)
        with contextlib.suppress(RuntimeError):
            assert_close(torch.autograd.grad(loss, trial.leaves(model), materialize_grads=True), expected)
        parameter.data.copy_(before)


@pytest.mark.parametrize("case", EXACT, ids=str)
def test_second_derivatives_are_those_of_the_weights_in_a_functional_call(case, float64):
    model, other, trial = build(case), build(case), Trial(case)
    weights = dict(other.named_parameters())
    if not weights:
        pytest.skip("nothing to train")

    def curvature(loss):
        slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True, materialize_grads=True)
        total = sum(slope.square().sum() for slope in slopes)
        return torch.autograd.grad(total, list(weights.values()), materialize_grads=True)

    caller = torch.nn.ModuleDict({"model": model})
    caller.forward = lambda: trial.loss(model)
    lent = {f"model.{name}": value for name, value in (weights | dict(other.named_buffers())).items()}
    assert_close(curvature(torch.func.functional_call(caller, lent)), curvature(trial.loss(other)))


def test_survives_copying(case):
    model, trial, fresh = build(case), Trial(case), build(case)
    expected, _ = trial.with_gradients(model)
    fresh.load_state_dict(model.state_dict())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fresh):
        assert_close(trial(other), expected)


def test_runs_without_autograd(case):
    model, trial = build(case).eval(), Trial(case)
    with torch.inference_mode():
        output = trial(model)
    assert_close(output, trial(model), rtol=1e-3, atol=1e-4)


def test_replaced_parts_are_honoured(case, float64):
    """A replacement is the module that runs: scaling its output by a hook shows in the result."""
    for name in case.parts:
        attribute, donor, trial = case.attributes.get(name, name), build(case), Trial(case)
        part = copy.deepcopy(getattr(donor, attribute))
        model = build(case, **{name: part})
        assert getattr(model, attribute) is part
        model.load_state_dict(donor.state_dict())
        assert_close(trial(model), trial(donor))
        part.register_forward_hook(lambda _module, _inputs, output: 0.9 * output)
        assert not torch.allclose(trial(model), trial(donor), rtol=1e-6, atol=1e-8), name


def test_wrong_shapes_get_a_clear_error(case):
    model, trial = build(case), Trial(case)
    first = trial.inputs[0]
    for wrong in (first.flatten()[0], first.flatten().repeat(2)):
        with pytest.raises(ValueError, match=r"must have.*shape.*got \("):
            case.call(model, wrong, *trial.inputs[1:], **trial.keywords)
