"""Where turns are sampled."""
