"""The models, one method a file. No family imports another."""
