"""Sampling from vLLM servers."""
