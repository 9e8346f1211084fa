"""Adapters for text worlds. Each needs its own extra."""
