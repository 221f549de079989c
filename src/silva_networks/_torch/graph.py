"""Walks autograd's graph to find the tensors that an evaluation used, since no list of them is given.

The walk looks only at where the graph ends, and never at what its nodes compute. A leaf is a node with a
`variable`, which PyTorch does not document, and the callback at the end of a backward pass is private.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import has_torch_function

_Edge = tuple[Any, int]  # An autograd node, and which of its outputs.
_Link = tuple[
    Any, int, _Edge
]  # An edge, with the node that it leaves and its place among that node's inputs.


def leaves_of(output: Tensor, besides: Tensor | None = None) -> Iterator[Tensor]:
    """The leaves that get a gradient from `output` by a way that does not pass through `besides`."""
    if output.is_leaf and output.requires_grad and output is not besides:
        yield output
    seen = set()
    for _, _, (node, _) in _links(output, besides, lambda node: False):
        if hasattr(node, "variable") and node not in seen:
            seen.add(node)
            yield node.variable


def captured_edges(first: Tensor, second: Tensor) -> list[GradientEdge]:
    """Where a function's graph meets the tensors that it captures, from its outputs in two calls."""
    known = {node for _, _, (node, _) in _links(first, None, lambda node: False)}
    edges = dict.fromkeys(edge for _, _, edge in _boundary((None, second), known.__contains__))
    return [GradientEdge(*edge) for edge in edges]


def vector_jacobian_product(output: Tensor, point: Tensor, v: Tensor, create_graph: bool) -> Tensor | None:
    """`torch.autograd.grad` that keeps the graph, without its argument checks: on a small map they take
    a third of a backward step."""
    if has_torch_function((output, point, v)):
        return torch.autograd.grad(output, point, v, True, create_graph, allow_unused=True)[0]
    run_backward: Any = torch.autograd.graph._engine_run_backward
    return run_backward((output,), (v,), True, create_graph, (point,), True, accumulate_grad=False)[0]


def has_reentrant_checkpoint(output: Tensor) -> bool:
    """Such a checkpoint allows no backward pass that leaves `.grad` alone."""
    nodes = (node for node, _, _ in _links(output, None, lambda node: False))
    return any(node.name() == "CheckpointFunctionBackward" for node in nodes)


class GradientRouter:
    """Delivers gradients that are found by calling a map again during backward.

    The evaluation that the forward pass recorded has an edge to each outside tensor that the map uses.
    When the backward pass goes through that evaluation, `deliver` adds the gradients in at those edges.

    Args:
        recorded: The input and the output of the forward pass's evaluation.
        again: Those of a new evaluation at the same input.

    Attributes:
        is_same_map: Whether both evaluations use the same tensors and give the same value.
    """

    def __init__(self, recorded: tuple[Tensor, Tensor], again: tuple[Tensor, Tensor]) -> None:
        # A node is outside the map if both evaluations reach it.
        known = {node for _, _, (node, _) in _links(recorded[1], recorded[0], lambda node: False)}
        reached = {edge for _, _, edge in _boundary(again, known.__contains__)}
        self._outside = {node for node, _ in reached}
        self._boundary = _boundary(recorded, self._outside.__contains__)
        self._edges = dict.fromkeys(edge for _, _, edge in self._boundary)
        self._totals: dict[_Edge, Tensor] = {}
        differs = (again[1] - recorded[1]).norm() > 1e-3 * recorded[1].norm()
        self.is_same_map = reached == self._edges.keys() and not differs

    def reaches_all_of(self, evaluation: tuple[Tensor, Tensor]) -> bool:
        """Whether the recorded evaluation has an edge to each outside tensor that this one uses."""
        return all(edge in self._edges for _, _, edge in _boundary(evaluation, self._outside.__contains__))

    def pull_back(self, evaluation: tuple[Tensor, Tensor], grad: Tensor) -> Tensor | None:
        """Adds to what each edge will be given, and returns the gradient of the evaluation's input."""
        point, output = evaluation
        wanted: list[Any] = [point, *(GradientEdge(*edge) for edge in self._edges)]
        with ExitStack() as hooks:
            for node, place, edge in _boundary(evaluation, self._outside.__contains__):
                if edge in self._edges:
                    hooks.enter_context(node.register_hook(partial(self._keep, place, edge)))
            return torch.autograd.grad(
                output, wanted, grad, True, torch.is_grad_enabled(), allow_unused=True
            )[0]

    def deliver(self) -> None:
        for node, place, edge in self._boundary:
            hook = node.register_hook(partial(self._hand_over, place, edge))
            torch.autograd.Variable._execution_engine.queue_callback(hook.remove)

    def _keep(self, place: int, edge: _Edge, grads: Any, _: Any) -> Any:
        """Only zeros go on, so that neither a tensor's hooks nor what it was made from count twice."""
        if (grad := grads[place]) is None:
            return None
        self._totals[edge] = self._totals[edge] + grad if edge in self._totals else grad
        return (*grads[:place], torch.zeros_like(grad), *grads[place + 1 :])

    def _hand_over(self, place: int, edge: _Edge, grads: Any, _: Any) -> Any:
        if grads[place] is None or edge not in self._totals:
            return None
        return (*grads[:place], grads[place] + self._totals.pop(edge), *grads[place + 1 :])


def _boundary(evaluation: tuple[Tensor | None, Tensor], is_outside: Callable[[Any], bool]) -> list[_Link]:
    def ends(node: Any) -> bool:
        return hasattr(node, "variable") or is_outside(node)

    point, output = evaluation
    return [link for link in _links(output, point, ends) if ends(link[2][0])]


def _links(output: Tensor, point: Tensor | None, ends: Callable[[Any], bool]) -> Iterator[_Link]:
    """The graph's edges from `output` as far as the nodes where it `ends`, but none to `point`."""
    excluded = get_gradient_edge(point).node if point is not None and point.requires_grad else None
    pending: list[Any] = [node for node in (output.grad_fn,) if node and node is not excluded]
    seen = set(pending)
    while pending:
        node = pending.pop()
        for place, (child, number) in enumerate(node.next_functions):
            if child is not None and child is not excluded:
                yield node, place, (child, number)
                if child not in seen and not ends(child):
                    seen.add(child)
                    pending.append(child)
