"""Non-Euclidean equilibria."""
