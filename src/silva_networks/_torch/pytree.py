"""PyTorch's walker of nested containers, which has no public name that works without optree."""

from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only"]
