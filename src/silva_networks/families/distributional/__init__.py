"""Equilibria of sets of particles."""
