"""PyTorch Geometric's data sets, read without a download and without writing to the user's folder."""

from __future__ import annotations

import pickle
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

from ...operators.graph import SILVAGraph
from ..catalog import TaskError

_PLANETOID_PARTS = ("x", "tx", "allx", "y", "ty", "ally", "graph")
# Planetoid's files are pickles, which can name any function. Arrays and adjacency lists, as written
# by old and new versions of NumPy and SciPy, name only these.
_PLANETOID_NAMES = {
    "__builtin__.list",
    "_codecs.encode",
    "builtins.list",
    "collections.defaultdict",
    "numpy._core.multiarray._reconstruct",
    "numpy.core.multiarray._reconstruct",
    "numpy.dtype",
    "numpy.ndarray",
    "scipy.sparse._csr.csr_matrix",
    "scipy.sparse.csr.csr_matrix",
}


def graph_of(matrix: scipy.sparse.csr_array) -> SILVAGraph:
    """As an edge list, which the families normalise; they would use a matrix as given."""
    entries = matrix.tocoo()
    ends = torch.from_numpy(np.stack((entries.row, entries.col))).long()
    return SILVAGraph(ends, matrix.shape[0], torch.from_numpy(entries.data).float())


class _ArraysOnly(pickle.Unpickler):
    """Refuses a pickle that names anything but arrays and lists."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _PLANETOID_NAMES:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)


def _layout(task: str) -> tuple[str, str, str, list[str]]:
    """The loader, the set's name, its raw folder, and the files that the loader would download."""
    if task in ("cora", "citeseer"):
        name = {"cora": "Cora", "citeseer": "CiteSeer"}[task]
        files = [f"ind.{task}.{part}" for part in (*_PLANETOID_PARTS, "test.index")]
        return "Planetoid", name, f"{name}/raw", files
    files = ["out1_node_feature_label.txt", "out1_graph_edges.txt"]
    files += [f"{task}_split_0.6_0.2_{split}.npz" for split in range(10)]
    if task == "chameleon":
        return "WikipediaNetwork", task, f"{task}/geom_gcn/raw", files
    return "WebKB", task, f"{task}/raw", files


def check_downloaded(root: Path, loader: str, name: str, folder: str, files: list[str]) -> None:
    """Say how to download the data set, if one of its `files` is not in `root / folder`."""
    if missing := [file for file in files if not (root / folder / file).is_file()]:
        raise TaskError(
            f"--data must be a PyTorch Geometric root that holds {folder}; {root / folder / missing[0]} is "
            f"missing. To download it, call torch_geometric.datasets.{loader}(root, {name!r})."
        )


def load_graph(root: Path | None, task: str) -> Any:
    """The task's graph, as a `torch_geometric.data.Data`.

    The loader sees only a private copy of the raw files, so it has nothing to fetch, and neither writes
    nor trusts a `processed` folder.
    """
    assert root is not None
    loader, name, folder, files = _layout(task)
    check_downloaded(root, loader, name, folder, files)
    with tempfile.TemporaryDirectory() as copy, warnings.catch_warnings(action="ignore"):
        from torch_geometric import datasets

        class Quiet(getattr(datasets, loader)):  # type: ignore[misc]
            log = property(lambda _: False, lambda *_: None)

        Path(copy, folder).mkdir(parents=True)
        copies = [shutil.copyfile(root / folder / file, Path(copy, folder, file)) for file in files]
        try:
            for path in copies[: len(_PLANETOID_PARTS)] if loader == "Planetoid" else ():
                with path.open("rb") as stream:
                    _ArraysOnly(stream, encoding="latin1").load()
            graph = Quiet(copy, name)[0]
            graph.validate()
        except Exception as error:  # The parsers fail in many ways, and all mean the same.
            raise TaskError(f"{root / folder} does not hold the raw files of {name}: {error}") from error
    return graph
