"""The quick kernels against float64. They are switched on whatever the processor."""

import copy
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import silva_networks as silva
from silva_networks._torch import kernels

pytestmark = [
    pytest.mark.cpu("they are a CPU's kernels"),
    pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch was built without oneDNN"),
]
ROWS, WIDTH = 96, 160


@pytest.fixture(autouse=True)
def onednn(monkeypatch):
    monkeypatch.setattr(kernels, "ENABLED", True)
    with mock.patch.object(kernels, "_onednn", wraps=kernels._onednn) as spy:
        yield spy


def assert_near(value, exact, tolerance=1e-4):
    assert value.shape == exact.shape
    assert (value.double() - exact).norm() <= tolerance * exact.norm()


STATES = {
    "matrix": lambda: torch.randn(ROWS, WIDTH),
    "transposed": lambda: torch.randn(WIDTH, ROWS).T,
    "sliced": lambda: torch.randn(ROWS, 2 * WIDTH)[:, ::2],
    "expanded": lambda: torch.randn(WIDTH).expand(ROWS, -1),
    "tokens": lambda: torch.randn(12, 8, WIDTH).transpose(0, 1),
}
RIGHT_FACTORS = {
    "by rows": lambda: torch.randn(WIDTH, 200),
    "by columns": lambda: torch.randn(200, WIDTH).T,
    "sliced": lambda: torch.randn(WIDTH, 400)[:, ::2],
    "inside a larger tensor": lambda: torch.randn(3, WIDTH, 200)[1],
}


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("factor", RIGHT_FACTORS)
@torch.no_grad()
def test_a_product_is_right_in_any_memory_layout(state, factor, onednn):
    z, right = STATES[state](), RIGHT_FACTORS[factor]()
    exact = z.double() @ right.double()

    assert_near(kernels.product(z, right), exact, 1e-6)
    assert onednn.called == (factor != "sliced")
    for offset in (torch.randn(exact.shape), torch.randn(400)[::2], torch.randn(1, 200)):
        assert_near(kernels.product(z, right, offset), exact + offset, 1e-6)


@torch.no_grad()
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other():
    z = torch.randn(ROWS, WIDTH)
    z[3, 0] = torch.nan
    image = kernels.tanh(kernels.product(z, torch.randn(WIDTH, WIDTH)))
    assert image.isnan().all(1).nonzero().tolist() == image.isnan().any(1).nonzero().tolist() == [[3]]


@torch.no_grad()
def test_tanh_is_accurate_relative_to_its_own_size():
    values = torch.logspace(-30, 30, 5000) * torch.randn(5000).sign()
    exact = values.double().tanh()

    assert_close(kernels.tanh(values).double(), exact, rtol=3e-7, atol=0)
    assert kernels.tanh_(values) is values
    assert_close(values.double(), exact, rtol=3e-7, atol=0)


MODELS = {
    "monotone": lambda: silva.SILVAMonotoneOperatorEquilibrium(WIDTH, WIDTH, 4, prox=torch.tanh),
    "positive-concave": lambda: silva.SILVAPositiveConcaveEquilibrium(WIDTH, WIDTH, 4),
}


def derivatives(model, x, order):
    output, weights = model(x), list(model.parameters())
    loss, results = output.sin().sum(), [output]
    for left in reversed(range(order)):
        gradients = torch.autograd.grad(loss, weights, create_graph=left > 0, materialize_grads=True)
        results.append(torch.cat([gradient.flatten() for gradient in gradients]))
        loss = results[-1].square().sum()
    return results


@pytest.mark.parametrize("name", MODELS)
def test_a_large_model_and_its_derivatives_are_those_of_float64(name, onednn):
    model = MODELS[name]()
    x = torch.randn(ROWS, WIDTH)
    exact = derivatives(copy.deepcopy(model).double(), x.double(), order=2)
    assert not onednn.called

    for value, truth in zip(derivatives(model, x, order=2), exact, strict=True):
        assert_near(value, truth, 3e-4)
    assert onednn.called


def test_inference_mode_has_them_too_and_autocast_does_not(onednn):
    model = MODELS["monotone"]()
    x = torch.randn(ROWS, WIDTH)
    with torch.autocast("cpu"):
        model(x)
    assert not onednn.called
    with torch.inference_mode():
        assert_near(model(x), copy.deepcopy(model).double()(x.double()))
    assert onednn.called


def test_they_stand_aside_for_whatever_watches_operations():
    z = torch.randn(ROWS, WIDTH)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        kernels.product(z, torch.randn(WIDTH, WIDTH))
    assert counter.get_total_flops() == 2 * ROWS * WIDTH * WIDTH


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_records_the_usual_operations():
    with torch.no_grad():
        traced = torch.jit.trace(kernels.tanh, torch.randn(ROWS, WIDTH))
    z = torch.randn(ROWS, WIDTH)
    assert_close(traced(z), z.tanh())
