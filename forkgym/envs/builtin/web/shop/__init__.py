"""A generated online shop."""
