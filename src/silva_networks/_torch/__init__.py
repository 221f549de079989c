"""All that relies on PyTorch's private parts. No other package may use them."""
