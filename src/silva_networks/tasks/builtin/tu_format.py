"""The TU format for collections of graphs (Morris et al., 2020): text files named NAME_PART.txt."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.sparse

from ..catalog import TaskError

_INDICATOR = "graph_indicator.txt"
_NODE_PARTS = ("node_labels", "node_attributes")
_GRAPH_PARTS = ("graph_labels", "graph_attributes")
_EDGE_PARTS = ("edge_labels", "edge_attributes")


@dataclass
class TUData:
    """A collection of graphs, with nodes and graphs counted from 0.

    Attributes:
        graph_of_node: Shaped (nodes,).
        adjacency: Has a 1 at [source, target] for each edge. Self-loops are dropped.
        parts: The labels and attributes of nodes and graphs that have a file, each shaped (rows, columns).
        unread: The files that describe edges, which the models cannot use.
    """

    graph_of_node: np.ndarray
    adjacency: scipy.sparse.csr_array
    parts: dict[str, np.ndarray]
    unread: list[str]


def read_tu(folder: Path) -> TUData:
    """The one collection in `folder` or in its `raw` folder, whatever its NAME."""
    indicator = _find_indicator(folder)

    def file_of(part: str) -> Path:
        return indicator.with_name(f"{indicator.name.removesuffix(_INDICATOR)}{part}.txt")

    graph_of_node = _read_positions(indicator, "one graph", columns=1)[:, 0]
    graphs = np.unique(graph_of_node)
    if (skipped := graphs != np.arange(len(graphs))).any():
        raise TaskError(
            f"{indicator} gives no node to graph {skipped.argmax() + 1}. Number the graphs 1, 2, 3, …"
        )
    parts = {}
    for names, count, noun in (
        (_NODE_PARTS, len(graph_of_node), "nodes"),
        (_GRAPH_PARTS, len(graphs), "graphs"),
    ):
        for part in (part for part in names if file_of(part).exists()):
            parts[part] = _read_numbers(file_of(part))
            if len(parts[part]) != count:
                raise TaskError(
                    f"{file_of(part)} must have a line for each of the {count:,} {noun} in {indicator.name}; "
                    f"it has {len(parts[part]):,}."
                )
    unread = [file_of(part).name for part in _EDGE_PARTS if file_of(part).exists()]
    return TUData(graph_of_node, _read_adjacency(file_of("A"), graph_of_node), parts, unread)


def _find_indicator(folder: Path) -> Path:
    for place in (folder, folder / "raw"):
        # macOS leaves a hidden copy named ._NAME beside each file of an archive.
        found = sorted(path for path in place.glob(f"*{_INDICATOR}") if not path.name.startswith("."))
        if len(found) > 1:
            raise TaskError(
                f"{place} has both {found[0].name} and {found[1].name}. Give each its own folder."
            )
        if found:
            return found[0]
    below = [path.parent for pattern in ("*", "*/raw") for path in folder.glob(f"{pattern}/*{_INDICATOR}")]
    advice = f"Did you mean {min(below)}?" if below else "For tables, give the node table itself."
    raise TaskError(
        f"{folder} is not in the TU format: neither it nor raw/ has a NAME_{_INDICATOR}. {advice}"
    )


def _read_numbers(path: Path) -> np.ndarray:
    if not path.is_file():
        raise TaskError(f"The TU format needs {path}, which is missing.")
    try:
        lines = path.read_text("utf-8-sig").rstrip().splitlines()
        if not lines:
            raise TaskError(f"{path} is empty.")
        return np.loadtxt(filter(str.strip, lines), delimiter=",", comments=None, ndmin=2)
    except ValueError as error:
        problem = str(error).partition(";")[0].rstrip(".")  # The rest is advice on NumPy's arguments.
        raise TaskError(
            f"{path} must be UTF-8 text of numbers between commas, with no header: {problem}."
        ) from error


def _read_positions(path: Path, what: str, columns: int) -> np.ndarray:
    """Whole numbers that count from 1 in the file, and from 0 in the result."""
    numbers = _read_numbers(path)
    if numbers.shape[1] != columns:
        raise TaskError(f"{path} must name {what} on each line; it has {numbers.shape[1]} numbers on each.")
    if (wrong := ~((numbers >= 1) & (numbers < 2**53) & (numbers == numbers.round()))).any():
        raise TaskError(
            f"{path} must name {what} on each line, by whole numbers that count from 1; "
            f"line {wrong.any(1).argmax() + 1} has {numbers[wrong][0]:g}."
        )
    return numbers.astype(np.int64) - 1


def _read_adjacency(path: Path, graph_of_node: np.ndarray) -> scipy.sparse.csr_array:
    count = len(graph_of_node)
    edges = _read_positions(path, "two nodes", columns=2)
    if (beyond := (edges >= count).any(1)).any():
        raise TaskError(
            f"Line {beyond.argmax() + 1} of {path} names node {edges[beyond][0].max() + 1}, but the "
            f"{_INDICATOR} beside it has {count:,} nodes."
        )
    graphs = graph_of_node[edges] + 1
    if (crossing := graphs[:, 0] != graphs[:, 1]).any():
        first, second = graphs[crossing][0]
        raise TaskError(
            f"Line {crossing.argmax() + 1} of {path} joins graph {first} to graph {second}. Number the nodes "
            f"through all graphs, as the lines of {_INDICATOR}."
        )
    edges = edges[edges[:, 0] != edges[:, 1]]
    adjacency = scipy.sparse.csr_array((np.ones(len(edges)), tuple(edges.T)), shape=(count, count))
    adjacency.data[:] = 1  # Repeated edges were added up.
    return adjacency
