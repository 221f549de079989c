import pytest
import torch
from scipy import ndimage
from torch.testing import assert_close

from silva_networks.families.diffusion.restoration import (
    SILVADeblurring,
    SILVAInpainting,
    SILVASuperResolution,
)


@pytest.mark.parametrize(
    "build",
    [
        lambda: SILVAInpainting(torch.rand(4, 6) > 0.5),
        lambda: SILVASuperResolution(2),
        lambda: SILVADeblurring(torch.ones(2, 3) / 6),  # It loses some frequencies altogether.
        lambda: SILVADeblurring(torch.rand(3, 3), cutoff=0.2),
    ],
)
def test_pseudo_inverse_and_projection_match_the_dense_matrix(build, float64):
    degradation, (x, truth) = build(), torch.randn(2, 4, 6)
    matrix = degradation(torch.eye(24).view(24, 4, 6)).flatten(1).T
    y = torch.randn_like(degradation(x))
    assert_close(degradation.pseudo_inverse(y).flatten(), torch.linalg.pinv(matrix, rtol=1e-9) @ y.flatten())
    assert_close(degradation(degradation.project(x, degradation(truth))), degradation(truth))


def test_the_operators_are_what_they_are_called(float64):
    x, kernel = torch.randn(6, 9), torch.rand(3, 5)
    blurred = torch.from_numpy(ndimage.convolve(x.numpy(), kernel.numpy(), mode="wrap"))
    assert_close(SILVADeblurring(kernel, cutoff=1e-9)(x), blurred)
    assert_close(SILVASuperResolution(3)(x), torch.nn.functional.avg_pool2d(x[None], 3)[0])
    assert_close(SILVAInpainting((x > 0).float())(x), x.relu())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SILVAInpainting(torch.rand(2, 2)), "only 1"),
        (lambda: SILVAInpainting(torch.ones(2, 2))(torch.ones(3, 3)), "must have shape"),
        (lambda: SILVASuperResolution(2)(torch.ones(3, 4)), "multiples of factor"),
        (lambda: SILVADeblurring(torch.zeros(2, 2)), "not all zero"),
        (lambda: SILVADeblurring(torch.ones(5, 5))(torch.ones(4, 8)), "must fit"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
