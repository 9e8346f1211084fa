"""Evaluating a model on tasks, alone or in a suite."""
