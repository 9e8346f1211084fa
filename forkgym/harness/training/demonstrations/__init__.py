"""Episodes to imitate, for supervised runs and for shapers that mix them in."""
