"""Paths that lead to an equilibrium."""
