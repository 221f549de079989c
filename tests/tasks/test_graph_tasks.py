"""The graph tasks, on tiny data sets written in PyTorch Geometric's raw formats."""

import pickle
from dataclasses import replace
from itertools import islice

import pytest
import torch
from tiny_tasks import write_cora, write_molecules, write_pages

from silva_networks.tasks.builtin.chains import chains
from silva_networks.tasks.builtin.graph_data import load_graph
from silva_networks.tasks.catalog import TASKS, TaskError
from silva_networks.tasks.run.experiment import experiments
from silva_networks.tasks.run.settings import make_request
from silva_networks.tasks.run.training import fit


def splits_of(task, root, family=None, epochs=None):
    request = make_request(task, family, root, epochs=epochs)
    return experiments(request)


def accuracy(experiment, epochs):
    experiment.recipe = replace(experiment.recipe, epochs=epochs)
    return fit(experiment).metrics["test_accuracy"]


@pytest.mark.parametrize("family", TASKS["cora"].families)
def test_a_citation_graph_is_learned_and_its_folder_left_alone(tmp_path, family):
    write_cora(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    (experiment,) = splits_of("cora", tmp_path, family)
    assert accuracy(experiment, 15) == 1
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("task", "folder"), [("texas", "texas/raw"), ("chameleon", "chameleon/geom_gcn/raw")]
)
def test_ten_splits_of_pages(tmp_path, task, folder):
    write_pages(tmp_path, task, folder)
    splits = list(splits_of(task, tmp_path))
    assert len({tuple(split.test[0][2].tolist()) for split in splits}) == 10
    assert accuracy(splits[3], 20) == 1


def test_page_features_use_only_training_labels(tmp_path):
    write_pages(tmp_path, "texas", "texas/raw")
    before = next(splits_of("texas", tmp_path)).train[0][0]
    path = tmp_path / "texas/raw/out1_node_feature_label.txt"
    lines = path.read_text().splitlines()
    path.write_text("\n".join(lines[:11] + [line[:-1] + "0" for line in lines[11:]]) + "\n")
    assert torch.equal(next(splits_of("texas", tmp_path)).train[0][0], before)


@pytest.mark.parametrize("family", TASKS["mutag"].families)
def test_molecules_are_learned_beside_a_gin(tmp_path, family):
    write_molecules(tmp_path)
    (fold,) = islice(splits_of("mutag", tmp_path, family, epochs=12), 1)
    assert sorted(fold.test[0][-1].tolist()) == sorted(fold.validation[0][-1].tolist()) == [0, 0, 1, 1]
    assert fold.data["split"]["train"] == 32
    metrics = fit(fold).metrics
    assert metrics["test_accuracy"] == metrics["gin_test_accuracy"] == 1


def test_the_class_reaches_the_end_of_a_chain():
    (experiment,) = chains(make_request("chains"), length=20)
    assert accuracy(experiment, 10) == 1


@pytest.mark.parametrize("task", ["cora", "citeseer", "cornell", "chameleon", "proteins"])
def test_a_missing_folder_is_an_error_and_not_a_download(tmp_path, task):
    with pytest.raises(TaskError, match="raw.* is missing"):
        next(splits_of(task, tmp_path))
    assert not list(tmp_path.iterdir())


def test_a_pickle_that_names_a_function_is_not_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return (tmp_path / "made").mkdir, ()

    write_cora(tmp_path)
    (tmp_path / "Cora/raw/ind.cora.graph").write_bytes(pickle.dumps(Maker()))
    with pytest.raises(TaskError, match="it would run"):
        load_graph(tmp_path, "cora")
    assert not (tmp_path / "made").exists()


def test_a_damaged_file_is_a_task_error(tmp_path):
    write_pages(tmp_path, "texas", "texas/raw")
    (tmp_path / "texas/raw/out1_graph_edges.txt").write_text("header\n0\tone\n")
    with pytest.raises(TaskError, match="does not hold the raw files"):
        load_graph(tmp_path, "texas")
