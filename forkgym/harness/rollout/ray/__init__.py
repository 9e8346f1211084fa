"""Episodes on Ray actors. Each plays whole trees, and sends its model calls home."""
