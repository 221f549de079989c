"""Monotone operator equilibria."""
