"""Tool-calling environments."""
