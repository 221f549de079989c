"""zₜ = norm(block(xₜ + γzₜ₋₁)) and its backward system, each solved a token at a time.

Both are triangular, so substitution takes the arithmetic of one step. Its cost is rather that of
calling small kernels, which is why the block is written out here in as few of them as possible.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import CausalBlock

Pullback = Callable[[Tensor], Tensor]


class Substitution:
    """For one batch of injections x, with the weights as they are now.

    Attributes:
        states: The solution z, which is not differentiable.
    """

    def __init__(self, block: CausalBlock, norm: nn.LayerNorm, scale: float, injection: Tensor) -> None:
        middle_norm, widen, _, narrow = block.feed_forward
        layers: tuple[Any, ...] = block.qkv, block.output, widen, narrow
        self._weights = [layer.weight for layer in layers]
        self._biases = [layer.bias for layer in layers[1:]]
        self._norms = [_layer_norm(module) for module in (block.norm, middle_norm, norm)]
        self._scale, self._window = scale, block.local_window or injection.shape[1]
        self._turns = block.turns(injection).unflatten(1, (3, block.heads, -1))
        length, _, heads, pairs = self._turns.shape
        self._turns[:, 0] *= (2 * pairs) ** -0.5  # The scale of the scores.
        self._qkv = injection.new_empty(3, len(injection), heads, length, 2 * pairs)
        self._visits: list[tuple[Pullback, Pullback, Pullback, Tensor]] = []
        self.states = torch.stack(self._forward(injection, torch.is_grad_enabled()), 1)

    @torch.inference_mode()  # Kernels are quicker to call in it.
    def _forward(self, injection: Tensor, remember: bool) -> list[Tensor]:
        project, output, widen, narrow = (weight.T for weight in self._weights)
        output_bias, widen_bias, narrow_bias = self._biases
        first_norm, middle_norm, last_norm = self._norms
        (queries, keys, values), (packed, pairs) = self._qkv, self._token()
        z, states = torch.zeros_like(injection[:, 0]), []
        rows = zip(injection.unbind(1), self._turns, _by_token(self._qkv), queries.split(1, 2), strict=True)
        for t, (token, turn, turned, query) in enumerate(rows):
            u, seen = token.add(z, alpha=self._scale), self._seen(t)
            normal, first = first_norm(u)
            torch.mm(normal, project, out=packed)
            torch.mul(pairs, turn, out=turned)
            attended = F.scaled_dot_product_attention(
                query, keys.narrow(2, *seen), values.narrow(2, *seen), scale=1.0
            )
            h = torch.addmm(output_bias, attended.flatten(1), output).add_(u)
            normal, middle = middle_norm(h)
            hidden = torch.addmm(widen_bias, normal, widen)
            z, last = last_norm(torch.addmm(narrow_bias, F.gelu(hidden), narrow).add_(h))
            states.append(z)
            if remember:
                self._visits.append((first, middle, last, hidden))
        return states

    def backward(self, g: Tensor) -> Tensor:
        """The solution of v = g + Jᵀv."""
        return torch.stack(self._backward(g)[::-1], 1)

    @torch.inference_mode()
    def _backward(self, g: Tensor) -> list[Tensor]:
        """Each name stands for the gradient of its namesake in `_forward`, but for Q, K and V."""
        project, output, widen, narrow = self._weights
        (queries, keys, values), (packed, pairs) = self._qkv.flatten(1, 2), self._token()
        gradients = torch.zeros_like(self._qkv)
        for_queries, for_keys, for_values = gradients.flatten(1, 2)
        inputs = torch.stack([visit[3] for visit in self._visits])
        slopes = torch.ops.aten.gelu_backward(torch.ones_like(inputs), inputs)
        u, solution = torch.zeros_like(g[:, 0]), []
        columns = g.unbind(1), self._turns.conj_physical(), _by_token(gradients), queries.split(1, 1), slopes
        for t, (given, turn, turned, query, slope) in reversed(list(enumerate(zip(*columns, strict=True)))):
            (first, middle, last, _), seen = self._visits[t], self._seen(t)
            solution.append(z := given.add(u, alpha=self._scale))
            total = last(z)
            h = middle(total.mm(narrow).mul_(slope).mm(widen)).add_(total)
            attended, key = h.mm(output).view(query.shape), keys.narrow(1, *seen)
            weights = query.bmm(key.mT).softmax(2)
            scores = attended.bmm(values.narrow(1, *seen).mT)
            scores = torch._softmax_backward_data(scores, weights, 2, weights.dtype)
            for_queries.narrow(1, t, 1).copy_(scores.bmm(key))
            for_keys.narrow(1, *seen).addcmul_(scores.mT, query)
            for_values.narrow(1, *seen).addcmul_(weights.mT, attended)
            torch.mul(turned, turn, out=pairs)  # No earlier token adds to this one's key or value.
            u = first(packed.mm(project)).add_(h)
        return solution

    def _seen(self, t: int) -> tuple[int, int]:
        """The first of the tokens that token `t` attends to, and their number."""
        count = min(t + 1, self._window)
        return t + 1 - count, count

    def _token(self) -> tuple[Tensor, Tensor]:
        """Room for one token's Q, K and V: as a matrix, and as complex pairs of channels."""
        pairs = self._turns.new_empty(self._qkv.shape[1], *self._turns.shape[1:])
        return torch.view_as_real(pairs).flatten(1), pairs


def _by_token(qkv: Tensor) -> Tensor:
    """A complex view of (3, batch, heads, tokens, width), shaped (tokens, batch, 3, heads, pairs)."""
    return torch.view_as_complex(qkv.unflatten(4, (-1, 2))).permute(3, 1, 0, 2, 4)


def _layer_norm(norm: Any) -> Callable[[Tensor], tuple[Tensor, Pullback]]:
    shape, weight, bias, eps = norm.normalized_shape, norm.weight, norm.bias, norm.eps
    backward, wanted = torch.ops.aten.native_layer_norm_backward.default, (True, False, False)

    def normalise(x: Tensor) -> tuple[Tensor, Pullback]:
        normal, mean, scale = torch.native_layer_norm(x, shape, weight, bias, eps)
        return normal, lambda grad: backward(grad, x, shape, mean, scale, weight, None, wanted)[0]

    return normalise
