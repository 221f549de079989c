"""PyTorch's tools for nested containers, which have no public name in every version that we support.

`vmap`, export, DDP and FSDP look for tensors through this registry, so no other library can stand in.
"""

from torch.utils._pytree import (
    register_pytree_node,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "register_pytree_node",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]
