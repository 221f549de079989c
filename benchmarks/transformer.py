"""A generative transformer's training step with the same weights, against `silva-networks`."""

import copy

import torch
from harness import load_peer, peer_config
from transitions import duel, print_duels

import silva_networks as silva

SIZES = [(32, 64, 8), (32, 16, 16), (128, 4, 16)]  # Width, batch, image side.
SETTINGS = [("picard", "unrolled"), ("picard", "picard"), ("anderson", "anderson"), ("picard", "gmres")]


def measure(width, batch, side):
    torch.manual_seed(0)
    peer = load_peer("silva_networks").SILVAGenerativeEquilibriumTransformer
    options = {"hidden_dim": width, "classes": 10}
    weights = peer(**options).state_dict()
    (noise, images), labels = torch.randn(2, batch, 3, side, side), torch.randint(10, (batch,))

    def stepper(model, noise=noise):
        model.load_state_dict(weights)

        def step():
            output = model(noise, labels=labels)
            loss = (output - images).square().mean()
            return output, torch.autograd.grad(loss, [model.get_parameter(key) for key in weights])

        return step

    model = silva.SILVAGenerativeEquilibriumTransformer(**options)
    ours, truth = stepper(model), stepper(copy.deepcopy(model).double(), noise.double())()[1]
    settings = {
        f"{solver} + {backward}": stepper(peer(**options, config=peer_config(solver, backward, budget=50)))
        for solver, backward in SETTINGS
    }
    return duel(f"width {width}, {batch} images of {side}²", ours, settings, truth, 1e-3)


def main():
    print_duels("Generative transformer", [measure(*size) for size in SIZES])


if __name__ == "__main__":
    main()
