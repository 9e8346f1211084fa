"""Episodes on Ray actors, which send their calls for tokens to the run's own process."""
