"""The rollout loop, training and evaluation, run folders and the command line."""
