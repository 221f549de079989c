import torch
from torch.testing import assert_close

import silva_networks as silva


def test_the_chain_solves_its_equation_and_eignn_can_represent_it():
    data = silva.make_eignn_chain_dataset(nodes=9)
    channels = silva.silva_normalized_gram(data.factor)
    image = data.gamma * data.graph_operator.T @ data.equilibrium @ channels + data.inputs @ data.source.T
    assert_close(data.equilibrium, image)
    model = silva.SILVAEfficientInfiniteGraphEquilibrium(3, 4, 1)
    weights = {"factor": data.factor, "source.weight": data.source, "readout.weight": data.readout}
    weights |= {"source.bias": torch.zeros(4), "readout.bias": torch.zeros(1), "gamma": torch.tensor(0.8)}
    model.load_state_dict(weights)
    assert_close(model(data.inputs, data.graph_operator), data.target, rtol=1e-4, atol=1e-4)


def test_each_scale_solves_its_equation():
    data = silva.make_mgnni_multiscale_dataset(scales=(1, 3))
    for hops, factor, state in zip(data.scales, data.factors, data.scale_states, strict=True):
        spread = data.graph_operator.matrix_power(hops).T @ state @ silva.silva_normalized_gram(factor)
        assert_close(state, data.gamma * spread + data.inputs @ data.source.T)
    first, last = data.target_weights.T[..., None]
    assert_close(first + last, torch.ones(24, 1))
    assert_close(data.target, (first * data.scale_states[0] + last * data.scale_states[1]) @ data.readout.T)


def test_the_seed_alone_decides():
    before = torch.get_rng_state()
    first, again, other = (silva.make_eignn_chain_dataset(seed=seed).target for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())
