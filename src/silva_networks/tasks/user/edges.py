"""An edge list, joined to a node table by the nodes' names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

from ...operators.graph import SILVAGraph
from ..builtin.graph_data import graph_of
from ..catalog import TaskError
from ..reports.results import WARNING
from .cells import Column, Table, fold, listed
from .kinds import as_quantities
from .layout import Rows, is_number, looks_like_header
from .options import DataOptions
from .reading import read_table
from .values import Reader, spelling

_SOURCES = ("source", "src", "src_id", "from", "fromnodeid")
_TARGETS = ("target", "dst", "dst_id", "to", "destination", "tonodeid")
_WEIGHTS = ("weight", "weights", "edge_weight", "w")
_NOT_A_WEIGHT = re.compile(r"time|date|year|type|kind|label|graph|^mol|(^|[\W_])id$")
_EDGE_NUMBER = re.compile(r"(edge|bond|link)[\W_]?(id|idx|index|no|number)|index|unnamed: 0")
_REMOTENESS = re.compile(r"dist|length|cost")


@dataclass
class EdgeList:
    """Edges as they were listed.

    Attributes:
        names: Those of the nodes. Once joined to a table, its rows come first.
        ends: Positions in `names`, shaped (2, edges), with sources first.
        within_graphs: Whether each name starts with that of its graph, as `row_names` joins them.
    """

    names: list[str]
    ends: np.ndarray
    weights: np.ndarray | None
    within_graphs: bool = False

    def matrix(self, directed: bool) -> scipy.sparse.csr_array:
        """Repeated edges add their weights. An undirected edge may be listed in either direction or both."""
        weights = np.ones(self.ends.shape[1]) if self.weights is None else self.weights
        matrix = scipy.sparse.csr_array((weights, tuple(self.ends)), shape=(len(self.names),) * 2)
        if self.weights is None:
            matrix.data[:] = 1
        return matrix if directed else matrix.maximum(matrix.T)

    def mean_weight(self, directed: bool) -> float:
        """Models divide the weights by this, so that their unit does not matter."""
        return 1.0 if self.weights is None else float(self.matrix(directed).data.mean())

    def graph(self, directed: bool, weight_scale: float) -> SILVAGraph:
        """The graph, with its weights divided by `weight_scale`."""
        return graph_of(self.matrix(directed) / weight_scale)

    def check_weighted(self, expected: bool) -> None:
        """New edges must have weights exactly if those in training had."""
        if (self.weights is not None) != expected:
            had = "weights" if expected else "no weights"
            raise TaskError(f"The run was trained on edges with {had}, and these must have {had} too.")


def read_edges(
    source: Path | pd.DataFrame, nodes: Table, options: DataOptions, graph_name: str | None = None
) -> tuple[EdgeList, list[str]]:
    """The edges, and notes for the user.

    Args:
        nodes: The node table, which helps to tell a header from a first edge.
        graph_name: In a collection of graphs, the column that may say which graph an edge is in.
    """

    def is_header(row: Sequence[str], below: Rows) -> bool:
        ends = [cell for cell in row if cell][:2]
        if len(row) > 2 and ends == ["0", "1"] and not row[0]:  # As pandas writes a frame without names.
            return True
        if any(map(is_number, ends)) or any(cell in other[:3] for cell in ends for other in below):
            return False
        named = any(column.texts.index(cell).as_py() >= 0 for cell in ends for column in _unique(nodes))
        return not named and looks_like_header(row, below)

    table = read_table(source, DataOptions(encoding=options.encoding), (*_SOURCES, *_TARGETS), is_header)
    columns = [column for column in table.columns if column.name and column.texts[:2].to_pylist() != [""]]
    graphs = table.find(graph_name) if graph_name else None
    columns = [column for column in columns if column is not graphs]
    if len(columns) > 2:
        numbers = [column for column in _unique(table, graphs) if _EDGE_NUMBER.fullmatch(fold(column.name))]
        columns = [column for column in columns if column not in numbers]
    first, second = _ends(table, columns, len(nodes))
    for column in (first, second):
        check_filled(column, "a node")
    positions, names = pd.factorize(np.concatenate((row_names(first, graphs), row_names(second, graphs))))
    others = [column for column in columns if column is not first and column is not second]
    weight, weights = _weights(Reader(table, options), others)
    notes = [*table.notes, f"Edges run from column {first.name!r} to {second.name!r}"]
    notes[-1] += f", weighted by {weight.name!r}." if weight else ", unweighted."
    if unused := [column.name for column in others if column is not weight]:
        notes.append(f"Left out the edges' {listed(unused)}. A column named 'weight' would be used.")
    if weight and _REMOTENESS.search(fold(weight.name)):
        notes.append(
            f"{WARNING}A larger {weight.name!r} counts as a stronger link. If it means a weaker one, remove "
            "the column or replace it with its inverse."
        )
    return EdgeList(list(names), positions.reshape(2, -1), weights, graphs is not None), notes


def _ends(table: Table, columns: Sequence[Column], nodes: int) -> tuple[Column, Column]:
    """The `columns` of sources and of targets: by their names, or else the first two if they can be ends."""
    sources, targets = ([c for c in columns if fold(c.name) in names] for names in (_SOURCES, _TARGETS))
    if sources and targets:
        return sources[0], targets[0]
    if len(columns) < 2:
        raise TaskError(
            f"{table.source} must have a column of sources and one of targets; it has one column."
        )
    if len(columns) >= nodes >= 10 and abs(len(table) - nodes) <= 1:
        raise TaskError(
            f"{table.source} has a row and a column for each node, like an adjacency matrix. Write a row for "
            "each edge, with the columns source, target and optionally weight."
        )
    if len(columns) > 2 and len(columns[0].texts) == len(table) > max(nodes, 10):
        raise columns[0].error(
            "never repeats, so it may number the edges and not name their sources. Name the columns of the "
            "edges' ends source and target."
        )
    return columns[0], columns[1]


def _unique(table: Table, graphs: Column | None = None) -> list[Column]:
    """The columns that might name the nodes. One with a few repeats counts, so that they get reported."""

    def distinct(column: Column) -> int:
        if graphs is None:
            return len(column.texts)
        return len(pd.unique(graphs.codes.astype(np.int64) * len(column.texts) + column.codes))

    return [column for column in table.columns if distinct(column) > 0.9 * len(table)]


def row_names(column: Column, graphs: Column | None = None) -> np.ndarray:
    """Each row's cell as a name. With `graphs`, the name of the row's graph comes first."""
    names = np.array([spelling(text) for text in column.texts.to_pylist()], object)[column.codes]
    return _within(graphs, names)


def _within(graphs: Column | None, names: np.ndarray) -> np.ndarray:
    return names if graphs is None else row_names(graphs) + ": " + names


def check_filled(column: Column, what: str) -> None:
    """Refuse an empty cell in a column that names `what`."""
    if (index := column.texts.index("").as_py()) >= 0:
        raise column.error(
            f"must name {what} in every row; row {column.rows[column.codes == index][0]} is empty."
        )


def unique_names(column: Column, noun: str, graphs: Column | None = None) -> list[str]:
    """`row_names`, where each row must name another `noun`."""
    check_filled(column, f"a {noun}")
    names = row_names(column, graphs)
    if (repeated := pd.Index(names).duplicated()).any():
        name = names[repeated][0]
        rows = column.rows[names == name]
        raise column.error(f"names {name!r} in rows {rows[0]} and {rows[1]}. Give each {noun} one row.")
    return list(names)


def _weights(reader: Reader, others: list[Column]) -> tuple[Column | None, np.ndarray | None]:
    column = next((column for column in others if fold(column.name) in _WEIGHTS), None)
    if column is None and len(others) == 1 and not _NOT_A_WEIGHT.search(fold(others[0].name)):
        column = others[0] if reader.numeric(others[0]).mean() >= 0.5 else None
    if column is None:
        return None, None
    numbers = reader.numbers(column)
    weights = as_quantities(column, "number", numbers).values
    if (wrong := ~(numbers.values >= 0)).any() or not weights.any():
        raise column.error(
            f"must weigh each edge by a number from 0 up, not all 0; it has {column.example(wrong)}."
        )
    return column, weights


def find_ids(
    table: Table, edges: EdgeList, others: Sequence[Column], graphs: Column | None = None
) -> Column | None:
    """The column, not among `others`, that names the most of the edges' nodes. None if they count rows."""
    wanted = set(map(_loosely, edges.names))
    candidates = [column for column in _unique(table, graphs) if all(column is not c for c in others)]
    found = [(len(wanted.intersection(map(_loosely, row_names(c, graphs)))), c) for c in candidates]
    count, column = max(found, key=lambda pair: (pair[0], bool(pair[1].name)), default=(0, None))
    return column if 2 * count > min(len(wanted), len(table)) else None


