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

from ..catalog import Request, TaskError
from ..run.constructor import build_family, rebuild_family
from ..run.experiment import Experiment, Recipe
from .cells import listed
from .edges import EdgeList, find_ids, join, locate, node_names, read_edges
from .examples import make_examples, wanted_names
from .features import Feature, Inputs, encode, parse_features
from .node_model import HiddenAnswers, NodeModel, bare_parts, neighbours
from .options import DataOptions
from .reading import read_table
from .scoring import baselines, beside_truth, picture
from .stored import PREDICTOR, TEST_PREDICTIONS, csv_text, predictor_bytes
from .target import Target
from .values import Reader

GRAPH = "graph.safetensors"
_DEFAULTS: dict[str, dict[str, Any]] = {"eignn": {"gamma": 0.9}, "mignn": {"margin": 0.9}}


def _named(predictions: pd.DataFrame, id_name: str | None, names: Any) -> pd.DataFrame:
    predictions.insert(0, id_name or "node", names, allow_duplicates=True)
    return predictions


def nodes(request: Request) -> Iterator[Experiment]:
    assert request.data is not None
    options = request.options
    if options.edges is None:
        raise TaskError("Give --edges: a table of sources, targets and optional weights.")
    if options.directed and request.family == "mignn":
        raise TaskError("mignn has no guarantee on a directed graph. Choose another --family.")
    wanted = wanted_names(options)
    cells = read_table(request.data, options, wanted)
    edges, edge_notes = read_edges(options.edges, cells, options)
    ids = find_ids(cells, edges, cells[wanted[0]]) if options.id is None else cells[options.id]
    edges, graph_notes = join(node_names(cells, ids, edges), edges)
    examples = make_examples(cells, options, ids, linked=True)
    target, split, id_name = examples.target, examples.split, ids.name if ids else None

    weight_scale = 1.0 if edges.weights is None else float(edges.matrix(options.directed).data.mean())
    graph = edges.graph(options.directed, weight_scale)
    numbers, codes = encode(examples.features, examples.columns, graph.num_nodes)
    parts = [(torch.from_numpy(rows), target.tensor(examples.values[rows])) for rows in split]
    train, validation, test = ((numbers, codes, graph, *parts[0], *part) for part in parts)
    width = request.model.get("state_dim", 32)
    arguments = bare_parts(request.family) | _DEFAULTS.get(request.family, {})
    equilibrium, constructor = build_family(
        request, in_dim=width, state_dim=width, out_dim=width, **arguments
    )
    # The fewer the targets, the more a model must be held back, and the more it gains from the other nodes.
    inputs, known = Inputs(examples.features), len(split.train)
    model = NodeModel(inputs, target, equilibrium, column_dropout=min(0.6, inputs.width / known / 2))
    scarce = bool(target.classes and examples.features) and known < graph.num_nodes / 3
    tested = torch.no_grad()(lambda model: model(*test[:-1]))

    def files(model: nn.Module) -> dict[str, bytes]:
        predictions = _named(target.frame(tested(model)), id_name, np.take(edges.names, split.test))
        arrays = {"ends": edges.ends, "known": split.train, "answers": parts[0][1].numpy()}
        arrays |= {} if edges.weights is None else {"weights": edges.weights}
        return {
            PREDICTOR: predictor_bytes(
                **examples.stored(),
                id=id_name,
                directed=options.directed,
                weight_scale=weight_scale,
                table_rows=len(cells),
                nodes=edges.names,
            ),
            GRAPH: safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in arrays.items()}),
            f"{TEST_PREDICTIONS}.csv": csv_text(beside_truth(examples, predictions)).encode(),
        }

    naming = f"named by column {ids.name!r}" if ids else f"the table's rows, counted from {edges.names[0]}"
    flow = "from source to target" if options.directed else "both ways (--directed overrides)"
    yield Experiment(
        model,
        constructor,
        HiddenAnswers(target, consistency=float(scarce)),
        Recipe(120, learning_rate=0.02, weight_decay=min(5e-3, 1 / known), coupled_decay=True),
        [train],
        [validation],
        [test],
        examples.description()
        | {"edges": options.edges, "nodes": graph.num_nodes, "directed": options.directed},
        extra_metrics=lambda _: baselines(examples, numbers, codes, neighbours=neighbours(examples, graph)),
        files=files,
        pictures=lambda model: picture(examples, tested(model)),
        notes=[*examples.notes, *edge_notes, f"Nodes are {naming}, and messages pass {flow}.", *graph_notes],
    )


