"""Fork an environment with all of its wrappers, by copy or by replay."""
