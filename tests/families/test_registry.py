import subprocess
import sys

import pytest

import silva_networks as silva

SIZES = {"in_dim": 3, "state_dim": 4, "out_dim": 2}


@pytest.mark.parametrize(
    "key", ["silva_monotone_operator_equilibrium", "mondeq", "monotone_operator_deq", "monDEQ"]
)
def test_keys_and_aliases(key):
    assert type(silva.silva_equilibrium_model(key, **SIZES)) is silva.SILVAMonotoneOperatorEquilibrium


def test_an_unknown_key_names_the_nearest():
    with pytest.raises(KeyError, match="nearest are: mondeq"):
        silva.silva_equilibrium_model("mondek")


@pytest.mark.parametrize(
    ("tier", "budgets"), [("full", (None, None)), ("workstation", (35, 50)), ("smoke", (12, 20))]
)
def test_tiers(tier, budgets):
    config = silva.build_scaled_silva("mondeq", tier=tier, **SIZES).config
    assert (config.max_iter, config.backward_max_iter) == budgets
    assert (config.backward_mode, config.stop_mode) == ("implicit", "relative")


def test_the_callers_keywords_win():
    config = silva.SolverConfig(solver="picard")
    assert silva.build_scaled_silva("mondeq", tier="smoke", config=config, **SIZES).config is config
    with pytest.raises(ValueError, match="tier must be one of"):
        silva.build_scaled_silva("mondeq", tier="huge", **SIZES)


def test_the_command_line_loads_no_torch_and_the_library_nothing_heavy():
    program = """
import sys, silva_networks.cli
assert "torch" not in sys.modules
from silva_networks import *
assert not {"lightning", "scipy", "sklearn", "torch_geometric", "torch._dynamo"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
