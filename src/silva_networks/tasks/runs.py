"""A run: train a task's experiments, then write the weights and the record."""

from __future__ import annotations

import json
import os
import platform
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .. import __version__
from ..solvers.config import SolverConfig
from ..solvers.recorder import SolveRecorder
from .catalog import TASKS, Request, TaskError
from .training import Progress, fit

FORMAT_VERSION = 1
RECORD, WEIGHTS = "run.json", "weights.safetensors"


def run(request: Request, out: Path, report: Callable[[Progress], None] = lambda _: None) -> dict[str, Any]:
    """Train, write the run folder `out`, and return its record."""
    _check_folder(out)
    started = time.perf_counter()
    torch.manual_seed(request.seed)
    fits, weights = [], []
    with SolveRecorder() as health:
        for split, experiment in enumerate(TASKS[request.task].load(request.family)(request)):
            if request.epochs is not None:
                experiment.recipe = replace(experiment.recipe, epochs=request.epochs)

            def tell(step: int, steps: int, loss: float, score: float | None, split: int = split) -> None:
                metric = experiment.objective.headline  # noqa: B023
                report(Progress(split, step, steps, loss, metric, score, health))

            fits.append(fit(experiment, tell))
            weights.append(experiment.model.state_dict())

    configs = (getattr(module, "config", None) for module in experiment.model.modules())
    record = {
        "format_version": FORMAT_VERSION,
        "task": request.task,
        "family": request.family,
        "seed": request.seed,
        "constructor": experiment.constructor,
        "model": repr(experiment.model),
        "data": experiment.data,
        "training": {
            **asdict(experiment.recipe),
            "objective": {k: v for k, v in vars(experiment.objective).items() if k[0] != "_"},
        },
        "solver": next((config for config in configs if isinstance(config, SolverConfig)), None),
        "solves": {
            name: {**asdict(totals), "mean_iterations": totals.mean_iterations}
            for name, totals in (("forward", health.forward), ("backward", health.backward))
        },
        "failed_solves": health.forward.failed + health.backward.failed,
        "metrics": {name: statistics.fmean(f.metrics[name] for f in fits) for name in fits[0].metrics},
        "splits": fits,
        "runtime_seconds": time.perf_counter() - started,
        "peak_memory_bytes": _peak_memory(),
        "environment": {
            "silva": __version__,
            "torch": torch.__version__,
            "python": platform.python_version(),
            "threads": torch.get_num_threads(),
        },
    }
    text = json.dumps(record, indent=2, ensure_ascii=False, default=_describe)
    files = experiment.files(experiment.model)
    _write(out, {**files, WEIGHTS: safetensors.torch.save(_flatten(weights)), RECORD: text.encode() + b"\n"})
    return json.loads(text)


def _check_folder(out: Path) -> None:
    """Fail before training, not after it."""
    if (out / RECORD).exists() or (out / WEIGHTS).exists():
        raise TaskError(f"{out} already holds a run, which is never overwritten. Give another --out.")
    existing = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise TaskError(f"--out must be a folder that can be written to; {existing} is not.")


def _write(out: Path, files: dict[str, bytes]) -> None:
    """The record goes last and each file appears whole, so a folder with a record is complete."""
    if (out / RECORD).exists():
        out = out / f"also-{os.getpid()}"
        warnings.warn(f"Another run took the folder meanwhile, so this one is in {out}.", stacklevel=2)
    out.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        partial = out / f"{name}.partial"
        partial.write_bytes(content)
        partial.replace(out / name)


def _flatten(weights: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {
        key if len(weights) == 1 else f"split{split}.{key}": value.clone(
            memory_format=torch.contiguous_format
        )
        for split, state in enumerate(weights)
        for key, value in state.items()
    }


def _describe(value: Any) -> Any:
    """JSON for what has none: fields, numbers, a function's name, a module's printed form."""
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, Tensor):
        return value.tolist()
    return getattr(value, "__name__", None) or str(value)


def _peak_memory() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
