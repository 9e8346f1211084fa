"""Convert between messages and a model's own tokens, through its chat template."""
