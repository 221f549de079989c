"""Tasks on the user's own tables, graphs and fields."""
