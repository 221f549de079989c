"""Linear algebra that the families share. This package knows no model."""
