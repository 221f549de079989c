"""zₜ = norm(block(xₜ + γzₜ₋₁)) and its backward system, each solved one token at a time.

Both are triangular, so substitution takes the arithmetic of one step. Most of its time goes on
calling small kernels, which is why the block is written out here in as few of them as possible.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._torch.derivatives import gelu_backward, layer_norm_with_pullback, softmax_backward
from ...solvers.problem import Problem
from ...solvers.products import Product


def substituted_problem(model: Any, injection: Tensor) -> Problem:
    """The problem of an unmodified `model`. Both solves start from their solutions, and only confirm them."""
    substitution = _Substitution(model, injection)
    states = torch.stack(substitution.forward(injection, torch.is_grad_enabled()), 1)

    def adjoint(backward: Problem, _fz: Tensor) -> Problem:
        solution = torch.stack(substitution.backward(backward.start)[::-1], 1)
        return replace(backward, start=solution, start_is_solution=True)

    default_backward = model.config.backward_solver == "auto" and model.config.backward_max_iter is None
    return Problem(
        model.transition,
        states,
        (injection,),
        batch_dims=1,
        adjoint=adjoint if default_backward else None,
        trusted=True,
        start_is_solution=True,
        cost="expensive",
    )


class _Saved(NamedTuple):
    """What the backward pass needs of one token: the three norms' pullbacks, and GELU's input."""

    first_norm: Product
    middle_norm: Product
    last_norm: Product
    hidden: Tensor


class _Substitution:
    """The two passes over one batch, which share a cache of its queries, keys and values."""

    def __init__(self, model: Any, injection: Tensor) -> None:
        block = model.block
        middle_norm, widen, _, narrow = block.feed_forward
        layers = (block.qkv, block.output, widen, narrow)
        self._weights = [layer.weight for layer in layers]
        self._biases = [layer.bias for layer in layers[1:]]
        self._norms = [layer_norm_with_pullback(norm) for norm in (block.norm, middle_norm, model.norm)]
        self._scale = model.state_scale
        self._window = block.local_window or injection.shape[1]
        self._rotations = block.rotations(injection).unflatten(1, (3, block.heads, -1))
        length, _, heads, pairs = self._rotations.shape
        self._rotations[:, 0] *= (2 * pairs) ** -0.5  # The queries take the scale of the scores.
        self._qkv = injection.new_empty(3, len(injection), heads, length, 2 * pairs)
        self._saved: list[_Saved] = []

    @torch.inference_mode()  # Kernels are quicker to call in it.
    def forward(self, injection: Tensor, save: bool) -> list[Tensor]:
        """Each token's state, from the first to the last."""
        project, output, widen, narrow = (weight.T for weight in self._weights)
        output_bias, widen_bias, narrow_bias = self._biases
        first_norm, middle_norm, last_norm = self._norms
        queries, keys, values = self._qkv
        packed, pairs = self._token_buffer()
        z = torch.zeros_like(injection[:, 0])
        states = []
        tokens = injection.unbind(1), self._rotations, _by_token(self._qkv), queries.split(1, 2)
        for t, (token, rotation, rotated, query) in enumerate(zip(*tokens, strict=True)):
            visible = self._visible(t)
            u = token.add(z, alpha=self._scale)
            normalized, first = first_norm(u)
            torch.mm(normalized, project, out=packed)
            torch.mul(pairs, rotation, out=rotated)
            attended = F.scaled_dot_product_attention(
                query, keys.narrow(2, *visible), values.narrow(2, *visible), scale=1.0
            )
            h = torch.addmm(output_bias, attended.flatten(1), output).add_(u)
            normalized, middle = middle_norm(h)
            hidden = torch.addmm(widen_bias, normalized, widen)
            z, last = last_norm(torch.addmm(narrow_bias, F.gelu(hidden), narrow).add_(h))
            states.append(z)
            if save:
                self._saved.append(_Saved(first, middle, last, hidden))
        return states

    @torch.inference_mode()
    def backward(self, rhs: Tensor) -> list[Tensor]:
        """The solution of v = rhs + Jᵀv, from the last token to the first."""
        project, output, widen, narrow = self._weights
        queries, keys, values = self._qkv.flatten(1, 2)
        packed, pairs = self._token_buffer()
        qkv_grad = torch.zeros_like(self._qkv)
        query_grad, key_grad, value_grad = qkv_grad.flatten(1, 2)
        hidden = torch.stack([saved.hidden for saved in self._saved])
        slopes = gelu_backward(torch.ones_like(hidden), hidden)
        u_grad = torch.zeros_like(rhs[:, 0])
        solution = []
        unrotations = self._rotations.conj_physical()
        tokens = rhs.unbind(1), unrotations, _by_token(qkv_grad), queries.split(1, 1), slopes, self._saved
        for t, token in reversed(list(enumerate(zip(*tokens, strict=True)))):
            given, unrotation, rotated_grad, query, slope, saved = token
            visible = self._visible(t)
            solution.append(given.add(u_grad, alpha=self._scale))
            sum_grad = saved.last_norm(solution[-1])
            h_grad = saved.middle_norm(sum_grad.mm(narrow).mul_(slope).mm(widen)).add_(sum_grad)
            attended_grad = h_grad.mm(output).view(query.shape)
            key = keys.narrow(1, *visible)
            weights = query.bmm(key.mT).softmax(2)
            score_grad = softmax_backward(attended_grad.bmm(values.narrow(1, *visible).mT), weights)
            query_grad.narrow(1, t, 1).copy_(score_grad.bmm(key))
            key_grad.narrow(1, *visible).addcmul_(score_grad.mT, query)
            value_grad.narrow(1, *visible).addcmul_(weights.mT, attended_grad)
            # This token's gradients are now complete, because no earlier token attends to it.
            torch.mul(rotated_grad, unrotation, out=pairs)
            u_grad = saved.first_norm(packed.mm(project)).add_(h_grad)
        return solution

    def _visible(self, t: int) -> tuple[int, int]:
        """The first of the tokens that token `t` attends to, and their number."""
        count = min(t + 1, self._window)
        return t + 1 - count, count

    def _token_buffer(self) -> tuple[Tensor, Tensor]:
        """Two views of room for one token's Q, K and V: a matrix, and complex pairs of channels."""
        pairs = self._rotations.new_empty(self._qkv.shape[1], *self._rotations.shape[1:])
        return torch.view_as_real(pairs).flatten(1), pairs


def _by_token(qkv: Tensor) -> Tensor:
    """A complex view of (3, batch, heads, tokens, width), shaped (tokens, batch, 3, heads, pairs)."""
    return torch.view_as_complex(qkv.unflatten(4, (-1, 2))).permute(3, 1, 0, 2, 4)
