"""The built-in tasks, on public or generated data."""
