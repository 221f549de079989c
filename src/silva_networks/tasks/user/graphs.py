"""Predict a class or a number for each graph of a user's collection, such as molecules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...operators.graph import SILVAGraph
from ..builtin import whole_graphs
from ..builtin.whole_graphs import GraphNetwork, GraphSet, SumInjected
from ..catalog import Request, TaskError
from ..run.constructor import rebuild_family
from ..run.experiment import Experiment, Metrics
from .cells import Column, Table, counted, fold, listed
from .checks import far_value_warnings, unmatched_marks
from .collection import Collection, find_graphs, is_folder, link_nodes, read_folder
from .edges import locate, unique_names
from .examples import Examples, fit_inputs, make_examples, read_inputs, wanted_names
from .features import Feature, Inputs, encode, parse_features
from .kinds import Parsed
from .options import DataOptions
from .reading import read_table
from .scoring import TargetObjective, baselines, beside_truth, class_scores, picture
from .splits import RULES, copy_warnings, row_hashes
from .stored import PREDICTOR, TEST_PREDICTIONS, csv_text, predictor_bytes
from .target import Target
from .values import Reader

_REFINEMENTS = 8  # Of a graph's hash: how many edges away a node still sees.


class GraphModel(nn.Module):
    """A `GraphNetwork` on the columns of a node table."""

    def __init__(self, features: Sequence[Feature], target: Target, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.inputs = Inputs(features)
        with torch.no_grad():  # Atom types are often the only input, so they start as large as one-hot rows.
            for embedding in self.inputs.parameters():
                embedding.copy_(F.normalize(embedding))
        self.network = GraphNetwork(self.inputs.width, layers, target.width, 0.3 if target.classes else 0.0)

    def forward(self, numbers: Tensor, codes: Tensor, graph: SILVAGraph, batch: Tensor) -> Tensor:
        """Each graph's class scores or standardised value, from a batch of `GraphSet.collate`."""
        return self.network(self.inputs(numbers, codes), graph, batch)


def _graph_set(
    collection: Collection,
    features: Sequence[Feature],
    columns: Sequence[Parsed],
    directed: bool,
    scale: float,
) -> GraphSet:
    adjacency = collection.edges.matrix(directed) / scale
    return GraphSet(collection.graph_of_node, adjacency, *encode(features, columns, len(collection.nodes)))


@torch.no_grad()
def _outputs(model: nn.Module, graph_set: GraphSet, graphs: Tensor) -> Tensor:
    return torch.cat([model(*batch) for batch in graph_set.evaluation_batches(graphs)])


def _with_names(predictions: pd.DataFrame, column: str, names: Any) -> pd.DataFrame:
    predictions.insert(0, column, names, allow_duplicates=True)
    return predictions


def _read(source: Path, options: DataOptions) -> tuple[Collection, Table, DataOptions]:
    """The graphs, the table of their targets, and `options` with a TU folder's defaults."""
    targets = None
    if options.targets is not None:
        targets = read_table(options.targets, DataOptions(encoding=options.encoding), wanted_names(options))
    if is_folder(source):
        collection = read_folder(source, options)
        labels = [column.name for column in collection.nodes.columns if column.name.startswith("node_label")]
        options = replace(options, categorical=(*options.categorical, *labels))
        if targets is not None:
            return collection, targets, options
        assert collection.tu_targets is not None
        return collection, collection.tu_targets, _with_tu_target(collection.tu_targets, options)
    if targets is None:
        raise TaskError(
            "With a node table, give --edges, and --targets: a table with a row for each graph. Or give a "
            "folder in the TU format as --data."
        )
    nodes = read_table(
        source, options, [options.graph] if options.graph else [c.name for c in targets.columns]
    )
    graphs = nodes[options.graph] if options.graph else find_graphs(nodes, targets)
    return link_nodes(nodes, graphs, options, find_id=True), targets, options


