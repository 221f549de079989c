import runpy
from pathlib import Path

from torch.testing import assert_close


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def test_the_frontier_families_learn():
    assert all(losses[-1] < 0.7 * losses[0] for losses in example("frontier_equilibria")["main"]())


def test_the_advanced_families_are_sound():
    figures = example("advanced_equilibria")["main"]()
    assert figures["monotone_graph"] > 0
    assert all(figures[name] < 2e-3 for name in ("transformer", "poisson", "physics_informed", "dae"))


def test_the_mixed_models_gradient_reaches_its_first_point():
    assert all(parameter.grad.any() for parameter in example("mixed_model")["main"]().field.parameters())


def test_a_daes_parameters_are_recovered():
    names = example("dae_parameters")
    assert_close(names["main"](), names["TRUTH"], rtol=5e-3, atol=0)


def test_a_cell_trained_on_short_strings_solves_long_ones():
    names = example("depth_on_demand")
    assert names["right_answers"](names["train"](), 20).mean() > 0.95
