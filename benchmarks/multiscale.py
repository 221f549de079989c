"""A multiscale training step with the same weights, against the fastest setting of `silva-networks`."""

from dataclasses import replace

import torch
from harness import load_peer
from torch import nn
from transitions import compare, print_comparisons

import silva_networks as silva

# Batch, image side, channels.
SIZES = ((8, 28, (16, 32)), (4, 32, (16, 32, 64)))


def measure(batch, side, channels):
    torch.manual_seed(0)
    model, x = silva.SILVAMultiscaleDEQ(3, channels), torch.randn(batch, 3, side, side)
    targets = [torch.randn_like(part) for part in model.inject(x)]

    def build_peer(config):
        config = replace(config, anderson_batch_dims=0)  # It solves a tuple only as one system.
        peer = load_peer("silva_networks").SILVAMultiscaleDEQ(3, channels, config=config)
        peer.load_state_dict({key.replace("_module", ""): value for key, value in model.state_dict().items()})
        for module in peer.modules():
            if isinstance(module, nn.GroupNorm):
                module.eps = 1.0  # Ours. With its own, a new model does not converge.
        return peer

    def loss(states):
        return sum((state - target).square().mean() for state, target in zip(states, targets, strict=True))

    return compare(f"{batch} × {side}², channels {channels}", model, build_peer, x, loss)


def main():
    print_comparisons("Multiscale training step", [measure(*size) for size in SIZES])


if __name__ == "__main__":
    main()