def _with_tu_target(targets: Table, options: DataOptions) -> DataOptions:
    """By default the graphs' label, or else their only attribute. Whole labels are classes."""
    names = [column.name for column in targets.columns[1:]]
    if not names:
        raise TaskError(
            f"{targets.source} has neither NAME_graph_labels.txt nor NAME_graph_attributes.txt. Add one, or "
            "give a table of targets as --targets."
        )
    if options.target is None and len(names) > 1 and names[0] != "graph_label":
        raise TaskError(f"Give --target: one of {listed(names, 20)}.")
    column = targets[options.target or names[0]]
    whole = all(text.lstrip("-").isdigit() for text in column.texts.to_pylist() if text)
    kind: Any = "classification" if whole and column.name.startswith("graph_label") else "regression"
    return replace(options, target=column.name, kind=options.kind or kind)


def _graph_examples(targets: Table, names: Column, options: DataOptions) -> Examples:
    """The targets and their split. The table's other columns are no inputs: they may be further targets."""
    answers = targets[wanted_names(options)[0]]
    parts = None if fold(options.split or "random") in RULES else targets[options.split or ""]
    used = (names, answers, parts)
    table = Table(
        targets.source, [column for column in targets.columns if column in used], notes=targets.notes
    )
    exact = tuple(name for name in options.categorical if table.find(name) is answers)
    examples = make_examples(table, replace(options, categorical=exact, keep=(), drop=()), names, linked=True)
    if unused := [column.name for column in targets.columns if column not in used]:
        examples.notes.append(f"Left out the graphs' {listed(unused)}: only columns of nodes are inputs.")
    return examples


def _match_graphs(collection: Collection, names: Column) -> np.ndarray:
    """For each row of the targets, its graph's position in the collection."""
    wanted = unique_names(names, "graph")
    positions = locate(collection.names, wanted)
    unmatched = (positions < 0) | pd.Index(positions).duplicated()
    if unmatched.any():
        raise names.error(
            f"names {listed(np.array(wanted)[unmatched].tolist(), 3)}, which no node belongs to. The graphs "
            f"of {collection.nodes.source} are {listed(collection.names, 3)}."
        )
    return positions


def _add_node_inputs(
    examples: Examples, collection: Collection, positions: np.ndarray, options: DataOptions
) -> Examples:
    """`examples`, with the node table's columns as their features. These are fitted on training graphs."""
    nodes = collection.nodes
    of_nodes = tuple(name for name in options.categorical if nodes.find(name) or name != options.target)
    reader = Reader(nodes, replace(options, categorical=of_nodes))
    values = np.full(len(collection.names), np.nan)
    values[positions] = examples.values
    train = np.flatnonzero(np.isin(collection.graph_of_node, positions[examples.split.train]))
    candidates, left_out = read_inputs(reader, {}, (collection.ids, collection.graphs))
    features, columns, notes = fit_inputs(
        reader, candidates, left_out, examples.target, values[collection.graph_of_node], train, train
    )
    # A `--missing` mark that the targets lack may be the node table's.
    found = set(unmatched_marks(examples.reader)) - set(unmatched_marks(reader))
    notes = [*(note for note in examples.notes if note not in found), *notes, *far_value_warnings(columns)]
    return replace(
        examples, reader=reader, features=features, columns=columns, left_out=left_out, notes=notes
    )


def _identities(collection: Collection, columns: Sequence[Parsed], directed: bool) -> np.ndarray:
    """A Weisfeiler-Lehman hash of each graph: the same for copies, however their nodes are numbered."""
    sources, targets = collection.edges.matrix(directed).nonzero()
    hashes = partial(pd.util.hash_array, categorize=False)
    colours = row_hashes(np.ones(len(collection.nodes)), columns)
    for _ in range(_REFINEMENTS):
        sums = hashes(colours)  # Hashed again, so that a node does not count as its own neighbour.
        np.add.at(sums, targets, colours[sources])
        colours = hashes(sums)
    identities = np.zeros(len(collection.names), np.uint64)
    np.add.at(identities, collection.graph_of_node, colours)
    return identities


