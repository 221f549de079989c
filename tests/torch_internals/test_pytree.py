from dataclasses import dataclass

import torch

from silva_networks._torch import pytree


def test_only_the_tensors_of_nested_containers_are_mapped():
    nested = {"a": (torch.ones(()), "text"), "b": [2]}
    assert pytree.tree_map_only(torch.Tensor, lambda x: x + 2, nested) == {"a": (3, "text"), "b": [2]}


def test_a_tree_is_rebuilt_from_its_leaves_and_matches_a_dict_in_any_order():
    leaves, tree = pytree.tree_flatten({"a": 1, "b": (2, 3)})
    assert pytree.tree_unflatten(leaves, tree) == {"a": 1, "b": (2, 3)}
    assert tree.flatten_up_to({"b": (5, 6), "a": 4}) == [4, 5, 6]


def test_vmap_looks_inside_a_registered_class():
    @dataclass
    class Box:
        value: torch.Tensor

    pytree.register_pytree_node(Box, lambda box: ([box.value], None), lambda values, _: Box(*values))
    assert torch.vmap(lambda x: Box(x.sum()))(torch.ones(2, 3)).value.tolist() == [3, 3]
