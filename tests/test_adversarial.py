import pytest
import torch
from torch import nn
from torch.testing import assert_close

from silva_networks import SILVAResidualDiscriminator, silva_adversarial_residual_loss


def test_the_losses_are_their_formulas():
    judge, residual, reference = SILVAResidualDiscriminator(2).eval(), torch.randn(6, 2), torch.randn(6, 2)
    loss = silva_adversarial_residual_loss(judge, residual, reference=reference)
    real, fake = judge(reference).sigmoid(), judge(residual).sigmoid()
    assert_close(loss.generator, -fake.log().mean())
    assert_close(loss.discriminator, -(real.log() + (1 - fake).log()).mean() / 2)


def test_each_loss_trains_only_its_own_network():
    judge, residual = SILVAResidualDiscriminator(2), torch.randn(6, 2, requires_grad=True)
    loss, leaves = (
        silva_adversarial_residual_loss(judge, residual, instance_noise=0.1),
        [residual, *judge.parameters()],
    )
    for value, own in ((loss.generator, [True] + [False] * 6), (loss.discriminator, [False] + [True] * 6)):
        assert [g is not None for g in torch.autograd.grad(value, leaves, allow_unused=True)] == own


def test_instance_noise_reaches_both_sides():
    loss = silva_adversarial_residual_loss(nn.Identity(), torch.zeros(5000, 1), instance_noise=0.3)
    assert [loss.real_logits.std().item(), loss.fake_logits.std().item()] == pytest.approx(
        [0.3, 0.3], rel=0.05
    )
    assert not torch.equal(loss.real_logits, loss.fake_logits)


def test_every_layer_has_unit_norm():
    judge = SILVAResidualDiscriminator(3, depth=3)
    for _ in range(100):  # Each pass takes one step of the power iteration.
        judge(torch.zeros(3))
    layers = [m for m in judge.modules() if isinstance(m, nn.Linear)]
    assert [torch.linalg.matrix_norm(layer.weight, 2).item() for layer in layers] == pytest.approx(
        [1] * 4, abs=0.05
    )
