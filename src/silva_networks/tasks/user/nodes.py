"""Predict a column of a node table from each node's features, its neighbours' and their known targets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
import torch
from torch import nn

from ...solvers.config import SolverConfig
from ..catalog import Request, TaskError
from ..run.constructor import build_family, rebuild_family
from ..run.experiment import Experiment, Metrics
from . import node_training
from .cells import listed
from .edges import EdgeList, find_ids, join, locate, node_names, read_edges
from .examples import Examples, make_examples, wanted_names
from .features import Feature, Inputs, encode, parse_features
from .node_model import NodeInputs, NodeModel, bare_parts, upgrade_weights
from .options import DataOptions
from .reading import read_table
from .scoring import baselines, beside_truth, class_scores, picture
from .stored import PREDICTOR, TEST_PREDICTIONS, csv_text, predictor_bytes
from .target import Target
from .values import Reader
from .votes import neighbours_baseline

GRAPH = "graph.safetensors"
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {"eignn": {"gamma": 0.9}, "mignn": {"margin": 0.9}}


def _with_names(predictions: pd.DataFrame, id_name: str | None, names: Any) -> pd.DataFrame:
    predictions.insert(0, id_name or "node", names, allow_duplicates=True)
    return predictions


def _read(source: Path, options: DataOptions) -> tuple[Examples, EdgeList, str | None, list[str]]:
    """The node table, its edges, the column that names the nodes, and notes for the user."""
    if options.edges is None:
        raise TaskError("Give --edges: a table of sources, targets and optional weights.")
    wanted = wanted_names(options)
    table = read_table(source, options, wanted)
    edges, edge_notes = read_edges(options.edges, table, options)
    ids = find_ids(table, edges, [table[wanted[0]]]) if options.id is None else table[options.id]
    edges, graph_notes = join(node_names(table, ids, edges), edges)
    examples = make_examples(table, options, ids, linked=True)
    naming = f"named by column {ids.name!r}" if ids else f"the table's rows, counted from {edges.names[0]}"
    flow = "from source to target" if options.directed else "both ways (--directed overrides)"
    notes = [*examples.notes, *edge_notes, f"Nodes are {naming}, and messages pass {flow}.", *graph_notes]
    return examples, edges, ids.name if ids else None, notes


def nodes(request: Request) -> Iterator[Experiment]:
    """The task `nodes`."""
    assert request.data is not None
    options = request.options
    if options.directed and request.family == "mignn":
        raise TaskError("mignn has no guarantee on a directed graph. Choose another --family.")
    examples, edges, id_name, notes = _read(request.data, options)
    node_training.keep_words_sparse(examples)
    for feature, parsed in zip(examples.features, examples.columns, strict=True):
        if feature.bounds:  # Predicting for the run's own table must not warn of its held-out nodes.
            feature.bounds = [float(np.nanmin(parsed.values)), float(np.nanmax(parsed.values))]
    target = examples.target
    split = examples.split

    weight_scale = edges.mean_weight(options.directed)
    graph = edges.graph(options.directed, weight_scale)
    numbers, codes = encode(examples.features, examples.columns, graph.num_nodes)
    train, validation, test = (
        (torch.from_numpy(rows), target.tensor(examples.values[rows])) for rows in split
    )
    data = NodeInputs.of(numbers, codes, graph, *train, target)

    inputs = Inputs(examples.features)
    known = len(split.train)
    width = request.model.get("state_dim", node_training.default_width(target))
    equilibrium, constructor = build_family(
        request,
        in_dim=width,
        state_dim=width,
        out_dim=width,
        config=SolverConfig(backward_tol=1e-2),
        **bare_parts(request.family),
        **_FAMILY_DEFAULTS.get(request.family, {}),
    )
    test_outputs = torch.no_grad()(lambda model: model(data, test[0]))

    def extra_metrics(model: nn.Module) -> Metrics:
        metrics = class_scores(target, examples.values[split.test], test_outputs(model))
        metrics |= baselines(examples, numbers, codes, neighbours=neighbours_baseline(examples, graph))
        return metrics | node_training.gcn_baseline(experiment, examples, data)

    def files(model: nn.Module) -> dict[str, bytes]:
        predictions = _with_names(
            target.frame(test_outputs(model)), id_name, np.take(edges.names, split.test)
        )
        arrays = {"ends": edges.ends, "known": split.train, "answers": data.answers.numpy()}
        if edges.weights is not None:
            arrays["weights"] = edges.weights
        return {
            PREDICTOR: predictor_bytes(
                **examples.stored(),
                id=id_name,
                directed=options.directed,
                weight_scale=weight_scale,
                table_rows=len(examples.values),
                nodes=edges.names,
            ),
            GRAPH: safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in arrays.items()}),
            f"{TEST_PREDICTIONS}.csv": csv_text(beside_truth(examples, predictions)).encode(),
        }

    experiment = Experiment(
        NodeModel(inputs, target, equilibrium, node_training.default_input_dropout(inputs, known)),
        constructor,
        node_training.NodeObjective(
            target, node_training.default_consistency(inputs, known, graph.num_nodes)
        ),
        node_training.default_recipe(inputs, known),
        train=[(data, *validation)],  # The validation nodes fit only the mixture.
        validation=[(data, *validation)],
        test=[(data, *test)],
        data=examples.description()
        | {"edges": options.edges, "nodes": graph.num_nodes, "directed": options.directed},
        extra_metrics=extra_metrics,
        files=files,
        pictures=lambda model: picture(examples, test_outputs(model)),
        notes=notes,
    )
    yield experiment


class Predictor:
    """A finished run of `nodes`. It keeps its graph, and the targets of its training nodes."""

    def __init__(self, stored: dict[str, Any], constructor: dict[str, Any], folder: Path) -> None:
        self.stored = stored
        self.target = Target(**stored["target"])
        self.features = [Feature(**fields) for fields in stored["features"]]
        equilibrium = rebuild_family(constructor, **bare_parts(constructor["family"]))
        self.model = NodeModel(Inputs(self.features), self.target, equilibrium)
        self.model.register_load_state_dict_pre_hook(upgrade_weights)
        arrays = safetensors.numpy.load((folder / GRAPH).read_bytes())
        self.edges = EdgeList(stored["nodes"], arrays["ends"], arrays.get("weights"))
        self.known = arrays["known"]
        self.answers = arrays["answers"]

    @torch.no_grad()
    def __call__(self, data: Any, options: DataOptions, tell: Callable[[str], None]) -> pd.DataFrame:
        stored = self.stored
        id_name = stored["id"]
        table = read_table(data, options, [f.name for f in self.features] + [id_name or self.target.name])
        edges, notes = (
            (self.edges, []) if options.edges is None else read_edges(options.edges, table, options)
        )
        edges.check_weighted(self.edges.weights is not None)
        ids = None if id_name is None else table[id_name]
        edges, graph_notes = join(node_names(table, ids, edges), edges)
        positions = locate(edges.names, self.edges.names)  # Of the run's nodes in this graph, or -1.
        if options.edges is None:
            self._check_same_nodes(edges, positions, len(table))
        else:
            notes += graph_notes
        for note in (*table.notes, *notes):
            tell(note)
        columns = parse_features(self.features, Reader(table, options, stored["habits"]), tell)
        graph = edges.graph(stored["directed"], stored["weight_scale"])

        usable = positions[self.known] >= 0
        if options.edges is not None and not self._is_same_graph(edges, positions):
            if not self.features:
                raise TaskError(
                    "This run has no features, so it predicts only in the graph that it was trained on, "
                    "and these edges form another. Train on the new graph."
                )
            tell("This is another graph than the run's, so the targets of its training nodes are not used.")
            usable[:] = False
        known = torch.from_numpy(positions[self.known][usable])
        answers = torch.from_numpy(self.answers[usable])
        numbers, codes = encode(self.features, columns, graph.num_nodes)
        outputs = self.model(NodeInputs.of(numbers, codes, graph, known, answers, self.target))
        return _with_names(self.target.frame(outputs), id_name, edges.names)

    def _check_same_nodes(self, edges: EdgeList, positions: np.ndarray, rows: int) -> None:
        had_a_row = positions[: self.stored["table_rows"]]
        absent = [self.edges.names[i] for i in np.flatnonzero(had_a_row >= rows) if self.features]
        new = [edges.names[i] for i in np.setdiff1d(np.arange(rows), positions)]
        if absent or new:
            problem = f"has the new nodes {listed(new, 3)}" if new else f"lacks the nodes {listed(absent, 3)}"
            raise TaskError(
                f"The table {problem}. List all the nodes of the run's graph, or give another with --edges."
            )

    def _is_same_graph(self, edges: EdgeList, positions: np.ndarray) -> bool:
        """Whether this is the run's graph, grown or cut, and not another that reuses its nodes' names."""
        ends = positions[self.edges.ends]
        sources, targets = ends[:, (ends >= 0).all(0)]
        return len(sources) > 0 and (edges.matrix(directed=False)[sources, targets] > 0).mean() >= 0.5
