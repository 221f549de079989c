"""Exported programs iterate to tolerance on inputs that the export never saw."""

import io

import pytest
import torch
from compatibility.features import run_in_onnx
from torch import nn
from torch.testing import assert_close

import silva_networks as silva

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
ANY_BATCH = ({0: torch.export.Dim.DYNAMIC},)


class Affine(nn.Module):
    """z = Az + b, for inputs that hold each sample's [A b]."""

    def __init__(self, **options):
        super().__init__()
        config = silva.SolverConfig(anderson_batch_dims=1, **options)
        self.layer = silva.DEQLayer(lambda z, a, b: (a @ z[..., None])[..., 0] + b, config)

    def forward(self, system):
        return self.layer(torch.zeros_like(system[..., -1]), system[..., :-1], system[..., -1])


def systems(*matrices, scale=1.0):
    return torch.stack([torch.cat((a, scale * torch.randn(len(a), 1)), 1) for a in matrices])


def test_an_exported_program_solves_what_the_layer_solves():
    eye, turn = torch.eye(6), torch.linalg.qr(torch.randn(6, 6)).Q
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(Affine(), (systems(0 * eye, 0 * eye),), dynamic_shapes=ANY_BATCH), file
    )
    program = torch.export.load(file).module()
    for scale in (1e-8, 1.0, 1e8, 0.0):
        given = systems(0.5 * eye, 0.999 * eye, -1.5 * eye, 0.95 * turn, 2 * turn, scale=scale)
        exact = torch.linalg.solve(eye - given[..., :-1].double(), given[..., -1].double())
        assert ((program(given) - exact).norm(dim=1) <= 2e-3 * exact.norm(dim=1)).all()
    with pytest.raises(RuntimeError, match="did not converge"):
        program(systems(0.5 * eye, eye))


@pytest.mark.slow
def test_a_map_that_overwrites_its_input_and_grows_from_almost_nothing():
    layer, x = silva.DEQLayer(lambda z, x: torch.tanh(z.mul_(3) + 1e-6 * x)), torch.rand(4) + 0.1
    program = torch.export.export(layer, (torch.zeros(4), x)).module()
    assert_close(program(torch.zeros(4), x), torch.full((4,), 0.994902))


@pytest.mark.slow
def test_images_of_any_batch_size():
    model, x = silva.SILVAImageLayer(2, 3).eval(), torch.randn(5, 2, 4, 4)
    program = torch.export.export(model, (x[:2],), dynamic_shapes=ANY_BATCH).module()
    assert_close(program(x), model(x), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_budget_of_plain_steps_is_that_many_layers():
    model = Affine(solver="picard", max_iter=3, on_failure="ignore")
    given = systems(0.9 * torch.eye(2), -1.5 * torch.eye(2))
    assert_close(torch.export.export(model, (given,), strict=True).module()(given), model(given))


@pytest.mark.slow
def test_onnx_marks_a_sample_that_has_no_solution():
    given = systems(-1.5 * torch.eye(2), torch.eye(2), 0.9 * torch.eye(2))
    (z,) = run_in_onnx(Affine().eval(), given[:2], given, dynamic_shapes=ANY_BATCH)
    assert_close(z[[0, 2]], given[[0, 2], :, -1] * torch.tensor([[0.4], [10.0]]), rtol=1e-3, atol=0)
    assert z[1].isnan().all()


@pytest.mark.slow
def test_a_monotone_model_with_large_weights_in_onnx():
    model, x = silva.SILVAMonotoneOperatorEquilibrium(3, 32, 2, margin=0.1).eval(), torch.randn(7, 3)
    for parameter in model.operator.parameters():
        parameter.data *= 20
    (output,) = run_in_onnx(model, x[:2], x, dynamic_shapes=ANY_BATCH)
    assert_close(output, model(x), rtol=1e-3, atol=1e-4)
