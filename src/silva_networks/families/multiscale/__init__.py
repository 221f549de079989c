"""Multiscale equilibria of images."""
