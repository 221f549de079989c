"""Diffusion sampling as one fixed point."""
