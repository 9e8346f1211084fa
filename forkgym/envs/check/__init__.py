"""Audit an environment before anything is trained on it."""
