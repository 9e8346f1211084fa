"""Curricula, which choose the tasks that a step trains on."""
