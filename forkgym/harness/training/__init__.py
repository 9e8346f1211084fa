"""Training: `run.py` sets a run up, and `loop.py` makes its steps."""
