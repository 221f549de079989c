"""Restoration from photon counts by mirror descent."""
