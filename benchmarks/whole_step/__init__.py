"""A whole step of GRPO through forkgym and through TRL, for `vs_trl.py` and `benchmarks.gpu`."""
