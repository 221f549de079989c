"""`silva train graphs`: a collection of graphs, as a TU folder or as three tables."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from tiny_tasks import invoke, outcome, write_molecules

from silva_networks import TaskError, load_run
from silva_networks.tasks.run import runs
from silva_networks.tasks.run.experiment import experiments
from silva_networks.tasks.run.settings import make_request

pytestmark = pytest.mark.usefixtures("no_report")


def molecules(count=40):
    """Paths of four atoms, two of each element. Only the edges tell whether the two N are bonded."""
    names = np.array([f"m{number}" for number in range(count)])
    bonded = np.arange(count) % 2 == 0
    nodes = pd.DataFrame(
        {"molecule": names.repeat(4), "atom": np.tile(list("abcd"), count), "element": list("CNCN") * count}
    )
    paths = np.array([list("abdc" if yes else "abcd") for yes in bonded])
    edges = pd.DataFrame(
        {"molecule": names.repeat(3), "from": paths[:, :-1].ravel(), "to": paths[:, 1:].ravel()}
    )
    targets = pd.DataFrame(
        {"molecule": names, "bonded": np.where(bonded, "yes", "no"), "heat": 500.5 + 20 * bonded}
    )
    return nodes, edges, targets


def request_for(folder, nodes, edges, targets, **settings):
    for name, table in (("nodes", nodes), ("edges", edges), ("targets", targets)):
        table.to_csv(folder / f"{name}.csv", index=False)
    files = {"data": folder / "nodes.csv", "edges": folder / "edges.csv", "targets": folder / "targets.csv"}
    return make_request("graphs", **{"target": "bonded"} | files | settings)


def first_test_batch(request):
    (experiment,) = experiments(request)
    numbers, codes, graph, batch, targets = experiment.test[0]
    return numbers, codes, graph.to_dense(), batch, targets


@pytest.fixture
def tu_folder(tmp_path):
    """Its name is not its files' prefix, and it has no `raw`."""
    write_molecules(tmp_path)
    return (tmp_path / "MUTAG/raw").rename(tmp_path / "my set")


def test_tables_are_learned_from_their_edges_and_predicted_in_any_order(tmp_path):
    nodes, edges, targets = molecules()
    metrics = runs.run(
        request_for(tmp_path, nodes, edges, targets[::-1], epochs=10, batch_size=10), tmp_path / "run"
    )["metrics"]
    assert metrics["test_accuracy"] == metrics["gin_test_accuracy"] == metrics["test_auc"] == 1
    run = load_run(tmp_path / "run")
    predicted = run.predict(nodes.sample(frac=1, random_state=0), edges=edges[::-1]).set_index("molecule")
    assert list(predicted["prediction"][targets["molecule"]]) == list(targets["bonded"])
    saved = pd.read_csv(run.folder / "test_predictions.csv", index_col="molecule")
    first = saved.index[0]
    alone = run.predict(nodes[nodes["molecule"] == first], edges=edges[edges["molecule"] == first])
    assert alone["probability_yes"][0] == pytest.approx(saved["probability_yes"].iloc[0], abs=1e-4)
    with pytest.raises(TaskError, match="Give --edges"):
        run.predict(nodes)
    with pytest.raises(TaskError, match="with no weights"):
        run.predict(nodes, edges=edges.assign(weight=2))


def test_numbers_are_predicted_in_their_own_units(tmp_path):
    nodes, edges, targets = molecules()
    request = request_for(
        tmp_path, nodes, edges, targets, target="heat", kind="regression", epochs=10, batch_size=10
    )
    metrics = runs.run(request, tmp_path / "run")["metrics"]
    assert metrics["test_rmse"] < metrics["mean_test_rmse"] / 3
    predicted = load_run(tmp_path / "run").predict(nodes, edges=edges)["prediction"]
    np.testing.assert_allclose(predicted, targets["heat"], atol=4)


