"""Weights saved by version 1 load, and predict what they did then.

Each file holds a contract case's `state_dict`, inputs and output, from the released code. Never
regenerate one: that would hide the very change that it is there to catch.
"""

from pathlib import Path

import pytest
import torch
from contract import all_cases
from safetensors.torch import load_file

import silva_networks as silva

CASES = {str(case): case for case in all_cases()}
FILES = sorted((Path(__file__).parent / "checkpoints").glob("*.safetensors"))


def section(tensors, prefix):
    return {name.removeprefix(prefix): tensors[name] for name in sorted(tensors) if name.startswith(prefix)}


def test_each_family_of_version_1_has_a_checkpoint():
    assert len({CASES[path.stem].family for path in FILES}) == 21


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_loads_and_predicts_the_same(path):
    case = CASES[path.stem]
    saved = load_file(path, str(torch.get_default_device()))
    model = silva.silva_equilibrium_model(case.family, **case.arguments()).eval()
    model.load_state_dict(section(saved, "weights/"))
    with torch.no_grad():
        output = case.call(model, *section(saved, "inputs/").values(), **section(saved, "keywords/"))
    torch.testing.assert_close(output, saved["output"], rtol=2e-4, atol=2e-4)
