"""Agents whose loop is their own: each episode gets an endpoint, and its calls become turns."""
