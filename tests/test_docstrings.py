"""The example in the docstring of each public name, and of each of its methods, runs as printed."""

import doctest

import pytest
import torch
from torch import nn

import silva_networks as silva

pytestmark = pytest.mark.cpu("the examples are run as they are printed")


@pytest.mark.parametrize("name", silva.__all__)
def test_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"torch": torch, "nn": nn} | {public: getattr(silva, public) for public in silva.__all__}
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    for test in doctest.DocTestFinder().find(scope[name], name, globs=scope):
        runner.run(test, out=report.append)
    assert not runner.failures, "".join(report)
