"""Read a user's collection of graphs: a folder in the TU format, or a node table and an edge list."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..builtin.tu_format import read_tu
from ..catalog import TaskError
from ..reports.results import WARNING
from .cells import Column, Table, counted, fold, listed
from .edges import EdgeList, check_filled, find_ids, join, node_names, read_edges, row_names
from .options import DataOptions
from .reading import read_table

_GRAPH_NAME = re.compile(r"(graph|molecule|mol)[ _]?(id|idx|index|name)?")
_TU_GRAPH = "graph"


@dataclass
class Collection:
    """Graphs, before anything is known of their targets.

    Attributes:
        nodes: A row for each node.
        graphs: The column of `nodes` that names each node's graph.
        ids: The column that names the nodes, if there is one.
        edges: Between the rows of `nodes`.
        tu_targets: For a TU folder, a table of the graphs' own labels and attributes.
    """

    nodes: Table
    graphs: Column
    ids: Column | None
    edges: EdgeList
    notes: list[str]
    tu_targets: Table | None = None

    def __post_init__(self) -> None:
        self.graph_of_node, names = pd.factorize(row_names(self.graphs))
        self.names = list(names)


def is_folder(source: Any) -> bool:
    """Whether `source`, a path or a data frame, must be in the TU format."""
    return isinstance(source, Path) and source.is_dir()


def read_folder(folder: Path, options: DataOptions) -> Collection:
    """Each file's columns are named after it, as `node_label`, or `node_attribute_1` if there are several."""
    for flag in ("edges", "graph", "id"):
        if getattr(options, flag) is not None:
            raise TaskError(
                f"A folder in the TU format brings its own edges and numbering; leave out --{flag}."
            )
    data = read_tu(folder)

    def table(graphs: np.ndarray, prefix: str) -> Table:
        frame = pd.DataFrame({_TU_GRAPH: graphs + 1})
        for part, values in data.parts.items():
            if part.startswith(prefix):
                name = part.removesuffix("s")
                names = (
                    [name] if values.shape[1] == 1 else [f"{name}_{n + 1}" for n in range(values.shape[1])]
                )
                frame = frame.join(pd.DataFrame(values, columns=names))
        columns = read_table(frame, DataOptions(), ()).columns
        return Table(str(folder), [replace(column, source=str(folder)) for column in columns])

    nodes = table(data.graph_of_node, "node")
    targets = table(np.unique(data.graph_of_node), "graph")
    edges = EdgeList([str(row + 1) for row in range(len(nodes))], np.stack(data.adjacency.nonzero()), None)
    notes = [f"Read {counted(len(targets), 'graph')} with {counted(len(nodes), 'node')} from {folder}."]
    if data.unread:
        notes.append(f"Left out {listed(data.unread)}: the models take no features of edges.")
    return Collection(nodes, nodes[_TU_GRAPH], None, edges, notes, targets)


def find_graphs(nodes: Table, targets: Table) -> Column:
    """The node table's column that is named like a graph's, or else the one that `targets` has too."""
    named = [column for column in nodes.columns if _GRAPH_NAME.fullmatch(fold(column.name))]
    shared = [column for column in named or nodes.columns if column.name and targets.find(column.name)]
    if len(candidates := shared or named) != 1:
        raise TaskError(
            f"Give --graph: the column of {nodes.source} and of {targets.source} that names each graph. The "
            f"first has {listed(c.name for c in nodes.columns)}, and the second "
            f"{listed(c.name for c in targets.columns)}."
        )
    return candidates[0]


def link_nodes(nodes: Table, graphs: Column, options: DataOptions, find_id: bool) -> Collection:
    """Join `options.edges` to the node table. If they have the column `graphs` too, each graph may have its
    own names for its nodes.

    Args:
        find_id: Whether to look for the column that names the nodes, if `options.id` is None.
    """
    if options.edges is None:
        raise TaskError(
            "Give --edges with a node table: a table of sources, targets and optional weights. Or give a "
            "folder in the TU format in place of the table."
        )
    check_filled(graphs, "a graph")
    edges, notes = read_edges(options.edges, nodes, options, graphs.name)
    within = graphs if edges.within_graphs else None
    ids = None if options.id is None else nodes[options.id]
    if ids is None and find_id:
        ids = find_ids(nodes, edges, [graphs], within)
    advice = (
        "" if within else f" If each graph numbers its own nodes, give the edges a column {graphs.name!r}."
    )
    try:
        edges, graph_notes = join(node_names(nodes, ids, edges, within), edges)
        notes += [note for note in graph_notes if note.startswith(WARNING)]
        collection = Collection(nodes, graphs, ids, edges, [*nodes.notes, *notes])
        _check_edges(collection)
    except TaskError as error:
        raise TaskError(f"{error}{advice}") from error
    naming = f"named by column {ids.name!r}" if ids else "counted in the order of their rows"
    collection.notes.append(
        f"Column {graphs.name!r} names {counted(len(collection.names), 'graph')}. Nodes are {naming}."
    )
    return collection


def _check_edges(collection: Collection) -> None:
    edges = collection.edges
    if unknown := edges.names[len(collection.nodes) :]:
        raise TaskError(
            f"The edges name {listed(unknown, 3)}, which {collection.nodes.source} has no row for."
        )
    graphs = collection.graph_of_node[edges.ends]
    if (crossing := graphs[0] != graphs[1]).any():
        source, target = (edges.names[end] for end in edges.ends[:, crossing.argmax()])
        first, second = (collection.names[graph] for graph in graphs[:, crossing.argmax()])
        raise TaskError(f"The edge from {source!r} to {target!r} joins graph {first!r} to graph {second!r}.")
    linked = len(np.unique(graphs))
    linkable = np.count_nonzero(np.bincount(collection.graph_of_node) > 1)
    if not edges.within_graphs and 2 * linked < linkable:
        raise TaskError(f"The edges touch only {linked:,} of the {len(collection.names):,} graphs.")
