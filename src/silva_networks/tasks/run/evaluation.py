"""Score a model on a whole split, and explain a solve that fails."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import torch
from torch import nn

from ...solvers.result import ConvergenceError
from ..catalog import TaskError
from .experiment import Metrics, Objective
from .processes import ALONE, Processes


@torch.no_grad()
def evaluate(
    model: nn.Module, objective: Objective, batches: Iterable[Any], processes: Processes = ALONE
) -> Metrics:
    """The metrics over all of `batches`, of which each process scores its share."""
    was_training = model.training
    model.eval()
    processes.copy_buffers(model)
    own = []
    for batch in map(processes.place, islice(batches, processes.rank, None, processes.count)):
        try:
            scores = objective.scores(model, batch)
        except ConvergenceError as error:
            raise diagnosed(error, "while evaluating", objective.scores, model, batch) from error
        own += [(name, float(values.cpu().double().sum()), values.numel()) for name, values in scores.items()]
    model.train(was_training)
    sums = defaultdict[str, float](float)
    counts = Counter[str]()
    for part in processes.gather(own):
        for name, total, count in part:
            sums[name] += total
            counts[name] += count
    return objective.summarise({name: sums[name] / (counts[name] or math.nan) for name in sums})


def diagnosed(error: ConvergenceError, where: str, function: Callable[..., Any], *inputs: Any) -> TaskError:
    """The error to show for a failed solve, with a diagnosis from calling `function(*inputs)` again."""
    from ...diagnostics import diagnose

    return TaskError(f"A solve failed {where}. {error}\n\n{diagnose(function, *inputs)}")
