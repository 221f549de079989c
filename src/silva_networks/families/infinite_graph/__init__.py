"""Efficient infinite-depth graph networks."""
