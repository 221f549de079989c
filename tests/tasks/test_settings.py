import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from tiny_tasks import invoke, outcome, write_cora, write_darcy, write_mnist, write_molecules

import silva_networks as silva
from silva_networks.tasks.catalog import TASKS, TaskError
from silva_networks.tasks.run.constructor import model_settings, rebuild_family
from silva_networks.tasks.run.experiment import experiments
from silva_networks.tasks.run.folder import read_record, read_weights
from silva_networks.tasks.run.settings import make_request, request_of, settings_of
from silva_networks.tasks.run.training import unprefixed
from silva_networks.tasks.run.values import FlagText

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_mnist(root / "MNIST" / "raw", counts=(24, 12))
    for write in (write_cora, write_darcy, write_molecules):
        write(root)
    return root


def test_a_file_flags_and_a_record_give_the_same_run(tmp_path):
    write_mnist(tmp_path / "project" / "digits")
    (config := tmp_path / "project" / "run.toml").write_text(
        'task = "mnist"\nfamily = "nemon"\ndata = "digits"\nout = "first"\nseed = 3\n'
        '[model]\nstate_dim = 8\nactivation = "tanh"\n[solver]\ntol = 1e-3\nsolver = "anderson"\n'
        "[training]\nepochs = 9\nbatch_size = 200\nradius = 0\n",
        "utf-8-sig",
    )
    first = config.with_name("first")
    assert invoke("train", "--config", config, "--epochs", 2).exit_code == 0
    flags = (
        "--state-dim 8 --activation=tanh --solver.tol 1e-3 mnist --solver anderson --family nemon --seed 3"
    )
    flags += " --epochs 2 --batch_size 200 --radius 0"
    invoke("train", *flags.split(), "--data", config.with_name("digits"), "--out", tmp_path / "flags")
    invoke("train", "--repeat", first, "--out", tmp_path / "again")
    invoke("train", "--repeat", first / "run.json", "--seed", 4, "--out", tmp_path / "other")
    assert outcome(first) == outcome(tmp_path / "flags") == outcome(tmp_path / "again")
    assert outcome(first)[0] != outcome(tmp_path / "other")[0]

    record = read_record(first)
    assert record["solves"]["backward"]["solves"] == 2 * 3
    assert record["training"]["objective"] == {"radius": 0}
    model = rebuild_family(record["constructor"])
    model.load_state_dict(unprefixed("equilibrium.", read_weights(first)))
    assert (model.state_dim, model.activation, model.config.solver) == (8, torch.tanh, "anderson")

    (config.with_name("digits") / "t10k-labels-idx1-ubyte").write_bytes(b"other")
    assert "has changed since" in invoke("train", "--repeat", first, "--out", tmp_path / "changed").output


