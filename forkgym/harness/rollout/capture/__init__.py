"""Agents that run their own loop: each episode gets an endpoint, whose calls become turns."""
