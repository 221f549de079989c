import traceback
from pathlib import Path

import pytest
import torch

# The first part of a test's path, and why it is tied to the CPU. A single test says so by a mark.
ON_THE_CPU = {
    "tasks": "the tasks read their data through NumPy and choose their own device",
    "test_docs.py": "the manual's blocks are run as they are printed",
    "test_examples.py": "the examples are run as they are shipped",
}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", type=torch.device, help="where tests make their tensors")
    parser.addoption("--thorough", action="store_true", help="try every change on every submodule")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu(reason): skipped on any other --device")
    torch.set_num_threads(1)  # The tensors are tiny, and idle threads spin on a shared machine.
    if (device := config.getoption("device")).type != "cpu":
        try:
            torch.zeros(1, device=device)
        except (AssertionError, RuntimeError) as error:
            raise pytest.UsageError(f"--device {device} is not available: {error}") from error
        torch.set_default_device(device)


def pytest_runtest_setup(item):
    mark = item.get_closest_marker("cpu")
    reason = mark.args[0] if mark else ON_THE_CPU.get(item.path.relative_to(Path(__file__).parent).parts[0])
    if reason and item.config.getoption("device").type != "cpu":
        pytest.skip(f"tied to the CPU: {reason}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test that hands a device's tensors to NumPy is tied to the CPU. The library must never."""
    try:
        return (yield)
    except TypeError as error:
        frames = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        if "tensor to numpy" in str(error) and not any(name.startswith("silva_networks") for name in frames):
            pytest.skip("tied to the CPU: NumPy computes its reference")
        raise


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
