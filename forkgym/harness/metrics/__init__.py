"""From trees to scores and their intervals."""
