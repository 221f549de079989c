"""Every family under what differs on a GPU, as far as a CPU can show. A pass is no claim for a real one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from contract import Trial, all_cases, assert_near, build
from devices.tf32 import TF32

pytestmark = pytest.mark.cpu("the stand-ins keep their data there")


def test_the_stand_in_rounds_the_factors_of_a_product():
    with TF32():
        product = torch.tensor([[1 + 2**-10], [1 + 2**-12]]) @ torch.ones(1, 1)
    assert product.tolist() == [[1 + 2**-10], [1]]


@pytest.mark.parametrize("case", all_cases(), ids=str)
def test_under_tf32(case):
    model = build(case)
    trial = Trial(case)
    expected = trial.with_gradients(model)
    with TF32():
        assert_near(trial.with_gradients(model), expected, 0.03)


def test_on_an_accelerator_with_its_own_thread_and_no_float64():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        Path(__file__).with_name("on_accelerator.py"),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
