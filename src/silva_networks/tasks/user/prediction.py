"""Open a finished run, and predict with it. Nothing here loads Lightning or runs code from the run."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..catalog import TaskError
from ..reports.results import WARNING
from ..run.folder import read_record, read_weights, write_atomically
from .options import DataOptions

_OWN_TASKS = ("table", "nodes", "graphs", "fields")


class Run:
    """A finished run of `silva train`, as `load_run` returns it.

    Attributes:
        folder: The run folder.
        record: The content of its `run.json`. `metrics` has the test, validation and baseline scores,
            `settings` what the run was given, and `notes` what it said about the data.
    """

    def __init__(self, folder: Path, record: dict[str, Any], split: int, data: Path | None) -> None:
        self.folder = folder
        self.record = record
        self._split = split
        self._data = data
        self._stored: dict[str, Any] = {}
        self._weights = read_weights(folder)
        if not 0 <= split < len(record["splits"]):
            raise TaskError(f"split must be from 0 to {len(record['splits']) - 1} for {folder}; got {split}.")
        if len(record["splits"]) > 1:
            prefix = f"split{split}."
            self._weights = {
                k.removeprefix(prefix): v for k, v in self._weights.items() if k.startswith(prefix)
            }

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, task={self.record['task']!r}, family={self.record['family']!r})"

    @cached_property
    def model(self) -> nn.Module:
        """The trained model, on the CPU and in eval mode. It takes tensors as its task prepares them.

        A built-in task builds it as it did for training, and so reads its data again.

        Raises:
            TaskError: If the run's files are damaged, or a built-in task's data has moved.
        """
        if self.record["task"] in _OWN_TASKS:
            return self._predictor.model
        from ..run.experiment import experiments
        from ..run.settings import request_of

        settings = self.record["settings"] | ({} if self._data is None else {"data": str(self._data)})
        if "data" in settings and not Path(settings["data"]).exists():
            raise TaskError(
                f"The task {self.record['task']} builds its model from its data, and {settings['data']} does "
                "not exist. Give its place now: load_run(path, data=...)."
            )
        with torch.random.fork_rng([]):
            experiment = next(itertools.islice(experiments(request_of(settings)), self._split, None))
        return self._trained(experiment.model)

    def predict(self, data: Any, **options: Any) -> Any:
        """Predict for new data with a run of `table`, `nodes`, `graphs` or `fields`.

        Args:
            data: The path of a file or a TU folder; a pandas data frame; or for fields an array or a tensor.
            **options: Those of `silva predict`: `edges` (a path or a data frame), `input`, `sheet`,
                `separator`, `header`, `no_header`, `decimal`, `dates`, `encoding` and `missing` (a list).

        Returns:
            A data frame with a row for each row, node or graph: its name, `prediction`, and for classes each
            `probability_LABEL`. For fields, an array laid out like the training targets.

        Raises:
            TaskError: If the data does not fit the run, or the run is of a built-in task.

        Warns:
            UserWarning: If an input is far outside its training range, or a `missing` mark matches nothing.

        Examples:
            >>> run = load_run("runs/houses")  # doctest: +SKIP
            >>> run.predict("new-houses.csv", decimal="comma")["prediction"]  # doctest: +SKIP
        """
        if isinstance(options.get("edges"), str | os.PathLike):
            options["edges"] = Path(options["edges"])
        source = Path(data) if isinstance(data, str | os.PathLike) else data
        if "missing" in options:
            options["missing"] = tuple(map(str, np.atleast_1d(options["missing"])))
        notes: list[str] = []
        predictions = self._predict(source, DataOptions(**options), notes.append)
        for note in notes:
            if note.startswith(WARNING):
                warnings.warn(note.removeprefix(WARNING), stacklevel=2)
        return predictions

    def _predict(self, data: Any, options: DataOptions, tell: Callable[[str], None]) -> Any:
        task = self.record["task"]
        if task not in _OWN_TASKS:
            raise TaskError(
                f"{self.folder} is a run of the built-in task {task}, which has no format for new data. In "
                f"Python, silva_networks.load_run({str(self.folder)!r}).model is its trained model. To "
                "predict from files, train on files: silva train table, nodes, graphs or fields."
            )
        for option in dataclasses.fields(options):
            value = getattr(options, option.name)
            given = value is not None and (not isinstance(value, Sequence | bool) or bool(value))
            if given and not (option.metadata["predict"] and task in option.metadata["tasks"]):
                raise TaskError(f"{option.name} is not an option for predicting with a run of {task}.")
        predictor = self._predictor
        if self._stored.get("habits", {}).get("numbered") and options.header is None:
            options = dataclasses.replace(options, no_header=True)
        return predictor(data, options, tell)

    @cached_property
    def _predictor(self) -> Any:
        from safetensors import SafetensorError

        from .stored import PREDICTOR

        predictor_class = import_module(f".{self.record['task']}", __package__).Predictor
        try:
            self._stored = json.loads((self.folder / PREDICTOR).read_bytes())
            with torch.random.fork_rng([]):
                predictor = predictor_class(self._stored, self.record["constructor"], self.folder)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise TaskError(
                f"A file that {self.folder} needs to predict is missing or damaged ({error}). Copy the whole "
                "run folder again."
            ) from error
        self._trained(predictor.model)
        return predictor

    def _trained(self, model: nn.Module) -> nn.Module:
        try:
            model.load_state_dict(self._weights)
        except RuntimeError as error:
            raise TaskError(f"The weights in {self.folder} are not those of its model: {error}") from error
        return model.eval()


def load_run(
    path: str | os.PathLike[str], *, split: int = 0, data: str | os.PathLike[str] | None = None
) -> Run:
    """Open a finished run of `silva train`, to read its scores, take its model or predict with it.

    It needs the `train` extra. It runs no code from the folder, and leaves torch's random state as it is.

    Args:
        path: The run folder, or its `run.json`.
        split: Whose weights to take, if the task trained on several splits.
        data: Where a built-in task's data is, if it has moved. Runs on your own files need no data.

    Returns:
        A `Run`, with the `record` of settings and scores, the trained `model`, and `predict`.

    Raises:
        TaskError: If `path` is no finished run or is damaged, or if the run has no such `split`.

    Examples:
        After `silva train table --data houses.csv --target price --out runs/houses`:

        >>> run = load_run("runs/houses")  # doctest: +SKIP
        >>> scores = run.record["metrics"]  # doctest: +SKIP
        >>> run.predict("new-houses.csv")  # doctest: +SKIP
    """
    path = Path(path)
    record = read_record(path)
    return Run(path if path.is_dir() else path.parent, record, split, None if data is None else Path(data))


def predict_file(
    run: Path, file: Path, out: Path | None, options: DataOptions, tell: Callable[[str], None]
) -> None:
    """`silva predict`. A table goes to `out` or to standard output, as CSV; fields go to a `.npz` file."""
    from .stored import csv_text, npz_bytes

    opened = load_run(run)
    suffix = ".npz" if opened.record["task"] == "fields" else ".csv"
    if out is None and suffix == ".npz":
        out = Path(f"{file.stem}-predictions.npz")
    if out is not None:
        if out.suffix.lower() != suffix or not out.parent.is_dir():
            raise TaskError(f"--out must be a {suffix} file in a folder that exists; got {out}.")
        if out.exists():
            raise TaskError(f"{out} exists, and is never overwritten. Remove it, or give another --out.")
    predictions = opened._predict(file, options, tell)
    content = npz_bytes(prediction=predictions) if suffix == ".npz" else csv_text(predictions).encode()
    if out is not None:
        write_atomically(out, content)
        tell(f"Wrote {len(predictions):,} predictions to {out}.")
    elif hasattr(sys.stdout, "buffer"):  # UTF-8, whatever the console's encoding.
        sys.stdout.buffer.write(content)
    else:  # A notebook's output takes only text.
        sys.stdout.write(content.decode())
