"""The SILVA point."""
