from dataclasses import replace

import torch

from silva_networks.tasks.catalog import TASKS
from silva_networks.tasks.run.settings import make_request
from silva_networks.tasks.run.training import fit


def test_a_short_distillation_learns_and_draws_its_samples():
    request = make_request("distill")
    (experiment,) = TASKS["distill"].load(request.family)(request, teacher_updates=10, pairs=128, held_out=20)
    experiment.recipe = replace(experiment.recipe, epochs=3)
    result = fit(experiment)
    errors = [epoch["validation_absolute_error"] for epoch in result.history]
    assert errors[-1] < errors[0]
    assert result.metrics["test_residual"] < 1e-3
    known, held_out = (
        torch.cat([batch[2] for batch in part]) for part in (experiment.train, experiment.test)
    )
    assert (
        abs(result.metrics["mean_image_test_absolute_error"] - (held_out - known.mean(0)).abs().mean()) < 1e-6
    )
    (picture,) = experiment.pictures(experiment.model)
    assert [images.shape for images in picture.columns.values()] == [(1, 1, 20, 100)] * 2