class Predictor:
    """A finished run of `nodes`. It keeps its graph, and the targets of its training nodes."""

    def __init__(self, stored: dict[str, Any], constructor: dict[str, Any], folder: Path) -> None:
        self.stored, self.target = stored, Target(**stored["target"])
        self.features = [Feature(**fields) for fields in stored["features"]]
        equilibrium = rebuild_family(constructor, **bare_parts(constructor["family"]))
        self.model = NodeModel(Inputs(self.features), self.target, equilibrium)
        arrays = safetensors.numpy.load((folder / GRAPH).read_bytes())
        self.edges = EdgeList(stored["nodes"], arrays["ends"], arrays.get("weights"))
        self.known, self.answers = arrays["known"], arrays["answers"]

    @torch.no_grad()
    def __call__(self, data: Any, options: DataOptions, tell: Callable[[str], None]) -> pd.DataFrame:
        stored, id_name = self.stored, self.stored["id"]
        cells = read_table(data, options, [f.name for f in self.features] + [id_name or self.target.name])
        edges, notes = (
            (self.edges, []) if options.edges is None else read_edges(options.edges, cells, options)
        )
        if (edges.weights is None) != (self.edges.weights is None):
            had = "no weights" if self.edges.weights is None else "weights"
            raise TaskError(f"The run was trained on edges with {had}, and these must have {had} too.")
        edges, graph_notes = join(
            node_names(cells, None if id_name is None else cells[id_name], edges), edges
        )
        places = locate(edges.names, self.edges.names)
        if options.edges is None:
            self._check_same_nodes(edges, places, len(cells))
        else:
            notes += graph_notes
        for note in (*cells.notes, *notes):
            tell(note)
        columns = parse_features(self.features, Reader(cells, options, stored["habits"]), tell)
        graph = edges.graph(stored["directed"], stored["weight_scale"])
        present = places[self.known] >= 0
        if options.edges is not None and not self._continues(edges, places):
            if not self.features:
                raise TaskError(
                    "This run has no features, so it predicts only in the graph that it was trained on, "
                    "and these edges form another. Train on the new graph."
                )
            tell("This is another graph than the run's, so the targets of its training nodes are not used.")
            present[:] = False
        known, answers = (torch.from_numpy(a[present]) for a in (places[self.known], self.answers))
        inputs = encode(self.features, columns, graph.num_nodes)
        return _named(
            self.target.frame(self.model(*inputs, graph, known, answers, slice(None))), id_name, edges.names
        )

    def _check_same_nodes(self, edges: EdgeList, places: np.ndarray, rows: int) -> None:
        count = self.stored["table_rows"]
        absent = [self.edges.names[i] for i in np.flatnonzero(places[:count] >= rows) if self.features]
        new = [edges.names[i] for i in np.setdiff1d(np.arange(rows), places)]
        if absent or new:
            problem = f"has the new nodes {listed(new, 3)}" if new else f"lacks the nodes {listed(absent, 3)}"
            raise TaskError(
                f"The table {problem}. List all the nodes of the run's graph, or give another with --edges."
            )

    def _continues(self, edges: EdgeList, places: np.ndarray) -> bool:
        """Whether this is the run's graph, grown or cut, and not another that reuses its nodes' names."""
        ends = places[self.edges.ends]
        sources, targets = ends[:, (ends >= 0).all(0)]
        return len(sources) > 0 and (edges.matrix(directed=False)[sources, targets] > 0).mean() >= 0.5
