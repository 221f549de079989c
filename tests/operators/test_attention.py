import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close

import silva_networks as silva
from silva_networks.families.sequence.layers import causal_attention
from silva_networks.operators.attention import explicit_attention, fused_attention


@pytest.mark.parametrize("seen", ["all", "causal", "band"])
def test_fused_attention_has_first_and_second_derivatives(seen, float64):
    band = torch.ones(3, 3, dtype=torch.bool).tril().triu(-1)
    options = {"all": {}, "causal": {"causal": True}, "band": {"mask": band}}[seen]
    inputs = [torch.randn(1, 2, 3, 2, requires_grad=True) for _ in range(3)]
    for check in (gradcheck, gradgradcheck):
        assert check(lambda *qkv: fused_attention(*qkv, **options), inputs, fast_mode=True)
        assert check(
            lambda x: fused_attention(x, x, inputs[2].detach(), **options), inputs[:1], fast_mode=True
        )


def with_two_derivatives(attend, inputs):
    output = attend(*inputs)
    first = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    return output, first, torch.autograd.grad(sum(part.square().sum() for part in first), inputs)


@pytest.mark.parametrize("window", [None, 1, 5, 40, 280, 300])
def test_long_causal_attention_equals_the_masked_formula(window, float64):
    inputs = [torch.randn(2, 2, 300, 2, requires_grad=True) for _ in range(3)]
    mask = torch.ones(300, 300, dtype=torch.bool).tril().triu(1 - (window or 300))
    assert_close(
        with_two_derivatives(lambda *qkv: causal_attention(*qkv, window), inputs),
        with_two_derivatives(lambda *qkv: explicit_attention(*qkv, mask), inputs),
    )


@pytest.mark.parametrize("window", [None, 8])
def test_what_two_derivatives_store_grows_with_the_length_and_not_its_square(window):
    def stored(length):
        sizes, x = [], torch.randn(1, 1, length, 2, requires_grad=True)
        with saved_tensors_hooks(lambda saved: sizes.append(saved.numel()) or saved, lambda saved: saved):
            torch.autograd.grad(causal_attention(x, x, x, window).sin().sum(), x, create_graph=True)
        return sum(sizes)

    assert stored(2048) <= 4.5 * stored(512)


@pytest.mark.parametrize("chunk", [None, 2])
@pytest.mark.parametrize("mode", ["auto", "sdpa", "chunked", "manual"])
def test_every_mode_equals_multihead_attention_on_the_injected_projections(mode, chunk, float64):
    layer = silva.SILVAInjectedSelfAttention(6, 3, attention_mode=mode, query_chunk_size=chunk)
    inputs = [torch.randn(*shape, requires_grad=True) for shape in ((2, 5, 6), (2, 5, 18), (2, 18))]
    state, injection, label = inputs
    reference = nn.MultiheadAttention(6, 3, batch_first=True)
    reference.in_proj_weight.data, reference.out_proj = torch.eye(6).repeat(3, 1), layer.output
    expected, _ = reference(*(state @ layer.qkv.weight.T + injection + label[:, None]).chunk(3, 2))
    results = [(y, torch.autograd.grad(y.square().sum(), inputs)) for y in (layer(*inputs), expected)]
    assert_close(*results)


@pytest.mark.parametrize(
    ("options", "queries"),
    [
        ({}, [300]),
        ({"attention_mode": "chunked"}, [256, 44]),
        ({"query_chunk_size": 200}, [200, 100]),
        ({"attention_mode": "manual"}, []),
    ],
)
def test_the_mode_decides_what_the_fused_kernel_is_given(options, queries, monkeypatch):
    seen, kernel = [], nn.functional.scaled_dot_product_attention

    def spy(query, *args, **keywords):
        seen.append(query.shape[2])
        return kernel(query, *args, **keywords)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", spy)
    silva.SILVAInjectedSelfAttention(2, 1, **options)(torch.randn(1, 300, 2), torch.randn(1, 300, 6))
    assert seen == queries


def test_bad_arguments():
    with pytest.raises(ValueError, match="multiple of heads"):
        silva.SILVAInjectedSelfAttention(6, 4)
    with pytest.raises(ValueError, match="attention_mode must be one of"):
        silva.SILVAInjectedSelfAttention(4, attention_mode="flash")
    with pytest.raises(ValueError, match=r"qkv_injection must have shape \(2, 3, 12\)"):
        silva.SILVAInjectedSelfAttention(4)(torch.randn(2, 3, 4), torch.randn(2, 3, 4))
