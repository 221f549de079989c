"""Fourier neural operator equilibria."""
