"""Monotone implicit graph networks."""
