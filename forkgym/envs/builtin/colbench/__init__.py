"""ColBench: write a function for a user who has to be asked what it should do."""
