"""Delta equilibria."""
