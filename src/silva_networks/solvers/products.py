"""Products Jᵀv with the Jacobian of one recorded evaluation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._torch import kernels
from .._torch.modes import is_transformed
from .._torch.saving import unhooked

Product = Callable[[Tensor], Tensor]
MODIFIED = "A weight was modified by an inplace operation between the forward and backward passes."


class Evaluation(NamedTuple):
    """A call recorded by autograd, whose nodes are numbered from `since`."""

    point: Tensor
    image: Tensor
    since: int

    @staticmethod
    def of(function: Product, point: Tensor) -> Evaluation:
        since = torch.autograd._get_sequence_nr()
        return Evaluation(point, function(point), since)

    def uses_other_leaves(self) -> bool:
        """Whether anything but the point wants a gradient."""
        pending: list[Any] = [self.image.grad_fn]
        seen = set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                if getattr(node, "variable", self.point) is not self.point:
                    return True
                pending.extend(following for following, _ in node.next_functions)
        return self.image.is_leaf and self.image.requires_grad and self.image is not self.point


def pullback(output: Tensor, point: Tensor, create_graph: bool = False) -> Product:
    """v ↦ Jᵀv through autograd."""

    def product(v: Tensor) -> Tensor:
        if not output.requires_grad:
            return torch.zeros_like(point)
        (grad,) = torch.autograd.grad(output, point, v, True, create_graph, allow_unused=True)
        return torch.zeros_like(point) if grad is None else grad

    return product


@contextmanager
def outside_inference() -> Iterator[None]:
    """Turns `inference_mode` into `no_grad`, for code that takes Jacobian products of its own."""
    differentiate = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(differentiate):
        yield


def with_pullback(function: Product, point: Tensor) -> tuple[Tensor, Product]:
    """`function(point)` and v ↦ Jᵀv, which are differentiable if autograd is on."""
    if is_transformed():
        image, pull = torch.func.vjp(function, point)[:2]
        return image, lambda v: pull(v)[0]
    tracked = torch.is_grad_enabled()
    with torch.enable_grad(), nullcontext() if tracked else unhooked():
        # A copy, so that J leaves out any other use that the function makes of the point.
        point = (point.clone() if tracked else point.detach()).requires_grad_()
        image = function(point)
    return image, pullback(image, point, tracked)


def pushforward(function: Product, point: Tensor) -> Product:
    """v ↦ Jv for `function` at `point`. Jᵀw is linear in w, so its own pullback is J.

    If autograd is on both here and at the product, the product is differentiable.
    """
    if is_transformed():
        image, pull = with_pullback(function, point)
        return with_pullback(pull, torch.zeros_like(image))[1]
    tracked = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        image, pull = with_pullback(function, point if tracked else point.detach().clone())
        probe = torch.zeros_like(image, requires_grad=True)
        transposed = pull(probe)
    return lambda v: pullback(transposed, probe, tracked and torch.is_grad_enabled())(v)


def _nodes(names: str) -> frozenset[str]:
    return frozenset(f"{name}Backward0" for name in names.split())


_RESHAPES = _nodes("View UnsafeView ReshapeAlias Clone")
_ELEMENTWISE = _nodes("Add Sub Mul Div Neg Tanh Sigmoid Relu LeakyRelu Elu Gelu Silu Softplus Sin Cos Exp")
_LEFT_FACTOR = {"MmBackward0": 0, "AddmmBackward0": 1}
_KNOWN = _RESHAPES | _ELEMENTWISE | _LEFT_FACTOR.keys()


class _Link(NamedTuple):
    """Adds the cotangent at `source`, times a matrix or a slope or neither, to that at `target`."""

    source: int
    target: int
    matrix: Tensor | None
    slope: int | None


class Chain:
    """Jᵀv for a map made only of linear layers and elementwise functions, written out.

    A product then costs its arithmetic and no pass of the autograd engine, and it works on any
    subset of the samples. Cotangents are always (samples, size) matrices, so reshapes are free.
    """

    def __init__(self, links: list[_Link], slopes: list[Tensor], end: int) -> None:
        self._links, self.slopes, self._end = links, slopes, end
        self._versions = [(link.matrix, link.matrix._version) for link in links if link.matrix is not None]

    def check_unchanged(self) -> None:
        if any(matrix._version != version for matrix, version in self._versions):
            raise RuntimeError(MODIFIED)

    def __call__(self, v: Tensor) -> Tensor:
        return self.affine(v, None, *self.slopes)

    def linear(self, v: Tensor, _offset: Tensor, *slopes: Tensor) -> Tensor:
        return self.affine(v, None, *slopes)

    def affine(self, v: Tensor, offset: Tensor | None, *slopes: Tensor) -> Tensor:
        """Jᵀv + offset."""
        sums: dict[int, Any] = {0: v, self._end: offset}
        for source, target, matrix, slope in self._links:
            value, total = sums[source], sums.get(target)
            if slope is not None:
                value = value * slopes[slope]
            elif matrix is not None and value.shape[1] != matrix.shape[0]:
                value = kernels.product(value.reshape(-1, matrix.shape[0]), matrix).view(value.shape[0], -1)
            elif matrix is not None:
                value, total = kernels.product(value, matrix, total), None
            sums[target] = value if total is None else total + value
        return sums[self._end]

    @staticmethod
    @torch.no_grad()
    def trace(evaluation: Evaluation) -> Chain | None:
        """The evaluation as a chain, or None if it has a step of another kind."""
        point, image, since = evaluation
        end = get_gradient_edge(point).node
        path = _path(image.grad_fn, end, since)
        if not path or image.numel() == 0:
            return None
        place = {node: index for index, node in enumerate([*path, end])}
        rows, links, slopes = len(image), [], list[Tensor]()
        for node in path:
            name, shape = node.name(), node._input_metadata[0].shape
            if math.prod(shape) % rows or node._input_metadata[0].dtype != image.dtype:
                return None
            for operand, (child, _) in enumerate(node.next_functions):
                if child not in place:
                    continue
                matrix, slope = None, None
                if _LEFT_FACTOR.get(name) == operand:
                    if shape[0] % rows or getattr(node, "_saved_alpha", 1) != 1:
                        return None
                    matrix = node._saved_mat2.detach().T
                elif name in _ELEMENTWISE and child._input_metadata[0].shape == shape:
                    if name != "AddBackward0" or node._saved_alpha != 1:
                        grads = node(image.new_ones(shape))
                        grad = grads[operand] if isinstance(grads, tuple) else grads
                        if grad is None or grad.dtype != image.dtype:
                            return None
                        slope = len(slopes)
                        slopes.append(grad.reshape(rows, -1))
                elif name not in _RESHAPES:
                    return None
                links.append(_Link(place[node], place[child], matrix, slope))
        return Chain(links, slopes, place[end])


def _path(top: Any, end: Any, since: int) -> list[Any]:
    """The nodes between `top` and `end`, each before those that it feeds, if all are known."""
    children: dict[Any, list[Any]] = {}
    pending = [top]
    while pending:
        node = pending.pop()
        if node is not None and node is not end and node not in children and node._sequence_nr() >= since:
            children[node] = [child for child, _ in node.next_functions]
            pending += children[node]
    path = {end: None}
    for node in sorted(children, key=lambda node: node._sequence_nr()):  # In order of creation.
        if any(child in path for child in children[node]):
            if node.name() not in _KNOWN:
                return []
            path[node] = None
    return list(path)[:0:-1]
