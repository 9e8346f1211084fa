"""An SQLite index of a run's episodes, kept in the cache, for filtering and searching them."""
