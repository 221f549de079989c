"""Run by `test_stand_ins.py`, or alone as `pytest tests/devices/on_accelerator.py`."""

import copy
import dataclasses
import threading

import pytest
import torch
from contract import Trial, all_cases, assert_near, build
from devices.accelerator import DEVICE

import silva_networks as silva

CASES = all_cases()


def test_the_stand_in_has_a_thread_of_its_own_and_a_real_devices_limits():
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    threads = []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.square().sum().backward()
    assert threads[0] != threading.get_ident()
    with pytest.raises(RuntimeError, match="two devices"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="float64"):
        x.double()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_outputs_and_gradients_are_those_of_the_cpu(case):
    model = build(case)
    trial = Trial(case)
    expected = trial.with_gradients(model)
    assert_near(trial.to(DEVICE).with_gradients(copy.deepcopy(model).to(DEVICE)), expected, 1e-3)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.certified and "ddim" not in case.family], ids=str
)
def test_certificates_can_be_read(case):
    model = build(case).to(DEVICE)
    trial = Trial(case).to(DEVICE)
    with torch.no_grad():
        result = case.call(
            lambda *a, **k: model(*a, **k, return_result=True), *trial.inputs, **trial.keywords
        )
    values = [getattr(result, field.name) for field in dataclasses.fields(result)]
    assert not any(value.isnan().any() for value in values if isinstance(value, torch.Tensor))


@pytest.mark.parametrize("make", [silva.make_periodic_elliptic_dataset, silva.make_navier_stokes_dataset])
def test_spectral_residuals_need_no_float64_on_the_device(make):
    residual = make(samples=1, device=DEVICE).equation_residual()
    assert residual.device.type == DEVICE.type
    assert residual.abs().max() < 1e-3
