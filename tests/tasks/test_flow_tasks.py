from dataclasses import replace
from itertools import islice

import torch

from silva_networks.tasks.builtin import point_clouds
from silva_networks.tasks.builtin.oscillator import oscillator
from silva_networks.tasks.catalog import TASKS, Request
from silva_networks.tasks.run.settings import make_request
from silva_networks.tasks.run.training import fit


def briefly(task, steps, family=None):
    request = make_request(task, family)
    experiment = next(iter(TASKS[task].load(request.family)(request)))
    recipe = replace(experiment.recipe, epochs=1)
    train = list(islice(experiment.train, steps))
    return fit(replace(experiment, recipe=recipe, train=train, extra_metrics=lambda _: {})).metrics


def test_the_oscillators_reference_and_its_first_steps():
    ((_, solution),) = next(oscillator(make_request("van-der-pol"))).test
    known = torch.tensor([[0.14476861, 0.17810410], [0.30335873, 0.09785619]])
    assert torch.allclose(solution[[500, 1000]], known)
    assert briefly("van-der-pol", 100)["test_integral_absolute_error"] < 0.002 * solution.abs().sum()


def test_the_stage_network_learns_from_its_equations():
    assert (
        briefly("power-network", 100)["test_equation_loss"]
        < 0.5 * briefly("power-network", 4)["test_equation_loss"]
    )


def test_the_learned_path_learns_digits():
    assert briefly("digits", 20, "homoode")["test_accuracy"] > 0.6


def test_clouds_are_the_inked_pixels_and_completion_keeps_what_it_saw():
    images = torch.zeros(2, 28, 28, dtype=torch.uint8)
    images[0, 4:8, 4:8] = 255
    images[1, 10:20, 10:14] = 200
    points, mask, _ = batch = point_clouds.to_clouds(images, torch.tensor([3, 7]))
    assert mask.sum(1).tolist() == [8, 20]
    assert torch.allclose(6 * points[0, mask[0]].mean(0) + 13.5, torch.tensor(5.5))
    model = point_clouds.CloudModels(Request("point-clouds", "ddeq"))
    objective = point_clouds.CloudObjective()
    objective.loss(model, batch).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert not objective.scores(model, batch)["observed_points_moved"].any()
