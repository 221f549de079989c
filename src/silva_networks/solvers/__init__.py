"""Fixed-point solvers and their gradients. This package knows tensors and no model."""
