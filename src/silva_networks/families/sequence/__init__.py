"""Causal sequence equilibria."""
