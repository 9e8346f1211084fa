"""A cluster-sized step against stand-in servers."""
