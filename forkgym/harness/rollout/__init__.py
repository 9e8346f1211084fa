"""Playing episodes into trees, for training and evaluation alike."""
