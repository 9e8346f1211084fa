"""A run's environments and tasks, and which tasks are held out."""
