"""Environments in which the model writes code, and tests judge it."""
