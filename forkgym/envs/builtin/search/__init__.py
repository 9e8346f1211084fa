"""Environments in which the model searches a corpus to answer a question."""
