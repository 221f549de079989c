"""A sequence training step against the fastest setting of `silva-networks`.

Its own transformer layer is another function, so it is given ours, with the same weights.
"""

from collections import OrderedDict

import torch
from harness import load_peer
from torch import nn
from torch.nn import functional as F
from transitions import compare, print_comparisons

import silva_networks as silva

# Batch, length, width.
SIZES = ((16, 64, 64), (16, 64, 128), (4, 128, 256))
VOCABULARY = 100


class Transition(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, z, injection, memory=None, padding_mask=None):
        return self.function(z, injection)


def measure(batch, length, dim):
    torch.manual_seed(0)
    model = silva.SILVASequenceDEQ(dim, vocab_size=VOCABULARY, heads=4)
    tokens, targets = torch.randint(VOCABULARY, (2, batch, length))

    def build_peer(config):
        transition = Transition(model.transition)
        transition.weights = nn.ModuleList((model.block, model.norm))
        inner = load_peer("silva_networks").SILVASequenceDEQ(
            dim, input_dim=dim, transition_module=transition, config=config
        )
        inner.readout = nn.Identity()
        return nn.Sequential(OrderedDict(source=model.source, block=inner, readout=model.readout))

    def loss(logits):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    return compare(f"{batch} × {length} × {dim}", model, build_peer, tokens, loss)


def main():
    print_comparisons("Sequence training step", [measure(*size) for size in SIZES])


if __name__ == "__main__":
    main()
