"""A run's folder: its files, its checkpoints, and whether it may be resumed."""
