"""What a `SolveRecorder` adds to a training step. The smaller the step, the larger its share."""

import statistics
from functools import partial

import measure
import torch

import silva_networks as silva

_STEPS = 500


def added_share(batch, width):
    """Median times of a step and of the recorder's calls within it, where they meet cold caches. The
    difference between steps with and without a recorder is far under the steps' own noise."""
    torch.manual_seed(0)
    model, inputs = silva.SILVALayer(8, width).to(measure.device), torch.randn(batch, 8).to(measure.device)
    recorder, steps, added = silva.SolveRecorder(), [], []

    def clocked(hook, *arguments):
        seconds, result = measure.timed(partial(hook, *arguments))
        added[-1] += seconds
        return result

    for name in ("_adjust", "_note_forward", "_note_backward"):
        setattr(recorder, name, partial(clocked, getattr(recorder, name)))
    with recorder:
        for _ in range(_STEPS):
            added.append(0.0)
            model.zero_grad()
            steps.append(measure.timed(lambda: model(inputs).square().mean().backward())[0])
    seconds, added_seconds = statistics.median(steps), statistics.median(added)
    return {
        "seconds": seconds,
        "added_seconds": added_seconds,
        "share": added_seconds / (seconds - added_seconds),
    }


def jobs():
    sizes = ((8, 16), (32, 64), (256, 256))
    yield {f"extra/recorder/{batch}x{width}": partial(added_share, batch, width) for batch, width in sizes}
