import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import silva_networks as silva
from silva_networks.families.transformer.layers import grid_positions

Model = silva.SILVAGenerativeEquilibriumTransformer
SMALL = {"in_channels": 2, "hidden_dim": 8, "heads": 2, "expansion": 2}


def test_the_state_solves_the_written_equation_and_decodes_by_patch(float64):
    model = Model(**SMALL, out_channels=3, classes=4)
    labels = torch.tensor([3, 0])
    result = model(torch.randn(2, 2, 4, 6), labels=labels, return_result=True)
    z, injections = result.state, result.injection + model.class_embedding.weight[labels, None]
    for block, injection in zip(model.equilibrium_blocks, injections.chunk(2, 2), strict=True):
        q, k, v = (block.attention.qkv(block.attention_norm(z)) + injection).view(2, 6, 3, 2, 4).unbind(2)
        weights = (torch.einsum("bihd,bjhd->bhij", q, k) / 2).softmax(3)
        z = z + block.attention.output(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))
        z = torch.tanh(0.2 * (z + block.feed_forward(block.feed_forward_norm(z))))
    assert_close(z, result.state, rtol=0, atol=1e-9)
    assert result.output.shape == (2, 3, 4, 6)
    assert_close(result.output[:, :, 2:4, 2:4].flatten(1), model.decoder(z[:, 4]))


def test_the_injection_is_an_ordinary_transformer_on_placed_patches(float64):
    model, x = Model(**SMALL), torch.randn(1, 2, 4, 6)
    positions = grid_positions(2, 3, torch.zeros(8))
    angles = np.array([1, 1e-4])
    assert_close(
        positions[5].numpy(), np.concatenate([f(i * angles) for i in (1, 2) for f in (np.sin, np.cos)])
    )
    tokens = model.patch_embed(x).flatten(2).mT + positions
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)
    layer.load_state_dict(model.injection_blocks[0].state_dict())
    expected = model.injection_projection(layer(tokens))
    assert_close(model(x, return_result=True).injection, expected)


@pytest.mark.parametrize("variant", ["chunked", "manual"])
def test_every_path_gives_the_same_values_and_two_derivatives(variant, float64):
    x, labels = torch.randn(2, 2, 2, 6, requires_grad=True), torch.tensor([1, 0])
    options = {"chunked": {"attention_mode": "chunked", "query_chunk_size": 2}}
    models = (
        Model(**SMALL, classes=2),
        Model(**SMALL, classes=2, **options.get(variant, {"attention_mode": variant})),
    )
    models[1].load_state_dict(models[0].state_dict())
    results = []
    for model in models:
        output = model(x, labels=labels)
        first = torch.autograd.grad(output.square().sum(), [x, *model.parameters()], create_graph=True)
        results.append((output, first, torch.autograd.grad(first[0].square().sum(), x)))
    assert_close(*results)


class Halving(nn.Module):
    def forward(self, state, qkv, class_qkv):
        return state / 2 + qkv[..., :8] + class_qkv[:, None, :8]


def test_replaced_blocks_have_their_closed_form(float64):
    model = Model(**SMALL, classes=2, injection_blocks=[nn.Tanh()], equilibrium_blocks=[Halving()])
    x, labels = torch.randn(2, 2, 2, 2), torch.tensor([0, 1])
    tokens = (model.patch_embed(x).flatten(2).mT + torch.tensor([0.0, 0, 1, 1, 0, 0, 1, 1])).tanh()
    expected = 2 * (model.injection_projection(tokens) + model.class_embedding(labels)[:, None])[..., :8]
    assert_close(model(x, labels=labels, return_result=True).state, expected)


