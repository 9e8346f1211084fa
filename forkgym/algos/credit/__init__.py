"""From trees to paths with advantages."""
