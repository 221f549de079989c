"""Captures a map with `torch.compile` once for each solve, so that its steps need no further guards.

The compiler finds the tensors that the map uses, and checks that its code and their shapes are those that
it has seen. Our backend then returns the compiled program with those tensors, in place of the map's value.
Sizes must be fixed or left free from inside the backend, and that has only private names.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor, fx
from torch._guards import TracingContext
from torch._inductor.compile_fx import compile_fx
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.exc import InvalidCxxCompiler
from torch.fx.experimental import _config as shape_config

from .modes import full_precision
from .step_graphs import Step, StepProgram, build, inductor_options, stand_in

Kind = Literal["step", "adjoint", "autograd"]

_PART = "state_part"
_REFUSALS = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)
# Unlike `config.patch`, these take microseconds.
_PATCHERS = (
    torch._dynamo.config._make_closure_patcher(
        specialize_float=True, side_effect_replay_policy="error", skip_nnmodule_hook_guards=False
    ),
    shape_config._make_closure_patcher(use_duck_shape=False),  # type: ignore[attr-defined]
)


@dataclass
class Program:
    """What was compiled from one captured graph.

    Attributes:
        places: Each part of the state's place among the graph's inputs.
        tracked: Takes those inputs, under autograd.
        is_verified: Set this once it has been seen to compute what the map does.
    """

    places: dict[int, int]
    step: StepProgram | None = None
    adjoint: StepProgram | None = None
    tracked: Callable[..., Sequence[Tensor]] | None = None
    is_verified: bool = False


class Captured(NamedTuple):
    """A program, with the inputs that it has in one solve."""

    program: Program
    inputs: tuple[Any, ...]

    def step(self) -> Step:
        """The map, from the parts of a state to those of the next."""
        if self.program.step:
            return self.program.step.bind(self.inputs)
        tracked = self.program.tracked
        assert tracked is not None
        return lambda parts: tracked(*_replaced(self.inputs, self.program.places, list(map(_tracked, parts))))

    def pullback(self, parts: Sequence[Tensor]) -> Step:
        """v ↦ Jᵀv at the state that has these parts."""
        assert self.program.adjoint is not None
        return self.program.adjoint.bind(_replaced(self.inputs, self.program.places, parts))


class Capturer:
    """Compiles the maps that have one piece of code.

    Args:
        kind: What to compile: a `step` without autograd, that and its `adjoint`, or a step that `autograd`
            follows.
    """

    def __init__(self, kind: Kind) -> None:
        def call(function: Callable[..., Any], parts: list[Tensor], args: tuple[Any, ...]) -> list[Tensor]:
            return [part.clone() for part in function(parts, args)]

        call.__code__ = call.__code__.replace()  # The compiler keeps a few graphs for each code object.
        self._kind = kind
        self._first_sizes: dict[tuple[str, ...], list[int]] = {}
        self._call = torch.compile(call, backend=self._compile, dynamic=True, fullgraph=True)

    def capture(self, function: Callable[..., Any], state: list[Tensor], args: Any) -> Captured | None:
        """Of `function(parts, args)`. It is None while the compiler is switched off.

        Raises:
            NotImplementedError: The function cannot be compiled. The message says why.
        """
        parts = [part.detach().contiguous().requires_grad_(self._kind != "step") for part in state]
        for number, part in enumerate(parts):
            vars(part)[_PART] = number
        reverts = [patch() for patch in _PATCHERS]
        try:
            # A first attempt may fail, and then says why in its error.
            quiet = nullcontext() if self._first_sizes else warnings.catch_warnings(action="ignore")
            with torch.set_grad_enabled(self._kind != "step"), quiet:
                captured = self._call(function, parts, args)[0]
        except _REFUSALS as error:
            _require_cpp_compiler()
            cause = getattr(error, "inner_exception", error)
            raise NotImplementedError(str(cause).strip().partition("\n")[0]) from error
        finally:
            for revert in reverts:
                revert()
        return captured if isinstance(captured, Captured) else None

    def _compile(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., list[Captured]]:
        _require_cpp_compiler()
        values = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        outputs = [node.meta["example_value"] for node in graph.graph.output_node().all_input_nodes]
        places = {getattr(value, _PART): place for place, value in enumerate(inputs) if hasattr(value, _PART)}
        if len(places) != len(outputs):
            raise NotImplementedError("It does not read each part of the state, or it has other results.")
        self._fix_sizes(graph, values)
        program = self._program(graph, inputs, values, outputs, places)
        return lambda *inputs: [Captured(program, inputs)] * len(outputs)

    def _fix_sizes(self, graph: fx.GraphModule, values: list[Any]) -> None:
        """Kernels are quickest for known sizes. Only those are left free that count samples, nodes or edges,
        and those that have changed since the first time."""
        tensors = [value for value in values if isinstance(value, Tensor)]
        sizes = [size for tensor in tensors if tensor.is_floating_point() for size in tensor.shape[1:]]
        hints = [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]
        operations = tuple(str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
        for size, hint, first in zip(
            sizes, hints, self._first_sizes.setdefault(operations, hints), strict=False
        ):
            if hint == first:
                int(size)

    def _program(
        self,
        graph: fx.GraphModule,
        inputs: list[Any],
        values: list[Any],
        outputs: Any,
        places: dict[int, int],
    ) -> Program:
        if self._kind == "autograd":
            with torch._functorch.config.patch(donated_buffer=False):  # Else `retain_graph` would raise.
                tracked: Any = compile_fx(graph, inputs, config_patches=inductor_options(outputs[0].device))
            return Program(places, tracked=tracked)
        count = len(outputs)

        def step(*given: Any) -> Sequence[Tensor]:
            with torch.no_grad():
                return [part.contiguous() for part in graph(*_replaced(given[count:], places, given[:count]))]

        def adjoint(*given: Any) -> Sequence[Tensor]:
            with torch.enable_grad():
                point = [given[count + places[number]].detach().requires_grad_() for number in range(count)]
                pairs = zip(graph(*_replaced(given[count:], places, point)), given[:count], strict=True)
                tracked, cotangents = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            with full_precision(point[0].device):  # Autocast would round what the map kept in float32.
                products = torch.autograd.grad(tracked, point, cotangents, allow_unused=True)
            pairs = zip(products, point, strict=True)
            return [torch.zeros_like(part) if v is None else v.contiguous() for v, part in pairs]

        def built(function: Callable[..., Sequence[Tensor]]) -> StepProgram:
            with TracingContext.get().fake_mode:  # type: ignore[union-attr]
                state = [stand_in(values[places[number]]) for number in range(count)]
                return build(function, state, list(map(stand_in, values)))

        return Program(places, built(step), built(adjoint) if self._kind == "adjoint" else None)


def _require_cpp_compiler() -> None:
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler as error:
        raise RuntimeError(
            "SolverConfig(compile=True) needs a C++ compiler, and none was found. Install g++ or clang++, "
            "name it in the environment variable CXX, or leave compile=True out."
        ) from error


def _replaced(inputs: Sequence[Any], places: dict[int, int], parts: Sequence[Tensor]) -> list[Any]:
    result = list(inputs)
    for number, place in places.items():
        result[place] = parts[number]
    return result


def _tracked(part: Tensor) -> Tensor:
    """One program serves every step, so the first one's state has a gradient too."""
    return part.contiguous() if part.requires_grad else part.detach().contiguous().requires_grad_()
