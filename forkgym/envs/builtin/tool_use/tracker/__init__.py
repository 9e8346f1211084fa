"""A generated issue tracker and wiki."""
