"""Wrappers that change any environment's rewards, limits or users."""
