import pytest
import torch
from changes import CHANGES
from torch import nn
from torch.nn.modules import module as registry

from silva_networks import SolverConfig, solve_equilibrium
from silva_networks.operators.gate import (
    can_bypass,
    can_skip_steps,
    fast_paths_off,
    fingerprint,
    is_unmodified,
)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_at_any_depth_closes_the_gate(change):
    layer = nn.Linear(2, 2)
    model = nn.Sequential(nn.Sequential(layer))
    questions = [(layer, nn.Linear), (model, nn.Sequential), (model, fingerprint(model))]
    assert all(can_bypass(*question) for question in questions)
    CHANGES[change](layer)
    assert not any(can_bypass(*question) or is_unmodified(*question) for question in questions)
    assert can_bypass(model, nn.Sequential, recurse=False)


def test_a_fingerprint_sees_swapped_modules_and_active_dropout():
    model = nn.Sequential(nn.Tanh(), nn.Dropout(0.1))
    built = fingerprint(model)
    assert not can_bypass(model, built)
    assert can_bypass(model.eval(), built)
    model[0] = nn.ReLU()
    assert not can_bypass(model, built)


def test_an_overridden_method_closes_the_gate():
    assert can_bypass(nn.Linear(2, 2).forward, nn.Linear.forward)
    assert not can_bypass(Doubled(2, 2).forward, nn.Linear.forward)


@pytest.mark.parametrize(
    "register",
    [
        registry.register_module_forward_hook,
        registry.register_module_forward_pre_hook,
        registry.register_module_full_backward_hook,
        registry.register_module_full_backward_pre_hook,
    ],
)
def test_a_global_hook_closes_the_gate(register):
    with register(lambda *_: None):
        assert not can_bypass(nn.Tanh(), nn.Tanh)


def test_the_gate_stays_open_inside_a_solve():
    answers = []

    def step(z):
        answers.append(can_bypass(nn.Tanh(), nn.Tanh))
        return z / 2

    solve_equilibrium(step, torch.ones(2, 2))
    assert set(answers) == {True}


@pytest.mark.parametrize(
    "mode", [fast_paths_off, lambda: torch.autocast("cpu"), torch.autograd.forward_ad.dual_level]
)
def test_modes_close_the_gate_to_fast_paths_but_not_to_certificates(mode):
    with mode():
        assert not can_bypass(nn.Tanh(), nn.Tanh)
        assert not can_skip_steps(SolverConfig())
        assert is_unmodified(nn.Tanh(), nn.Tanh)
    assert can_skip_steps(SolverConfig())