def test_the_preset_replaces_the_tasks_solver_and_stays_with_the_run(tmp_path):
    x = torch.rand(20, 8)
    torch.save({"x": x, "y": x.roll(1, 1)}, data := tmp_path / "fields.pt")
    (config := tmp_path / "run.toml").write_text('preset = "training"\n[solver]\npenalty = 2\n')
    command = ["train", "fields", "--data", data, "--state-channels", 4, "--epochs", 3]
    assert invoke(*command, "--config", config, "--out", tmp_path / "file").exit_code == 0
    invoke(*command, "--preset", "training", "--penalty", 2, "--out", tmp_path / "flags")
    invoke("train", "--repeat", tmp_path / "file", "--out", tmp_path / "again")
    assert outcome(tmp_path / "file") == outcome(tmp_path / "flags") == outcome(tmp_path / "again")

    run = silva.load_run(tmp_path / "file")
    assert run.record["settings"]["preset"] == "training"
    assert run.model.config == silva.SolverConfig.for_training(penalty=2.0)
    with np.load(tmp_path / "file" / "test_predictions.npz") as tested:
        np.testing.assert_allclose(run.predict(x[tested["index"]]), tested["prediction"], atol=1e-5)
    refused = invoke("train", "--resume", tmp_path / "file", "--preset", "none")
    assert "preset" in refused.output
    assert refused.exit_code == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "Name a task"),
        ("digits 5", "Expected one task"),
        ("digits --epoch 3", "did you mean training.epochs?"),
        ("digits --statedim 3", "did you mean model.state_dim?"),
        ("digits --model.tol 1", "did you mean solver.tol?"),
        ("digits --lr 1", "did you mean training.learning_rate?"),
        ("digits --task regression", "use --kind"),
        ("digits --sed 1", "did you mean seed?"),
        ("digits --resum", "did you mean --resume?"),
        ("point-clouds --solver.max-iter 3", "did you mean model.max_iter?"),
        ("digits --target y", "it is for the tasks table"),
        ("digits --epochs 2.5", "epochs must be a valid integer; got '2.5'"),
        ("digits --epochs", "epochs must be a valid integer"),
        ("digits --epochs 0", "greater than or equal to 1"),
        ("digits --learning-rate nan", "a finite number"),
        ("digits --learning-rate -1", "learning_rate must be greater than 0"),
        ("digits --label-smoothing 1", "less than 1"),
        ("digits --seed -1", "seed must be greater than or equal to 0"),
        ("digits --schedule cosine", "one_cycle"),
        ("digits --solver andersen", "'anderson'"),
        ("digits --prox eval", "must be 'relu', "),
        ("digits --margin -1", "margin must be"),
        ("digits --in-dim 3", "the task and its data decide it"),
        ("digits --readout linear", "the task and its data decide it"),
        ("digits --neumann-terms 3", "no effect unless backward_mode is neumann"),
        ("digits --solver picard --backward-solver gmres --history 3", "no effect unless solver is"),
        ("digits --family homoode --max-iter 3", "cannot be set for digits with homoode"),
        ("van-der-pol --derivative-tol 0.1", "no effect unless the derivative is matrix_free"),
        ("digits --preset fast", "preset must be 'training'"),
        ("digits --penalty 2", "no effect unless preset is training"),
        ("digits --preset training --backward-mode jfb", "chooses its own steps"),
        ("digits --preset training --family homoode", "preset cannot be set for digits with homoode"),
        ("point-clouds --preset training", "has no solver settings"),
        ("digits --jacobian-weight 1", "loss has no such term"),
        ("chains --batch-size 8", "all its data at once"),
        ("digits --accelerator tpu", "must be 'cpu', "),
        ("digits --nodes 2", "MASTER_ADDR"),
        ("digits --config missing.toml", "missing.toml"),
    ],
)
def test_a_bad_flag_is_refused_and_leaves_nothing(tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    result = invoke("train", *command.split())
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert message in result.output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[training]\nepochs = '3'", "a valid integer; got '3'"),
        ("[training]\nepochs = true", "a valid integer; got True"),
        ("[solver]\ntol = [1]", "a valid number or none"),
        ("[trainig]\nepochs = 3", "did you mean training.epochs?"),
        ("data = 3", "data must be a path"),
        ("epochs 3", "line 1"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "run.toml").write_text(text)
    assert message in invoke("train", "digits", "--config", path, "--out", tmp_path / "run").output


def test_text_becomes_lists_truth_values_and_none_and_survives_the_record():
    typed = {"scales": "1, 3", "coupled-decay": "True", "patience": "none", "gamma": "0.5", "alpha": "1"}
    request = request_of(
        {"task": "cora", "family": "mgnni"}, {k: FlagText(v) for k, v in typed.items()}, check_files=False
    )
    assert request.model == {"scales": (1, 3), "gamma": 0.5}
    assert request.training == {"coupled_decay": True, "patience": None}
    assert request_of(json.loads(json.dumps(settings_of(request))), check_files=False) == request


def test_the_settings_of_every_listed_family_can_be_read():
    for task in TASKS.values():
        assert all(model_settings(family) for family in task.families)


@pytest.mark.parametrize(
    ("task", "family", "sizes"),
    [
        ("mnist", "silva_layer", {"hidden_dim": 5}),
        ("mnist", "mondeq_conv", {"state_dim": 5, "margin": 0.5}),
        ("mnist", "mdeq_vision", {"channels": [4, 8, 8], "norm_eps": 0.5}),
        ("digits", "homoode", {"state_dim": 5}),
        ("cora", "eignn", {"state_dim": 5}),
        ("chains", "eignn", {"state_dim": 5}),
        ("mutag", "ignn", {"state_dim": 5}),
        ("darcy", "fno_deq", {"state_channels": 5}),
        ("point-clouds", "ddeq", {"latent_dim": 5, "heads": 1}),
    ],
)
def test_a_tasks_own_layers_follow_the_equilibriums_size(root, task, family, sizes):
    request = make_request(task, family, root if TASKS[task].data else None, **sizes)
    experiment = next(experiments(request))
    assert experiment.objective.loss(experiment.model, next(iter(experiment.train))).isfinite()
    assert request.model.items() <= experiment.constructor["arguments"].items()


def test_data_that_cannot_be_read_twice_as_a_file_is_refused(tmp_path):
    with pytest.raises(TaskError, match="not a plain file"):
        make_request("text", data=tmp_path)


def test_help_loads_nothing_heavy():
    code = "import sys, silva_networks.cli; print({'torch', 'numpy', 'pandas', 'pydantic'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
