"""Adapters that run other frameworks' environments as forkgym environments."""