def node_names(table: Table, ids: Column | None, edges: EdgeList, graphs: Column | None = None) -> list[str]:
    """The name of each row's node: its `ids`, or else its number in the table or in its graph."""
    if ids is not None:
        return unique_names(ids, "node", graphs)
    countings = [np.arange(len(table))]
    if graphs is not None and len(graphs.texts) > 1:
        countings.append(pd.Series(graphs.codes).groupby(graphs.codes).cumcount().to_numpy())
    candidates = [
        _within(graphs, (numbers + first).astype(str).astype(object))
        for numbers in countings
        for first in (0, 1)
    ]
    fitting = [names for names in candidates if set(names).issuperset(edges.names)]
    if len(fitting) != 1:
        problem = "may count its rows from 0 or from 1" if fitting else "are in none of its columns"
        raise TaskError(
            f"The edges' nodes, {listed(edges.names, 3)}, do not match {table.source}: they {problem}. "
            "Give the table a column of node names, and name it with --id."
        )
    return list(fitting[0])


def _loosely(name: str) -> str:
    """A name as it survives a spreadsheet: without letter case or leading zeros."""
    return fold(name).lstrip("0")


def locate(names: list[str], wanted: list[str]) -> np.ndarray:
    """The position of each `wanted` node in `names`, or -1."""
    positions = pd.Index(names).get_indexer(wanted)
    if (unmatched := np.flatnonzero(positions < 0)).size:
        folded = {fold(name): row for row, name in enumerate(names)}
        if len(folded) == len(names):  # Else letter case tells nodes apart.
            positions[unmatched] = [folded.get(fold(wanted[i]), -1) for i in unmatched]
    return positions


