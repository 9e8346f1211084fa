"""From a batch of tokens to a scalar. Only tensor methods are used, so torch is not imported."""
