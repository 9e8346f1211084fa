"""Shapers that pay a small further reward, for trying something new or for making fewer calls."""