def join(names: list[str], edges: EdgeList) -> tuple[EdgeList, list[str]]:
    """The edges among the table's nodes `names`, followed by any that only the edges mention."""
    positions = locate(names, edges.names)
    extra = [name for name, position in zip(edges.names, positions, strict=True) if position < 0]
    alone = np.setdiff1d(np.arange(len(names)), positions)
    similar = {_loosely(names[row]): names[row] for row in alone}
    if twin := next((name for name in extra if _loosely(name) in similar), None):
        raise TaskError(
            f"The edge list has a node {twin!r} where the table has {similar[_loosely(twin)]!r}. Write the "
            "names alike; a spreadsheet drops leading zeros unless the column is text."
        )
    if len(alone) == len(names):
        raise TaskError(
            f"No edge touches a node of the table: the edges have {listed(edges.names, 3)}, and the table "
            f"{listed(names, 3)}. --id must name the column that the edges refer to."
        )
    positions[positions < 0] = len(names) + np.arange(len(extra))
    notes = [f"There are {len(names) + len(extra):,} nodes, {len(alone) or 'none'} of them without an edge."]
    if 2 * len(alone) > len(names) >= 10:
        notes[0] = f"{WARNING}{notes[0]} Check that the edge list is whole."
    if extra:
        notes.append(f"Only in the edge list, and so without features: {listed(extra, 3)}.")
    return EdgeList([*names, *extra], positions[edges.ends], edges.weights, edges.within_graphs), notes
