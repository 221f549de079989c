"""Faster forms of the Fourier block, on fields with their channels last.

Any block builds its Fourier bases once for a solve. One of affine layers and a known activation
also works in place, and has its backward product written out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...operators.channels import channels_first
from ...operators.gate import can_bypass
from ...operators.layer import Elementwise, known_activation
from ...solvers.problem import Problem
from .layers import FourierLayer, FourierMap, SpectralConvolution


def channels_last_problem(model: Any, forcing: Tensor, start: Tensor) -> Problem:
    """The problem of a model whose block is unmodified. The block's layers need not be."""
    block = model.block
    activation = known_activation(block.activation)
    if activation and not model.branches and all(map(_is_affine, block.layers)):
        fused = _FusedBlock(block, activation, forcing)
        # Inner layers' slopes are taken at f(z), which a spent budget may leave far from z.
        adjoint = fused.adjoint if len(block.layers) == 1 or model.config.max_iter is None else None
        return Problem(fused, start, (forcing,), batch_dims=1, adjoint=adjoint, trusted=True, cost="cheap")
    layers = [_with_basis(layer, forcing) for layer in block.layers]

    def transition(v: Tensor, g: Tensor) -> Tensor:
        for branch in model.branches:
            g = g + branch(channels_first(v)).movedim(1, -1)
        return block._apply_layers(layers, v, g)

    return Problem(transition, start, (forcing,), batch_dims=1, cost="moderate")


def _has_plain_spectral(layer: Any) -> bool:
    plain = can_bypass(layer, FourierLayer, recurse=False, traceable=True)
    return plain and can_bypass(layer.spectral, SpectralConvolution, traceable=True)


def _is_affine(layer: Any) -> bool:
    return (
        _has_plain_spectral(layer)
        and can_bypass(layer.pointwise, nn.Identity)
        and can_bypass(layer.local, nn.Linear)
        and layer.local.bias is not None
    )


def _with_basis(layer: Any, like: Tensor) -> Callable[[Tensor], Tensor]:
    return partial(layer.combine, layer.spectral.on_grid(like)) if _has_plain_spectral(layer) else layer


class _FusedBlock:
    """The block's map and its backward problem, with the weights as they are now."""

    def __init__(self, block: Any, activation: Elementwise, forcing: Tensor) -> None:
        self._scale = block.state_scale
        self._layers = []
        for layer in block.layers:
            basis, weight = layer.spectral.on_grid(forcing)
            spectral = FourierMap(basis, weight.clone())  # The original may change before backward.
            self._layers.append(
                (spectral, self._scale * layer.local.weight.T, self._scale * layer.local.bias)
            )
        self._activation = activation
        self._inside = block.injection == "inside"
        self._forcing = forcing.detach()

    def __call__(self, v: Tensor, g: Tensor) -> Tensor:
        for layer in self._layers:
            v = self._apply(layer, v, g)
        return v

    @torch.no_grad()
    def adjoint(self, backward: Problem, fz: Tensor) -> Problem:
        g = self._forcing
        outputs = [fz]
        for layer in self._layers[:-1]:
            outputs.append(self._apply(layer, outputs[-1], g))
        slope = self._activation.slope or torch.ones_like
        slopes = [slope(output if self._inside else output - g) for output in (fz, *outputs[:0:-1])]
        transposed = [(spectral.transposed(), local.T) for spectral, local, _ in self._layers[::-1]]

        def product(v: Tensor, _rhs: Tensor, *slopes: Tensor) -> Tensor:
            for (spectral, local), slope in zip(transposed, slopes, strict=True):
                v = self._linear(spectral, local, slope * v).view(v.shape)
            return v

        def affine(v: Tensor, rhs: Tensor, *slopes: Tensor) -> Tensor:
            return product(v, rhs, *slopes).add_(rhs)

        return replace(backward, map=affine, args=(backward.start, *slopes), linear=product)

    def _apply(self, layer: tuple[FourierMap, Tensor, Tensor], v: Tensor, g: Tensor) -> Tensor:
        spectral, local, bias = layer
        rows = self._linear(spectral, local, v).add_(bias)
        if self._inside:
            return self._activation.apply_(rows.add_(g.flatten(0, -2))).view(v.shape)
        activated = self._activation.apply_(rows).view(v.shape)
        return activated + g if torch.is_grad_enabled() else activated.add_(g)

    def _linear(self, spectral: FourierMap, local: Tensor, v: Tensor) -> Tensor:
        """s·Kv + v @ local, with a row for each grid point of each sample."""
        rows = spectral(v).flatten(0, -2)
        addmm = rows.addmm if torch.is_grad_enabled() else rows.addmm_
        return addmm(v.flatten(0, -2), local, beta=self._scale)
