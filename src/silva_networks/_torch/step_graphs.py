"""Turns the graph that `torch.compile` captured of a map into a set-up and a compiled step.

What does not depend on the state is computed once for each solve, as `U(x)` in `tanh(W(z) + U(x))` is. For
the adjoint that is the whole forward pass. Tracing to ATen, and Inductor's entry below AOTAutograd, whose
wrappers cost as much as a small step, have only private names.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from . import kernels
from .modes import full_precision

Step = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def _product(z: Tensor, right: Tensor, offset: Tensor | None) -> Tensor:
    with full_precision(z.device):  # A program has its casts already.
        return kernels.product(z, right, offset)


# Inductor calls oneDNN only on frozen weights, so a step reaches it through an operator of ours.
torch.library.define("silva::product", "(Tensor z, Tensor right, Tensor? offset) -> Tensor")
torch.library.impl("silva::product", "cpu", _product)
torch.library.register_fake("silva::product", lambda z, right, _: z.new_empty(z.shape[0], right.shape[1]))


class StepProgram(NamedTuple):
    """`step([*state, *set_up(*constants)])` is the next state. Its tensors must be contiguous.

    Attributes:
        is_pure: The map writes to none of its tensors. Any such writes are left out of the program.
    """

    set_up: Callable[..., Sequence[Any]]
    step: Callable[[list[Any]], Sequence[Tensor]]
    is_pure: bool

    def bind(self, constants: Sequence[Any]) -> Step:
        step = self.step
        with torch.no_grad():
            shared = [_contiguous(value) for value in self.set_up(*map(_contiguous, constants))]
        return lambda parts: step([*map(_contiguous, parts), *shared])


def inductor_options(device: torch.device) -> dict[str, Any]:
    """The C++ wrapper halves a small step. Random numbers must be those that the map itself would draw."""
    return {"cpp_wrapper": device.type == "cpu", "fallback_random": True, "layout_optimization": False}


def stand_in(value: Any) -> Any:
    """Inside the compiler, a contiguous tensor like `value`, whose sizes may be symbols."""
    if not isinstance(value, Tensor):  # Tracing is many times slower with symbols.
        return int(value) if isinstance(value, torch.SymInt) and is_concrete_int(value) else value
    return torch.empty([stand_in(size) for size in value.shape], dtype=value.dtype, device=value.device)


def build(
    function: Callable[..., Sequence[Tensor]], state: list[Tensor], constants: list[Any]
) -> StepProgram:
    """Compiles `function(*state, *constants)`, given stand-ins."""
    device = state[0].device
    options = inductor_options(device)
    traced = make_fx(function)(*state, *constants)
    is_pure = not any(value._version for value in (*state, *constants) if isinstance(value, Tensor))
    with inductor_config.patch(options), torch.no_grad(), enable_python_dispatcher(), full_precision(device):
        whole = make_fx(dispatch_functionalize(traced))(*state, *constants)
        whole.graph.eliminate_dead_code()
        view_to_reshape(whole)
        set_up, body, shared = _split(whole, len(state))
        inputs = [*state, *map(stand_in, shared)]
        body = make_fx(body, decomposition_table=select_decomp_table())(*inputs)
        body.graph.eliminate_dead_code()
        _use_quicker_products(body.graph)
        body.recompile()
        step: Any = compile_fx_inner(body, inputs, cpp_wrapper=options["cpp_wrapper"], is_inference=True)
    return StepProgram(set_up.forward, step.current_callable, is_pure)


def _use_quicker_products(graph: fx.Graph) -> None:
    """Hands the large products to `kernels.product`, which looks at their sizes again in each call."""
    for node in graph.nodes:
        if node.target not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) or node.kwargs:
            continue
        *offset, z, right = node.args
        value = node.meta["val"]
        sizes = map(_example_size, (value.shape[0], *right.meta["val"].shape))
        if value.is_cpu and value.dtype is torch.float32 and kernels.is_large_product(*sizes):
            node.target = torch.ops.silva.product.default
            node.args = (z, right, offset[0] if offset else None)


def _example_size(size: int | torch.SymInt) -> int:
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def _split(whole: fx.GraphModule, parts: int) -> tuple[fx.GraphModule, fx.GraphModule, list[Any]]:
    """The set-up, the step from the first `parts` inputs, and the values that pass between them."""
    nodes = list(whole.graph.nodes)
    state = nodes[:parts]
    repeated = _reached_from({*state, nodes[-1]}, nodes)
    if any(map(_draws, repeated)):  # The draws must keep their order.
        repeated = _reached_from(repeated | set(filter(_draws, nodes)), nodes)
    in_step = set(repeated)
    for node in reversed(nodes):  # A view costs the step nothing, and would cost the set-up a copy.
        if _is_view(node) and any(user in in_step for user in node.users):
            in_step.add(node)
    sources = (source for node in nodes if node in in_step for source in node.all_input_nodes)
    shared = list(dict.fromkeys(source for source in sources if source not in in_step))
    set_up = fx.Graph()
    made: dict[fx.Node, fx.Node] = {}
    for node in nodes:
        if node not in repeated:
            made[node] = set_up.node_copy(node, made.__getitem__)
    set_up.output([made[node] for node in shared])
    set_up.eliminate_dead_code()
    step = fx.Graph()
    made = {node: step.placeholder(node.name) for node in (*state, *shared)}
    for node in nodes[parts:]:
        if node in in_step:
            made[node] = step.node_copy(node, made.__getitem__)
    return fx.GraphModule(whole, set_up), fx.GraphModule(whole, step), [node.meta["val"] for node in shared]


def _reached_from(sources: set[fx.Node], nodes: list[fx.Node]) -> set[fx.Node]:
    reached = set(sources)
    for node in nodes:
        if any(source in reached for source in node.all_input_nodes):
            reached.add(node)
    return reached


def _draws(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) and isinstance(node.meta.get("val"), Tensor)


def _contiguous(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    # A contiguous 1 × 1 kernel may have channels-last strides, from which a convolution takes its layout.
    return value.contiguous().view(-1).view(value.shape) if value.ndim > 3 else value.contiguous()
