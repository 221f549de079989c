"""Positive-concave equilibria."""
