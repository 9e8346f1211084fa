"""Checks and measurements for a machine with one GPU, which need no download."""