def test_the_plain_residual_block_runs_for_its_budget(float64):
    with pytest.raises(ValueError, match="no fixed point"):
        Model(**SMALL, state_scale=None)
    config = silva.SolverConfig(solver="picard", max_iter=6, backward_mode="unrolled", on_failure="ignore")
    model, z = Model(**SMALL, state_scale=None, config=config), torch.randn(2, 4, 8)
    result = model(torch.randn(2, 2, 4, 4), z0=z, return_result=True)
    for _ in range(6):
        z = model.transition(z, result.injection)
    assert not result.solver_result.converged
    assert_close(result.state, z)
    weight = model.patch_embed.weight
    assert_close(*(torch.autograd.grad(v.sum(), weight, retain_graph=True) for v in (result.state, z)))


def test_the_default_model_converges_at_any_size_and_precision():
    model = Model()
    for shape in ((2, 3, 8, 8), (1, 3, 2, 10), (0, 3, 4, 4)):
        assert model(torch.randn(shape)).shape == shape
    model(torch.randn(0, 3, 4, 4)).sum().backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())
    x = torch.randn(2, 3, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(x)
    rough.sum().backward()
    assert_close(rough.float(), model(x), rtol=0, atol=0.02)


def test_it_learns_the_teaching_pairs():
    pairs = silva.make_teacher_image_pairs(samples=4, height=2, width=4)
    model = Model(1, hidden_dim=16, equilibrium_depth=1, config=silva.SolverConfig(tol=1e-3))
    optimizer, losses = torch.optim.Adam(model.parameters(), 5e-3), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append(silva.silva_distillation_loss(model(pairs.noise), pairs.target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.6 * losses[0]


def test_teaching_pairs():
    pairs = silva.make_teacher_image_pairs(samples=2, channels=3, height=4, width=5, dtype=torch.float64)
    assert pairs.noise.shape == pairs.target.shape == (2, 3, 4, 5)
    assert_close(
        pairs.target[1, 2, 0, 1], (pairs.noise[1, 2, 0, 1] / 2 + pairs.noise[1, 2, :2, :3].sum() / 9).tanh()
    )
    assert not pairs.equation_residual().any()
    assert_close(pairs.equation_residual(pairs.target + 1), torch.ones_like(pairs.target))
    first, same, other = (silva.make_teacher_image_pairs(seed=seed).noise for seed in (0, 0, 1))
    assert first.equal(same)
    assert not first.equal(other)


def test_distillation_loss():
    prediction, target = torch.tensor([1.0, -3.0], requires_grad=True), torch.zeros(2, requires_grad=True)
    assert silva.silva_distillation_loss(prediction, target, error="squared") == 5
    loss = silva.silva_distillation_loss(prediction, target)
    loss.backward()
    assert (loss, target.grad) == (2, None)
    with pytest.raises(ValueError, match="teacher_target must have shape"):
        silva.silva_distillation_loss(prediction, target[:, None])


@pytest.mark.parametrize(
    ("classes", "side", "labels", "message"),
    [
        (None, 3, None, "multiples of patch_size"),
        (None, 2, [0], "without classes"),
        (2, 2, None, "needs labels"),
        (2, 2, [2], "from 0 to 1"),
        (2, 2, [0.5], "must be integers"),
        (2, 2, [0, 1], "labels must have shape"),
    ],
)
def test_bad_inputs(classes, side, labels, message):
    with pytest.raises(ValueError, match=message):
        Model(**SMALL, classes=classes)(torch.randn(1, 2, side, 2), labels=labels and torch.tensor(labels))


def test_unrolling_without_a_budget_mixes_and_gives_the_implicit_gradient(float64):
    model, x = Model(**SMALL), torch.randn(2, 2, 4, 4)
    exact = torch.autograd.grad(model(x).sum(), [*model.parameters()])
    model.config = silva.SolverConfig(backward_mode="unrolled")
    result = model(x, return_result=True)
    unrolled = torch.autograd.grad(result.output.sum(), [*model.parameters()])

    assert result.solver_result.solver == "anderson"
    assert_close(unrolled, exact, rtol=1e-6, atol=1e-7)
