import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from silva_networks._torch import modules
from silva_networks._torch.modules import children, parameter_names, snapshot, version


def test_children_and_parameters_are_those_that_pytorch_lists():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Tanh())
    assert list(children(model)) == list(model.children())
    assert parameter_names(model[0]) == ["weight"]


def test_a_snapshot_keeps_its_weights_and_their_gradients():
    model = nn.Sequential(nn.Linear(2, 1, bias=False))
    nn.init.ones_(model[0].weight)
    copy = snapshot(model)
    nn.init.zeros_(model[0].weight)
    output = copy(torch.tensor([2.0, 3.0]))
    output.backward()
    assert output.item() == 5
    assert model[0].weight.grad.tolist() == [[2, 3]]


def test_the_version_counts_changes_in_place():
    weight = torch.ones(2)
    before = version(weight)
    weight.mul_(2)
    assert version(weight) > before


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_each_kind_of_hook_is_found(kind, monkeypatch):
    # PyTorch remembers for good which kind of global backward hook was used.
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    module = nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert modules.has_hooks(module)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert modules.global_hooks() == [print]
    assert not modules.has_hooks(module)
    assert modules.global_hooks() == []


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("derive", [nn.utils.weight_norm, nn.utils.spectral_norm, prune.identity])
def test_the_hooks_that_derive_a_weight_are_told_from_others(derive):
    module = derive(nn.Linear(2, 2), "weight")
    assert modules.has_hooks(module)
    assert not modules.has_hooks(module, besides=modules.weight_hooks(module))


def test_a_global_hook_gets_keywords_and_leaves_no_trace():
    seen = []
    with modules.after_every_forward(lambda module, inputs, keywords, output: seen.append(keywords)):
        nn.Identity()(input=1)
    assert seen == [{"input": 1}]
    assert not nn.modules.module._has_any_global_hook()


def test_assignments_land_in_the_attribute_tables():
    module = nn.Module()
    module.flag = True
    module.weight = nn.Parameter(torch.ones(1))
    module.count = nn.Buffer(torch.ones(1))
    assert {"flag", "weight", "count"} <= {
        name for table in modules.attribute_tables(module) for name in table
    }


def test_functional_call_is_recognised():
    class Tables(nn.Module):
        def forward(self):
            return modules.attribute_tables(self)

    assert torch.func.functional_call(Tables(), {}, ()) == []