def graphs(request: Request) -> Iterator[Experiment]:
    """The experiment of `silva train graphs`."""
    assert request.data is not None
    collection, targets, options = _read(request.data, request.options)
    names = targets[collection.graphs.name]
    positions = _match_graphs(collection, names)
    graph_examples = _graph_examples(targets, names, options)
    examples = _add_node_inputs(graph_examples, collection, positions, options)
    target = examples.target
    weight_scale = collection.edges.mean_weight(options.directed)
    graph_set = _graph_set(collection, examples.features, examples.columns, options.directed, weight_scale)
    train, validation, test = (
        (torch.from_numpy(positions[rows]), target.tensor(examples.values[rows])) for rows in examples.split
    )
    network = partial(GraphModel, examples.features, target)
    layers, constructor = whole_graphs.equilibrium_layers(request)
    test_outputs = partial(_outputs, graph_set=graph_set, graphs=test[0])

    def extra_metrics(model: nn.Module) -> Metrics:
        metrics = class_scores(target, examples.values[examples.split.test], test_outputs(model))
        return (
            metrics
            | baselines(graph_examples, *encode([], [], 0))
            | whole_graphs.gin_baseline(experiment, network)
        )

    def files(model: nn.Module) -> dict[str, bytes]:
        tested = np.take(collection.names, test[0].numpy())
        predictions = _with_names(target.frame(test_outputs(model)), collection.graphs.name, tested)
        return {
            PREDICTOR: predictor_bytes(
                **examples.stored(),
                graph=collection.graphs.name,
                id=collection.ids.name if collection.ids else None,
                directed=options.directed,
                weighted=collection.edges.weights is not None,
                weight_scale=weight_scale,
            ),
            f"{TEST_PREDICTIONS}.csv": csv_text(beside_truth(examples, predictions)).encode(),
        }

    flow = "from source to target" if options.directed else "both ways (--directed overrides)"
    notes = [*collection.notes, f"Messages pass {flow}.", *examples.notes]
    identities = _identities(collection, examples.columns, options.directed)[positions]
    identities ^= pd.util.hash_array(examples.values)
    notes += copy_warnings(examples.split, identities, "graph", tolerated=0.25)  # Small ones recur by nature.
    if unlisted := len(collection.names) - len(positions):
        notes.append(f"No row of targets for {counted(unlisted, 'graph')}: neither learnt nor scored.")
    experiment = Experiment(
        network([SumInjected(layer) for layer in layers]),
        constructor,
        TargetObjective(target),
        whole_graphs.default_recipe(len(examples.split.train)),
        graph_set.training_batches(*train),
        graph_set.evaluation_batches(*validation),
        graph_set.evaluation_batches(*test),
        examples.description() | {"graphs": len(collection.names), "directed": options.directed},
        extra_metrics=extra_metrics,
        files=files,
        pictures=lambda model: picture(examples, test_outputs(model)),
        notes=notes,
    )
    yield experiment


class Predictor:
    """A finished run of `graphs`."""

    def __init__(self, stored: dict[str, Any], constructor: dict[str, Any], folder: Path) -> None:
        self.stored = stored
        self.target = Target(**stored["target"])
        self.features = [Feature(**fields) for fields in stored["features"]]
        layers = [SumInjected(rebuild_family(constructor)) for _ in range(whole_graphs.LAYERS)]
        self.model = GraphModel(self.features, self.target, layers)

    def __call__(self, data: Any, options: DataOptions, tell: Callable[[str], None]) -> pd.DataFrame:
        stored = self.stored
        if is_folder(data):
            collection = read_folder(data, options)
        else:
            nodes = read_table(data, options, [stored["graph"], *(f.name for f in self.features)])
            collection = link_nodes(
                nodes, nodes[stored["graph"]], replace(options, id=stored["id"]), find_id=False
            )
        collection.edges.check_weighted(stored["weighted"])
        for note in collection.notes:
            tell(note)
        columns = parse_features(self.features, Reader(collection.nodes, options, stored["habits"]), tell)
        graph_set = _graph_set(collection, self.features, columns, stored["directed"], stored["weight_scale"])
        outputs = _outputs(self.model, graph_set, torch.arange(len(collection.names)))
        return _with_names(self.target.frame(outputs), stored["graph"], collection.names)
