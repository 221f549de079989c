"""Prepares W and its resolvent once for a forward pass, for the splittings to use at every step."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._torch.modes import is_exporting, largest
from ...operators.gate import can_bypass, runs_as_written
from ...operators.linear import Dense, FunctionMap, add_identity_
from ...operators.splitting import MonotoneOperator
from ...solvers.checks import check_shape
from .circulant import Circulant
from .layers import (
    SILVAMonotoneConvOperator,
    SILVAMonotoneDenseOperator,
    dense_resolvent,
    identity_like,
    monotonicity,
    symbol_resolvent,
)

Prepared = tuple[MonotoneOperator, Tensor | Callable[[], Tensor]]


def prepare(operator: Any, injection: Tensor) -> Prepared:
    """The operator for states shaped like `injection`, and its certificate or a function that gives it."""
    if can_bypass(operator, SILVAMonotoneDenseOperator, traceable=True):
        return _prepare_dense(operator, injection)
    if can_bypass(operator, SILVAMonotoneConvOperator, traceable=True):
        return _prepare_convolution(operator, injection)
    return _prepare_any(operator, injection)


def _prepare_dense(operator: SILVAMonotoneDenseOperator, injection: Tensor) -> Prepared:
    check_shape("source(inputs)", injection, "...", operator.state_dim)
    matrix = operator.matrix()

    def reflection(alpha: float) -> Dense:
        return Dense(add_identity_(2 * dense_resolvent(matrix, alpha), -1))

    setup_steps = 2 * len(matrix) / max(injection.numel() // len(matrix), 16)
    prepared = MonotoneOperator(Dense(matrix), operator.margin, reflection, matrix.detach()[0], setup_steps)
    return prepared, partial(monotonicity, matrix.detach())


class _Diagonalised(MonotoneOperator):
    def choose(self, splitting: str) -> str:
        # Here the resolvent costs less than the norm estimate that forward-backward would need.
        return super().choose("peaceman_rachford" if splitting == "auto" else splitting)


def _prepare_convolution(operator: SILVAMonotoneConvOperator, injection: Tensor) -> Prepared:
    symbol = operator._symbol_for("source(inputs)", injection)

    def reflection(alpha: float) -> Circulant:
        return Circulant(2 * symbol_resolvent(symbol, alpha) - identity_like(symbol))

    like = injection.new_empty(1, *injection.shape[1:])
    prepared = _Diagonalised(Circulant(symbol), operator.margin, reflection, like)
    return prepared, partial(monotonicity, symbol.detach())


def _prepare_any(operator: Any, injection: Tensor) -> Prepared:
    """A user's operator, or a modified one, which is called at every step."""
    certificate = certificate_of(operator, injection).detach()
    margin = math.nan if is_exporting() else -largest(-certificate)
    if margin <= 0:
        raise ValueError(
            f"The operator's monotonicity certificate must be positive; got {margin:.3g}. "
            "Parameterise W so that the symmetric part of I - W is positive definite."
        )
    transposable = torch.is_grad_enabled()

    def reflection(alpha: float) -> FunctionMap:
        return FunctionMap(lambda u: 2 * operator.resolvent(u, alpha) - u, injection, transposable)

    # Without a certificate the margin is a guess, and `resolvent` may not be that of `forward`.
    certified = not math.isnan(margin)
    margin = margin if certified else getattr(operator, "margin", 1.0)
    weight = FunctionMap(operator, injection, True)
    return MonotoneOperator(weight, margin, reflection, injection, exact=certified), certificate


def certificate_of(operator: Any, like: Tensor) -> Tensor:
    """What the operator certifies, or NaN if a hook may have changed what it computes."""
    if not runs_as_written(operator):
        return like.new_tensor(math.nan)
    return torch.as_tensor(operator.monotonicity_certificate())
