"""The generative equilibrium transformer."""
