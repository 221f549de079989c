import torch

from silva_networks._torch import pytree


def test_only_the_tensors_of_nested_containers_are_mapped():
    nested = {"a": (torch.ones(()), "text"), "b": [2]}
    assert pytree.tree_map_only(torch.Tensor, lambda x: x + 2, nested) == {"a": (3, "text"), "b": [2]}
