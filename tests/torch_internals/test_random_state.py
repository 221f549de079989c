import torch
from torch.nn import functional as F

from silva_networks._torch.random_state import RandomState, draws_random_numbers


def test_the_generator_is_rewound_also_under_a_transform():
    def f(x):
        state = RandomState(x.device)
        first = torch.rand(())
        assert state.has_moved()
        state.rewind()
        return x * (first - torch.rand(()))

    assert torch.func.grad(f)(torch.ones(())) == 0


def test_attention_draws_only_with_dropout():
    x = torch.ones(1, 1, 2, 4)
    assert draws_random_numbers(lambda: F.dropout(x))
    assert draws_random_numbers(lambda: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    assert not draws_random_numbers(lambda: F.scaled_dot_product_attention(x, x, x))