@pytest.mark.parametrize("form", ["names in all graphs", "rows in a graph", "rows from 1", "both directions"])
def test_every_way_to_name_the_nodes_gives_the_same_graphs(tmp_path, form):
    nodes, edges, targets = molecules()
    expected = first_test_batch(request_for(tmp_path, nodes, edges, targets))
    ends = edges[["from", "to"]]
    rows = ends.map("abcd".index)
    if form == "names in all graphs":
        nodes["atom"] += nodes["molecule"]
        edges = ends.add(edges["molecule"], axis=0)
    elif form == "rows in a graph":
        nodes = nodes.drop(columns="atom")
        edges[["from", "to"]] = rows
    elif form == "rows from 1":
        nodes = nodes.drop(columns="atom")
        edges = rows.add(1 + 4 * (edges.index // 3), axis=0)
    else:
        edges = pd.concat((edges, edges.rename(columns={"from": "to", "to": "from"})))
    torch.testing.assert_close(first_test_batch(request_for(tmp_path, nodes, edges, targets)), expected)


def test_a_copy_of_the_target_among_the_nodes_is_no_input(tmp_path):
    nodes, edges, targets = molecules()
    nodes["assay"] = targets["bonded"].to_numpy().repeat(4)
    (experiment,) = experiments(request_for(tmp_path, nodes, edges, targets))
    assert experiment.data["preprocessing"]["columns"] == {"categories": ["element"]}


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        (0, lambda nodes: nodes.rename(columns={"molecule": "of"}), "Give --graph"),
        (0, lambda nodes: nodes.replace({"molecule": {"m3": ""}}), "must name a graph in every row; row 14"),
        (0, lambda nodes: nodes[:-1], "'m39: d', which .* has no row for"),
        (1, lambda edges: edges.drop(columns="molecule"), "give the edges a column 'molecule'"),
        (1, lambda edges: edges[["from", "to"]].map("abcd".index), "touch only 1 of the 40 graphs"),
        (
            1,
            lambda edges: pd.DataFrame({"from": range(159), "to": range(1, 160)}),
            "joins graph 'm0' to graph 'm1'",
        ),
        (2, lambda targets: targets.replace({"m3": "m2"}), "'m2' in rows 4 and 5. Give each graph one row"),
        (2, lambda targets: targets.replace({"m3": "m03"}), "'m03', which no node belongs to"),
    ],
)
def test_tables_that_do_not_fit_together_are_explained(tmp_path, table, change, message):
    tables = list(molecules())
    tables[table] = change(tables[table])
    with pytest.raises(TaskError, match=message):
        next(experiments(request_for(tmp_path, *tables)))


def test_a_tu_folder_trains_resumes_and_predicts_without_labels(tu_folder, tmp_path):
    request = make_request("graphs", data=tu_folder, epochs=5, batch_size=10, checkpoint_every=0)
    assert runs.run(request, tmp_path / "run")["metrics"]["test_accuracy"] == 1

    def interrupt(_, progress):
        if progress.step == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        runs.run(request, tmp_path / "resumed", show=interrupt)
    runs.run(request, tmp_path / "resumed", resume=True)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "run")

    shutil.copytree(tu_folder, tmp_path / "new/raw", ignore=shutil.ignore_patterns("*graph_labels*"))
    predicted = pd.read_csv(io.StringIO(invoke("predict", tmp_path / "run", tmp_path / "new").stdout))
    assert list(predicted["graph"]) == list(range(1, 41))
    assert list(predicted["prediction"]) == [0] * 20 + [1] * 20


def test_tu_attributes_are_numbers_to_predict(tu_folder):
    (tu_folder / "MUTAG_graph_labels.txt").rename(tu_folder / "MUTAG_graph_attributes.txt")
    (experiment,) = experiments(make_request("graphs", data=tu_folder))
    assert experiment.objective.headline == "rmse"


@pytest.mark.parametrize(
    ("part", "text", "message"),
    [
        ("A", None, "needs .*MUTAG_A.txt"),
        ("A", "0, 1\n", "count from 1; line 1 has 0"),
        ("A", "1, 2\n1, 121\n", "Line 2 .* names node 121"),
        ("A", "3, 4\n", "joins graph 1 to graph 2"),
        ("A", "1, 2, 3\n", "two nodes on each line"),
        ("A", "from, to\n1, 2\n", "with no header"),
        ("A", "1, 2\n#N/A, 3\n", "#N/A"),
        ("A", " \n", "is empty"),
        ("graph_indicator", None, "not in the TU format"),
        ("graph_indicator", "1\n3\n", "no node to graph 2"),
        ("graph_labels", None, "neither NAME_graph_labels.txt"),
        ("node_labels", "0\n1\n", "each of the 120 nodes .* it has 2"),
    ],
)
def test_a_broken_tu_folder_is_explained(tu_folder, part, text, message):
    path = tu_folder / f"MUTAG_{part}.txt"
    if text is None:
        path.unlink()
    else:
        path.write_text(text)
    with pytest.raises(TaskError, match=message):
        next(experiments(make_request("graphs", data=tu_folder)))


@pytest.mark.parametrize("family", ["mgnni", "ignn"])
def test_the_other_families_reopen_with_weights_directions_and_a_named_graph_column(tmp_path, family):
    nodes, edges, targets = (table.rename(columns={"molecule": "sample"}) for table in molecules(12))
    edges["weight"] = 100 + edges.index
    settings = {"family": family, "graph": "sample", "directed": True, "epochs": 1}
    runs.run(request_for(tmp_path, nodes, edges, targets, **settings), tmp_path / "run")
    saved = pd.read_csv(tmp_path / "run/test_predictions.csv", index_col="sample")["probability_yes"]
    predicted = load_run(tmp_path / "run").predict(nodes, edges=edges).set_index("sample")["probability_yes"]
    np.testing.assert_allclose(predicted[saved.index], saved, atol=1e-4)


def test_copies_of_graphs_in_the_test_set_are_named(tmp_path):
    def warns(*tables):
        (experiment,) = experiments(request_for(tmp_path, *tables))
        return "6 graphs that training has too" in " ".join(experiment.notes)

    nodes, edges, targets = molecules()
    assert warns(nodes.sample(frac=1, random_state=0), edges, targets)
    assert not warns(nodes.assign(charge=np.arange(len(nodes)) ** 0.5), edges, targets)
