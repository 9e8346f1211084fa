"""Credit rules, which turn trees of episodes into paths with an advantage for each token."""
