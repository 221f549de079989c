"""What `run.json` says of a finished run."""

from __future__ import annotations

import hashlib
import json
import platform
import sys
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import __version__
from ...solvers.config import SolverConfig
from .experiment import Batches, Experiment
from .folder import FORMAT_VERSION
from .training import Fit, merge_solves


def environment() -> dict[str, Any]:
    """What, apart from its settings and data, could change a run's result."""
    return {
        "silva": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "threads": torch.get_num_threads(),
    }


def make_record(
    experiment: Experiment, fits: list[Fit], identity: Mapping[str, Any], weights: bytes, seconds: float
) -> dict[str, Any]:
    """The run's record as strict JSON, in which a number that is not finite is null.

    Args:
        experiment: The last split's.
        fits: One for each split.
        identity: The run's `settings`, `data_sha256` and `environment`.
        weights: The content of the weights' file.
        seconds: The run's time so far.
    """
    model = experiment.model
    objective = experiment.objective
    train = experiment.train
    metrics = {name: sum(fit.metrics[name] for fit in fits) / len(fits) for name in fits[0].metrics}
    headline = f"test_{experiment.headline or objective.headline}"
    solves = merge_solves(*(fit.solves for fit in fits))
    configs = (getattr(module, "config", None) for module in model.modules())
    record = {
        "format_version": FORMAT_VERSION,
        **{name: identity["settings"][name] for name in ("task", "family", "seed")},
        "headline": {
            "metric": headline,
            "higher_is_better": objective.higher_is_better,
            "baselines": {
                name.removesuffix(f"_{headline}"): value
                for name, value in metrics.items()
                if name.endswith(f"_{headline}")
            },
        },
        "metrics": metrics,
        **identity,
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
        "notes": experiment.notes,
        "data": experiment.data,
        "constructor": experiment.constructor,
        "model": repr(model),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "training": {
            **asdict(experiment.recipe),
            "batch_size": train.size if isinstance(train, Batches) else None,
            "objective": objective.settings(),
        },
        "solver": next((config for config in configs if isinstance(config, SolverConfig)), None),
        "solves": solves,
        "failed_solves": sum(totals["failed"] for totals in solves.values()),
        "runtime_seconds": seconds,
        "peak_memory_bytes": _peak_memory(),
        "splits": fits,
    }
    return json.loads(json.dumps(record, default=_describe), parse_constant=lambda _: None)


def _describe(value: Any) -> Any:
    """JSON for other objects: a dataclass's fields, an array's numbers, a function's name, or `str`."""
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    return getattr(value, "__name__", None) or str(value)


def _peak_memory() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
